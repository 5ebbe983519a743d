"""A result is reused or pooled exactly when config, data and computation are the same."""

import json
import shutil
from pathlib import Path

import faults
import pandas as pd
import pytest
import small
import torch

import archlab
from archlab.data import cache
from archlab.runs import sources
from archlab.runs.provenance import PROVENANCE
from archlab.runs.storage import SERVING_FILE, WEIGHTS_FILE, read_config, read_result
from archlab.runtime import hardware
from archlab.studies.reports.arms import find
from archlab.training import probe
from archlab.training.recipe import Recipe

pytestmark = pytest.mark.integration

MODEL = [override for override in small.RUN if not override.startswith("data")]
TABLE = [*MODEL, "data=table", "data.source=x", "data.target=y"]
STOPPABLE = "optim._target_=faults.Muon"
VARIANT = [*small.RUN, "ffn._target_=lab_variant.Scaled"]
VARIANT_SOURCE = """\
import torch
from archlab.model.ffn import Relu
from lab_helpers.constants import SCALE

LATE_SCALE = 3


class Scaled(Relu):
    calls = 0

    def __init__(self, design, gain=7):
        super().__init__(design)
        self.gain = gain

    def activate(self, x):
        from lab_helpers.lazy import SHIFT

        if x is None:
            raise ValueError("x is needed")
        self.calls += 1
        if self.calls > 1000:
            from lab_helpers.late import FACTOR

            x = x * LATE_SCALE * FACTOR * self.gain
        x = x + 5 if self.calls > 999 else x
        return SCALE * torch.relu(x + SHIFT)
"""
EDITS = {
    "the class": ("lab_variant.py", "torch.relu", "torch.tanh"),
    "a helper in a subdirectory": ("lab_helpers/constants.py", "1.0", "1.01"),
    "a lazily imported helper": ("lab_helpers/lazy.py", "0.0", "0.01"),
    "a branch that the probe skips": ("lab_variant.py", "1000", "2000"),
    "a constant of that branch": ("lab_variant.py", "= 3", "= 4"),
    "a default that the branch reads": ("lab_variant.py", "gain=7", "gain=8"),
    "a helper that the branch imports": ("lab_helpers/late.py", "1", "2"),
    "a conditional expression": ("lab_variant.py", "x + 5", "x + 6"),
}
REFACTORINGS = {
    "an unrelated class": (
        "lab_variant.py",
        "class Scaled",
        "class Other:\n    def __init__(self): self.gain = 3\nclass Scaled",
    ),
    "an equal expression": ("lab_variant.py", "torch.relu(x + SHIFT)", "(x + SHIFT).clamp(min=0)"),
    "an error message": ("lab_variant.py", "is needed", "must be a tensor"),
    "an unused constant": ("lab_helpers/constants.py", "SCALE", "OTHER = 2\nSCALE"),
}


@pytest.fixture
def variant(lab):
    lab.write("lab_variant.py", VARIANT_SOURCE)
    lab.write("lab_helpers/constants.py", "SCALE = 1.0\n")
    lab.write("lab_helpers/lazy.py", "SHIFT = 0.0\n")
    lab.write("lab_helpers/late.py", "FACTOR = 1\n")


@pytest.fixture
def interrupt(lab, monkeypatch):
    def interrupt(*overrides):
        with monkeypatch.context() as patch:
            patch.setenv("FAULT", faults.encode_fault("SIGTERM", 5))
            lab.call("train", *overrides, code=143)
        return lab.trained[0].directory

    return interrupt


def write_pairs(lab, name="pairs.csv", letter="b"):
    lab.write(name, "x,y\n" + "".join(f"a{n},{letter}{n}\n" for n in range(60)))


def write_study(lab, base, text="cross: {arch: [enc-dec, prefix]}"):
    lab.write("study.yaml", f"base: {' '.join(base)}\n{text}\nseeds: 1\n")
    return "study", "study=study.yaml", "out=out"


@pytest.mark.parametrize("edit", EDITS)
def test_edited_variant_trains_new_run(lab, variant, edit):
    lab.call("train", *VARIANT)
    [old] = lab.trained
    lab.edit(*EDITS[edit])
    module = EDITS[edit][0].removesuffix(".py").replace("/", ".")
    assert f"What differs: the code of {module} (" in lab.call("train", *VARIANT)
    assert lab.trained[0].directory != old.directory
    assert module in lab.call("train", *VARIANT, f"out={old.directory}", code=2)
    lab.edit(EDITS[edit][0], *reversed(EDITS[edit][1:]))
    assert str(old.directory) in lab.call("train", *VARIANT) and not lab.trained


