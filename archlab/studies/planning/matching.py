"""Match arms in parameters, FLOPs or time, by solving for width, depth or steps."""

import bisect
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from archlab.errors import ExecutionError, InvalidInputError
from archlab.studies.checks import cost
from archlab.studies.planning.plan import (
    ArmPlan,
    Trial,
    TrialRunner,
    format_overrides,
    get_init_cost,
    list_stages,
)
from archlab.studies.planning.spec import MatchSpec
from archlab.studies.planning.stages import PREFIX
from archlab.studies.reports.cells import format_quantity
from archlab.studies.reports.runs import group_by

STEPS_KEY = "trainer.max_steps"
SOLVED_KEYS = {
    "width": "size.width",
    "depth": "size.depth",
    "steps": STEPS_KEY,
    "pretraining": PREFIX + STEPS_KEY,
}
TOLERANCE = {"parameters": 0.02, "active_parameters": 0.02, "flops": 0.02, "time": 0.05}
UNITS = {
    "parameters": "parameters",
    "active_parameters": "active parameters",
    "flops": "training FLOPs",
    "time": "seconds of training",
}
MAX_SCALE = 64  # a solved size is at most this many times the given one
TIMED_STEPS = 40, 200  # a tenth of the run, within these bounds


@dataclass(frozen=True)
class BudgetMatcher:
    match: MatchSpec
    run_trials: TrialRunner
    machines: set[str] = field(default_factory=set)  # on which arms were timed

    def __call__(self, plans: list[ArmPlan]) -> None:
        match = self.match
        timing_note = ", going by short runs" if match.by == "time" else ""
        for family in group_by(plans, lambda plan: tuple(map(plan.arm_overrides.get, match.per))):
            reference = next((plan for plan in family if plan.name == match.to), family[0])
            if isinstance(match.to, float):
                target, others, reference_text = match.to, family, ""
            else:
                target = self.compute_budget(reference, {})
                reference_text = f", as in {reference.name}"
                others = [plan for plan in family if plan is not reference]
            for plan in others:
                plan.solved, plan.budget_error = self.solve_budget(plan, target)
                solution = (
                    f" with {' '.join(format_overrides(plan.solved))}"
                    if plan.solved
                    else " as it is"
                )
                plan.notes.append(
                    f"Matched to {format_quantity(target)} "
                    f"{UNITS[match.by]}{reference_text},{solution}. The difference that remains is "
                    f"{plan.budget_error:+z.2%}{timing_note}."
                )

    def compute_budget(self, plan: ArmPlan, values: Mapping[str, int]) -> float:
        if self.match.by == "parameters":
            return cost.count_parameters(plan.build_recipe(values))
        if self.match.by == "active_parameters":
            return cost.count_active_parameters(plan.build_recipe(values))
        return sum(self.compute_stage_costs(plan, values))

    def compute_stage_costs(self, plan: ArmPlan, values: Mapping[str, int]) -> list[float]:
        """Return the FLOPs or seconds of the run that `init` names, then of each stage."""
        recipes = list_stages(plan.build_recipe(values))
        if self.match.by == "flops":
            return [get_init_cost(recipes[0], "train_flops"), *map(cost.count_flops, recipes)]
        self.run_trials([trial := build_timing_trial(plan, values)])  # alone, to avoid contention
        rates = [self.read_throughput(plan, stage) for stage in (*trial.pretraining, trial)]
        seconds = [cost.count_tokens(r) / rate for r, rate in zip(recipes, rates, strict=True)]
        return [get_init_cost(recipes[0], "train_seconds"), *seconds]

    def read_throughput(self, plan: ArmPlan, trial: Trial) -> float:
        if (result := trial.read_result())["status"] != "finished":
            cause = result.get("message", "See above.")
            raise ExecutionError(f"The timing run of the arm {plan.name} did not finish. {cause}")
        self.machines.add(str(result["hardware"]))
        if len(self.machines) > 1:
            raise InvalidInputError(
                f"Arms were timed on different machines: {' and '.join(sorted(self.machines))}. "
                f"Delete {trial.job.directory.parent} to time them all again."
            )
        return result["tokens_per_second"]

    def solve_steps(self, plan: ArmPlan, key: str, target: float) -> tuple[dict[str, int], float]:
        """Solve for the steps `key` of one stage, so that all stages together cost `target`.

        A stage's cost is proportional to its steps.
        """
        stage, costs = -1 - key.count(PREFIX), self.compute_stage_costs(plan, {})
        initial_steps = list_stages(plan.build_recipe())[stage].trainer.max_steps
        other_cost = sum(costs) - costs[stage]
        if not initial_steps or other_cost >= target:
            raise InvalidInputError(
                f"The arm {plan.name} cannot reach {format_quantity(target)} "
                f"{UNITS[self.match.by]} from its {key}={initial_steps}: its other stages take "
                f"{format_quantity(other_cost)}. Change match.solve or match.to."
            )
        steps = max(round(initial_steps * (target - other_cost) / costs[stage]), 1)
        total_cost = other_cost + costs[stage] * steps / initial_steps
        return {key: steps} if steps != initial_steps else {}, total_cost / target - 1

    def solve_budget(self, plan: ArmPlan, target: float) -> tuple[dict[str, int], float]:
        """Return the config values that match `target`, and the remaining relative error."""
        by, key = self.match.by, SOLVED_KEYS[self.match.solve]
        if not plan.pretraining:  # without pretraining, the only stage takes the whole budget
            key = key.removeprefix(PREFIX)
        if key in plan.arm_overrides:
            raise InvalidInputError(
                f"The arm {plan.name} sets {key}, which match solves for. Solve for something "
                f"else, or add per: [{key}] to match only the arms that share it."
            )
        if key.endswith(STEPS_KEY):
            return self.solve_steps(plan, key, target)

        def compute_error(values: Mapping[str, int]) -> float:
            return self.compute_budget(plan, values) / target - 1

        size, solved = plan.build_recipe().meta_model.design.size, dict[str, int]()
        # Heads keep an even size, for RoPE; large ones a multiple of 8, for fused kernels.
        unit = size.heads * (8 if size.head_dim >= 64 else 2) if key == "size.width" else 1
        if abs(compute_error({})) > TOLERANCE[by]:
            solved = search_size(compute_error, {}, key, getattr(size, self.match.solve), unit)
        # Width and depth are coarse, so `size.ffn` is solved for the residual.
        width = solved.get("size.width", size.width)
        for unit in (max(width // 4, 1),) if by == "time" else (8, 1):
            if (
                TOLERANCE[by] < abs(compute_error(solved)) < 0.5
                and "size.ffn" not in plan.arm_overrides
            ):
                solved = search_size(compute_error, solved, "size.ffn", size.ffn or 4 * width, unit)
        if abs(residual := compute_error(solved)) > TOLERANCE[by] and by != "time":
            raise InvalidInputError(
                f"The arm {plan.name} is at best {residual:+.1%} off {format_quantity(target)} "
                f"{UNITS[by]} by its {key}. Change match.solve, match.to or the arm's size."
            )
        return solved, residual


def search_size(
    compute_error: Callable[[Mapping[str, int]], float],
    fixed: dict[str, int],
    key: str,
    start: int,
    unit: int,
) -> dict[str, int]:
    """Return `fixed` plus the multiple of `unit` for `key` with the error closest to 0.

    `compute_error` must increase with that value. The search begins at `start`.
    """

    @functools.cache
    def evaluate_multiple(n: int) -> tuple[float, int]:
        try:
            return compute_error(fixed | {key: n * unit}), n * unit
        except InvalidInputError:  # such as an odd depth for two stacks that share their weights
            return compute_error(fixed | {key: (n + 1) * unit}), (n + 1) * unit

    low, high = 1, max(round(start / unit), 1)
    while evaluate_multiple(high)[0] < 0 and high * unit < MAX_SCALE * start:
        low, high = high, 2 * high
    n = bisect.bisect_left(range(high), 0.0, low, key=lambda n: evaluate_multiple(n)[0])
    best_error, value = min(
        evaluate_multiple(max(n - 1, 1)),
        evaluate_multiple(n),
        key=lambda candidate: abs(candidate[0]),
    )
    return fixed | {key: value} if abs(best_error) < abs(compute_error(fixed)) else fixed


def build_timing_trial(plan: ArmPlan, values: Mapping[str, int]) -> Trial:
    """Return a short run that measures throughput on the study's launcher.

    Its directory caches the measurement, so that the plan is reproducible.
    """
    (min_steps, max_steps), timing_values = TIMED_STEPS, dict[str, object]()
    for depth, stage in enumerate(reversed(list_stages(plan.build_recipe()))):
        steps = min(max(stage.trainer.max_steps // 10, min_steps), max_steps)
        keys: dict[str, object] = {STEPS_KEY: steps, "validation.every_steps": steps}
        keys |= {"validation.average": None, "decode.max_length": 1, "optim.lr": 1e-4}
        timing_values |= {PREFIX * depth + key: value for key, value in keys.items()}
    timing_values = {**values, **timing_values}
    return plan.locate_trial(
        plan.build_recipe(timing_values, logged=False), timing_values, "timing", "timing"
    )
