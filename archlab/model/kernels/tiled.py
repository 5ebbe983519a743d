"""Attention on tiles that fit in a CPU's cache and skip most masked query-key pairs.

The fused CPU kernel computes those pairs, and recomputes all weights in the backward pass. Saving
the weights is affordable while examples are short.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from archlab.model.kernels.gather import PADDING_INDEX, GatherIndex, build_padded_rows
from archlab.model.kernels.kernel import (
    AttentionBias,
    AttentionFunction,
    Kernel,
    KernelRequirements,
    Plan,
    build_additive_mask,
)
from archlab.model.kernels.matmul import SlotRange, TiledAttention, TileIndex
from archlab.model.kernels.sdpa import Sdpa
from archlab.model.kernels.spans import SparseLayout
from archlab.model.layout import Layout

MAX_KEYS_PER_HEAD_WIDTH = 12  # per example; above it, the saved weights dominate memory
MIN_UNGROUPED_KEYS = 96  # an example with this many keys forms its own group
QUERY_BLOCK_SIZE = 64  # the granularity at which masked keys are skipped
MAX_PADDING_PAIRS = 2000  # per group; they cost about as much as one more group
PADDING_ORDER = 2**62  # the `order` of key padding; query padding has its negative


@dataclass(frozen=True)
class Tile:
    """Adjacent queries of a group, and its keys up to the last that any of them attends to."""

    slot_ranges: tuple[SlotRange, SlotRange]
    query: Tensor  # [examples, Q], token indices
    key: Tensor  # [examples, K]
    allowed: Tensor | None  # [examples, Q, K]; None if no pair is masked


@dataclass(frozen=True)
class TiledPlan(Plan):
    tiles: tuple[Tile, ...]
    queries: GatherIndex
    keys: GatherIndex
    layouts: tuple[Layout, Layout]

    def build_mask(
        self, tile: Tile, heads: int, bias: AttentionBias | None = None
    ) -> Tensor | None:
        if tile.allowed is None and bias is None:
            return None
        (query, key), shape = self.layouts, (*tile.query.shape, tile.key.shape[1])
        allowed = torch.ones(shape, dtype=torch.bool) if tile.allowed is None else tile.allowed
        # Only the bias reads the layouts.
        layouts = (query[tile.query], key[tile.key]) if bias else (query, key)
        return build_additive_mask(allowed, *layouts, bias).expand(-1, heads, -1, -1).flatten(0, 1)

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        slot_ranges = [tile.slot_ranges for tile in self.tiles]
        # Built eagerly, since the first layer may run with gradients disabled.
        bias_masks = (
            [self.build_mask(tile, bias.heads, bias) for tile in self.tiles] if bias else []
        )

        @cache
        def prepare_tiles(heads: int) -> tuple[list[TileIndex], list[Tensor | None]]:
            tile_indices = zip(
                (self.queries, self.keys), zip(*slot_ranges, strict=True), strict=True
            )
            masks = bias_masks or [self.build_mask(tile, heads) for tile in self.tiles]
            return [TileIndex(*side, heads) for side in tile_indices], masks

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            compute_dtype = torch.promote_types(q.dtype, torch.float32)
            if (repeat_count := q.shape[1] // k.shape[1]) > 1:
                k, v = k.repeat_interleave(repeat_count, 1), v.repeat_interleave(repeat_count, 1)
            tile_indices, masks = prepare_tiles(q.shape[1])
            y = TiledAttention.apply(
                slot_ranges, tile_indices, *(x.to(compute_dtype) for x in (q, k, v)), *masks
            )
            return y.to(q.dtype)

        return attend


class Tiled(Sdpa):
    """Tiled attention. Falls back to `Sdpa` for a sparse pattern or a batch with a long example."""

    name = "tiled"

    def __init__(self, head: int = 64) -> None:
        self.max_key_count = MAX_KEYS_PER_HEAD_WIDTH * head

    def resolve_kernel(self, needs: KernelRequirements) -> Kernel:
        return Tiled(needs.head)

    def lacks(self, needs: KernelRequirements) -> str | None:
        if needs.device != "cpu":
            return "runs on a CPU only"
        return "has no attention dropout" if needs.dropout else super().lacks(needs)

    def lower(self, query: Layout, key: Layout, device: str) -> Plan:
        example_count = int(max(query.segment.max(), key.segment.max())) + 1
        q_counts, k_counts = (
            side.segment.bincount(minlength=example_count) for side in (query, key)
        )
        if k_counts.max() > self.max_key_count or isinstance(query, SparseLayout):
            return super().lower(query, key, device)
        # Batch order avoids a gather when every group has a single example.
        if not (groups := sorted(group_by_length(q_counts.tolist(), k_counts.tolist()))):
            return Plan()
        padded_rows = (
            build_padded_rows(query.segment, q_counts, groups),
            build_padded_rows(key.segment, k_counts, groups),
        )
        # Small NumPy calls are faster than torch's, and do not release the GIL.
        orders = (
            np.append(query.order.numpy(), -PADDING_ORDER),
            np.append(key.order.numpy(), PADDING_ORDER),
        )
        tiles, q_slots, k_slots, q_start, k_start = [], [], [], 0, 0
        for q, k in zip(*([x.numpy() for x in side] for side in padded_rows), strict=True):
            q_orders, k_orders, group_size = orders[0][q], orders[1][k], len(q)
            # A fully masked query becomes padding, which attends to all keys to avoid NaN.
            is_padding = q_orders < k_orders.min(1, keepdims=True)
            query_ranges = split_query_ranges(q_orders, k_orders)
            q_orders[is_padding] = PADDING_ORDER
            max_keys = query_ranges[0][2]
            for start, stop, key_count in query_ranges:
                q_range = SlotRange(
                    q_start + start * group_size, group_size, stop - start, stop - start
                )
                tokens = torch.from_numpy(q[:, start:stop]), torch.from_numpy(k[:, :key_count])
                allowed = build_tile_mask(q_orders[:, start:stop], k_orders[:, :key_count])
                tiles.append(
                    Tile(
                        (q_range, SlotRange(k_start, group_size, max_keys, key_count)),
                        *tokens,
                        allowed,
                    )
                )
            q_slots.append(np.where(is_padding, PADDING_INDEX, q).T.flatten())
            k_slots.append(k[:, :max_keys].T.flatten())
            q_start, k_start = q_start + len(q_slots[-1]), k_start + len(k_slots[-1])
        q_tokens, k_tokens = (torch.from_numpy(np.concatenate(x)) for x in (q_slots, k_slots))
        slots = (
            GatherIndex.from_tokens(q_tokens, len(query)),
            GatherIndex.from_tokens(k_tokens, len(key)),
        )
        return TiledPlan(tuple(tiles), *slots, (query, key))


def group_by_length(q_counts: list[int], k_counts: list[int]) -> Iterator[list[int]]:
    """Yield groups of example indices that need little padding, given each example's counts."""
    group: list[int] = []
    max_queries = max_keys = unpadded_pairs = 0
    for i in sorted(range(len(k_counts)), key=lambda i: (-k_counts[i], -q_counts[i])):
        if not (pairs := q_counts[i] * k_counts[i]):
            continue
        padded_pairs = (len(group) + 1) * max(max_queries, q_counts[i]) * max_keys
        if group and (
            max_keys >= MIN_UNGROUPED_KEYS
            or padded_pairs - unpadded_pairs - pairs > MAX_PADDING_PAIRS
        ):
            yield group
            group, max_queries, max_keys, unpadded_pairs = [], 0, 0, 0
        group.append(i)
        max_queries = max(max_queries, q_counts[i])
        max_keys = max(max_keys, k_counts[i])
        unpadded_pairs = unpadded_pairs + pairs
    if group:
        yield group


