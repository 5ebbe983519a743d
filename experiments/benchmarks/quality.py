"""Time to the validation NLL that the peer, with tuned AdamW, has after 1,200 steps of A.

    python experiments/benchmarks/quality.py search --jobs 12   # on any device; writes quality.csv
    python experiments/benchmarks/quality.py time               # on the device to be timed

How many steps each side needs does not depend on the hardware, so `search` may use a GPU. Each
of its points is a whole run, with the rate decayed to its own end. `time` reads off the
steps at which each side reaches the NLL, and multiplies them by its measured time for a step.
"""

import argparse
import itertools
import multiprocessing
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
import workloads
from peers import (
    PeerTrainer,
    argsort_by_length,
    build_bucketed_batches,
    build_padded_batch,
    build_transformers_model,
)
from torch import nn

from archlab.config.composition import compose
from archlab.training.optim import AdamW, Muon
from archlab.training.recipe import Recipe

RESULTS_PATH = Path(__file__).with_name("quality.csv")
STEPS = 1200
GRID = [
    *(("adamw", lr, STEPS) for lr in (0.0007, 0.001, 0.0014, 0.002, 0.004)),
    *(("muon", 0.005, steps) for steps in (850, 650, 500, 380)),
    *(("archlab", 0.01, steps) for steps in (560, 480, 400, 340, 290, 240)),
]


def build_default_overrides(arch: str) -> list[str]:
    return [*workloads.DATA["A"], f"arch={arch}", "size=small"]


def build_peer(arch: str, optimiser: str, lr: float) -> tuple[PeerTrainer, AdamW, Recipe]:
    recipe = Recipe(compose(workloads.build_overrides("A", arch)))
    torch.manual_seed(0)
    model, loss = build_transformers_model(
        arch, recipe.meta_model.design.size, recipe.corpus.tokenizer.size
    )
    # GPT-2 stores its matrices in Conv1D modules, and Muon must not update the tied head.
    matrices = nn.ModuleList()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | transformers.Conv1D) and name != "lm_head":
            matrices.append(nn.Linear(1, 1, bias=False))
            matrices[-1].weight = layer.weight
    peer = PeerTrainer((model, loss), False, workloads.select_device())
    options = {"lr": lr, "warmup": 0.1, "weight_decay": 0.1}
    schedule = Muon(**options, momentum=0.9) if optimiser == "muon" else AdamW(**options)
    peer.optimizer = schedule.optimizer(nn.ModuleList([matrices, nn.ParameterList(peer.weights)]))
    return peer, schedule, recipe


def train_and_evaluate(arch: str, optimiser: str, lr: float, steps: int) -> float:
    torch.set_num_threads(1)
    if optimiser == "archlab":
        overrides = [*build_default_overrides(arch), f"optim.lr={lr}", "decode.max_length=1"]
        return workloads.run_archlab(overrides, steps)["val"]["nll"]
    peer, schedule, recipe = build_peer(arch, optimiser, lr)
    train, val, rng = recipe.corpus.train, recipe.corpus.val, np.random.default_rng(0)
    batches: list[np.ndarray] = []
    for step in range(1, steps + 1):
        if not batches:
            order = argsort_by_length(train, arch, rng.random(len(train)))
            batches = [order[i : i + 128] for i in rng.permutation(range(0, len(order), 128))]
        for group in peer.optimizer.param_groups:
            group["lr"] = schedule.rate(step, steps)
        peer.train_step(build_padded_batch(train, arch, batches.pop())[0])
    peer.module.eval()
    with torch.no_grad():
        val_batches = np.array_split(argsort_by_length(val, arch), 8)
        total = sum(
            peer.forward(build_padded_batch(val, arch, p)[0]) * val.target_lengths[p].sum()
            for p in val_batches
        )
    return float(total / val.target_lengths.sum())


def run_grid_point(case: tuple[str, str, float, int]) -> str:
    return ",".join(map(str, [*case, round(train_and_evaluate(*case), 4)]))


def run_grid_search(jobs: int) -> None:
    cases = [(arch, *setting) for setting, arch in itertools.product(GRID, workloads.ARCHS)]
    with multiprocessing.get_context("spawn").Pool(jobs) as pool, RESULTS_PATH.open("w") as file:
        print("arch,side,lr,steps,nll", file=file)
        for line in pool.imap_unordered(run_grid_point, cases):
            print(line, file=file, flush=True)


def measure_seconds_per_step(arch: str, repeats: int, steps: int = 4) -> dict[str, float]:
    """Time the three trainers, interleaved. Compilation speeds up none of them on a CPU."""
    peers = {
        trainer_name: build_peer(arch, trainer_name, 1e-4)[0] for trainer_name in ("adamw", "muon")
    }
    recipe = Recipe(compose(build_default_overrides(arch)))
    batches = build_bucketed_batches(recipe.corpus.train, arch, 128, steps)
    rates: dict[str, list[float]] = {trainer_name: [] for trainer_name in (*peers, "archlab")}
    for peer in peers.values():
        peer.time_pass(batches[-1:])
    for _ in range(repeats):
        for trainer_name, peer in peers.items():
            rates[trainer_name].append(peer.time_pass(batches))
        first, *_, last = workloads.run_first_steps(build_default_overrides(arch), steps + 2)[1:]
        tokens, seconds = (last[key] - first[key] for key in ("tokens", "seconds"))
        rates["archlab"].append(tokens / seconds)
    tokens = 128 * recipe.order.token_counts.mean()
    return {
        trainer_name: tokens / statistics.median(trainer_rates)
        for trainer_name, trainer_rates in rates.items()
    }


def interpolate_steps(nll: pd.Series, target: float) -> float:
    """Interpolate the steps at which `nll` reaches `target`, never below the fewest steps run."""
    return float(np.interp(-target, -nll.to_numpy(), nll.index, right=np.nan))


def report_time_to_target(repeats: int) -> None:
    trainer_labels = "Peer, AdamW", "Peer, Muon", "archlab"
    workloads.print_header("Architecture", "NLL", *trainer_labels, "Sooner than AdamW", "Than Muon")
    for arch, points in pd.read_csv(RESULTS_PATH).groupby("arch"):
        target = points.nll[points.side == "adamw"].min()
        best = points.groupby(["side", "steps"]).nll.min()
        steps = pd.Series(
            {
                trainer_name: interpolate_steps(best[trainer_name], target)
                for trainer_name in set(points.side)
            }
        )
        seconds = steps * pd.Series(measure_seconds_per_step(arch, repeats))
        costs = [
            f"{steps[trainer_name]:,.0f} steps, {seconds[trainer_name]:,.0f} s"
            for trainer_name in ("adamw", "muon", "archlab")
        ]
        speedups = (
            f"{seconds[trainer_name] / seconds['archlab']:.1f}"
            for trainer_name in ("adamw", "muon")
        )
        workloads.print_row(arch, f"{target:.3f}", *costs, *speedups)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["search", "time"])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    run_grid_search(options.jobs) if options.stage == "search" else report_time_to_target(
        options.repeats
    )
