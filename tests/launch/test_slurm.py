"""Slurm submission without a cluster or GPUs: the Slurm commands are stub scripts."""

import faults
import pytest

from archlab.errors import InvalidInputError
from archlab.launch.slurm import Slurm

PARTITIONS = """cpu (null)
gpu* gpu:h100:8(S:0-1)
gpu* gpu:a100:2(S:0),gpu:a40:2(S:1),shard:16
gpu* (null)
big gpu:8"""


@pytest.fixture
def submitted(tmp_path, monkeypatch):
    """Return a function that submits `arms` and returns the generated sbatch scripts."""
    pytest.importorskip("submitit")
    scripts = {"sinfo": f"echo '{PARTITIONS}'", "srun": "", "sbatch": 'echo "Submitted job $$"'}
    for name, line in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    def submit_arms(arms, **keys):
        jobs = [faults.make_job(tmp_path / f"run-{n}", *arm) for n, arm in enumerate(arms)]
        Slurm(logs=str(tmp_path / "logs"), **keys).submit_jobs(jobs)
        return [path.read_text() for path in (tmp_path / "logs").glob("*_submission.sh")]

    return submit_arms


@pytest.mark.parametrize(
    ("partition", "accelerator", "devices", "tasks", "gpus"),
    [
        (None, "auto", "auto", 4, True),
        ("big", "auto", "auto", 8, True),
        ("big", "gpu", 1, 1, True),
        ("big", "cpu", 3, 3, False),
        ("cpu", "auto", "auto", 2, False),
    ],
)
def test_submission_requests_one_task_and_gpu_per_rank(
    submitted, partition, accelerator, devices, tasks, gpus
):
    arm = f"trainer.accelerator={accelerator}", f"trainer.devices={devices}"
    (script,) = submitted([arm], partition=partition, options={"mem": "8G"})
    assert f"--ntasks-per-node={tasks}\n" in script and "--mem=8G\n" in script
    assert (f"--gpus-per-node={tasks}\n" in script) if gpus else ("--gpus" not in script)


def test_jobs_with_equal_resources_share_array(submitted):
    scripts = submitted([("seed=0",), ("trainer.num_nodes=2",), ("seed=1",)])
    shapes = {("--nodes=2" in script, "--array=0-1" in script) for script in scripts}
    assert shapes == {(False, True), (True, False)}


def test_missing_sbatch_is_rejected(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InvalidInputError, match="needs sbatch"):
        Slurm().run_single_job(faults.make_job(tmp_path))


def test_time_limit_within_warning_period_is_rejected():
    with pytest.raises(InvalidInputError, match=r"launcher\.minutes=2 must be above 3"):
        Slurm(minutes=2)
