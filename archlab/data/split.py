"""The examples of one split, and the tokenised text from which an objective builds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
import torch

from archlab.batch import Batch, Example
from archlab.data.ragged import RaggedArray
from archlab.data.rows import TextExamples
from archlab.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from archlab.data.images import ImageStore


@dataclass(frozen=True, eq=False)
class Encoded:
    """A split's rows as token ids. For running text, `target.values` is the entire text."""

    tokenizer: Tokenizer
    source: RaggedArray
    target: RaggedArray
    text: TextExamples
    training: bool
    context: int | None  # running text only
    offsets: np.ndarray | None  # running val and test only: each token's first byte, then the end


@dataclass(frozen=True)
class InfillingTemplate:
    """The tokens that an objective adds to a prompt, so that the model fills one final blank."""

    before: Sequence[int] = field(default_factory=list)  # precedes the source
    after: Sequence[int] = field(default_factory=list)
    lead: Sequence[int] = field(default_factory=list)  # precedes the target
    writes: Sequence[int] = field(default_factory=list)  # special tokens that occur in targets

    def format_example(self, source: Sequence[int], target: Sequence[int]) -> Example:
        full_source = [*self.before, *source, *self.after] if self.before or self.after else source
        return full_source, [*self.lead, *target]

    def extract_infill(self, output: Sequence[int]) -> list[int]:
        """Return the tokens of `output` before the first special token in `writes`."""
        return list(takewhile(lambda token: token not in self.writes, output))


@dataclass(frozen=True, eq=False)
class Split:
    """Examples as slices of token arrays, gathered only when a batch is requested."""

    tokenizer: Tokenizer
    source: RaggedArray
    target: RaggedArray
    text: TextExamples | None  # None for training windows
    append_eos: bool  # whether the EOS token follows each target
    generates: bool  # whether there is a source to generate from
    bleu_tokenize: str = "13a"
    hashes: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # caveats on examples that are kept
    shift_windows: bool = True  # whether training window boundaries shift between epochs
    continues: np.ndarray | None = None  # whether each window continues a document
    frame: InfillingTemplate = field(default_factory=InfillingTemplate)
    images: "ImageStore | None" = None  # the pixels of the sources' placeholder tokens
    target_lengths: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "target_lengths", self.target.lengths + self.append_eos)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def source_lengths(self) -> np.ndarray:
        return self.source.lengths

    @property
    def target_bytes(self) -> np.ndarray:
        assert self.text is not None, "training windows cover no fixed text"
        return self.text.targets.lengths

    @property
    def shift_limit(self) -> int:
        """The exclusive upper bound of an epoch's random shift."""
        return len(self.target.values)

    def get_batch(self, indices: np.ndarray, shift: np.ndarray | int = 0) -> Batch:
        """Return the examples at `indices`. Training windows are offset by `shift` tokens."""
        indices = np.asarray(indices, np.int64)
        shift = shift if self.text is None and self.shift_windows else 0
        source, target = self.source[indices], self.target[indices]
        targets = target.flatten(shift)
        if self.append_eos:
            targets = np.insert(targets, np.cumsum(target.lengths), self.tokenizer.eos)
        arrays = source.flatten(shift), source.lengths, targets, self.target_lengths[indices]
        a, b, c, d = (torch.from_numpy(values.astype(np.int64)) for values in arrays)
        continues = None if self.continues is None else torch.from_numpy(self.continues[indices])
        images = self.images.get_pixels(indices) if self.images else None
        return Batch(a, b, c, d, continues=continues, images=images)

    def get_inputs(self, indices: np.ndarray) -> Sequence[Sequence[int]]:
        """Return the sources at `indices` for `Batch.from_examples`, without reading pixels."""
        if self.images:
            return self.images.get_image_tokens(indices)
        batch = self.get_batch(indices)
        return [source.tolist() for source in batch.source.split(batch.source_lengths.tolist())]

    def get_source_texts(self, indices: np.ndarray) -> list[str]:
        indices = np.asarray(indices, np.int64)
        if self.images:
            return self.images.get_names(indices)
        if self.text is None:
            return self._decode_sequences(self.source, indices)
        return self.text.sources[indices].to_strings()

    def get_references(self, indices: np.ndarray) -> list[list[str]]:
        indices = np.asarray(indices, np.int64)
        if self.text is None:
            return [[text] for text in self._decode_sequences(self.target, indices)]
        bounds = self.text.bounds
        return [self.text.references[bounds[i] : bounds[i + 1]].to_strings() for i in indices]

    def compute_scoring_digest(self) -> str | None:
        """Hash the sources and targets. Return None if the split's entire text is scored."""
        return self.text.compute_digest() if self.generates and self.text else None

    def decode_outputs(self, indices: np.ndarray, outputs: list[list[int]]) -> list[str]:
        """Decode `outputs` for the examples at `indices`, to compare with their references."""
        return self.tokenizer.decode(outputs)

    def compute_output_statistics(
        self, indices: np.ndarray, outputs: list[list[int]]
    ) -> dict[str, np.ndarray]:
        """Return per-output statistics that replace text metrics such as BLEU, if any."""
        return {}

    def _decode_sequences(self, sequences: RaggedArray, indices: np.ndarray) -> list[str]:
        return self.tokenizer.decode([sequences[i : i + 1].flatten().tolist() for i in indices])
