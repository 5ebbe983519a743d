"""Read runs and arms from their directories for a report, without executing any of their code."""

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from archlab.config.composition import flatten_config, is_execution_key
from archlab.errors import InvalidInputError
from archlab.runs.behaviour import Behaviour
from archlab.runs.provenance import read_provenance
from archlab.runs.settings import LOCATIONS, normalize_value
from archlab.runs.storage import (
    SERVING_FILE,
    WEIGHTS_FILE,
    compute_run_id,
    read_result,
    read_run_file,
    read_trained_config,
)

COSTS = ("parameters", "train_flops", "train_seconds", "train_tokens")
HASHES = ("train", "test", "val_spans", "test_spans", "tokenizer")
LIKELIHOODS = ("nll", "bits_per_byte")
LOSSES = (*LIKELIHOODS, "log_rank")  # lower is better; embedding models have only the last
SETUP_KEYS = ("device", "torch", "threads", "search", "examples", "batch")  # of a serving benchmark


def sanitize_text(value: object) -> str:
    """Return `value` as one line, without control characters that affect a terminal or XML."""
    return "".join(c if c.isprintable() else "\ufffd" for c in " ".join(str(value).split()))


def _format_value(value: object) -> str:
    """Format `value` as in a command-line override."""
    return json.dumps(value) if isinstance(value, bool | None) else sanitize_text(value)


def parse_value(text: str | None) -> object:
    """Parse the `text` of a config value for comparison by value, so that 0 equals 0.0."""
    with suppress(ValueError, RecursionError):
        return normalize_value(json.loads(text or "null"))
    return text


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group `items` with equal `key`, in order of first appearance."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


