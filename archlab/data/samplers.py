"""Select the examples that each optimiser step trains on."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from archlab.batch import Batch
from archlab.data.keys import check_integer
from archlab.data.split import Split
from archlab.errors import InvalidInputError


class StepBatchSampler:
    """Batches as a pure function of the data, the seed, the batch size and the step.

    The independently shuffled epochs form one infinite sequence, in which an example occupies its
    weight: 1, or its token count. Step n has the examples that start in [n * batch_size, (n + 1) *
    batch_size). All epochs have the same total weight, so any step can be computed without the
    previous ones.
    """

    def __init__(
        self, split: Split, seed: int, examples: int | None = None, tokens: int | None = None
    ) -> None:
        if (examples is None) == (tokens is None):
            raise InvalidInputError(
                "Set one of batch.examples and batch.tokens, and the other to null."
            )
        self.split, self.seed = split, seed % 2**64
        self.token_counts = split.source_lengths + split.target_lengths
        if tokens is None:
            check_integer("batch.examples", examples, 1, 2**24)
            self.weights = np.broadcast_to(np.int64(1), len(split))
        else:
            check_integer("batch.tokens", tokens, 1, 2**30)
            if tokens < self.token_counts.max():
                raise InvalidInputError(
                    f"batch.tokens is {tokens}, but the longest training example has "
                    f"{self.token_counts.max()} tokens. Increase it, or shorten the examples."
                )
            self.weights = self.token_counts
        self.batch_size = examples or tokens or 0
        self.epoch_weight = int(self.weights.sum())
        self._get_epoch_order = lru_cache(2)(self._shuffle_epoch)

    def get_batch(self, step: int, shard_index: int = 0, shard_count: int = 1) -> Batch:
        """Return one of `shard_count` contiguous shards of `step`, balanced by token count."""
        indices, shifts = self._select_examples(step)
        token_counts = self.token_counts[indices]
        midpoints = 2 * np.cumsum(token_counts) - token_counts  # doubled, to remain integers
        shard_mask = midpoints * shard_count // (2 * token_counts.sum()) == shard_index
        return self.split.get_batch(indices[shard_mask], shifts[shard_mask])

    def get_lengths(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        indices, _ = self._select_examples(step)
        return self.split.source_lengths[indices], self.split.target_lengths[indices]

    def _select_examples(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        start, stop = step * self.batch_size, (step + 1) * self.batch_size
        indices, shifts = [], []
        for epoch in range(start // self.epoch_weight, (stop - 1) // self.epoch_weight + 1):
            order, offsets, shift = self._get_epoch_order(epoch)
            a, b = np.searchsorted(
                offsets, [start - epoch * self.epoch_weight, stop - epoch * self.epoch_weight]
            )
            indices.append(order[a:b])
            shifts.append(np.full(b - a, shift))
        return np.concatenate(indices), np.concatenate(shifts)

    def _shuffle_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the epoch's permutation, each example's start offset, and the window shift."""
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(len(self.split))
        weights = self.weights[order]
        shift = int(rng.random() * self.split.shift_limit)
        return order, np.cumsum(weights) - weights, shift


def get_stream_slice(stream_count: int, shard_index: int, shard_count: int) -> slice:
    """Return the streams of shard `shard_index`, which are the same in every step."""
    return slice(
        stream_count * shard_index // shard_count, stream_count * (shard_index + 1) // shard_count
    )


class StreamBatchSampler(StepBatchSampler):
    """Running text in parallel streams: example i of a step continues that of the last step.

    Each epoch shuffles and concatenates the documents, rotates the windows by a random offset, and
    divides them into one contiguous range per stream. The remaining windows are dropped for that
    epoch.
    """

    def __init__(
        self, split: Split, seed: int, examples: int | None = None, tokens: int | None = None
    ) -> None:
        super().__init__(split, seed, examples, tokens)
        if split.continues is None:
            raise InvalidInputError(
                "batch.consecutive=true needs running text, with objective=causal-lm or prefix-lm."
            )
        self.continues = split.continues
        self.batch_size = examples or self.batch_size // int(self.token_counts.max())
        self.epoch_weight, self.steps_per_epoch = len(split), len(split) // self.batch_size
        if not self.steps_per_epoch:
            raise InvalidInputError(
                f"batch.consecutive=true reads {self.batch_size:,} windows in parallel, but "
                f"data.train has only {len(split):,}. Lower the batch size or data.context."
            )
        self._get_streams = lru_cache(2)(self._build_streams)

    def get_batch(self, step: int, shard_index: int = 0, shard_count: int = 1) -> Batch:
        indices = self._select_examples(step)[0][
            get_stream_slice(self.batch_size, shard_index, shard_count)
        ]
        continues = self.continues[indices] & (step % self.steps_per_epoch > 0)
        return replace(self.split.get_batch(indices), continues=torch.from_numpy(continues))

    def count_context_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two [streams, steps] arrays of token counts for the first epoch.

        The first counts the tokens of a window's document that its stream has read before it. The
        second counts the window's own tokens.
        """
        streams = self._get_streams(0)
        window_offsets = self.token_counts[streams].cumsum(1) - self.token_counts[streams]
        document_offsets = np.maximum.accumulate(
            np.where(self.continues[streams], 0, window_offsets), 1
        )
        return window_offsets - document_offsets, self.token_counts[streams]

    def _select_examples(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        return self._get_streams(epoch)[:, step_in_epoch], np.zeros(self.batch_size, np.int64)

    def _build_streams(self, epoch: int) -> np.ndarray:
        """Return the window indices of `epoch`, with shape [streams, steps]."""
        rng = np.random.default_rng([self.seed, epoch])
        document_ids = np.cumsum(~self.continues) - 1
        window_indices = rng.permutation(document_ids[-1] + 1)[document_ids].argsort(kind="stable")
        window_indices = np.roll(window_indices, rng.integers(len(window_indices)))
        return window_indices[: self.batch_size * self.steps_per_epoch].reshape(
            self.batch_size, self.steps_per_epoch
        )
