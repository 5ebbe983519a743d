"""UL2's mixture of denoisers (Tay et al. 2023), with the weights of U-PaLM (Tay et al. 2022).

Each denoiser is span corruption with its own settings, prefixed with a mode token:

    sequential   (<s2s> a b c d e <0>,   <0> f g </s>)
    regular      (<nlu> a <0> c d e f <1>,   <0> b <1> g </s>)
    extreme      (<nlg> a <0> e f <1>,   <0> b c d <1> g </s>)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from archlab.data.keys import MAX_TOKENS, check_fraction, check_value
from archlab.data.objectives.cutting import check_span_length, prepend_column
from archlab.data.objectives.dice import Dice
from archlab.data.objectives.noise import Corrupted, build_denoising_split
from archlab.data.objectives.span_corruption import SpanCorruption
from archlab.data.split import Encoded, InfillingTemplate, Split
from archlab.data.tokenizer import Tokenizer

SpanSettings = Sequence[Sequence[float]]  # a mean span and a rate for each denoiser
SUFFIX_LENGTH_COUNT = 8  # evenly spaced suffix lengths of the sequential denoiser


@dataclass(frozen=True)
class ModeDenoiser(SpanCorruption):
    """Span corruption with the mode token `name` prepended to the source."""

    name: str = "s2s"

    @property
    def is_sequential(self) -> bool:
        return self.name == "s2s"

    def marks(self, context: int) -> list[str]:
        return [*super().marks(context), self.name]

    def corrupt(self, tokens: np.ndarray, dice: Dice, tokenizer: Tokenizer) -> Corrupted:
        corrupted = super().corrupt(tokens, dice, tokenizer)
        return replace(
            corrupted, source=prepend_column(tokenizer.marks[self.name], corrupted.source)
        )

    def build_template(self, tokenizer: Tokenizer) -> InfillingTemplate:
        return replace(super().build_template(tokenizer), before=[tokenizer.marks[self.name]])


@dataclass(frozen=True)
class Mixture:
    shares: Sequence[float] = (0.5, 0.25, 0.25)  # sequential, regular, extreme
    suffix: float = 0.25
    regular: SpanSettings = ((3, 0.15), (8, 0.15))
    extreme: SpanSettings = ((3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5))

    running: ClassVar[bool] = True

    def __post_init__(self) -> None:
        valid = is_number_list(self.shares, 3) and min(self.shares) >= 0 and sum(self.shares) > 0
        expected = "three weights, for sequential, regular and extreme, such as [2,1,1]"
        check_value("objective.shares", self.shares, valid, expected)
        check_value(
            "objective.suffix", self.suffix, 0 < self.suffix <= 0.5, "above 0 and at most 0.5"
        )
        for key, settings in (("regular", self.regular), ("extreme", self.extreme)):
            is_pair_list = isinstance(settings, list | tuple) and all(
                is_number_list(s, 2) for s in settings
            )
            expected = "a list of [mean span, rate], such as [[3,0.15]]"
            check_value(f"objective.{key}", settings, is_pair_list and len(settings) > 0, expected)
            for span, rate in settings:
                check_span_length(f"A span in objective.{key}", span)
                check_fraction(f"A rate in objective.{key}", rate)

    def build_denoisers(self) -> list[tuple[ModeDenoiser, float]]:
        """Return (denoiser, weight) pairs. Sequential ones, used for prompts, come first."""
        suffixes = [
            (MAX_TOKENS, self.suffix * (2 * i + 1) / SUFFIX_LENGTH_COUNT)
            for i in range(SUFFIX_LENGTH_COUNT)
        ]
        modes = {"s2s": suffixes, "nlu": self.regular, "nlg": self.extreme}
        return [
            (ModeDenoiser(rate, span, name), weight / len(settings))
            for (name, settings), weight in zip(modes.items(), self.shares, strict=True)
            for span, rate in settings
            if weight
        ]

    def marks(self, context: int) -> list[str]:
        return [mark for denoiser, _ in self.build_denoisers() for mark in denoiser.marks(context)]

    def examples(self, data: Encoded) -> Split:
        return build_denoising_split(data, *zip(*self.build_denoisers(), strict=True))


def is_number_list(value: object, count: int) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == count
        and all(type(x) in (int, float) and math.isfinite(x) for x in value)
    )
