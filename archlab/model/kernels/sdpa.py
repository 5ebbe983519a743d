"""PyTorch's `scaled_dot_product_attention`, on one padded row per example."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from archlab.model.kernels.gather import PADDING_INDEX, GatherIndex, build_padded_rows
from archlab.model.kernels.kernel import (
    AttentionBias,
    AttentionFunction,
    Kernel,
    Plan,
    build_additive_mask,
)
from archlab.model.kernels.spans import MultiGather, SparseLayout, apply_pattern, split_into_tiles
from archlab.model.layout import Layout, is_visible

if TYPE_CHECKING:
    from archlab.model.patterns.sparse import Sparse

# Examples share a call while their lengths differ by less than this factor. Padding
# dominates the overhead on a CPU, and kernel launches on a GPU.
MAX_LENGTH_RATIO = {"cpu": 1.4, "cuda": 4.0}
MAX_KEY_COPIES = 2**13  # per call on a CPU, where larger tensors are slow to allocate
MIN_SPLIT_LENGTH = 384  # queries per row from which two calls can be faster than one


def run_sdpa(
    q: Tensor, k: Tensor, v: Tensor, p: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Run fused attention on `q`, `k` and `v` [rows, H, length, D], with dropout rate `p`."""
    attend = partial(F.scaled_dot_product_attention, enable_gqa=q.shape[1] != k.shape[1])
    if mask is not None and q.dtype == torch.float64:
        mask = mask.double()  # the CPU's kernel accepts a float32 mask here, and misreads it
    if not q.is_cuda:
        return attend(q, k, v, mask, p, causal)
    # cuDNN's kernel is excluded, because it recompiles for every new shape.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return attend(q, k, v, mask, p, causal)


@dataclass(frozen=True)
class RowGroup:
    """The padded layouts, [rows, Q] and [rows, K], of examples of similar length."""

    query: Layout
    key: Layout
    mask_shape: Literal["full", "causal", "other"] = "other"  # only "other" needs a mask

    def build_attention(self, bias: AttentionBias | None) -> Callable[..., Tensor]:
        if bias is None and self.mask_shape != "other":
            return partial(run_sdpa, causal=self.mask_shape == "causal")
        return partial(run_sdpa, mask=build_row_mask(self.query, self.key, bias))


@dataclass(frozen=True, kw_only=True)
class SplitGroup(RowGroup):
    """Runs the first half of the queries in a separate call, without their trailing masked keys."""

    first_half: RowGroup
    second_half: RowGroup

    def build_attention(self, bias: AttentionBias | None) -> Callable[..., Tensor]:
        attend_first = self.first_half.build_attention(bias)
        attend_second = self.second_half.build_attention(bias)
        key_count = self.first_half.key.order.shape[1]

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            q_first, q_second = q.chunk(2, 2)
            ys = (
                attend_first(q_first, k[:, :, :key_count], v[:, :, :key_count], p),
                attend_second(q_second, k, v, p),
            )
            return torch.cat([y.transpose(1, 2) for y in ys], 1).transpose(1, 2)

        return attend


def build_row_mask(query: Layout, key: Layout, bias: AttentionBias | None) -> Tensor:
    return build_additive_mask(is_visible(query[:, :, None], key[:, None]), query, key, bias)


@dataclass(frozen=True)
class SdpaPlan(Plan):
    groups: tuple[RowGroup, ...]
    queries: GatherIndex
    keys: GatherIndex | Tensor  # or each slot's token index, if tokens are duplicated

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        functions = [group.build_attention(bias) for group in self.groups]
        q_shapes = [group.query.order.shape for group in self.groups]
        k_shapes = [group.key.order.shape for group in self.groups]

        def split_rows(
            x: Tensor, slots: GatherIndex | Tensor, shapes: list[torch.Size]
        ) -> list[Tensor]:
            sizes = [shape.numel() for shape in shapes]
            if isinstance(slots, Tensor):
                parts = MultiGather.apply(x, slots.split(sizes))
            else:
                parts = (
                    slots.gather_tokens(x).split(sizes)
                    if len(shapes) > 1
                    else [slots.gather_tokens(x)]
                )
            return [x.unflatten(0, s).transpose(1, 2) for x, s in zip(parts, shapes, strict=True)]

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            qs = split_rows(q, self.queries, q_shapes)
            ks, vs = split_rows(k, self.keys, k_shapes), split_rows(v, self.keys, k_shapes)
            ys = [
                function(*qkv, p).transpose(1, 2).flatten(0, 1)
                for function, *qkv in zip(functions, qs, ks, vs, strict=True)
            ]
            return self.queries.scatter_tokens(torch.cat(ys) if len(ys) > 1 else ys[0])

        return attend


