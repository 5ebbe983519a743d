"""Confidence intervals and tests that include both seed variance and test-sample variance.

A delete-a-block jackknife turns an arm's scores into a seeds-by-blocks table, whose variance splits
into a seed part and a test-sample part. Each part keeps its own t quantile, as in Banerjee's
solution of the Behrens-Fisher problem. Pooling their degrees of freedom (Welch-Satterthwaite)
would be tighter, but with three seeds its false positive rate is too high.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import optimize, special, stats

from archlab.evaluation.metrics import METRIC_COLUMNS, compute_corpus_score

ALPHA = 0.05
POWER = 0.8
MAX_BLOCKS = 200


@dataclass(frozen=True)
class Estimate:
    """A value, and its independent sources of noise as (variance, degrees of freedom).

    `noise` is empty when it is unknown, as with one seed. Then there is no interval and no test.
    """

    value: float
    noise: tuple[tuple[float, int], ...] = ()

    def get_margin(self, alpha: float = ALPHA) -> float:
        """Return the half-width of the confidence interval at level 1 - `alpha`."""
        squares = [special.stdtrit(dof, alpha / 2) ** 2 * v for v, dof in self.noise]
        return math.sqrt(sum(squares)) if squares else math.inf

    @property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        margin = self.get_margin()
        return (self.value - margin, self.value + margin) if self.noise else (None, None)

    @property
    def p(self) -> float:
        """The two-sided p-value against zero: the `alpha` at which the interval reaches zero."""
        magnitude, epsilon = abs(self.value), 1e-12
        if not self.noise or magnitude < epsilon:  # ignore rounding error between equal scores
            return 1.0
        if self.get_margin(epsilon) <= magnitude:
            return epsilon
        log_p = optimize.brentq(
            lambda x: self.get_margin(math.exp(x)) - magnitude, math.log(epsilon), 0
        )
        return math.exp(log_p)

    def compute_detectable_effect(self, test_count: int) -> float:
        """Return the smallest effect that one of `test_count` tests detects with power `POWER`."""
        squares = [
            _compute_noncentrality(dof, ALPHA / test_count) ** 2 * v for v, dof in self.noise
        ]
        return math.sqrt(sum(squares)) if squares else math.inf


def extrapolate_seeds(current: Estimate, extra_seeds: int) -> Estimate:
    """Return `current` with the noise expected if each arm had `extra_seeds` more seeds."""
    *seed_noise, example_noise = current.noise
    reduced = [
        (v * (dof + 1) / (dof + 1 + extra_seeds), dof + extra_seeds) for v, dof in seed_noise
    ]
    return Estimate(current.value, (*reduced, example_noise))


@cache
def _compute_noncentrality(dof: int, alpha: float) -> float:
    """Return the effect, in standard errors, that a t-test detects with power `POWER`."""
    critical = stats.t.isf(alpha / 2, dof)
    return optimize.brentq(lambda x: stats.nct.sf(critical, dof, x) - POWER, 0, 2 * critical + 2)


def compute_jackknife(metric: str, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a run's score, then each block's centred jackknife pseudo-value. [1 + blocks]

    Examples are assigned to blocks at random, identically in every run, so that runs can be paired.
    """
    example_count = len(columns[METRIC_COLUMNS[metric][0]])
    block_count = min(example_count, MAX_BLOCKS)
    order = np.random.default_rng(0).permutation(example_count)
    starts = np.arange(block_count) * example_count // block_count
    sums = {name: np.add.reduceat(columns[name][order], starts) for name in METRIC_COLUMNS[metric]}
    totals = {name: column.sum(0) for name, column in sums.items()}
    leave_one_out: np.ndarray = np.array(
        [
            compute_corpus_score(
                metric, {name: totals[name] - sums[name][b] for name in sums}, example_count - size
            )
            for b, size in enumerate(np.diff(starts, append=example_count).tolist())
        ]
    )
    return np.r_[
        compute_corpus_score(metric, totals, example_count),
        (block_count - 1) * (leave_one_out.mean() - leave_one_out),
    ]


def estimate_mean(*samples: np.ndarray) -> Estimate:
    """Estimate the sum of the means of `samples`, each a [seeds, 1 + blocks] jackknife table.

    `estimate_mean(a)` is an arm's mean, `estimate_mean(a - b)` a difference paired by seed, and
    `estimate_mean(a, -b)` a difference between arms whose seeds are unrelated.
    """
    total = np.sum([sample.mean(0) for sample in samples], axis=0)
    value, block_count = float(total[0]), len(total) - 1
    if block_count < 2 or min(map(len, samples)) < 2 or not np.isfinite(total).all():
        return Estimate(value)
    seed_noise = [(float(s[:, 0].var(ddof=1)) / len(s), len(s) - 1) for s in samples]
    # The seed-by-example interaction is already included in the variance over seeds.
    interaction = sum(s[:, 1:].var(0, ddof=1).sum() / (block_count - 1) / len(s) for s in samples)
    example_variance = max(float(total[1:].var(ddof=1) - interaction), 0.0) / block_count
    return Estimate(value, (*seed_noise, (example_variance, block_count - 1)))


def apply_holm_correction(p: Sequence[float]) -> list[float]:
    """Return the Holm-adjusted p-values, which control the family-wise error rate."""
    order = np.argsort(p)
    adjusted = np.maximum.accumulate(np.sort(p) * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


@dataclass(frozen=True)
class PowerLaw:
    """loss = scale * size ** -exponent, fitted by least squares on the logarithms."""

    sizes: np.ndarray
    losses: np.ndarray
    scale: float
    exponent: Estimate

    @classmethod
    def fit(cls, sizes: Sequence[float], losses: Sequence[float]) -> "PowerLaw":
        """Fit one mean loss per size: seeds as separate points would hide a poor fit."""
        line = stats.linregress(np.log(sizes), np.log(losses))
        exponent = Estimate(-float(line.slope), ((float(line.stderr) ** 2, len(sizes) - 2),))
        return cls(np.array(sizes), np.array(losses), math.exp(line.intercept), exponent)

    def predict_band(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the lower 95% bound, the fitted loss and the upper bound at `sizes`."""
        logs, fitted = np.log(self.sizes), self.scale * sizes**-self.exponent.value
        leverage = np.sqrt(logs.var() + (np.log(sizes) - logs.mean()) ** 2)
        factor = np.exp(self.exponent.get_margin() * leverage)
        return fitted / factor, fitted, fitted * factor
