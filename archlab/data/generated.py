"""Synthetic tasks that need no download. Their data does not depend on the seed."""

import random
import string
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from archlab.data import files
from archlab.data.keys import check_choice, check_integer, check_value
from archlab.data.sources import FileSource, Row, Source
from archlab.errors import InvalidInputError


def generate_scan_commands() -> dict[str, list[str]]:
    """Return all 20,910 SCAN commands with their actions (Lake and Baroni, 2018)."""
    verbs = {verb: [f"I_{verb.upper()}"] for verb in ("walk", "look", "run", "jump")}
    phrases = dict(verbs)
    for verb, actions in (verbs | {"turn": list[str]()}).items():
        for direction in ("left", "right"):
            turn = [f"I_TURN_{direction.upper()}"]
            phrases[f"{verb} {direction}"] = turn + actions
            phrases[f"{verb} opposite {direction}"] = turn * 2 + actions
            phrases[f"{verb} around {direction}"] = (turn + actions) * 4
    repeats = {"": 1, " twice": 2, " thrice": 3}
    clauses = {
        p + word: actions * n for p, actions in phrases.items() for word, n in repeats.items()
    }
    commands = dict(clauses)
    for first, a in clauses.items():
        for second, b in clauses.items():
            commands[f"{first} and {second}"] = a + b
            commands[f"{first} after {second}"] = b + a
    return commands


@dataclass(frozen=True, kw_only=True)
class Scan(Source):
    """SCAN, generated from its grammar.

    The `length` and `add-jump` splits have the published rows. `simple` is a random 80/20 split
    with the published sizes.
    """

    split: str = "simple"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("data.split", self.split, ("simple", "length", "add-jump"))

    def has(self, split: str) -> bool:
        return split != "val"

    def rows(self, split: str) -> Iterator[Row]:
        commands = list(generate_scan_commands().items())
        random.Random(0).shuffle(commands)
        for index, (command, actions) in enumerate(commands):
            is_test = {
                "simple": index % 5 == 0,
                "length": len(actions) > 22,
                "add-jump": "jump" in command and command != "jump",
            }
            if is_test[self.split] == (split == "test"):
                # The bare primitive makes up a tenth of add-jump's training set.
                copies = 1467 if self.split == "add-jump" and command == "jump" else 1
                yield from [(command, [" ".join(actions)])] * copies


@dataclass(frozen=True, kw_only=True)
class ScanFiles(FileSource):
    """Files in SCAN's format: `IN: command OUT: actions` on each line."""

    def rows(self, split: str) -> Iterator[Row]:
        for path in self.find_paths(split):
            for line_number, line in enumerate(files.read_lines(path, self.encoding), 1):
                command, separator, actions = line.partition(" OUT: ")
                if separator and command.startswith("IN: "):
                    yield command.removeprefix("IN: "), [actions]
                elif line.strip():
                    raise InvalidInputError(
                        f"{path}, line {line_number}, is not 'IN: ... OUT: ...': {line!r:.60}"
                    )


@dataclass(frozen=True, kw_only=True)
class GeneratedSource(Source):
    """A fixed number of generated examples, with lengths sampled uniformly from a range."""

    train_lengths: list[int] | int = 10
    test_lengths: list[int] | int | None = None
    train_examples: int = 50_000
    test_examples: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("data.train_examples", self.train_examples, 1, 100_000_000)
        check_integer("data.test_examples", self.test_examples, 1, 1_000_000)
        self.get_length_range("train"), self.get_length_range("test")

    def get_length_range(self, split: str) -> tuple[int, int]:
        key = "train_lengths" if self.test_lengths is None else f"{split}_lengths"
        value = getattr(self, key)
        bounds = value if isinstance(value, list | tuple) else [value, value]
        check_value(f"data.{key}", value, len(bounds) == 2, "a length, or [shortest,longest]")
        check_integer(f"The shortest of data.{key}", bounds[0], 1, 4000)
        check_integer(f"The longest of data.{key}", bounds[1], bounds[0], 4000)
        return bounds[0], bounds[1]


@dataclass(frozen=True, kw_only=True)
class SyntheticTask(GeneratedSource):
    """Random source-target pairs, with disjoint training and test splits."""

    def has(self, split: str) -> bool:
        return split != "val"

    @abstractmethod
    def generate_example(self, length: int, rng: random.Random) -> tuple[str, str]: ...

    def rows(self, split: str) -> Iterator[Row]:
        rng, bounds = random.Random(split), self.get_length_range(split)
        remaining = self.test_examples if split == "test" else self.train_examples
        # The checksum of the source assigns a fifth of all examples to the test split.
        while remaining:
            source, target = self.generate_example(rng.randint(*bounds), rng)
            if (zlib.crc32(source.encode()) % 5 == 0) == (split == "test"):
                remaining -= 1
                yield source, [target]


class Copy(SyntheticTask):
    """a b c -> a b c"""

    def generate_example(self, length: int, rng: random.Random) -> tuple[str, str]:
        letters = " ".join(rng.choices(string.ascii_lowercase, k=length))
        return letters, letters


class Reverse(Copy):
    """a b c -> c b a"""

    def generate_example(self, length: int, rng: random.Random) -> tuple[str, str]:
        letters, _ = super().generate_example(length, rng)
        return letters, letters[::-1]


class Addition(SyntheticTask):
    """4 7 + 8 5 -> 1 3 2, where the length is the number of digits in each operand."""

    def generate_example(self, length: int, rng: random.Random) -> tuple[str, str]:
        a, b = (rng.randrange(10 ** (length - 1) * (length > 1), 10**length) for _ in range(2))
        return " ".join(f"{a}+{b}"), " ".join(str(a + b))
