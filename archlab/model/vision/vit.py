"""The Vision Transformer (Dosovitskiy et al. 2021): each patch is a token."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from archlab.errors import InvalidInputError, check_range
from archlab.model.design import Design
from archlab.model.kernels.kernel import Kernel
from archlab.model.layout import Layout
from archlab.model.stack import Route, Stack
from archlab.model.sublayer import TokenCounts
from archlab.model.vision.tower import ImageInputs, PatchVision, Tower


@dataclass(frozen=True, kw_only=True)
class Vit(PatchVision):
    """The ViT configuration.

    With `depth` 0 the tower has no blocks: the architecture's stack is the ViT, and its mask
    determines whether a patch attends to later ones.
    """

    depth: int = 0
    width: int = 128  # of the tower's blocks
    heads: int = 4
    class_token: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("vision.depth", self.depth, minimum=0, maximum=1024)
        check_range("vision.width", self.width, minimum=1, maximum=2**16)
        check_range("vision.heads", self.heads, minimum=1)
        if self.width % self.heads:
            raise InvalidInputError(
                f"vision.heads={self.heads} must divide vision.width={self.width}."
            )

    @property
    def token_count(self) -> int:
        return self.grid[0] * self.grid[1] + self.class_token

    @property
    def head_widths(self) -> list[int]:
        return [self.width // self.heads] * bool(self.depth)

    def build_tower(self, design: Design) -> "VitTower":
        return VitTower(self, design)


class VitTower(Tower):
    def __init__(self, vit: Vit, design: Design) -> None:
        width = vit.width if vit.depth else design.size.width
        super().__init__(vit, width)
        self.class_token = nn.Embedding(1, width) if vit.class_token else None
        self.places = nn.Embedding(vit.token_count, width)
        self.stack: Stack | None = None
        if vit.depth:
            self.stack = Stack(
                vit.build_block_design(design, width, vit.depth, vit.heads), vit.depth, False
            )
            self.out = nn.Linear(width, design.size.width)

    def build_routes(self, image_count: int, kernel: Kernel, device: str) -> tuple[Route, ...]:
        if self.stack is None:
            return ()
        layout = Layout.from_lengths(
            torch.full((image_count,), self.vision.token_count)
        ).to_bidirectional()
        return (Route.from_layout(layout.position[:0], layout, kernel, device),)

    def compute_features(self, images: ImageInputs) -> Tensor:
        x = self.embed_patches(images)
        if self.class_token is not None:
            x = torch.cat([self.class_token.weight.expand(len(x), 1, -1), x], 1)
        x = (x + self.places.weight).flatten(0, 1)
        return x if self.stack is None else self.stack(x, *images.routes)

    def forward(self, images: ImageInputs) -> Tensor:
        x = self.compute_features(images)
        return x if self.stack is None else self.out(x)

    def count_flops(self, image_count: int) -> int:
        if self.stack is None:
            return self.count_patch_flops(image_count)
        token_count = image_count * self.vision.token_count
        block_flops = self.stack.flops(
            TokenCounts(token_count, token_count, token_count * self.vision.token_count)
        )
        return (
            self.count_patch_flops(image_count)
            + block_flops
            + 2 * token_count * self.out.weight.numel()
        )
