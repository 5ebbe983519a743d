"""Checking the current code against a run's metrics.csv and test.parquet."""

import csv
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from archlab.config.composition import Config
from archlab.data.objectives.contrastive import RankingSplit
from archlab.data.split import Split
from archlab.evaluation import scoring
from archlab.inference.predictor import Predictor
from archlab.inference.verification import (
    HALF_TOLERANCE,
    describe_nll_mismatch,
    is_float32_decoding,
    read_test_rows,
    seed_generators,
)
from archlab.model.sublayer import find_parts
from archlab.runs import migrations
from archlab.runs.behaviour import Measurement, Probe, describe_mismatch
from archlab.runtime import distributed
from archlab.training import probe
from archlab.training.acceleration.thread_parallel import ThreadParallelStep
from archlab.training.recipe import Recipe

MAX_REPLAY_FLOPS = 1e13  # about a minute on two cores
FLOAT32_TOLERANCE = 5e-3  # rounding errors compound from step to step
DROPOUT_TOLERANCE = 0.2  # of a loss under other dropout masks


def read_metric(directory: Path, column: str) -> list[float]:
    """Read `column` of metrics.csv from step 1, as far as the file is intact."""
    values: list[float] = []
    errors = OSError, ValueError, KeyError, TypeError, csv.Error
    with suppress(*errors), (directory / "metrics.csv").open(newline="") as file:
        lines = (line for line in file if line.endswith("\n"))
        values.extend(float(row[column]) for row in csv.DictReader(lines))
    return values


def measure_schedule(rates: list[float]) -> Probe:
    """Summarise the learning rate of each step, for comparing two finished runs."""
    chunks = np.array_split(rates, min(len(rates), 32)) if rates else []
    return {"the learning-rate schedule": Measurement([float(c.mean()) for c in chunks], 1e-6)}


def describe_schedule_mismatch(directory: Path, recipe: Recipe) -> str | None:
    """Compare the rate of each recorded step with the one that `recipe` gives it."""
    step_count = recipe.trainer.max_steps
    for step, expected in enumerate(read_metric(directory, "lr")[:step_count], 1):
        actual = Measurement([recipe.optim.rate(step, step_count)])
        if mismatch := Measurement([expected], 1e-6).describe_mismatch(actual):
            return f"the learning rate of step {step} {mismatch}"
    return None


def describe_step_mismatch(
    directory: Path, stored: Config, result: dict[str, Any], original: Recipe
) -> str | None:
    """Repeat the run's first steps on the CPU, and compare their losses and gradient norms."""
    columns = "train/loss", "grad_norm/total", "lr", "flops"
    losses, norms, rates, flops = (read_metric(directory, c)[: probe.STEP_COUNT] for c in columns)
    if not flops or flops[-1] > MAX_REPLAY_FLOPS:
        return None
    machine, precision = result.get("hardware", {}), result.get("precision")
    accumulate = stored["batch"]["accumulate"] * machine.get("devices", 1)
    recipe = probe.copy_for_cpu(original, batch=replace(original.batch, accumulate=accumulate))
    design, has_halves = recipe.meta_model.design, bool(result.get("halves"))
    is_half = precision == "bf16-mixed" if precision else original.trainer.uses_bf16
    is_random = design.attention_dropout or any(
        part.breaks for part in find_parts(recipe.meta_model)
    )
    is_random = is_random or (design.dropout and not migrations.has_repeatable_dropout(result))
    is_exact = not is_random and not is_half
    tolerance = DROPOUT_TOLERANCE if is_random else HALF_TOLERANCE
    tolerance = FLOAT32_TOLERANCE if is_exact else tolerance
    with distributed.disable_collectives(), seed_generators(recipe.seed):
        model = recipe.build_model(probe.select_cpu_kernel(recipe, thread_count=1))
        criterion = (
            ThreadParallelStep(model, recipe)
            if has_halves
            else recipe.build_criterion(model, allow_thread_parallel=False)
        )
        replayed = [values.tolist() for values in probe.run_steps(criterion, rates)]
    if all(part.steady for part in find_parts(model)) and not design.memory.stateful:
        sources, targets = (torch.tensor(side).long() for side in recipe.order.get_lengths(0))
        expected_flops = criterion.compute_flops(sources, targets)
        if mismatch := Measurement(flops[:1], 1e-6).describe_mismatch(
            Measurement([expected_flops])
        ):
            return f"the FLOP count of step 1 {mismatch}"
    for step, (loss, norm, actual) in enumerate(zip(losses, norms, replayed, strict=False), 1):
        names = f"the loss of step {step}", f"the gradient norm of step {step}"
        old, new = (
            {n: Measurement([x], tolerance) for n, x in zip(names, values, strict=False)}
            for values in ([loss, norm][: 1 + is_exact], actual)
        )
        if mismatch := describe_mismatch(old, new):
            return mismatch
    return None


def describe_test_mismatch(
    directory: Path, config: Config, predictor: Predictor, split: Split, is_rounded: bool = False
) -> str | None:
    """Evaluate the first examples of `split`, and compare with test.parquet."""
    rows = read_test_rows(directory)
    if isinstance(split, RankingSplit) or "nll" not in rows:  # a rank depends on all other examples
        return None
    is_exact = is_float32_decoding(config) and not is_rounded
    is_repeatable = is_exact and "temperature" not in config["decode"]  # samples vary by device
    evaluate = scoring.evaluate if is_repeatable else scoring.evaluate_likelihood
    with distributed.disable_collectives():
        columns = evaluate(predictor, split, limit=len(rows["nll"])).columns
    if mismatch := describe_nll_mismatch(rows["nll"], list(columns["nll"]), is_exact):
        return mismatch
    if list(columns.get("hypothesis", rows.get("hypothesis", []))) != rows.get("hypothesis", []):
        return "the output for a test example changed"
    for name in sorted(rows.keys() & columns.keys() - {"nll"}):
        if isinstance(columns[name], np.ndarray) and not np.allclose(rows[name], columns[name]):
            return f"the {name} statistics of a test example changed"
    return None
