"""Training tokens per second on a CPU: archlab's real command against the fastest tuned peer.

    python experiments/benchmarks/training.py A B C

A trial picks the fastest peer among the libraries, compiled and not. That peer and archlab
then take turns, step by step. Tokens are real source and target tokens, over whole
optimiser steps after warm-up; archlab's time includes Lightning, batching and logging, and the
peer's does not.
"""

import argparse
import statistics
import sys
import time
from itertools import cycle
from typing import Any

import numpy as np
import torch
import workloads
from peers import LIBRARIES, PEERS, PeerTrainer, build_bucketed_batches
from workloads import format_median_and_range, format_paired_ratios, run_first_steps

from archlab.config.composition import compose
from archlab.runtime import hardware
from archlab.training.recipe import Recipe

WARM_UP_STEPS = 4


class ThroughputComparison:
    """One row of the table. Construction compiles and warms up all that `measure_row` times."""

    def __init__(self, case: str, arch: str, options: argparse.Namespace) -> None:
        name, size, skip_peers = [*case.split(":"), "", ""][:3]
        self.label, self.options = (f"{name}, {size or 'small'}", arch), options
        self.device = torch.device("cpu")
        self.overrides = workloads.build_overrides(name, arch, size or "small")
        self.overrides += ["trainer.accelerator=cpu", "checkpoint.every_seconds=null"]
        recipe = Recipe(compose(self.overrides))
        corpus, batch_count = recipe.corpus, min(options.steps, 50)
        self.batches = build_bucketed_batches(
            corpus.train, arch, recipe.batch.examples, batch_count
        )
        self.trial_batches = self.batches[1 :: max(batch_count // 3, 1)]
        shapes = {str([x.shape for x in inputs.values()]) for inputs, _ in self.batches}
        self.peers = {}
        torch.compiler.reset()
        for peer in [] if skip_peers else options.peers:
            library, _, compiled = peer.partition("+")
            model = LIBRARIES[library](arch, recipe.meta_model.design.size, corpus.tokenizer.size)
            self.peers[peer] = PeerTrainer(model, bool(compiled), self.device, len(shapes) > 1)
            try:
                self.peers[peer].time_pass(self.trial_batches[-1:])
            except torch._dynamo.exc.TorchDynamoException as error:
                print(*self.label, peer, "does not compile:", type(error).__name__, file=sys.stderr)
                del self.peers[peer]

    def measure_interleaved(self, peer: PeerTrainer | None) -> list[list[float]]:
        """Return archlab's tokens/s and FLOP/s, and the tokens/s of `peer`, for each repeat.

        Steps are interleaved, so that both run under the same machine load.
        """
        steps, batches = self.options.steps * self.options.repeats, cycle(self.batches)
        stops, starts, peer_timings = [], [], []

        def on_step(step: int) -> None:
            if step < WARM_UP_STEPS:
                return
            stops.append(time.perf_counter())
            if peer and step < WARM_UP_STEPS + steps:
                peer_batches = [next(batches)]
                tokens = sum(count for _, count in peer_batches)
                peer_timings.append((tokens, tokens / peer.measure_throughput(peer_batches)))
            starts.append(time.perf_counter())

        def sum_per_repeat(values: Any) -> np.ndarray:
            return np.reshape(values, (self.options.repeats, -1)).sum(1)

        rows = run_first_steps(self.overrides, WARM_UP_STEPS + steps, on_step)[WARM_UP_STEPS - 1 :]
        seconds = sum_per_repeat(np.subtract(stops[1:], starts[:-1]))
        rates = [
            sum_per_repeat(np.diff([r[key] for r in rows])) / seconds for key in ("tokens", "flops")
        ]
        sums = [sum_per_repeat(column) for column in zip(*peer_timings, strict=True)]
        return [*map(list, rates), list(sums[0] / sums[1]) if peer else []]

    def measure_row(self) -> None:
        trials = {
            name: peer_cells.measure_throughput(self.trial_batches)
            for name, peer_cells in self.peers.items()
        }
        print(*self.label, {name: round(rate) for name, rate in trials.items()}, file=sys.stderr)
        fastest_peer = max(trials, key=trials.__getitem__, default=None)
        archlab_rates, flops, peer_rates = self.measure_interleaved(self.peers.get(fastest_peer))
        utilisation = statistics.median(flops) / workloads.measure_matmul_flops(self.device)
        peer_cells = (
            (
                fastest_peer,
                format_median_and_range(peer_rates),
                format_paired_ratios(archlab_rates, peer_rates),
            )
            if fastest_peer
            else ("",) * 3
        )
        workloads.print_row(
            *self.label, format_median_and_range(archlab_rates), f"{utilisation:.0%}", *peer_cells
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["A", "B", "C"], help="WORKLOAD[:SIZE[:alone]]")
    parser.add_argument("--archs", nargs="+", default=workloads.ARCHS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--steps", type=int, default=6, help="timed in each repeat")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    hardware.keep_freed_memory()
    device = torch.device("cpu")
    rate = workloads.measure_matmul_flops(device) / 1e9
    print(f"{hardware.get_device_name(device)}: {rate:,.0f} GFLOP/s in matrix products")
    workloads.print_header(
        "Workload",
        "Architecture",
        "archlab",
        "MFU (of that rate)",
        "Fastest peer",
        "Its tokens/s",
        "Ratio",
    )
    for case in options.cases:
        for arch in options.archs:
            ThroughputComparison(case, arch, options).measure_row()


if __name__ == "__main__":
    main()
