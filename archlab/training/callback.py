"""The callback that logs, validates, checkpoints and handles signals between optimiser steps."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import lightning
import torch
from torch import Tensor

from archlab import build
from archlab.errors import ExecutionError
from archlab.evaluation import scoring
from archlab.evaluation.metrics import get_validation_loss
from archlab.inference.predictor import Predictor, Task
from archlab.model.weights import get_inference_weights, get_weights
from archlab.runtime import distributed, hardware
from archlab.training import averaging, checkpoints, strategies
from archlab.training.criteria.criterion import MicroBatch
from archlab.training.job import Job
from archlab.training.metrics_writer import MetricsWriter
from archlab.training.module import TrainingModule
from archlab.training.progress_bar import ProgressBar
from archlab.training.signals import SignalHandler, build_interrupt_error

# Reading a loss synchronises with the device, so GPU metrics are buffered for several steps.
FLUSH_INTERVAL_STEPS = {"cpu": 1, "cuda": 25}
WARM_UP_STEPS = 10


class TrainingCallback(lightning.Callback):
    def __init__(
        self,
        job: Job,
        module: TrainingModule,
        state: checkpoints.Checkpoint,
        signals: SignalHandler,
    ) -> None:
        self.job, self.module, self.state, self.signals = job, module, state, signals
        self.recipe, self.progress = module.recipe, state.progress
        self.step_count = self.recipe.trainer.max_steps
        self.warm_up_end_step = self.progress.step + min(WARM_UP_STEPS, self.step_count // 5)
        self.pending_metrics: list[tuple[dict[str, float], int, Tensor]] = []
        self.is_rank_zero = distributed.get_rank() == 0
        show_bar = self.is_rank_zero and self.recipe.trainer.enable_progress_bar
        self.progress_bar = ProgressBar(job.name, self.progress.step, self.step_count, show_bar)
        module.criterion_state = state.memory

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        self.optimizer = trainer.optimizers[0]
        self.restore_optimizer()
        if self.is_rank_zero:
            self.open_metrics_writer(self.module.columns)
        self.signals.deferred = True
        self.step_start_time = self.last_save_time = time.perf_counter()

    def open_metrics_writer(self, train_columns: list[str]) -> None:
        validation_columns = [f"val/{name}" for name in self.module.criterion.validation_metrics]
        self.metrics_writer = MetricsWriter(
            self.job.directory, [*train_columns, *validation_columns], self.progress.step
        )

    def validate_untrained(self) -> None:
        """Validate and keep the initial weights of a run with `trainer.max_steps=0`."""
        row = dict.fromkeys(("step", "tokens", "flops", "seconds"), 0) | self.run_validation()
        distributed.run_on_rank_zero(lambda: self.open_metrics_writer(self.module.base_columns))
        distributed.run_on_rank_zero(lambda: self.metrics_writer.append_rows([row], True))

    def on_train_batch_start(self, _: Any, __: Any, micro_batch: MicroBatch, ___: int) -> None:
        if micro_batch.is_last:  # ranks must agree; the all-reduce overlaps the computation
            self.wait_for_requests = distributed.start_all_reduce_max(
                lambda: [self.signals.received, self.is_checkpoint_due()]
            )

    def is_checkpoint_due(self) -> bool:
        interval = self.recipe.checkpoint.every_seconds or math.inf
        return time.perf_counter() - self.last_save_time > interval

    def on_train_batch_end(
        self, _: Any, __: Any, ___: Any, micro_batch: MicroBatch, ____: int
    ) -> None:
        if not micro_batch.is_last:
            return
        step, save_interval = micro_batch.step, self.recipe.checkpoint.every_steps or math.inf
        signal, is_due = self.wait_for_requests()
        is_final, should_validate = step == self.step_count, self.recipe.is_validation_step(step)
        should_save = bool(signal or is_due) or is_final or step % save_interval == 0
        should_flush = should_save or should_validate or step == self.warm_up_end_step
        should_flush |= (
            len(self.pending_metrics) + 1 == FLUSH_INTERVAL_STEPS[self.module.device.type]
        )
        if should_flush:
            hardware.synchronize_device(self.module.device)
        self.record_step(micro_batch)
        if not should_flush:
            return
        rows = self.reduce_pending_metrics()
        if should_validate and not find_diverged_step(rows):
            rows[-1] |= self.run_validation()
        distributed.run_on_rank_zero(lambda: self.log_rows(rows, sync=should_save))
        if nan_step := find_diverged_step(rows):
            raise ExecutionError(
                f"Training diverged at step {nan_step}: the loss or its gradient is not finite. "
                "Lower optim.lr, lengthen optim.warmup, or try norm=pre or model.qk_norm=true.",
                "diverged",
            )
        if should_save:
            self.save_checkpoint()
        if signal:
            raise build_interrupt_error(
                signal, f"Saved at step {step}; the same command continues."
            )
        if should_save or should_validate:  # neither counts as training time
            self.step_start_time = time.perf_counter()

    def record_step(self, micro_batch: MicroBatch) -> None:
        """Update the counters, and buffer the step's metrics without synchronising the device."""
        now, progress = time.perf_counter(), self.progress
        tokens = int(sum(side.sum() for side in micro_batch.lengths))
        seconds = now - self.step_start_time
        self.step_start_time, progress.step = now, micro_batch.step
        progress.tokens += tokens
        progress.seconds += seconds
        flops = self.module.criterion.compute_flops(*micro_batch.lengths)
        if micro_batch.step > self.warm_up_end_step:
            progress.warm_tokens += tokens
            progress.warm_seconds += seconds
        row = {key: getattr(progress, key) for key in ("step", "tokens", "seconds")}
        self.pending_metrics.append((row | {"lr": self.module.lr}, flops, self.module.step_metrics))

    def reduce_pending_metrics(self) -> list[dict[str, float]]:
        """Sum the buffered metrics over ranks, clear the buffer, and return one row per step."""
        totals = distributed.all_reduce_sum(
            torch.stack([step_metrics for *_, step_metrics in self.pending_metrics]).cpu()
        )
        rows = []
        for (row, flops, _), metrics in zip(self.pending_metrics, totals, strict=True):
            correction, columns = self.module.build_row(metrics)
            self.progress.flops += flops + correction
            rows.append(row | {"flops": self.progress.flops} | columns)
        self.pending_metrics = []
        return rows

    def log_rows(self, rows: list[Any], sync: bool) -> None:
        self.metrics_writer.append_rows(rows, sync)
        for row in rows:
            self.recipe.logger.log(row)
        self.progress_bar.show_metrics(rows[-1])

    def build_predictor(self, weights: Mapping[str, Tensor], device: torch.device) -> Predictor:
        """Build a predictor on a new model with `weights`, as `archlab.load` would."""
        config, corpus = self.recipe.config, self.recipe.corpus
        model = build.build_inference_model(config, corpus.tokenizer, weights, device)
        task = Task.from_splits(corpus.train, corpus.val, corpus.test)
        return Predictor(config, model, corpus.tokenizer, task)

    def compute_validation_scores(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        predictor, corpus = self.build_predictor(weights, self.module.device), self.recipe.corpus
        return scoring.evaluate_likelihood(predictor, corpus.val, corpus).scores

    def run_validation(self) -> dict[str, float]:
        """Score the current weights, and update the best weights or their running mean."""
        weights = strategies.gather_full_tensors(get_inference_weights(self.module.model))
        scores = self.compute_validation_scores(weights)
        progress = self.progress
        averaged_steps = self.recipe.averaged_steps
        if progress.step in averaged_steps:
            averaging.update_running_mean(
                self.state.best, weights, averaged_steps.index(progress.step) + 1
            )
            if progress.step == self.step_count:
                progress.best = self.compute_validation_scores(self.state.best)
                progress.best_step = progress.step
        elif not averaged_steps and get_validation_loss(scores) < get_validation_loss(
            progress.best
        ):
            progress.best, progress.best_step = scores, progress.step
            self.state.best = {name: w.to("cpu", copy=True) for name, w in weights.items()}
        return {f"val/{name}": scores[name] for name in self.module.criterion.validation_metrics}

    def save_checkpoint(self) -> None:
        model = self.module.model
        self.progress.peak_memory_bytes = hardware.get_peak_memory(self.module.device)
        moments = {
            f"{name}/{moment}": value
            for name, parameter in model.named_parameters()
            for moment, value in self.optimizer.state.get(parameter, {}).items()
        }
        weights = strategies.gather_full_tensors(get_weights(model), keep=self.is_rank_zero)
        moments = strategies.gather_full_tensors(moments, keep=self.is_rank_zero)
        criterion_state = self.module.criterion.gather_state()
        checkpoint = replace(self.state, weights=weights, optimizer=moments, memory=criterion_state)
        distributed.run_on_rank_zero(
            lambda: checkpoints.save_checkpoint(self.job.directory, checkpoint)
        )
        self.last_save_time = time.perf_counter()

    def restore_optimizer(self) -> None:
        parameters = dict(self.module.model.named_parameters())
        ordered_parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        indices = {p: n for n, p in enumerate(ordered_parameters)}
        state_dict = self.optimizer.state_dict()
        for key, value in self.state.optimizer.items():
            name, _, moment = key.rpartition("/")
            moments = state_dict["state"].setdefault(indices[parameters[name]], {})
            moments[moment] = strategies.shard_like(parameters[name], value)
        self.optimizer.load_state_dict(state_dict)
        self.state.optimizer, self.state.weights, self.state.memory = {}, {}, {}


def find_diverged_step(rows: list[dict[str, float]]) -> int:
    """Return the first step in `rows` with a non-finite loss or gradient norm, or 0."""
    keys = "train/loss", "grad_norm/total", "val/nll", "val/log_rank"
    return next(
        (int(r["step"]) for r in rows if not math.isfinite(sum(r.get(k, 0) for k in keys))), 0
    )
