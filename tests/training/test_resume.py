import json
import shutil
import signal

import faults
import pytest
import small

from archlab.errors import ExecutionError, InvalidInputError
from archlab.evaluation import scoring
from archlab.runs.storage import read_result
from archlab.training import checkpoints
from archlab.training import job as jobs
from archlab.training.run import run_job

FSDP = "trainer.strategy=fsdp"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = faults.make_job(tmp_path_factory.mktemp("unbroken"))
    run_job(job)
    return faults.read_outputs(job.directory)


@pytest.mark.parametrize(
    ("world", "variant"),
    [
        *((1, (f"arch={a}", f"optim={o}")) for a in small.ARCHS for o in ("muon", "adamw")),
        (1, ("batch.examples=null", "batch.tokens=150", "batch.accumulate=2")),
        (1, ("validation.average=3",)),
        (2, ("validation.average=3",)),
        (3, ("optim=muon",)),
        (3, ("arch=prefix", "optim=adamw", "batch.accumulate=2")),
        (2, ("arch=decoder-only", FSDP)),
    ],
    ids=str,
)
def test_resumed_run_matches_uninterrupted_run(tmp_path, stop, finish, world, variant):
    uninterrupted, resumed = (
        faults.make_job(tmp_path / name, *variant) for name in ("whole", "broken")
    )
    finish(uninterrupted, world)
    stop(resumed, 7, world)
    assert finish(resumed, world)["resumed_from_step"] == 7
    assert faults.read_outputs(resumed.directory) == faults.read_outputs(uninterrupted.directory)
    assert [int(row["step"]) for row in small.read_metrics(resumed.directory)] == list(range(1, 13))
    assert not checkpoints.list_checkpoints(resumed.directory)


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_resume_across_world_sizes_and_strategies(tmp_path, stop, finish, optim):
    def make_job(name, *overrides):
        return faults.make_job(tmp_path / name, f"optim={optim}", "dropout=0", *overrides)

    finish(make_job("alone"))
    stop(make_job("moved"), 2)
    stop(make_job("moved", FSDP), 5, world=3)
    stop(make_job("moved", "batch.accumulate=2"), 9, world=2)
    finish(make_job("moved", "gradient_checkpointing=1"))
    faults.assert_runs_close(tmp_path / "moved", tmp_path / "alone")


def test_each_signal_saves_checkpoint_and_restores_handlers(tmp_path, stop, unbroken):
    names = "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGTERM"
    before = [signal.signal(signal.Signals[name], signal.default_int_handler) for name in names]
    try:
        for step, name in zip((1, 2, 4, 9, 12), names, strict=True):
            stop(faults.make_job(tmp_path), step, name=name)
    finally:
        after = [signal.signal(signal.Signals[n], h) for n, h in zip(names, before, strict=True)]
    assert after == [signal.default_int_handler] * len(names)
    run_job(faults.make_job(tmp_path))
    assert faults.read_outputs(tmp_path) == unbroken


@pytest.fixture
def probe_without_scoring(monkeypatch):
    """For tests that patch the scoring functions in order to observe training's calls."""
    monkeypatch.setattr("archlab.training.probe.measure_scoring", lambda *_: {})


@pytest.mark.usefixtures("probe_without_scoring")
@pytest.mark.parametrize("name", ["evaluate_likelihood", "evaluate"])
def test_signal_during_evaluation_loses_no_steps(tmp_path, monkeypatch, name):
    job, original = faults.make_job(tmp_path, "validation.every_steps=12"), getattr(scoring, name)
    with monkeypatch.context() as patch:
        patch.setattr(scoring, name, lambda *a: faults.inject_fault("SIGTERM") or original(*a))
        with pytest.raises(ExecutionError, match="SIGTERM"):
            run_job(job)
    # As if this attempt had only scored.
    monkeypatch.setattr("archlab.runtime.hardware.get_peak_memory", lambda _: 1)
    result = run_job(job)
    assert result["resumed_from_step"] == 12 and result["peak_memory_bytes"] > 1


@pytest.mark.usefixtures("probe_without_scoring")
def test_resume_uses_latest_step_and_keeps_best_weights(tmp_path, stop, monkeypatch):
    def compute_increasing_nll(*arguments):
        scored = likelihood(*arguments)
        calls.append(None)
        scored.scores["nll"] += len(calls)
        return scored

    likelihood, calls = scoring.evaluate_likelihood, []
    monkeypatch.setattr(scoring, "evaluate_likelihood", compute_increasing_nll)
    stop(faults.make_job(tmp_path / "broken"), 9)
    result = run_job(faults.make_job(tmp_path / "broken"))
    assert (result["resumed_from_step"], result["best_step"]) == (9, 4)
    calls.clear()
    run_job(faults.make_job(tmp_path / "whole"))
    assert faults.read_outputs(tmp_path / "broken") == faults.read_outputs(tmp_path / "whole")


