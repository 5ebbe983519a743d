"""Output of the real logging clients, parsed with their own readers. W&B stays offline."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import small
import yaml

from archlab import dashboard
from archlab.config.composition import compose
from archlab.errors import ExecutionError, InvalidInputError
from archlab.launch.launcher import Launcher
from archlab.runs.storage import read_result, write_result
from archlab.studies.planning import spec
from archlab.studies.planning.study import Study
from archlab.studies.reports.runs import Arm, RunRecord
from archlab.studies.workspace import get_panel_titles
from archlab.training.job import Job
from archlab.training.logger import MirroringLogger
from archlab.training.module import TrainingModule
from archlab.training.recipe import Recipe
from archlab.training.run import run_job


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Use a temporary home directory, with no W&B key in it or in the environment."""
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC", "WANDB_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


def run_wandb_leet(command, directory, *options):
    (offline_run,) = directory.glob("wandb/offline-run-*")
    command_line = [sys.executable, "-m", "wandb", "leet", command, offline_run, *options]
    return subprocess.check_output(command_line, text=True, timeout=60)


def read_wandb_table(directory, name):
    (file,) = directory.glob(f"wandb/offline-run-*/files/media/table/{name}_*")
    content = json.loads(file.read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def read_wandb_curve(directory):
    rows = json.loads(run_wandb_leet("history", directory, "--keys", "train/loss,flops"))["rows"]
    assert [row["flops"] for row in rows] == [
        int(r["flops"]) for r in small.read_metrics(directory)
    ]
    return [(row["_step"], row["train/loss"]) for row in rows if "train/loss" in row]


def read_tensorboard_curve(directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory / "tensorboard"), purge_orphaned_data=False).Reload()
    assert events.Scalars("test/chrf")[0].step == 12
    return [(event.step, event.value) for event in events.Scalars("train/loss")]


@pytest.mark.parametrize(
    ("logger", "curve"), [("wandb", read_wandb_curve), ("tensorboard", read_tensorboard_curve)]
)
def test_resumed_run_logs_each_step_once(logger, curve, tmp_path):
    directory, overrides = tmp_path / "run", (f"logger={logger}", "checkpoint.every_steps=5")
    training_step = TrainingModule.training_step

    def crash_at_step_9(self, micro_batch):
        if micro_batch.step == 9:  # steps 6 to 8 are logged, and lost
            raise MemoryError
        return training_step(self, micro_batch)

    with (
        mock.patch.object(TrainingModule, "training_step", crash_at_step_9),
        pytest.raises(ExecutionError),
    ):
        small.train_run(directory, *overrides)
    before = [path.name for path in directory.glob("wandb/*/*.wandb")]
    assert small.train_run(directory, *overrides)["resumed_from_step"] == 5
    assert [path.name for path in directory.glob("wandb/*/*.wandb")] == before  # named by the id
    steps, losses = zip(*curve(directory), strict=True)
    assert steps == tuple(range(1, 13))
    assert losses == pytest.approx(
        [float(row["train/loss"]) for row in small.read_metrics(directory)]
    )


class InProcessLauncher(Launcher):
    def launch_jobs(self, jobs):
        for job in jobs:
            run_job(job)
        return {}


def test_study_logs_runs_tables_and_dashboard(tmp_path, monkeypatch, capsys):
    path, out = tmp_path / "it's mine.yaml", tmp_path / "out"
    path.write_text(
        f"cross: {{arch: {small.ARCHS[:3]}}}\nseeds: 1\nmetric: chrf\n"
        "tune: {lr: [0.01, 0.02], widen: 0}"
    )
    monkeypatch.setattr("archlab.studies.reports.documents.write_report", lambda *_: None)
    Study(
        spec.read(path, [*small.RUN, "logger=wandb"]), out, [], lambda _: InProcessLauncher()
    ).run()
    assert "To upload: wandb sync" in capsys.readouterr().err

    arms, ids = json.loads((out / "study.json").read_text())["arms"], set()
    assert len(list(out.glob("runs/*/wandb"))) == 3
    for arm, row in zip(arms, read_wandb_table(out, "comparison"), strict=True):
        directory = out / arm["runs"][0]["run"]
        logged, result = json.loads(run_wandb_leet("summary", directory)), read_result(directory)
        ids.add(logged["run_id"])
        assert logged["name"] == f"{arm['name']} seed=0"
        expected = {"arm": arm["name"], "arch": arm["name"], "optim.lr": arm["lr"], "seed": 0}
        assert logged["config"].items() >= expected.items()
        assert logged["summary"]["test/chrf"] == row["test.chrf"] == result["test"]["chrf"]
        scoped_key = f"apart/{result['identity']['data']['val_spans'][:8]}/val/bits_per_byte"
        assert logged["summary"][scoped_key] == result["val"]["bits_per_byte"]
        outputs = [sample["hypothesis"] for sample in read_wandb_table(directory, "samples")]
        assert outputs == (directory / "test.hyp").read_text().splitlines()
    assert len(ids) == 3
    assert re.search(r'run_group: +"it_s_mine"', run_wandb_leet("inspect", directory))
    assert sum(trial["chosen"] for trial in read_wandb_table(out, "tuning")) == 3

    (out / "runs/dropped/wandb").mkdir(parents=True)
    (out / "runs/dropped/wandb/id").write_text("stale")
    monkeypatch.setattr(sys, "argv", ["", f"study={out}", "entity=us", "dry_run=true"])
    dashboard.main()
    view = json.loads(capsys.readouterr().out)["section"]
    assert [f["value"] for f in view["runSets"][0]["filters"]["filters"]] == [
        "it_s_mine",
        ["stale"],
    ]
    panels = [p["config"] for s in view["panelBankConfig"]["sections"] for p in s["panels"]]
    panel_keys = {
        key for p in panels for key in [*p.get("metrics", []), p.get("xAxis"), p.get("yAxis")]
    }
    assert {"test/chrf", "flops"} <= panel_keys
    assert {key.removeprefix("summary:") for key in panel_keys - {None}} <= logged["summary"].keys()
    sys.argv.pop()
    with pytest.raises(SystemExit, match="2"):  # offline: exits with an error, sends nothing
        dashboard.main()
    assert "wandb login" in capsys.readouterr().err


