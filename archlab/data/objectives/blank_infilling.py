"""GLM's autoregressive blank infilling (Du et al. 2022, section 2).

a b c d e f   ->   (a b <1> d <0>,   e f <end> c </s>)

Spans are generated in random order, and blanks are numbered in that order. Two-dimensional
positions (`archlab.model.two_dimensional`) embed all blanks as the same mask token,
and give each span the position of its blank, as in the paper.
"""

from dataclasses import dataclass

import numpy as np

from archlab.data.keys import check_fraction
from archlab.data.objectives.cutting import (
    WindowSpans,
    check_span_length,
    compute_noise_counts,
    generate_mark_names,
)
from archlab.data.objectives.dice import Dice
from archlab.data.objectives.noise import Corrupted, Denoiser, Infills
from archlab.data.split import InfillingTemplate
from archlab.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class BlankInfilling(Denoiser):
    rate: float = 0.15
    span: float = 3.0
    shuffle: bool = True

    def __post_init__(self) -> None:
        check_fraction("objective.rate", self.rate)
        check_span_length("objective.span", self.span)

    def marks(self, context: int) -> list[str]:
        return [
            "end_of_span",
            *generate_mark_names("blank", compute_noise_counts(context, self.rate, self.span)[1]),
        ]

    def corrupt(self, tokens: np.ndarray, dice: Dice, tokenizer: Tokenizer) -> Corrupted:
        length = tokens.shape[1]
        masked_count, span_count = compute_noise_counts(length, self.rate, self.span)
        spans = WindowSpans.sample_starts(
            1 + dice.sample_poisson_lengths(masked_count - span_count, span_count), length, dice
        )
        order = dice.permutation(span_count) if self.shuffle else np.arange(span_count)[None]
        blanks = np.array(tokenizer.mark_series["blank"])[order.argsort(1)]
        shuffled = WindowSpans(
            *(np.take_along_axis(x, order, 1) for x in (spans.starts, spans.lengths))
        )
        source = spans.get_complement(length).join_tokens(tokens, blanks)
        target = shuffled.join_tokens(tokens, tokenizer.marks["end_of_span"])
        return Corrupted(source, target, shuffled.token_indices)

    def extract_infills(
        self, example: Corrupted, output: list[int], tokenizer: Tokenizer
    ) -> Infills:
        spans: list[list[int]] = [[]]
        for token in output:
            if token == tokenizer.marks["end_of_span"]:
                spans.append([])
            else:
                spans[-1].append(token)
        source_indices = {token: i for i, token in enumerate(example.source.tolist())}
        blank_spans = zip(tokenizer.mark_series["blank"], spans, strict=False)
        return {
            source_indices[blank]: span for blank, span in blank_spans if blank in source_indices
        }

    def build_template(self, tokenizer: Tokenizer) -> InfillingTemplate:
        return InfillingTemplate(
            after=tokenizer.mark_series["blank"][:1], writes=[tokenizer.marks["end_of_span"]]
        )
