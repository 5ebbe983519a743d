"""Figures of test score against training and serving cost."""

from typing import Any

import numpy as np

from archlab.config.composition import has_key_prefix
from archlab.studies.reports.arms import format_label
from archlab.studies.reports.canvas import (
    MAX_PLOTTED_ARMS,
    create_panels,
    format_cost_axis,
    get_style,
    set_log_scale,
)
from archlab.studies.reports.cells import DECODE_SPEED_KEY
from archlab.studies.reports.comparison import Comparison
from archlab.studies.reports.marks import (
    CaptionedFigure,
    format_score_label,
    get_error_bar,
    select_plotted_arms,
)
from archlab.studies.reports.runs import Arm, find_source_arms, group_by, has_serving_costs
from archlab.studies.reports.serving import format_setup, get_contention, group_by_setup

AXES = {
    "parameters": "Parameters",
    "block_parameters": "Non-embedding parameters",
    "train_flops": "Training FLOPs",
    "train_seconds": "Training seconds",
    "tokens_per_second": "Training tokens per second",
    "decode.examples_per_second": "Decoded examples per second",
    "decode.cache_bytes_per_example": "KV cache, bytes per example",
}
SERVING_AXES = {
    "serving.latency_ms": "Median latency, ms ↓",
    "serving.examples_per_second": "Batched examples per second",
    "file_bytes": "File size, bytes ↓",
}


def cost(comparison: Comparison, arms: list[Arm]) -> CaptionedFigure:
    """Plot the test score against each training and decoding cost."""
    (arms, note), metric = select_plotted_arms(arms), comparison.metric
    trained = [arm for arm in arms if arm.get_mean("train_tokens")] or arms
    excluded = "block_parameters", DECODE_SPEED_KEY * has_serving_costs(comparison.study.arms)
    keys = [k for k in AXES if k not in excluded and all(arm.get_mean(k) for arm in trained)]
    if len(arms) < 2 or not keys:
        return None
    figure, axes = create_panels(
        len(keys), format_score_label(metric), [arm.name for arm in arms], lines=False
    )
    for ax, key in zip(axes, keys, strict=True):
        xs = [arm.get_mean(key) or 0 for arm in arms]
        for i, (arm, x) in enumerate(zip(arms, xs, strict=True)):
            y, error = get_error_bar(comparison.scores[arm][metric], metric)
            if x:
                ax.errorbar(x, y, error, elinewidth=0.8, **get_style(i, lines=False))
            else:
                ax.axhline(y, color=get_style(i)["color"], linewidth=0.8)
        format_cost_axis(ax, AXES[key], [*filter(None, xs)])
    note += " A line is an arm that was not trained." * (trained != arms)
    return figure, "Quality against what it costs to train and to run, with 95% intervals." + note


def serving(comparison: Comparison, arms: list[Arm]) -> CaptionedFigure:
    """Plot the test score against latency, throughput and file size."""
    keys = [key for key in SERVING_AXES if all(arm.get_mean(key) for arm in arms)]
    if len(arms) < 2 or not keys or not has_serving_costs(arms):
        return None
    source_arms, metric, note = find_source_arms(comparison.study.arms), comparison.metric, ""

    def get_source_name(arm: Arm) -> str:
        return get_source_name(source_arms[arm]) if arm in source_arms else arm.name

    def get_method_name(arm: Arm) -> str:
        method_label = format_label(
            {k: v for k, v in arm.settings.items() if has_key_prefix(k, ["method"])}
        )
        return method_label or arm.finished[0].config.get("method", "uncompressed")

    if (
        max(len(set(map(get_name, arms))) for get_name in (get_source_name, get_method_name))
        > MAX_PLOTTED_ARMS
    ):
        arms, note = select_plotted_arms(arms)
    colours = {
        x: get_style(i)["color"] for i, x in enumerate(dict.fromkeys(map(get_source_name, arms)))
    }
    markers = {
        x: get_style(i)["marker"] for i, x in enumerate(dict.fromkeys(map(get_method_name, arms)))
    }
    styles: list[Any] = [{"color": colour, "linewidth": 3} for colour in colours.values()]
    styles += [{"color": "0.2", "marker": marker, "linestyle": ""} for marker in markers.values()]
    figure, axes = create_panels(
        len(keys), format_score_label(metric), [*colours, *markers], styles=styles
    )
    for ax, key in zip(axes, keys, strict=True):
        xs = [arm.get_mean(key) or 0 for arm in arms]
        for arm, x in zip(arms, xs, strict=True):
            y, error = get_error_bar(comparison.scores[arm][metric], metric)
            seeds, colour = [run.result[key] for run in arm.finished], colours[get_source_name(arm)]
            ax.errorbar(
                x, y, error, elinewidth=0.5, color=colour, marker=markers[get_method_name(arm)]
            )
            ax.plot([min(seeds), max(seeds)], [y, y], color=colour, linewidth=0.5)
        format_cost_axis(
            ax, SERVING_AXES[key], [r.result[key] for arm in arms for r in arm.finished]
        )
    if keys != ["file_bytes"]:
        timed_count = sum(map(len, group_by_setup(comparison.study.arms)))
        note += " Arms without times are left out." * (timed_count < len(comparison.study.arms))
        note += f" Setup: {format_setup(arms[0].finished[0])}."
        note += " Some were timed while other programs ran." * any(map(get_contention, arms))
    return figure, (
        f"Quality against what it costs to serve, with 95% intervals for the score and the range "
        f"of the seeds for the cost.{note}"
    )


def scaling(comparison: Comparison, arms: list[Arm]) -> CaptionedFigure:
    """Plot the fitted scaling laws with their 95% bands."""
    fits = [fit for fit in comparison.laws if fit.arms[0] in arms]
    names = list(dict.fromkeys(fit.family for fit in fits))[:MAX_PLOTTED_ARMS]
    if not (
        by_axis := group_by([fit for fit in fits if fit.family in names], lambda fit: fit.axis)
    ):
        return None
    figure, axes = create_panels(len(by_axis), format_score_label("bits_per_byte"), names)
    for ax, panel in zip(axes, by_axis, strict=True):
        for fit in panel:
            style, law = get_style(names.index(fit.family)), fit.law
            x = np.geomspace(law.sizes.min(), law.sizes.max())
            low, middle, high = law.predict_band(x)
            ax.plot(x, middle, color=style["color"], linestyle=style["linestyle"])
            ax.plot(law.sizes, law.losses, style["marker"], color=style["color"])
            ax.fill_between(x, low, high, color=style["color"], alpha=0.12, linewidth=0)
        ax.set_xlabel(AXES[panel[0].axis])
        set_log_scale(ax, "x")
    losses = np.concatenate([fit.law.losses for fit in fits])
    axes[0].set_ylim(losses.min() / 1.15, losses.max() * 1.15)
    set_log_scale(axes[0], "y")
    return figure, "Power laws fitted to each size's mean loss, with 95% bands."
