import json
import math
import sys
from collections import Counter

import pytest
import small
import torch

from archlab.errors import ExecutionError, InvalidInputError
from archlab.launch.launcher import Launcher
from archlab.launch.local import Local
from archlab.runs.storage import WEIGHTS_FILE, read_config, read_result, write_config, write_result
from archlab.studies.checks import cost
from archlab.studies.planning import plan, preview, spec
from archlab.studies.planning.study import Study
from archlab.training.job import lock_run_directory
from archlab.training.provenance import build_identity, build_provenance
from archlab.training.recipe import Recipe, TrainerConfig

BASE = f"base: {' '.join(small.RUN)}\n"
TWO_ARMS = "cross: {arch: [enc-dec, prefix]}\nseeds: 2\n"
TUNED = TWO_ARMS + "tune: {lr: [0.001, 0.01, 0.1], widen: 2}\n"


class FakeLauncher(Launcher):
    """Writes results without training. The loss is lowest at the architecture's `best_lr`."""

    def __init__(self):
        self.jobs, self.best_lr, self.get_status = [], {}, lambda config: "finished"

    def check_recipe(self, recipe):
        recipe.build_design()

    def launch_jobs(self, jobs):
        for job in jobs:
            self.jobs.append(job)
            recipe, arch = Recipe(job.config), job.config["choices"]["arch"]
            loss = abs(math.log(recipe.optim.lr / self.best_lr.get(arch, 0.01)))
            result = {"status": self.get_status(job.config), "identity": build_identity(recipe)}
            result |= {"val": {"nll": loss}, "test": {"nll": -loss}, "message": "As scripted."}
            result["hardware"] = job.config["trainer"]["devices"]
            result["tokens_per_second"] = (
                1e7 / cost.count_parameters(recipe) / (1 + (arch == "prefix"))
            )
            job.directory.mkdir(parents=True, exist_ok=True)
            write_config(job.directory, job.config)
            (job.directory / WEIGHTS_FILE).unlink(missing_ok=True)
            build_provenance(job, recipe, result).write(job.directory)
            write_result(job.directory, result)
            (job.directory / WEIGHTS_FILE).touch()
        return {
            j.directory: "As scripted." for j in jobs if self.get_status(j.config) != "finished"
        }


class StudyHarness:
    def __init__(self, directory):
        self.directory, self.out, self.launcher = directory, directory / "out", FakeLauncher()

    def build_study(self, text, *overrides, name="mine", conf=()):
        path = self.directory / f"{name}.yaml"
        path.write_text(BASE + text)
        return Study(spec.read(path, overrides), self.out, list(conf), lambda _: self.launcher)

    def run_study(self, *arguments, **options):
        """Run a study and return the names of the jobs that it launched."""
        self.launcher.jobs.clear()
        self.build_study(*arguments, **options).run()
        return [job.name for job in self.launcher.jobs]

    def match_plans(self, *arguments):
        study = self.build_study(*arguments)
        study.match_budgets()
        return study.plans

    @property
    def arms(self):
        return {a["name"]: a for a in json.loads((self.out / "study.json").read_text())["arms"]}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    original_compose = plan.compose
    monkeypatch.setattr(
        plan,
        "compose",
        lambda overrides, conf: (
            original_compose(overrides, conf) if conf else small.compose_config(*overrides)
        ),
    )
    monkeypatch.setattr(Study, "write_report", lambda *_: None)
    return StudyHarness(tmp_path)


@pytest.mark.parametrize("by", ["count_parameters", "count_flops"])
@pytest.mark.parametrize("solve", ["width", "depth"])
def test_solved_sizes_match_budget_within_two_percent(bench, by, solve):
    arms = "arms: [arch=enc-dec, arch=prefix ffn=swiglu, arch=enc-dec arch.shared=true]\n"
    match = f"match: {{by: {by.removeprefix('count_')}, solve: {solve}}}"
    reference, *others = bench.match_plans(arms + match, "size.width=64", "size.depth=8")
    count_cost = getattr(cost, by)
    assert not reference.solved
    for other in others:
        error = count_cost(other.build_recipe()) / count_cost(reference.build_recipe()) - 1
        assert abs(error) <= 0.02
        assert f"{error:+z.2%}" in other.notes[0]
    assert any(f"size.{solve}" in other.solved for other in others)


