"""The Transformer block, and a stack of blocks."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from archlab.errors import InvalidInputError
from archlab.model.attention import CrossAttention, SelfAttention
from archlab.model.auxiliary import CURRENT_OUTPUTS, Ledger
from archlab.model.design import Design
from archlab.model.dropout import create_checkpoint_contexts, dropout
from archlab.model.kernels.kernel import AttentionBias, AttentionFunction, Kernel, Plan
from archlab.model.layout import Layout
from archlab.model.sublayer import Part, TokenCounts, View

if TYPE_CHECKING:
    from archlab.model.memory.state import SegmentContext


class Block(nn.Module):
    """A sequence of sublayers, each wrapped in its residual connection and norm."""

    def __init__(self, design: Design, cross: bool = False) -> None:
        super().__init__()
        self.cross = cross
        self_attention = design.memory.attention(design) or (
            design.pattern.attention or SelfAttention
        )(design)
        factories = [CrossAttention, design.ffn] if cross else [design.ffn]
        self.sublayers = nn.ModuleList(
            [self_attention, *(factory(design) for factory in factories)]
        )
        self.placements = nn.ModuleList([design.norm(design) for _ in self.sublayers])

    def forward(self, x: Tensor, view: View) -> Tensor:
        for placement, sublayer in zip(self.placements, self.sublayers, strict=True):
            x = placement(x, partial(sublayer, view=view))
        return x

    def flops(self, load: TokenCounts) -> int:
        return sum(module.flops(load) for module in (*self.sublayers, *self.placements))

    def share_weights(self, other: "Block") -> None:
        """Share the self-attention and feed-forward sublayers of `other`, with their norms."""
        for i in (0, -1):
            self.sublayers[i], self.placements[i] = other.sublayers[i], other.placements[i]


@dataclass(frozen=True)
class Route:
    """The inputs of one stack: its tokens and their attention plans."""

    ids: Tensor  # [N]
    position: Tensor  # [N]
    segment: Tensor  # [N]
    plan: Plan
    first_output: int | None = None  # the last block computes no output for earlier tokens
    last_plan: Plan | None = None
    cross_plan: Plan | None = None
    segment_context: "SegmentContext | None" = None

    @classmethod
    def from_layout(
        cls, ids: Tensor, layout: Layout, kernel: Kernel, device: str, first_output: int = 0
    ) -> Self:
        route = cls(ids, layout.position, layout.segment, kernel.build_plan(layout, layout, device))
        if not first_output:
            return route
        return replace(
            route,
            first_output=first_output,
            last_plan=kernel.build_plan(layout[first_output:], layout, device),
        )


class Stack(Part):
    """A stack of blocks. Subclasses override `through`, which applies the blocks to the tokens."""

    tied = False  # whether all depths share one block
    calls_blocks_once = True  # if so, FSDP can gather each block just for its call
    call_eagerly: Callable[..., Tensor] | None = None

    def __init__(self, design: Design, depth: int, causal: bool, cross: bool = False) -> None:
        super().__init__()
        if not isinstance(self, getattr(design.stack, "func", Stack)):
            raise InvalidInputError(
                "This arch builds plain stacks, not design.stack. Use stack=plain."
            )
        self.design, self.depth, block_count = design, depth, 1 if self.tied else depth
        self.position = design.position(design, causal)
        self.initial = design.norm(design).get_input_norm()
        self.blocks: Sequence[Block] = nn.ModuleList(  # type: ignore[assignment]
            [Block(replace(design, layer=n, layers=block_count), cross) for n in range(block_count)]
        )
        self.final = design.norm(design).final()
        design.memory.check_stack(self, causal, cross)

    def forward(self, x: Tensor, route: Route, encoder_states: Tensor | None = None) -> Tensor:
        """Return the hidden states from `route.first_output` on, given embeddings `x` [N, d]."""
        x = self.initial(self.position.embed(x, route.position))
        x = dropout(x, self.design.dropout * self.training)
        return self.final(self.through(x, route, encoder_states))

    def through(self, x: Tensor, route: Route, memory: Tensor | None) -> Tensor:
        for block_index, view in enumerate(self.build_views(route, memory)):
            x = self.run_block(block_index, self.blocks[block_index], x, view)
        return x

    def run_block(
        self, block_index: int, block: Callable[..., Tensor], x: Tensor, view: View
    ) -> Tensor:
        interval = self.design.gradient_checkpointing * self.training
        if interval and block_index % interval == 0:
            return checkpoint(
                block, x, view, use_reentrant=False, context_fn=create_checkpoint_contexts
            )
        return block(x, view)

    def build_views(self, route: Route, encoder_states: Tensor | None) -> list[View]:
        """Return the `View` of each block, in depth order."""
        bias = (
            AttentionBias(self.position.bias, self.design.size.heads)
            if self.position.has_bias
            else None
        )
        ledger = (
            Ledger(auxiliary_outputs, route.segment)
            if (auxiliary_outputs := CURRENT_OUTPUTS.get())
            else None
        )
        attend, rotate = self.bind_plan(route.plan, bias), self.position.rotation(route.position)
        view = last_view = View(
            attend, rotate, ledger=ledger, segment_context=route.segment_context
        )
        if route.cross_plan is not None:
            cross_attend = self.bind_plan(route.cross_plan, None)
            view = last_view = replace(
                view, encoder_hidden_states=encoder_states, cross_attend=cross_attend
            )
        if route.last_plan is not None:
            last_view = replace(
                view, attend=self.bind_plan(route.last_plan, bias), first_output=route.first_output
            )
        return [view] * (self.depth - 1) + [last_view]

    def bind_plan(self, plan: Plan, bias: AttentionBias | None) -> AttentionFunction:
        attend = plan.build_attention(bias)
        return (
            partial(self.call_eagerly, attend)
            if self.call_eagerly and not plan.traceable
            else attend
        )

    def compile_blocks(self) -> None:
        """Compile each block with dynamic shapes, so that all layers share the compiled code."""
        self.call_eagerly = torch.compiler.disable(operator.call)
        for block in self.blocks:
            block.compile(dynamic=True)

    def flops(self, load: TokenCounts, last_load: TokenCounts | None = None) -> int:
        loads = [load] * (self.depth - 1) + [last_load or load]
        block_flops = sum(block.flops(load) for block, load in zip(cycle(self.blocks), loads))
        return self.position.flops(load) + block_flops
