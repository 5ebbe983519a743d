"""Estimate a run's cost before training, by counting or by timing a few steps."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from archlab import build
from archlab.batch import Batch
from archlab.data.split import Split
from archlab.model.embedder import Embedder
from archlab.model.sublayer import find_parts as parts_of
from archlab.model.transformer import Transformer
from archlab.runtime import hardware
from archlab.training import streams
from archlab.training.criteria.criterion import Criterion, MicroBatch
from archlab.training.recipe import Recipe

SECONDS_MEASURED = 1.0


def count_parameters(recipe: Recipe) -> int:
    model = build.build_meta_model(recipe.config, recipe.corpus.tokenizer.size)
    return sum(p.numel() for p in model.parameters())


def count_active_parameters(recipe: Recipe) -> int:
    """Return the number of parameters that one token uses."""
    model = build.build_meta_model(recipe.config, recipe.corpus.tokenizer.size)
    return count_parameters(recipe) - sum(part.idle_parameters for part in parts_of(model))


def count_epochs(recipe: Recipe) -> float:
    return recipe.trainer.max_steps * recipe.order.batch_size / recipe.order.epoch_weight


def count_tokens(recipe: Recipe) -> float:
    return count_epochs(recipe) * count_split_tokens(recipe.corpus.train)


def count_flops(recipe: Recipe) -> float:
    """Return the run's training FLOPs, in expectation over seeds, from all example lengths."""
    model = build.build_meta_model(recipe.config, recipe.corpus.tokenizer.size)
    train = recipe.corpus.train
    sources, targets = (
        torch.tensor(n).long() for n in (train.source_lengths, train.target_lengths)
    )
    epoch_flops = recipe.build_criterion(model).compute_flops(
        sources, targets, recipe.order.epoch_weight / recipe.order.batch_size
    )
    return count_epochs(recipe) * epoch_flops + streams.compute_memory_flops(
        model, recipe.order, recipe.trainer.max_steps
    )


def count_split_tokens(split: Split) -> int:
    return int(split.source_lengths.sum() + split.target_lengths.sum())


class MinimalTrainer:
    """The recipe's model and optimiser on one device, without Lightning or a run directory.

    Unless `use_run_criterion` is set, the loss has no teacher and no recurrent memory.
    """

    def __init__(self, recipe: Recipe, use_run_criterion: bool = False) -> None:
        self.recipe, self.device, self.step_count = recipe, torch.device(recipe.trainer.device), 0
        torch.manual_seed(recipe.seed)
        self.model: Transformer = recipe.build_model().to(self.device)
        self.optimizer = recipe.optim.optimizer(self.model)
        self.criterion = Criterion(self.model, recipe)
        if use_run_criterion:
            self.criterion = recipe.build_criterion(self.model)
            self.criterion.initialize_state({})

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.recipe.trainer.uses_bf16)

    def run_step(self, micro_batches: Sequence[Batch], lr: float) -> dict[str, float]:
        """Run one optimiser step on `micro_batches`, and return the criterion's metrics by name."""
        sources = torch.cat([batch.source_lengths for batch in micro_batches])
        targets = torch.cat([batch.target_lengths for batch in micro_batches])
        self.step_count, metrics = self.step_count + 1, []
        for index in range(len(micro_batches)):
            with self.autocast():
                loss, batch_metrics = self.criterion(
                    MicroBatch(micro_batches, index, self.step_count, (sources, targets))
                )
            if loss.requires_grad:  # otherwise the criterion has run the backward pass
                loss.backward()
            metrics.append(batch_metrics)
        if self.recipe.optim.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.optim.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.criterion.finish_step()
        return dict(zip(self.criterion.columns, torch.stack(metrics).sum(0).tolist(), strict=True))


@dataclass(frozen=True)
class CostMeasurement:
    device: str
    tokens_per_second: float
    seconds: float  # of the whole run on one device, with its validations and its test
    peak_memory_bytes: int


def measure_cost(recipe: Recipe) -> CostMeasurement:
    """Time about a second of training, in micro-batches of the size that each rank would get."""
    hardware.keep_freed_memory()
    minimal_trainer, trainer = MinimalTrainer(recipe, use_run_criterion=True), recipe.trainer
    device_count = (
        max(torch.cuda.device_count(), 1) if trainer.devices == "auto" else trainer.devices
    )
    micro_batch_count = recipe.batch.accumulate * device_count * trainer.num_nodes
    if minimal_trainer.model.design.memory.stateful:
        minimal_trainer.criterion.stream_states = streams.StreamStates(
            recipe.order.batch_size, micro_batch_count, {}
        )
    rates, elapsed = list[float](), 0.0
    while len(rates) < 3 or (elapsed < SECONDS_MEASURED and len(rates) < trainer.max_steps):
        start = time.perf_counter()
        batches = [
            recipe.order.get_batch(len(rates), index, micro_batch_count)
            for index in range(micro_batch_count)
        ]
        minimal_trainer.run_step(batches, lr=1e-6)
        seconds = time.perf_counter() - start
        elapsed += seconds * bool(rates)  # the first step warms up
        rates.append(sum(batch.token_count for batch in batches) / seconds)
    rate, corpus = statistics.median(rates[1:]), recipe.corpus
    # Scoring a token costs about a third of training on it, and decoding it about as much.
    validation_count = sum(map(recipe.is_validation_step, range(1, trainer.max_steps + 1)))
    scoring_tokens = (
        validation_count * count_split_tokens(corpus.val) + count_split_tokens(corpus.test)
    ) / 3
    decodes = corpus.test.generates and not isinstance(minimal_trainer.model, Embedder)
    decoding_tokens = (
        count_split_tokens(corpus.test) * decodes * build.build_search(recipe.config).beams
    )
    seconds = (count_tokens(recipe) + scoring_tokens + decoding_tokens) / rate
    peak_memory = hardware.get_peak_memory(minimal_trainer.device)
    return CostMeasurement(
        hardware.get_device_name(minimal_trainer.device), rate, seconds, peak_memory
    )


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} seconds"
