"""Longformer (Beltagy et al. 2020, figure 2d): a window, and global tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from archlab.errors import check_range
from archlab.model.kernels.spans import KeySpan
from archlab.model.patterns.sparse import Sparse


@dataclass(frozen=True)
class Longformer(Sparse):
    """A sliding window in which an example's first `global_tokens` tokens are global.

    All tokens attend to them, and they attend to all that the visibility rule allows. They use the
    same projections as other tokens, so the pattern adds no parameters.
    """

    global_tokens: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("pattern.global_tokens", self.global_tokens, minimum=0, maximum=2**24)

    def spans(self, index: Tensor, reach: Tensor) -> list[KeySpan]:
        stop = torch.where(index < self.global_tokens, reach, self.global_tokens)
        return [(index - self.window + 1, index + self.window), (torch.zeros_like(index), stop)]

    def width(self, causal: bool) -> int:
        return (self.window if causal else 2 * self.window - 1) + self.global_tokens

    @property
    def global_token_count(self) -> int:
        return self.global_tokens

    @property
    def recent_token_count(self) -> int:
        return self.window
