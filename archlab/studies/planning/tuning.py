"""Tune each arm's learning rate on validation loss, with the same trial count for every arm."""

import math
from collections.abc import Mapping

from archlab.evaluation.metrics import get_validation_loss
from archlab.studies.planning.plan import ArmPlan, Trial, TrialRunner
from archlab.studies.planning.spec import TuneSpec

Losses = Mapping[float, float]  # by learning rate; infinite for a run that did not finish


def tune_learning_rates(
    plans: list[ArmPlan], options: TuneSpec, seed: int, run_trials: TrialRunner
) -> bool:
    """Set each plan's `tuning` and `lr`. Return False if `run_trials` leaves a trial pending.

    While any arm's best rate is the lowest or highest that it tried, every arm gets one more trial.
    Each round depends only on finished runs, so a resumed study repeats the same rounds.
    """
    plans = [plan for plan in plans if plan.config["trainer"]["max_steps"]]  # others use no rate
    rates = {plan: list(options.lr) for plan in plans}
    for _ in range(options.widen + 1):
        for plan in plans:
            plan.tuning |= {lr: plan.build_trial(seed, lr, logged=False) for lr in rates[plan]}
        if not run_trials([plan.tuning[lr] for plan in plans for lr in rates[plan]]):
            return False
        if not any(is_best_at_edge(read_losses(plan)) for plan in plans if is_tunable(plan)):
            break
        rates = {plan: [propose_lr(read_losses(plan))] * is_tunable(plan) for plan in plans}
    for plan in plans:
        lr_losses = read_losses(plan)
        plan.lr = select_best_lr(lr_losses) if min(lr_losses.values()) < math.inf else None
        if plan.lr is None:
            plan.notes.append("No learning rate gave a finished run, so no more seeds were run.")
        elif failure_count := sum(not trial.has_ended for trial in plan.tuning.values()):
            plan.notes.append(f"{failure_count} of its tuning runs failed, so it was tuned less.")
    return True


def is_tunable(plan: ArmPlan) -> bool:
    """Return False if every trial crashed or failed in pretraining: such arms widen no grid."""
    return any(trial.is_ready and trial.has_ended for trial in plan.tuning.values())


def read_losses(plan: ArmPlan) -> Losses:
    return {lr: read_loss(trial) for lr, trial in plan.tuning.items()}


def read_loss(trial: Trial) -> float:
    result = trial.read_result()
    return get_validation_loss(result["val"]) if result["status"] == "finished" else math.inf


def select_best_lr(losses: Losses) -> float:
    """Return the rate with the lowest loss.

    Ties go to the lowest rate, so that the grid grows downwards if every run diverged.
    """
    return min(sorted(losses), key=losses.__getitem__)


def is_best_at_edge(losses: Losses) -> bool:
    return select_best_lr(losses) in (min(losses), max(losses))


def propose_lr(losses: Losses) -> float:
    """Return the next rate to try.

    It is one grid step beyond the best rate if that is at an edge, or else the geometric mean of
    the best rate and its better neighbour.
    """
    rates, best_rate = sorted(losses), select_best_lr(losses)
    i = rates.index(best_rate)
    if is_best_at_edge(losses):
        rate = best_rate**2 / rates[1 if i == 0 else -2]
    else:
        rate = math.sqrt(best_rate * min(rates[i - 1], rates[i + 1], key=losses.__getitem__))
    rounded = float(f"{rate:.3g}")
    return rate if rounded in losses else rounded