def test_refactored_variant_resumes_and_pools(lab, variant, interrupt):
    directory = interrupt(*VARIANT, STOPPABLE)
    for refactoring in REFACTORINGS.values():
        lab.edit(*refactoring)
    lab.call("train", *VARIANT, STOPPABLE)
    assert read_result(directory)["resumed_from_step"] == 5
    lab.edit("lab_variant.py", "class Other", "class Another")
    lab.call("train", *VARIANT, STOPPABLE, "seed=1")
    assert [len(arm.runs) for arm in find([Path("runs")]).arms] == [2]


def test_seeds_from_different_code_are_not_pooled(lab, variant):
    lab.call("train", *VARIANT)
    lab.edit(*EDITS["the class"])
    lab.call("train", *VARIANT, "seed=1")
    first, second = find([Path("runs")]).arms
    assert len(first.runs) == len(second.runs) == 1
    assert "differ in the code of lab_variant" in first.notes[0]


def test_edited_schedule_trains_new_run(lab):
    source = "from archlab.training.optim import Muon\nclass Mine(Muon):\n"
    lab.write("lab_optim.py", f"{source}    def rate(self, step, steps): return 1 / max(step, 99)")
    overrides = *small.RUN, "optim._target_=lab_optim.Mine"
    lab.call("train", *overrides)
    lab.edit("lab_optim.py", "1 / max(step, 99)", "1 / (99 + (step > 9))")
    assert "the learning rate of step 10 was" in lab.call("train", *overrides) and lab.trained


def test_variant_that_fails_in_probe_is_compared_by_hash(lab, variant, monkeypatch):
    monkeypatch.setattr(probe, "measure_training", lambda *_: 1 / 0)
    lab.call("train", *VARIANT)
    lab.edit(*REFACTORINGS["an unrelated class"])
    assert lab.call("train", *VARIANT) and not lab.trained
    lab.edit(*EDITS["the class"])
    assert lab.call("train", *VARIANT) and lab.trained


def test_run_that_failed_before_a_checkpoint_restarts_with_fixed_code(lab, variant):
    lab.edit("lab_variant.py", "torch.relu(x + SHIFT)", "torch.relu(x + SHIFT) / 0 + undefined")
    with pytest.raises(NameError):
        lab.call("train", *VARIANT, "out=run")
    lab.edit("lab_variant.py", " / 0 + undefined", "")
    lab.call("train", *VARIANT, "out=run")
    assert read_result(Path("run"))["status"] == "finished"


@pytest.mark.parametrize("has_provenance", [True, False])
def test_edited_variant_refuses_to_open_old_run(lab, variant, has_provenance):
    lab.call("train", *VARIANT, "out=run")
    if not has_provenance:
        Path("run", PROVENANCE).unlink()
    lab.edit(*REFACTORINGS["an equal expression"])
    scores = json.loads(lab.call("evaluate", "run=run", "trust=true"))
    assert scores["nll"] == pytest.approx(read_result(Path("run"))["test"]["nll"])
    lab.edit("lab_helpers/constants.py", "1.0", "2.0")
    cause = "lab_helpers.constants" if has_provenance else "a test example's NLL was"
    for command in ("evaluate", "generate"):
        assert cause in lab.call(command, "run=run", "trust=true", code=2)
    student = *small.RUN, "distill.teacher=run", "distill.trust=true"
    assert cause in lab.call("train", *student, code=2)


def test_zeroed_weights_are_refused(lab):
    lab.call("train", *small.RUN, "out=run")
    content = Path("run", WEIGHTS_FILE).read_bytes()
    Path("run", WEIGHTS_FILE).write_bytes(content[:-4] + bytes(4))
    assert "checksum" in lab.call("evaluate", "run=run", code=2)
    assert "checksum" in lab.call("train", *small.RUN[:3], "init=run", code=2)
    assert "checksum" in lab.call("compress", "run=run", "method=prune", "out=pruned", code=2)


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: bytes(len(x))])
@pytest.mark.parametrize("pattern", ["tokens/*/target.bin", "text/*/train-in.bin"])
def test_damaged_cache_is_rebuilt(tmp_path, monkeypatch, pattern, damage):
    def read_batch():
        train = Recipe(small.compose_config(*small.RUN)).corpus.train
        indices = range(len(train))
        return train.get_batch(indices).target.tolist(), train.get_source_texts(indices)

    monkeypatch.setenv("ARCHLAB_CACHE", str(tmp_path))
    expected, paths = read_batch(), list(cache.get_cache_directory().glob(pattern))
    for path in paths:
        path.write_bytes(damage(path.read_bytes()))
    assert paths and read_batch() == expected


