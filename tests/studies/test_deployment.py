"""Studies that compress and time their arms."""

import json

import pytest
import small

from archlab.deploy import serving
from archlab.deploy.pruning import Prune
from archlab.errors import ExecutionError, InvalidInputError
from archlab.launch.launcher import Launcher
from archlab.studies.planning import plan, preview, spec
from archlab.studies.planning.study import Study
from archlab.studies.reports.arms import find
from archlab.studies.reports.runs import find_source_arms

ARMS = f"base: {' '.join(small.RUN)} trainer.max_steps=4\n".replace("trainer.max_steps=12 ", "")
ARMS += "arms: {one: arch=prefix}\nseeds: 2\n"
CHAINED_PRUNING = """
tune: {lr: [0.001, 0.01], widen: 0}
timed: {examples: 2, batch: 1}
compress:
  prune: {method.by: magnitude, method.heads: 0}
  again: {method: prune, method.by: magnitude, method.heads: 0, after: prune}
"""


class InProcessLauncher(Launcher):
    def launch_jobs(self, jobs):
        from archlab.training.run import run_job

        for job in jobs:
            run_job(job)
        return {}


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "compose", lambda overrides, _: small.compose_config(*overrides))
    monkeypatch.setattr(Study, "write_report", lambda *_: None)
    monkeypatch.setattr(preview, "show_estimate", lambda *_: None)
    monkeypatch.setattr(serving, "MIN_THROUGHPUT_SECONDS", 1e-9)
    monkeypatch.setattr(serving, "BATCHES_PER_PASS", 1)

    def study(text, timed=None):
        (tmp_path / "mine.yaml").write_text(ARMS + text)
        study_spec = spec.read(tmp_path / "mine.yaml", timed=timed)
        return Study(study_spec, tmp_path / "out", [], lambda _: InProcessLauncher())

    return study


def test_study_compresses_tuned_runs_then_benchmarks_and_resumes(study, tmp_path, capsys):
    out, original_call = tmp_path / "out", Prune.__call__
    study(CHAINED_PRUNING).show_preview()
    stdout = capsys.readouterr().out
    assert "4 runs to compress (prune, again)" in stdout and "6 runs to time" in stdout
    assert not out.exists()

    def fail_on_first_seed(self, original, work_directory):
        if original.config["seed"] == 0:
            raise OSError("No space left")
        return original_call(self, original, work_directory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Prune, "__call__", fail_on_first_seed)
        with pytest.raises(ExecutionError, match="one prune seed=0: No space left"):
            study(CHAINED_PRUNING, timed="false").run()
    assert [arm.exclusions for arm in find([out]).arms] == ["", "1 failed", "1 failed"]
    assert not list(out.rglob("serving.json"))

    study(CHAINED_PRUNING).run()
    trained, pruned, pruned_twice = arms = find([out]).arms
    assert [arm.name for arm in arms] == ["one", "one prune", "one again"]
    assert find_source_arms(arms) == {pruned: trained, pruned_twice: pruned}
    assert [len(arm.tuning) for arm in arms] == [2, 0, 0] and len({arm.lr for arm in arms}) == 1
    assert (
        trained.get_mean("parameters")
        > pruned.get_mean("parameters")
        > pruned_twice.get_mean("parameters")
    )
    assert all(len(arm.finished) == 2 and arm.get_mean("serving.examples") == 2 for arm in arms)
    assert len(list(out.glob("runs/*"))) == 3 + 4  # only the best rate's runs are compressed

    for path in out.rglob("serving.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"device": "elsewhere", "threads": 9})
        )
    mtimes = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/[!.]*")}
    (resumed := study(CHAINED_PRUNING)).run()
    assert {path: path.stat().st_mtime_ns for path in mtimes} == mtimes
    path.unlink()  # a time from this machine would not be comparable with the others
    assert len(resumed.deployment.list_untimed_runs()) == 6


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("compress: [prume]", "Did you mean prune"),
        ("compress: {prune: {method.heads: 0.9}}", "In the arm one prune: method.heads=0.9"),
        ("compress: {prune: {after: later}}", "listed before it"),
        ("compress: {prune: , same: {method: prune}}", "are the same"),
        ("compress: {int8: , prune: {after: int8}}", "quantising comes last"),
        ("cross: {method: [int8, int4]}", "compress: "),
        ("timed: {threads: 0}", "must be at least 1"),
        ("timed: {device: tpu}", "timed.device=tpu"),
    ],
)
def test_invalid_deployment_raises_before_training(study, tmp_path, text, words):
    with pytest.raises(InvalidInputError, match=words):
        study(text)
    assert not (tmp_path / "out").exists()
