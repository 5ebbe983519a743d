"""Attention as per-tile matrix multiplications, with the weights saved for the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from archlab.model.kernels.gather import GatherIndex, IndexMap, gather_rows


@dataclass(frozen=True)
class SlotRange:
    """Slots in time-major order: the first token of each example, then the second of each, ..."""

    start: int
    example_count: int
    length: int
    used_length: int  # the part of `length` that a tile reads

    def view_strided(self, x: Tensor) -> Tensor:
        """View contiguous slots `x` [n, H, D] as matrices [example_count * H, used_length, D]."""
        _, heads, width = x.shape
        shape = (self.example_count * heads, self.used_length, width)
        offset = self.start * heads * width
        return x.as_strided(shape, (width, shape[0] * width, 1), x.storage_offset() + offset)

    def view_packed(self, x: Tensor) -> Tensor:
        """Like `view_strided`, with the matrices stored consecutively in the same memory."""
        _, heads, width = x.shape
        shape = (self.example_count * heads, self.used_length, width)
        offset = self.start * heads * width
        return x.as_strided(shape, (self.length * width, width, 1), x.storage_offset() + offset)


class TileIndex:
    """Gathers the queries or the keys from tokens to slots, and scatters their outputs back.

    Torch writes strided matrices with one call each. So if tokens must be moved anyway, outputs are
    written through `view_packed`, and `scatter_tokens` restores their order.
    """

    def __init__(self, slots: GatherIndex, slot_ranges: Sequence[SlotRange], heads: int) -> None:
        self.forward_map: IndexMap | None
        self.forward_map, inverse_map = slots.index_maps or (None, None)
        self.view_output = SlotRange.view_packed if inverse_map else SlotRange.view_strided
        if inverse_map:
            rows = [  # the row of each slot's heads in the packed output
                s.start * heads
                + np.arange(s.example_count * heads * s.length).reshape(-1, s.length).T
                for _, s in sorted({s.start: s for s in slot_ranges}.items())
            ]
            slot, self.padding_rows = inverse_map
            self.packed_rows = (
                torch.from_numpy(np.concatenate(rows, None)).view(-1, heads)[slot].flatten()
            )

    def gather_tokens(self, x: Tensor) -> Tensor:
        return gather_rows(x, *self.forward_map) if self.forward_map else x.contiguous()

    def scatter_tokens(self, x: Tensor) -> Tensor:
        if not self.forward_map:
            return x
        x = x.flatten(0, 1).index_select(0, self.packed_rows).view(-1, *x.shape[1:])
        return x.index_fill_(0, self.padding_rows, 0) if len(self.padding_rows) else x


class TiledAttention(torch.autograd.Function):
    """softmax(q k^T / sqrt(D) + mask) v for each tile, a pair of query and key slot ranges.

    Tiles cover every query once. The first tile to use a key range must use all of it. A mask is
    [examples * H, Q, K], or None.
    """

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(
        ctx: Any,
        tiles: Sequence[Sequence[SlotRange]],
        tile_indices: Sequence[TileIndex],
        *inputs: Tensor,
    ) -> Tensor:
        (queries, keys), (q, k, v, *masks) = tile_indices, inputs
        q, k, v = queries.gather_tokens(q), keys.gather_tokens(k), keys.gather_tokens(v)
        y = torch.empty_like(q)
        scale = q.shape[2] ** -0.5
        placeholder = q.new_empty(())
        weights = []
        for (q_range, k_range), mask in zip(tiles, masks, strict=True):
            addend, beta = (placeholder, 0) if mask is None else (mask.to(q.dtype), 1)
            p = torch.baddbmm(
                addend, q_range.view_strided(q), k_range.view_strided(k).mT, beta=beta, alpha=scale
            )
            weights.append(torch.softmax(p, -1, out=p))
            queries.view_output(q_range, y).baddbmm_(p, k_range.view_strided(v), beta=0)
        ctx.tiles, ctx.sides, ctx.scale = tiles, tile_indices, scale
        ctx.save_for_backward(q, k, v, *weights)
        return queries.scatter_tokens(y)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (queries, keys), (q, k, v, *weights), scale = ctx.sides, ctx.saved_tensors, ctx.scale
        d_y, (d_q, d_k, d_v) = queries.gather_tokens(gradients[0]), map(torch.empty_like, (q, k, v))
        d_masks, written_starts, mask_needs_grad = [], set(), ctx.needs_input_grad[-len(weights) :]
        for (q_range, k_range), p, needs_grad in zip(
            ctx.tiles, weights, mask_needs_grad, strict=True
        ):
            accumulate, d_tile = k_range.start in written_starts, q_range.view_strided(d_y)
            written_starts.add(k_range.start)
            keys.view_output(k_range, d_v).baddbmm_(p.mT, d_tile, beta=accumulate)
            d_scores = torch._softmax_backward_data(
                d_tile.bmm(k_range.view_strided(v).mT), p, -1, p.dtype
            )
            queries.view_output(q_range, d_q).baddbmm_(
                d_scores, k_range.view_strided(k), beta=0, alpha=scale
            )
            keys.view_output(k_range, d_k).baddbmm_(
                d_scores.mT, q_range.view_strided(q), beta=accumulate, alpha=scale
            )
            d_masks.append(d_scores if needs_grad else None)
        return (
            None,
            None,
            queries.scatter_tokens(d_q),
            keys.scatter_tokens(d_k),
            keys.scatter_tokens(d_v),
            *d_masks,
        )
