"""T5's span corruption (Raffel et al. 2020, sections 3.1.4 and 3.3.4).

a b c d e f g   ->   (a <0> d e f <1>,   <0> b c <1> g </s>)

As in T5's code, kept and masked spans alternate, and the window ends in a masked one. A single
span has a random offset, since at the end it would make this a prefix language model.
"""

from dataclasses import dataclass

import numpy as np

from archlab.data.keys import check_fraction
from archlab.data.objectives.cutting import (
    WindowSpans,
    check_span_length,
    compute_noise_counts,
    generate_mark_names,
    prepend_column,
)
from archlab.data.objectives.dice import Dice
from archlab.data.objectives.noise import Corrupted, Denoiser, Infills
from archlab.data.split import InfillingTemplate
from archlab.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class SpanCorruption(Denoiser):
    rate: float = 0.15
    span: float = 3.0

    def __post_init__(self) -> None:
        check_fraction("objective.rate", self.rate)
        check_span_length("objective.span", self.span)

    @property
    def is_sequential(self) -> bool:
        """Whether a single masked span is placed at the end of the window."""
        return False

    def marks(self, context: int) -> list[str]:
        return generate_mark_names(
            "extra_id", compute_noise_counts(context, self.rate, self.span)[1]
        )

    def corrupt(self, tokens: np.ndarray, dice: Dice, tokenizer: Tokenizer) -> Corrupted:
        length = tokens.shape[1]
        masked_count, span_count = compute_noise_counts(length, self.rate, self.span)
        if span_count == 1 and not self.is_sequential:
            spans = WindowSpans.sample_starts(np.full((len(tokens), 1), masked_count), length, dice)
        else:
            kept_lengths = dice.sample_composition(length - masked_count, span_count)
            spans = WindowSpans.from_kept_counts(
                kept_lengths.cumsum(1), dice.sample_composition(masked_count, span_count)
            )
        sentinels = np.array(tokenizer.mark_series["extra_id"][:span_count])
        source = spans.get_complement(length).join_tokens(tokens, sentinels)
        target = prepend_column(sentinels[0], spans.join_tokens(tokens, sentinels[1:]))
        return Corrupted(source, target, spans.token_indices)

    def extract_infills(
        self, example: Corrupted, output: list[int], tokenizer: Tokenizer
    ) -> Infills:
        """Return the tokens after the first occurrence of each sentinel in `output`."""
        sentinels = set(tokenizer.mark_series["extra_id"])
        sentinel_indices = {
            token: i for i, token in enumerate(example.source.tolist()) if token in sentinels
        }
        fills, fill = Infills(), list[int]()
        for token in output:
            if token not in sentinels:
                fill.append(token)
                continue
            fill = []
            if token in sentinel_indices:
                fills.setdefault(sentinel_indices[token], fill)
        return fills

    def build_template(self, tokenizer: Tokenizer) -> InfillingTemplate:
        sentinels = tokenizer.mark_series["extra_id"]
        return InfillingTemplate(after=sentinels[:1], lead=sentinels[:1], writes=sentinels)
