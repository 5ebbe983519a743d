"""Pairs of views for contrastive training, and the augmentations that generate them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.batch import Batch
from archlab.data.keys import check_value
from archlab.data.objectives.dice import Dice
from archlab.data.ragged import RaggedArray
from archlab.data.split import Split


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Token deletion for text; crop, rotation, flip and jitter for images. Off by default."""

    deletion: float = 0.0
    crop: float = 1.0
    rotation: float = 0.0
    flip: bool = False
    jitter: float = 0.0

    def __post_init__(self) -> None:
        for key, upper_bound in ("deletion", 1), ("jitter", 1), ("rotation", 181):
            value = getattr(self, key)
            check_value(
                f"objective.{key}",
                value,
                0 <= value < upper_bound,
                f"at least 0 and below {upper_bound}",
            )
        check_value("objective.crop", self.crop, 0 < self.crop <= 1, "above 0 and at most 1")

    def is_enabled(self, for_images: bool) -> bool:
        if for_images:
            return bool(self.crop < 1 or self.rotation or self.flip or self.jitter)
        return self.deletion > 0

    def count_kept_tokens(self, lengths: np.ndarray) -> np.ndarray:
        """Return the lengths after deletion. They are deterministic, so known in advance."""
        return np.maximum(lengths - np.rint(self.deletion * lengths).astype(np.int64), lengths > 0)

    def augment_text(self, tokens: RaggedArray, dice: Dice) -> Batch:
        max_length = int(tokens.lengths.max(initial=0))
        kept_counts = self.count_kept_tokens(tokens.lengths)
        token_mask = np.arange(max_length) < tokens.lengths[:, None]
        ranks = np.where(token_mask, dice.sample_uniform(max_length), 1).argsort(1).argsort(1)
        return build_source_batch(
            tokens.flatten()[(ranks < kept_counts[:, None])[token_mask]], kept_counts
        )

    def augment_images(self, images: Tensor, dice: Dice) -> Tensor:
        """Augment uint8 `images` [B, C, H, W], preserving dtype and shape."""
        if not len(images) or not self.is_enabled(for_images=True):
            return images
        area, *draws = torch.from_numpy(dice.sample_uniform(7)).float().T
        x, y, rotation, mirror, brightness, contrast = (2 * draw - 1 for draw in draws)
        scale = (self.crop + (1 - self.crop) * area).sqrt()
        angle = (self.rotation * rotation).deg2rad()
        cos = scale * angle.cos()
        sin = scale * angle.sin()
        aspect_ratio = images.shape[3] / images.shape[2]
        sign = torch.where(self.flip & (mirror < 0), -1, 1)
        rows = [
            sign * cos,
            -sin / aspect_ratio,
            (1 - scale) * x,
            sign * sin * aspect_ratio,
            cos,
            (1 - scale) * y,
        ]
        grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [*images.shape], False)
        augmented = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
        brightness, contrast = (
            1 + self.jitter * f.view(-1, 1, 1, 1) for f in (brightness, contrast)
        )
        augmented = brightness * torch.lerp(
            augmented.mean((1, 2, 3), keepdim=True), augmented, contrast
        )
        return augmented.round().clamp(0, 255).byte()


def build_source_batch(ids: np.ndarray, lengths: np.ndarray, images: Tensor | None = None) -> Batch:
    """Build a batch with empty targets."""
    tokens, counts = (torch.from_numpy(x.astype(np.int64)) for x in (ids, lengths))
    return Batch(tokens, counts, tokens[:0], 0 * counts, images=images)


def hash_sequences(sequences: RaggedArray) -> Tensor:
    """Return a 64-bit hash of each sequence that is stable across processes."""
    rows = (
        sequences.values[a : a + n]
        for a, n in zip(sequences.starts, sequences.lengths, strict=True)
    )
    hashes = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    return torch.tensor(np.frombuffer(hashes, np.int64))


@dataclass(frozen=True, kw_only=True)
class ContrastiveBatch(Batch):
    """The source is an example's first view, and the target its second."""

    view_batches: tuple[Batch, Batch]  # each view as a source
    content_hashes: Tensor  # [B, 2]: the hash of each view's input before augmentation


@dataclass(frozen=True, eq=False, kw_only=True)
class ContrastiveSplit(Split):
    """Contrastive training examples. A view depends only on the seed, epoch and example."""

    augmentation: Augmentation = field(default_factory=Augmentation)
    is_image_view: tuple[bool, bool]  # whether each view is an image

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "target_lengths", self.get_view_lengths(self.target, self.is_image_view[1])
        )

    @cached_property
    def source_lengths(self) -> np.ndarray:
        return self.get_view_lengths(self.source, self.is_image_view[0])

    @property
    def shift_limit(self) -> int:
        """The bound of the shift, which here only seeds the augmentations of an epoch."""
        return 2**53

    def get_view_lengths(self, sequences: RaggedArray, is_image: bool) -> np.ndarray:
        return (
            sequences.lengths
            if is_image
            else self.augmentation.count_kept_tokens(sequences.lengths)
        )

    def get_inputs(self, indices: np.ndarray) -> Sequence[Sequence[int]]:
        return Split.get_inputs(replace(self, augmentation=Augmentation()), indices)

    def get_batch(self, indices: np.ndarray, shift: np.ndarray | int = 0) -> ContrastiveBatch:
        indices, views, hashes = np.asarray(indices, np.int64), [], []
        images = super().get_batch(indices).images if self.is_image_view[0] else None
        for view_index, tokens in enumerate((self.source[indices], self.target[indices])):
            dice = Dice(indices, shift + 0 * indices, view_index + 0 * indices)
            if self.is_image_view[view_index]:
                assert images is not None and self.text is not None
                augmented = self.augmentation.augment_images(images, dice)
                views.append(build_source_batch(tokens.flatten(), tokens.lengths, augmented))
                hashes.append(hash_sequences(self.text.sources[indices]))
            else:
                views.append(self.augmentation.augment_text(tokens, dice))
                hashes.append(hash_sequences(tokens))
        first, second = views
        combined = replace(first, target=second.source, target_lengths=second.source_lengths)
        return ContrastiveBatch(
            **vars(combined), view_batches=(first, second), content_hashes=torch.stack(hashes, 1)
        )
