import os
import socket
import subprocess
import sys
from pathlib import Path

import faults
import pytest
import small
from forks import RankPool

from archlab import train
from archlab.config.arguments import expand_sweep
from archlab.config.composition import compose
from archlab.errors import InvalidInputError
from archlab.launch import sweep
from archlab.runs.storage import read_config, read_result
from archlab.runtime import distributed

FAULTY_RUN = *small.RUN, "optim._target_=faults.Muon"


def run_train(*arguments):
    """Run the train command in this process, and return its exit code."""
    original_argv, sys.argv = sys.argv, ["train", *map(str, arguments)]
    try:
        train.main()
    except SystemExit as exit_error:
        return exit_error.code
    finally:
        sys.argv = original_argv
    return 0


def read_statuses(parent, key):
    runs = [path.parent for path in parent.glob("*/result.json")]
    return {read_config(run)["optim"][key]: read_result(run)["status"] for run in runs}


def get_sweep_directories(*overrides):
    jobs = expand_sweep(overrides)
    arms, _ = sweep.build_sweep_jobs(
        [compose(job_overrides) for job_overrides, _ in jobs], jobs, []
    )
    return [job.directory for job in arms]


def get_run_directory(*overrides):
    return sweep.build_single_job(compose(overrides), overrides, []).directory


def test_directory_name_lists_non_default_settings():
    directory = get_run_directory("optim.lr=0.005", "position=alibi", "arch=prefix", "trainer=cpu")
    assert str(directory)[:-8] == "runs/prefix_scan_seed-0_position-alibi_lr-0.005_"
    assert directory == get_run_directory(
        "arch=prefix", "seed=0", "ffn=relu", "position=alibi", "optim.lr=5e-3"
    )


def test_sweep_arm_directory_matches_single_run_directory():
    assert get_sweep_directories("seed=0,1", "trainer=ddp") == [
        get_run_directory(),
        get_run_directory("seed=1"),
    ]


def test_arms_differing_only_in_execution_keys_get_separate_directories():
    baseline, accumulated = get_sweep_directories("batch.accumulate=1,2", "out=here")
    assert baseline.parent == accumulated.parent == Path("here")
    assert baseline != accumulated and "accumulate-2" in accumulated.name


def test_interpolated_out_sets_each_arm_directory():
    assert get_sweep_directories("seed=0,1", "out=s${seed}") == [Path("s0"), Path("s1")]


def test_launcher_keys_cannot_be_swept():
    with pytest.raises(InvalidInputError, match="one launcher"):
        get_sweep_directories("launcher.parallel=1,2")


@pytest.mark.parametrize("trainer", ["cpu", "ddp"])
@pytest.mark.processes
def test_sweep_continues_after_failed_arms(tmp_path, monkeypatch, capsys, trainer):
    monkeypatch.setenv(
        "FAULT", faults.encode_fault("SIGKILL", 2, rank=int(trainer == "ddp"), lr=0.02)
    )
    exit_code = run_train(
        "-m", f"trainer={trainer}", *FAULTY_RUN, "optim.lr=-1,0.02,0.01", f"out={tmp_path}"
    )
    assert exit_code == 1
    assert read_statuses(tmp_path, "lr") == {0.02: "failed", 0.01: "finished"}
    out, err = capsys.readouterr()
    assert "optim.lr=0.01 " in out and "optim.lr=0.02, seed 0: failed" in out
    _, rejected, killed = err.partition("2 of 3 arms did")[2].splitlines()
    assert rejected.startswith("  optim.lr=-1: optim.lr=-1 must be above 0")
    assert killed.startswith("  optim.lr=0.02: ") and "SIGKILL" in killed


@pytest.mark.processes
def test_sigint_to_process_group_saves_without_traceback(tmp_path):
    environment = os.environ | {
        "PYTHONPATH": faults.TESTS_DIRECTORY,
        "FAULT": faults.encode_fault("ctrl-c", 5),
    }
    arguments = "trainer=ddp", *FAULTY_RUN, f"out={tmp_path}"
    process = small.run_command("train", *arguments, env=environment, start_new_session=True)
    assert process.returncode == 130
    assert "Stopped by SIGINT" in process.stderr and "Traceback" not in process.stderr
    assert run_train(*arguments) == 0
    # The signal is sent in step 5, and may reach a rank before that step's signal all-reduce.
    assert read_result(tmp_path)["resumed_from_step"] in (5, 6)


@pytest.mark.slow
def test_ranks_save_and_exit_when_launcher_is_killed(tmp_path):
    fault = faults.encode_fault("kill-launcher", 5)
    environment = os.environ | {"PYTHONPATH": faults.TESTS_DIRECTORY, "FAULT": fault}
    arguments = "trainer=ddp", *FAULTY_RUN, "trainer.max_steps=100000", f"out={tmp_path}"
    assert small.run_command("train", *arguments, env=environment).returncode == -9
    assert "Saved at step" in read_result(tmp_path)["message"]


def run_train_with_rank_seed(*arguments):
    return run_train(*arguments, f"seed={distributed.get_rank()}")


@pytest.mark.processes
def test_externally_launched_ranks_train_one_run(tmp_path):
    pool = RankPool(2, tmp_path)
    try:
        assert pool(run_train_with_rank_seed, *small.RUN, f"out={tmp_path / 'run'}") == [2, 2]
        assert not (tmp_path / "run").exists()
        assert pool(run_train, *small.RUN, f"out={tmp_path / 'run'}") == [0, 0]
    finally:
        pool.close()
    assert read_result(tmp_path / "run")["hardware"]["devices"] == 2


@pytest.mark.processes
def test_torchrun_sweep_continues_after_rank_is_killed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command_line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command_line += [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "-m",
        "archlab.train",
        "-m",
    ]
    command_line += ["trainer=ddp", *FAULTY_RUN, "optim.lr=0.02,0.01", f"out={tmp_path}"]
    environment = {
        "PYTHONPATH": faults.TESTS_DIRECTORY,
        "FAULT": faults.encode_fault("SIGKILL", 2, 1, lr=0.02),
    }
    environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    process = subprocess.run(
        command_line, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 1
    assert "  optim.lr=0.02: Rank 1: The process died" in process.stderr
    assert read_statuses(tmp_path, "lr") == {0.02: "failed", 0.01: "finished"}
    assert process.stdout.count("Params") == 1


@pytest.mark.parametrize(
    ("variables", "terminal", "launched"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False, False),  # a batch script
        ({"SLURM_STEP_NUM_TASKS": "4"}, True, False),  # srun --pty bash
        ({"SLURM_STEP_NUM_TASKS": "1"}, False, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, False, True),
    ],
)
def test_only_noninteractive_multitask_srun_step_is_distributed(
    monkeypatch, variables, terminal, launched
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "isatty", lambda _: terminal)
    assert distributed.is_launched() == launched