def test_user_source_gives_present_rows(lab):
    lab.write(
        "lab_source.py",
        "from dataclasses import dataclass\nfrom archlab.data.sources import Source\n"
        "@dataclass(frozen=True, kw_only=True)\nclass Lines(Source):\n    train: str\n"
        "    def has(self, split): return split == 'train'\n"
        "    def rows(self, split): return ((x, [x]) for x in open(self.train).read().split())\n",
    )

    def read_letters(name):
        config = small.compose_config() | {"data": {"_target_": "lab_source.Lines", "train": name}}
        return {text[0] for text in Recipe(config).corpus.train.get_source_texts(range(10))}

    for name, letter in (("a.txt", "a"), ("b.txt", "b"), ("a.txt", "c")):
        lab.write(name, " ".join(f"{letter}{n}" for n in range(50)))
        assert read_letters(name) == {letter}


def test_equal_values_and_moved_data_resume_one_run(lab, interrupt):
    write_pairs(lab)
    directory = interrupt(*TABLE, STOPPABLE, "data.train=pairs.csv", "dropout=0")
    Path("pairs.csv").rename("moved.csv")
    lab.call("train", *TABLE, STOPPABLE, "data.train=./moved.csv", "dropout=0.0")
    assert list(Path("runs").iterdir()) == [directory]
    assert read_result(directory)["resumed_from_step"] == 5
    lab.call("train", *TABLE, STOPPABLE, "data.train=moved.csv", "dropout=0", "seed=1")
    assert [len(arm.runs) for arm in find([Path("runs")]).arms] == [2]
    write_pairs(lab, "moved.csv", letter="c")
    assert lab.call("train", *TABLE, STOPPABLE, "data.train=moved.csv") and lab.trained


def test_study_accepts_equal_values_and_moved_data(lab):
    write_pairs(lab)
    command = write_study(
        lab,
        [*TABLE, "data.train=pairs.csv", "dropout=0"],
        "arms: [arch=prefix]\ncompress: [prune]\ntimed: false",
    )
    lab.call(*command)
    runs = set(Path("out/runs").iterdir())
    Path("pairs.csv").rename("moved.csv")
    lab.call(*command, "data.train=./moved.csv", "dropout=0.0")
    assert set(Path("out/runs").iterdir()) == runs and not lab.trained
    write_pairs(lab, "other.csv", letter="c")
    assert "other settings" in lab.call(*command, "data.train=other.csv", code=2)


@pytest.mark.parametrize("content", ["", '{"format": 1, "sta', None])
def test_lost_result_does_not_block_run(lab, interrupt, content):
    directory = interrupt(*small.RUN, STOPPABLE)
    path = directory / "result.json"
    path.unlink() if content is None else path.write_text(content)
    lab.call("train", *small.RUN, STOPPABLE)
    assert read_result(directory)["resumed_from_step"] == 5


def test_lost_result_does_not_block_study(lab):
    command = write_study(lab, small.RUN)
    lab.call(*command)
    directory = lab.trained[0].directory
    (directory / "result.json").write_text("")
    lab.call(*command)
    assert [job.directory for job in lab.trained] == [directory]


def test_study_keeps_data_that_it_began_with(lab, monkeypatch):
    write_pairs(lab)
    launch = lab.launch

    def append_and_launch(jobs):
        with Path("pairs.csv").open("a") as file:
            file.write("late,row\n")
        return launch(jobs)

    monkeypatch.setattr(lab, "launch", append_and_launch)
    text = "arms: [arch=prefix]\ntune: {lr: [0.01, 0.02], widen: 0}"
    lab.call(*write_study(lab, [*TABLE, "data.train=pairs.csv"], text), "seeds=2")
    results = [read_result(job.directory) for job in lab.trained]
    assert len(results) == 3 and len({str(result["identity"]["data"]) for result in results}) == 1


def test_report_keeps_finished_arms_while_new_arm_is_tuned(lab, monkeypatch):
    tuning = "tune: {lr: [0.01, 0.02], widen: 0}"
    lab.call(*write_study(lab, small.RUN, f"arms: [arch=prefix]\n{tuning}"))
    expected = pd.read_csv("out/report.csv")["test.nll"][0]

    def interrupt_launch(jobs):
        raise KeyboardInterrupt

    monkeypatch.setattr(lab, "launch", interrupt_launch)
    lab.call(*write_study(lab, small.RUN, f"arms: [arch=prefix, arch=enc-dec]\n{tuning}"), code=130)
    lab.call("report", "out")
    assert pd.read_csv("out/report.csv")["test.nll"][0] == expected


