"""`archlab.compress` and `archlab.speed`, and the directories that they write."""

import json
import os
import shutil
import signal
from dataclasses import dataclass

import pandas as pd
import pytest
import small

import archlab
from archlab.deploy import serving
from archlab.deploy.method import Compressed, Method
from archlab.errors import InvalidInputError
from archlab.runs.storage import WEIGHTS_FILE, read_config, read_result, write_config, write_result

WORDS = "red green blue one two six cat dog".split()  # noqa: SIM905


@dataclass(frozen=True)
class Scaled(Method):
    """Multiplies the weights by `by`, after calling `fault_hook` if that is set."""

    by: float = 1.0
    fault_hook = None

    def __call__(self, original, work):
        if Scaled.fault_hook:
            Scaled.fault_hook()
        return Compressed(original.config, {k: w * self.by for k, w in original.weights().items()})


def write_data(directory):
    for name, rows in (("train", range(100, 400)), ("val", range(20)), ("test", range(20, 40))):
        lines = [" ".join(WORDS[int(digit)] for digit in f"{row:03o}") for row in rows]
        (directory / f"{name}.tsv").write_text("a\tb\n" + "".join(f"{x}\t{x}\n" for x in lines))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    from archlab.training.job import Job
    from archlab.training.run import run_job

    home = tmp_path_factory.mktemp("home")
    write_data(home)
    (home / "method").mkdir()
    (home / "method/scaled.yaml").write_text(f"_target_: {__name__}.Scaled\nby: 1.0\n")
    data = [f"data.{name}={home / name}.tsv" for name in ("train", "val", "test")]
    settings = "data=table", "data.source=a", "data.target=b", "tokenizer=word", *data
    step_overrides = "trainer.max_steps=60", "validation.every_steps=30"
    run_job(
        Job(
            small.compose_config(*small.RUN[3:], *settings, *step_overrides), home / "a run", "test"
        )
    )
    return home


@pytest.fixture
def source(home):
    return home / "a run"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(serving, "MIN_THROUGHPUT_SECONDS", 1e-9)
    monkeypatch.setattr(serving, "BATCHES_PER_PASS", 1)
    monkeypatch.setattr(serving, "UNCONDITIONAL_LENGTH", 2)


@pytest.fixture
def compress(call, home, source, tmp_path):
    def compress(*arguments):
        defaults = f"run={source}", f"out={tmp_path / 'out'}", "method=scaled", "timed=false"
        return call("compress", "--config-dir", home, *defaults, *arguments)

    return compress


def snapshot_files(directory):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in directory.rglob("*") if p.is_file()}


def test_unchanged_weights_reproduce_source_scores(compress, source, tmp_path):
    assert compress()[0] == 0
    old, new = read_result(source), read_result(tmp_path / "out")
    for key in ("val", "test", "parameters", "task", "train_flops", "train_seconds", "steps"):
        assert new[key] == old[key]
    assert new["identity"]["data"] == old["identity"]["data"]


def test_compressed_run_is_reevaluated_and_works_with_all_commands(
    compress, call, source, tmp_path
):
    before, out = snapshot_files(source), tmp_path / "out"
    code, stdout, _ = compress("method.by=0.5", "timed=true")
    assert code == 0 and "enc-dec scaled" in stdout and snapshot_files(source) == before
    old, new = read_result(source), read_result(out)
    assert new["compression"]["methods"] == [{"name": "scaled", "by": 0.5}]
    assert new["compression"]["source"]["name"] == str(source)
    assert new["val"]["nll"] > old["val"]["nll"] and new["test"]["nll"] > old["test"]["nll"]
    assert new["decode"]["examples_per_second"] != old["decode"]["examples_per_second"]
    assert not new.keys() & {"tokens_per_second", "peak_memory_bytes", "best_step", "precision"}
    assert [float(row["val/nll"]) for row in small.read_metrics(out)] == [new["val"]["nll"]]
    assert [p.name for p in out.glob(".*")] in ([], [".lock"])

    rows = pd.read_parquet(out / "test.parquet")
    assert archlab.load(out).generate(list(rows.source)) == list(rows.hypothesis)
    assert json.loads(call("evaluate", f"run={out}")[1])["nll"] == new["test"]["nll"]
    assert call("report", source, out, f"out={tmp_path / 'report'}")[0] == 0
    table = pd.read_csv(tmp_path / "report/report.csv", index_col="arm")
    timings = serving.read_timings(out)
    assert list(table.index) == ["enc-dec", "enc-dec scaled"]
    assert list(table["file_bytes"]) == [(f / WEIGHTS_FILE).stat().st_size for f in (source, out)]
    assert list(table["serving.latency_ms"]) == pytest.approx(
        [timings["source"]["latency_ms"], timings["latency_ms"]]
    )


