"""Synthetic running text with long-range dependencies between tokens."""

import random
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from archlab.data.keys import check_integer
from archlab.data.sources import DOCUMENT_START, SPLITS, Row, Source


@dataclass(frozen=True, kw_only=True)
class Facts(Source):
    """Each document maps every letter to one of ten words, and lists random pairs: q qd x xa q qd

    A model can predict the word after a letter only if it attends to an earlier pair with that
    letter in the same document. The nearest is `keys` pairs back on average.
    """

    keys: int = 12
    pairs: int = 63
    train_documents: int = 4000
    test_documents: int = 100
    context: int = 16

    running: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("data.keys", self.keys, 1, 26)
        check_integer("data.pairs", self.pairs, 1, 100_000)
        check_integer("data.train_documents", self.train_documents, 1, 10_000_000)
        check_integer("data.test_documents", self.test_documents, 1, 100_000)
        check_integer("data.context", self.context, 2)

    def has(self, split: str) -> bool:
        return split in SPLITS

    def rows(self, split: str) -> Iterator[Row]:
        rng, letters = random.Random(split), string.ascii_lowercase[: self.keys]
        for _ in range(self.train_documents if split == "train" else self.test_documents):
            facts = [f"{letter} {letter}{rng.choice('abcdefghij')}" for letter in letters]
            yield DOCUMENT_START, [" ".join(rng.choices(facts, k=self.pairs)) + "\n"]