@dataclass(frozen=True, eq=False)
class RunRecord:
    """A stored run. `config` and `result` have dotted keys; a config group maps to its option."""

    folder: Path
    seed: str
    status: str
    config: dict[str, str] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    behaviour: Behaviour | None = None

    @classmethod
    def from_directory(cls, directory: Path) -> "RunRecord":
        result = flatten_config(read_result(directory))
        flat_config = flatten_config(read_trained_config(directory))
        flat_config |= _flatten_methods(directory, result.get("compression.methods", []))
        config = {
            sanitize_text(k).removeprefix("choices."): _format_value(v)
            for k, v in flat_config.items()
        }
        if "seed" not in config:
            raise InvalidInputError(
                f"{directory / 'config.yaml'} has no seed. Restore it or move the run away."
            )
        provenance, status = read_provenance(directory), sanitize_text(result["status"])
        behaviour = provenance.behaviour if provenance else None
        run = cls(
            directory, config["seed"], status, config, result, compute_run_id(directory), behaviour
        )
        if run.status != "finished":
            return run
        losses = ["log_rank"] if "val.log_rank" in result else LIKELIHOODS
        required = [*COSTS, *(f"val.{name}" for name in losses)]
        for key in required + [f"identity.data.{name}" for name in HASHES]:
            if result.get(key) is None:
                raise run.build_corruption_error(
                    "result.json", f"the run is finished, but {key} is missing"
                )
        if not isinstance(result.get("notes", []), list):
            raise run.build_corruption_error("result.json", "notes is not a list")
        total, embedding = run.get_number("parameters"), run.get_number("embedding_parameters")
        result["block_parameters"] = (total or 0) - (embedding or 0)
        if (directory / WEIGHTS_FILE).is_file():
            result.setdefault("file_bytes", (directory / WEIGHTS_FILE).stat().st_size)
        if (directory / SERVING_FILE).exists():
            result |= flatten_config(
                read_run_file(directory, SERVING_FILE, {"latency_ms": float}), "serving."
            )
        for key in COSTS[1:]:  # include the cost of the runs that it was initialised from
            result[key] = (run.get_number(key) or 0) + (run.get_number(f"init.{key}") or 0)
        if not all(math.isfinite(run.get_number(f"test.{name}") or 0) for name in LOSSES):
            result["message"] = "Its test loss is not finite."
            return cls(directory, run.seed, "diverged", config, result)
        return run

    @property
    def state(self) -> str:
        """The status that reports show. Only a "finished" run has scores to compare."""
        if self.status == "finished" and all(self.get_number(f"test.{x}") is None for x in LOSSES):
            return "untested"
        return "unfinished" if self.status == "running" else self.status

    @property
    def is_compressed(self) -> bool:
        return "compression.methods" in self.result

    @property
    def source_id(self) -> str:
        """The `id` of the run that it was compressed from, if any."""
        return str(self.result.get("compression.source.id"))

    def get_setup(self, prefix: str = "serving.") -> tuple[str, ...]:
        """Return the benchmark settings that must be equal for serving times to be comparable."""
        return tuple(str(self.result.get(prefix + key)) for key in SETUP_KEYS)

    @property
    def lr(self) -> float | None:
        try:
            return float(self.config["optim.lr"])
        except (KeyError, ValueError):  # a custom optimiser may have no `lr`
            return None

    def get_number(self, key: str) -> float | None:
        value = self.result.get(key)
        if value is not None and not isinstance(value, int | float):
            file = SERVING_FILE if key.startswith("serving.") else "result.json"
            raise self.build_corruption_error(file, f"{key} is {value!r}, not a number")
        return value

    def get_hashes(self, prefix: str) -> dict[str, str]:
        """Return the hashes by name for `prefix`, which is "code" or "data"."""
        prefix = f"identity.{prefix}."
        hashes = {k: v for k, v in self.result.items() if k.startswith(prefix)}
        return {sanitize_text(k.removeprefix(prefix)): sanitize_text(v) for k, v in hashes.items()}

    @property
    def modules(self) -> dict[str, str]:
        """The module hashes of the latest code that is known to reproduce this run."""
        return self.behaviour.modules if self.behaviour else self.get_hashes("code")

    def describe_code_change(self, other: "RunRecord") -> str | None:
        """Describe why another seed of the same arm may have computed something else, if so."""
        if not (self.behaviour and other.behaviour):
            is_equal = self.get_hashes("code") == other.get_hashes("code")
            return None if is_equal else "code that has not been shown to compute the same"
        # A probe depends on the teacher, and on any key that follows the seed.
        teachers = [run.result.get("identity.teacher") for run in (self, other)]
        is_comparable = teachers[0] == teachers[1] and all(
            key in ("seed", *LOCATIONS)
            or is_execution_key(key)
            or parse_value(self.config.get(key)) == parse_value(value)
            for key, value in other.config.items()
        )
        change = self.behaviour.describe_change(other.behaviour, is_comparable)
        return change and sanitize_text(change)

    def read_examples(self, columns: Iterable[str]) -> pa.Table:
        """Read `columns` of test.parquet."""
        columns = list(columns)
        try:
            table = parquet.ParquetFile(self.folder / "test.parquet").read(columns).select(columns)
            table.validate(full=True)
        except (OSError, KeyError, ValueError, pa.ArrowException) as error:
            raise self.build_corruption_error("test.parquet", error) from error
        if not len(table) or any(column.null_count for column in table.columns):
            raise self.build_corruption_error("test.parquet", "values are missing")
        return table

    def read_statistics(self, columns: Iterable[str]) -> dict[str, np.ndarray]:
        """Read numeric `columns` of test.parquet, as [examples] or [examples, statistics]."""
        table = self.read_examples(columns)
        try:
            return {name: np.array(table[name].to_pylist(), float) for name in table.column_names}
        except (ValueError, TypeError) as error:
            raise self.build_corruption_error("test.parquet", error) from error

    def read_validations(self, columns: list[str]) -> np.ndarray:
        """Read the rows of metrics.csv that have all of `columns`. [rows, columns]"""
        types = dict.fromkeys(columns, pa.float64())
        options = csv.ConvertOptions(include_columns=columns, column_types=types)
        try:
            table = csv.read_csv(self.folder / "metrics.csv", convert_options=options).drop_null()
        except (OSError, pa.ArrowException) as error:
            raise self.build_corruption_error("metrics.csv", error) from error
        return np.array(list(table.to_pydict().values())).T

    def build_corruption_error(self, file: str, cause: object) -> InvalidInputError:
        return InvalidInputError(
            f"{self.folder / file} is damaged: {sanitize_text(cause)[:200].rstrip('.')}. "
            "Restore it or move the run away."
        )


