"""Compressed runs and serving times in reports."""

import json

import pandas as pd
import pytest
from synthetic import edit_json, write_arm, write_run

from archlab.errors import InvalidInputError
from archlab.evaluation.metrics import compute_text_statistics
from archlab.runs.storage import (
    TRAINED_CONFIG_FILE,
    WEIGHTS_FILE,
    compute_run_id,
    read_result,
    read_run_file,
    write_config,
)
from archlab.studies.reports import figures, serving, verdicts
from archlab.studies.reports.arms import find
from archlab.studies.reports.comparison import compare
from archlab.studies.reports.reporting import report

TIMES = {"device": "Zen", "torch": "2", "threads": 2, "search": "greedy", "examples": 9, "batch": 4}
TIMES |= {"latency_ms": 20.0, "latency_p95_ms": 30.0, "examples_per_second": 500.0}
TIMES |= {"output_tokens": 12.0, "other_cores": 0.01}


def write_serving_times(directory, **changes):
    (directory / "serving.json").write_text(json.dumps(TIMES | changes))


def write_compressed_run(source, name, skill=0.7, **keys):
    """Write a compressed run of `source` whose config differs by seed, as a pruned model's does."""
    config = read_run_file(source, "config.yaml", {})
    (source / WEIGHTS_FILE).write_bytes(bytes(4000))
    compression = {
        "source": {"id": compute_run_id(source)},
        "methods": [{"name": name, **keys}],
        "steps": 0,
    }
    result = {"compression": compression, "file_bytes": 1000}
    directory = source.with_name(f"{source.name} {name} {keys}")
    write_run(directory, config["choices"], seed=config["seed"], skill=skill, result=result)
    write_config(directory, config, TRAINED_CONFIG_FILE)
    write_config(directory, config | {"model": {"pruned": [config["seed"]]}})
    write_serving_times(directory, latency_ms=5.0, source=TIMES)
    return directory


@pytest.fixture
def runs(tmp_path):
    trained = write_arm(tmp_path, {"arch": "prefix"})
    return trained, [write_compressed_run(run, "int8") for run in trained]


def read_serving_table(directory):
    [table] = serving.build_tables(compare(find([directory])))
    return {
        row[0]: dict(zip(table.headings, row, strict=True)) for row in table.rows
    }, table.caption


def test_compressed_runs_form_arms_paired_with_source(tmp_path):
    for arch in ("enc-dec", "prefix"):
        for run in write_arm(tmp_path / arch, {"arch": arch}, examples=60):
            write_compressed_run(run, "prune", skill=0.4, heads=0.5)
            if run.name != "seed=0":
                write_compressed_run(run, "prune", heads=0.0)
    comparison = report([tmp_path], tmp_path)
    differences = {(d.first.name, d.second.name): d for d in comparison.differences}
    for arch in ("enc-dec", "prefix"):
        assert differences[f"{arch} prune method.heads=0.5", arch].winner.name == arch
        # Two seeds of the source's three.
        unpruned = differences[f"{arch} prune method.heads=0.0", arch]
        assert unpruned.is_paired and unpruned.estimate.value == unpruned.estimate.get_margin() == 0
    for name in ("report.md", "report.html", "report.tex"):
        assert "Median latency (ms)" in (tmp_path / name).read_text()
    assert "Zen, 2 threads" in (tmp_path / "report-runs.csv").read_text()
    curves_svg, serving_svg = (
        (tmp_path / f"figures/{x}.svg").read_text() for x in ("curves", "serving")
    )
    assert "Decoded examples" not in (tmp_path / "figures/cost.svg").read_text()
    assert "prefix" in curves_svg and "prune" not in curves_svg
    assert all(
        fragment in serving_svg
        for fragment in ("uncompressed", "heads=0.5", "latency", "File size")
    )


