"""Restrict the visibility rule to a few key spans per query, and split it into small tiles."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.model.layout import Layout

if TYPE_CHECKING:
    from archlab.model.patterns.sparse import Sparse

KeySpan = tuple[Tensor, Tensor]  # for each query: the first key's index, and one past the last


@dataclass(frozen=True)
class SparseLayout(Layout):
    """Queries that attend only to the keys whose `order` lies in one of their `spans`."""

    spans: tuple[KeySpan, ...]

    def can_attend_to(self, key: Layout) -> Tensor:
        (start, stop), *other_spans = self.spans
        inside = (start <= key.order) & (key.order < stop)
        for start, stop in other_spans:
            inside = inside | (start <= key.order) & (key.order < stop)
        return inside & super().can_attend_to(key)

    def map(self, f: Callable[[Tensor], Tensor]) -> Self:
        spans = tuple((f(start), f(stop)) for start, stop in self.spans)
        return type(self)(f(self.segment), f(self.position), f(self.order), spans)


def compute_sort_keys(layout: Layout) -> Tensor:
    """Return integers that sort tokens by example, then by `order`."""
    return (layout.segment << 32) + layout.order


def reindex_order(query: Layout, key: Layout) -> tuple[Layout, Layout]:
    """Return equivalent layouts in which each key's `order` is its index in its example.

    A query's `order` becomes the index of the last key that it attends to.
    For a prefix `a b c` and a target `x y`:

    order    0 0 0 1 2   ->   keys 0 1 2 3 4,   queries 2 2 2 3 4
    """
    sort_keys, tokens = compute_sort_keys(key).sort(stable=True)
    index = tokens.argsort() - torch.searchsorted(sort_keys, key.segment << 32)
    example_start = torch.searchsorted(sort_keys, query.segment << 32)
    last_key_index = (
        torch.searchsorted(sort_keys, compute_sort_keys(query), right=True) - example_start - 1
    )
    return replace(query, order=last_key_index), replace(key, order=index)


def restrict_queries(query: Layout, index: Tensor, pattern: "Sparse") -> SparseLayout:
    """Restrict `query`, a result of `reindex_order` at key indices `index`, to `pattern`."""
    reach = query.order + 1
    spans = tuple(
        (start.clamp(min=0), stop.minimum(reach)) for start, stop in pattern.spans(index, reach)
    )
    return SparseLayout(query.segment, query.position, query.order, spans)


def apply_pattern(query: Layout, key: Layout, pattern: "Sparse") -> tuple[SparseLayout, Layout]:
    """Apply `pattern` to self-attention, whose queries are the last of its keys."""
    query, key = reindex_order(query, key)
    return restrict_queries(query, key.order[-len(query) :], pattern), key


def split_into_tiles(
    query: SparseLayout, key: Layout, window: int
) -> tuple[SparseLayout, Layout, Tensor]:
    """Make each tile of adjacent queries a segment, with copies of the keys that it attends to.

    Return the query layout, the key layout and the token index of each key copy.
    """
    # Small tiles need more calls; large tiles compute more masked scores.
    tile_size = window // 2 if window >= 128 else window
    index = key.order[-len(query) :]
    tile_ids, tile = ((query.segment << 32) + index // tile_size).unique(return_inverse=True)
    start, stop = (torch.stack(side, 1) for side in zip(*query.spans, strict=True))  # [Q, spans]
    empty, span_tile = start >= stop, tile[:, None].expand_as(start)

    def reduce_bounds(x: Tensor, reduction: str, identity: int) -> Tensor:
        bounds = x.new_full((len(tile_ids), x.shape[1]), identity)
        return bounds.scatter_reduce_(0, span_tile, x.masked_fill(empty, identity), reduction)

    start, span_order = reduce_bounds(start, "amin", len(key)).sort(1)
    stop = reduce_bounds(stop, "amax", 0).gather(1, span_order)
    start = start.maximum(F.pad(stop.cummax(1).values, (1, -1)))  # no key twice in a tile
    copies = Layout.from_lengths((stop - start).clamp(min=0).flatten())  # a segment for each span
    copy_tile = copies.segment // len(query.spans)
    sort_keys, tokens = compute_sort_keys(key).sort()
    first_key = torch.searchsorted(sort_keys, tile_ids >> 32 << 32)[:, None] + start
    tokens = tokens[first_key.flatten()[copies.segment] + copies.position]
    return replace(query, segment=tile), replace(key[tokens], segment=copy_tile), tokens


class MultiGather(torch.autograd.Function):
    """`x[tokens]` for each `tokens` in `indices`, with the gradients accumulated in one tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        ctx.pieces, ctx.shape = indices, x.shape
        return tuple(x.index_select(0, tokens) for tokens in indices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # A global token is copied to every tile, so a 16-bit sum would lose precision.
        total = upcast_tensor(gradients[0][:0]).new_zeros(ctx.shape)
        for tokens, gradient in zip(ctx.pieces, gradients, strict=True):
            total.index_add_(0, tokens, upcast_tensor(gradient))
        return total.to(gradients[0].dtype), None


def upcast_tensor(x: Tensor) -> Tensor:
    """Promote `x` to at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
