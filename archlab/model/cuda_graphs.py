"""CUDA graphs: a sequence of kernels is captured once and then replayed with a single launch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from archlab.model.sublayer import find_parts
from archlab.model.transfer import map_tensors, move_to_device, pack_tensors, unpack_tensors
from archlab.model.transformer import TrainingInputs, Transformer

MAX_GRAPHS = 48
MAX_MEMORY_FRACTION = 0.3


def has_only_builtin_code(model: Transformer) -> bool:
    """Return whether `model` has only archlab and torch code, whose state and RNG use are known."""
    components = [*model.modules(), model.design.kernel, model.design.pattern]
    return all(
        type(component).__module__.startswith(("archlab.", "torch.nn.")) for component in components
    )


def can_capture_graph(model: Transformer) -> bool:
    """Return whether `model` is known to keep no Python state, which a graph replay would skip."""
    return has_only_builtin_code(model) and all(part.steady for part in find_parts(model))


@cache
def get_side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture_graph[T](function: Callable[[], T], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, T]:
    """Capture `function` without running its kernels. Each replay fills the returned tensors.

    Unlike `torch.cuda.graph`, this neither synchronises the GPU nor empties the allocator's cache.
    """
    graph, main_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    capture_stream = get_side_stream(main_stream.device_index)
    capture_stream.wait_stream(main_stream)
    with torch.cuda.stream(capture_stream):
        with torch.inference_mode(False):  # the generator state made here outlives the graph
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            outputs = function()
        finally:
            graph.capture_end()
    main_stream.wait_stream(capture_stream)
    return graph, outputs


@dataclass(frozen=True)
class CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    loss: Tensor
    nll: Tensor


class CudaGraphRunner:
    """Replaces `Transformer.execute_step` in training, with one CUDA graph per input shape.

    A graph includes the backward pass and writes its result to `gradients`. These are passed to
    autograd, so accumulation and DDP work as usual. A run that needs neither may set `in_place` and
    read `gradients` directly, which must then still be multiplied by `scale`.
    """

    def __init__(self, model: Transformer, in_place: bool = False) -> None:
        self.model, self.pool, self.in_place = model, torch.cuda.graph_pool_handle(), in_place
        self.captured_graphs: dict[Hashable, CapturedGraph] = {}
        self.call_count = 0

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        return list(self.model.parameters())

    @cached_property
    def gradients(self) -> list[Tensor]:
        return [torch.zeros_like(p) for p in self.weights]

    @cached_property
    def scale(self) -> Tensor:
        return torch.ones((), device=self.model.device)

    def __call__(self, inputs: TrainingInputs, smoothing: float) -> tuple[Tensor, Tensor]:
        signature = map_tensors(inputs, lambda x: x.shape), smoothing
        self.call_count += 1
        if signature not in self.captured_graphs and inputs.target_count and self.can_add_graph():
            self.captured_graphs[signature] = self.capture_step(inputs, smoothing)
        if captured := self.captured_graphs.get(signature):
            captured.inputs.copy_(pack_tensors(inputs), non_blocking=True)
            captured.graph.replay()
            loss, nll = captured.loss, captured.nll.clone()
        else:
            loss, nll = self.run_forward_backward(
                move_to_device(inputs, self.model.device), smoothing
            )
        return AttachGradients.apply(loss, self, *self.weights[: 1 if self.in_place else None]), nll

    def can_add_graph(self) -> bool:
        """Return whether the memory and graph-count limits allow capturing another graph.

        Graphs reserve additional memory, and steps that use much memory gain little from them. The
        first two calls run eagerly, which reveals the memory use of a step.
        """
        total_memory = torch.cuda.get_device_properties(self.model.device).total_memory
        has_free_memory = (
            torch.cuda.memory_reserved(self.model.device) < MAX_MEMORY_FRACTION * total_memory
        )
        return has_free_memory and self.call_count > 2 and len(self.captured_graphs) < MAX_GRAPHS

    def capture_step(self, inputs: TrainingInputs, smoothing: float) -> CapturedGraph:
        buffer = pack_tensors(inputs).to(self.model.device, non_blocking=True)
        run_step = partial(self.run_forward_backward, unpack_tensors(inputs, buffer), smoothing)
        with torch.random.fork_rng([self.model.device]):
            run_step()  # warm-up: compilation and autotuning must finish before the capture
        graph, (loss, nll) = capture_graph(run_step, self.pool)
        return CapturedGraph(graph, buffer, loss, nll)

    def run_forward_backward(
        self, inputs: TrainingInputs, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and NLL, and write the parameter gradients to `gradients`.

        It uses new leaf tensors, since the parameters carry DDP's hooks and another stream. The
        leaves of linear layers are bfloat16, so one launch casts all weights and one all their
        gradients.
        """
        linear_weights = {m.weight for m in self.model.modules() if isinstance(m, nn.Linear)}
        cast_mask = [p in linear_weights for p in self.weights]
        leaves = [
            nn.Parameter(torch.empty_like(p, dtype=torch.bfloat16) if is_cast else p.detach())
            for p, is_cast in zip(self.weights, cast_mask, strict=True)
        ]
        copy_selected(leaves, self.weights, cast_mask)
        names = (name for name, _ in self.model.named_parameters())
        with _reparametrize_module(self.model, dict(zip(names, leaves, strict=True))):
            with torch.autocast(self.model.device.type, torch.bfloat16, cache_enabled=False):
                loss, nll = self.model.compute_loss(inputs, smoothing)
            with torch.autocast(self.model.device.type, enabled=False):
                gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        for dtype_mask in cast_mask, [not is_cast for is_cast in cast_mask]:
            copy_selected(self.gradients, gradients, dtype_mask)
        return loss.detach(), nll


@torch.no_grad()
def copy_selected(
    destinations: Sequence[Tensor], sources: Sequence[Tensor], mask: list[bool]
) -> None:
    torch._foreach_copy_([*compress(destinations, mask)], [*compress(sources, mask)])


class AttachGradients(torch.autograd.Function):
    """Passes the runner's precomputed gradients to autograd as the gradients of `loss`."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, runner: CudaGraphRunner, *parameters: Tensor) -> Tensor:
        ctx.runner = runner
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.runner.in_place:
            ctx.runner.scale.copy_(scale[0])
            return None, None, None
        return None, None, *torch._foreach_mul(ctx.runner.gradients, scale[0])
