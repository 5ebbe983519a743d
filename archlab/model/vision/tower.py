"""The base classes of vision towers: patch embedding, block configuration and batch planning."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.batch import ImageSpec
from archlab.errors import InvalidInputError, check_range
from archlab.model.design import Design, Size
from archlab.model.ffn import Gelu
from archlab.model.kernels.kernel import Kernel, KernelRequirements
from archlab.model.norm import PreNorm
from archlab.model.position import NoPosition, Position
from archlab.model.stack import Route, Stack
from archlab.model.transformer import Transformer
from archlab.model.vision.vision import Vision

MAX_SIDE_PIXELS, MAX_PATCHES = 4096, 2**16  # per image
MAX_CHUNK_PATCHES = 2**15  # in evaluation


def parse_positive_integers(key: str, values: Any, count: int | None = None) -> tuple[int, ...]:
    """Validate `values` as a tuple of `count` positive integers. A scalar is repeated."""
    integers = tuple(values) if isinstance(values, list | tuple) else (values,) * (count or 1)
    if not integers or len(integers) != (count or len(integers)) or {*map(type, integers)} != {int}:
        raise InvalidInputError(f"{key}={values} must list {count or 'one or more'} integers.")
    for value in integers:
        check_range(key, value, minimum=1, maximum=MAX_SIDE_PIXELS)
    return integers


@dataclass(frozen=True, kw_only=True)
class PatchVision(Vision):
    """The configuration shared by vision towers that split an image into patches."""

    mean: float | tuple[float, ...] = 0.5  # of pixels in [0, 1]; a scalar or one per channel
    std: float | tuple[float, ...] = 0.5
    resample: Literal["bilinear", "bicubic"] = "bilinear"
    expansion: float = 4.0  # the ratio of the feed-forward width to the block width
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise InvalidInputError(
                f"vision.channels={self.channels} must be 1 (grey) or 3 (colour)."
            )
        if any(
            side % patch_side
            for side, patch_side in zip(self.image_shape, self.patch_shape, strict=True)
        ):
            raise InvalidInputError(
                f"vision.patch={self.patch} must divide vision.size={self.size}."
            )
        if self.grid[0] * self.grid[1] > MAX_PATCHES:
            raise InvalidInputError(
                f"vision.size={self.size} makes over {MAX_PATCHES:,} patches. Raise vision.patch."
            )
        self.get_channel_values("mean")
        check_range("vision.std", min(self.get_channel_values("std")), above=0)
        check_range("vision.expansion", self.expansion, minimum=1, maximum=64)
        check_range("vision.norm_eps", self.norm_eps, above=0)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return parse_positive_integers("vision.size", self.size, 2)

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return parse_positive_integers("vision.patch", self.patch, 2)

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        (height, width), (patch_height, patch_width) = self.image_shape, self.patch_shape
        return height // patch_height, width // patch_width

    @property
    def token_count(self) -> int:
        raise NotImplementedError

    @property
    def head_widths(self) -> list[int]:
        """The head dimensions of the tower's blocks."""
        raise NotImplementedError

    @property
    def image_spec(self) -> ImageSpec:
        return ImageSpec(
            self.image_shape[0], self.image_shape[1], self.channels, self.resample, self.token_count
        )

    def get_channel_values(self, key: str) -> list[float]:
        setting = getattr(self, key)
        values = list(setting) if isinstance(setting, list | tuple) else [setting] * self.channels
        if len(values) != self.channels or not {*map(type, values)} <= {int, float}:
            raise InvalidInputError(
                f"vision.{key}={setting} must be a number, or one for each channel."
            )
        return [float(value) for value in values]

    def extend_requirements(self, requirements: KernelRequirements) -> KernelRequirements:
        """Return `requirements` with the most restrictive head dimension of the model and tower.

        That is one which is not a multiple of 8 or exceeds 256, and otherwise the smallest.
        """
        head_dim = min(
            [requirements.head, *self.head_widths], key=lambda n: (n % 8 == 0 and n <= 256, n)
        )
        return replace(requirements, head=head_dim)

    def build_block_design(self, design: Design, width: int, depth: int, heads: int) -> Design:
        """Return the papers' block design, whatever the model's, so all arms get equal towers."""
        return Design(
            vocabulary=design.vocabulary,
            bos=design.bos,
            size=Size(width, depth, heads, ffn=round(self.expansion * width)),
            norm=PreNorm,
            position=NoPosition,
            ffn=Gelu,
            stack=Stack,
            kernel=design.kernel,
            bias=True,
            norm_eps=self.norm_eps,
            dropout=design.dropout,
            attention_dropout=design.attention_dropout,
            gradient_checkpointing=design.gradient_checkpointing,
        )

    def check_model(self, model: Transformer) -> None:
        if model.design.memory.stateful:
            raise InvalidInputError("A memory supports only text, not images. Use memory=none.")
        if type(model.decoder.position).create_tracker is not Position.create_tracker:
            raise InvalidInputError(
                "This position scheme is defined for the blanks of a text, not for images. "
                "With vision=, use position=rope or position=learned."
            )
        if model.design.markers.continues_source:
            raise InvalidInputError(
                "tokens.start=[] cannot be used with images. Use tokens.start=null."
            )


