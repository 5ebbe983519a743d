"""A short run of each feature on a GPU, against the same run on a CPU."""

import json

import hub
import pytest
import small

import archlab
from archlab.config.composition import compose
from archlab.runs.storage import read_result
from archlab.training.job import Job
from archlab.training.run import run_job

pytestmark = pytest.mark.gpu
GPU = "gpu"
BUDGET = "batch.examples=16 trainer.max_steps=12 validation.every_steps=6 optim.lr=0.003"
SIZE = "size.width=64 size.depth=2 size.heads=2"
PAIRS = "data=reverse data.train_examples=300 data.test_examples=21 decode.max_length=6"
TEXT = "data=text data.train={text} data.context=24 tokenizer=char decode.max_length=6"
IMAGES = "data=digit-strips data.train_examples=64 data.test_examples=8 decode.max_length=6"
VIT = "vision.depth=1 vision.width=32 vision.heads=2"
FEATURES = {
    "vit": f"{IMAGES} {VIT} arch=prefix",
    "swin": f"{IMAGES} vision=swin vision.size=[16,64] vision.width=16 vision.depths=[2,1] "
    "vision.heads=[1,2] vision.window=2",
    "clip": f"{PAIRS} objective=clip",
    "clip-images": f"{IMAGES} {VIT} objective=clip",
    "moco": f"{PAIRS} objective=moco objective.queue=32",
    "simcse": f"{PAIRS} objective=simcse dropout=0.0001",
    "span-corruption": f"{TEXT} objective=span-corruption preset=t5",
    "denoising": f"{TEXT} objective=denoising preset=bart",
    "mixture": f"{TEXT} objective=mixture arch=prefix",
    "blank-infilling": f"{TEXT} objective=blank-infilling arch=prefix position=rope-2d",
    "masked-lm": f"{TEXT} preset=bert",
    "causal-lm": f"{TEXT} objective=causal-lm preset=llama",
    "distillation": PAIRS + " arch=prefix distill.teacher={run} distill.hidden=0.5",
    "bigbird": f"{PAIRS} arch=prefix pattern=bigbird pattern.window=2",
    "linformer-sdpa": f"{PAIRS} pattern=linformer pattern.rank=3 attention=sdpa",
}


def train(directory, overrides, accelerator, precision="32-true"):
    device = f"trainer.accelerator={accelerator}", f"trainer.precision={precision}"
    return run_job(Job(compose([*f"{BUDGET} {overrides}".split(), *device]), directory, "test"))


def compare_devices(directory, overrides, precisions=("32-true", "bf16-mixed")):
    """Dropout is off, since the two devices draw different masks."""
    overrides = overrides if "dropout=" in overrides else f"{overrides} dropout=0"
    expected = train(directory / "cpu", overrides, "cpu")
    for precision in precisions:
        actual = train(directory / precision, overrides, GPU, precision)
        tolerance = 0.005 if precision == "32-true" else 0.03
        key = "nll" if "nll" in expected["val"] else "log_rank"
        assert actual["val"][key] == pytest.approx(expected["val"][key], rel=0.03)
        rows = small.read_metrics(directory / precision), small.read_metrics(directory / "cpu")
        for column in "train/loss", "grad_norm/total":
            values, expected_values = ([float(row[column]) for row in side] for side in rows)
            scale = 1 if column == "train/loss" else 4
            assert values == pytest.approx(expected_values, rel=scale * tolerance)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    words = " ".join(hub.TEXTS).split()
    lines = (" ".join(words[n * k % len(words)] for k in range(8)) for n in range(200))
    (directory / "text.txt").write_text("".join(f"{n} {line}.\n" for n, line in enumerate(lines)))
    train(directory / "run", f"{SIZE} {PAIRS}", GPU, "bf16-mixed")
    return {"text": directory / "text.txt", "run": directory / "run"}


@pytest.mark.parametrize("feature", FEATURES)
def test_training_matches_cpu(tmp_path, paths, feature):
    compare_devices(tmp_path, f"{SIZE} {FEATURES[feature].format(**paths)}")


@pytest.mark.parametrize("key", ["attention=flex", "compile=true"])
def test_compiled_training_under_pattern_matches_cpu(tmp_path, key):
    overrides = f"{SIZE} {PAIRS} arch=decoder-only pattern=longformer pattern.window=3"
    expected = train(tmp_path / "cpu", overrides, "cpu")
    actual = train(tmp_path / "gpu", f"{overrides} {key}", GPU, "bf16-mixed")
    assert actual["val"]["nll"] == pytest.approx(expected["val"]["nll"], rel=0.01)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "bart", "bert"])
def test_fine_tuning_pretrained_model_matches_cpu(tmp_path, kind):
    hub.save_model(kind, tmp_path / "model")
    arch = "arch=prefix" * (kind == "bert")
    compare_devices(tmp_path, f"{PAIRS} {arch} init=hf:{tmp_path / 'model'}")


@pytest.mark.parametrize("method", ["prune method.steps=4", "int8", "int4"])
def test_compression_matches_cpu(tmp_path, paths, call, method):
    scores = []
    for index, device in enumerate([GPU, "cpu"]):
        arguments = f"run={paths['run']}", f"out={tmp_path / str(index)}", f"device={device}"
        code, _, errors = call("compress", *arguments, *f"method={method}".split(), "timed=false")
        assert not code, errors
        scores.append(read_result(tmp_path / str(index))["test"]["nll"])
    assert scores[0] == pytest.approx(scores[1], rel=0.02)


def test_onnx_export_matches_run(tmp_path, paths, call):
    code, _, errors = call("export", f"run={paths['run']}", f"out={tmp_path / 'export'}")
    assert not code, errors
    run_scores, export_scores = (
        json.loads(call("evaluate", f"run={directory}", f"device={device}")[1])
        for directory, device in [(paths["run"], GPU), (tmp_path / "export", "cpu")]
    )
    assert export_scores["nll"] == pytest.approx(run_scores["nll"], rel=1e-3)
    assert archlab.load(paths["run"], device=GPU).generate(["1 2"])


def test_check_and_speed_commands_succeed(paths, call):
    for arguments in [
        ("check", *f"{SIZE} {PAIRS}".split(), f"trainer.accelerator={GPU}"),
        ("speed", paths["run"], f"device={GPU}", "examples=4"),
    ]:
        code, output, errors = call(*arguments)
        assert not code, output + errors
