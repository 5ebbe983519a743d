"""The token layout of packed sequences, and the attention mask rule."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Three integers for each token. For a source `a b c` and a target `x y`:

    tokens     a b c   <s> x
    segment    0 0 0    0  0     example index
    position   0 1 2    3  4     input of the position scheme
    order      0 1 2    3  4     causal decoder
               0 0 0    1  2     prefix decoder
    """

    segment: Tensor
    position: Tensor
    order: Tensor

    @classmethod
    def from_lengths(cls, lengths: Tensor) -> Self:
        """Return the causal layout of packed examples with the given `lengths`."""
        segment = torch.repeat_interleave(lengths)
        index = torch.arange(len(segment)) - (lengths.cumsum(0) - lengths)[segment]
        return cls(segment, index, index)

    def to_bidirectional(self) -> Self:
        return replace(self, order=torch.zeros_like(self.order))

    def can_attend_to(self, key: "Layout") -> Tensor:
        return (self.segment == key.segment) & (key.order <= self.order)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(function(self.segment), function(self.position), function(self.order))

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda field: field[index])

    def __add__(self, other: Self) -> Self:
        return type(self)(
            torch.cat([self.segment, other.segment]),
            torch.cat([self.position, other.position]),
            torch.cat([self.order, other.order]),
        )

    def __len__(self) -> int:
        return len(self.segment)


def is_visible(query: Layout, key: Layout) -> Tensor:
    """Apply the mask rule elementwise. `is_visible(q[:, None], k[None])` is the [Q, K] mask."""
    return query.can_attend_to(key)