def test_checkpoints_are_saved_at_time_interval(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", faults.encode_fault("bug", 6))
    with pytest.raises(ZeroDivisionError):
        run_job(faults.make_job(tmp_path, "checkpoint.every_seconds=1e-9"))
    assert [path.name for path in checkpoints.list_checkpoints(tmp_path)] == [
        "step-000000005.ckpt",
        "step-000000004.ckpt",
    ]
    assert "a variant's bug" in read_result(tmp_path)["message"]


CORRUPTIONS = {
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "one bit": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "wrong step": lambda data: data.replace(b'step\\": 7', b'step\\": 8'),
}


@pytest.mark.parametrize("damage", CORRUPTIONS)
def test_resume_skips_corrupt_checkpoint(tmp_path, stop, unbroken, capsys, damage):
    job = faults.make_job(tmp_path, "checkpoint.every_steps=3")
    stop(job, 7)
    newest = checkpoints.list_checkpoints(tmp_path)[0]
    newest.write_bytes(CORRUPTIONS[damage](newest.read_bytes()))
    assert run_job(job)["resumed_from_step"] == 6
    assert f"{newest} is damaged" in capsys.readouterr().err
    assert faults.read_outputs(tmp_path) == unbroken


def test_resume_skips_checkpoint_of_different_run(tmp_path, stop, unbroken, capsys):
    stop(faults.make_job(tmp_path / "other", "seed=1"), 7)
    stop(faults.make_job(tmp_path / "own"), 3)
    shutil.copy(checkpoints.list_checkpoints(tmp_path / "other")[0], tmp_path / "own")
    assert run_job(faults.make_job(tmp_path / "own"))["resumed_from_step"] == 3
    assert "is from a different run" in capsys.readouterr().err
    assert faults.read_outputs(tmp_path / "own") == unbroken


def test_finished_run_is_not_modified(tmp_path):
    def get_modification_times():
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("[!.]*")}

    result, before = run_job(faults.make_job(tmp_path)), get_modification_times()
    assert run_job(faults.make_job(tmp_path, "batch.accumulate=2")).items() >= result.items()
    assert get_modification_times() == before


@pytest.mark.parametrize(
    ("override", "shown"),
    [
        ("optim.lr=0.5", "optim.lr was 0.01, is now 0.5"),
        ("trainer.max_steps=13", "trainer.max_steps was 12, is now 13"),
        ("position=alibi", "What differs: position was rope, is now alibi."),
    ],
)
def test_changed_config_is_rejected_with_diff(tmp_path, stop, override, shown):
    stop(faults.make_job(tmp_path), 1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InvalidInputError) as raised:
        run_job(faults.make_job(tmp_path, override))
    assert shown in str(raised.value)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_changed_data_is_rejected(tmp_path, stop):
    table = tmp_path / "pairs.csv"
    table.write_text("x,y\n" + "".join(f"a{n},b{n}\n" for n in range(60)))
    job = faults.make_job(tmp_path / "run")
    data = small.compose_config(
        "data=table", f"data.train={table}", "data.source=x", "data.target=y"
    )
    job.config["data"] = data["data"]
    stop(job, 1)
    table.write_text(table.read_text().replace("b", "c"))
    with pytest.raises(InvalidInputError, match="What differs: the train data"):
        run_job(job)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes.txt", "mine"),
        ("step-000000001.ckpt", ""),
        ("result.json", "{}"),
        ("result.json", json.dumps({"format": 1, "status": "finished"})),
    ],
)
def test_directory_with_unrelated_files_is_not_overwritten(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInputError, match=tmp_path.name):
        run_job(faults.make_job(tmp_path))
    assert [(p.name, p.read_text()) for p in tmp_path.glob("[!.]*")] == [(name, text)]


def test_locked_directory_rejects_second_process(tmp_path, on):
    with jobs.lock_run_directory(tmp_path):
        errors = on(2)(run_job, faults.make_job(tmp_path))
    assert all("Another process is working in" in str(error) for error in errors)
    assert not list(tmp_path.glob("[!.]*"))


def test_out_of_memory_error_names_keys_that_allow_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", faults.encode_fault("memory", 5))
    with pytest.raises(
        ExecutionError, match=r"Out of memory.*batch\.accumulate.*gradient_checkpointing"
    ):
        run_job(faults.make_job(tmp_path, "checkpoint.every_steps=2"))
    monkeypatch.delenv("FAULT")
    low_memory_overrides = "batch.accumulate=2", "gradient_checkpointing=1", "decode.batch=4"
    assert run_job(faults.make_job(tmp_path, *low_memory_overrides))["resumed_from_step"] == 4


@pytest.mark.parametrize("world", [1, 2])
def test_diverged_run_records_status_and_no_scores(tmp_path, fail, world):
    job = faults.make_job(tmp_path, "optim=adamw", "optim.lr=1e30", "optim.clip=null")
    for _ in range(2):
        assert all("diverged at step" in str(error) for error in fail(job, world))
        result = read_result(tmp_path)
        assert result["status"] == "diverged" and "test" not in result
    assert not (tmp_path / "model.safetensors").exists()
