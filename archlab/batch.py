"""Packed batches of token ids: the only type that the data and model packages share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

Example = tuple[Sequence[int], Sequence[int]]  # source ids, target ids
IMAGE_TOKEN_ID = -1  # placeholder for a source token that the model computes from an image


@dataclass(frozen=True)
class ImageSpec:
    """The image format that a model expects, and the number of source tokens per image."""

    height: int
    width: int
    channels: int
    resample: str
    token_count: int = field(repr=False)  # excluded from the pixel cache key


class ImageTokens(list[int]):
    """An image as a source: placeholder token ids, with uint8 `pixels` of shape [C, H, W]."""

    def __init__(self, pixels: np.ndarray, tokens: int) -> None:
        super().__init__([IMAGE_TOKEN_ID] * tokens)
        self.pixels = pixels


@dataclass(frozen=True)
class Batch:
    """B examples packed without padding, as int64 tensors on the CPU.

    `target` contains exactly the tokens to predict, including the EOS token if there is one. The
    model adds the BOS token.
    """

    source: Tensor  # [S]
    source_lengths: Tensor  # [B]
    target: Tensor  # [T]
    target_lengths: Tensor  # [B]
    # [T], encoder-only models: the index in its source at which each target token is predicted
    prediction_indices: Tensor | None = None
    continues: Tensor | None = None  # [B], bool: whether the window continues a document
    images: Tensor | None = (
        None  # [B, C, H, W], uint8: the pixels of the sources' placeholder tokens
    )

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> Self:
        def pack_sequences(sequences: list[Sequence[int]]) -> tuple[Tensor, Tensor]:
            tokens = torch.tensor(
                [token for sequence in sequences for token in sequence], dtype=torch.long
            )
            return tokens, torch.tensor([len(sequence) for sequence in sequences], dtype=torch.long)

        sources, targets = [s for s, _ in examples], [t for _, t in examples]
        pixels = [source.pixels for source in sources if isinstance(source, ImageTokens)]
        images = torch.from_numpy(np.stack(pixels)) if pixels else None
        return cls(*pack_sequences(sources), *pack_sequences(targets), images=images)

    def __getitem__(self, mask: Tensor) -> "Batch":
        """Return the examples where the boolean `mask` [B] is true."""
        source_mask, target_mask = (
            mask.repeat_interleave(n) for n in (self.source_lengths, self.target_lengths)
        )
        return Batch(
            self.source[source_mask],
            self.source_lengths[mask],
            self.target[target_mask],
            self.target_lengths[mask],
            None if self.prediction_indices is None else self.prediction_indices[target_mask],
            None if self.continues is None else self.continues[mask],
            None if self.images is None else self.images[mask],
        )

    def __len__(self) -> int:
        return len(self.source_lengths)

    @property
    def token_count(self) -> int:
        return len(self.source) + len(self.target)
