"""BERT's masked language model (Devlin et al. 2019, section 3.1), for encoder-only models.

a b c d e f   ->   (a <mask> c x e f,   b d e), at indices 1, 3 and 4

A selected token is masked, replaced by a random token, or left unchanged.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from archlab.data.keys import check_fraction, check_value
from archlab.data.objectives.cutting import compute_noise_counts
from archlab.data.objectives.dice import Dice
from archlab.data.objectives.noise import Corrupted, Denoiser, Infills
from archlab.data.split import InfillingTemplate
from archlab.data.tokenizer import Tokenizer


@lru_cache(2)
def get_non_special_ids(tokenizer: Tokenizer) -> np.ndarray:
    return np.setdiff1d(np.arange(tokenizer.size), list(tokenizer.special_tokens))


@dataclass(frozen=True)
class MaskedLM(Denoiser):
    rate: float = 0.15
    masked: float = 0.8
    replaced: float = 0.1

    in_place: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_fraction("objective.rate", self.rate)
        check_value("objective.masked", self.masked, 0 < self.masked <= 1, "above 0 and at most 1")
        valid = self.replaced >= 0 and self.masked + self.replaced <= 1
        check_value("objective.replaced", self.replaced, valid, "from 0 to 1 - objective.masked")

    def marks(self, context: int) -> list[str]:
        return ["mask"]

    def corrupt(self, tokens: np.ndarray, dice: Dice, tokenizer: Tokenizer) -> Corrupted:
        count, _ = compute_noise_counts(tokens.shape[1], self.rate, 1)
        indices, draws = dice.sample_subset(count, tokens.shape[1]), dice.sample_uniform(count)
        source, target = tokens.copy(), np.take_along_axis(tokens, indices, 1)
        random_tokens = get_non_special_ids(tokenizer)[
            dice.sample_integers(len(get_non_special_ids(tokenizer)), count)
        ]
        conditions = [draws < self.masked, draws < self.masked + self.replaced]
        replacements = np.select(conditions, [tokenizer.marks["mask"], random_tokens], target)
        np.put_along_axis(source, indices, replacements, 1)
        return Corrupted(source, target, indices)

    def extract_infills(
        self, example: Corrupted, output: list[int], tokenizer: Tokenizer
    ) -> Infills:
        return {i: [token] for i, token in zip(example.asked.tolist(), output, strict=False)}

    def build_template(self, tokenizer: Tokenizer) -> InfillingTemplate:
        return InfillingTemplate(after=[tokenizer.marks["mask"]])
