"""The Swin Transformer (Liu et al. 2021): window attention on successively coarser grids.

A window is a segment of a layout, so no token is rolled and no mask is built here. For a row of
eight tokens and a window of four, blocks alternate between

    segment   0 0 0 0 1 1 1 1      0 0 1 1 1 1 2 2
    position  0 1 2 3 0 1 2 3      2 3 0 1 2 3 0 1
"""

from dataclasses import dataclass, replace
from itertools import cycle

import torch
from torch import Tensor, nn

from archlab.errors import InvalidInputError, check_range
from archlab.model.design import Design
from archlab.model.kernels.kernel import AttentionBias, Kernel, KernelRequirements, Plan
from archlab.model.layout import Layout
from archlab.model.stack import Route, Stack
from archlab.model.sublayer import TokenCounts, View
from archlab.model.vision.tower import ImageInputs, PatchVision, Tower, parse_positive_integers


@dataclass(frozen=True, kw_only=True)
class Swin(PatchVision):
    patch: int | tuple[int, int] = 4
    window: int = 4  # in tokens along a side
    width: int = 32  # of the first stage; it doubles at each later stage
    depths: tuple[int, ...] = (2, 2)
    heads: tuple[int, ...] = (2, 4)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("vision.window", self.window, minimum=1, maximum=256)
        check_range("vision.width", self.width, minimum=1, maximum=2**12)
        stage_count = len(parse_positive_integers("vision.depths", self.depths))
        for stage_index, heads in enumerate(
            parse_positive_integers("vision.heads", self.heads, stage_count)
        ):
            if (self.width << stage_index) % heads:
                raise InvalidInputError(
                    f"vision.heads={self.heads} must divide each stage's width, which doubles "
                    f"from vision.width={self.width}."
                )
        if any(side % 2 ** (stage_count - 1) for side in self.grid):
            raise InvalidInputError(
                f"vision.depths={self.depths} halves the grid of patches {stage_count - 1} times, "
                f"but it is {self.grid[0]} by {self.grid[1]}. Change vision.size or vision.patch."
            )

    @property
    def token_count(self) -> int:
        return self.grid[0] * self.grid[1] // 4 ** (len(self.depths) - 1)

    @property
    def head_widths(self) -> list[int]:
        return [(self.width << n) // heads for n, heads in enumerate(self.heads)]

    def extend_requirements(self, requirements: KernelRequirements) -> KernelRequirements:
        return replace(super().extend_requirements(requirements), bias=True)

    def build_tower(self, design: Design) -> "SwinTower":
        return SwinTower(self, design)


@dataclass(frozen=True, kw_only=True)
class WindowRoute(Route):
    shifted_plan: Plan


class RelativeBias(nn.Embedding):
    """A learned scalar per head and 2D offset.

    A position is y * (2 * window - 1) + x within its window, so the difference of two positions
    identifies their offset.
    """

    def __init__(self, window: int, heads: int) -> None:
        super().__init__((2 * window - 1) ** 2, heads)

    def compute_bias(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return self.weight[query - key + self.num_embeddings // 2, head]


class PatchMerging(nn.Module):
    """Merges each 2 x 2 group of tokens into one token of twice the width."""

    def __init__(self, width: int, grid: tuple[int, int], eps: float) -> None:
        super().__init__()
        self.grid = grid
        self.norm = nn.LayerNorm(4 * width, eps)
        self.reduce = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self.grid
        groups = x.unflatten(0, (len(x) // (rows * columns), rows // 2, 2, columns // 2, 2))
        merged = groups.permute(0, 1, 3, 4, 2, 5).flatten(3).flatten(0, 2)
        return self.reduce(self.norm(merged)).to(x.dtype)


class SwinStage(Stack):
    """Blocks on one grid, each with a relative bias, then patch merging or the final norm."""

    def __init__(self, swin: Swin, design: Design, stage_index: int) -> None:
        width = swin.width << stage_index
        depth = swin.depths[stage_index]
        heads = swin.heads[stage_index]
        super().__init__(swin.build_block_design(design, width, depth, heads), depth, causal=False)
        self.grid = (swin.grid[0] >> stage_index, swin.grid[1] >> stage_index)
        self.window = swin.window
        self.biases = nn.ModuleList([RelativeBias(swin.window, heads) for _ in range(depth)])
        if stage_index + 1 < len(swin.depths):
            self.final = PatchMerging(width, self.grid, 1e-5)

    def build_layout(self, image_count: int, shifted: bool) -> Layout:
        """Return the layout of `image_count` images. A side within one window is not shifted."""
        size = self.window
        y, x = (
            torch.arange(side) + (size - size // 2) * (shifted and side > size)
            for side in self.grid
        )
        window_rows, window_columns = int(y[-1]) // size + 1, int(x[-1]) // size + 1
        window = (y[:, None] // size * window_columns + x // size).flatten()
        segment = (
            torch.arange(image_count)[:, None] * window_rows * window_columns + window
        ).flatten()
        position = (y[:, None] % size * (2 * size - 1) + x % size).flatten().repeat(image_count)
        return Layout(segment, position, torch.zeros_like(segment))

    def build_route(self, image_count: int, kernel: Kernel, device: str) -> WindowRoute:
        unshifted = self.build_layout(image_count, False)
        shifted = self.build_layout(image_count, True)
        route = Route.from_layout(unshifted.position[:0], unshifted, kernel, device)
        return WindowRoute(**vars(route), shifted_plan=kernel.build_plan(shifted, shifted, device))

    def forward(self, x: Tensor, route: Route, encoder_states: Tensor | None = None) -> Tensor:
        return self.final(self.through(x, route, encoder_states))

    def build_views(self, route: Route, encoder_states: Tensor | None) -> list[View]:
        assert isinstance(route, WindowRoute)
        rotate, heads = self.position.rotation(route.position), self.design.size.heads
        return [
            View(self.bind_plan(plan, AttentionBias(bias.compute_bias, heads)), rotate)  # type: ignore[arg-type]
            for bias, plan in zip(self.biases, cycle([route.plan, route.shifted_plan]))
        ]

    def count_image_flops(self) -> int:
        """Return the forward FLOPs for one image."""
        token_count = self.grid[0] * self.grid[1]
        window_sizes = [
            self.build_layout(1, shifted).segment.bincount() for shifted in (False, True)
        ]
        loads = cycle(TokenCounts(token_count, token_count, int(n @ n)) for n in window_sizes)
        merge_weights = (
            self.final.reduce.weight.numel() if isinstance(self.final, PatchMerging) else 0
        )
        return (
            sum(block.flops(load) for block, load in zip(self.blocks, loads, strict=False))
            + token_count // 2 * merge_weights
        )


class SwinTower(Tower):
    """Projects the last stage's tokens to the model width and adds position embeddings."""

    def __init__(self, swin: Swin, design: Design) -> None:
        super().__init__(swin, swin.width)
        self.norm = nn.LayerNorm(swin.width)
        stages = [SwinStage(swin, design, stage_index) for stage_index in range(len(swin.depths))]
        self.stages: list[SwinStage] = nn.ModuleList(stages)  # type: ignore[assignment]
        self.out = nn.Linear(stages[-1].design.size.width, design.size.width)
        self.places = nn.Embedding(swin.token_count, design.size.width)

    def build_routes(self, image_count: int, kernel: Kernel, device: str) -> tuple[Route, ...]:
        return tuple(stage.build_route(image_count, kernel, device) for stage in self.stages)

    def compute_features(self, images: ImageInputs) -> Tensor:
        x = self.norm(self.embed_patches(images).flatten(0, 1))
        for stage, route in zip(self.stages, images.routes, strict=True):
            x = stage(x, route)
        return x

    def forward(self, images: ImageInputs) -> Tensor:
        features = self.out(self.compute_features(images))
        return features + self.places.weight.repeat(images.image_count, 1)

    def count_flops(self, image_count: int) -> int:
        projection_flops = 2 * self.vision.token_count * self.out.weight.numel()
        return self.count_patch_flops(image_count) + image_count * (
            sum(stage.count_image_flops() for stage in self.stages) + projection_flops
        )
