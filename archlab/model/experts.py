"""Mixtures of experts: top-1 as in Switch (Fedus et al. 2022), top-2 as in GLaM (Du et al.)."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.errors import check_range
from archlab.model.auxiliary import Ledger
from archlab.model.design import Design
from archlab.model.ffn import Geglu, Gelu, Relu, Swiglu
from archlab.model.sublayer import Sublayer, TokenCounts, View

EXPERT_CLASSES = {"relu": Relu, "gelu": Gelu, "swiglu": Swiglu, "geglu": Geglu}


class Router(nn.Linear):
    keep_float32 = True  # stays in float32 when a model is cast for decoding


class Experts(Sublayer):
    """The sum of gate * expert(x) over the `top` most probable experts of each token.

    Each expert is a complete feed-forward layer, so its weights are initialised, orthogonalised and
    sharded like any other layer's. The remaining blocks have a single expert and no router.
    """

    discrete = True

    def __init__(
        self,
        design: Design,
        experts: int = 8,
        top: int = 1,
        expert: Literal["relu", "gelu", "swiglu", "geglu"] = "relu",
        every: int = 2,
        balance: float = 0.01,
        balance_over: Literal["example", "batch"] = "example",
        capacity: float | None = None,
    ) -> None:
        super().__init__()
        check_range("ffn.experts", experts, minimum=2, maximum=2048)
        check_range("ffn.top", top, minimum=1, maximum=experts)
        check_range("ffn.every", every, minimum=1)
        check_range("ffn.balance", balance, minimum=0)
        check_range("ffn.capacity", capacity, above=0)
        routed = (design.layers - 1 - design.layer) % every == 0
        self.experts = nn.ModuleList(
            [EXPERT_CLASSES[expert](design) for _ in range(experts if routed else 1)]
        )
        self.router = Router(design.size.width, experts, bias=False) if routed else None
        self.top, self.capacity = top if routed else 1, capacity
        self.balance, self.per_example = balance, balance_over == "example"
        if routed:
            self.steady, self.counts = False, experts + 4
            self.idle_parameters = (experts - top) * sum(
                map(Tensor.numel, self.first_expert.parameters())
            )
        if routed and (capacity or not self.per_example):
            self.breaks = (
                f"With ffn.{f'capacity={capacity}' if capacity else 'balance_over=batch'}, "
                "training depends on which examples share a micro-batch, and so on "
                "batch.accumulate and the number of devices."
            )

    @property
    def first_expert(self) -> Sublayer:
        return self.experts[0]  # type: ignore[return-value]

    def forward(self, x: Tensor, view: View) -> Tensor:
        return (
            self.first_expert(x, view)
            if self.router is None
            else self.apply_experts(x, view, self.router)
        )

    @torch.compiler.disable
    def apply_experts(self, x: Tensor, view: View, router: Router) -> Tensor:
        expert_count, router_dtype = len(self.experts), torch.promote_types(x.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            p = F.linear(x.to(router_dtype), router.weight.to(router_dtype)).softmax(-1)  # [N, E]
        gate, expert_indices = p.topk(self.top)  # [N, top]
        if self.top > 1:  # normalising a single gate would leave the router without a gradient
            gate = gate / gate.sum(-1, keepdim=True)
        if view.ledger:
            expert_indices = self.record_routing(p, expert_indices, view.ledger.last(len(x)))
        token_counts = (
            expert_indices.flatten().bincount(minlength=expert_count)[:expert_count].tolist()
        )
        order = expert_indices.flatten().argsort(stable=True)[: sum(token_counts)]
        token_indices = order // self.top
        # In training an idle expert runs on no rows: all ranks must have gradients for it.
        outputs = [
            expert(rows, view)
            for expert, rows in zip(
                self.experts, x.index_select(0, token_indices).split(token_counts), strict=True
            )
            if len(rows) or torch.is_grad_enabled() or expert is self.first_expert
        ]
        y = torch.cat(outputs) * gate.flatten()[order, None]
        return y.new_zeros(x.shape).index_add_(0, token_indices, y)

    def record_routing(self, p: Tensor, expert_indices: Tensor, ledger: Ledger) -> Tensor:
        """Record the balancing loss and statistics, and return the final expert indices.

        Padding tokens and tokens beyond the capacity get index E, which selects no expert.
        """
        expert_count, real = len(self.experts), ledger.real[:, None]
        assignments = torch.zeros_like(p).scatter_(1, expert_indices, 1.0) * real  # [N, E]
        load, accepted = assignments.sum(0), real.expand_as(expert_indices)
        if self.capacity and self.training:  # drop tokens beyond the capacity, in token order
            capacity = math.ceil(self.capacity * float(load.sum()) / expert_count)
            accepted = accepted & (assignments.cumsum(0).gather(1, expert_indices) <= capacity)
            ledger.work(-self.first_expert.flops(TokenCounts(0, int((real & ~accepted).sum()), 0)))
        # E * sum_i f_i * P_i, with f an expert's fraction of assignments and P its mean probability
        features = torch.cat([assignments / self.top, p * real], 1)
        means = (
            ledger.means(features)
            if self.per_example
            else features.sum(0) / real.sum().clamp(min=1)
        )
        imbalance = expert_count * (means[..., :expert_count] * means[..., expert_count:]).sum(-1)
        ledger.penalise(self.balance * imbalance)

        weights = ledger.auxiliary_outputs.predicted_counts.to(p) * (imbalance > 0)
        entropy = (torch.special.entr(p.detach()) * real).sum()
        sums = entropy, (real & ~accepted).sum(), (imbalance * weights).sum(), weights.sum()
        ledger.count(self, torch.cat([load, torch.stack(sums)]))
        return expert_indices.where(accepted, expert_count)

    def statistics(self, sums: Tensor) -> dict[str, float]:
        load, (entropy, dropped, imbalance, weight) = sums[:-4], sums[-4:].tolist()
        assignment_count = max(float(load.sum()), 1)
        return {
            "router_balance": imbalance / max(weight, 1),
            "router_entropy": entropy * self.top / assignment_count,
            "router_busiest": float(load.max()) / assignment_count,
            "router_idle": int((load == 0).sum()),
        } | ({"router_dropped": dropped / assignment_count} if self.capacity else {})

    def flops(self, load: TokenCounts) -> int:
        router_flops = 0 if self.router is None else 2 * load.outputs * self.router.weight.numel()
        return router_flops + self.top * self.first_expert.flops(load)
