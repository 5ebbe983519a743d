"""The style and layouts of all figures: a paper's text width, and legible in greyscale."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

STYLE: Any = {
    "font.family": ["sans-serif"],
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "legend.frameon": False,
    "text.parse_math": False,  # a $ in an arm's name is literal
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "archlab",
}
WIDTH = 6.75
# Okabe and Ito's colours, then Tol's: both palettes are colour-blind safe.
COLOURS = "0072B2 D55E00 009E73 CC79A7 E69F00 56B4E9 000000 882255 999933 332288 44AA99 888888"
MARKERS = "os^DvPX<>ph*"
LINE_STYLES = ("-", "--", "-.", ":")
MAX_PLOTTED_ARMS = len(MARKERS)


def get_style(index: int, lines: bool = True) -> dict[str, Any]:
    line_style = LINE_STYLES[index % len(LINE_STYLES)] if lines else ""
    return {
        "color": f"#{COLOURS.split()[index]}",
        "marker": MARKERS[index],
        "linestyle": line_style,
    }


def _wrap_label(name: str) -> str:
    return textwrap.fill(name, 50, max_lines=3, placeholder="…")


def create_forest_plot(names: Sequence[str], xlabel: str) -> tuple[Figure, Axes]:
    labels = [_wrap_label(name) for name in names]
    row_height = 0.1 + 0.14 * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(WIDTH, 0.7 + row_height * len(names)), layout="constrained")
    ax = figure.subplots()
    ax.set_yticks(range(len(names)), labels)
    ax.set(xlabel=xlabel, ylim=(len(names) - 0.4, -0.6))
    ax.grid(False, axis="y")
    return figure, ax


def create_panels(
    count: int, ylabel: str, names: Sequence[str], lines: bool = True, styles: Sequence[Any] = ()
) -> tuple[Figure, list[Axes]]:
    """Create `count` panels that share a y-axis, up to three per row, above one legend."""
    labels = [_wrap_label(name) for name in names]
    legend_columns = max(
        90 // (max(len(line) for text in labels for line in text.split("\n")) + 7), 1
    )
    legend_lines = math.ceil(len(names) / legend_columns) * max(
        text.count("\n") + 1 for text in labels
    )
    column_count = 2 if count == 4 else min(count, 3)
    row_count = math.ceil(count / column_count)
    height = row_count * (2.1 if count > 1 else 2.6) + 0.18 * legend_lines + 0.1
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
    for ax in grid[:, 0]:
        ax.set_ylabel(ylabel)
    for ax in grid.flat[count:]:
        ax.remove()
    handles = [
        Line2D([], [], **style)
        for style in styles or [get_style(i, lines) for i in range(len(names))]
    ]
    figure.legend(
        handles, labels, loc="outside lower center", ncols=legend_columns, handlelength=2.8
    )
    return figure, list(grid.flat[:count])


def format_cost_axis(ax: Axes, label: str, amounts: Sequence[float]) -> None:
    """Start the x-axis at 0, so that matched arms coincide. Use a log scale for a wide range."""
    ax.set_xlabel(label)
    if is_wide_range(amounts):
        set_log_scale(ax, "x")
    else:
        ax.set_xlim(0, 1.08 * max(amounts, default=1) or 1)
        ax.xaxis.set(major_locator=ticker.MaxNLocator(4), major_formatter=_format_tick)


def is_wide_range(values: Sequence[float]) -> bool:
    return len(values) > 0 and 0 < 8 * min(values) < max(values) < math.inf


def set_log_scale(ax: Axes, axis_name: str) -> None:
    ax.set(**{f"{axis_name}scale": "log"})
    axis = getattr(ax, f"{axis_name}axis")
    low, high = axis.get_view_interval()
    steps = (1, 2, 5) if high < 30 * low else (1, 3) if high < 200 * low else (1,)
    locator = ticker.MaxNLocator(5) if high < 4 * low else ticker.LogLocator(subs=steps, numticks=6)
    axis.set(
        major_locator=locator, major_formatter=_format_tick, minor_locator=ticker.NullLocator()
    )


def _format_tick(value: float, _: object) -> str:
    return f"{value:g}" if value < 1000 else ticker.EngFormatter(sep="").format_eng(value)