def test_matched_flops_equal_flops_of_sampled_batches(bench):
    plans = bench.match_plans(TWO_ARMS + "match: flops", "trainer.max_steps=300")
    assert plans[1].solved["trainer.max_steps"] != 300
    for recipe in (p.build_recipe({"seed": 5}) for p in plans):
        model = small.build.build_meta_model(recipe.config, recipe.corpus.tokenizer.size)
        batches = map(recipe.order.get_batch, range(recipe.trainer.max_steps))
        actual = sum(
            model.count_training_flops(b.source_lengths, b.target_lengths) for b in batches
        )
        assert actual == pytest.approx(cost.count_flops(plans[0].build_recipe()), rel=0.01)


def test_match_target_is_number_arm_or_per_family(bench):
    for arm_plan in bench.match_plans(TWO_ARMS + "match: {by: parameters, to: 5e4}"):
        assert cost.count_parameters(arm_plan.build_recipe()) == pytest.approx(5e4, rel=0.02)
    assert [
        bool(p.solved) for p in bench.match_plans(TWO_ARMS + "match: {by: flops, to: prefix}")
    ] == [1, 0]
    crossed = "cross: {size.depth: [2, 6], arch: [enc-dec, prefix]}\n"
    plans = bench.match_plans(crossed + "match: {by: parameters, per: size.depth}")
    a, b, c, d = (cost.count_parameters(arm_plan.build_recipe()) for arm_plan in plans)
    assert (b, d) == pytest.approx((a, c), rel=0.02) and c > 2 * a


def test_active_parameters_exclude_inactive_experts(bench):
    arms = "arms: [ffn=relu, ffn=moe]\nmatch: active_parameters"
    dense, sparse = (
        arm_plan.build_recipe() for arm_plan in bench.match_plans(arms, "size.width=64")
    )
    assert cost.count_active_parameters(sparse) == pytest.approx(
        cost.count_parameters(dense), rel=0.02
    )
    assert cost.count_parameters(sparse) > 1.2 * cost.count_parameters(dense)


def test_time_is_measured_once(bench):
    study = TWO_ARMS + "match: time"
    assert bench.run_study(study, "trainer.max_steps=1000")[:2] == [
        "enc-dec timing",
        "prefix timing",
    ]
    a, b = (read_result(job.directory)["tokens_per_second"] for job in bench.launcher.jobs[:2])
    assert bench.arms["prefix"]["solved"] == {"trainer.max_steps": round(1000 * b / a)}
    assert bench.run_study(study, "trainer.max_steps=1000", "trainer.devices=2") == []
    with pytest.raises(InvalidInputError, match="timed on different machines"):
        extended = study.replace("prefix", "prefix, decoder-only")
        bench.run_study(extended, "trainer.max_steps=1000", "trainer.devices=2")


def test_time_matching_rejects_shared_device(bench):
    bench.launcher = Local(parallel=2)
    with pytest.raises(InvalidInputError, match=r"set launcher\.parallel=auto"):
        bench.build_study(TWO_ARMS + "match: time")


def test_time_matching_solves_for_width(bench):
    _, slower = bench.match_plans(TWO_ARMS + "match: {by: time, solve: width}", "size.width=64")
    assert slower.solved["size.width"] < 64 and abs(slower.budget_error) <= 0.05


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TWO_ARMS + "match: {by: parameters, to: 10}", "is at best .* off"),
        ("cross: {size.width: [16, 32]}\nmatch: parameters", "sets size.width, which match solves"),
        ("arms: {a: arch=enc-dec, b: norm=pre}", "arms a and b are the same"),
        ("arms: {a: dropout=0, b: dropout=2}", "In the arm b: dropout=2"),
        (TWO_ARMS + "metric: accuracy", "No arm is scored by accuracy"),
        ("arms: {a: attention=flash}", "In the arm a: attention=flash"),
    ],
)
def test_invalid_study_raises_before_training(bench, text, message):
    with pytest.raises(InvalidInputError, match=message):
        bench.run_study(text)
    assert not bench.launcher.jobs