def test_source_times_fall_back_to_compression_benchmark(runs, tmp_path):
    assert [row["Median latency (ms)"] for row in read_serving_table(tmp_path)[0].values()] == [
        "20.0",
        "5.00",
    ]
    assert not list(serving.iterate_caveats(find([tmp_path]).arms))
    for run in runs[0]:
        write_serving_times(run, latency_ms=7.0)
    assert read_serving_table(tmp_path)[0]["prefix"]["Median latency (ms)"] == "7.00"


@pytest.mark.parametrize("key", ["device", "threads", "search", "batch", "examples", "torch"])
def test_times_with_different_setups_are_not_pooled(runs, tmp_path, key):
    write_serving_times(runs[0][0], **{key: 77})
    # From compression.
    assert read_serving_table(tmp_path)[0]["prefix"]["Median latency (ms)"] == "20.0"
    (runs[0][0] / "serving.json").unlink()
    write_serving_times(runs[1][0], source=TIMES, **{key: 77})
    assert read_serving_table(tmp_path)[0]["prefix int8"]["Median latency (ms)"] == "–"
    assert "No serving times for prefix int8:" in next(
        serving.iterate_caveats(find([tmp_path]).arms)
    )
    for run in runs[1]:
        write_serving_times(run, source=TIMES, **{key: 77})
    table, caption = read_serving_table(tmp_path)
    assert [row["Setup"] for row in table.values()] == ["#1", "#2"] and "77" in caption
    assert "not comparable" in next(serving.iterate_caveats(find([tmp_path]).arms))
    assert "serving" not in [plot.name for plot in figures.iterate_plots(compare(find([tmp_path])))]


def test_times_under_cpu_contention_are_flagged(runs, tmp_path):
    write_serving_times(runs[1][2], other_cores=0.9, source=TIMES)
    table, caption = read_serving_table(tmp_path)
    assert [row["Batched examples/s"] for row in table.values()] == ["500", "500*"]
    assert "other programs" in caption


def test_onnx_runtime_adds_caveat(runs, tmp_path):
    for run in runs[1]:
        edit_json(run / "result.json", **{"compression.kernel": "onnxruntime"})
    assert "ONNX Runtime runs prefix int8," in next(serving.iterate_caveats(find([tmp_path]).arms))


@pytest.mark.parametrize("damage", [{"latency_ms": "fast"}, {"examples_per_second": [1]}])
def test_corrupt_serving_json_raises_input_error(runs, tmp_path, damage):
    write_serving_times(runs[1][0], **damage)
    with pytest.raises(InvalidInputError, match=r"serving\.json"):
        read_serving_table(tmp_path)


def test_distilled_run_has_teacher_caveat_and_no_serving_table(tmp_path):
    run = write_run(tmp_path / "student")
    edit_json(run / "result.json", teacher={"name": "big", "train_flops": 1.8e13})
    study = find([tmp_path])
    assert "18.0T FLOPs, 3× the student's" in next(verdicts.caveats(study))
    assert not serving.build_tables(compare(study))


def test_arm_names_include_preset(tmp_path):
    for preset, keys in {"gpt2": ("gelu", True, 0.1), "t5": ("relu", False, 0.2)}.items():
        settings = dict(zip(("ffn", "model.bias", "optim.lr"), keys, strict=True))
        write_run(tmp_path / preset, {"preset": preset} | settings)
    names = [arm.name for arm in find([tmp_path]).arms]
    assert names == ["preset=gpt2 optim.lr=0.1", "preset=t5 optim.lr=0.2"]


def test_short_targets_default_to_exact_match(tmp_path):
    run = write_run(tmp_path / "run")
    assert compare(find([run])).metric == "bleu"
    labels = compute_text_statistics(["cat"] * 60, [["cat"]] * 60, "13a")["bleu"]
    table = pd.read_parquet(run / "test.parquet").assign(bleu=labels.tolist())
    table.to_parquet(run / "test.parquet")
    edit_json(run / "result.json", test=read_result(run)["test"] | {"bleu": 0.0})
    assert compare(find([run])).metric == "exact_match"
