"""Variable-length sequences, as slices of one flat array that may be memory-mapped."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class RaggedArray:
    """Sequence i is `values[starts[i] : starts[i] + lengths[i]]`: token ids, or UTF-8 bytes."""

    values: np.ndarray
    starts: np.ndarray  # [N]
    lengths: np.ndarray  # [N]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, selection: np.ndarray | slice) -> Self:
        return type(self)(self.values, self.starts[selection], self.lengths[selection])

    def flatten(self, shift: np.ndarray | int = 0) -> np.ndarray:
        """Concatenate the sequences, reading each at offset `shift` and wrapping around."""
        output_starts = np.cumsum(self.lengths) - self.lengths
        offsets = np.repeat(self.starts + shift - output_starts, self.lengths)
        return self.values.take(offsets + np.arange(len(offsets)), mode="wrap")

    def to_strings(self) -> list[str]:
        data = self.values.data
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [str(data[start : start + length], "utf-8") for start, length in spans]

    def iterate_chunks(self, size: int = 2**19) -> Iterator[Self]:
        """Yield groups of entire sequences with about `size` values each, to bound memory."""
        ends = np.cumsum(self.lengths + 1)
        boundaries = np.searchsorted(ends, np.arange(size, ends.max(initial=0), size))
        for start, stop in pairwise(np.unique([0, *boundaries, len(self)])):
            yield self[start:stop]

    def iterate_strings(self) -> Iterator[str]:
        """Decode the sequences as UTF-8 lazily, one chunk at a time."""
        for chunk in self.iterate_chunks():
            yield from chunk.to_strings()

    def save_index(self, path: Path) -> None:
        np.save(path.with_suffix(".starts.npy"), self.starts)
        np.save(path.with_suffix(".lengths.npy"), self.lengths)

    @classmethod
    def load(cls, path: Path, dtype: type) -> Self:
        file = path.with_suffix(".bin")
        values = np.memmap(file, dtype, "r") if file.stat().st_size else np.empty(0, dtype)
        index = (np.load(path.with_suffix(f".{name}.npy"), "r") for name in ("starts", "lengths"))
        return cls(np.asarray(values), *map(np.asarray, index))


class RaggedArrayWriter:
    """Appends sequences to a file. Only their lengths stay in memory."""

    def __init__(self, path: Path) -> None:
        self.file = path.with_suffix(".bin").open("wb")
        self.lengths = array("q")

    def append(self, values: bytes | array) -> None:
        self.file.write(values)
        self.lengths.append(len(values))


@contextmanager
def open_ragged_writer(path: Path) -> Iterator[RaggedArrayWriter]:
    """Open a writer whose sequences `RaggedArray.load(path, dtype)` can read after it closes."""
    writer = RaggedArrayWriter(path)
    with writer.file:
        yield writer
    lengths = np.asarray(writer.lengths)
    RaggedArray(np.empty(0), np.cumsum(lengths) - lengths, lengths).save_index(path)
