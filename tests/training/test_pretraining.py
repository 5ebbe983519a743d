"""Pretraining and fine-tuning with each denoising objective."""

import json
import os
from pathlib import Path

import faults
import pyarrow.parquet
import pytest
import small

import archlab
from archlab.config.composition import compose
from archlab.errors import ExecutionError, InvalidInputError
from archlab.training.job import Job
from archlab.training.recipe import Recipe
from archlab.training.run import run_job

LETTERS = "abcdefghijk"  # repeated cyclically, so that every masked span is predictable
MODELS = {
    "span-corruption": ("arch=enc-dec",),
    "denoising": ("arch=decoder-only", "objective.permute=false"),
    "blank-infilling": ("arch=prefix", "position=rope-2d"),
    "mixture": ("arch=prefix",),
    "masked-lm": ("arch=encoder",),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(LETTERS * 900)
    return "data=text", f"data.train={path}", "data.context=14", "tokenizer=char"


def make_job(directory, data, objective, *overrides):
    objective_overrides = f"objective={objective}", *MODELS[objective]
    return Job(
        small.compose_config(*data, *small.RUN[3:], *objective_overrides, *overrides),
        directory,
        "test",
    )


@pytest.fixture(scope="module", params=MODELS)
def pretrained(request, data, tmp_path_factory):
    budget = "trainer.max_steps=150", "validation.every_steps=150", "batch.examples=16"
    directory = tmp_path_factory.mktemp("run")
    result = run_job(
        make_job(directory, data, request.param, *budget, "size.width=32", "optim.lr=0.03")
    )
    return request.param, directory, result


def test_objective_is_learned_and_scored_on_masked_tokens(pretrained):
    objective, directory, result = pretrained
    rows = pyarrow.parquet.read_table(directory / "test.parquet").to_pylist()
    assert "⟦" in rows[0]["source"]
    assert not any("⟦" in row["hypothesis"] for row in rows)
    if objective == "denoising":
        assert result["test"]["chrf"] > 80
        assert "copied" in result["notes"][0]
    else:
        assert "bleu" not in result["test"]
        assert result["test"]["accuracy"] > 0.5
        fully_restored = [row for row in rows if row["restored"] == row["blanks"]]
        assert fully_restored
        assert all(row["hypothesis"] == row["references"][0] for row in fully_restored[:-1])


def test_pretrained_model_continues_text(pretrained):
    objective, directory, _ = pretrained
    if objective in ("span-corruption", "blank-infilling", "mixture"):
        assert archlab.load(directory).generate([LETTERS[:10]])[0].startswith("k")


def test_fine_tuning_on_pairs_keeps_pretrained_tokenizer(pretrained, tmp_path):
    objective, directory, _ = pretrained
    overrides = [f"init={directory}", *["arch=prefix"] * (objective == "masked-lm")]
    config = compose([*overrides, *small.RUN[:3], *small.RUN[6:]])
    result = run_job(Job(config, tmp_path, "test"))
    assert (tmp_path / "tokenizer.json").read_bytes() == (directory / "tokenizer.json").read_bytes()
    assert "bleu" in result["test"]
    assert config["choices"]["objective"] == "seq2seq"
    assert config["choices"]["position"].endswith("-2d") == (objective == "blank-infilling")
    model = archlab.load(tmp_path)
    assert set(model.tokenizer.marks.values()) - {model.tokenizer.eos} <= set(model.decoder.banned)


def test_blank_infilling_defaults_to_2d_positions():
    for overrides, expected in (([], "rope-2d"), (["position=alibi"], "alibi")):
        config = compose(["data=text", "objective=blank-infilling", *overrides])
        assert config["choices"]["position"] == expected


@pytest.mark.parametrize("objective", ["mixture", "masked-lm"])
def test_noise_is_invariant_to_resume_and_world_size(
    tmp_path, data, finish, monkeypatch, objective
):
    def make_faulty_job(name, *overrides):
        faulty_job = make_job(tmp_path / name, data, objective, "optim=adamw", *overrides)
        faulty_job.config["optim"] = faults.make_job(tmp_path, "optim=adamw").config["optim"]
        return faulty_job

    def read_losses(name):
        return [float(row["train/nll"]) for row in small.read_metrics(tmp_path / name)]

    expected = finish(make_faulty_job("alone"))
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", faults.encode_fault("SIGTERM", 7))
        with pytest.raises(ExecutionError):
            run_job(make_faulty_job("moved"))
    resumed = finish(make_faulty_job("moved", "batch.accumulate=2"), world=2)
    assert resumed["resumed_from_step"] == 7
    assert read_losses("moved") == pytest.approx(read_losses("alone"), rel=1e-4)
    assert resumed["test"] == pytest.approx(expected["test"], rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (("objective=masked-lm", "arch=prefix"), "needs arch=encoder"),
        (("objective=mixture", "arch=encoder"), "Use objective=masked-lm"),
        (("position=rope-2d", "size.width=12", "size.heads=2"), "multiple of 4"),
    ],
)
def test_invalid_combination_is_rejected_before_reading_data(overrides, remedy):
    with pytest.raises(InvalidInputError, match=remedy):
        Recipe(small.compose_config("data=text", "data.train=nowhere.txt", *overrides))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "objective", "least"),
    [
        ("google-t5/t5-small", "span-corruption", 0.1),
        ("google-bert/bert-base-uncased", "masked-lm", 0.4),
    ],
)
def test_published_models_reach_minimum_accuracy(tmp_path, model, objective, least):
    path = Path(os.environ.get("ARCHLAB_DATA", "")) / "multi30k" / "val.en"
    if not path.exists():
        pytest.skip("needs multi30k under ARCHLAB_DATA")
    (tmp_path / "text.txt").write_bytes(b"".join(path.read_bytes().splitlines(True)[:145]))
    text = "data=text", f"data.test={tmp_path}/text.txt", "data.context=100"
    process = small.run_command("evaluate", f"run=hf:{model}", *text, f"objective={objective}")
    if "the Hub does not give it" in process.stderr:
        pytest.skip(f"needs {model}")
    assert json.loads(process.stdout)["accuracy"] > least
