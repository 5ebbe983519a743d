import json
import shutil

import pytest
from synthetic import edit_json, write_arm, write_run, write_study

from archlab.errors import InvalidInputError
from archlab.studies.reports.arms import find


def find_seeds_by_arm(*directories):
    return {arm.name: [run.seed for run in arm.runs] for arm in find(directories).arms}


ENC = {"arch": "enc-dec", "arch._target_": "Two", "arch.shared": False}
PREFIX = {"arch": "prefix", "arch._target_": "One"}


@pytest.mark.parametrize(
    ("configs", "names"),
    [
        ([ENC], ["enc-dec"]),
        ([{"optim.lr": lr} for lr in (0.01, 5e-5)], ["optim.lr=5e-05", "optim.lr=0.01"]),
        ([ENC, PREFIX], ["enc-dec", "prefix"]),
        (
            [ENC, ENC | {"arch.shared": True}, PREFIX],
            ["enc-dec arch.shared=false", "enc-dec arch.shared=true", "prefix"],
        ),
        ([ENC, PREFIX | {"optim.lr": 0.1}], ["enc-dec optim.lr=0.01", "prefix optim.lr=0.1"]),
        (
            [{"size": s, "size.width": len(s)} for s in ("tiny", "small")],
            ["size=small", "size=tiny"],
        ),
        (
            [{"data": d, "batch.examples": len(d)} for d in ("e2e", "scan")],
            ["data=e2e", "data=scan"],
        ),
        ([ENC | {"logger": "csv"}, PREFIX | {"logger": "wandb"}], ["enc-dec", "prefix"]),
        ([{"batch.accumulate": n} for n in (1, 2)], ["batch.accumulate=1", "batch.accumulate=2"]),
    ],
)
def test_sweep_pools_seeds_and_names_arms_by_varied_keys(tmp_path, configs, names):
    for i, keys in enumerate(configs):
        write_arm(tmp_path / "deep" / str(i), keys, seeds=(0, 1), status="running")
    assert list(find_seeds_by_arm(tmp_path).items()) == [(name, ["0", "1"]) for name in names]


def test_seeds_are_pooled_across_launchers(tmp_path):
    for seed, launcher in enumerate(("local", "slurm")):
        write_run(tmp_path / launcher, {"launcher": launcher}, seed=seed, status="running")
    assert find_seeds_by_arm(tmp_path) == {"prefix": ["0", "1"]}


def test_find_deduplicates_symlinked_runs(tmp_path):
    run = write_run(tmp_path / "a", examples=5)
    (tmp_path / "link").symlink_to(run)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_seeds_by_arm(run, tmp_path, run) == {"prefix": ["0"]}


@pytest.mark.parametrize(
    ("second", "cause"),
    [({"seed": 0}, "repeat a seed"), ({"seed": 1, "hashes": {"train": "b"}}, "differ in data")],
)
def test_non_replicate_runs_are_not_pooled(tmp_path, second, cause):
    write_run(tmp_path / "a", examples=5)
    write_run(tmp_path / "b", examples=5, **second)
    actual = find([tmp_path]).arms
    assert [arm.name for arm in actual] == ["prefix (1)", "prefix (2)"]
    assert cause in actual[1].notes[0] and str(tmp_path / "b") in actual[1].notes[0]


def test_study_contains_only_listed_runs(tmp_path):
    study = write_study(tmp_path, {"b": 0.5, "a": 0.6}, examples=5)
    write_run(study / "runs" / "stale", seed=7, examples=5)
    shutil.rmtree(study / "runs/arm1/seed=2")
    assert find_seeds_by_arm(study) == {"b": ["0", "1", "2"], "a": ["0", "1", "2"]}
    assert [arm.exclusions for arm in find([study]).arms] == ["", "1 missing"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda plan: json.dumps(plan)[:50], "line 1"),
        (lambda plan: "[]", "not archlab's"),
        (lambda plan: '{"format": 1}', "no 'arms'"),
        (lambda plan: json.dumps(plan | {"format": 2}), "format 2"),
        (lambda plan: json.dumps(plan).replace("runs/", "../"), "outside the study"),
    ],
)
def test_corrupt_study_json_error_names_file(tmp_path, damage, cause):
    path = write_study(tmp_path, {"a": 0.5}, examples=2) / "study.json"
    path.write_text(damage(json.loads(path.read_text())))
    with pytest.raises(InvalidInputError, match=f"{path}.*{cause}"):
        find([tmp_path])


def test_directory_without_runs_raises_input_error(tmp_path):
    with pytest.raises(InvalidInputError, match="holds no run"):
        find([tmp_path])
    with pytest.raises(InvalidInputError, match="typo is not a directory"):
        find([tmp_path / "typo"])


def test_non_finite_test_loss_marks_run_diverged(tmp_path):
    edit_json(write_run(tmp_path / "a", examples=2) / "result.json", test={"nll": float("nan")})
    assert find([tmp_path]).arms[0].exclusions == "1 diverged"
