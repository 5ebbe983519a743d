"""BART's denoising (Lewis et al. 2020, section 2.2): sentence permutation, then text infilling.

a b . c d e .   ->   (c <mask> . a <mask> b .,   a b . c d e . </s>)

One mask token replaces a span of any length, including 0. The target is the entire window.
"""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from archlab.data.keys import check_value
from archlab.data.objectives.cutting import (
    WindowSpans,
    check_span_length,
    compute_noise_counts,
    prepend_column,
)
from archlab.data.objectives.dice import Dice
from archlab.data.objectives.noise import Corrupted, Denoiser
from archlab.data.split import Encoded, Split
from archlab.data.tokenizer import Tokenizer

SENTENCE_END_PATTERN = re.compile(r"[.!?\u3002\uff01\uff1f\u061f\u0964][\"')\]\u2019\u201d\s]*\Z")
COPYING_NOTE = (
    "Under objective=denoising most of each target can be copied from its source, "
    "which flatters every score. Compare them only with other runs of this objective."
)


@lru_cache(2)
def compute_sentence_end_mask(tokenizer: Tokenizer) -> np.ndarray:
    """Return a boolean mask over the vocabulary of the tokens that can end a sentence."""
    texts = tokenizer.decode([[token] for token in range(tokenizer.size)])
    return np.array([bool(SENTENCE_END_PATTERN.search(text)) for text in texts])


def permute_sentences(tokens: np.ndarray, dice: Dice, tokenizer: Tokenizer) -> np.ndarray:
    is_sentence_end = compute_sentence_end_mask(tokenizer)[tokens]
    sentence_ids = prepend_column(0, is_sentence_end[:, :-1] & ~is_sentence_end[:, 1:]).cumsum(1)
    keys = np.take_along_axis(dice.sample_uniform(tokens.shape[1]), sentence_ids, 1)
    return np.take_along_axis(tokens, keys.argsort(1, kind="stable"), 1)


@dataclass(frozen=True)
class Denoising(Denoiser):
    rate: float = 0.3
    span: float = 3.0
    permute: bool = True

    def __post_init__(self) -> None:
        check_value("objective.rate", self.rate, 0 <= self.rate < 1, "a number from 0 and below 1")
        check_span_length("objective.span", self.span)
        has_noise = self.permute or self.rate > 0
        check_value(
            "objective.rate", self.rate, has_noise, "above 0 when objective.permute is false"
        )

    def marks(self, context: int) -> list[str]:
        return ["mask"]

    def corrupt(self, tokens: np.ndarray, dice: Dice, tokenizer: Tokenizer) -> Corrupted:
        length = tokens.shape[1]
        source = permute_sentences(tokens, dice, tokenizer) if self.permute else tokens
        if self.rate:
            lengths = dice.sample_poisson_lengths(
                *compute_noise_counts(length, self.rate, self.span)
            )
            kept_spans = WindowSpans.sample_starts(lengths, length, dice).get_complement(length)
            source = kept_spans.join_tokens(source, tokenizer.marks["mask"])
        return Corrupted(source, tokens, np.broadcast_to(np.arange(length), tokens.shape))

    def examples(self, data: Encoded) -> Split:
        return replace(super().examples(data), notes=[COPYING_NOTE])
