"""The table of test scores and serving costs, and caveats on the comparability of its times."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from archlab.studies.reports.cells import BLANK, SERVING_KEYS, format_quantity, format_score
from archlab.studies.reports.runs import (
    Arm,
    RunRecord,
    find_source_arms,
    group_by,
    has_serving_costs,
    sanitize_text,
)
from archlab.studies.reports.tables import ReportTable, build_arm_table, format_with_margin
from archlab.studies.reports.verdicts import join_names

if TYPE_CHECKING:
    from archlab.studies.reports.comparison import Comparison

MAX_OTHER_CORES = 0.25  # CPU load from other processes above which a time is flagged


def format_setup(run: RunRecord) -> str | None:
    """Describe the benchmark settings of `run`, or return None if it was not timed."""
    if run.get_number("serving.latency_ms") is None:
        return None
    device, torch, threads, search, examples, batch = run.get_setup()
    return sanitize_text(
        f"{device}, {threads} thread{'s' * (threads != '1')}, torch {torch}, {search}, "
        f"{examples} examples alone, batches of {batch}"
    )


def group_by_setup(arms: Iterable[Arm]) -> list[list[Arm]]:
    """Group by benchmark settings the `arms` whose seeds were all timed with the same ones."""
    timed = [arm for arm in arms if arm.get_mean("serving.latency_ms") is not None]
    return group_by(timed, lambda arm: format_setup(arm.finished[0]))


def get_contention(arm: Arm) -> float:
    """Return the peak core count of other processes while timing `arm`, or 0 if negligible."""
    peak = max((run.get_number("serving.other_cores") or 0 for run in arm.finished), default=0)
    return peak if peak > MAX_OTHER_CORES else 0


def uses_onnx_runtime(arm: Arm) -> bool:
    return arm.finished[0].result.get("compression.kernel") == "onnxruntime"


def build_tables(comparison: "Comparison") -> list[ReportTable]:
    arms, metric = comparison.study.arms, comparison.metric
    if not has_serving_costs(arms):
        return []
    groups, source_arms = group_by_setup(arms), find_source_arms(arms)
    runs = {run.id: run for arm in arms for run in arm.finished}

    def format_cell(arm: Arm, key: str) -> str:
        text = format_with_margin(comparison, arm, key)
        is_time = key.startswith("serving.") and key != "serving.output_tokens" and text != BLANK
        return text + "*" * (is_time and get_contention(arm) > 0)

    def format_change(arm: Arm) -> str:
        if arm not in source_arms or metric not in comparison.scores[arm]:
            return BLANK
        key, pair = f"test.{metric}", {arm, source_arms[arm]}
        deltas = [run.result[key] - runs[run.source_id].result[key] for run in arm.finished]
        tested = [d.estimate for d in comparison.differences if {d.first, d.second} == pair]
        margin = "".join(
            f" ± {format_score(metric, estimate.get_margin(), 1)}" for estimate in tested
        )
        return format_score(metric, sum(deltas) / len(deltas), 1, "+") + margin

    caption = "Means over seeds."
    extra_columns = {}
    if source_arms:
        extra_columns["Change"] = list(map(format_change, arms))
        caption += " Change is from the run that was compressed, seed by seed."
    before_recovery = [arm.get_mean(f"compression.before_recovery.test.{metric}") for arm in arms]
    if any(x is not None for x in before_recovery):
        extra_columns["Before recovery"] = [
            BLANK if x is None else format_score(metric, x) for x in before_recovery
        ]
    if len(groups) > 1:
        numbers = {arm: f"#{i}" for i, group in enumerate(groups, 1) for arm in group}
        extra_columns["Setup"] = [numbers.get(arm, BLANK) for arm in arms]
        caption += " Times under different setups are not comparable."
    if groups:
        caption += " Latency is for one example at a time."
    for i, group in enumerate(groups, 1):
        caption += f" Setup{f' #{i}' * (len(groups) > 1)}: {format_setup(group[0].finished[0])}."
    if any(get_contention(arm) for group in groups for arm in group):
        caption += " * Timed while other programs ran."
    keys = [f"test.{metric}", *extra_columns, "parameters", *SERVING_KEYS]
    return [
        build_arm_table(
            "Serving cost", caption, arms, keys, format_cell, extra_columns=extra_columns
        )
    ]


def iterate_caveats(arms: Sequence[Arm]) -> Iterator[str]:
    arms, command = [arm for arm in arms if arm.finished], "`python -m archlab.speed DIR`"
    groups = group_by_setup(arms)
    if len(groups) > 1:
        group_names = " and ".join(f"[{join_names(group)}]" for group in groups)
        yield f"Serving times are not comparable between {group_names}: their setups differ."
    untimed = [arm for arm in arms if not any(arm in group for group in groups)]
    if untimed and has_serving_costs(arms):
        yield (
            f"No serving times for {join_names(untimed)}: not every seed was timed, or not all "
            f"alike. {command} times them."
        )
    if groups and (onnx := [arm for arm in arms if uses_onnx_runtime(arm)]) and onnx != arms:
        yield (
            f"ONNX Runtime runs {join_names(onnx)}, and PyTorch the others, so part of any "
            "difference in speed is the runtime's. method=onnx shows that part alone."
        )
    if contended := [arm for group in groups for arm in group if get_contention(arm)]:
        yield (
            f"Other programs used up to {format_quantity(max(map(get_contention, contended)))} "
            f"cores while timing {join_names(contended)}. Repeat {command} on an idle machine."
        )
    if unknown := [
        a for group in groups for a in group if a.get_mean("serving.other_cores") is None
    ]:
        yield f"Whether other programs ran while timing {join_names(unknown)} is not known."
