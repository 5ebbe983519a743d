"""Base classes of denoising objectives, which corrupt text windows when a batch is built.

The amount of noise depends only on a window's length, so all example lengths are known in advance,
and B windows are corrupted as one [B, L] array. Only the positions of the noise are random.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import ClassVar

import numpy as np
import torch

from archlab.batch import Batch
from archlab.data.objectives.dice import Dice
from archlab.data.objectives.language_model import build_windows
from archlab.data.split import Encoded, InfillingTemplate, Split
from archlab.data.tokenizer import Tokenizer

Infills = dict[int, list[int]]  # source index -> the tokens that replace it


@dataclass(frozen=True)
class Corrupted:
    source: np.ndarray  # [B, S]
    target: np.ndarray  # [B, T], without the EOS token
    asked: np.ndarray  # [B, A], the window indices of the text tokens in the target


class Denoiser(ABC):
    running: ClassVar[bool] = True
    in_place: ClassVar[bool] = False  # whether target tokens are predicted at their source indices

    @abstractmethod
    def marks(self, context: int) -> list[str]:
        """Return the names of the special tokens for windows of up to `context` tokens."""

    @abstractmethod
    def corrupt(self, tokens: np.ndarray, dice: Dice, tokenizer: Tokenizer) -> Corrupted: ...

    def extract_infills(
        self, example: Corrupted, output: list[int], tokenizer: Tokenizer
    ) -> Infills | None:
        """Return the tokens that `output` gives each blank, or None if it is the full text."""
        return None

    def build_template(self, tokenizer: Tokenizer) -> InfillingTemplate:
        return InfillingTemplate()

    def examples(self, data: Encoded) -> Split:
        return build_denoising_split(data, [self], [1.0])


def build_denoising_split(
    data: Encoded, denoisers: Sequence[Denoiser], weights: Sequence[float]
) -> Split:
    """Assign windows to `denoisers` deterministically, in proportion to `weights`."""
    clean = build_windows(data, 0)
    quantiles = (np.arange(len(clean)) + 0.5) * (5**0.5 - 1) / 2 % 1  # low-discrepancy sequence
    return DenoisingSplit(
        data.tokenizer,
        clean.target,
        clean.target,
        clean.text,
        append_eos=not denoisers[0].in_place,
        generates=True,
        shift_windows=clean.shift_windows,
        frame=denoisers[0].build_template(data.tokenizer),
        denoisers=denoisers,
        denoiser_indices=np.searchsorted(np.cumsum(weights)[:-1] / sum(weights), quantiles),
        offsets=data.offsets,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class DenoisingSplit(Split):
    """A split that corrupts on demand. `source` and `target` both contain the clean windows.

    A window's noise is keyed by its index and by the epoch's shift, which depends on the seed and
    the epoch. Validation and test windows never shift, so their noise is the same in every run.
    """

    denoisers: Sequence[Denoiser]
    denoiser_indices: np.ndarray  # [N], an index into `denoisers` for each window
    offsets: np.ndarray | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "target_lengths", self._lengths[1])

    @property
    def source_lengths(self) -> np.ndarray:
        return self._lengths[0]

    @cached_property
    def _lengths(self) -> np.ndarray:
        _, first_indices, inverse = np.unique(
            self._shape_keys, return_index=True, return_inverse=True
        )
        lengths = [
            (len(e.source), len(e.target) + self.append_eos)
            for e in self._iterate_examples(first_indices)
        ]
        return np.array(lengths).T.take(inverse, 1)

    @cached_property
    def _shape_keys(self) -> np.ndarray:
        """A key that is equal for windows with the same length and denoiser."""
        return self.target.lengths * len(self.denoisers) + self.denoiser_indices

    def _iterate_groups(
        self, indices: np.ndarray, shift: np.ndarray | int = 0
    ) -> Iterator[tuple[np.ndarray, Corrupted]]:
        """Yield each group of equally shaped examples, with their positions in `indices`."""
        shifts = np.broadcast_to(shift if self.text is None else 0, len(indices))
        shapes = self._shape_keys[indices]
        for shape in np.unique(shapes):
            (rows,) = np.nonzero(shapes == shape)
            group_indices = indices[rows]
            tokens = (
                self.target[group_indices]
                .flatten(shifts[rows] * self.shift_windows)
                .reshape(len(rows), -1)
            )
            denoiser = self.denoisers[self.denoiser_indices[group_indices[0]]]
            yield rows, denoiser.corrupt(tokens, Dice(group_indices, shifts[rows]), self.tokenizer)

    def _iterate_examples(self, indices: np.ndarray, chunk_size: int = 256) -> Iterator[Corrupted]:
        """Yield the examples at `indices` individually, without the batch dimension."""
        for start in range(0, len(indices), chunk_size):
            examples_by_row: dict[int, Corrupted] = {}
            for rows, group in self._iterate_groups(
                np.asarray(indices[start : start + chunk_size], np.int64)
            ):
                examples = map(Corrupted, group.source, group.target, group.asked)
                examples_by_row.update(zip(rows.tolist(), examples, strict=True))
            yield from (examples_by_row[row] for row in range(len(examples_by_row)))

    def get_batch(self, indices: np.ndarray, shift: np.ndarray | int = 0) -> Batch:
        indices = np.asarray(indices, np.int64)
        lengths = self._lengths[:, indices]
        source_starts, target_starts = lengths.cumsum(1) - lengths  # where each example starts
        source, target = (
            np.full(side_lengths.sum(), self.tokenizer.eos) for side_lengths in lengths
        )
        prediction_indices = np.zeros_like(target) if self.denoisers[0].in_place else None
        for rows, group in self._iterate_groups(indices, shift):
            source[source_starts[rows, None] + np.arange(group.source.shape[1])] = group.source
            target_indices = target_starts[rows, None] + np.arange(group.target.shape[1])
            target[target_indices] = group.target
            if prediction_indices is not None:
                prediction_indices[target_indices] = group.asked
        a, b, c, d = map(torch.tensor, (source, lengths[0], target, lengths[1]))
        return Batch(
            a, b, c, d, None if prediction_indices is None else torch.from_numpy(prediction_indices)
        )

    @cached_property
    def target_bytes(self) -> np.ndarray:
        """The number of text bytes in each target."""
        assert self.offsets is not None, "training windows cover no fixed text"
        token_bytes = np.diff(self.offsets)
        examples = zip(
            self.target.starts, self._iterate_examples(np.arange(len(self))), strict=True
        )
        return np.array([token_bytes[start + example.asked].sum() for start, example in examples])

    def compute_scoring_digest(self) -> str:
        hasher = hashlib.sha256(self.tokenizer.digest.encode())
        names = {i: name for name, i in self.tokenizer.marks.items()}  # ids vary with init=
        for example in self._iterate_examples(np.arange(len(self))):
            sequences = [
                [names.get(i, i) for i in x.tolist()] for x in (example.source, example.target)
            ]
            hasher.update(repr([sequences, example.asked.tolist()]).encode())
        return hasher.hexdigest()[:32]

    def get_source_texts(self, indices: np.ndarray) -> list[str]:
        """Decode the sources at `indices`, including their special tokens."""
        special, texts = self.tokenizer.special_tokens, []
        for example in self._iterate_examples(indices):
            runs = [
                (mark, list(run)) for mark, run in groupby(example.source.tolist(), special.get)
            ]
            decode = self.tokenizer.backend.decode
            texts.append("".join(mark * len(run) if mark else decode(run) for mark, run in runs))
        return texts

    def decode_outputs(self, indices: np.ndarray, outputs: list[list[int]]) -> list[str]:
        """Return the text of the windows as reconstructed from `outputs`."""
        restored = []
        for index, example, output in zip(
            indices, self._iterate_examples(indices), outputs, strict=True
        ):
            if (fills := self._extract_infills(index, example, output)) is not None:
                source = enumerate(example.source.tolist())
                output = [
                    token for i, source_token in source for token in fills.get(i, [source_token])
                ]
            restored.append(output)
        return self.tokenizer.decode(restored)

    def compute_output_statistics(
        self, indices: np.ndarray, outputs: list[list[int]]
    ) -> dict[str, np.ndarray]:
        """Count each example's blanks, and those that `outputs` restores exactly."""
        # It has no blanks.
        if self._extract_infills(0, next(self._iterate_examples(np.zeros(1))), []) is None:
            return {}
        counts = np.zeros((2, len(indices)), np.int64)
        for row, example in enumerate(self._iterate_examples(indices)):
            sequences = example.target.tolist(), outputs[row]
            expected, actual = (
                self._extract_infills(indices[row], example, ids) or {} for ids in sequences
            )
            counts[:, row] = len(expected), sum(actual.get(i) == expected[i] for i in expected)
        return {"blanks": counts[0], "restored": counts[1]}

    def _extract_infills(self, index: int, example: Corrupted, output: list[int]) -> Infills | None:
        return self.denoisers[self.denoiser_indices[index]].extract_infills(
            example, output, self.tokenizer
        )
