"""Sparse patterns that depend only on token indices: their plans, FLOP counts and cache."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from archlab.errors import check_range
from archlab.model.cache import DecodeStepPlan, KeyValueCache, PrefillPlan
from archlab.model.kernels.gather import GatherIndex
from archlab.model.kernels.kernel import Kernel, MaskType, Plan
from archlab.model.kernels.spans import KeySpan, restrict_queries
from archlab.model.layout import Layout
from archlab.model.patterns.pattern import Pattern


@dataclass(frozen=True)
class Sparse(Pattern):
    """Base class of fixed sparse patterns.

    A subclass implements `spans` and `width`, and must mask nothing in an example of up to `window`
    tokens.
    """

    window: int = 128

    def __post_init__(self) -> None:
        check_range("pattern.window", self.window, minimum=1, maximum=2**24)

    @property
    def mask(self) -> MaskType:
        return "spans"

    def spans(self, index: Tensor, reach: Tensor) -> list[KeySpan]:
        """Return the key spans of the queries at `index` in their example.

        The visibility rule allows each query the example's first `reach` tokens. Spans may overlap,
        be empty, or extend out of range at either end.
        """
        raise NotImplementedError

    def width(self, causal: bool) -> int:
        """Return the maximum number of keys that a non-global query attends to."""
        raise NotImplementedError

    @property
    def global_token_count(self) -> int:
        """The number of global tokens at the start of an example."""
        return 0

    @property
    def recent_token_count(self) -> int | None:
        """The number of recent tokens to cache besides the global ones, or None for all."""
        return None

    def count_pairs(self, queries: Tensor, keys: Tensor, causal: bool) -> int:
        global_queries = queries.clamp(max=0 if causal else self.global_token_count)
        return int(
            global_queries @ keys + (queries - global_queries) @ keys.clamp(max=self.width(causal))
        )

    def over(self, kernel: Kernel) -> Kernel:
        return SparseKernel(kernel, self)

    def create_cache(
        self, kernel: Kernel, lengths: Tensor, beams: int, steps: int, device: torch.device
    ) -> KeyValueCache:
        return RingBufferCache(self, kernel, lengths, beams, steps, device)


@dataclass(frozen=True)
class SparseKernel(Kernel):
    kernel: Kernel
    pattern: Sparse

    def lower(self, query: Layout, key: Layout, device: str) -> Plan:
        if key.segment.bincount().max() <= self.pattern.window:
            return self.kernel.lower(query, key, device)
        return self.kernel.narrow(query, key, self.pattern, device)


class RingBufferCache(KeyValueCache):
    """Stores only keys that the pattern can still attend to; new keys overwrite the oldest."""

    def __init__(
        self,
        pattern: Sparse,
        kernel: Kernel,
        lengths: Tensor,
        beams: int,
        steps: int,
        device: torch.device,
    ) -> None:
        self.global_token_count = pattern.global_token_count
        self.recent_token_count = pattern.recent_token_count or 2**32
        capacity = self.global_token_count + self.recent_token_count
        super().__init__(
            pattern.over(kernel), lengths.clamp(max=capacity), beams, min(steps, capacity), device
        )
        self.pattern, self.full_lengths = pattern, lengths
        self.index = lengths.to(device, copy=True)  # of each row's next token

    def build_plan(self, query: Layout, key: Layout, device: str) -> Plan:
        """Build a prefill or step plan. A stored key's `order` is its index, as spans require."""
        if self.has_source:
            index = self.index.repeat_interleave(self.beams)
            self.index += 1
            key = replace(key, order=index)
            return DecodeStepPlan(self, restrict_queries(key, index, self.pattern), key)
        index = Layout.from_lengths(self.full_lengths).position
        recent = index >= self.full_lengths[key.segment] - self.recent_token_count
        tokens = (recent | (index < self.global_token_count)).nonzero()[:, 0]
        return PrefillPlan(
            self,
            replace(key, order=index)[tokens],
            Layout.from_lengths(self.lengths),
            self.kernel.build_plan(query, key, device),
            GatherIndex.from_tokens(tokens, len(key)),
        )

    def advance_slots(self) -> None:
        super().advance_slots()
        self.next_slots -= (self.next_slots >= self.beam_mask.shape[2]) * (
            self.beams * self.recent_token_count
        )

    def count_cached_tokens(self, tokens: float) -> float:
        return min(tokens, self.global_token_count + self.recent_token_count)

    def select_rows(self, rows: Tensor) -> None:
        super().select_rows(rows)
        self.index = self.index[rows]
