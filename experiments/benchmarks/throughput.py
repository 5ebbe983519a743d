"""Training throughput on a GPU: archlab's real command beside its peers.

    python experiments/benchmarks/throughput.py A:base B:base
    python experiments/benchmarks/throughput.py P P:large --archs decoder-only
    python experiments/benchmarks/throughput.py V:base --archs decoder-only

Each row is a process. All compile and warm up at once, and are then timed one at a time. Tokens are
real source and target tokens, over whole optimiser steps. archlab's time includes Lightning,
batching and logging, and a peer's does not. A ratio is the case's first row over this one in
tokens per second; for V it is this row's time for a FLOP over the first row's.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from fcntl import LOCK_EX, LOCK_SH, LOCK_UN, flock
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import workloads
from peers import LIBRARIES, PEERS, PeerTrainer, build_bucketed_batches
from plain import PlainPeer
from torch.profiler import ProfilerActivity, profile

from archlab.config.composition import compose
from archlab.runtime import hardware
from archlab.training.callback import FLUSH_INTERVAL_STEPS, WARM_UP_STEPS
from archlab.training.recipe import Recipe

PEAK_FLOPS = 989e12  # of an H100 or H200 in bf16
# A run synchronises with its GPU after the warm-up steps, and then at this interval.
INTERVAL = FLUSH_INTERVAL_STEPS["cuda"]
PLAIN = "plain PyTorch+compile"


@dataclass(frozen=True)
class Row:
    case: str  # WORKLOAD[:SIZE]
    arch: str
    side: str  # archlab, a peer, or a variant

    def get_overrides(self) -> list[str]:
        name, _, size = self.case.partition(":")
        overrides = workloads.build_overrides("A" if name == "V" else name, self.arch, size or None)
        variant = workloads.VARIANTS.get(self.side, [])
        return [*overrides, *variant, "compile=true", "checkpoint.every_seconds=null"]


@dataclass(frozen=True)
class Measurement:
    token_rates: list[float]  # for each repeat
    tokens_per_step: float
    flops_per_token: float | None
    peak_bytes: tuple[int, int]  # allocated and reserved


def get_peak_bytes() -> tuple[int, int]:
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def measure_archlab(
    row: Row,
    options: argparse.Namespace,
    wait_for_gpu: Callable[[], None],
    profiler: profile | None,
) -> Measurement:
    # P's batches have one shape. The others need more steps to record a graph for each of theirs.
    warm_up = WARM_UP_STEPS + INTERVAL * {"P": 0, "V": 8}.get(row.case[0], 20)
    repeat_steps = INTERVAL * (1 if row.case[0] == "P" else 2)
    last_step, times = warm_up + options.repeats * repeat_steps, []

    def record_time(step: int) -> None:
        if step == warm_up:
            wait_for_gpu()
        if warm_up <= step <= last_step and (step - warm_up) % repeat_steps == 0:
            times.append(time.perf_counter())
        if profiler and step == last_step:
            profiler.start()

    step_count = last_step + INTERVAL * bool(profiler)
    metrics = workloads.run_first_steps(row.get_overrides(), step_count, record_time)
    if profiler:
        profiler.stop()
    boundaries = metrics[warm_up - 1 : last_step : repeat_steps]
    tokens, flops = (np.diff([step[key] for step in boundaries]) for key in ("tokens", "flops"))
    token_rates, tokens_per_step = list(tokens / np.diff(times)), tokens.mean() / repeat_steps
    return Measurement(token_rates, tokens_per_step, flops.sum() / tokens.sum(), get_peak_bytes())


def measure_peer(
    row: Row, options: argparse.Namespace, wait_for_gpu: Callable[[], None]
) -> Measurement:
    recipe, device = Recipe(compose(row.get_overrides())), workloads.select_device()
    corpus, size, flops_per_token = recipe.corpus, recipe.meta_model.design.size, None
    if row.side == PLAIN:
        peer = PlainPeer(row.arch, size, workloads.GPT2_VOCABULARY_SIZE, device)
        batches = build_bucketed_batches(corpus.train, row.arch, recipe.batch.examples, INTERVAL)
        peer.time_pass(batches[:3])
        lengths = [torch.tensor(side).long() for side in recipe.order.get_lengths(0)]
        flops_per_token = recipe.meta_model.count_training_flops(*lengths) / int(sum(lengths).sum())
    else:
        library, _, compiled = row.side.partition("+")
        batches = build_bucketed_batches(
            corpus.train, row.arch, recipe.batch.examples, 2 * INTERVAL
        )
        model = LIBRARIES[library](row.arch, size, corpus.tokenizer.size)
        peer = PeerTrainer(model, bool(compiled), device)
        peer.time_pass(batches)
    torch.cuda.empty_cache()
    wait_for_gpu()
    peer.time_pass(batches[-3:])  # the largest, which fill the allocator's cache again
    token_rates = [peer.measure_throughput(batches) for _ in range(options.repeats)]
    tokens_per_step = statistics.mean(count for _, count in batches)
    return Measurement(token_rates, tokens_per_step, flops_per_token, get_peak_bytes())


def measure_row(row: Row, options: argparse.Namespace) -> Measurement:
    """Hold `options.lock` shared while warming up, and exclusively while timing."""
    start, profiler = time.perf_counter(), None

    def wait_for_gpu() -> None:
        print(f"{row}: ready after {time.perf_counter() - start:.0f} s", file=sys.__stderr__)
        flock(lock, LOCK_UN)
        flock(lock, LOCK_EX)

    with options.lock.open("a") as lock:
        flock(lock, LOCK_SH)
        if row.side in (*PEERS, PLAIN):
            measurement = measure_peer(row, options, wait_for_gpu)
        else:
            profiler = options.profile and profile(activities=[ProfilerActivity.CUDA])
            measurement = measure_archlab(row, options, wait_for_gpu, profiler)
    print(f"{row}: {measurement}", file=sys.__stderr__)
    if profiler:
        table = profiler.key_averages().table(
            "self_device_time_total", 32, max_name_column_width=110
        )
        with options.profile.open("a") as file:
            file.write(f"{row}\n{table}\n")
    return measurement


def list_sides(case: str, options: argparse.Namespace) -> list[str]:
    sides = {"P": [PLAIN], "V": workloads.VARIANTS}.get(case[0], PEERS)
    return ["archlab", *(side for side in sides if side in (options.image_shape or sides))]


def print_row(row: Row, measurement: Measurement, baseline: Measurement | None) -> None:
    rate, flops = statistics.median(measurement.token_rates), measurement.flops_per_token
    ratio = baseline and statistics.median(baseline.token_rates) / rate
    if ratio and row.side in workloads.VARIANTS:
        ratio *= baseline.flops_per_token / flops
    workloads.print_row(
        *(row.case, row.arch, row.side, workloads.format_median_and_range(measurement.token_rates)),
        f"{1000 * measurement.tokens_per_step / rate:.1f}",
        f"{rate * flops / PEAK_FLOPS:.1%}" if flops else "",
        "{:.1f} ({:.1f})".format(*(count / 1e9 for count in measurement.peak_bytes)),
        f"{ratio:.2f}" if ratio else "",
    )


def compare_rows(rows: list[Row], options: argparse.Namespace) -> bool:
    """Print the table, and return whether every row was measured."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(rows), context, max_tasks_per_child=1) as pool:
        futures = {row: pool.submit(measure_row, row, options) for row in rows}
    print(hardware.get_device_name(workloads.select_device()), f"with torch {torch.__version__}")
    columns = "Tokens/s", "Step, ms", "MFU", "Peak GB (reserved)", "Ratio"
    workloads.print_header("Workload", "Architecture", "Side", *columns)
    measurements = {
        row: future.result() for row, future in futures.items() if not future.exception()
    }
    for row, future in futures.items():
        if row in measurements:
            print_row(row, measurements[row], measurements.get(Row(row.case, row.arch, "archlab")))
        else:
            print(f"{row} failed: {future.exception().__cause__}", file=sys.stderr)
    return len(measurements) == len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help="WORKLOAD[:SIZE]")
    parser.add_argument("--archs", nargs="+", default=workloads.ARCHS)
    parser.add_argument("--sides", nargs="+", help="only these peers or variants, beside archlab")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", type=Path, help=f"for archlab's kernels in {INTERVAL} steps")
    parser.add_argument("--lock", type=Path, help="a file that other work locks, to delay timing")
    options = parser.parse_args()
    rows = [
        Row(case, arch, side)
        for case in options.cases
        for arch in options.archs
        for side in list_sides(case, options)
    ]
    with TemporaryDirectory() as directory:
        options.lock = options.lock or Path(directory, "lock")
        sys.exit(not compare_rows(rows, options))


if __name__ == "__main__":
    main()
