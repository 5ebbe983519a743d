"""A vectorised random number generator with an independent, keyed stream for each example."""

import numpy as np

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(x: np.ndarray) -> np.ndarray:
    """Apply the output function of SplitMix64 (Steele et al. 2014) to uint64 `x`."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Dice:
    """One random stream for each of B examples, so that noise does not depend on the batch."""

    def __init__(self, *keys: np.ndarray) -> None:
        self.state = np.zeros(len(keys[0]), np.uint64)
        for key in keys:
            self.state = mix_bits((self.state ^ key.astype(np.uint64)) + GOLDEN_GAMMA)

    def sample_uniform(self, n: int) -> np.ndarray:
        """Return [B, n] floats in [0, 1)."""
        states = self.state[:, None] + GOLDEN_GAMMA * np.arange(n + 1, dtype=np.uint64)
        self.state = states[:, -1]
        return (mix_bits(states[:, 1:]) >> np.uint64(11)) * 2.0**-53

    def sample_integers(self, high: int, n: int) -> np.ndarray:
        return (self.sample_uniform(n) * high).astype(np.int64)

    def permutation(self, n: int) -> np.ndarray:
        return self.sample_uniform(n).argsort(1)

    def sample_subset(self, k: int, n: int) -> np.ndarray:
        """Return [B, k] distinct integers in [0, n), in ascending order."""
        return np.sort(self.sample_uniform(n).argpartition(k - 1, 1)[:, :k], 1)

    def sample_composition(self, total: int, count: int) -> np.ndarray:
        """Return [B, count] positive lengths that sum to `total`, uniform over such lists."""
        boundaries = np.zeros((len(self.state), count + 1), np.int64)
        boundaries[:, 1:-1], boundaries[:, -1] = (
            self.sample_subset(count - 1, max(total - 1, 0)) + 1,
            total,
        )
        return boundaries[:, 1:] - boundaries[:, :-1]

    def sample_poisson_lengths(self, total: int, count: int) -> np.ndarray:
        """Return [B, count] Poisson lengths conditioned on summing to `total` (multinomial)."""
        row_count = len(self.state)
        bins = self.sample_integers(count, total) + count * np.arange(row_count)[:, None]
        return np.bincount(bins.ravel(), minlength=row_count * count).reshape(row_count, count)