@pytest.mark.parametrize(
    ("best", "chosen", "trials"), [(0.01, 0.01, 3), (0.1, 0.1, 4), (1e-4, 1e-4, 5), (1e3, 10, 5)]
)
def test_lr_grid_widens_with_equal_trial_counts(bench, best, chosen, trials):
    """The fake test loss is the negated validation loss, so tuning on it would fail this test."""
    bench.launcher.best_lr = {"prefix": best}
    names = bench.run_study(TUNED)
    assert Counter(name.split()[0] for name in names) == dict.fromkeys(bench.arms, trials + 1)
    assert [arm["lr"] for arm in bench.arms.values()] == [0.01, chosen]
    for arm in bench.arms.values():
        assert len(arm["tuning"]) == trials
        assert {"lr": arm["lr"], "run": arm["runs"][0]["run"]} in arm["tuning"]
        for run in arm["runs"]:
            config = read_config(bench.out / run["run"])
            assert (config["seed"], config["optim"]["lr"]) == (run["seed"], arm["lr"])
    assert bench.run_study(TUNED) == []


def test_rerun_trains_only_new_runs(bench):
    bench.run_study(TUNED + "match: parameters")
    extended = TUNED.replace("seeds: 2", "seeds: 3") + "match: parameters"
    assert bench.run_study(extended) == ["enc-dec seed=2", "prefix seed=2"]
    names = bench.run_study(extended.replace("prefix", "decoder-only, prefix"))
    assert len(names) == 5 and all(name.startswith("decoder-only") for name in names)
    renamed = extended.replace("cross: {arch: [enc-dec, prefix]}", "arms: {a: , b: arch=prefix}")
    assert bench.run_study(renamed, "trainer=ddp") == []


def test_arms_with_different_execution_keys_have_separate_runs(bench):
    assert len(bench.run_study("cross: {gradient_checkpointing: [0, 1]}\nseeds: 1")) == 2


@pytest.mark.parametrize("status", ["failed", "diverged"])
def test_failed_arm_does_not_stop_other_arms(bench, status):
    bench.launcher.get_status = lambda c: (
        status if c["choices"]["arch"] == "enc-dec" else "finished"
    )
    with pytest.raises(ExecutionError, match=r"enc-dec .*: As scripted") as error_info:
        bench.run_study(TUNED)
    assert "prefix" not in str(error_info.value)
    assert len({job.directory for job in bench.launcher.jobs}) == len(bench.launcher.jobs)
    failed, finished = bench.arms.values()
    assert failed["lr"] is None and "No learning rate" in failed["notes"][0]
    assert [read_result(bench.out / r["run"])["status"] for r in finished["runs"]] == [
        "finished"
    ] * 2
    bench.launcher.get_status = lambda config: "finished"
    if status == "failed":  # retried, since the failure may be transient
        assert len(bench.run_study(TUNED)) == 4
    else:
        assert min(trial["lr"] for trial in failed["tuning"]) == 1e-5


def test_diverged_tuning_trial_does_not_fail_study(bench):
    bench.launcher.get_status = lambda c: "diverged" if c["optim"]["lr"] > 0.05 else "finished"
    assert len(bench.run_study(TUNED)) == 8


