"""Integration tests on a real two-node Slurm cluster, which slurm.sh starts on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import faults
import pytest
import small

from archlab.errors import InvalidInputError
from archlab.launch.local import Local
from archlab.launch.slurm import Slurm
from archlab.launch.slurm_jobs import query_job_states, run_slurm_command
from archlab.runs.storage import read_config, read_result
from archlab.training import checkpoints

pytestmark = pytest.mark.cluster
SCRIPT_DIRECTORY = Path(__file__).parent
RUN = *small.RUN, "dropout=0.2", "optim._target_=faults.Muon", "checkpoint.every_steps=3"
TWO_NODES = "launcher=slurm", "trainer=ddp", "trainer.devices=1", "trainer.num_nodes=2"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [str(listener.getsockname()[1]) for listener in listeners]
    # Unix socket paths have a length limit, which pytest's temporary directories may exceed.
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", f"{directory}/slurm.conf")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("PYTHONPATH", faults.TESTS_DIRECTORY, prepend=os.pathsep)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        try:
            subprocess.run(
                ["bash", SCRIPT_DIRECTORY / "slurm.sh", "start", directory, *ports], check=True
            )
            yield
        finally:
            subprocess.run(["bash", SCRIPT_DIRECTORY / "slurm.sh", "stop", directory], check=True)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    run_slurm_command("scancel", "--me")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = faults.make_job(tmp_path_factory.mktemp("unbroken"), "trainer.devices=2")
    Local().run_single_job(job)
    return faults.read_outputs(job.directory)


@pytest.fixture
def submit():
    """Return a function that starts the train command, which waits for its Slurm jobs."""

    def start_command(*arguments):
        command_line = [sys.executable, "-m", "archlab.train", *arguments]
        processes.append(subprocess.Popen(command_line, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    processes = []
    yield start_command
    for process in processes:
        process.kill()


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, query_job_states()
        time.sleep(0.2)
    return value


def list_jobs_in_state(state):
    return [job_id for job_id, job_state in query_job_states().items() if job_state == state]


def wait_for_checkpoint():
    """Wait for the first checkpoint, and return the id of the running job."""
    wait_until(lambda: checkpoints.list_checkpoints(Path("run")))
    return list_jobs_in_state("RUNNING")[0]


def restart_requeued_job(job_id):
    """Start the requeued `job_id` immediately, skipping Slurm's two-minute delay."""
    wait_until(lambda: job_id in list_jobs_in_state("PENDING"))
    assert "Saved at step" in read_result(Path("run"))["message"]
    Path("slowly").unlink()
    time.sleep(2)  # Slurm revokes the credential of a job that restarts within the same second
    run_slurm_command("scontrol", "update", f"JobId={job_id}", "StartTime=now")


@pytest.fixture
def slowly(monkeypatch):
    """Delay each step after the first checkpoint by seconds, while the file `slowly` exists."""
    monkeypatch.setenv(
        "FAULT", "\n".join(faults.encode_fault("dawdle", step) for step in range(4, 13))
    )
    Path("slowly").touch()


def assert_resumed(expected):
    assert read_result(Path("run"))["resumed_from_step"] > 3
    assert faults.read_outputs(Path("run")) == expected


def test_sweep_submits_one_array_and_reports_failures(monkeypatch, submit, unbroken):
    monkeypatch.setenv("FAULT", faults.encode_fault("SIGKILL", 5, rank=1, lr=0.02))
    before = query_job_states().keys()
    command = submit("-m", *TWO_NODES, *RUN, "optim.lr=0.02,1e30,0.01", "out=sweep")
    summary = command.communicate(timeout=400)[1].partition("2 of 3 arms did not finish")[2]
    assert command.returncode == 1
    assert "optim.lr=0.02: Rank 1: The process died" in summary
    assert "optim.lr=1e+30: Training diverged" in summary
    assert len({job.partition("_")[0] for job in query_job_states().keys() - before}) == 1
    runs = {read_config(run)["optim"]["lr"]: run for run in Path("sweep").iterdir()}
    assert "Rank 1" in read_result(runs[0.02])["message"]
    assert faults.read_outputs(runs[0.01]) == unbroken


