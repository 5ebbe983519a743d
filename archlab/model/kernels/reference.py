"""The textbook attention formula over the whole batch. All other kernels must match it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.model.kernels.kernel import (
    AttentionBias,
    AttentionFunction,
    Kernel,
    Plan,
    build_additive_mask,
)
from archlab.model.kernels.spans import apply_pattern
from archlab.model.layout import Layout, is_visible

if TYPE_CHECKING:
    from archlab.model.patterns.sparse import Sparse


class Reference(Kernel):
    name = "reference"
    masks = ("rule", "band", "spans", "content")

    def lower(self, query: Layout, key: Layout, device: str) -> Plan:
        return DensePlan(query, key, self.observe_weights)

    def narrow(self, query: Layout, key: Layout, pattern: "Sparse", device: str) -> Plan:
        return self.lower(*apply_pattern(query, key, pattern), device)

    def observe_weights(self, weights: Tensor) -> Tensor:
        """Return `weights` [H, Q, K]. Subclasses override this to inspect each layer's weights."""
        return weights


@dataclass(frozen=True)
class DensePlan(Plan):
    query: Layout
    key: Layout
    observe_weights: Callable[[Tensor], Tensor]

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        return self.build_masked_attention(is_visible(self.query[:, None], self.key[None]), bias)

    def build_masked_attention(
        self, allowed: Tensor, bias: AttentionBias | None
    ) -> AttentionFunction:
        """Return attention under the boolean mask `allowed`, [Q, K] or [H, Q, K]."""
        fully_masked = ~allowed.any(-1, keepdim=True)
        bias_term = build_additive_mask(
            allowed.new_ones(1, 1, 1), self.query[None], self.key[None], bias
        )[0]
        mask = torch.where(allowed | fully_masked, bias_term, -torch.inf)

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5 + mask
            weights = self.observe_weights(scores.softmax(-1).masked_fill(fully_masked, 0))
            return torch.einsum("hqk,khd->qhd", F.dropout(weights, p).to(v.dtype), v)

        return attend
