"""Plotting helpers for scores: axis labels, error bars and the range over seeds."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from archlab.studies.reports.canvas import MAX_PLOTTED_ARMS, get_style
from archlab.studies.reports.cells import FRACTIONS, METRICS, get_display_scale
from archlab.studies.reports.runs import LOSSES, Arm, select_loss_metric
from archlab.studies.reports.statistics import Estimate


def select_plotted_arms(arms: list[Arm]) -> tuple[list[Arm], str]:
    """Return at most `MAX_PLOTTED_ARMS` arms, the best on validation, and a note on any omitted."""
    if len(arms) <= MAX_PLOTTED_ARMS:
        return arms, ""
    loss = "val.log_rank" if select_loss_metric(arms) == "log_rank" else "val.bits_per_byte"
    best = sorted(arms, key=lambda arm: arm.get_mean(loss) or 0)[:MAX_PLOTTED_ARMS]
    note = (
        f" Only the {MAX_PLOTTED_ARMS} of {len(arms)} arms that did best on validation are shown."
    )
    return [arm for arm in arms if arm in best], note


CaptionedFigure = tuple[Figure, str] | None


def format_score_label(metric: str) -> str:
    suffix = " (%)" if metric in FRACTIONS else " ↓" * (metric in LOSSES)
    return f"Test {METRICS[metric]}{suffix}"


def get_error_bar(estimate: Estimate, metric: str) -> tuple[float, float | None]:
    error = estimate.get_margin() * get_display_scale(metric) if estimate.noise else None
    return estimate.value * get_display_scale(metric), error


def plot_seed_range(
    ax: Axes, x: np.ndarray, seeds: np.ndarray, style_index: int, **options: Any
) -> None:
    [line] = ax.plot(x, seeds.mean(0), **get_style(style_index), **options)
    ax.fill_between(x, seeds.min(0), seeds.max(0), color=line.get_color(), alpha=0.12, lw=0)


def plot_interval(ax: Axes, row: int, estimate: Estimate, metric: str, **style: Any) -> None:
    x, error = get_error_bar(estimate, metric)
    ax.errorbar(x, row, xerr=error, marker="o", markersize=5, **style)
