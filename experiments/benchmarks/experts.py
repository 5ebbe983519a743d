"""Time of a training step with eight experts relative to a dense step, optimiser included.

    python experiments/benchmarks/experts.py [overrides]

The arms are interleaved step by step, on the same batches of workload A (Multi30k, 128 pairs).
Routers start at random and barely move, so all experts receive tokens: the worst case.
"""

import statistics
import sys
import time

import workloads

from archlab.config.composition import compose
from archlab.runtime import hardware
from archlab.studies.checks.cost import MinimalTrainer
from archlab.training.recipe import Recipe

ARMS = {"dense": [], "top-1": ["ffn=moe"], "top-1, every block": ["ffn=moe", "ffn.every=1"]}
WARMUP_STEPS, STEPS = 1, 5


def measure_step_seconds(*overrides: str) -> list[list[float]]:
    device = workloads.select_device()
    learners = [MinimalTrainer(Recipe(compose([*overrides, *arm]))) for arm in ARMS.values()]
    times: list[list[float]] = [[] for _ in learners]
    for step in range(WARMUP_STEPS + STEPS):
        batch = learners[0].recipe.order.get_batch(step)
        for learner, arm_times in zip(learners, times, strict=True):
            start = time.perf_counter()
            learner.run_step([batch], lr=1e-5)
            hardware.synchronize_device(device)
            arm_times.append(time.perf_counter() - start)
    return [arm_times[WARMUP_STEPS:] for arm_times in times]


if __name__ == "__main__":
    workloads.print_header("Size", "Optimiser", "Dense step", *list(ARMS)[1:])
    for size in ("tiny", "small"):
        for optim in ("adamw", "muon"):
            dense, *others = measure_step_seconds(
                *workloads.DATA["A"], f"size={size}", f"optim={optim}", *sys.argv[1:]
            )
            ratios = (statistics.median(map(float.__truediv__, own, dense)) for own in others)
            step = f"{1000 * statistics.median(dense):,.0f} ms"
            workloads.print_row(f"`{size}`", f"`{optim}`", step, *(f"{r:.2f}x" for r in ratios))
