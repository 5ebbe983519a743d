"""Enabling `torch.compile` where it saves time, and CUDA graphs where they are safe."""

import os
import shutil
from importlib.util import find_spec

import torch

from archlab.errors import InvalidInputError
from archlab.model.cuda_graphs import CudaGraphRunner, can_capture_graph
from archlab.model.stack import Stack
from archlab.model.transformer import Transformer
from archlab.runtime import distributed
from archlab.training.optimizer_step import is_builtin_optimizer
from archlab.training.recipe import Recipe

# Training FLOPs per GPU above which compilation saves more time than it takes. On a CPU it saves
# none: matrix multiplications dominate a step, and compiled code calls the same kernels.
MIN_COMPILE_FLOPS = 2e16


def has_compiler(device: str) -> bool:
    if device == "cuda":
        return bool(find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
    return bool(shutil.which(os.environ.get("CXX", "g++")))


def accelerate_model(model: Transformer, recipe: Recipe) -> dict[str, bool]:
    """Enable compilation and CUDA graphs on `model` where suitable, and return the result flags."""
    device, is_sharded = recipe.trainer.device, recipe.trainer.strategy == "fsdp"
    compiled, criterion = recipe.config["compile"], recipe.build_criterion(model)
    if compiled == "auto":
        sources, targets = (torch.tensor(side).long() for side in recipe.order.get_lengths(0))
        flops = (
            criterion.compute_flops(sources, targets)
            * recipe.trainer.max_steps
            / distributed.get_world_size()
        )
        compiled = (
            device == "cuda"
            and flops > MIN_COMPILE_FLOPS
            and not is_sharded
            and has_compiler(device)
        )
    if compiled:
        if not has_compiler(device):
            raise InvalidInputError(
                "compile=true needs a C++ compiler. Install g++, or use compile=auto."
            )
        # Each block type compiles once, and again for an empty source or target. Above the limit,
        # Dynamo silently falls back to eager mode.
        torch._dynamo.config.recompile_limit = 64
        for stack in model.modules():
            if isinstance(stack, Stack):
                stack.compile_blocks()
    # Only flash plans have repeating shapes. Gradient checkpointing and FSDP run Python each step.
    has_static_shapes = (
        model.design.kernel.name == "flash" and not model.design.gradient_checkpointing
    )
    use_graphs = (
        has_static_shapes
        and not is_sharded
        and criterion.supports_cuda_graphs
        and can_capture_graph(model)
    )
    if use_graphs:
        is_single_batch = recipe.batch.accumulate == 1 and not torch.distributed.is_initialized()
        in_place = is_single_batch and is_builtin_optimizer(recipe.optim)
        model.execute_step = CudaGraphRunner(model, in_place=in_place)  # type: ignore[method-assign]
    return {"compiled": compiled, "cuda_graphs": use_graphs, "halves": recipe.is_thread_parallel}