def test_recovery_cost_accumulates_across_chained_methods(compress, source, tmp_path):
    pytest.importorskip("onnxruntime")
    pruned, last = tmp_path / "out", tmp_path / "last"
    assert compress("method=prune", "method.steps=3", "method.by=magnitude")[0] == 0
    assert compress(f"run={pruned}", f"out={last}", "method=int8")[0] == 0
    old, middle, new = map(read_result, (source, pruned, last))
    recovery = pd.read_csv(pruned / "recovery.csv").iloc[-1]
    assert new["parameters"] == middle["parameters"] < old["parameters"]
    assert new["steps"] == 63 and new["compression"]["steps"] == 3
    for key in ("tokens", "flops", "seconds"):
        assert new[f"train_{key}"] == pytest.approx(old[f"train_{key}"] + recovery[key])
    assert [method["name"] for method in new["compression"]["methods"]] == ["prune", "int8"]
    code, _, error = compress(f"run={last}", f"out={tmp_path / 'more'}")
    assert code == 2 and "method=int8, which comes last" in error and str(pruned) in error
    with pytest.raises(InvalidInputError, match="quantised"):
        small.compose([f"init={last}"])


def test_rerun_is_idempotent_and_changed_command_is_rejected(compress, source, tmp_path):
    compress()
    before, moved = snapshot_files(tmp_path / "out"), shutil.copytree(source, tmp_path / "moved")
    assert compress()[0] == compress(f"run={moved}")[0] == 0
    compress(f"out={tmp_path / 'other'}", "method.by=2")
    for argument, difference in {
        "method.by=0.5": "method.by was 1.0, is now 0.5",
        "method=prune": "method was scaled, is now prune",
        f"run={tmp_path / 'other'}": "made from another run",
    }.items():
        code, _, error = compress(argument)
        assert code == 2 and difference in error
    assert snapshot_files(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["method=int9"], "is not an option"),
        (["method=scaled,prune"], "several values"),
        (["method.bye=1"], "Did you mean method.by?"),
        (["method.by=much"], "must be a number"),
        (["decode=beam"], "cannot be set here"),
        (["device=tpu"], "must be auto, cpu or gpu"),
        (["run={home}/nowhere"], "does not exist"),
        (["out={home}/a run"], "would change the run"),
        (["out={home}/a run/inside"], "would change the run"),
        (["out={home}"], "is not empty"),
        (["out="], "out=DIR"),
    ],
)
def test_invalid_arguments_write_no_files(compress, home, tmp_path, arguments, words):
    before = snapshot_files(home)
    code, _, error = compress(*(argument.format(home=home) for argument in arguments))
    assert code == 2 and words in error
    assert snapshot_files(home) == before and not any(tmp_path.iterdir())


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_changed_data_is_rejected(compress, home, tmp_path, split):
    path = home / f"{split}.tsv"
    path.write_text(path.read_text() + "red red red red\tdog\n")
    try:
        code, _, error = compress("method=prune")
    finally:
        write_data(home)
    assert code == 2 and f"The {split} data has changed" in error
    assert not any(tmp_path.iterdir())


