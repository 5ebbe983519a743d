"""Directories that released versions wrote, which `released/README.md` describes."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import small
import torch
import yaml

import archlab
from archlab.config.composition import flatten_config
from archlab.model.weights import get_weights, set_weights
from archlab.runs import migrations
from archlab.runs.behaviour import describe_mismatch
from archlab.runs.provenance import parse_probe, read_provenance
from archlab.runs.storage import WEIGHTS_FILE, read_config, read_result, read_run_file
from archlab.training.criteria.criterion import iterate_micro_batches
from archlab.training.probe import measure_behaviour
from archlab.training.recipe import Recipe

RELEASED = Path(__file__).parent / "released"
FIXTURES = RELEASED / "0.3.1"
COMMANDS = {
    name: line.split()
    for name, line in yaml.safe_load((FIXTURES / "commands.yaml").read_text()).items()
}
STUDIES = [RELEASED / "format-1", RELEASED / "format-1-variants", FIXTURES / "study"]
TOLERANCE = 1e-4


@pytest.fixture
def fixtures(tmp_path, monkeypatch):
    """A copy of the 0.3.1 directories, as the working directory."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    return Path()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "run", [run for study in STUDIES for run in sorted(study.glob("runs/*"))], ids=lambda p: p.name
)
def test_study_run_reproduces_outputs_and_likelihoods(run):
    model, rows = archlab.load(run, device="cpu"), pd.read_parquet(run / "test.parquet")
    sources, targets = list(rows.source), [references[0] for references in rows.references]
    assert model.generate(sources) == list(rows.hypothesis)
    assert model.score(sources, targets) == pytest.approx(list(-rows.nll), rel=1e-5)


@pytest.mark.parametrize("study", STUDIES, ids=lambda study: study.name)
def test_report_reproduces_table(study, tmp_path, call):
    assert call("report", study, f"out={tmp_path}")[0] == 0
    expected, actual = (pd.read_csv(directory / "report.csv") for directory in (study, tmp_path))
    pd.testing.assert_frame_equal(actual[expected.columns], expected)


@pytest.mark.parametrize("name", [*(f"runs/{name}" for name in COMMANDS), "pruned", "int8", "onnx"])
def test_evaluate_reproduces_scores(name, call, monkeypatch):
    if name in ("int8", "onnx"):
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(FIXTURES)
    code, output, errors = call("evaluate", f"run={name}", "device=cpu")
    assert code == 0, errors
    recorded = read_result(Path("runs/enc-dec" if name == "onnx" else name))["test"]
    expected = {key: value for key, value in recorded.items() if key != "signatures"}
    assert {key: json.loads(output)[key] for key in expected} == pytest.approx(expected, TOLERANCE)


@pytest.mark.parametrize("name", COMMANDS)
def test_loss_gradients_and_outputs_match_reference(name, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    directory = Path("runs", name)
    recipe = Recipe(read_config(directory))
    torch.manual_seed(recipe.seed)
    model = recipe.build_model()
    set_weights(model, get_weights(model) | safetensors.torch.load_file(directory / WEIGHTS_FILE))
    criterion = recipe.build_criterion(model)
    criterion.initialize_state({})
    loss, _ = criterion(next(iterate_micro_batches(recipe, 0)))
    loss.backward()
    expected = safetensors.torch.load_file(f"references/{name}.safetensors")
    keys = [key for key in expected if key.startswith("gradient/")]
    gradients = [model.get_parameter(key.removeprefix("gradient/")).grad.flatten() for key in keys]
    assert small.compute_relative_error(loss, expected["loss"]) < TOLERANCE
    assert (
        small.compute_relative_error(
            torch.cat(gradients), torch.cat([expected[k].flatten() for k in keys])
        )
        < 1e-4
    )
    predictor, test = archlab.load(directory, device="cpu"), recipe.corpus.test
    if "vectors" in expected:
        vectors = torch.from_numpy(predictor.embed(test.get_source_texts([0, 1])))
        assert small.compute_relative_error(vectors, expected["vectors"]) < TOLERANCE
    if "logits" in expected:
        logits = predictor.model.compute_logits(
            predictor.model.compute_hidden_states(test.get_batch([0]))
        )
        assert small.compute_relative_error(logits, expected["logits"]) < TOLERANCE


@pytest.mark.parametrize("name", COMMANDS)
def test_train_command_reuses_finished_run(name, fixtures, call):
    directory = fixtures / "runs" / name
    before = read_files(directory)
    code, _, errors = call("train", *COMMANDS[name], f"out={directory}")
    assert code == 0, errors
    assert read_files(directory).items() > before.items()
    provenance = read_provenance(directory)
    assert provenance.behaviour.probe and provenance.outputs


@pytest.mark.parametrize("method", ["command", "resume", "empty result"])
def test_interrupted_run_resumes(method, fixtures, call):
    if method == "empty result":
        (fixtures / "interrupted/result.json").write_text("")
    arguments = (
        ["resume=interrupted"] if method == "resume" else [*COMMANDS["prefix"], "out=interrupted"]
    )
    code, _, errors = call("train", *arguments)
    assert code == 0, errors
    resumed, uninterrupted = (
        read_result(fixtures / name) for name in ("interrupted", "runs/prefix")
    )
    assert resumed["resumed_from_step"] == 11
    assert resumed["test"]["nll"] == pytest.approx(uninterrupted["test"]["nll"], TOLERANCE)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("int8", "run=runs/enc-dec method=int8"),
        ("pruned", "run=runs/prefix method=prune method.steps=4"),
    ],
)
@pytest.mark.integration
def test_compress_command_reuses_finished_run(name, arguments, fixtures, call):
    if name == "int8":
        pytest.importorskip("onnxruntime")
    before = read_files(fixtures / name)
    code, _, errors = call("compress", *arguments.split(), f"out={name}", "timed=false")
    assert code == 0, errors
    assert read_files(fixtures / name).items() > before.items()


@pytest.mark.integration
def test_study_trains_only_the_added_seed(fixtures, call):
    before = read_files(fixtures / "study/runs")
    code, _, errors = call("study", "study=study.yaml", "out=study", "seeds=3")
    assert code == 0, errors
    after = read_files(fixtures / "study/runs")
    added = {path.parent for path in after} - {path.parent for path in before}
    assert after.items() > before.items()
    assert [read_config(run)["seed"] for run in added] == [2, 2]
    assert list(pd.read_csv("study/report.csv").seeds) == [3, 3]
    assert "torch 2.13.0" in Path("study/report.md").read_text()


def test_zeroed_weights_are_rejected_without_checksum(fixtures, call):
    path = fixtures / "runs/prefix" / WEIGHTS_FILE
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    code, output, errors = call("evaluate", "run=runs/prefix")
    assert (code, output) == (2, "") and WEIGHTS_FILE in errors


def test_each_added_key_has_a_fixed_migration():
    """Otherwise a change of its default would change the runs that lack it."""
    stored = read_run_file(next(STUDIES[0].glob("runs/*")), "config.yaml", {})
    added = flatten_config(migrations.migrate_config(stored)).keys() - flatten_config(stored).keys()
    assert added == flatten_config(migrations.ADDED_KEYS).keys()
    current = small.compose_config("data=reverse", f"arch={stored['choices']['arch']}")
    for section in ("choices", "size", "model", "batch", "validation", "trainer", "optim"):
        assert current[section].keys() == migrations.migrate_config(stored)[section].keys()


@pytest.mark.parametrize("name", ["enc-dec", "relative-shared", "knn", "clip"])
def test_probe_matches_recorded_probe(name, monkeypatch):
    """A mismatch means that an upgrade would train every such stored run again."""
    expected = parse_probe(json.loads((RELEASED / "probes.json").read_text())[name])
    monkeypatch.chdir(FIXTURES)
    actual = measure_behaviour(Recipe(read_config(Path("runs", name)))).probe
    assert expected.keys() <= actual.keys()
    assert describe_mismatch(expected, actual) is None
