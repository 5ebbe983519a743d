import os
import signal
from types import SimpleNamespace

import faults
import pytest
import torch

from archlab.errors import ExecutionError, InvalidInputError
from archlab.launch import workers
from archlab.launch.local import Local, list_free_gpus
from archlab.runs.storage import read_result
from archlab.training import checkpoints

pytestmark = pytest.mark.processes

DDP = "trainer.devices=2", "trainer.strategy=ddp"
CHECKPOINT_INTERVAL = "checkpoint.every_steps=3"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The outputs of uninterrupted runs, by world size (1 and 2)."""
    directory = tmp_path_factory.mktemp("unbroken")
    jobs = {1: faults.make_job(directory / "one"), 2: faults.make_job(directory / "two", *DDP)}
    assert Local(parallel=2)(list(jobs.values())) == {}
    return {world_size: faults.read_outputs(job.directory) for world_size, job in jobs.items()}


@pytest.mark.parametrize(
    ("world", "action", "rank", "message", "status", "resumed"),
    [
        (2, "SIGTERM", 1, "Stopped by SIGTERM. Saved at step 8", "interrupted", 8),
        (2, "SIGKILL", 1, "Rank 1: The process died (killed by SIGKILL)", "failed", 6),
        (2, "SIGKILL", 0, "Rank 0: The process died (killed by SIGKILL)", "failed", 6),
        (2, "memory", 1, "Rank 1: Out of memory.", "failed", 6),
        (2, "disk", 0, "Earlier checkpoints are intact: free disk space", "failed", 6),
        (1, "half-write", 0, "The process died (killed by SIGKILL)", "failed", 6),
    ],
)
def test_fault_is_reported_and_run_resumes_from_last_checkpoint(
    tmp_path, monkeypatch, unbroken, world, action, rank, message, status, resumed
):
    job = faults.make_job(tmp_path, CHECKPOINT_INTERVAL, *DDP * (world > 1))
    monkeypatch.setenv("FAULT", faults.encode_fault(action, 7, rank))
    assert message in Local()([job])[tmp_path]
    result = read_result(tmp_path)
    assert result["status"] == status and message in result["message"]
    monkeypatch.delenv("FAULT")
    Local().run_single_job(job)
    assert read_result(tmp_path)["resumed_from_step"] == resumed
    assert faults.read_outputs(tmp_path) == unbroken[world]
    assert not list(tmp_path.glob(".*partial"))


def test_hung_rank_is_killed_after_peer_failure(tmp_path, monkeypatch):
    """Simulate a rank that NCCL leaves blocked in a collective."""
    monkeypatch.setattr(workers, "SHUTDOWN_TIMEOUT_SECONDS", 1)
    monkeypatch.setenv(
        "FAULT", f"{faults.encode_fault('freeze', 2, 0)}\n{faults.encode_fault('bug', 2, 1)}"
    )
    with pytest.raises(ExecutionError, match="Rank 1: ZeroDivisionError"):
        Local().run_single_job(faults.make_job(tmp_path, *DDP))
    assert "Rank 1: ZeroDivisionError" in read_result(tmp_path)["message"]


def test_interrupted_arms_resume_independently(tmp_path, monkeypatch, unbroken):
    jobs = [faults.make_job(tmp_path / "a"), faults.make_job(tmp_path / "b", "optim.lr=0.02")]
    fault_specs = (
        faults.encode_fault("SIGTERM", 3, lr=0.01),
        faults.encode_fault("SIGTERM", 5, lr=0.02),
    )
    monkeypatch.setenv("FAULT", "\n".join(fault_specs))
    assert len(Local()(jobs)) == 2
    monkeypatch.delenv("FAULT")
    assert Local()(jobs) == {}
    assert [read_result(job.directory)["resumed_from_step"] for job in jobs] == [3, 5]
    assert (
        faults.read_outputs(jobs[0].directory)
        == unbroken[1]
        != faults.read_outputs(jobs[1].directory)
    )


def test_launcher_signal_saves_running_jobs_and_skips_pending_jobs(tmp_path, monkeypatch):
    def signal_and_poll(self):
        if checkpoints.list_checkpoints(self.job.directory):
            os.kill(os.getpid(), signal.SIGTERM)
        return original_poll(self)

    original_poll = workers.WorkerGroup.poll_outcomes
    monkeypatch.setattr(workers.WorkerGroup, "poll_outcomes", signal_and_poll)
    overrides = *DDP, CHECKPOINT_INTERVAL, "trainer.max_steps=100000"
    with pytest.raises(ExecutionError, match="Stopped by SIGTERM") as raised:
        Local()([faults.make_job(tmp_path / name, *overrides) for name in "ab"])
    assert raised.value.exit_code == 143
    assert "Saved at step" in read_result(tmp_path / "a")["message"]
    assert not (tmp_path / "b").exists()


def test_local_launcher_rejects_multiple_nodes(tmp_path):
    with pytest.raises(InvalidInputError, match="launcher=slurm, srun or torchrun"):
        Local().run_single_job(faults.make_job(tmp_path, "trainer.num_nodes=2"))


@pytest.mark.parametrize(
    ("busy", "parallel", "free"),
    [([], 1, "467"), (["6"], 3, "47"), (["4", "6", "7"], 3, ""), (["4", "4", "6"], 5, "76")],
)
def test_jobs_get_least_loaded_visible_gpus(monkeypatch, busy, parallel, free):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert list_free_gpus([SimpleNamespace(gpus=[gpu]) for gpu in busy], parallel) == list(free)
