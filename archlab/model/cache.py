"""The key-value cache for decoding, implemented as an attention kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from archlab.model.kernels.gather import PADDING_INDEX, GatherIndex
from archlab.model.kernels.kernel import (
    AttentionBias,
    AttentionFunction,
    Kernel,
    Plan,
    build_additive_mask,
)
from archlab.model.kernels.sdpa import run_sdpa
from archlab.model.layout import Layout, is_visible


class KeyValueCache(Kernel):
    """One preallocated row per example: its source, then one slot per step and beam.

    Beams share the row, so the source is stored once and reordering beams copies no key.
    `beam_mask` marks the slots in each beam's history; only that mask is reordered.
    """

    def __init__(
        self, kernel: Kernel, lengths: Tensor, beams: int, steps: int, device: torch.device
    ) -> None:
        """Allocate the layout for sources of `lengths` [B], followed by `steps` decoding steps."""
        self.kernel, self.beams, self.lengths = kernel, beams, lengths
        source_slots = max(int(lengths.max()), 1)
        row_count, slot_count = len(lengths), source_slots + beams * steps
        self.layout = Layout(*torch.full((3, row_count, slot_count), PADDING_INDEX, device=device))
        self.beam_mask = torch.ones(row_count, beams, slot_count, dtype=torch.bool, device=device)
        self.layers: list[Tensor] = []  # each [2, B, G, slots, D]
        self.next_slots = torch.arange(source_slots, source_slots + beams, device=device)
        # The number of slots that a step reads. On a GPU it is all of them, for static shapes.
        self.active_slots = slot_count if device.type == "cuda" else source_slots
        self.has_source = False

    def build_plan(self, query: Layout, key: Layout, device: str) -> Plan:
        if self.has_source:
            return DecodeStepPlan(self, query, key)
        plan = self.kernel.build_plan(query, key, device)
        return PrefillPlan(self, key, Layout.from_lengths(self.lengths), plan, GatherIndex(None))

    def advance_slots(self) -> None:
        self.next_slots += self.beams

    def count_cached_tokens(self, tokens: float) -> float:
        """Return how many of a sequence's `tokens` are in the cache at the same time."""
        return tokens

    def write_layout(self, index: tuple[Tensor | slice, ...], layout: Layout) -> None:
        for name, field in vars(layout).items():
            getattr(self.layout, name)[index] = field

    def reorder_beams(self, parents: Tensor) -> None:
        """Make beam j of row i continue the beam `parents[i, j]`."""
        history = self.beam_mask[:, :, : self.active_slots]
        history.copy_(history.take_along_dim(parents[:, :, None], 1))

    def select_rows(self, rows: Tensor) -> None:
        """Keep only `rows`, in place. Only rows whose index changes are copied."""
        moved_rows = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        self.layout, self.beam_mask = self.layout[rows], self.beam_mask[rows]
        for layer_index, layer in enumerate(self.layers):
            layer[:, moved_rows, :, : self.active_slots] = layer[
                :, rows[moved_rows], :, : self.active_slots
            ]
            self.layers[layer_index] = layer[:, : len(rows)]

    def count_bytes_per_slot(self) -> int:
        return sum(layer[:, 0, :, 0].nbytes for layer in self.layers)


@dataclass(frozen=True)
class PrefillPlan(Plan):
    """Attends as in training, and writes each layer's keys and values to the cache."""

    cache: KeyValueCache
    key: Layout
    slot_layout: Layout  # each key's row and slot
    plan: Plan
    stored_tokens: GatherIndex  # gathers the tokens that `key` describes

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        cache, row, slot = self.cache, self.slot_layout.segment, self.slot_layout.position
        cache.write_layout((row, slot), self.key)
        attend = self.plan.build_attention(bias)

        def store_and_attend(q: Tensor, k: Tensor, v: Tensor, p: float, *extra: Tensor) -> Tensor:
            row_count, slot_count = cache.layout.segment.shape
            layer = v.new_empty(2, row_count, v.shape[1], slot_count, v.shape[2])
            layer[:, :, :, : cache.active_slots] = 0
            layer[0, row, :, slot], layer[1, row, :, slot] = map(
                self.stored_tokens.gather_tokens, (k, v)
            )
            cache.layers.append(layer)
            return attend(q, k, v, p, *extra)

        return store_and_attend


@dataclass(frozen=True)
class DecodeStepPlan(Plan):
    """One query for each beam. Self-attention adds a key for each; cross-attention adds none."""

    cache: KeyValueCache
    query: Layout
    key: Layout

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        cache, new_slots = self.cache, self.cache.next_slots.clone()
        row_count, beams, slot_count = cache.beam_mask.shape
        if len(self.key):
            cache.write_layout(
                (slice(None), new_slots), self.key.map(lambda x: x.view(row_count, beams))
            )
            cache.beam_mask[:, :, new_slots] = torch.eye(
                beams, dtype=torch.bool, device=new_slots.device
            )
            cache.advance_slots()
            cache.active_slots = min(cache.active_slots + beams, slot_count)
        active_slots, layers = cache.active_slots, iter(cache.layers)
        query = self.query.map(lambda x: x.view(row_count, beams))
        key = cache.layout[:, :active_slots]
        allowed = is_visible(query[:, :, None], key[:, None]) & cache.beam_mask[:, :, :active_slots]
        allowed[..., 0] |= ~allowed.any(-1)  # an empty source attends to the zeros in slot 0
        mask = build_additive_mask(allowed, query, key, bias)

        def unpack_rows(x: Tensor) -> Tensor:
            return x.unflatten(0, (row_count, beams)).transpose(1, 2)

        def attend(
            q: Tensor, k: Tensor, v: Tensor, p: float, layer_mask: Tensor | None = None
        ) -> Tensor:
            """Attend to the cache; `layer_mask` [B, H, beams, slots] restricts this layer."""
            keys, values = next(layers)
            if len(k):
                keys.index_copy_(2, new_slots, unpack_rows(k))
                values.index_copy_(2, new_slots, unpack_rows(v))
            additive_mask = (
                mask if layer_mask is None else torch.where(layer_mask, mask, -torch.inf)
            )
            y = run_sdpa(
                unpack_rows(q),
                keys[:, :, :active_slots],
                values[:, :, :active_slots],
                0.0,
                additive_mask,
            )
            return y.transpose(1, 2).flatten(0, 1)

        return attend