@dataclass(frozen=True)
class ImageInputs:
    """A planned chunk of images. Like any plan it holds only int64, so one copy transfers it."""

    pixels: Tensor  # eight uint8 values per int64
    image_count: int
    routes: tuple[Route, ...]  # for the tower's stacks


class Tower(nn.Module):
    """Maps images to source token embeddings. A subclass adds the layers after patch embedding."""

    mean: Tensor
    std: Tensor

    def __init__(self, vision: PatchVision, width: int) -> None:
        super().__init__()
        self.vision = vision
        self.patches = nn.Linear(
            vision.channels * vision.patch_shape[0] * vision.patch_shape[1], width
        )
        for key in ("mean", "std"):
            values = torch.tensor(vision.get_channel_values(key))[:, None, None]
            self.register_buffer(key, values, persistent=False)

    def build_routes(self, image_count: int, kernel: Kernel, device: str) -> tuple[Route, ...]:
        raise NotImplementedError

    def compute_features(self, images: ImageInputs) -> Tensor:
        """Return features [B * tokens, tower width], before the projection to the model width."""
        raise NotImplementedError

    def count_flops(self, image_count: int) -> int:
        """Return the forward FLOPs of matrix multiplications for `image_count` images."""
        raise NotImplementedError

    def plan_images(self, images: Tensor, kernel: Kernel, device: str) -> tuple[ImageInputs, ...]:
        """Return the planned `images`: one chunk in training, and bounded chunks in evaluation.

        Evaluation sizes its batches by the tower's output tokens, which may be far fewer than
        patches.
        """
        expected_shape = self.vision.channels, *self.vision.image_shape
        if images.dtype != torch.uint8 or images.shape[1:] != expected_shape:
            raise InvalidInputError(
                f"This model takes images of {list(expected_shape)} in uint8, not "
                f"{list(images.shape[1:])} in {images.dtype}. See vision.size and vision.channels."
            )
        chunk_size = max(MAX_CHUNK_PATCHES // (self.vision.grid[0] * self.vision.grid[1]), 1)
        return tuple(
            ImageInputs(
                F.pad(chunk.flatten(), (0, 8 - chunk.numel() % 8)).view(torch.int64),
                len(chunk),
                self.build_routes(len(chunk), kernel, device),
            )
            for chunk in ([images] if self.training else images.split(chunk_size))
        )

    def embed_patches(self, images: ImageInputs) -> Tensor:
        """Return patch embeddings [B, rows * columns, width] in row-major order."""
        vision, (rows, columns), (patch_height, patch_width) = (
            self.vision,
            self.vision.grid,
            self.vision.patch_shape,
        )
        shape = torch.Size([images.image_count, vision.channels, *vision.image_shape])
        pixels = images.pixels.view(torch.uint8)[: shape.numel()].view(shape)
        x = (pixels.to(self.mean.dtype) / 255 - self.mean) / self.std
        x = x.view(*shape[:2], rows, patch_height, columns, patch_width).permute(0, 2, 4, 1, 3, 5)
        x = self.patches(x.flatten(3).flatten(0, 2)).to(self.mean.dtype)
        return x.unflatten(0, (images.image_count, rows * columns))

    def count_patch_flops(self, image_count: int) -> int:
        return (
            2
            * image_count
            * self.vision.grid[0]
            * self.vision.grid[1]
            * self.patches.weight.numel()
        )

    def count_training_flops(self, image_count: int) -> int:
        """Return the forward and backward FLOPs. Pixels need no gradient."""
        return 3 * self.count_flops(image_count) - self.count_patch_flops(image_count)
