"""Variable-length FlashAttention (Dao 2023), for full, causal and sliding-window masks."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from archlab.errors import InvalidInputError
from archlab.model.kernels.gather import GatherIndex
from archlab.model.kernels.kernel import (
    AttentionBias,
    AttentionFunction,
    Kernel,
    KernelRequirements,
    Plan,
)
from archlab.model.layout import Layout

if TYPE_CHECKING:
    from archlab.model.patterns.sparse import Sparse


@dataclass(frozen=True)
class VarlenCall:
    """One call: queries `start:stop` attend to the first `key_count` keys, sorted by example."""

    start: int
    stop: int
    key_count: int
    queries: GatherIndex
    keys: GatherIndex
    offsets: tuple[Tensor, Tensor]  # cumulative query and key counts of the examples
    max_lengths: tuple[int, int]
    causal: bool  # with the diagonal aligned at the bottom right
    distance: int = -1  # maximum key distance from that diagonal; -1 is unlimited

    def build_attention(self) -> AttentionFunction:
        from torch.nn.attention.varlen import varlen_attn  # takes a second to import

        q_offsets, k_offsets = (offsets.int() for offsets in self.offsets)
        window = self.distance, 0 if self.causal else self.distance

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            q = self.queries.gather_tokens(q[self.start : self.stop])
            k = self.keys.gather_tokens(k[: self.key_count])
            v = self.keys.gather_tokens(v[: self.key_count])
            if (repeat_count := q.shape[1] // k.shape[1]) > 1:
                k, v = k.repeat_interleave(repeat_count, 1), v.repeat_interleave(repeat_count, 1)
            # torch 2.16 would prefer cuDNN's kernel, which compiles again for every new shape.
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
                y: Any = varlen_attn(
                    q, k, v, q_offsets, k_offsets, *self.max_lengths, window_size=window
                )
            return self.queries.scatter_tokens(y)

        return attend


@dataclass(frozen=True)
class FlashPlan(Plan):
    calls: tuple[VarlenCall, ...]
    traceable: ClassVar[bool] = True

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        functions = [call.build_attention() for call in self.calls]
        if len(functions) == 1:
            return functions[0]
        return lambda q, k, v, p: torch.cat([attend(q, k, v, p) for attend in functions])


def build_varlen_calls(query: Layout, key: Layout) -> tuple[VarlenCall, ...]:
    """Express the mask as one call, or as two for a prefix: source to source, target to all.

    A call is valid only if each query gets as many keys as the visibility rule allows. This uses
    NumPy, which is several times faster than torch at these sizes.
    """
    segment, k_segment = query.segment.numpy(), key.segment.numpy()
    # Sizes are rounded up, here and below, so that batches have equal shapes.
    example_count = -(-int(max(segment.max(), k_segment.max()) + 1) // 16) * 16
    k_sort_keys = (k_segment << 32) + key.order.numpy()
    q_sort_keys = (segment << 32) + query.order.numpy()
    k_sorted = k_sort_keys.argsort(kind="stable")
    key_bounds = k_sort_keys[k_sorted].searchsorted(np.stack([segment << 32, q_sort_keys + 1]))

    def build_call(start: int, stop: int, key_count: int) -> VarlenCall | None:
        tokens = q_sort_keys[start:stop].argsort(kind="stable")
        keys = k_sorted[k_sorted < key_count]
        example = segment[start:stop][tokens]
        counts = [np.bincount(s, minlength=example_count) for s in (example, k_segment[:key_count])]
        expected = (key_bounds[1] - key_bounds[0])[start:stop][tokens]
        key_totals = counts[1][example]
        later_queries = counts[0].cumsum()[example] - 1 - np.arange(len(tokens))
        causal = not np.array_equal(expected, key_totals)
        if causal and not np.array_equal(expected, key_totals - later_queries):
            return None
        q_offsets, k_offsets = (F.pad(torch.from_numpy(n.cumsum()), (1, 0)) for n in counts)
        q_max, k_max = (max(1 << int(n.max() - 1).bit_length(), 128) for n in counts)
        slots = [
            GatherIndex.from_tokens(torch.from_numpy(order), len(order)) for order in (tokens, keys)
        ]
        return VarlenCall(
            start,
            stop,
            key_count,
            slots[0],
            slots[1],
            (q_offsets, k_offsets),
            (q_max, k_max),
            causal,
        )

    if single_call := build_call(0, len(query), len(key)):
        return (single_call,)
    prefix_count = int((query.order == 0).sum())
    if 0 < prefix_count < len(query) == len(key) and not key.order[:prefix_count].any():
        source = build_call(0, prefix_count, prefix_count)
        target = build_call(prefix_count, len(query), len(key))
        if source and target:
            return source, target
    raise InvalidInputError(
        "attention=flash cannot express this architecture's mask. Use attention=sdpa."
    )


class Flash(Kernel):
    name = "flash"
    masks = ("rule", "band")

    def lacks(self, needs: KernelRequirements) -> str | None:
        if needs.device != "cuda" or not needs.half_precision:
            return "needs a CUDA GPU and 16-bit precision"
        if needs.bias:
            return "cannot add this position scheme's bias to its scores"
        if needs.dropout:
            return "has no dropout on attention weights"
        if needs.head % 8 or needs.head > 256:
            return "needs size.width / size.heads to be a multiple of 8, up to 256"
        return super().lacks(needs)

    def lower(self, query: Layout, key: Layout, device: str) -> Plan:
        return FlashPlan(build_varlen_calls(query, key))

    def narrow(self, query: Layout, key: Layout, pattern: "Sparse", device: str) -> Plan:
        if pattern.mask not in self.masks:
            return super().narrow(query, key, pattern, device)
        return FlashPlan(
            tuple(replace(c, distance=pattern.window - 1) for c in build_varlen_calls(query, key))
        )
