"""The LightningModule and LightningDataModule that every run uses."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, cast

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from archlab.model.transformer import Transformer
from archlab.runtime import distributed
from archlab.training import strategies
from archlab.training.criteria.criterion import MicroBatch, iterate_micro_batches
from archlab.training.optimizer_step import build_optimizer_step, group_parameters_by_block
from archlab.training.recipe import Recipe
from archlab.training.statistics import PartStatistics


class DataModule(lightning.LightningDataModule):
    """Batches are a function of the step, so resuming needs only the step."""

    def __init__(self, recipe: Recipe, completed_steps: int) -> None:
        super().__init__()
        self.recipe, self.completed_steps = recipe, completed_steps

    def train_dataloader(self) -> Iterator[MicroBatch]:
        for micro_batch, successor in pairwise(
            chain(iterate_micro_batches(self.recipe, self.completed_steps), [None])
        ):
            assert micro_batch is not None
            yield replace(micro_batch, next_batch=successor.batch if successor else None)


class TrainingModule(lightning.LightningModule):
    """After each optimiser step, `step_metrics` holds this rank's term of `build_row`'s input."""

    def __init__(self, model: Transformer, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe
        self.criterion = recipe.build_criterion(model)
        self.base_columns = [*self.criterion.columns, "grad_norm/total"]
        self.base_columns += [f"grad_norm/{name}" for name in group_parameters_by_block(model)]
        self.statistics = PartStatistics(model)
        self.micro_batch_sums: list[Tensor] = []  # part statistics, then losses
        self.step_metrics = torch.empty(0)
        self.lr = 0.0
        self.criterion_state: Mapping[str, Tensor] = {}  # loaded from a checkpoint

    @property
    def columns(self) -> list[str]:
        return self.base_columns + self.statistics.columns

    def build_row(self, metrics: Tensor) -> tuple[int, dict[str, float]]:
        """Return a step's FLOP correction and its `columns`, from `metrics` summed over ranks.

        The correction is the data-dependent work that the sequence lengths do not determine.
        """
        counts, values = metrics.split([self.statistics.size, len(self.base_columns)])
        flops, statistics = self.statistics.build_row(counts)
        return flops, dict(zip(self.base_columns, values.tolist(), strict=True)) | statistics

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            strategies.shard_model(self.model, self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = self.recipe.optim.optimizer(self.model)
        self.apply_gradients = build_optimizer_step(
            self.criterion, optimizer, self.recipe.optim.clip
        )
        return optimizer

    def on_train_start(self) -> None:
        # DDP rebuilds its buckets after the first backward pass, which changes the summation order.
        # A dummy pass here makes a resumed run bitwise equal to an uninterrupted one.
        if isinstance(self.trainer.strategy, DDPStrategy):
            micro_batch = next(DataModule(self.recipe, 0).train_dataloader())
            self.criterion.initialize_state({})  # temporary state for the dummy pass
            torch.autograd.backward(cast(Tensor, self.trainer.strategy.training_step(micro_batch)))
            self.zero_grad()
            self.micro_batch_sums = []
        self.criterion.initialize_state(self.criterion_state)
        self.criterion_state = {}

    def transfer_batch_to_device(self, batch: Any, *_: Any) -> Any:
        return batch  # layouts are planned on the CPU; the model moves what it needs

    def training_step(self, micro_batch: MicroBatch) -> Tensor:
        self.lr = self.recipe.optim.rate(micro_batch.step, self.recipe.trainer.max_steps)
        loss, losses = self.criterion(micro_batch)
        counts = self.statistics.collect_counts()
        self.micro_batch_sums.append(torch.cat([*counts, losses]) if counts else losses)
        # The losses must be summed: undo Lightning's mean over micro-batches and ranks.
        return loss * (self.recipe.batch.accumulate * distributed.get_world_size())

    def backward(self, loss: Tensor, *_: Any, **__: Any) -> None:
        if loss.requires_grad:  # otherwise the criterion has run the backward pass
            loss.backward()

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        """Do nothing: `OptimizerStep` has already cleared the gradients."""

    def optimizer_step(self, _: int, __: int, ___: Any, closure: Any = None) -> None:
        closure()  # the step's last micro-batch, forward and backward
        # The norms are equal on all ranks, and the metrics are later summed over ranks.
        norms = self.apply_gradients(self.lr) / distributed.get_world_size()
        self.criterion.finish_step()
        self.step_metrics = torch.cat([torch.stack(self.micro_batch_sums).sum(0), norms])
        self.micro_batch_sums = []
