"""A directory keeps the defaults that it was created under."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import small

from archlab.config import composition
from archlab.launch import sweep
from archlab.runs.storage import read_config

pytestmark = pytest.mark.integration

RELEASED = Path(__file__).parents[1] / "released/0.3.1"


@pytest.fixture
def edit_default(lab, tmp_path, monkeypatch):
    """Edit a copy of conf/, as a release would."""

    def clear_caches():
        composition.read_builtin_yaml.cache_clear()
        sweep.compose_cached.cache_clear()

    def edit_default(name, old, new):
        if tmp_path / "shipped" != composition.CONF:
            monkeypatch.setattr(
                composition, "CONF", shutil.copytree(composition.CONF, tmp_path / "shipped")
            )
        lab.edit(composition.CONF / name, old, new)
        clear_caches()

    yield edit_default
    clear_caches()


def list_values(jobs, section, key):
    return [job.config[section][key] for job in jobs]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            ("optim/muon.yaml", "momentum: 0.9", "momentum: 0.8"),
            "optim.momentum=0.9 (the default is now 0.8)",
        ),
        (
            ("config.yaml", "optim: muon", "optim: adamw"),
            "under: optim=muon (the default is now adamw).",
        ),
    ],
)
def test_study_gives_stored_defaults_to_new_seeds_and_arms(lab, edit_default, edit, message):
    lab.write("study.yaml", f"base: {' '.join(small.RUN)}\narms: [arch=enc-dec]\nseeds: 1")
    lab.call("study", "study=study.yaml", "out=out")
    expected = lab.trained[0].config["optim"]
    edit_default(*edit)
    assert message in lab.call("study", "study=study.yaml", "out=out", "seeds=2")
    assert [(job.config["seed"], job.config["optim"]) for job in lab.trained] == [(1, expected)]
    lab.edit("study.yaml", "[arch=enc-dec]", "[arch=prefix, arch=enc-dec]")
    lab.call("study", "study=study.yaml", "out=out")
    assert [(job.name, job.config["optim"]) for job in lab.trained] == [("prefix seed=0", expected)]
    assert "stored defaults" not in lab.call("study", "study=study.yaml", "out=fresh")
    assert lab.trained[0].config["optim"] != expected


def test_released_study_keeps_its_defaults(lab, edit_default):
    shutil.copytree(RELEASED, Path(), dirs_exist_ok=True)
    edit_default("arch/prefix.yaml", "restart_positions: false", "restart_positions: true")
    edit_default("config.yaml", "initialisation: zero", "initialisation: xavier")
    printed = lab.call("study", "study=study.yaml", "out=study", "seeds=3")
    assert "arch.restart_positions=False" in printed and "model.initialisation=zero" in printed
    assert [job.name for job in lab.trained] == ["enc-dec seed=2", "prefix seed=2"]
    assert list_values(lab.trained, "model", "initialisation") == ["zero", "zero"]
    assert list(pd.read_csv("study/report.csv").seeds) == [3, 3]


def test_study_with_pretraining_keeps_defaults_of_both_stages(lab, edit_default):
    stage = [
        f"pretrain.{o}" for o in (*small.RUN[:3], "trainer.max_steps=2", "data.train_lengths=3")
    ]
    arms = "arms: {scratch: pretrain=false, staged: pretrain.norm.kind=rms}"
    lab.write("study.yaml", f"base: {' '.join([*small.RUN, *stage])}\n{arms}\nseeds: 1")
    assert "stored defaults" not in lab.call("study", "study=study.yaml", "out=out")
    assert "stored defaults" not in lab.call("study", "study=study.yaml", "out=out")
    assert not lab.trained
    edit_default("position/rope.yaml", "10000", "500")
    edit_default("optim/muon.yaml", "momentum: 0.9", "momentum: 0.8")
    lab.call("study", "study=study.yaml", "out=out", "seeds=2")
    assert list_values(lab.trained, "position", "base") == [10000] * 3
    assert list_values(lab.trained, "optim", "momentum") == [0.9] * 3


def test_run_and_sweep_directories_keep_their_defaults(lab, edit_default):
    lab.call("train", *small.RUN, "out=run")
    lab.call("train", "-m", *small.RUN, "out=sweep")
    edit_default("position/rope.yaml", "10000", "500")
    assert "position.base=10000" in lab.call("train", *small.RUN, "out=run") and not lab.trained
    lab.call("train", "-m", *small.RUN, "seed=0,1", "out=sweep")
    assert [(j.config["seed"], j.config["position"]["base"]) for j in lab.trained] == [(1, 10000)]
    refusal = lab.call("train", *small.RUN, "position.base=500", "out=run", code=2)
    assert "position.base was 10000, is now 500" in refusal


def test_unnamed_run_keeps_defaults_only_across_releases(lab, edit_default, monkeypatch):
    lab.call("train", *small.RUN)
    edit_default("position/rope.yaml", "10000", "500")
    with monkeypatch.context() as patch:
        patch.setattr("archlab.launch.stored.__version__", "99")
        assert "stored defaults" in lab.call("train", *small.RUN) and not lab.trained
    lab.call("train", *small.RUN)
    assert list_values(lab.trained, "position", "base") == [500]


def test_dropped_override_and_edited_user_yaml_are_not_defaults(lab):
    lab.write("conf/position/mine.yaml", "defaults: [rope]\nbase: 100.0")
    lab.write("conf/experiment/mine.yaml", "# @package _global_\ndropout: 0.1\noptim: {lr: 0.02}")
    command = "train", "-cd", "conf", *small.RUN, "position=mine", "+experiment=mine", "out=run"
    lab.call(*command, "loss.label_smoothing=0.1")
    assert "loss.label_smoothing was 0.1, is now 0" in lab.call(*command, code=2)
    command += ("loss.label_smoothing=0.1",)
    lab.edit("conf/experiment/mine.yaml", "dropout: 0.1\n", "")
    assert "dropout was 0.1, is now 0" in lab.call(*command, code=2)
    lab.edit("conf/experiment/mine.yaml", "optim", "dropout: 0.1\noptim")
    lab.edit("conf/position/mine.yaml", "100", "200")
    assert "position.base was 100, is now 200" in lab.call(*command, code=2)


def test_stored_class_outside_archlab_is_never_a_default(lab):
    lab.write("lab_trap.py", "open('imported', 'w')")
    lab.call("train", *small.RUN, "out=run")
    lab.edit("run/config.yaml", read_config(Path("run"))["ffn"]["_target_"], "lab_trap.Layer")
    assert "holds a different run" in lab.call("train", *small.RUN, "out=run", code=2)
    assert not Path("imported").exists()


def test_file_included_by_user_yaml_is_not_a_default(lab):
    lab.write("conf/experiment/common.yaml", "# @package _global_\ndropout: 0.1")
    lab.write("conf/experiment/mine.yaml", "# @package _global_\ndefaults: [common]")
    command = "train", "-cd", "conf", *small.RUN, "+experiment=mine", "out=run"
    lab.call(*command)
    lab.edit("conf/experiment/common.yaml", "0.1", "0.3")
    assert "dropout was 0.1, is now 0.3" in lab.call(*command, code=2)


def test_study_keeps_defaults_of_compression_methods(lab, edit_default, monkeypatch):
    text = "arms: [arch=prefix]\nseeds: 1\ncompress: [prune]\ntimed: false"
    lab.write("study.yaml", f"base: {' '.join(small.RUN)}\n{text}")
    lab.call("study", "study=study.yaml", "out=out")
    runs = set(Path("out/runs").iterdir())
    edit_default("method/prune.yaml", "neurons: 0.3", "neurons: 0.6")
    monkeypatch.setattr("archlab.deploy.choice.CONF", composition.CONF)
    for _ in range(2):
        assert "method.neurons=0.3" in lab.call("study", "study=study.yaml", "out=out")
    assert set(Path("out/runs").iterdir()) == runs