def _flatten_methods(directory: Path, methods: object) -> dict[str, Any]:
    """Return `methods` as config keys: `method=prune+int4 method.share=0.3 method.2.block=32`."""
    if not isinstance(methods, list) or not all(isinstance(m, dict) for m in methods):
        raise InvalidInputError(
            f"{directory / 'result.json'} is damaged: compression.methods is not a list."
        )
    keys = {"method": "+".join(str(m.get("name")) for m in methods)} if methods else {}
    for number, method in enumerate(methods, 1):
        prefix = f"method.{number}." if number > 1 else "method."
        keys |= {prefix + key: value for key, value in method.items() if key != "name"}
    return keys


@dataclass(frozen=True, eq=False)
class Arm:
    """Runs that differ only in their seed. `settings` distinguishes them from other arms."""

    name: str
    runs: list[RunRecord]
    settings: dict[str, str]
    notes: list[str] = field(default_factory=list)
    lr: float | None = None
    tuning: list[tuple[float, RunRecord]] = field(default_factory=list)

    @property
    def finished(self) -> list[RunRecord]:
        return sorted((run for run in self.runs if run.state == "finished"), key=lambda r: r.seed)

    @property
    def exclusions(self) -> str:
        """A count of the runs without scores, such as "1 diverged, 2 missing"."""
        states = Counter(run.state for run in self.runs if run.state != "finished")
        return ", ".join(f"{count} {state}" for state, count in states.items())

    @property
    def is_compressed(self) -> bool:
        return any(run.is_compressed for run in self.runs)

    def get_mean(self, key: str) -> float | None:
        """Return the mean of `key` of result.json over the finished runs, or None if any lacks it.

        Serving times also require that all runs have the same benchmark settings.
        """
        if key.startswith("serving.") and len({run.get_setup() for run in self.finished}) > 1:
            return None
        values = [value for run in self.finished if (value := run.get_number(key)) is not None]
        return sum(values) / len(values) if 0 < len(values) == len(self.finished) else None

    def get_data_hash(self, name: str) -> str:
        return str(self.finished[0].result[f"identity.data.{name}"])

    def get_conditions(self, metric: str) -> dict[str, str]:
        """Return the values that two arms must share to be ranked on `metric`."""
        signature = str(self.finished[0].result.get(f"test.signatures.{metric}"))
        return {
            "test data": self.get_data_hash("test"),
            "scored spans of text": self.get_data_hash("test_spans"),
            "tokenizers": self.get_data_hash("tokenizer") if metric == "nll" else "",
            "sacrebleu signatures": signature.partition("|version:")[0],
        }


def group_comparable(arms: Iterable[Arm], metric: str) -> list[list[Arm]]:
    """Group the `arms` that have the test score `metric`, so that each group can be ranked."""
    scored = [arm for arm in arms if arm.get_mean(f"test.{metric}") is not None]
    return group_by(scored, lambda arm: tuple(arm.get_conditions(metric).values()))


def find_source_arms(arms: Iterable[Arm]) -> dict[Arm, Arm]:
    """Map each compressed arm to the one among `arms` that contains the sources of all its runs."""
    ids = {arm: {run.id for run in arm.finished} for arm in arms if arm.finished}
    source_ids = {arm: {run.source_id for run in arm.finished} for arm in ids if arm.is_compressed}
    return {arm: other for arm in source_ids for other in ids if source_ids[arm] <= ids[other]}


def has_serving_costs(arms: Iterable[Arm]) -> bool:
    """Return whether to report serving costs, which replace the decoding speed from testing."""
    return any(
        r.is_compressed or "serving.latency_ms" in r.result for a in arms for r in a.finished
    )


def list_budget_keys(arms: Iterable[Arm]) -> list[str]:
    """Return the cost keys to compare, with `active_parameters` only if some arm is sparse."""
    is_sparse = any(arm.get_mean("active_parameters") != arm.get_mean("parameters") for arm in arms)
    return [COSTS[0], *["active_parameters"] * is_sparse, *COSTS[1:]]


def select_loss_metric(arms: Iterable[Arm]) -> str:
    """Return the loss metric that `arms` share. NLL is not comparable across tokenizers."""
    finished = [arm for arm in arms if arm.finished]
    tokenizers = {
        arm.get_data_hash("tokenizer") for arm in finished if arm.get_mean("val.nll") is not None
    }
    if finished and not tokenizers:
        return "log_rank"
    return "bits_per_byte" if len(tokenizers) > 1 else "nll"
