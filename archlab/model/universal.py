"""The Universal Transformer (Dehghani et al. 2019), with adaptive halting (Graves 2016)."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from archlab.errors import InvalidInputError, check_range
from archlab.model.auxiliary import Ledger
from archlab.model.design import Design
from archlab.model.kernels.kernel import AttentionFunction
from archlab.model.stack import Route, Stack
from archlab.model.sublayer import TokenCounts, View


class Universal(Stack):
    """One block, applied up to `depth` times, each time after adding that step's embedding."""

    tied, calls_blocks_once = True, False

    def __init__(
        self,
        design: Design,
        depth: int,
        causal: bool,
        cross: bool = False,
        halting: bool = True,
        ponder_cost: float = 0.01,
        epsilon: float = 0.01,
    ) -> None:
        super().__init__(design, depth, causal, cross)
        check_range("stack.ponder_cost", ponder_cost, minimum=0)
        check_range("stack.epsilon", epsilon, above=0, below=1)
        self.timing = nn.Embedding(depth, design.size.width)
        self.halting, self.ponder_cost, self.epsilon = halting, ponder_cost, epsilon
        if not halting:
            return
        if design.pattern.attention:
            raise InvalidInputError(
                "This pattern chooses or mixes keys anew from all tokens in each block, and halted "
                "tokens no longer pass through it. Use stack.halting=false, or another pattern."
            )
        self.steady, self.discrete, self.counts = False, True, 3
        # Start with equal weights for all steps: a step that no token reaches is never trained.
        self.halt_weight = nn.Parameter(torch.zeros(design.size.width))
        self.halt_bias = nn.Parameter(torch.full((1,), -math.log(max(depth - 1, 1))))

    def through(self, x: Tensor, route: Route, memory: Tensor | None) -> Tensor:
        views = self.build_views(route, memory)
        if self.halting:
            return self.forward_with_halting(x, route, views)[route.first_output :]
        for step, view in enumerate(views):
            x = self.run_block(step, self.blocks[0], x + self.timing.weight[step], view)
        return x

    def forward_with_halting(self, x: Tensor, route: Route, views: list[View]) -> Tensor:
        """Apply the block to each token until its halting probabilities sum to 1 - epsilon.

        A token's output is the mean of its states weighted by those probabilities, with the
        remainder as the last weight. Only running tokens pass through the block. A token that has
        just halted passes its output once more, to compute the key and value that represent it from
        then on. So a source token, whose output predicts nothing, learns to halt from the tokens
        that attend to it.
        """
        running, output = torch.arange(len(x), device=x.device), torch.zeros_like(x)
        halted, key_values = running[:0], list[Tensor]()
        remainder, steps = x.new_ones(len(x)), x.new_zeros(len(x))
        for step, view in enumerate(views):
            steps[running] += 1
            input_indices = torch.cat([halted, running])
            x = torch.cat([output[halted], x + self.timing.weight[step]])
            running = running[running >= view.first_output] if view.first_output else running
            step_view, key_values = self.restrict_view(
                view, route, input_indices, running, key_values
            )
            x = self.run_block(step, self.blocks[0], x, step_view)
            p = ((self.final(x) * self.halt_weight).sum(-1) + self.halt_bias).sigmoid()
            halts = (remainder[running] - p <= self.epsilon) | (step == self.depth - 1)
            output = output.index_add(0, running, remainder[running].where(halts, p)[:, None] * x)
            remainder = remainder.index_add(0, running, -p * ~halts)
            halted, running, x = running[halts], running[~halts], x[~halts]
        if ledger := views[0].ledger:
            self.record_ponder_cost(ledger, steps, remainder)
        return output

    def restrict_view(
        self,
        view: View,
        route: Route,
        input_indices: Tensor,
        query_indices: Tensor,
        previous: list[Tensor],
    ) -> tuple[View, list[Tensor]]:
        """Return the view for the tokens at `input_indices`, whose last are `query_indices`.

        Also return a list that the block fills with the keys and values of all tokens, updated from
        `previous`.
        """
        first_output, key_values = view.first_output or 0, list[Tensor]()

        def attend_scattered(
            attend: AttentionFunction, q: Tensor, k: Tensor, v: Tensor, p: float
        ) -> Tensor:
            queries = q.new_zeros(len(route.ids) - first_output, *q.shape[1:])
            y = attend(queries.index_copy(0, query_indices - first_output, q), k, v, p)
            return y.index_select(0, query_indices - first_output)

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            if previous:
                k = previous[0].index_copy(0, input_indices, k)
                v = previous[1].index_copy(0, input_indices, v)
            if not key_values:  # unless this is a recomputation
                key_values.extend([k, v])
            return attend_scattered(view.attend, q, k, v, p)

        self_attend = attend
        cross_attend = view.cross_attend and partial(attend_scattered, view.cross_attend)
        if self.call_eagerly:
            self_attend = partial(self.call_eagerly, self_attend)
            cross_attend = cross_attend and partial(self.call_eagerly, cross_attend)
        if ledger := view.ledger:
            real, count_flops = ledger.real, self.blocks[0].flops
            actual_counts = TokenCounts(
                int(real[input_indices].sum()), int(real[query_indices].sum()), 0
            )
            ledger.work(
                count_flops(actual_counts)
                - count_flops(TokenCounts(int(real.sum()), int(real[first_output:].sum()), 0))
            )
        restricted = replace(
            view,
            attend=self_attend,
            cross_attend=cross_attend,
            ledger=ledger and ledger[input_indices],
        )
        rotate = self.position.rotation(route.position[input_indices])
        return replace(
            restricted, rotate=rotate, first_output=len(input_indices) - len(query_indices)
        ), key_values

    def record_ponder_cost(self, ledger: Ledger, steps: Tensor, remainder: Tensor) -> None:
        """Record the ponder cost `steps` + `remainder`. Only `remainder` has a gradient."""
        ledger.penalise(self.ponder_cost * ledger.means((steps + remainder)[:, None])[:, 0])
        columns = torch.stack([steps, remainder, torch.ones_like(steps)], 1)
        ledger.count(self, columns[ledger.real].sum(0))

    def statistics(self, sums: Tensor) -> dict[str, float]:
        steps, remainder = (sums[:2] / sums[2].clamp(min=1)).tolist()
        return {"ponder_steps": steps, "ponder_cost": steps + remainder}
