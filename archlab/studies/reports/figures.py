"""A report's figures."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from archlab.evaluation.metrics import METRIC_COLUMNS, compute_corpus_score
from archlab.studies.reports.arms import format_label, group_families
from archlab.studies.reports.canvas import (
    MAX_PLOTTED_ARMS,
    create_forest_plot,
    create_panels,
    format_cost_axis,
    get_style,
    is_wide_range,
    set_log_scale,
)
from archlab.studies.reports.cells import METRICS, get_display_scale
from archlab.studies.reports.comparison import Comparison
from archlab.studies.reports.costs import cost, scaling, serving
from archlab.studies.reports.extrapolation import LENGTH_COLUMNS
from archlab.studies.reports.marks import (
    CaptionedFigure,
    format_score_label,
    plot_interval,
    plot_seed_range,
    select_plotted_arms,
)
from archlab.studies.reports.runs import (
    Arm,
    RunRecord,
    group_by,
    group_comparable,
    select_loss_metric,
)
from archlab.studies.reports.serving import group_by_setup
from archlab.studies.reports.tables import get_pretraining_note

MAX_GROUPS = 3
MAX_PANELS = 6
MAX_LENGTH_BINS = 32
MAX_DIFFERENCES = 30  # more would fill pages, and their table has them all


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure


def iterate_plots(comparison: Comparison) -> Iterator[Plot]:
    """Yield every figure that the runs have data for. Only comparable arms share axes."""
    arms = comparison.study.arms
    tested = group_comparable(arms, comparison.metric)
    trained = [arm for arm in arms if arm.finished and not arm.is_compressed]
    validated = group_by(trained, lambda arm: arm.get_data_hash("val_spans"))
    groups_by_figure = {
        "curves": validated,
        "learning-rates": validated,
        "scaling": group_comparable(arms, "bits_per_byte"),
        "serving": [
            same_setup for group in tested for same_setup in group_by_setup(group) or [group]
        ],
    }
    for name, draw in KINDS.items():
        groups = groups_by_figure.get(name, tested)
        for number, group in enumerate(sorted(groups, key=len, reverse=True)[:MAX_GROUPS], 1):
            if result := draw(comparison, group):
                figure, caption = result
                if len(groups) > 1:
                    caption += f" Group {number} of {len(groups)} that cannot be compared."
                yield Plot(name if number == 1 else f"{name}-{number}", caption, figure)


def scores(comparison: Comparison, arms: list[Arm]) -> CaptionedFigure:
    """Plot each arm's mean test score, its interval and its seeds."""
    metric = comparison.metric
    figure, ax = create_forest_plot([arm.name for arm in arms], format_score_label(metric))
    for row, arm in enumerate(arms):
        colour = get_style(row)["color"] if len(arms) <= MAX_PLOTTED_ARMS else "0.1"
        plot_interval(ax, row, comparison.scores[arm][metric], metric, color=colour)
        seeds = [run.result[f"test.{metric}"] * get_display_scale(metric) for run in arm.finished]
        ax.plot(seeds, [row + 0.25] * len(seeds), "|", color="0.35", markersize=5)
    return figure, "Each arm's mean, its 95% interval given two seeds or more, and a tick per seed."


def differences(comparison: Comparison, arms: list[Arm]) -> CaptionedFigure:
    """Plot the pairwise differences with their intervals."""
    metric, rows = comparison.metric, [d for d in comparison.differences if d.first in arms]
    if not 0 < len(rows) <= MAX_DIFFERENCES:
        return None
    names = [f"{d.first.name} − {d.second.name}" for d in rows]
    figure, ax = create_forest_plot(
        names, f"Difference in {format_score_label(metric).replace('Test', 'test')}"
    )
    ax.axvline(0, color="0.4", linewidth=0.8)
    for row, d in enumerate(rows):
        colour, fill = ("#0072B2", "#0072B2") if d.winner else ("0.45", "white")
        plot_interval(ax, row, d.estimate, metric, color=colour, markerfacecolor=fill)
    return figure, (
        "Differences with 95% intervals. Filled points are detected after correcting for the "
        "number of comparisons."
    )


