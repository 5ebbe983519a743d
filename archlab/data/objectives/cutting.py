"""Remove spans from B windows of equal length, and replace them with special tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from archlab.data.keys import MAX_TOKENS, check_value
from archlab.data.objectives.dice import Dice


def check_span_length(key: str, value: object) -> None:
    valid = isinstance(value, int | float) and 1 <= value <= MAX_TOKENS
    check_value(key, value, valid, f"a number from 1 to {MAX_TOKENS:,}")


def compute_noise_counts(length: int, rate: float, mean_span_length: float) -> tuple[int, int]:
    """Return the numbers of masked tokens and of spans, leaving tokens to separate the spans."""
    masked_count = max(min(round(length * rate), length - 1), 1)
    return masked_count, max(min(round(masked_count / mean_span_length), length - masked_count), 1)


def generate_mark_names(name: str, min_count: int) -> list[str]:
    """Return at least `min_count` mark names, rounded up to a multiple of 100 as in T5.

    The rounding keeps the vocabulary the same for most settings.
    """
    return [f"{name}_{i}" for i in range(-(-min_count // 100) * 100)]


def prepend_column(value: int, rows: np.ndarray) -> np.ndarray:
    return np.concatenate([np.full((len(rows), 1), value), rows], 1)


@dataclass(frozen=True)
class WindowSpans:
    """n spans in each of B windows. Their total length is the same in every window."""

    starts: np.ndarray  # [B, n]
    lengths: np.ndarray  # [B, n]

    @classmethod
    def from_kept_counts(cls, kept_counts: np.ndarray, lengths: np.ndarray) -> Self:
        """Build spans of `lengths`, each preceded by a total of `kept_counts` unmasked tokens."""
        return cls(kept_counts + lengths.cumsum(1) - lengths, lengths)

    @classmethod
    def sample_starts(cls, lengths: np.ndarray, window_length: int, dice: Dice) -> Self:
        """Build spans of `lengths` at random, non-adjacent offsets in each window."""
        return cls.from_kept_counts(
            dice.sample_subset(lengths.shape[1], window_length - lengths[0].sum() + 1), lengths
        )

    def get_complement(self, window_length: int) -> "WindowSpans":
        """Return the n + 1 spans before, between and after these."""
        starts = prepend_column(0, self.starts + self.lengths)
        stops = np.concatenate([self.starts, np.full((len(starts), 1), window_length)], 1)
        return WindowSpans(starts, stops - starts)

    @cached_property
    def token_indices(self) -> np.ndarray:
        """The window indices of the spans' tokens, concatenated."""
        offsets = self.starts - (self.lengths.cumsum(1) - self.lengths)
        offsets = np.repeat(offsets.ravel(), self.lengths.ravel()).reshape(len(offsets), -1)
        return offsets + np.arange(offsets.shape[1])

    def join_tokens(self, tokens: np.ndarray, separators: np.ndarray | int) -> np.ndarray:
        """Join the spans' `tokens` with `separators`: one id, [n - 1] or [B, n - 1]."""
        rows = np.arange(len(tokens))[:, None]
        span_tokens = tokens[rows, self.token_indices]
        separator_indices = self.lengths[:, :-1].cumsum(1) + np.arange(self.lengths.shape[1] - 1)
        joined = np.full((len(span_tokens), span_tokens.shape[1] + separator_indices.shape[1]), -1)
        joined[rows, separator_indices] = separators
        joined[joined < 0] = span_tokens.ravel()
        return joined