def test_code_change_retrains_and_interpolations_resolve(bench, monkeypatch):
    conf = bench.directory / "conf"
    (conf / "position").mkdir(parents=True)
    (conf / "position/mine.yaml").write_text("_target_: my_scheme.Mine\nsalt: ${seed}")
    monkeypatch.syspath_prepend(bench.directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = """
from archlab.model.position import Position
class Mine(Position):
    def __init__(self, design, causal, salt):
        super().__init__(design, causal)
"""
    job_names = []
    for edit in ("", "    def bias(self, head, query, key): return (key - query).float()"):
        (bench.directory / "my_scheme.py").write_text(source + edit)
        job_names.append(bench.run_study("cross: {position: [rope, mine]}\nseeds: 2", conf=[conf]))
        del sys.modules["my_scheme"]
    assert len(job_names[0]) == 4 and job_names[1] == [
        "position=mine seed=0",
        "position=mine seed=1",
    ]
    assert [job.config["position"]["salt"] for job in bench.launcher.jobs] == [0, 1]


def test_data_change_retrains(bench):
    table, path = bench.directory / "pairs.tsv", bench.directory / "own.yaml"
    keys = f"data=table data.train={table} data.source=0 data.target=1"
    path.write_text(f"base: {keys}\narms: [arch=prefix]\nseeds: 1")
    for row_count in (50, 51):
        table.write_text("".join(f"a {i}\tb {i}\n" for i in range(row_count)))
        Study(spec.read(path), bench.out, [], lambda _: bench.launcher).run()
    assert len({job.directory for job in bench.launcher.jobs}) == 2


def test_output_directory_rejects_different_study(bench, monkeypatch):
    bench.run_study(TWO_ARMS)
    before = bench.arms
    with pytest.raises(InvalidInputError, match="holds the study mine, not other"):
        bench.run_study(TWO_ARMS, name="other")
    with pytest.raises(
        InvalidInputError, match=r"trainer.max_steps=12 is now trainer.max_steps=13"
    ):
        bench.run_study(TWO_ARMS, "trainer.max_steps=13")
    monkeypatch.setattr("archlab.training.job.LOCK_TIMEOUT_SECONDS", 0)
    with lock_run_directory(bench.out), pytest.raises(InvalidInputError, match="Another process"):
        bench.run_study(TWO_ARMS)
    assert bench.arms == before
    assert bench.run_study(TWO_ARMS + "name: mine", name="other") == []
    bench.out = bench.out / before["prefix"]["runs"][0]["run"]
    with pytest.raises(InvalidInputError, match="contains other output"):
        bench.run_study(TWO_ARMS)


def test_dry_run_counts_pending_runs_and_writes_nothing(bench, capsys):
    bench.build_study(TUNED).show_preview()
    assert "8 runs to train" in capsys.readouterr().out
    assert not bench.out.exists()
    bench.run_study(TUNED)
    bench.build_study(TUNED.replace("seeds: 2", "seeds: 4")).show_preview()
    assert "4 runs to train" in capsys.readouterr().out


def test_quickstart_dry_run_prints_time_estimate(tmp_path, monkeypatch, capsys):
    from archlab import study

    monkeypatch.setattr(cost, "SECONDS_MEASURED", 0)
    monkeypatch.setattr(sys, "argv", ["", "study=quickstart", f"out={tmp_path}/a", "dry_run=true"])
    study.main()
    stdout = capsys.readouterr().out
    assert "15 runs to train" in stdout and "Estimated time: " in stdout
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("parallel", "devices", "busy"),
    [("auto", 1, 8), (1, 1, 1), (2, 2, 4), (1, "auto", 8), (16, 1, 8)],
)
def test_estimate_counts_only_used_gpus(monkeypatch, parallel, devices, busy):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    trainer = TrainerConfig("gpu", devices, 1, "auto", "auto", 10, False)
    assert preview.count_used_gpus(Local(parallel), trainer) == busy


@pytest.mark.parametrize(
    "how",
    [
        pytest.param("launcher.parallel=2", marks=pytest.mark.processes),
        pytest.param("trainer=ddp", marks=pytest.mark.slow),
    ],
)
def test_study_command_end_to_end(tmp_path, how):
    arms = "arms: {a: arch=enc-dec, b: arch=prefix, wild: optim.weight_decay=1e30}\n"
    (tmp_path / "mine.yaml").write_text(f"{BASE}{arms}match: parameters\nseeds: 2")
    process = small.run_command("study", "study=mine.yaml", how, cwd=tmp_path)
    assert process.returncode == 1 and "wild seed=1: Training diverged" in process.stderr, (
        process.stderr
    )
    assert "Traceback" not in process.stderr
    out = tmp_path / "runs/mine"
    assert "2 diverged" in (out / "report.md").read_text()
    a, b, _ = (
        [read_result(out / run["run"]) for run in arm["runs"]]
        for arm in json.loads((out / "study.json").read_text())["arms"]
    )
    assert b[0]["parameters"] == pytest.approx(a[0]["parameters"], rel=0.02)
    assert a[0]["train_tokens"] == b[0]["train_tokens"] != b[1]["train_tokens"]  # paired by seed
    assert a[0]["hardware"]["devices"] == 1 + (how == "trainer=ddp")