def curves(comparison: Comparison, arms: list[Arm]) -> CaptionedFigure:
    """Plot validation loss against training tokens, FLOPs and seconds."""
    (arms, note), loss = select_plotted_arms(arms), select_loss_metric(arms)
    figure, axes = create_panels(3, f"Validation {METRICS[loss]}", [arm.name for arm in arms])
    names = ["tokens", "flops", "seconds", f"val/{loss}"]
    means = []
    for i, arm in enumerate(arms):
        logs = [run.read_validations(names) for run in arm.finished]
        seeds = np.array([log[: min(map(len, logs))] for log in logs])  # [seeds, validations, 4]
        means.append(seeds.mean(0))
        for ax, x in zip(axes, means[-1].T, strict=False):
            plot_seed_range(ax, x, seeds[..., 3], i, markersize=2.5, markevery=max(len(x) // 10, 1))
            if x.tolist() == [0]:  # a run with 0 steps is drawn as a horizontal baseline
                ax.axhline(means[-1][0, 3], **get_style(i)).set_marker("")
    for column, name in enumerate(("tokens", "FLOPs", "seconds")):
        format_cost_axis(axes[column], f"Training {name}", [m[-1, column] for m in means if len(m)])
    if is_wide_range(np.concatenate(means)[:, 3].tolist()):
        set_log_scale(axes[0], "y")
    note += " Pretraining comes before these curves." * bool(get_pretraining_note(arms))
    return figure, "Validation loss in training: the mean over seeds, and their range." + note


def learning_rates(comparison: Comparison, arms: list[Arm]) -> CaptionedFigure:
    """Plot validation loss against the learning rate."""
    arms = [
        arm
        for arm in comparison.study.arms
        if arm in arms or not (arm.finished or arm.is_compressed)
    ]
    trials = {arm.name: arm.tuning for arm in arms if len(arm.tuning) > 1}
    untuned = [arm for arm in arms if not arm.tuning and arm.lr]
    for name, family in group_families(untuned, ["optim.lr"]):
        if len({arm.lr for arm in family}) > 1:
            trials[name] = [(arm.lr or 0, run) for arm in family for run in arm.runs]
    if not trials:
        return None
    loss, names = select_loss_metric(arms), list(trials)[:MAX_PLOTTED_ARMS]
    figure, [ax] = create_panels(1, f"Validation {METRICS[loss]}", names)
    transform, losses = ax.get_xaxis_transform(), []
    for i, name in enumerate(names):
        sorted_trials = sorted(trials[name], key=lambda trial: trial[0])
        colour = get_style(i)["color"]
        finished = [
            (lr, r.result[f"val.{loss}"]) for lr, r in sorted_trials if r.status == "finished"
        ]
        if means := [
            np.mean(group, axis=0) for group in group_by(finished, lambda trial: trial[0])
        ]:
            ax.plot(*np.transpose(means), **get_style(i))
            ax.plot(*min(means, key=lambda mean: mean[1]), "o", ms=9, mfc="none", mec=colour)
            losses += [mean[1] for mean in means]
        if diverged := [lr for lr, run in sorted_trials if run.status == "diverged"]:
            ax.plot(
                diverged,
                [1 + 0.04 * i] * len(diverged),
                "x",
                c=colour,
                clip_on=False,
                transform=transform,
            )
    ax.set_xlabel("Learning rate")
    set_log_scale(ax, "x")
    if len(rates := {lr for name in names for lr, _ in trials[name]}) <= 10:
        ax.set_xticks(sorted(rates), [f"{lr:.2g}" for lr in sorted(rates)])
    if is_wide_range(losses):
        set_log_scale(ax, "y")
    note = (
        f" The first {MAX_PLOTTED_ARMS} of {len(trials)} are shown."
        if len(trials) > MAX_PLOTTED_ARMS
        else ""
    )
    return figure, (
        "Sensitivity to the learning rate. A ring marks the best on validation, and a cross above "
        f"the axes a run that diverged.{note}"
    )


def lengths(comparison: Comparison, arms: list[Arm]) -> CaptionedFigure:
    """Plot the test score against the source or target length."""
    metric, extrapolation = comparison.metric, comparison.extrapolations.get(arms[0])
    side = extrapolation.side if extrapolation else "source"
    length = arms[0].finished[0].read_statistics([LENGTH_COLUMNS[side]])[LENGTH_COLUMNS[side]]
    max_lengths = {e.max_length for arm in arms if (e := comparison.extrapolations.get(arm))}
    if extrapolation:
        edges = np.linspace(length.min(), length.max(), MAX_LENGTH_BINS + 1).astype(int)
        edges = np.unique([*edges, *max_lengths])
    else:
        edges = np.unique(np.quantile(length, np.linspace(0, 1, 6)[1:-1], method="lower"))
    bins = [np.searchsorted(edges, length) == b for b in np.unique(np.searchsorted(edges, length))]
    if len(bins) < 2 or any(
        len(arm.finished[0].read_examples(["tokens"])) != len(length) for arm in arms
    ):
        return None

    def score_bins(run: RunRecord) -> list[float]:
        columns = run.read_statistics(METRIC_COLUMNS[metric]).items()
        return [
            compute_corpus_score(metric, {k: c[b].sum(0) for k, c in columns}, b.sum())
            for b in bins
        ]

    facets, note = _split_into_facets(arms)
    names = list(dict.fromkeys(name for lines in facets.values() for name in lines))
    figure, axes = create_panels(len(facets), format_score_label(metric), names)
    x = np.array([length[b].mean() for b in bins]) if extrapolation else np.arange(len(bins))
    bin_labels = [
        "–".join(dict.fromkeys(f"{bound(length[b]):.0f}" for bound in (min, max))) for b in bins
    ]
    for ax, (title, lines) in zip(axes, facets.items(), strict=True):
        for name, arm in lines.items():
            seeds = np.array([score_bins(run) for run in arm.finished]) * get_display_scale(metric)
            plot_seed_range(ax, x, seeds, names.index(name), markersize=3 if extrapolation else 4)
        ax.set(
            title=title, xlabel=f"{side.title()} tokens" + " (test examples)" * (not extrapolation)
        )
        if extrapolation:
            ax.locator_params("x", integer=True)
            for max_length in {
                e.max_length for a in lines.values() if (e := comparison.extrapolations.get(a))
            }:
                ax.axvline(max_length + 0.5, color="0.3", linewidth=0.8)
                ax.axvspan(max_length + 0.5, length.max() + 0.5, color="0.5", alpha=0.08, lw=0)
        else:
            ax.set_xticks(x, [f"{s}\n({b.sum()})" for s, b in zip(bin_labels, bins, strict=True)])
    note += " The grey part is longer than anything in training." * bool(extrapolation)
    if select_loss_metric(arms) == "bits_per_byte":
        note += f" Lengths are in the tokens of {arms[0].name}."
    return figure, f"Score by the length of the {side}: the mean over seeds, and their range.{note}"


def _split_into_facets(arms: list[Arm]) -> tuple[dict[str, dict[str, Arm]], str]:
    """Return each panel's arms by line label, and a note for the caption.

    With more than 6 `arms`, the setting with the most values selects the line, and the others the
    panel.
    """
    values = {k: {a.settings.get(k) for a in arms} for k in arms[0].settings}
    key = max(values, key=lambda key: len(values[key]), default=None)
    if key and len(arms) > 6 and None not in values[key] and len(values[key]) <= MAX_PLOTTED_ARMS:
        facets = {
            title: {format_label({key: arm.settings[key]}): arm for arm in family}
            for title, family in group_families(arms, [key])
        }
        if 1 < len(facets) <= MAX_PANELS and sum(map(len, facets.values())) == len(arms):
            return facets, ""
    arms, note = select_plotted_arms(arms)
    return {"": {arm.name: arm for arm in arms}}, note


KINDS = {
    draw.__name__.replace("_", "-"): draw
    for draw in (scores, differences, curves, cost, serving, learning_rates, lengths, scaling)
}
