"""Segment-level recurrence (Transformer-XL; Dai et al. 2019, section 3.2)."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from archlab.errors import InvalidInputError, check_range
from archlab.model.attention import SelfAttention
from archlab.model.design import Design
from archlab.model.memory.memory import Memory
from archlab.model.patterns.pattern import Pattern
from archlab.model.position import Position
from archlab.model.stack import Stack
from archlab.model.sublayer import Sublayer, TokenCounts, View


class Recurrent(SelfAttention):
    """Keys and values come from [stop_gradient(the last `length` inputs); x], queries from x."""

    steady = False

    def __init__(self, design: Design, length: int) -> None:
        super().__init__(design)
        self.layer, self.length = design.layer, length

    @torch.compiler.disable
    def forward(self, x: Tensor, view: View) -> Tensor:
        context, name = view.segment_context, f"{self.layer}.states"
        if context and view.ledger:
            view.ledger.work(
                self.count_memory_flops(context.state.consumed_tokens, context.lengths)
            )
        if context and context.rotate and self.length:  # in decoding, the cache holds these states
            store, filled = context.read_store(name, self.length, x)
            context.write_store(name, self.length, x)
            stored_states = store[filled]
            x = torch.cat([stored_states, x])
            view = replace(view, first_output=len(stored_states), rotate=context.rotate)
        return self.apply_attention(x, view)

    def apply_attention(self, x: Tensor, view: View) -> Tensor:
        return super().forward(x, view)

    def count_memory_flops(self, consumed_tokens: Tensor, lengths: Tensor) -> int:
        """Return the FLOPs that memory adds for segments of `lengths` after `consumed_tokens`."""
        stored_counts = consumed_tokens.clamp(max=self.length)
        return self.flops(TokenCounts(int(stored_counts.sum()), 0, int(stored_counts @ lengths)))


@dataclass(frozen=True)
class Xl(Memory):
    length: int = 256

    stateful: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_range("memory.length", self.length, minimum=1, maximum=2**20)

    def attention(self, design: Design) -> Sublayer | None:
        return Recurrent(design, self.length) if self.length else None

    def count_flops(self, stack: Stack, consumed_tokens: Tensor, lengths: Tensor) -> int:
        layers = (layer for layer in stack.modules() if isinstance(layer, Recurrent))
        return sum(layer.count_memory_flops(consumed_tokens, lengths) for layer in layers)

    def check_stack(self, stack: Stack, causal: bool, cross: bool) -> None:
        if cross or not causal:
            raise InvalidInputError(
                "A memory is defined for one causal stack that reads a text from its start. "
                "Use arch=decoder-only, with objective=causal-lm."
            )
        if type(stack.position).embed is not Position.embed:
            raise InvalidInputError(
                "A memory needs relative positions: with absolute ones, a remembered token and one "
                "of the segment would have the same. Use position=rope, alibi or relative."
            )
        if type(stack.position).create_tracker is not Position.create_tracker:
            raise InvalidInputError(
                "A memory counts positions along the text, and this scheme takes them from the "
                "blanks in a source. Use position=rope, alibi or relative."
            )
        if stack.design.pattern != Pattern():
            raise InvalidInputError(
                "A memory sets for itself which tokens are seen. Use pattern=full."
            )
        if (template := stack.design.markers).before or template.after or template.start:
            raise InvalidInputError(
                "A memory joins segments into one text, with no special tokens between them. "
                "Set tokens.before=[] tokens.after=[] tokens.start=null."
            )
        if stack.tied:
            raise InvalidInputError(
                "A memory keeps a store for each block, and these blocks run several times. "
                "Use stack=plain or stack=reversible."
            )
