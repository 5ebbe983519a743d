"""Gather packed tokens into a kernel's padded arrangement of slots, and scatter them back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

PADDING_INDEX = -1
IndexMap = tuple[Tensor, Tensor]  # each row's source index, and the indices of padding rows


@dataclass(frozen=True)
class GatherIndex:
    index_maps: tuple[IndexMap, IndexMap] | None  # forward, inverse; None for identity

    @classmethod
    def from_tokens(cls, tokens: Tensor, token_count: int) -> Self:
        """Build the index that puts token `tokens[i]`, of `token_count`, in slot i.

        An entry may be `PADDING_INDEX`. No token may occupy two slots.
        """
        if torch.equal(tokens, torch.arange(token_count)):
            return cls(None)
        slots = torch.full((token_count + 1,), PADDING_INDEX)  # padding writes to the extra entry
        slots[tokens] = torch.arange(len(tokens))
        return cls((_build_index_map(tokens), _build_index_map(slots[:token_count])))

    def gather_tokens(self, x: Tensor) -> Tensor:
        """Map `x` from tokens to slots, with zeros in padding slots."""
        return _Gather.apply(x, *self.index_maps) if self.index_maps else x

    def scatter_tokens(self, x: Tensor) -> Tensor:
        """Map `x` from slots to tokens, with zeros for tokens that have no slot."""
        return _Gather.apply(x, *self.index_maps[::-1]) if self.index_maps else x


def _build_index_map(index: Tensor) -> IndexMap:
    return index.clamp(min=0), (index == PADDING_INDEX).nonzero()[:, 0]


def gather_rows(x: Tensor, index: Tensor, padding_rows: Tensor) -> Tensor:
    x = x.index_select(0, index)
    return x.index_fill_(0, padding_rows, 0) if len(padding_rows) else x


class _Gather(torch.autograd.Function):
    """A one-to-one gather, whose gradient is the inverse gather and needs no accumulation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward_map: IndexMap, inverse_map: IndexMap) -> Tensor:
        ctx.back = inverse_map
        return gather_rows(x, *forward_map)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gather_rows(gradients[0], *ctx.back), None, None


def build_padded_rows(
    segment: Tensor, counts: Tensor, groups: Sequence[Tensor | list[int]]
) -> list[Tensor]:
    """Return each group's token indices [examples, max length], padded with `PADDING_INDEX`."""
    tokens, lengths, group_rows = segment.numpy().argsort(kind="stable"), counts.numpy(), []
    starts = lengths.cumsum() - lengths
    for examples in map(np.asarray, groups):
        column = np.arange(lengths[examples].max())
        token_indices = tokens.take(starts[examples, None] + column, mode="clip")
        group_rows.append(
            torch.from_numpy(
                np.where(column < lengths[examples, None], token_indices, PADDING_INDEX)
            )
        )
    return group_rows
