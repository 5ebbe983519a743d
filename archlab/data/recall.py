"""A key-value recall task over long sources, for comparing attention patterns."""

import random
import string
from dataclasses import dataclass

from archlab.data.generated import SyntheticTask
from archlab.data.keys import check_integer


@dataclass(frozen=True, kw_only=True)
class Recall(SyntheticTask):
    """. Bc . . . Af . . -> Af Bc, where the length is the number of words in the source.

    Each key occurs once in the source, at a random index, followed by its value.
    """

    train_lengths: list[int] | int = 256
    keys: int = 8
    values: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("data.keys", self.keys, 1, 26)
        check_integer("data.values", self.values, 2, 26)
        # The minimum fits every key, and yields enough distinct examples for both splits.
        for split in ("train", "test"):
            check_integer(
                f"The shortest of data.{split}_lengths", self.get_length_range(split)[0], 32, 4000
            )

    def generate_example(self, length: int, rng: random.Random) -> tuple[str, str]:
        values = rng.choices(string.ascii_lowercase[: self.values], k=self.keys)
        facts = [key + value for key, value in zip(string.ascii_uppercase, values, strict=False)]
        words = ["."] * length
        for index, fact in zip(rng.sample(range(length), self.keys), facts, strict=True):
            words[index] = fact
        return " ".join(words), " ".join(facts)