def test_data_path_override_works_and_benchmark_failure_keeps_model(
    compress, call, home, tmp_path, monkeypatch
):
    path = (home / "test.tsv").rename(tmp_path / "moved.tsv")
    try:
        assert "add data.test=PATH" in compress()[2]
        monkeypatch.setattr(
            serving.ServingBenchmark,
            "time_requests",
            lambda *_: build_raising_hook(InvalidInputError("No timer."))(),
        )
        code, _, error = compress(f"data.test={path}", "timed=true")
    finally:
        write_data(home)
    monkeypatch.undo()
    assert code == 1 and "finished, but not timed" in error
    data_override = f"data.test={home / 'test.tsv'}"
    assert call("speed", tmp_path / "out", data_override, "examples=1", "batch=1")[0] == 0


def test_untrusted_or_unfinished_source_is_rejected(compress, source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy")
    config = read_config(copy)
    config["data"]["_target_"] = "elsewhere.Reader"
    write_config(copy, config)
    assert "trust=true" in compress(f"run={copy}")[2]
    write_result(copy, read_result(copy) | {"status": "interrupted"})
    assert "not finished" in compress(f"run={copy}")[2]
    assert "not compressed" in compress(f"out={copy}")[2]


def build_raising_hook(error):
    def raise_error():
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("trouble", "code", "status"),
    [
        (build_raising_hook(OSError("No space left")), 1, "failed"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), 143, "interrupted"),
        (build_raising_hook(InvalidInputError("Not this model.")), 2, None),
    ],
)
def test_failed_compression_is_unloadable_and_retry_succeeds(
    compress, tmp_path, monkeypatch, trouble, code, status
):
    out = tmp_path / "out"
    monkeypatch.setattr(Scaled, "fault_hook", trouble)
    assert compress()[0] == code
    assert (read_result(out)["status"] if out.exists() else None) == status
    with pytest.raises(InvalidInputError):
        archlab.load(out)
    monkeypatch.setattr(Scaled, "fault_hook", None)
    assert compress()[0] == 0 and read_result(out)["status"] == "finished"


def test_timings_match_mock_clock(call, source, tmp_path, monkeypatch):
    """On the mock clock, the nth call takes n ms per example."""
    copy, sizes, now = shutil.copytree(source, tmp_path / "copy"), [], [0.0]

    def generate_and_advance_clock(run, split, indices):
        sizes.append(len(indices))
        now[0] += len(sizes) * len(indices) / 1000
        return [[1, 2] for _ in indices]

    monkeypatch.setattr(serving.scoring, "generate_outputs", generate_and_advance_clock)
    monkeypatch.setattr(serving.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(serving.time, "process_time", lambda: now[0])
    monkeypatch.setattr(serving, "read_busy_cpu_seconds", lambda: 3 * now[0])
    code, stdout, _ = call("speed", copy, "examples=11", "batch=30", "threads=1")
    assert code == 0 and "Other programs used up to 2.00 cores" in stdout
    assert sizes == [30, *[1] * (3 + 11), 30]
    timings = serving.read_timings(copy)
    assert (timings["latency_ms"], timings["latency_p95_ms"]) == pytest.approx((10, 14.5))
    assert timings["examples_per_second"] == pytest.approx(1000 / 16)
    assert (timings["threads"], timings["search"], timings["output_tokens"]) == (1, "greedy", 2)
    assert "must be a whole number" in call("speed", copy, "batch=many")[2]


TEXT = "data=text data.train={0}/train.tsv data.context=8 tokenizer=char"
PAIRS = "data=reverse data.train_examples=300 data.test_examples=9"


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        f"{TEXT} arch=decoder-only objective=causal-lm",
        f"{TEXT} arch=encoder objective=masked-lm",
        f"{PAIRS} arch=encoder objective=clip",
        "data=digit-strips data.train_examples=50 data.test_examples=9",
    ],
    ids=["language model", "encoder", "vectors", "images"],
)
def test_other_model_types_are_evaluated_and_benchmarked(compress, home, tmp_path, kind):
    from archlab.training.job import Job
    from archlab.training.run import run_job

    config = small.compose([*small.RUN[3:7], "trainer.max_steps=1", *kind.format(home).split()])
    old = run_job(Job(config, tmp_path / "old", "test"))
    code, stdout, error = compress(f"run={tmp_path / 'old'}", "timed=true", "device=cpu")
    assert code == 0 and "Median" in stdout, error
    assert read_result(tmp_path / "out")["test"] == old["test"]
