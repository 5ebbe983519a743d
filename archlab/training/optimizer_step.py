"""The optimiser step: compute gradient norms, clip, and update the weights."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from archlab.model.cuda_graphs import CudaGraphRunner, capture_graph
from archlab.model.stack import Block
from archlab.runtime import distributed
from archlab.training.acceleration.executor import TwoThreadExecutor, partition_costs
from archlab.training.acceleration.thread_parallel import ThreadParallelStep
from archlab.training.criteria.criterion import Criterion


def group_parameters_by_block(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Partition the parameters into groups such as `decoder.2`, `embedding` and `other`."""
    block_names = [name for name, module in model.named_modules() if isinstance(module, Block)]
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        default_name = "embedding" if name.endswith("embedding.weight") else "other"
        block = next((block for block in block_names if name.startswith(f"{block}.")), default_name)
        groups[block.replace(".blocks.", ".")].append(parameter)
    return dict(groups)


def get_local_shards(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return this rank's shard of each distributed tensor, and each other tensor itself."""
    return [x.to_local() if hasattr(x, "to_local") else x for x in tensors]


class OptimizerStep:
    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, clip: float | None
    ) -> None:
        self.blocks = list(group_parameters_by_block(model).values())
        self.optimizer = optimizer
        self.clip = clip
        self.is_sharded = any(hasattr(p, "device_mesh") for p in model.parameters())

    def __call__(self, lr: float) -> Tensor:
        """Step at `lr`, and return the gradient norms before clipping: total, then per block."""
        return self.apply_gradients(lr, 1.0)

    def apply_gradients(self, lr: float | Tensor, scale: float | Tensor) -> Tensor:
        """Clip and apply the gradients, which are `scale` times each parameter's `grad`."""
        block_gradients = [[p.grad for p in block if p.grad is not None] for block in self.blocks]
        gradients = get_local_shards(g for block in block_gradients for g in block)
        parameter_norms = self.compute_norms(gradients).split([*map(len, block_gradients)])
        norms = torch.stack([x.norm() for x in parameter_norms]) * scale
        if self.is_sharded:  # the norms so far cover only the local shards
            norms = distributed.all_reduce_sum(norms.square()).sqrt()
        total_norm = norms.norm()
        if self.clip:
            scale = scale * (self.clip / (total_norm + 1e-6)).clamp(max=1)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.step_optimizer(self.optimizer, scale)
        return torch.cat([total_norm[None], norms])

    def compute_norms(self, gradients: list[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(gradients))

    def step_optimizer(self, optimizer: torch.optim.Optimizer, scale: float | Tensor) -> None:
        all_gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
        if gradients := get_local_shards(g for g in all_gradients if g is not None):
            torch._foreach_mul_(gradients, scale)
        optimizer.step()
        optimizer.zero_grad()


class ThreadParallelOptimizerStep(OptimizerStep):
    """Updates half of the parameters on each of two threads; the optimiser must not couple them."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        clip: float | None,
        executor: TwoThreadExecutor,
    ) -> None:
        super().__init__(model, optimizer, clip)
        self.executor, self.thread_indices = executor, dict[Tensor, int]()
        for group in optimizer.param_groups:
            sizes = [p.numel() for p in group["params"]]
            self.thread_indices |= zip(group["params"], partition_costs(sizes), strict=True)

    def compute_norms(self, gradients: list[Tensor]) -> Tensor:
        thread_indices = partition_costs([g.numel() for g in gradients])
        partitions = [
            [g for g, s in zip(gradients, thread_indices, strict=True) if s == n] for n in (0, 1)
        ]
        norms = self.executor(lambda n: iter(partitions[n] and torch._foreach_norm(partitions[n])))
        return torch.stack([next(norms[n]) for n in thread_indices])

    def step_optimizer(self, optimizer: torch.optim.Optimizer, scale: float | Tensor) -> None:
        def step_partition(thread_index: int) -> None:
            # `copy` drops unpickled attributes.
            partition_optimizer: Any = object.__new__(type(optimizer))
            groups = [
                group
                | {"params": [p for p in group["params"] if self.thread_indices[p] == thread_index]}
                for group in optimizer.param_groups
            ]
            vars(partition_optimizer).update(vars(optimizer), param_groups=groups)
            OptimizerStep.step_optimizer(self, partition_optimizer, scale)

        self.executor(step_partition)


class CudaGraphOptimizerStep(OptimizerStep):
    """The optimiser step as one CUDA graph, on the gradient buffers of a `CudaGraphRunner`."""

    def __init__(
        self, runner: CudaGraphRunner, optimizer: torch.optim.Optimizer, clip: float | None
    ) -> None:
        super().__init__(runner.model, optimizer, clip)
        self.runner, self.lr, self.call_count = runner, torch.zeros_like(runner.scale), 0

    def __call__(self, lr: float) -> Tensor:
        self.lr.fill_(lr)
        self.call_count += 1
        if self.call_count == 1:  # the optimiser allocates its state
            return self.run_step()
        if self.call_count == 2:
            for group in self.optimizer.param_groups:
                group["capturable"] = True
            self.graph, self.norms = capture_graph(self.run_step)
        self.graph.replay()
        return self.norms.clone()

    def run_step(self) -> Tensor:
        for parameter, gradient in zip(self.runner.weights, self.runner.gradients, strict=True):
            parameter.grad = gradient
        return self.apply_gradients(self.lr, self.runner.scale)


def is_builtin_optimizer(optim: object) -> bool:
    """Return whether `optim` is archlab's class. A subclass may add hooks or couple parameters."""
    return type(optim).__module__.startswith("archlab.")


def build_optimizer_step(
    criterion: Criterion, optimizer: torch.optim.Optimizer, clip: float | None
) -> OptimizerStep:
    model = criterion.model
    if isinstance(criterion, ThreadParallelStep) and is_builtin_optimizer(criterion.recipe.optim):
        return ThreadParallelOptimizerStep(model, optimizer, clip, criterion.executor)
    if isinstance(runner := model.execute_step, CudaGraphRunner) and runner.in_place:
        return CudaGraphOptimizerStep(runner, optimizer, clip)
    return OptimizerStep(model, optimizer, clip)
