"""Build a report's tables as plain text cells, which each output format escapes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from archlab.evaluation.metrics import METRIC_COLUMNS
from archlab.studies.reports.cells import (
    BLANK,
    DECODE_SPEED_KEY,
    HEADINGS,
    METRICS,
    RECORDED_KEYS,
    SERVING_KEYS,
    format_duration,
    format_p_value,
    format_quantity,
    format_score,
)
from archlab.studies.reports.runs import (
    LIKELIHOODS,
    Arm,
    group_by,
    has_serving_costs,
    list_budget_keys,
    select_loss_metric,
)

if TYPE_CHECKING:  # these import scipy, which the summary after a sweep does not need
    from archlab.studies.reports.comparison import Comparison
    from archlab.studies.reports.statistics import Estimate

SPEED_NOTE = "Speeds are from training and scoring, when other jobs may have shared the machine."

TEXT_SCORES = ["test.bleu", "test.chrf", "test.exact_match", "test.accuracy"]
TEXT_SCORES += ["test.recall1", "test.probe_accuracy", "test.candidates"]


@dataclass(frozen=True)
class ReportTable:
    """The first `labels` columns are text that names a row; `bold` holds (row, column) pairs."""

    title: str
    caption: str
    headings: list[str]
    rows: list[list[str]]
    labels: int = 1
    bold: frozenset[tuple[int, int]] = frozenset()


def label_test_sets(arms: Iterable[Arm]) -> dict[Arm, str]:
    """Return a numbered label for each arm's test set, or no labels if all arms share one."""
    groups = group_by(
        [a for a in arms if a.finished],
        lambda a: (a.get_data_hash("test"), a.get_data_hash("test_spans")),
    )
    numbers = {arm: f"#{i}" for i, group in enumerate(groups, 1) for arm in group}
    return numbers if len(groups) > 1 else {}


def get_pretraining_note(arms: Iterable[Arm]) -> str:
    return " Training costs include pretraining." * any(
        a.get_mean("init.train_flops") for a in arms
    )


def get_teacher_note(arms: Iterable[Arm]) -> str:
    has_teacher = any("teacher.name" in run.result for arm in arms for run in arm.finished)
    return " Training costs include running a teacher, but not training it." * has_teacher


def get_recall_note(arms: Iterable[Arm]) -> str:
    ranked = [arm for arm in arms if arm.get_mean("test.recall1") is not None]
    reversed_arms = [
        a for a in ranked if a.finished[0].config.get("objective.score") == "reverse-retrieval"
    ]
    if not reversed_arms:
        return " Recall is of the target, given the source." * bool(ranked)
    subject = (
        f"For {', '.join(arm.name for arm in reversed_arms)}, recall"
        if reversed_arms != ranked
        else "Recall"
    )
    others = "; for the others, the reverse" * (reversed_arms != ranked)
    return f" {subject} is of the source, given the target{others}."


def build_summary(arms: Sequence[Arm]) -> ReportTable:
    """Return the table of means, without intervals, that is printed after a sweep."""
    keys = [*list_budget_keys(arms)[:-1], "tokens_per_second", f"val.{select_loss_metric(arms)}"]
    score_keys = [*TEXT_SCORES]
    if any(arm.finished and arm.get_mean("test.bleu") is None for arm in arms):
        score_keys.insert(0, f"test.{select_loss_metric(arms)}")
    show_seeds = any(len(arm.runs) > 1 or arm.exclusions for arm in arms)
    return build_arm_table(
        "",
        (get_pretraining_note(arms) + get_teacher_note(arms)).strip(),
        arms,
        keys + score_keys,
        _format_mean,
        show_seeds,
    )


def build_results(comparison: "Comparison") -> list[ReportTable]:
    """Return every non-empty table of a report, the main one first."""
    arms, primary = comparison.study.arms, f"test.{comparison.metric}"
    format_cell = partial(format_with_margin, comparison)
    loss = select_loss_metric(arms)
    main_keys = list(dict.fromkeys([primary, *TEXT_SCORES]))
    losses = dict.fromkeys([f"val.{loss}", f"test.{loss}", "test.bits_per_byte", "val.log_rank"])
    extra_keys = [*losses, *(f"test.{name}" for name in METRIC_COLUMNS if name not in LIKELIHOODS)]
    budget_keys = list_budget_keys(arms)[:-1]
    excluded = budget_keys + SERVING_KEYS + [DECODE_SPEED_KEY] * has_serving_costs(arms)
    costs = [k for k in RECORDED_KEYS if k not in excluded and not k.startswith(("val.", "active"))]
    caption = "Means over seeds."
    if any(
        estimate.noise
        for estimates in comparison.scores.values()
        for estimate in estimates.values()
    ):
        caption = "Means over seeds, with 95% intervals for seed and test-sample noise together."
    winners = comparison.winners
    note = (
        f" Bold: shown to beat every other arm on {METRICS[comparison.metric]}." if winners else ""
    )
    note += "".join(f" Left out of {arm.name}: {arm.exclusions}." for arm in arms if arm.exclusions)
    note += get_pretraining_note(arms) + get_teacher_note(arms) + get_recall_note(arms)
    bold = [(arm, primary) for arm in winners]
    tables = [
        build_arm_table(
            "Results",
            caption + note,
            arms,
            budget_keys + main_keys,
            format_cell,
            show_seeds=True,
            bold=bold,
        ),
        _build_differences(comparison),
        _build_extrapolations(comparison, caption),
        build_arm_table(
            "More scores",
            caption,
            arms,
            [key for key in extra_keys if key not in main_keys],
            format_cell,
        ),
        build_arm_table(
            "Size, speed and memory", f"Means over seeds. {SPEED_NOTE}", arms, costs, format_cell
        ),
        _build_scaling_laws(comparison),
    ]
    return [table for table in tables if table.rows and len(table.headings) > table.labels]