def test_job_with_failed_rank_is_not_requeued(slowly, monkeypatch, submit):
    """srun sends SIGTERM to the surviving rank, which must not be treated as pre-emption."""
    monkeypatch.setenv(
        "FAULT", f"{faults.encode_fault('dawdle', 2)}\n{faults.encode_fault('memory', 2, 1)}"
    )
    command = submit(*TWO_NODES, *RUN, "out=run")
    assert "Rank 1: Out of memory" in command.communicate(timeout=100)[1]
    assert read_result(Path("run"))["status"] == "failed"


def test_time_limit_saves_and_requeues(slowly, submit, unbroken):
    command = submit(*TWO_NODES, *RUN, "out=run")
    job_id = wait_for_checkpoint()
    # So the warning is now due.
    run_slurm_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=2")
    wait_until(lambda: job_id not in list_jobs_in_state("RUNNING"))
    run_slurm_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=60")
    restart_requeued_job(job_id)
    assert command.wait(180) == 0
    assert_resumed(unbroken)


def test_preempted_job_saves_and_new_command_reattaches(slowly, submit, unbroken):
    command = submit(*TWO_NODES, *RUN, "out=run")
    job_id = wait_for_checkpoint()
    command.send_signal(signal.SIGHUP)
    assert f"scancel {job_id}" in command.communicate(timeout=30)[1]
    command = submit(*TWO_NODES, *RUN, "out=run")
    run_slurm_command("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    assert f"already in the queue as Slurm job {job_id}" in command.stderr.readline()
    restart_requeued_job(job_id)
    assert command.wait(180) == 0
    assert_resumed(unbroken)


def test_cancelled_job_saves_and_is_not_requeued(slowly, submit):
    command = submit("launcher=slurm", *RUN, "out=run")
    job_id = wait_for_checkpoint()
    run_slurm_command("scancel", job_id)
    assert "Stopped by SIGTERM. Saved at step" in command.communicate(timeout=60)[1]
    assert command.returncode == 1
    assert query_job_states()[job_id] == "CANCELLED"


def test_startup_failure_is_reported_with_log_path():
    job = faults.make_job(Path("run"))
    message = Slurm(setup=["exit 3"])([job])[job.directory]
    assert "ended as FAILED" in message
    assert Path(message.rpartition(" See ")[2]).exists()
    with pytest.raises(InvalidInputError, match="invalid partition"):
        Slurm(partition="none")([job])


def test_sbatch_example_saves_and_requeues(slowly, unbroken):
    run_slurm_command("sbatch", str(SCRIPT_DIRECTORY / "train.sbatch"), *RUN, "out=run")
    job_id = wait_for_checkpoint()
    run_slurm_command("scancel", "--signal=USR1", job_id)
    restart_requeued_job(job_id)
    wait_until(lambda: job_id in list_jobs_in_state("COMPLETED"))
    assert_resumed(unbroken)


def test_multitask_script_without_srun_runs_single_process():
    wrap_option = f"--wrap=python -m archlab.train {' '.join(RUN)} out=run"
    job_id = run_slurm_command("sbatch", "--parsable", "--ntasks=4", wrap_option).strip()
    wait_until(lambda: job_id in list_jobs_in_state("COMPLETED"))
    assert read_result(Path("run"))["hardware"]["devices"] == 1


def test_sweep_runs_under_srun(unbroken):
    wrap_option = f"--wrap=srun python -m archlab.train -m {' '.join(RUN)} seed=1,0 out=sweep"
    job_id = run_slurm_command("sbatch", "--parsable", "--nodes=2", wrap_option).strip()
    wait_until(lambda: job_id in list_jobs_in_state("COMPLETED"))
    first, second = sorted(Path("sweep").iterdir())
    assert faults.read_outputs(first) == unbroken != faults.read_outputs(second)
