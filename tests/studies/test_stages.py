import json
import shutil

import pytest
import small
from synthetic import write_run

from archlab.errors import ExecutionError, InvalidInputError
from archlab.launch.launcher import Launcher
from archlab.runs.storage import read_config, read_result, write_result
from archlab.studies.checks import cost
from archlab.studies.planning import spec, stages
from archlab.studies.planning.overrides import get_override_key
from archlab.studies.planning.plan import list_stages
from archlab.studies.planning.study import Study
from archlab.studies.reports.arms import find
from archlab.studies.reports.verdicts import format_notes
from archlab.training.run import run_job

PRETRAINING = (
    "data=copy data.train_examples=200 data.test_examples=5 trainer.max_steps=6 batch.examples=5"
)
BASE = [*small.RUN, "decode.max_length=2", *(f"pretrain.{word}" for word in PRETRAINING.split())]


class InProcessLauncher(Launcher):
    """Trains in this process and records the job names."""

    def __init__(self):
        self.names = []

    def launch_jobs(self, jobs):
        failures = {}
        for job in jobs:
            self.names.append(job.name)
            try:
                run_job(job)
            except ExecutionError as error:
                failures[job.directory] = str(error)
        return failures


def build_study(directory, text, *overrides):
    (directory / "mine.yaml").write_text(f"base: {' '.join(BASE)}\n{text}")
    return Study(
        spec.read(directory / "mine.yaml", overrides),
        directory / "out",
        [],
        lambda _: InProcessLauncher(),
    )


def run_study(*arguments):
    (instance := build_study(*arguments)).run()
    return instance.launcher.names


@pytest.fixture
def unreported(monkeypatch):
    monkeypatch.setattr(Study, "write_report", lambda *_: None)


def test_pretraining_inherits_model_keys_but_not_task_keys():
    overrides = "arch=prefix size.width=8 optim.lr=1 batch.examples=2 batch.accumulate=2 data=copy"
    overrides += (
        " pretrain.arch=decoder-only +pretrain.a.b=1 pretrain.+c=2 pretrain.pretrain.data=scan"
    )
    actual = stages.select_pretraining_overrides(
        {get_override_key(override): override for override in overrides.split()}
    )
    expected = "arch=decoder-only size.width=8 batch.accumulate=2 +a.b=1 +c=2 pretrain.data=scan"
    assert actual == {get_override_key(override): override for override in expected.split()}


@pytest.mark.integration
def test_pretraining_is_per_seed_and_shared_between_arms(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cost, "SECONDS_MEASURED", 0)
    text = """
arms:
  causal: {arch: decoder-only}
  adapted: {arch: prefix, pretrain.arch: decoder-only}
  idle: {arch: decoder-only, trainer.max_steps: 0}
  scratch: {arch: prefix, pretrain: false}
seeds: 2
"""
    build_study(tmp_path, text).show_preview()
    assert "10 runs to train" in capsys.readouterr().out and not (tmp_path / "out").exists()
    names = run_study(tmp_path, text)
    assert len(names) == 10 and sum("pretraining" in name for name in names) == 2

    out = tmp_path / "out"
    causal, adapted, zero_steps, scratch = json.loads((out / "study.json").read_text())["arms"]
    assert "pretraining" not in scratch["runs"][0]
    init_hashes = set()
    for a, b, c in zip(causal["runs"], adapted["runs"], zero_steps["runs"], strict=True):
        assert a["pretraining"] == b["pretraining"]
        pretraining_directory = out / a["pretraining"][0]
        assert (
            read_config(pretraining_directory)["seed"] == a["seed"]
            and read_result(pretraining_directory)["steps"] == 6
        )
        weights = [
            (f / "model.safetensors").read_bytes() for f in (pretraining_directory, out / c["run"])
        ]
        assert weights[0] == weights[1]
        init_hashes.add(read_result(out / b["run"])["init"]["weights"])
    assert len(init_hashes) == 2

    reported = find([out]).arms[1].finished[1]
    for key in ("train_flops", "train_tokens", "train_seconds"):
        assert (
            reported.get_number(key)
            == read_result(pretraining_directory)[key] + read_result(out / b["run"])[key]
        )
    markdown = (out / "report.md").read_text()
    assert "Training costs include pretraining" in markdown and "Pretraining FLOPs" in markdown

    (moved := tmp_path / "moved").mkdir()
    shutil.move(out, moved / "out")
    shutil.rmtree(moved / "out" / b["run"])
    (resumed := build_study(moved, text)).write_report = lambda _: None
    resumed.run()
    assert resumed.launcher.names == ["adapted seed=1"]


def test_tuning_and_seeds_reuse_pretraining_with_fixed_seed(tmp_path, unreported):
    text = "arms: {a: pretrain.seed=5}\ntune: {lr: [0.01, 0.02], widen: 0}\nseeds: 2"
    expected = ["a, pretraining seed=5", "a lr=0.01", "a lr=0.02", "a seed=1"]
    assert run_study(tmp_path, text) == expected
    assert "intervals leave out its luck" in " ".join(format_notes(find([tmp_path / "out"]).arms))