def test_torch_upgrade_keeps_runs_and_is_reported(lab, monkeypatch, interrupt):
    directory = interrupt(*small.RUN, STOPPABLE)
    command = write_study(lab, small.RUN, "arms: [arch=prefix]")
    lab.call(*command)
    monkeypatch.setitem(sources.get_versions(), "torch", "99.0")
    assert "99.0, so their times and speeds are not comparable" in " ".join(
        lab.call(*command, "seeds=2").split()
    )
    assert [job.config["seed"] for job in lab.trained] == [1]
    lab.call("train", *small.RUN, STOPPABLE)
    assert "finished under 99.0" in read_result(directory)["notes"][0]


def test_compress_completes_interrupted_timing(lab, monkeypatch):
    def interrupt_timing(*_):
        raise KeyboardInterrupt

    lab.call("train", *small.RUN, "out=run")
    command = "compress", "run=run", "method=prune", "out=pruned"
    monkeypatch.setattr("archlab.deploy.serving.MIN_THROUGHPUT_SECONDS", 0.01)
    with monkeypatch.context() as patch:
        patch.setattr("archlab.deploy.serving.ServingBenchmark.time_requests", interrupt_timing)
        lab.call(*command, code=130)
    lab.call(*command)
    assert json.loads(Path("pruned", SERVING_FILE).read_text())["latency_ms"] > 0


def test_edited_method_is_refused_and_refactored_method_is_reused(lab):
    lab.write("conf/method/mine.yaml", "_target_: lab_method.Round")
    lab.write(
        "lab_method.py",
        "from archlab.deploy.method import Compressed, Method\nclass Round(Method):\n"
        "    def __call__(self, original, work):\n"
        "        weights = {k: w.round(decimals=2) for k, w in original.weights().items()}\n"
        "        return Compressed(original.config, weights)\n",
    )
    lab.call("train", *small.RUN, "out=run")
    command = "compress", "-cd", "conf", "run=run", "method=mine", "out=rounded", "timed=false"
    lab.call(*command)
    lab.edit("lab_method.py", "class Round", "UNUSED = 1\nclass Round")
    lab.call(*command)
    lab.edit("lab_method.py", "decimals=2", "decimals=1")
    assert "What differs: the code of lab_method (" in lab.call(*command, code=2)


def test_resume_uses_stored_config(lab, interrupt):
    write_pairs(lab)
    directory = interrupt(*TABLE, STOPPABLE, "data.train=pairs.csv", "optim.lr=0.02")
    moved = shutil.move(directory, "moved run")
    Path("pairs.csv").rename("moved.csv")
    command = "train", f"resume={moved}", "data.train=moved.csv"
    assert "add trust=true" in lab.call(*command, code=2)
    assert "would change the run" in lab.call(*command, "trust=true", "optim.lr=0.1", code=2)
    lab.call(*command, "trust=true", "optim.lr=2e-2", "trainer=cpu", "batch.accumulate=2")
    config, result = read_config(Path(moved)), read_result(Path(moved))
    assert (result["resumed_from_step"], result["steps"]) == (5, 12)
    assert (config["optim"]["lr"], config["batch"]["accumulate"]) == (0.02, 2)


@pytest.mark.parametrize("option", ["launcher=slurm", "logger=wandb"])
def test_resume_needs_consent_for_stored_services(lab, option):
    config = lab.call("train", *small.RUN, option, "--cfg", "job")
    lab.write("run/config.yaml", config)
    assert f"It has {option}" in lab.call("train", "resume=run", code=2)
    local = {"launcher=slurm": "launcher=local", "logger=wandb": "logger=csv"}[option]
    printed = lab.call("train", "resume=run", local, "--cfg", "job")
    assert local.replace("=", ": ") in printed and option.partition("=")[2] not in printed


