"""Commands in real processes, on a copy of archlab's source that is edited."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import small

from archlab.config.composition import CONF, PACKAGE_DIRECTORY
from archlab.runs.storage import read_result
from archlab.studies.reports.arms import find

pytestmark = pytest.mark.processes

RELEASED = Path(__file__).parents[1] / "released/0.3.1"
ATTENTION = "archlab/model/attention.py"
EDIT = "return self.out(y.flatten(1))", "return self.out(1.1 * y.flatten(1))"
REFACTORING = "return self.out(y.flatten(1))", "return self.out(y.flatten(start_dim=1))"
STUDY = "study", "study=mine.yaml", "out=out"
# A logger that edits files when the first run ends. It is given the edits as JSON.
EDITOR = """\
import json, os, pathlib
from archlab.training.logger import Logger

class Editor(Logger):
    def finish(self, result):
        for name, old, new in json.loads(os.environ["EDITS"]):
            path = pathlib.Path(name)
            path.write_text(path.read_text().replace(old, new))
"""


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(
        PACKAGE_DIRECTORY, tmp_path / "archlab", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copytree(CONF, tmp_path / "conf")
    (tmp_path / "mine.yaml").write_text(f"base: {' '.join(small.RUN)}\narms: [arch=prefix]")
    return tmp_path


def run_command(checkout, *arguments, code=0, **variables):
    environment = os.environ | {"PYTHONPATH": str(checkout), **variables}
    done = small.run_command(*arguments, cwd=checkout, env=environment)
    assert done.returncode == code, done.stderr
    return done.stderr


def edit_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def list_runs(checkout):
    [arm] = json.loads((checkout / "out/study.json").read_text())["arms"]
    return [checkout / "out" / entry["run"] for entry in arm["runs"]]


def test_refactoring_keeps_runs_and_edit_replaces_them(checkout):
    run_command(checkout, *STUDY, "seeds=1")
    [first] = list_runs(checkout)
    edit_file(checkout / ATTENTION, *REFACTORING)
    assert "It passes their checks" in run_command(checkout, *STUDY, "seeds=2")
    old = list_runs(checkout)
    assert old[0] == first and list(pd.read_csv(checkout / "out/report.csv").seeds) == [2]

    edit_file(checkout / ATTENTION, REFACTORING[1], EDIT[1])
    assert "the code of archlab.model.attention (" in run_command(checkout, *STUDY, "seeds=3")
    assert set(old).isdisjoint(list_runs(checkout))
    assert list(pd.read_csv(checkout / "out/report.csv").seeds) == [3]
    assert "archlab.model.attention" in run_command(checkout, "evaluate", f"run={first}", code=2)
    run_command(checkout, "report", "out/runs", "out=all")
    assert sorted(pd.read_csv(checkout / "all/report.csv").seeds) == [2, 3]


@pytest.mark.parametrize(
    "edit",
    [
        (
            "archlab.evaluation.scoring",
            "split.target_bytes[:limit]",
            "split.target_bytes[:limit] + 1",
        ),
        ("archlab.training.averaging", "1 / count", "0.9"),
        ("archlab.decoding.beam", "** float(self.", "** float(0.6 * self."),
    ],
    ids=lambda edit: edit[0],
)
def test_seeds_before_and_after_an_edit_are_not_pooled(checkout, call, edit):
    overrides = *small.RUN, "decode=beam", "validation.average=2"
    assert call("train", *overrides, f"out={checkout}/runs/before")[0] == 0
    edit_file(checkout / f"{edit[0].replace('.', '/')}.py", *edit[1:])
    run_command(checkout, "train", *overrides, "seed=1", "out=runs/after")
    first, _ = find([checkout / "runs"]).arms
    assert f"differ in the code of {edit[0]} (" in first.notes[0]


@pytest.mark.parametrize("name", ["runs/prefix", "interrupted"])
def test_edit_is_detected_in_released_run(checkout, name):
    shutil.copytree(RELEASED / name, checkout / "run")
    shutil.copy(RELEASED / "pairs.csv", checkout)
    edit_file(checkout / ATTENTION, *EDIT)
    assert "What differs: the code (" in run_command(checkout, "train", "resume=run", code=2)


def test_study_keeps_code_and_data_that_it_began_with(checkout):
    (checkout / "editor.py").write_text(EDITOR)
    variant = "from archlab.model.ffn import Relu\nclass Mine(Relu):\n    def activate(self, x):\n"
    (checkout / "variant.py").write_text(f"{variant}        return x.relu()")
    (checkout / "pairs.csv").write_text("x,y\n" + "".join(f"a{n},b{n}\n" for n in range(60)))
    base = [*small.RUN[3:], "data=table data.train=pairs.csv data.source=x data.target=y"]
    base += ["ffn._target_=variant.Mine", "stack=reversible"]
    (checkout / "mine.yaml").write_text(f"base: {' '.join(base)}\narms: [arch=prefix]\nseeds: 2")
    run_command(checkout, "study", "study=mine.yaml", "out=unedited")
    edits = [
        (ATTENTION, *EDIT),
        ("archlab/model/reversible.py", "class Reversible", "raise SystemExit\nclass Reversible"),
        ("variant.py", "relu", "tanh"),
        ("pairs.csv", "a1,", "a1 a2,"),
    ]
    run_command(checkout, *STUDY, "logger._target_=editor.Editor", EDITS=json.dumps(edits))
    assert "tanh" in (checkout / "variant.py").read_text()
    for run in list_runs(checkout):
        assert (
            read_result(run)["test"] == read_result(checkout / "unedited/runs" / run.name)["test"]
        )
