"""The placement of the norm in a residual connection (Xiong et al. 2020)."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor, nn

from archlab.model.design import Design
from archlab.model.dropout import dropout
from archlab.model.sublayer import TokenCounts

NORMS = {
    "layer": lambda width, bias, eps: nn.LayerNorm(width, eps or 1e-5, bias=bias),
    "rms": lambda width, bias, eps: nn.RMSNorm(width, eps or 1e-6),
}


class Placement(nn.Module):
    """One residual connection around a sublayer, with its norm and dropout."""

    def __init__(
        self, design: Design, kind: Literal["layer", "rms"] = "layer", residual_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.norm = NORMS[kind](design.size.width, design.bias, design.norm_eps)
        self.dropout, self.on_embeddings = design.dropout, design.embedding_norm
        self.residual_scale = residual_scale

    def add_residual(self, x: Tensor, branch: Tensor) -> Tensor:
        """Return x + branch. If `branch` covers only the last tokens, the others are dropped."""
        if skipped := x.shape[0] - branch.shape[0]:  # `len` would be a constant in an export
            x = x[skipped:]
        return x.add(dropout(branch, self.dropout * self.training), alpha=self.residual_scale)

    def flops(self, load: TokenCounts) -> int:
        """Return the forward FLOPs of matrix multiplications, excluding the sublayer's."""
        return 0

    def get_input_norm(self) -> nn.Module:
        """Return the module to apply before a stack's first block."""
        return self.norm if self.on_embeddings else nn.Identity()

    def final(self) -> nn.Module:
        """Return the module to apply after a stack's last block."""
        return nn.Identity()


class PreNorm(Placement):
    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        return self.add_residual(x, sublayer(self.norm(x)))

    def final(self) -> nn.Module:
        return self.norm


class PostNorm(Placement):
    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        return self.norm(self.add_residual(x, sublayer(x)))
