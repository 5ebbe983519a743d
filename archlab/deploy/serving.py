"""Measure a run's serving latency and throughput, on its test data and with its search."""

import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from archlab import build
from archlab.config.composition import apply_overrides
from archlab.config.instantiation import check_trusted_targets
from archlab.data.corpus import prepare_split
from archlab.data.split import Split
from archlab.decoding.packed import prepack_weights
from archlab.decoding.vectors import compute_embeddings
from archlab.errors import InvalidInputError, check_range
from archlab.evaluation import scoring
from archlab.inference.loading import load
from archlab.inference.predictor import Predictor, wrap_directory_errors
from archlab.model.embedder import Embedder
from archlab.runs.storage import SERVING_FILE, read_result, read_run_file, write_text
from archlab.runtime import hardware

WARMUP_EXAMPLES = 3  # served one at a time
BATCHES_PER_PASS = 8  # in a pass that measures throughput
MIN_THROUGHPUT_SECONDS = 0.5  # total duration of those passes
UNCONDITIONAL_LENGTH = 32  # tokens generated per example by a model without sources
MAX_DECODE_BATCH = 2**20  # hypotheses; replaces `decode.batch`, which could split a batch


@dataclass(frozen=True)
class ServingBenchmark:
    device: Literal["cpu", "gpu"] = "cpu"
    threads: int | None = None  # None: PyTorch's default
    examples: int = 100  # timed one at a time
    batch: int = 64  # examples at a time, for throughput

    def __post_init__(self) -> None:
        check_range("threads", self.threads, minimum=1, maximum=os.cpu_count() or 1)
        check_range("examples", self.examples, minimum=1, maximum=100_000)
        check_range("batch", self.batch, minimum=1, maximum=4096)

    @property
    def settings(self) -> dict[str, Any]:
        threads = self.threads or torch.get_num_threads()
        return {
            "kind": self.device,
            "threads": threads,
            "examples": self.examples,
            "batch": self.batch,
        }

    @property
    def machine(self) -> dict[str, str]:
        return describe_machine(torch.device(hardware.resolve_device_type(self.device)))

    def benchmark_runs(
        self, directories: Sequence[Path], trust: bool, data_overrides: Sequence[str] = ()
    ) -> dict[Path, str]:
        """Benchmark each run and store its timings. Return each invalid run's error message."""
        failures = {}
        for number, directory in enumerate(directories, 1):
            print(f"Timing {number} of {len(directories)}: {directory}", file=sys.stderr)
            try:
                timings = self.measure_run(directory, trust, data_overrides)
                with suppress(InvalidInputError):  # a corrupt file is replaced
                    timings = read_timings(directory) | timings  # keeps the source's timings
                write_timings(directory, timings)
            except InvalidInputError as error:
                failures[directory] = str(error)
        return failures

    def measure_run(
        self, directory: Path, trust: bool = False, data_overrides: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Return the timings of one run, excluding loading, weight packing and tokenisation."""
        with hardware.use_threads(self.settings["threads"]):
            run = load(
                directory, f"decode.batch={MAX_DECODE_BATCH}", device=self.device, trust=trust
            )
            split = load_holdout_split(directory, run, "test", trust, data_overrides)
            # Pack the weights once, as a server would.
            with (
                run.decoder.enable_autocast(),
                prepack_weights(run.model),
            ):
                timings = self.time_requests(run, split)
            search = describe_search(run.config) if run.model.generates else "one pass"
            return (
                describe_machine(run.decoder.device) | self.settings | {"search": search} | timings
            )

    def time_requests(self, run: Predictor, split: Split) -> dict[str, float | None]:
        def serve_batch(indices: np.ndarray) -> tuple[float, int]:
            """Return the seconds and output token count. List outputs imply a GPU sync."""
            start, tokens = time.perf_counter(), 0
            if run.model.generates and not split.generates:
                count = len(indices)
                outputs = run.generate_tokens(
                    [([], [])] * count, indices.tolist(), [UNCONDITIONAL_LENGTH] * count
                )
                tokens = sum(map(len, outputs))
            elif run.model.generates:
                tokens = sum(map(len, scoring.generate_outputs(run, split, indices)))
            elif isinstance(run.model, Embedder):
                compute_embeddings(run.decoder, split.get_inputs(indices), "source")
            else:
                run.decoder.compute_nll(split.get_batch(indices))
            return time.perf_counter() - start, tokens

        order = np.random.default_rng(0).permutation(len(split))
        # In request order, not sorted by length.
        batches = np.resize(order, (BATCHES_PER_PASS, self.batch))
        for indices in (batches[0], *order[:WARMUP_EXAMPLES, None]):
            serve_batch(indices)
        start_time = time.perf_counter()
        start_busy_seconds = read_busy_cpu_seconds()
        start_process_seconds = time.process_time()
        seconds, tokens = zip(*map(serve_batch, np.resize(order, (self.examples, 1))), strict=True)
        pass_seconds: list[float] = []
        while sum(pass_seconds) < MIN_THROUGHPUT_SECONDS:
            pass_seconds.append(sum(serve_batch(indices)[0] for indices in batches))
        other_process_seconds = (
            read_busy_cpu_seconds()
            - start_busy_seconds
            - (time.process_time() - start_process_seconds)
        )
        return {
            "latency_ms": 1000 * float(np.median(seconds)),
            "latency_p95_ms": 1000 * float(np.percentile(seconds, 95)),
            "examples_per_second": batches.size / float(np.median(pass_seconds)),
            "output_tokens": float(np.mean(tokens)),
            "other_cores": max(other_process_seconds / (time.perf_counter() - start_time), 0.0)
            if start_busy_seconds
            else None,
        }


def load_holdout_split(
    directory: Path, run: Predictor, name: str, trust: bool, data_overrides: Sequence[str]
) -> Split:
    """Return the run's split `name`. Raise `InvalidInputError` if its data has changed."""
    with wrap_directory_errors(directory):
        if not trust:
            check_trusted_targets(run.config, ("data", "objective"))
        source = build.build_source(apply_overrides(run.config, data_overrides, ["data"]))
        try:
            split = prepare_split(source, run.tokenizer, build.build_objective(run.config), name)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"{error} If its data has moved, add data.{name}=PATH."
            ) from error
        check_data_hashes(read_result(directory), split.hashes)
    return split


