"""Print tables and lists to a terminal or a pipe, without interpreting markup."""

from collections.abc import Iterable

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from archlab.studies.reports.tables import ReportTable

COLUMN_GAP = 2
LABELS_WIDTH = 40


def show_table(table: ReportTable) -> None:
    """Print `table`. Columns that do not fit move to a table below, so no number is truncated."""
    widths = [
        max(map(cell_len, [*heading.split(), *cells]))
        for heading, *cells in zip(table.headings, *table.rows, strict=True)
    ]
    labels, terminal_width = list(range(table.labels)), Console().width

    def compute_width(columns: list[int]) -> int:
        return sum(widths[column] + COLUMN_GAP for column in columns) - COLUMN_GAP

    if compute_width(list(range(len(widths)))) > terminal_width:
        for column in labels:
            widths[column] = min(widths[column], LABELS_WIDTH // len(labels))
    column_groups = [[*labels]]
    for column in range(table.labels, len(widths)):
        if (
            column_groups[-1] != labels
            and compute_width([*column_groups[-1], column]) > terminal_width
        ):
            column_groups.append([*labels])
        column_groups[-1].append(column)
    console = Console(width=max(terminal_width, *map(compute_width, column_groups)))
    if table.title:
        console.print(Text(f"\n{table.title}", "bold"))
    for column_group in column_groups:
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for c in column_group:
            grid.add_column(
                Text(table.headings[c]),
                width=widths[c],
                justify="left" if c in labels else "right",
                overflow="fold",
            )
        for r, row in enumerate(table.rows):
            grid.add_row(
                *(Text(row[c], "bold" if (r, c) in table.bold else "") for c in column_group)
            )
        console.print("", grid)
    if table.caption:
        console.print(Text(table.caption.strip(), "dim"))


def show_lines(title: str, lines: Iterable[str]) -> None:
    """Print any `lines` as a list under `title`, unwrapped for copying and grep."""
    if items := [f"- {line}" for line in lines]:
        Console().print(Text.assemble((f"\n{title}\n", "bold"), "\n".join(items)), soft_wrap=True)
