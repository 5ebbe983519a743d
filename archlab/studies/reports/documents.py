"""Render a report's files. Each format escapes every value that its template inserts."""

import base64
import io
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import numpy as np

from archlab.evaluation.metrics import METRIC_COLUMNS, UnicodeWordTokenizer
from archlab.runs.outputs import OutputDirectory
from archlab.studies.reports import canvas, figures, serving, tables, verdicts
from archlab.studies.reports.cells import HEADINGS, METRICS
from archlab.studies.reports.comparison import Comparison
from archlab.studies.reports.escaping import escape_latex, escape_markdown, format_csv
from archlab.studies.reports.marks import select_plotted_arms
from archlab.studies.reports.runs import Arm, group_comparable, sanitize_text
from archlab.studies.reports.tables import ReportTable

EXAMPLE_COUNT = 12
MAX_EXAMPLE_CHARS = 1000
REPORT_FILES = (
    *("report.html", "report.md", "report.tex"),
    *("report.csv", "report-runs.csv", "report-differences.csv"),
)


@dataclass(frozen=True)
class ReportDocument:
    comparison: Comparison
    title: str
    sections: dict[str, list[str]]
    tables: list[ReportTable]

    @classmethod
    def from_comparison(cls, comparison: Comparison) -> "ReportDocument":
        study = comparison.study
        sections = {
            "Verdicts": list(verdicts.verdicts(comparison)),
            "Runs without scores": list(verdicts.describe_failures(study.arms)),
            "Caveats": [*verdicts.caveats(study), *serving.iterate_caveats(study.arms)],
        }
        sections = {title: lines for title, lines in sections.items() if lines}
        report_tables = tables.build_results(comparison)
        report_tables[1:1] = serving.build_tables(comparison)
        return cls(comparison, study.name or "Comparison", sections, report_tables)


def write_report(document: ReportDocument, out: Path, back_up_conflicts: bool = False) -> None:
    """Write `document` to `out`. Render first, so that a corrupt run leaves no partial report."""
    files, directory = render_files(document), OutputDirectory(out, "report")
    if not back_up_conflicts:
        directory.check_files(files)
    directory.write_files(files)


def render_files(document: ReportDocument) -> dict[str, bytes]:
    """Return the contents of the report's files, by relative path."""
    comparison = document.comparison
    images, captions = _render_figures(comparison)
    runs = [run for arm in comparison.study.arms for run in arm.finished]
    signatures = {
        f"{METRICS[name]}: {sanitize_text(signature)}"
        for run in runs
        for name in METRIC_COLUMNS
        if (signature := run.result.get(f"test.signatures.{name}"))
    }
    context = {
        **vars(document),
        "question": comparison.study.question,
        "signatures": sorted(signatures),
        "captions": captions,
        "svgs": {name: base64.b64encode(images[f"{name}.svg"]).decode() for name in captions},
        "outputs": _sample_outputs(comparison),
    }
    files = {
        "report-runs.csv": _render_runs_csv(comparison.study.arms),
        "report-differences.csv": _render_differences_csv(comparison),
        "report.html": _render_template("report.html.jinja", context, autoescape=True),
        "report.md": _render_template("report.md.jinja", context, escape_markdown),
        "report.tex": _render_template("report.tex.jinja", context, escape_latex),
        "report.csv": format_csv(comparison.columns, comparison.rows),
    }
    return {f"figures/{name}": image for name, image in images.items()} | {
        name: text.encode() for name, text in files.items()
    }


def list_file_names() -> list[str]:
    """Return the relative path of every file that a report may have."""
    groups = ["", *(f"-{number}" for number in range(2, figures.MAX_GROUPS + 1))]
    images = itertools.product(figures.KINDS, groups, ("pdf", "svg"))
    return [*REPORT_FILES, *(f"figures/{kind}{group}.{suffix}" for kind, group, suffix in images)]


def _render_template(
    name: str, context: dict[str, Any], escape: Callable | None = None, autoescape: bool = False
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("archlab.studies.reports"),
        autoescape=autoescape,
        finalize=escape,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(context)


def _render_figures(comparison: Comparison) -> tuple[dict[str, bytes], dict[str, str]]:
    images, captions = {}, {}
    with matplotlib.style.context(["default", canvas.STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for plot in figures.iterate_plots(comparison):
            captions[plot.name] = plot.caption
            for suffix, date in (("svg", "Date"), ("pdf", "CreationDate")):
                plot.figure.savefig(out := io.BytesIO(), format=suffix, metadata={date: None})
                plot.figure.set_layout_engine("none")  # reuse the layout for the next format
                images[f"{plot.name}.{suffix}"] = out.getvalue()
    return images, captions


def _sample_outputs(comparison: Comparison) -> dict[str, Any] | None:
    """Return random test examples, with each arm's output for its first seed."""
    if not (groups := group_comparable(comparison.study.arms, "exact_match")):
        return None
    arms, note = select_plotted_arms(max(groups, key=len))
    test_examples = arms[0].finished[0].read_examples(["source", "references"])
    indices = np.sort(np.random.default_rng(0).permutation(len(test_examples))[:EXAMPLE_COUNT])
    examples = test_examples.take(indices).to_pylist()
    for arm in arms:
        outputs = arm.finished[0].read_examples(["hypothesis", "exact_match"])
        if len(outputs) != len(test_examples):
            return None
        for example, output in zip(examples, outputs.take(indices).to_pylist(), strict=True):
            segments = _mark_novel_words(
                output["hypothesis"][:MAX_EXAMPLE_CHARS], example["references"]
            )
            example.setdefault("arms", []).append((arm.name, output["exact_match"], segments))
    return {
        "examples": zip(indices + 1, examples, strict=True),
        "note": note,
        "most": MAX_EXAMPLE_CHARS,
    }


def _mark_novel_words(hypothesis: str, references: list[str]) -> list[tuple[str, bool]]:
    """Split `hypothesis` into segments, each with whether it is a word absent from `references`."""
    reference_words = set(UnicodeWordTokenizer().tokenize(" ".join(references)))
    segments = UnicodeWordTokenizer.word_pattern.split(hypothesis)
    return [
        (segment, i % 2 == 1 and segment.lower() not in reference_words)
        for i, segment in enumerate(segments)
    ]


def _render_runs_csv(arms: list[Arm]) -> str:
    keys = [*HEADINGS, "serving.other_cores"]
    rows = [
        [
            arm.name,
            run.seed,
            run.state,
            sanitize_text(run.folder),
            *map(run.get_number, keys),
            serving.format_setup(run),
        ]
        for arm in arms
        for run in arm.runs
    ]
    return format_csv(["arm", "seed", "status", "folder", *keys, "serving.setup"], rows)


def _render_differences_csv(comparison: Comparison) -> str:
    columns = ["metric", "a", "b", "difference", "low", "high", "p_holm", "detectable", "winner"]
    rows = [
        [
            *(comparison.metric, d.first.name, d.second.name),
            *(d.estimate.value, *d.estimate.interval, d.p, d.detectable_effect),
            d.winner.name if d.winner else None,
        ]
        for d in comparison.differences
    ]
    return format_csv(columns, rows)