def format_with_margin(comparison: "Comparison", arm: Arm, key: str) -> str:
    metric = key.removeprefix("test.")
    return _format_mean(arm, key) + _format_margin(metric, comparison.scores[arm].get(metric))


def _format_margin(metric: str, estimate: "Estimate | None") -> str:
    return (
        f" ± {format_score(metric, estimate.get_margin())}" if estimate and estimate.noise else ""
    )


def _format_mean(arm: Arm, key: str) -> str:
    value = arm.get_mean(key)
    if value is None:
        return BLANK
    split, _, metric = key.partition(".")
    if metric == "candidates":
        return f"{value:,.0f}"
    if split in ("val", "test"):
        return format_score(metric, value)
    return format_duration(value) if key.endswith("train_seconds") else format_quantity(value)


def build_arm_table(
    title: str,
    caption: str,
    arms: Sequence[Arm],
    keys: list[str],
    format_cell: Callable[[Arm, str], str],
    show_seeds: bool = False,
    bold: Iterable[tuple[Arm, str]] = (),
    extra_columns: Mapping[str, list[str]] = {},
) -> ReportTable:
    """Return a table with a row per arm, and a column per key in `extra_columns` or result.json."""
    columns = {"Arm": [arm.name for arm in arms]}
    if test_labels := label_test_sets(arms):
        columns["Test set"] = [test_labels.get(arm, BLANK) for arm in arms]
        caption += " Scores on different test sets are not comparable."
    label_count = len(columns)
    if show_seeds:
        columns["Seeds"] = [
            f"{len(arm.finished)} of {len(arm.runs)}" if arm.exclusions else str(len(arm.runs))
            for arm in arms
        ]
    for key in keys:
        if key in extra_columns:
            columns[key] = extra_columns[key]
        elif any(arm.get_mean(key) is not None for arm in arms):
            columns[HEADINGS[key]] = [format_cell(arm, key) for arm in arms]
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    bold_cells = frozenset(
        (arms.index(arm), list(columns).index(HEADINGS[key])) for arm, key in bold
    )
    return ReportTable(title, caption, list(columns), rows, label_count, bold_cells)


def _build_differences(comparison: "Comparison") -> ReportTable:
    metric = comparison.metric
    rows = [
        [
            d.first.name,
            d.second.name,
            f"{format_score(metric, d.estimate.value, 1, '+')} ± "
            f"{format_score(metric, d.estimate.get_margin(), 1)}",
            format_p_value(d.p),
            format_score(metric, d.detectable_effect, 1),
            "yes" if d.is_paired else "no",
        ]
        for d in comparison.differences
    ]
    caption = (
        f"A − B on {METRICS[metric]}, with 95% intervals. p is Holm-corrected for the number of "
        f"comparisons ({len(rows)}); bold is below 0.05. A true difference of the detectable size "
        "is found four times in five."
    )
    bold = frozenset((i, 2) for i, d in enumerate(comparison.differences) if d.winner)
    headings = ["A", "B", "A − B", "p", "Detectable", "Paired"]
    return ReportTable("Differences", caption, headings, rows, 2, bold)


def _build_extrapolations(comparison: "Comparison", caption: str) -> ReportTable:
    metric = comparison.metric
    rows = [
        [arm.name, f"{e.max_length} {e.side} tokens"]
        + [
            format_score(metric, s.value) + _format_margin(metric, s) if s else BLANK
            for s in (e.within, e.beyond)
        ]
        for arm, e in comparison.extrapolations.items()
    ]
    caption = f"Test {METRICS[metric]}, by whether training had an example as long. {caption}"
    return ReportTable(
        "Beyond the training length", caption, ["Arm", "Longest", "Within", "Beyond"], rows
    )


def _build_scaling_laws(comparison: "Comparison") -> ReportTable:
    test_labels = label_test_sets(comparison.study.arms)
    rows = [
        [
            f"{fit.family} {test_labels.get(fit.arms[0], '')}".strip(),
            HEADINGS[fit.axis],
            str(len(fit.arms)),
            f"{format_quantity(fit.law.sizes.min())} to {format_quantity(fit.law.sizes.max())}",
            f"{fit.law.scale:.4g}",
            f"{fit.law.exponent.value:.4f} ± {fit.law.exponent.get_margin():.4f}",
        ]
        for fit in comparison.laws
    ]
    caption = (
        "Test bits per byte = a / x^b, with a 95% interval for b. The law has no floor, and holds "
        "only over the range fitted."
    )
    return ReportTable(
        "Scaling laws", caption, ["Family", "x", "Sizes", "Range", "a", "b"], rows, 2
    )
