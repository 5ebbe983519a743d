"""Peak memory in training on workload B, with each library in a separate process.

    python experiments/benchmarks/memory.py [archlab's overrides]

Each library runs several steps, since the heap fragments, including the largest batch of an epoch.
On a CPU the figure is the whole process's peak, and the growth over what it held before the model
was built.
"""

import multiprocessing
import sys

import psutil
import workloads

from archlab.config.composition import compose
from archlab.runtime import hardware
from archlab.training.recipe import Recipe

STEPS = 10


def measure_peak_memory(library: str, arch: str) -> tuple[float, float]:
    overrides, device = workloads.build_overrides("B", arch), workloads.select_device()
    recipe = Recipe(compose(overrides))
    train, size = recipe.corpus.train, recipe.meta_model.design.size
    if library == "archlab":
        import archlab.training.run  # noqa: F401  (so that imports count in the baseline)
    else:
        from peers import (
            LIBRARIES,
            PeerTrainer,
            argsort_by_length,
            build_bucketed_batches,
            build_padded_batch,
        )
    baseline_bytes = psutil.Process().memory_info().rss if device.type == "cpu" else 0
    if library == "archlab":
        epoch = range(len(train) // recipe.batch.examples)
        largest_step = max(epoch, key=lambda step: sum(map(sum, recipe.order.get_lengths(step))))
        # Rather than train up to that step, take batches of its size from the start.
        tokens = int(sum(map(sum, recipe.order.get_lengths(largest_step))))
        batch = ["batch.examples=null", f"batch.tokens={tokens}"]
        workloads.run_first_steps([*overrides, *batch, *sys.argv[1:]], STEPS)
    else:
        peer = PeerTrainer(
            LIBRARIES[library](arch, size, recipe.corpus.tokenizer.size), False, device
        )
        batch_size = recipe.batch.examples
        peer.time_pass(build_bucketed_batches(train, arch, batch_size, STEPS - 1))
        peer.time_pass(
            [build_padded_batch(train, arch, argsort_by_length(train, arch)[-batch_size:])]
        )
    peak_bytes = hardware.get_peak_memory(device)
    return peak_bytes / 1e6, (peak_bytes - baseline_bytes) / 1e6


if __name__ == "__main__":
    libraries = "archlab", "transformers", "x-transformers"
    workloads.print_header(
        "Architecture", *(f"{side}, MB (growth)" for side in libraries), "Ratio to the smaller peer"
    )
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for arch in workloads.ARCHS:
            archlab_peak, *peers = peaks = [
                pool.apply(measure_peak_memory, (side, arch)) for side in libraries
            ]
            ratios = [archlab_peak[i] / min(peer[i] for peer in peers) for i in (0, 1)]
            cells = [f"{whole:,.0f} ({growth:,.0f})" for whole, growth in peaks]
            workloads.print_row(arch, *cells, f"{ratios[0]:.2f} ({ratios[1]:.2f})")