def build_tile_mask(q_orders: np.ndarray, k_orders: np.ndarray) -> Tensor | None:
    """Return the mask for `q_orders` [examples, Q] and `k_orders`, or None if no pair is masked."""
    if (k_orders.max(1) <= q_orders.min(1)).all():
        return None
    return torch.from_numpy(k_orders[:, None] <= q_orders[:, :, None])


def split_query_ranges(q_orders: np.ndarray, k_orders: np.ndarray) -> list[tuple[int, int, int]]:
    """Return (start, stop, key count) for each range of queries, by descending key count."""
    query_count = q_orders.shape[1]
    block_count = max(query_count // QUERY_BLOCK_SIZE, 1)
    edges = [query_count * n // block_count for n in range(block_count + 1)]
    max_orders = np.maximum.reduceat(q_orders, edges[:-1], 1)
    needed = (k_orders[:, None] <= max_orders[:, :, None]).any(0)
    key_counts = np.maximum((needed * np.arange(1, k_orders.shape[1] + 1)).max(1), 1).tolist()
    runs = [
        ([*run], key_count)
        for key_count, run in groupby(range(block_count), key_counts.__getitem__)
    ]
    return sorted(
        (
            (edges[block_ids[0]], edges[block_ids[-1] + 1], key_count)
            for block_ids, key_count in runs
        ),
        key=lambda run: -run[2],
    )
