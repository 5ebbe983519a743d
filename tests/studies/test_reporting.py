import base64
import csv
import html
import io
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet
import pytest
from markdown_it import MarkdownIt
from synthetic import edit_json, write_arm, write_run, write_study

from archlab import report as command
from archlab.errors import InvalidInputError
from archlab.studies.reports import cells
from archlab.studies.reports.escaping import escape_latex, escape_markdown, format_csv
from archlab.studies.reports.reporting import print_table, report

MARKUP_STRINGS = [
    '=HYPERLINK("x","y")',
    "<script>alert(1)</script>&amp;",
    r"[red]a|b[/x] *c* `d` ![e](f) :smile:",
    r"_$\nope{$ \input{none} 5% #1 ^~ --",
]
needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Report a study whose names, question and examples contain the markup of every format."""
    directory, text = tmp_path_factory.mktemp("study"), " ".join(MARKUP_STRINGS)
    skills = dict(zip([*MARKUP_STRINGS, "中文\x1b[2J\nü"], (0.98, 0.2, 0.2, 0.3, 0.3), strict=True))
    write_study(directory, skills, question=text, text=f" {text}", examples=20)
    edit_json(directory / "runs/arm1/seed=2/result.json", status="failed", message=text + "\x1b[2J")
    with redirect_stdout(io.StringIO()) as stdout:
        report([directory], directory / "out")
    return directory / "out", stdout.getvalue()


def test_html_is_self_contained_and_escaped(hostile):
    page = (hostile[0] / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and not re.search(r"(src|href)=\"(?!data:)|url\(", page)
    cells = [html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)</td>", page)]
    assert set(MARKUP_STRINGS) <= set(cells)
    assert "<mark>Katze</mark>" in page and "seed 2: failed" in page
    images = [base64.b64decode(data) for data in re.findall(r'base64,([^"]+)', page)]
    assert len(images) == 6
    for image in images:
        texts = " ".join(" ".join(ElementTree.fromstring(image).itertext()).split())
        assert all(name in texts for name in MARKUP_STRINGS)


def test_figures_are_written_as_pdf_and_svg(hostile):
    names = ("scores", "differences", "curves", "cost", "learning-rates", "lengths")
    files = {path.name: path.read_bytes() for path in (hostile[0] / "figures").iterdir()}
    assert set(files) == {f"{name}.{suffix}" for name in names for suffix in ("pdf", "svg")}
    assert files["cost.pdf"].startswith(b"%PDF") and b"/Type3" not in files["cost.pdf"]


def test_markdown_cells_are_escaped(hostile):
    page = MarkdownIt().enable("table").render((hostile[0] / "report.md").read_text("utf-8"))
    assert set(MARKUP_STRINGS) <= {
        html.unescape(cell) for cell in re.findall(r"<td>([^<]*)</td>", page)
    }
    assert not re.search("<script|<em|<code", page) and page.count("<img") == 6


@pytest.mark.parametrize(
    "text",
    [
        "1. a",
        "12)",
        "- a",
        "--",
        "# a",
        "> a",
        "~~a~~",
        "a\\",
        "<http://a.b>",
        "<1@a.b>",
        "__a_b__",
    ],
)
def test_markdown_list_items_are_escaped(text):
    page = MarkdownIt().enable("strikethrough").render(f"- {escape_markdown(text)}")
    assert page == f"<ul>\n<li>{html.escape(text)}</li>\n</ul>\n"


def test_markdown_leaves_plain_text_unescaped():
    text = "+1.51 with max_steps=248. It has p < 0.001, or <0.001."
    assert escape_markdown(text) == text


def test_csv_escapes_formulas_but_not_numbers(hostile):
    assert format_csv(["a"], [["+1", "-1", "@a", -1.5]]).split()[1] == "'+1,'-1,'@a,-1.5"
    for name in ("report.csv", "report-runs.csv", "report-differences.csv"):
        rows = csv.reader((hostile[0] / name).read_text("utf-8").splitlines())
        cells = {cell for row in rows for cell in row}
        assert {f"'{MARKUP_STRINGS[0]}", *MARKUP_STRINGS[1:]} <= cells and MARKUP_STRINGS[
            0
        ] not in cells


def test_terminal_prints_markup_literally_without_control_codes(hostile):
    assert all(name in hostile[1] for name in MARKUP_STRINGS) and "\x1b" not in hostile[1]


@needs_latex
def test_latex_compiles_with_every_character(hostile, tmp_path):
    characters = " ".join(filter(str.isprintable, map(chr, range(0x300))))
    source = (hostile[0] / "report.tex").read_text("utf-8")
    assert r"\toprule" in source and r"\input{" not in source
    source = source.replace(r"\end{document}", escape_latex(characters) + "\n\\end{document}")
    (tmp_path / "report.tex").write_text(source, "utf-8")
    arguments = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "report.tex"]
    process = subprocess.run(arguments, cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stdout[-1000:]


@pytest.mark.parametrize("columns", [80, 40, 10])
def test_print_table_never_truncates_numbers_and_lists_failures(
    tmp_path, capsys, monkeypatch, columns
):
    monkeypatch.setenv("COLUMNS", str(columns))
    write_arm(tmp_path / "a", {"arch": "decoder-only"}, seeds=[0, 1], skill=1, examples=5)
    print_table([tmp_path / "a"])
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split()[1:] for line in lines if line.startswith("decoder-only")]
    cells = [cell for row in rows for cell in row]
    assert cells[:5] == ["2", "1.00M", "6.00T", "50.0s", "20.0k"] and cells[6:] == ["100.0"] * 3
    assert max(map(len, lines)) <= max(columns, 22) and (len(rows) == 1) == (columns == 80)

    write_run(tmp_path / "b", status="diverged", result={"message": "NaN at step 3."})
    print_table([tmp_path / "a", tmp_path / "b", tmp_path / "never"])
    stdout = capsys.readouterr().out
    assert f"prefix, seed 0: diverged ({tmp_path / 'b'}). NaN at step 3." in stdout
    assert "never holds no run" in stdout


@pytest.mark.parametrize(
    ("value", "shown"), [(0, "0"), (999.6, "1.00k"), (9_412_000, "9.41M"), (1.234e14, "123T")]
)
def test_format_quantity(value, shown):
    assert cells.format_quantity(value) == shown


def test_small_score_is_not_rounded_to_zero():
    assert cells.format_score("nll", 0.00003) == "0.00003"
    assert [cells.format_score("bleu", value) for value in (0.04, 0.096)] == ["0.04", "0.1"]


def drop_first_example(run):
    table = pyarrow.parquet.read_table(run / "test.parquet")
    pyarrow.parquet.write_table(table.slice(1), run / "test.parquet")


@pytest.mark.parametrize(
    ("damage", "file"),
    [
        (lambda run: (run / "result.json").unlink(), "result.json"),
        (lambda run: (run / "result.json").write_text('{"accuracy": 1}'), "result.json"),
        (lambda run: edit_json(run / "result.json", parameters=None), "result.json"),
        (lambda run: edit_json(run / "result.json", train_flops="many"), "result.json"),
        (lambda run: edit_json(run / "result.json", notes=3), "result.json"),
        (lambda run: (run / "config.yaml").write_text("!!python/name:os.getcwd"), "config.yaml"),
        (lambda run: (run / "test.parquet").unlink(), "test.parquet"),
        (lambda run: (run / "test.parquet").write_text("PAR1"), "test.parquet"),
        (drop_first_example, "test.parquet"),
        (lambda run: (run / "metrics.csv").write_text("a,b\n1,2\n"), "metrics.csv"),
    ],
)
def test_corrupt_run_error_names_file_and_writes_nothing(tmp_path, damage, file):
    damage(write_run(tmp_path / "run", examples=5))
    with pytest.raises(InvalidInputError, match=f"{tmp_path / 'run'}.*{file}"):
        report([tmp_path], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_size_and_lr_sweep_plots_both_and_removes_stale_figures(tmp_path):
    for width in (1, 2, 4):
        skill, keys = np.exp(-(width**-0.3)), {"size.width": width}
        options = {"skill": skill, "parameters": 1000 * width**2, "generates": False}
        write_run(tmp_path / "runs" / f"{width}", keys, **options)
        write_run(tmp_path / "lost" / f"{width}", keys | {"optim.lr": 1}, status="diverged")
    report([tmp_path], tmp_path)
    assert {"scaling", "learning-rates"} <= {path.stem for path in tmp_path.glob("figures/*")}
    assert "## Scaling laws" in (tmp_path / "report.md").read_text("utf-8")
    (tmp_path / "figures/differences.pdf").touch()  # a user file: the report did not write it
    report([tmp_path / "lost"], tmp_path)
    assert [path.name for path in tmp_path.glob("figures/*")] == ["differences.pdf"]
    assert "No run has finished" in (tmp_path / "report.md").read_text("utf-8")


def test_report_does_not_overwrite_user_file(tmp_path):
    write_run(tmp_path / "run", status="diverged")
    (tmp_path / "report.tex").write_text("mine")
    with pytest.raises(InvalidInputError, match=r"report\.tex is not from archlab"):
        report([tmp_path], tmp_path)
    assert [path.read_text() for path in tmp_path.glob("report*")] == ["mine"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the directories"),
        (["a=b", "metrc=nll"], "metric?"),
        (["a=b", "metric=blue"], "bleu?"),
    ],
)
def test_report_command_rejects_invalid_arguments(tmp_path, monkeypatch, capsys, words, message):
    write_run(tmp_path / "a=b", examples=2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["report", *words])
    with pytest.raises(SystemExit) as exit_info:
        command.main()
    assert exit_info.value.code and message in capsys.readouterr().err


def test_report_avoids_torch_and_print_table_avoids_matplotlib(tmp_path):
    write_run(tmp_path / "run", examples=5)
    script = """
import sys, pathlib
from archlab.report import main
from archlab.studies.reports.reporting import print_table
print_table([pathlib.Path(sys.argv[1])])
assert not {"matplotlib", "scipy", "pandas"} & set(sys.modules)
main()
assert not {"torch", "lightning"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert {f"report.{suffix}" for suffix in ("html", "md", "csv", "tex")} <= {
        p.name for p in tmp_path.iterdir()
    }