def test_incomparable_losses_get_separate_panels():
    def make_arm(name, objective, spans):
        result = {f"identity.data.{split}_spans": spans for split in ("val", "test")}
        result |= {"test.nll": 1.0, "val.bits_per_byte": 1.0}
        return Arm(name, [RunRecord(Path(), "0", "finished", {"objective": objective}, result)], {})

    arms = [
        make_arm("a", "prefix-lm", "x"),
        make_arm("b", "prefix-lm", "x"),
        make_arm("c", "denoising", "y"),
    ]
    assert get_panel_titles("val/bits_per_byte", arms[:2]) == {
        "val/bits_per_byte": "val/bits_per_byte"
    }
    assert get_panel_titles("val/bits_per_byte", arms) == {
        "apart/x/val/bits_per_byte": "val/bits_per_byte (a, b)",
        "apart/y/val/bits_per_byte": "val/bits_per_byte (c)",
    }
    assert [*get_panel_titles("train/loss", arms)] == [
        f"apart/{objective}/train/loss" for objective in ("prefix-lm", "denoising")
    ]
    assert not get_panel_titles("val/log_rank", arms)


@pytest.mark.parametrize("service", ["no key", "up", "down"])
def test_wandb_is_online_only_with_key_and_reachable_service(service, tmp_path, monkeypatch):
    """`wandb.init` is mocked. When online, its run already contains steps 1 to 7."""
    import wandb

    def mock_init(**options):
        if service == "down" and "mode" not in options:
            raise wandb.errors.CommError("No route.")
        mock_run.step = 0 if options.get("mode") == "offline" else 8
        return mock_run

    mock_run = mock.Mock()
    monkeypatch.setattr(wandb, "init", mock.Mock(side_effect=mock_init))
    monkeypatch.setattr(wandb, "setup", mock.Mock())
    if service != "no key":
        monkeypatch.setattr(wandb, "login", mock.Mock(return_value=True))
    config = small.compose_config(*small.RUN, "logger=wandb")
    logger = Recipe(config).logger
    (tmp_path / "metrics.csv").write_text("step\n1\n2\n3\n4\n5\n")
    spans = {"val_spans": "1", "test_spans": "2"}
    write_result(tmp_path, {"status": "running", "identity": {"data": spans}})
    logger.start(Job(config, tmp_path, "test"), 5)
    for step in range(6, 11):
        logger.log({"step": step})
    steps = [call.kwargs["step"] for call in mock_run.log.call_args_list]
    assert steps == list(range(8 if service == "up" else 1, 11))
    assert (wandb.init.call_args.kwargs.get("resume") == "allow") == (service == "up")


@pytest.mark.parametrize("logger", ["wandb", "tensorboard"])
def test_logger_package_is_required_only_when_selected(logger, monkeypatch):
    config = small.compose_config(*small.RUN, f"logger={logger}")
    monkeypatch.setitem(sys.modules, logger, None)
    assert not isinstance(Recipe(small.compose_config(*small.RUN)).logger, MirroringLogger)
    with pytest.raises(
        InvalidInputError, match=f"For the {logger} extra, run: .* install .*'{logger}>="
    ):
        Recipe(config)


def test_wandb_sweep_file_produces_valid_overrides():
    sweep = yaml.safe_load((Path(__file__).parents[2] / "experiments/wandb-sweep.yaml").read_text())
    fixed = [argument for argument in sweep["command"] if "=" in argument]
    for index, bound in ((0, "min"), (-1, "max")):
        values = {k: p.get("values", [p.get(bound)])[index] for k, p in sweep["parameters"].items()}
        recipe = Recipe(compose(fixed + [f"{key}={value}" for key, value in values.items()]))
        assert recipe.optim.lr == values["optim.lr"] and isinstance(recipe.logger, MirroringLogger)
    assert sweep["metric"]["name"].startswith("val/")