def check_data_hashes(result: dict[str, Any], hashes: dict[str, str]) -> None:
    for name, actual in hashes.items():
        if actual != result["identity"]["data"][name]:
            subject = name if name == "tokenizer" else f"{name.removesuffix('_spans')} data"
            raise InvalidInputError(
                f"The {subject} has changed since the run was trained. Restore it."
            )


def describe_search(config: dict[str, Any]) -> str:
    """Return the `decode` option's name, and the keys that affect its speed."""
    defaults = {"repetition_penalty": 1.0, "max_length": None, "precision": "32-true"}
    keys = {k: v for k, v in config["decode"].items() if k not in ("_target_", "batch")}
    overrides = [
        f"{key}={value}" for key, value in keys.items() if (key, value) not in defaults.items()
    ]
    return " ".join([config["choices"]["decode"], *overrides])


def describe_machine(device: torch.device) -> dict[str, str]:
    return {"device": hardware.get_device_name(device), "torch": str(torch.__version__)}


def read_busy_cpu_seconds() -> float:
    """Return the CPU time of all processes on this process's cores, or 0 outside Linux."""
    if not (stat := Path("/proc/stat")).exists():
        return 0.0
    cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = [row for row in map(str.split, stat.read_text().splitlines()) if row[0] in cores]
    ticks = sum(int(row[i]) for row in rows for i in (1, 2, 3, 6, 7, 8))  # all but idle and iowait
    return ticks / os.sysconf("SC_CLK_TCK")


def read_timings(directory: Path) -> dict[str, Any]:
    return (
        read_run_file(directory, SERVING_FILE, {"device": str})
        if (directory / SERVING_FILE).exists()
        else {}
    )


def write_timings(directory: Path, timings: dict[str, Any]) -> None:
    write_text(directory / SERVING_FILE, json.dumps(timings, indent=2) + "\n")
