"""Reversible blocks (Reformer; Kitaev et al. 2020, section 3): activations are not stored."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.errors import InvalidInputError
from archlab.model.auxiliary import CURRENT_OUTPUTS, AuxiliaryOutputs, Ledger
from archlab.model.design import Design
from archlab.model.dropout import DROPOUT_GENERATOR
from archlab.model.norm import PostNorm
from archlab.model.stack import Route, Stack
from archlab.model.sublayer import View


@dataclass(frozen=True)
class ResidualBranch:
    """The residual that one sublayer, with its norm and dropout, adds to a stream."""

    placement: nn.Module
    sublayer: nn.Module
    view: View
    start: int  # tokens before this index are skipped

    def __call__(self, x: Tensor) -> Tensor:
        y = self.placement(x[self.start :], partial(self.sublayer, view=self.view))
        skipped = x.shape[0] - y.shape[0]
        return F.pad(y - x[skipped:], (0, 0, skipped, 0)) if skipped else y - x


class Reversible(Stack):
    """Two streams, which both start as the input and are averaged at the end. Each sublayer f
    maps (a, b) to (b, a + f(b)), so a block is y1 = x1 + Attention(x2), y2 = x2 + FeedForward(y1).
    """

    steady = calls_blocks_once = False

    def __init__(self, design: Design, depth: int, causal: bool, cross: bool = False) -> None:
        super().__init__(design, depth, causal, cross)
        if isinstance(self.blocks[0].placements[0], PostNorm):
            raise InvalidInputError(
                "stack=reversible undoes each sum, which a norm after the sum would make "
                "impossible. Use norm=pre."
            )

    def build_branches(self, block_index: int, view: View) -> list[ResidualBranch]:
        pairs = zip(
            self.blocks[block_index].placements, self.blocks[block_index].sublayers, strict=True
        )
        return [
            ResidualBranch(*pair, view, (view.first_output or 0) if i else 0)
            for i, pair in enumerate(pairs)
        ]

    def through(self, x: Tensor, route: Route, memory: Tensor | None) -> Tensor:
        if not (self.training and torch.is_grad_enabled()):
            return self.forward_with_autograd(x, route, memory)
        device = x.device.type
        autocast_state = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        autocast = partial(torch.autocast, device, *autocast_state, cache_enabled=False)
        context = ReversibleContext(self, route, x.dtype, autocast, CURRENT_OUTPUTS.get())
        a = b = x.double()
        for block_index in range(self.depth):
            weights = *self.position.parameters(), *self.blocks[block_index].parameters()
            a, b, penalty = ReversibleBlockFunction.apply(
                context, block_index, a, b, memory, *weights
            )
            if context.auxiliary_outputs:
                context.auxiliary_outputs.losses.append(penalty)
        context.streams[self.depth] = a.detach(), b.detach()
        return ((a + b)[route.first_output :] / 2).to(x.dtype)

    def forward_with_autograd(
        self, x: Tensor, route: Route, encoder_states: Tensor | None
    ) -> Tensor:
        """Compute the same function as `through` with ordinary autograd, storing activations."""
        a = b = x
        for block_index, view in enumerate(self.build_views(route, encoder_states)):
            for branch in self.build_branches(block_index, view):
                a, b = b, a + branch(b)
        return (a + b)[route.first_output :] / 2

    def compile_blocks(self) -> None:
        super().compile_blocks()
        for block in self.blocks:
            for sublayer in block.sublayers:
                sublayer.compile(dynamic=True)


@dataclass(frozen=True)
class ReversibleContext:
    """The state that a forward pass keeps for the backward pass.

    `streams` has one entry, which the backward pass moves from block to block. Both passes run a
    branch through this class with gradients enabled: torch selects kernels by `requires_grad`, and
    different kernels would round differently.
    """

    stack: Reversible
    route: Route
    dtype: torch.dtype
    autocast: Callable[[], torch.autocast]
    auxiliary_outputs: AuxiliaryOutputs | None
    streams: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by block count

    def build_branches(
        self,
        block_index: int,
        encoder_states: Tensor | None,
        auxiliary_outputs: AuxiliaryOutputs | None,
    ) -> list[ResidualBranch]:
        with torch.enable_grad(), self.autocast():
            view = self.stack.build_views(self.route, encoder_states)[block_index]
        ledger = Ledger(auxiliary_outputs, self.route.segment) if auxiliary_outputs else None
        return self.stack.build_branches(block_index, replace(view, ledger=ledger))

    def run_branch(self, branch: ResidualBranch, stream: Tensor) -> tuple[Tensor, Tensor]:
        x = stream.to(self.dtype).detach().requires_grad_()
        with torch.enable_grad(), self.autocast():
            return x, branch(x)


def get_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return DROPOUT_GENERATOR.get() or torch.default_generator


class ReversibleBlockFunction(torch.autograd.Function):
    """One reversible block, which returns its two streams and its sublayers' auxiliary loss.

    The backward pass reconstructs each sublayer's input from its output, and recomputes the
    sublayer with the same RNG state. The streams are float64, in which sums of float32 terms are
    exact. So the inputs are reconstructed bitwise, and routers and hashes repeat their choices.
    """

    @staticmethod
    def forward(
        ctx: Any,
        context: ReversibleContext,
        block_index: int,
        a: Tensor,
        b: Tensor,
        encoder_states: Any,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        losses = context.auxiliary_outputs.losses if context.auxiliary_outputs else []
        ctx.context, ctx.block_index, ctx.weights, ctx.rng_states, loss_count = (
            context,
            block_index,
            weights,
            [],
            len(losses),
        )
        ctx.save_for_backward(encoder_states)
        for branch in context.build_branches(
            block_index, encoder_states, context.auxiliary_outputs
        ):
            ctx.rng_states.append(get_generator(a.device).get_state())
            # The sum has no graph, so the branch's is freed.
            a, b = (
                b,
                a + context.run_branch(branch, b)[1],
            )
        penalty = sum(losses[loss_count:], a.new_zeros((), dtype=context.dtype))
        del losses[loss_count:]
        return a, b, penalty

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        context, (encoder_states,), (d_a, d_b, d_penalty) = (
            ctx.context,
            ctx.saved_tensors,
            gradients,
        )
        a, b = context.streams.pop(ctx.block_index + 1)
        encoder_states = (
            None
            if encoder_states is None
            else encoder_states.detach().requires_grad_(encoder_states.requires_grad)
        )
        leaves = [x for x in (encoder_states, *ctx.weights) if x is not None and x.requires_grad]
        leaf_gradients: dict[Tensor | None, Tensor] = {}
        auxiliary_outputs = context.auxiliary_outputs and AuxiliaryOutputs(
            context.auxiliary_outputs.batch, context.auxiliary_outputs.on_source
        )
        rng, losses = get_generator(a.device), auxiliary_outputs.losses if auxiliary_outputs else []
        saved_rng_state = rng.get_state()
        for branch, rng_state in zip(
            context.build_branches(ctx.block_index, encoder_states, auxiliary_outputs)[::-1],
            ctx.rng_states[::-1],
            strict=True,
        ):
            rng.set_state(rng_state)
            x, y = context.run_branch(branch, a)
            output_gradients = [d_b.to(y.dtype), *[d_penalty] * len(losses)]
            d_x, *d_leaves = torch.autograd.grad(
                [y, *losses], [x, *leaves], output_gradients, allow_unused=True
            )
            for leaf, gradient in zip(leaves, d_leaves, strict=True):
                if gradient is not None:
                    leaf_gradients[leaf] = (
                        leaf_gradients[leaf] + gradient if leaf in leaf_gradients else gradient
                    )
            a, b, d_a, d_b = b - y, a, d_b, d_a + d_x
            losses.clear()
        rng.set_state(saved_rng_state)
        if ctx.block_index:
            context.streams[ctx.block_index] = a, b
        return None, None, d_a, d_b, *map(leaf_gradients.get, (encoder_states, *ctx.weights))
