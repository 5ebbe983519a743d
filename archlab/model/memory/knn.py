"""Nearest-neighbour memory (Memorizing Transformers; Wu et al. 2022, section 3)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.errors import check_range
from archlab.model.design import Design
from archlab.model.memory.state import SegmentContext
from archlab.model.memory.xl import Recurrent, Xl
from archlab.model.sublayer import Sublayer, View

MAX_CHUNK_SCORES = {"cpu": 2**22, "cuda": 2**28}


def sum_weighted_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return the sums of `table[rows]` weighted by `weights` [..., k], without a gather."""
    flat_rows, weights = rows.flatten(0, -2), weights.flatten(0, -2)
    sums = F.embedding_bag(flat_rows, table, per_sample_weights=weights, mode="sum")
    return sums.unflatten(0, rows.shape[:-1])


class TopKSearch(torch.autograd.Function):
    """Exact search for each query's k highest scores. Only those are saved for backward."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, key_values: Tensor, filled: Tensor, k: int
    ) -> tuple[Tensor, ...]:
        """Return the top `k` scores and their keys' row indices, both [B, G, Q, k].

        `q` is [B, G, Q, D], `key_values` is [B, M, 2, G, D] and `filled` is [B, M].
        """
        example_count, slot_count, _, group_count, _ = key_values.shape
        keys, empty = key_values[:, :, 0].permute(0, 2, 3, 1).contiguous(), ~filled[:, None, None]
        chunk_size = max(
            MAX_CHUNK_SCORES[q.device.type] // (example_count * group_count * slot_count), 1
        )
        results = [
            (chunk @ keys).masked_fill_(empty, torch.finfo(q.dtype).min).topk(k, sorted=False)
            for chunk in q.split(chunk_size, 2)
        ]
        scores, slot = (torch.cat(tensors, 2) for tensors in zip(*results, strict=True))
        example, group = (torch.arange(n, device=q.device) for n in (example_count, group_count))
        flat_slots = example[:, None, None, None] * slot_count + slot
        rows = flat_slots * 2 * group_count + group[:, None, None]
        ctx.save_for_backward(key_values, rows)
        ctx.mark_non_differentiable(rows)
        return scores, rows

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        key_values, rows = ctx.saved_tensors
        return sum_weighted_rows(key_values.flatten(0, -2), rows, gradients[0]), None, None, None


class KnnAttention(Recurrent):
    """g * attention over a query's nearest stored keys + (1 - g) * attention in the segment.

    Queries and keys are normalised, so that old and new keys have the same magnitude; a learned
    scale per head restores the range of the scores. Stored keys have no position.
    """

    discrete, counts = True, 2

    def __init__(self, design: Design, length: int, capacity: int, neighbours: int) -> None:
        super().__init__(design, length)
        self.store_name = f"{design.layer}.pairs"
        self.capacity = capacity
        self.neighbours = neighbours
        self.gate = nn.Parameter(torch.zeros(design.size.heads))
        self.scale = nn.Parameter(torch.ones(design.size.heads))

    def apply_attention(self, x: Tensor, view: View) -> Tensor:
        first_output, gate = view.first_output or 0, self.gate.sigmoid()[:, None]

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            q, k = (F.rms_norm(y.to(gate.dtype), y.shape[-1:], eps=1e-6) for y in (q, k))
            q = q * self.scale[:, None]
            rotated = view.rotate(q)[first_output:].to(v.dtype), view.rotate(k).to(v.dtype)
            y = (1 - gate) * view.attend(*rotated, v, p)
            if view.segment_context is not None:
                key_values = torch.cat([k, v], 1)[first_output:].flatten(1)
                view.segment_context.write_store(self.store_name, self.capacity, key_values)
                store, filled = view.segment_context.read_store(
                    self.store_name, self.capacity, key_values
                )
                if filled.numel() and len(y):
                    with torch.autocast(x.device.type, enabled=False):
                        y = y + gate * self.attend_to_neighbours(
                            q[first_output:], store, filled, view.segment_context
                        )
            return y.to(v.dtype)

        if view.ledger:
            view.ledger.count(self, torch.stack([gate.sum(), gate.new_tensor(len(gate))]))
        return super().apply_attention(
            x, replace(view, attend=attend, rotate=lambda y: y, first_output=None)
        )

    def attend_to_neighbours(
        self, q: Tensor, store: Tensor, filled: Tensor, context: SegmentContext
    ) -> Tensor:
        """Attend from `q` [N, H, D] to its nearest keys in `store`; zeros if none is stored."""
        group_count, head_dim = self.size.kv_head_count, self.size.head_dim
        key_values = store.unflatten(2, (2, group_count, head_dim)).contiguous()
        queries = (
            context.unpack_rows(q * head_dim**-0.5).unflatten(2, (group_count, -1)).transpose(1, 2)
        )
        k = min(self.neighbours, store.shape[1])
        scores, rows = TopKSearch.apply(queries.flatten(2, 3), key_values, filled, k)
        weights = scores.softmax(-1) * filled.any(1)[:, None, None, None]
        y = sum_weighted_rows(key_values.flatten(0, -2), rows + group_count, weights)
        y = y.view(queries.shape)
        y = y.transpose(1, 2).flatten(2, 3)[context.layout.segment, context.layout.position]
        return F.pad(y, (0, 0, 0, 0, 0, len(q) - len(y)))

    def count_memory_flops(self, consumed_tokens: Tensor, lengths: Tensor) -> int:
        """Return a third of the added forward and backward FLOPs.

        The search runs once, and the neighbours take part in three matrix multiplications.
        """
        stored_counts = consumed_tokens.clamp(max=self.capacity)
        key_counts = stored_counts + 3 * stored_counts.clamp(max=self.neighbours)
        search_flops = int((2 * key_counts * lengths * self.size.inner_dim // 3).sum())
        return super().count_memory_flops(consumed_tokens, lengths) + search_flops

    def statistics(self, sums: Tensor) -> dict[str, float]:
        return {"memory_gate": float(sums[0] / sums[1])}


@dataclass(frozen=True)
class Knn(Xl):
    length: int = 0
    size: int = 8192
    neighbours: int = 32
    layer: int | None = None

    def __post_init__(self) -> None:
        check_range("memory.length", self.length, minimum=0, maximum=2**20)
        check_range("memory.size", self.size, minimum=1, maximum=2**20)
        check_range("memory.neighbours", self.neighbours, minimum=1)

    @property
    def max_slots(self) -> int:
        return max(self.size, self.length)

    def attention(self, design: Design) -> Sublayer | None:
        check_range("memory.layer", self.layer, minimum=0, below=design.layers)
        layer = math.ceil(0.75 * design.layers) - 1 if self.layer is None else self.layer
        if design.layer == layer:
            return KnnAttention(design, self.length, self.size, self.neighbours)
        return super().attention(design)
