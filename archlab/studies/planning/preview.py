"""Print a study's plan and its estimated remaining time."""

from pathlib import Path

import torch

from archlab.launch.launcher import Launcher
from archlab.launch.local import Local
from archlab.runtime import hardware
from archlab.studies.checks import cost
from archlab.studies.planning.plan import ArmPlan, format_overrides, get_init_cost, list_stages
from archlab.studies.planning.spec import StudySpec
from archlab.studies.reports.cells import BLANK, format_quantity
from archlab.studies.reports.tables import ReportTable
from archlab.studies.reports.terminal import show_table
from archlab.training.recipe import Recipe, TrainerConfig


def show_plan(spec: StudySpec, plans: list[ArmPlan]) -> None:
    rows = []
    for plan in plans:
        stages = list_stages(plan.build_recipe())
        budgets: list[float] = [cost.count_parameters(stages[-1])]
        for key, count_cost in (
            ("train_flops", cost.count_flops),
            ("train_tokens", cost.count_tokens),
        ):
            budgets.append(get_init_cost(stages[0], key) + sum(map(count_cost, stages)))
        budget_error = BLANK if plan.budget_error is None else f"{plan.budget_error:+z.2%}"
        solved = " ".join(format_overrides(plan.solved)) or BLANK
        rows.append([plan.name, solved, budget_error, *map(format_quantity, budgets)])
    caption = f"Seeds: {', '.join(map(str, spec.seeds))}."
    if spec.match:
        caption += f" Matched by {spec.match.by}."
    if spec.tune:
        caption += f" Learning rates: {', '.join(f'{lr:g}' for lr in spec.tune.lr)}."
    if any(plan.pretraining or get_init_cost(plan.build_recipe(), "train_flops") for plan in plans):
        caption += " FLOPs and tokens include pretraining."
    headings = ["Arm", "Solved", "Off budget", "Params", "Train FLOPs", "Train tokens"]
    show_table(ReportTable(f"Plan of {spec.name}", caption, headings, rows, labels=2))


def count_pending_runs(spec: StudySpec, plans: list[ArmPlan]) -> dict[Recipe, int]:
    """Return the number of pending runs per representative recipe.

    Shared pretraining counts once. An arm that is being tuned is assumed to need all other seeds.
    """
    counts, seen = {}, set[Path]()
    for plan in plans:
        unplanned_count = 0 if plan.runs else len(spec.seeds) - bool(plan.tuning)
        seed_trials = plan.runs.values() or [plan.build_trial(seed, None) for seed in spec.seeds]
        *pretraining_stages, runs = zip(
            *([*trial.pretraining, trial] for trial in seed_trials), strict=True
        )
        for stage in pretraining_stages:
            directories = {trial.job.directory for trial in stage if not trial.has_ended} - seen
            counts[stage[0].recipe], seen = len(directories), seen | directories
        trials = [*plan.tuning.values(), *plan.runs.values()]
        counts[runs[0].recipe] = (
            len({t.job.directory for t in trials if not t.has_ended}) + unplanned_count
        )
    return {recipe: count for recipe, count in counts.items() if count}


def count_used_gpus(launcher: Local, trainer: TrainerConfig) -> int:
    """Return the machine's GPU count, or fewer if `launcher.parallel` jobs cannot use them all."""
    gpu_count = torch.cuda.device_count()
    job_count = gpu_count if launcher.parallel == "auto" else launcher.parallel
    return min(job_count * trainer.count_processes(gpu_count), gpu_count)


def show_estimate(spec: StudySpec, plans: list[ArmPlan], launcher: Launcher) -> None:
    counts = count_pending_runs(spec, plans)
    if not counts:
        print("\nEvery run has ended. There is nothing to train.")
        return
    flops = sum(count * cost.count_flops(recipe) for recipe, count in counts.items())
    print(f"\n{sum(counts.values())} runs to train, of {format_quantity(flops)} FLOPs in all.")
    if spec.tune and not plans[0].runs and spec.tune.widen:
        print(f"Widening the grid may add up to {spec.tune.widen * len(plans)} more.")
    if not isinstance(launcher, Local):
        print("For the estimated time, repeat this with launcher=local on one of the nodes.")
        return
    thread_count, trainer = torch.get_num_threads(), plans[0].build_recipe().trainer
    worker_count = launcher.parallel if isinstance(launcher.parallel, int) else 1
    with hardware.use_threads(max(thread_count // worker_count, 1)):  # threads per job
        measurements = {recipe: cost.measure_cost(recipe) for recipe in counts}
    worker_count = (
        count_used_gpus(launcher, trainer)
        if trainer.device == "cuda"
        else min(worker_count, thread_count)
    )
    seconds = sum(count * measurements[r].seconds for r, count in counts.items()) / worker_count
    device = next(iter(measurements.values())).device
    print(
        f"Estimated time: {cost.format_duration(seconds)}, with {worker_count} at a time on "
        f"{device}."
    )
