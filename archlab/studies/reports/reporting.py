"""Entry points for comparing runs: a table on the terminal, or the full report."""

from pathlib import Path
from typing import TYPE_CHECKING

from archlab.errors import InvalidInputError
from archlab.runs.outputs import OutputDirectory
from archlab.studies.reports import serving, tables, verdicts
from archlab.studies.reports.arms import find
from archlab.studies.reports.terminal import show_lines, show_table

if TYPE_CHECKING:
    from archlab.studies.reports.comparison import Comparison

MAX_SECTION_LINES = 20


def print_table(folders: list[Path]) -> None:
    """Print each arm's means, and list the runs without scores. Writes nothing.

    A directory without a run, as left by a job with invalid input, is listed and skipped.
    """
    empty = [f for f in folders if not any(f.rglob("result.json"))]
    arms = find([directory for directory in folders if directory not in empty]).arms
    if arms:
        show_table(tables.build_summary(arms))
    missing = [f"{directory} holds no run." for directory in empty]
    show_lines("Runs without scores", [*verdicts.describe_failures(arms), *missing])
    unranked = [
        line
        for loss in ("bits_per_byte", "log_rank")
        for line in verdicts.explain_unranked(arms, loss)
    ]
    show_lines(
        "Caveats", [*unranked, *verdicts.list_version_caveats(arms), *verdicts.format_notes(arms)]
    )


def print_serving_table(directories: list[Path]) -> None:
    """Print each arm's score beside its size and speed. Writes nothing."""
    from archlab.studies.reports.comparison import compare

    comparison = compare(find(directories))
    for table in serving.build_tables(comparison):
        show_table(table)
    show_lines("Caveats", serving.iterate_caveats(comparison.study.arms))


def check_report_directory(out: Path) -> None:
    """Raise `InvalidInputError` if any report could conflict with a file in `out`."""
    from archlab.studies.reports import documents

    OutputDirectory(out, "report").check_files(documents.list_file_names())


def report(
    folders: list[Path],
    out: Path,
    metric: str | None = None,
    baseline: str | None = None,
    *,
    back_up_conflicts: bool = False,
) -> "Comparison":
    """Compare the runs below `folders`, write the report into `out` and print a summary.

    A conflicting file in `out` raises `InvalidInputError`. A caller that ran
    `check_report_directory` before a long job sets `back_up_conflicts`, which moves such a file to
    a backup directory instead.
    """
    # scipy and matplotlib take a second to import, and `print_table` does not need them.
    from archlab.studies.reports import documents
    from archlab.studies.reports.comparison import compare

    comparison = compare(find(folders), metric, baseline)
    document = documents.ReportDocument.from_comparison(comparison)
    try:
        documents.write_report(document, out, back_up_conflicts)
    except OSError as error:
        raise InvalidInputError(
            f"Cannot write {error.filename}: {error.strerror}. Try out=DIR."
        ) from error
    for table in document.tables:
        if table.title in ("Results", "Serving cost", "Beyond the training length", "Scaling laws"):
            show_table(table)
    for title, lines in document.sections.items():
        if len(lines) > MAX_SECTION_LINES:
            lines = [*lines[:10], f"({len(lines) - 11} more are in the report.)", lines[-1]]
        show_lines(title, lines)
    print(f"\nWrote {out / 'report.html'}, with .md, .tex, .csv and figures/ beside it.")
    return comparison