@pytest.mark.parametrize(
    "execution",
    ["batch.accumulate=2", "gradient_checkpointing=1", "seed=5", "trainer.strategy=ddp"],
)
def test_probe_ignores_execution_and_seed(execution):
    def measure(*overrides):
        return probe.measure_behaviour(
            Recipe(small.compose_config(*small.RUN, "dropout=0.1", *overrides))
        )

    expected, state = measure(), torch.get_rng_state()
    with hardware.use_threads(2):
        assert measure(execution).probe == expected.probe
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "change",
    [
        *("optim.weight_decay=0.05", "optim.momentum=0.95", "optim.clip=null", "dropout=0.01"),
        *("position.base=1000", "model.norm_eps=1e-3", "model.initialisation=xavier"),
        *("loss.label_smoothing=0.01", "norm.residual_scale=0.99", "decode=sample"),
        *("batch.examples=8", "data.bleu_tokenize=none", "validation.every_steps=3"),
    ],
)
def test_probe_detects_small_changes(change):
    """A config key stands in for an edit of the code that has the same effect."""
    old, new = (
        probe.measure_behaviour(Recipe(small.compose_config(*small.RUN, *overrides)))
        for overrides in ([], [change])
    )
    assert old.describe_change(new)


def test_wide_model_is_probed_narrow():
    def measure(width):
        return probe.measure_behaviour(
            Recipe(small.compose_config(*small.RUN, f"size.width={width}"))
        )

    assert measure(4096).probe == measure(256).probe != measure(128).probe


def test_unsaved_buffer_is_initialised_on_loading(lab):
    lab.write(
        "lab_buffer.py",
        "import torch\nfrom archlab.model.ffn import Relu\nclass Mine(Relu):\n"
        "    def __init__(self, design):\n        super().__init__(design)\n"
        "        scale = torch.nn.init.constant_(torch.zeros(1), 2.0)\n"
        "        self.register_buffer('scale', scale, persistent=False)\n",
    )
    lab.call("train", *small.RUN, "ffn._target_=lab_buffer.Mine", "out=run")
    buffers = archlab.load("run", trust=True).model.named_buffers()
    assert {float(value) for name, value in buffers if name.endswith(".scale")} == {2.0}


def test_study_refuses_users_figure_before_training(lab):
    lab.write("out/figures/curves.pdf", "mine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("archlab.studies.reports.figures.KINDS", {"curves": None})
        assert "curves.pdf" in lab.call(*write_study(lab, small.RUN), code=2)
    assert not lab.trained and Path("out/figures/curves.pdf").read_text() == "mine"


@pytest.mark.parametrize("draw", ["random.random()", "random.SystemRandom().random()"])
def test_random_variant_is_reused_and_opens(lab, variant, draw):
    lab.edit("lab_variant.py", "import torch", "import random, torch")
    lab.edit("lab_variant.py", "x + SHIFT", f"x + {draw}")
    lab.call("train", *VARIANT, "out=run")
    lab.edit(*REFACTORINGS["an unrelated class"])
    assert lab.call("train", *VARIANT, "out=run") and not lab.trained
    assert "bleu" in lab.call("evaluate", "run=run", "trust=true")


def test_schedule_read_from_a_file_is_compared(lab):
    source = "from archlab.training.optim import Muon\nclass Mine(Muon):\n"
    lab.write("lab_optim.py", f"{source}    def rate(self, *_): return float(open('rate').read())")
    for rate in ("0.01", "0.02"):
        lab.write("rate", rate)
        assert lab.call("train", *small.RUN, "optim._target_=lab_optim.Mine") and lab.trained


def test_kernel_that_the_probe_replaces_is_compared_by_hash(lab):
    def measure():
        lab.unload_modules()
        config = small.compose_config(*small.RUN) | {"attention": {"_target_": "lab_kernel.Mine"}}
        return probe.measure_behaviour(Recipe(config))

    source = "from archlab.model.kernels.reference import Reference\nclass Mine(Reference):\n"
    lab.write("lab_kernel.py", f"{source}    scale = 1\n    def lacks(self, needs): return 'a GPU'")
    old = measure()
    lab.edit("lab_kernel.py", "scale = 1", "scale = 2")
    assert old.probe and "lab_kernel" in old.describe_change(measure())


@pytest.mark.parametrize(("column", "factor"), [("flops", 1.1), ("train/loss", 1.01)])
def test_run_without_provenance_must_match_its_recorded_steps(lab, column, factor):
    command = "train", *small.RUN, "dropout=0.2", "out=run"
    lab.call(*command)
    Path("run", PROVENANCE).unlink()
    assert lab.call(*command) and not lab.trained
    Path("run", PROVENANCE).unlink()
    metrics = pd.read_csv("run/metrics.csv")
    metrics.assign(**{column: metrics[column] * factor}).to_csv("run/metrics.csv", index=False)
    assert "of step 1 was" in lab.call(*command, code=2)
