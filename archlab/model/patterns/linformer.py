"""Linformer (Wang et al. 2020, equation 7): keys and values projected along the sequence."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from archlab.errors import InvalidInputError, check_range
from archlab.model.attention import SelfAttention
from archlab.model.design import Design
from archlab.model.kernels.gather import GatherIndex, build_padded_rows
from archlab.model.kernels.kernel import AttentionBias, AttentionFunction, Kernel, Plan
from archlab.model.layout import Layout
from archlab.model.patterns.pattern import Pattern
from archlab.model.sublayer import Sublayer, TokenCounts, View

if TYPE_CHECKING:
    from archlab.model.transformer import Transformer


class LowRankAttention(SelfAttention):
    """Linformer's attention. E and F have one row per source position, and all heads share them."""

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        assert isinstance(design.pattern, Linformer)
        self.rank, max_length = design.pattern.rank, design.pattern.max_length
        self.e, self.f = (nn.Parameter(torch.empty(max_length, self.rank)) for _ in range(2))
        for projection in (self.e, self.f):
            nn.init.normal_(projection, std=self.rank**-0.5)
        # At initialisation, a projection of `max_length` keys has the magnitude of one key.
        self.scale = (self.rank / max_length) ** 0.5

    def forward(self, x: Tensor, view: View) -> Tensor:
        e, f = self.e * self.scale, self.f * self.scale
        return super().forward(x, replace(view, attend=lambda *qkv: view.attend(*qkv, e, f)))

    def flops(self, load: TokenCounts) -> int:
        return super().flops(load) + self.count_plan_flops(load)

    def count_plan_flops(self, load: TokenCounts) -> int:
        return 4 * load.tokens * self.rank * self.size.kv_head_count * self.size.head_dim


@dataclass(frozen=True)
class Linformer(Pattern):
    """Projects the whole source to `rank` keys and values, so only an encoder can use it."""

    attention: ClassVar[type[Sublayer]] = LowRankAttention
    rank: int = 64
    max_length: int = 512

    def __post_init__(self) -> None:
        check_range("pattern.max_length", self.max_length, minimum=16, maximum=2**20)
        check_range("pattern.rank", self.rank, minimum=1, maximum=self.max_length)

    def over(self, kernel: Kernel) -> Kernel:
        return LinformerKernel(kernel, self)

    def get_decoder_pattern(self) -> Pattern:
        return Pattern()

    def count_pairs(self, queries: Tensor, keys: Tensor, causal: bool) -> int:
        return int(queries.sum()) * self.rank

    def check_model(self, model: "Transformer") -> None:
        decoder_is_low_rank = any(
            isinstance(module, LowRankAttention) for module in model.decoder.modules()
        )
        if decoder_is_low_rank and model.generates:
            raise InvalidInputError(
                "pattern=linformer mixes every token into each key, so a stack that generates "
                "would see later tokens. Use arch=enc-dec without arch.shared, or pattern=window."
            )
        if model.decoder.position.has_bias:
            raise InvalidInputError(
                "pattern=linformer mixes all positions into each key, so a bias by distance is "
                "undefined. Use position=learned, position=sinusoidal or position=rope."
            )

    def check_source_lengths(self, source_lengths: Tensor) -> None:
        if (source_lengths > self.max_length).any():
            max_source_length = int(source_lengths.max())
            raise InvalidInputError(
                f"A source of {max_source_length} tokens is longer than pattern.max_length="
                f"{self.max_length}. Train with pattern.max_length={max_source_length} or more."
            )


@dataclass(frozen=True)
class LinformerKernel(Kernel):
    kernel: Kernel
    pattern: Linformer

    def lower(self, query: Layout, key: Layout, device: str) -> Plan:
        if key.order.any():
            raise InvalidInputError(
                "pattern=linformer needs a stack with bidirectional self-attention."
            )
        lengths = key.segment.bincount()
        self.pattern.check_source_lengths(lengths)
        examples = lengths.nonzero()[:, 0]
        bucket = lengths[examples].log2().ceil()  # one matrix multiplication per bucket
        groups = [examples[bucket == n] for n in bucket.unique()]
        tokens = build_padded_rows(key.segment, lengths, groups)
        segment = torch.cat(groups).repeat_interleave(self.pattern.rank)
        projected_keys = Layout(segment, torch.zeros_like(segment), torch.zeros_like(segment))
        return LinformerPlan(
            self.kernel.build_plan(query, projected_keys, device),
            GatherIndex.from_tokens(torch.cat([x.flatten() for x in tokens]), len(key)),
            tuple((len(x), x.shape[1]) for x in tokens),
        )


@dataclass(frozen=True)
class LinformerPlan(Plan):
    plan: Plan
    keys: GatherIndex
    shapes: tuple[tuple[int, int], ...]  # each group's example count and maximum length

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        attend = self.plan.build_attention(bias)

        def project_sequence(x: Tensor, projection: Tensor) -> Tensor:
            """Project `x` [K, G, D] to [examples * rank, G, D]."""
            groups = (
                self.keys.gather_tokens(x)
                .flatten(1)
                .split([count * length for count, length in self.shapes])
            )
            projected = [
                (
                    projection[:length].T.expand(count, -1, -1)
                    @ group.unflatten(0, (count, length))
                ).flatten(0, 1)
                for group, (count, length) in zip(groups, self.shapes, strict=True)
            ]
            return torch.cat(projected).unflatten(1, x.shape[1:]).to(x.dtype)

        return lambda q, k, v, p, e, f: attend(q, project_sequence(k, e), project_sequence(v, f), p)
