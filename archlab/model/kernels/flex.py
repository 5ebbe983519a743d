"""FlexAttention (Dong et al. 2024): the attention mask compiled into a block-sparse kernel."""

import warnings
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from archlab.model.kernels.gather import PADDING_INDEX, GatherIndex
from archlab.model.kernels.kernel import (
    AttentionBias,
    AttentionFunction,
    Kernel,
    KernelRequirements,
    Plan,
)
from archlab.model.kernels.spans import SparseLayout, apply_pattern
from archlab.model.layout import Layout, is_visible

if TYPE_CHECKING:
    from archlab.model.patterns.sparse import Sparse

BLOCK_SIZE = 128


class Flex(Kernel):
    name = "flex"
    masks = ("rule", "band", "spans")

    def lacks(self, needs: KernelRequirements) -> str | None:
        if needs.device == "cpu" and needs.training:
            return "has no backward pass on a CPU"
        if needs.dropout:
            return "has no dropout on attention weights"
        if needs.device == "cuda" and needs.head < 16:
            return "needs size.width / size.heads of 16 or more"
        return super().lacks(needs)

    def narrow(self, query: Layout, key: Layout, pattern: "Sparse", device: str) -> Plan:
        return self.lower(*apply_pattern(query, key, pattern), device)

    def lower(self, query: Layout, key: Layout, device: str) -> Plan:
        (queries, query), (keys, key) = pad_to_blocks(query), pad_to_blocks(key)
        any_allowed, all_allowed = classify_blocks(query, key)
        kv_blocks = [
            tensor[None, None]
            for blocks in (any_allowed & ~all_allowed, all_allowed)
            for tensor in (
                blocks.sum(1),
                blocks.byte().argsort(dim=1, descending=True, stable=True),
            )
        ]
        return FlexPlan(query, key, queries, keys, tuple(kv_blocks))


@dataclass(frozen=True)
class FlexPlan(Plan):
    query: Layout
    key: Layout
    queries: GatherIndex
    keys: GatherIndex
    kv_blocks: tuple[Tensor, ...]  # counts and indices of partial, then full, key blocks

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        # Clone, because the compiler would specialise on the storage offsets of views.
        query, key = self.query.map(torch.clone), self.key.map(torch.clone)

        def is_allowed(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return is_visible(query[i], key[j])

        def add_bias(score: Tensor, row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            assert bias is not None
            return score + bias.score(head, query.position[i], key.position[j])

        partial_counts, partial_indices, full_counts, full_indices = (
            tensor.int() for tensor in self.kv_blocks
        )
        block_mask = BlockMask.from_kv_blocks(
            partial_counts, partial_indices, full_counts, full_indices, BLOCK_SIZE, is_allowed
        )

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            qkv = (
                self.queries.gather_tokens(q),
                self.keys.gather_tokens(k),
                self.keys.gather_tokens(v),
            )
            rows = [x.transpose(0, 1)[None] for x in qkv]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
                y = compile_flex_attention(q.device.type)(
                    *rows, bias and add_bias, block_mask, enable_gqa=True
                )
            return self.queries.scatter_tokens(y[0].transpose(0, 1))

        return attend


@cache
def compile_flex_attention(device: str) -> Any:
    """Return `flex_attention`, compiled unless `device` is the CPU.

    With `fullgraph`, a compilation failure raises instead of falling back to dense attention.
    """
    if device == "cpu":
        return flex_attention
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def pad_to_blocks(layout: Layout) -> tuple[GatherIndex, Layout]:
    """Sort the tokens of `layout` by example, and pad them to a multiple of `BLOCK_SIZE`."""
    length = max(-(-len(layout) // BLOCK_SIZE), 2) * BLOCK_SIZE  # one block would recompile
    tokens = F.pad(
        layout.segment.argsort(stable=True), (0, length - len(layout)), value=PADDING_INDEX
    )
    segment = layout.segment[tokens].masked_fill(tokens == PADDING_INDEX, 2**30)
    return GatherIndex.from_tokens(tokens, len(layout)), replace(layout[tokens], segment=segment)


def classify_blocks(query: Layout, key: Layout) -> tuple[Tensor, Tensor]:
    """Return, per block pair, whether any query-key pair may be unmasked, and whether all are."""
    q_low, k_low = (side.map(lambda x: x.view(-1, BLOCK_SIZE).amin(1)) for side in (query, key))
    q_high, k_high = (side.map(lambda x: x.view(-1, BLOCK_SIZE).amax(1)) for side in (query, key))
    q_low, q_high = q_low[:, None], q_high[:, None]
    overlap = (q_low.segment <= k_high.segment) & (k_low.segment <= q_high.segment)
    single_example = (q_low.segment == q_high.segment) & (k_low.segment == k_high.segment)
    any_allowed = overlap & (k_low.order <= q_high.order)
    all_allowed = single_example & Layout.can_attend_to(q_low, k_high)
    if isinstance(query, SparseLayout):
        intersects, covered = torch.zeros_like(any_allowed), torch.zeros_like(all_allowed)
        for span in query.spans:
            start, stop = (x.view(-1, BLOCK_SIZE, 1) for x in span)
            intersects |= ((start <= k_high.order) & (k_low.order < stop)).any(1)
            covered |= (start.amax(1) <= k_low.order) & (k_high.order < stop.amin(1))
        return any_allowed & intersects, all_allowed & covered
    return any_allowed, all_allowed
