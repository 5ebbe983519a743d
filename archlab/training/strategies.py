"""Lightning trainers for single-process, DDP and FSDP runs, on an existing process group."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from archlab.model.stack import Stack
from archlab.runtime import distributed
from archlab.training.recipe import Recipe


class RankPerNodeEnvironment(TorchElasticEnvironment):
    """Presents each rank as a node, since its device is already set and node sizes may differ."""

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return distributed.get_rank()


def build_strategy(name: str) -> Strategy:
    if name == "fsdp":
        return ModelParallelStrategy(
            data_parallel_size=distributed.get_world_size(), tensor_parallel_size=1
        )
    return DDPStrategy(
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
        find_unused_parameters=name == "ddp_find_unused_parameters_true",
    )


def build_trainer(
    recipe: Recipe, device: torch.device, step_count: int, callback: lightning.Callback
) -> lightning.Trainer:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    is_distributed = torch.distributed.is_initialized()
    lightning_trainer: Any = lightning.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        num_nodes=distributed.get_world_size(),
        strategy=build_strategy(recipe.trainer.strategy) if is_distributed else "auto",
        plugins=RankPerNodeEnvironment() if is_distributed else LightningEnvironment(),
        precision=recipe.trainer.resolved_precision,
        max_steps=step_count,
        accumulate_grad_batches=recipe.batch.accumulate,
        callbacks=callback,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Lightning has no option to disable its SIGTERM handling, which saves no checkpoint, deadlocks
    # when only one rank is signalled, and synchronises with the GPU before every batch.
    lightning_trainer._signal_connector.register_signal_handlers = lambda: None
    lightning_trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
    return lightning_trainer


def shard_model(model: nn.Module, mesh: DeviceMesh) -> None:
    """Apply FSDP, so that each block is gathered only while it runs.

    All other parameters, and blocks that share weights, stay gathered throughout the pass.
    """
    stacks = [module for module in model.modules() if isinstance(module, Stack)]
    blocks = [block for stack in stacks if stack.calls_blocks_once for block in stack.blocks]
    use_counts = Counter(p for block in blocks for p in block.parameters())
    for block in [b for b in blocks if all(use_counts[p] == 1 for p in b.parameters())]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def gather_full_tensors(tensors: Mapping[str, Tensor], keep: bool = True) -> dict[str, Tensor]:
    """Gather sharded `tensors` into host memory one at a time. All ranks must call this.

    A rank that passes `keep=False` gets an empty dict.
    """
    gathered = (
        (name, x.full_tensor().cpu() if isinstance(x, DTensor) else x)
        for name, x in tensors.items()
    )
    return {name: x for name, x in gathered if keep}


def shard_like(parameter: Tensor, value: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor) or value.shape != parameter.shape:
        return value
    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