def test_diverged_pretraining_stops_only_its_arm(tmp_path, unreported):
    text = "arms: {wild: pretrain.optim.weight_decay=1e30, b: pretrain=false}\nseeds: 1"
    instance = build_study(tmp_path, text)
    with pytest.raises(ExecutionError, match="wild seed=0: In pretraining: Training diverged"):
        instance.run()
    assert instance.launcher.names == ["wild, pretraining seed=0", "b seed=0"]
    diverged, finished = find([tmp_path / "out"]).arms
    assert (diverged.exclusions, len(finished.finished)) == ("1 diverged", 1)


@pytest.mark.parametrize(("solve", "stage"), [("steps", 1), ("pretraining", 0)])
def test_matching_counts_every_stage(tmp_path, solve, stage):
    text = "arms: [arch=prefix, arch=enc-dec, arch=prefix pretrain=false]\n"
    step_overrides = "trainer.max_steps=1000", "pretrain.trainer.max_steps=2000"
    (
        instance := build_study(
            tmp_path, f"{text}match: {{by: flops, solve: {solve}}}", *step_overrides
        )
    ).match_budgets()
    first, second, scratch = (list_stages(plan.build_recipe()) for plan in instance.plans)
    for arm in (second, scratch):
        assert sum(map(cost.count_flops, arm)) == pytest.approx(
            sum(map(cost.count_flops, first)), rel=1e-3
        )
    steps = [[recipe.trainer.max_steps for recipe in arm] for arm in (first, second)]
    assert steps[0][stage] != steps[1][stage] and steps[0][1 - stage] == steps[1][1 - stage]


def test_matching_includes_init_run_cost(tmp_path):
    init_flops = small.train_run(tmp_path / "first", "decode.max_length=1")["train_flops"]
    text = f"arms: [pretrain=false, pretrain=false init={tmp_path / 'first'}]\nmatch: flops"
    (instance := build_study(tmp_path, text, "trainer.max_steps=100")).match_budgets()
    scratch, continued = (cost.count_flops(plan.build_recipe()) for plan in instance.plans)
    assert continued + init_flops == pytest.approx(scratch, rel=0.01)


def test_last_stage_does_not_inherit_pretraining_optimizer(tmp_path):
    text = "arms: [pretrain=false, pretrain.optim=adamw pretrain.optim.lr=1e-4]"
    scratch, continued = (plan.build_recipe().optim for plan in build_study(tmp_path, text).plans)
    assert continued == scratch


def test_seeds_with_different_init_weights_are_not_pooled(tmp_path):
    for seed, weights in enumerate("aab"):
        directory = write_run(tmp_path / str(seed), seed=seed, examples=2)
        result = read_result(directory)
        result["identity"]["init"], result["init"] = weights, {"uncounted": "hf:gpt2"}
        write_result(directory, result)
    arms = find([tmp_path]).arms
    assert [len(arm.runs) for arm in arms] == [2, 1]
    assert "start from different weights" in arms[0].notes[0]
    assert any("hf:gpt2, whose cost is not counted" in note for note in format_notes(arms))


def test_holdout_overlapping_pretraining_data_raises_on_construction(tmp_path):
    (table := tmp_path / "pairs.tsv").write_text("".join(f"a {i}\tb {i}\n" for i in range(99)))
    keys = f"data=table data.train={table} data.source=0 data.target=1".split()
    overrides = *keys, *(f"pretrain.{key}" for key in keys)
    build_study(tmp_path, "arms: [arch=prefix]", *overrides)
    with pytest.raises(InvalidInputError, match="cut another val split"):
        build_study(tmp_path, "arms: [arch=prefix]", *overrides, "data.holdout=0.2")


def test_solved_size_applies_to_every_stage(tmp_path):
    text = "arms: [arch=enc-dec, arch=prefix]\nmatch: {by: parameters, to: 1e5}"
    (instance := build_study(tmp_path, text, "pretrain.pretrain.data=addition")).match_budgets()
    recipes = list_stages(instance.plans[1].build_recipe())
    assert [r.config["choices"]["data"] for r in recipes] == ["addition", "copy", "reverse"]
    assert [cost.count_parameters(r) for r in recipes] == pytest.approx([1e5] * 3, rel=0.02)


def test_time_matching_measures_every_stage(tmp_path):
    text = "arms: [arch=prefix]\nmatch: {by: time, to: 1000}"
    (instance := build_study(tmp_path, text, "validation.average=2")).match_budgets()
    assert instance.launcher.names == ["prefix, pretraining timing", "prefix timing"]
    assert instance.plans[0].solved["trainer.max_steps"] > 12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arms: {a: pretrain.size.width=32}", r"arm a: .*size\.width=32, not 16"),
        ("arms: {a: pretrain.dropout=2}", "arm a, pretraining: dropout=2"),
        ("arms: {a: pretrain=wikitext2}", "must be true or false"),
        ("arms: {a: pretrain.pretrain.dropout=0}", r"Add pretrain\.data"),
        ("arms: {a: pretrain.out=x}", "cannot be set for one stage"),
        ("arms: {a: batch.examples=0}", r"arm a: batch\.examples"),
        ("arms: [arch=prefix]\nmatch: {by: flops, to: 10}", "its other stages take"),
    ],
)
def test_invalid_stage_raises_before_pretraining(tmp_path, text, message):
    with pytest.raises(InvalidInputError, match=message):
        build_study(tmp_path, text).run()
    assert not (tmp_path / "out/pretraining").exists()
