"""CPU training on two threads, each running forward and backward on half of a micro-batch.

With intra-op parallelism, cores synchronise after each operator and then wait for Python. A
floating-point sum of two terms is order-independent, so runs stay bitwise reproducible; with three
threads they would not.
"""

import copy
from itertools import count
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from archlab.batch import Batch
from archlab.model.cuda_graphs import has_only_builtin_code
from archlab.model.dropout import use_generator
from archlab.model.stack import Route
from archlab.model.sublayer import find_parts
from archlab.model.transformer import Transformer
from archlab.training.acceleration.executor import TwoThreadExecutor, partition_costs
from archlab.training.criteria.criterion import Criterion, MicroBatch

if TYPE_CHECKING:
    from archlab.training.recipe import Recipe

MIN_FLOPS = 2e9  # per block and core; below it, the threads contend for the GIL
MAX_IMBALANCE = 0.1  # cost difference between the halves, as a fraction of the total cost
PlannedHalves = list[tuple[Batch, tuple[Route, ...]]]  # two halves, or none


def should_use_thread_parallel(recipe: "Recipe") -> bool:
    """Return whether two threads would compute the same gradient for `recipe`, and faster."""
    model, thread_count = recipe.meta_model, torch.get_num_threads()
    if recipe.trainer.device != "cpu" or thread_count % 2 or torch.distributed.is_initialized():
        return False
    if recipe.config["compile"] is True or not is_separable(model):
        return False
    # Decide on seed 0's first micro-batch, so that all seeds of an arm execute the same way.
    batch = recipe.build_sampler(seed=0).get_batch(0, 0, recipe.batch.accumulate)
    flops = model.count_training_flops(batch.source_lengths, batch.target_lengths)
    is_large_enough = flops >= MIN_FLOPS * model.design.size.depth * thread_count
    return is_large_enough and split_batch(model, batch) is not None


def is_separable(model: Transformer) -> bool:
    """Return whether examples are independent and the threads would share no mutable state.

    Attention dropout uses torch's global generator, so its masks would depend on thread scheduling.
    """
    is_coupled = model.design.memory.stateful or any(part.breaks for part in find_parts(model))
    return has_only_builtin_code(model) and not is_coupled and not model.design.attention_dropout


def estimate_costs(model: Transformer, batch: Batch) -> Tensor:
    """Estimate each example's FLOPs: a per-token cost, plus a remainder split by squared length."""
    sources, targets = batch.source_lengths.double(), batch.target_lengths.double()
    one, zero = torch.tensor([[1], [0]])
    linear = sources * model.count_training_flops(one, zero)
    linear = linear + targets * model.count_training_flops(zero, one)
    remainder = (
        model.count_training_flops(batch.source_lengths, batch.target_lengths) - linear.sum()
    )
    squares = (sources + targets).square()
    return linear + remainder.clamp(min=0) * squares / squares.sum().clamp(min=1)


def split_batch(model: Transformer, batch: Batch) -> tuple[Batch, Batch] | None:
    """Split `batch` into two halves whose costs are within `MAX_IMBALANCE`, or return None."""
    if len(batch) < 2:
        return None
    example_costs = estimate_costs(model, batch)
    in_second = torch.tensor(partition_costs(example_costs.tolist())).bool()
    imbalance = abs(2 * example_costs[in_second].sum() / example_costs.sum() - 1)
    return (batch[~in_second], batch[in_second]) if imbalance <= MAX_IMBALANCE else None


class ThreadParallelStep(Criterion):
    """A criterion that runs the backward pass itself and returns a detached loss.

    A micro-batch that cannot be split evenly falls back to `Criterion`.
    """

    def __init__(self, model: Transformer, recipe: "Recipe") -> None:
        super().__init__(model, recipe)
        self.executor, self.weights = TwoThreadExecutor(), list(model.parameters())
        self.prefetched: tuple[Batch | None, PlannedHalves] = None, []

    def plan_halves(self, batch: Batch) -> PlannedHalves:
        if batch is self.prefetched[0]:
            return self.prefetched[1]
        on_source, halves = self.recipe.loss.on_source, split_batch(self.model, batch) or ()
        return [(half, self.model.prepare_inputs(half, on_source).routes) for half in halves]

    def __call__(self, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        if not (halves := self.plan_halves(micro_batch.batch)):
            return super().__call__(micro_batch)
        # An accumulated gradient would be a third term, making the sum depend on thread order.
        earlier_gradients = [p.grad for p in self.weights]
        for p in self.weights:
            p.grad = None
        columns = self.run_halves(micro_batch, halves)
        for p, gradient in zip(self.weights, earlier_gradients, strict=True):
            if gradient is not None:
                p.grad = gradient if p.grad is None else gradient.add_(p.grad)
        return columns[0], columns

    def run_halves(self, micro_batch: MicroBatch, halves: PlannedHalves) -> Tensor:
        options, finish_counter = self.recipe.loss, count()
        precision = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        models = self.model, copy.copy(self.model)  # shared weights, separate auxiliary outputs

        def run_half(index: int) -> Tensor:
            (half, routes), seed = halves[index], self.derive_seed(micro_batch, index + 1)
            with torch.autocast("cpu", *precision, cache_enabled=False):
                with use_generator(torch.Generator().manual_seed(seed)):
                    sums = models[index](
                        half, options.label_smoothing, options.on_source, lambda *_: routes
                    )
                    loss, columns = self.normalize_loss(micro_batch, *sums)
                    with torch.autocast("cpu", enabled=False):
                        loss.backward()
                # The first thread to finish plans the next batch. Plans depend on the precision.
                if next(finish_counter) == 0 and micro_batch.next_batch is not None:
                    self.prefetched = (
                        micro_batch.next_batch,
                        self.plan_halves(micro_batch.next_batch),
                    )
            return columns

        columns = torch.add(*self.executor(run_half))
        self.model.auxiliary_outputs.merge_statistics(models[1].auxiliary_outputs)
        return columns