class Sdpa(Kernel):
    name = "sdpa"
    masks = ("rule", "band", "spans", "content")

    def lower(self, query: Layout, key: Layout, device: str) -> Plan:
        example_count = int(max(query.segment.max(), key.segment.max())) + 1
        q_counts, k_counts = (
            side.segment.bincount(minlength=example_count) for side in (query, key)
        )
        examples = (q_counts * k_counts).nonzero()[:, 0]
        if not len(examples):
            return Plan()
        length = torch.maximum(q_counts, k_counts)[examples].clamp(min=12)
        bucket = (length.log() / math.log(MAX_LENGTH_RATIO[device])).floor()
        members = [examples[bucket == x] for x in bucket.unique()]
        if isinstance(query, SparseLayout) and device == "cpu":
            members = [
                m for ms in members for m in ms.split(-(-MAX_KEY_COPIES // int(k_counts[ms].max())))
            ]
        q_rows = build_padded_rows(query.segment, q_counts, members)
        k_rows = build_padded_rows(key.segment, k_counts, members)
        groups = [
            # Query padding repeats the row's first query; key padding belongs to no example.
            self.build_group(
                query[torch.where(q == PADDING_INDEX, q[:, :1], q)],
                replace(
                    key[k], segment=key.segment[k].masked_fill(k == PADDING_INDEX, PADDING_INDEX)
                ),
            )
            for q, k in zip(q_rows, k_rows, strict=True)
        ]
        return SdpaPlan(
            tuple(map(self.split_group, groups) if device == "cpu" else groups),
            GatherIndex.from_tokens(torch.cat([x.flatten() for x in q_rows]), len(query)),
            GatherIndex.from_tokens(torch.cat([x.flatten() for x in k_rows]), len(key)),
        )

    def narrow(self, query: Layout, key: Layout, pattern: "Sparse", device: str) -> Plan:
        query, key, tokens = split_into_tiles(*apply_pattern(query, key, pattern), pattern.window)
        plan = self.lower(query, key, device)
        assert isinstance(plan, SdpaPlan) and isinstance(plan.keys, GatherIndex)
        return replace(plan, keys=plan.keys.gather_tokens(tokens))

    def split_group(self, group: RowGroup) -> RowGroup:
        """Split `group` into two calls if that skips enough masked keys.

        The CPU kernel skips keys only in blocks of 512, and skips none under an explicit mask.
        """
        query, key, length = group.query, group.key, group.query.order.shape[1]
        kernel_skips_keys = group.mask_shape == "causal" and length > 768
        if (
            length < MIN_SPLIT_LENGTH
            or kernel_skips_keys
            or type(group) is not RowGroup
            or isinstance(query, SparseLayout)
        ):
            return group
        half = -(-length // 2)
        key_count = int((key.order.amin(0) <= query.order[:, :half].max()).nonzero().max()) + 1
        if key_count > 0.6 * key.order.shape[1]:
            return group
        first_half = self.build_group(query[:, :half], key[:, :key_count])
        second_half = RowGroup(query[:, half:], key)
        return SplitGroup(query, key, first_half=first_half, second_half=second_half)

    def build_group(self, query: Layout, key: Layout) -> RowGroup:
        if isinstance(query, SparseLayout):
            return RowGroup(query, key)
        is_token = key.segment != PADDING_INDEX
        if is_token.all() and key.order.max() <= query.order.min():
            return RowGroup(query, key, "full")
        if key.order.shape == query.order.shape:
            indices = torch.arange(is_token.shape[1])
            if ((query.order == indices) & (key.order == indices) | ~is_token).all():
                return RowGroup(query, key, "causal")
        return RowGroup(query, key)
