"""Queries of the Slurm cluster, and records of submitted jobs."""

import json
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from archlab.errors import InvalidInputError
from archlab.launch.launcher import Failures, report_failure
from archlab.launch.outcome import WorkerOutcome
from archlab.runs.storage import read_result, write_text
from archlab.training.failures import RANK_LOST_MESSAGE
from archlab.training.job import Job

JOB_FILENAME = ".slurm.json"
TERMINAL_STATES = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
TERMINAL_STATES |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "unknown"}
TASK_DEATH_PATTERN = re.compile(
    r"^srun: error: .* task (\d+): (Killed|Out Of Memory|Segm.*|Abort.*|Bus.*)", re.M
)


def run_slurm_command(*command: str) -> str:
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise InvalidInputError(f"{command[0]} failed: {' '.join(process.stderr.split())}")
    return process.stdout


def query_job_states() -> dict[str, str]:
    """Return the state of each of the user's jobs from squeue. submitit uses sacct, which needs an
    accounting database.
    """
    flags = "--me", "--all", "--array", "--states=all", "--noheader", "--format=%i %T"
    return dict(line.split() for line in run_slurm_command("squeue", *flags).splitlines())


def query_gpus_per_node(partition: str | None) -> int:
    """Return the minimum GPU count of the GPU nodes in `partition`, or in the default partition."""
    counts = []
    for line in run_slurm_command("sinfo", "--all", "--noheader", "--format=%P %G").splitlines():
        name, _, resources = line.partition(" ")
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            counts.append(sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)", resources))))
    return min(filter(None, counts), default=0)


@dataclass(frozen=True)
class SlurmJob:
    """A submitted job, stored in the run directory to prevent duplicate submissions."""

    id: str
    logs: str
    world: int

    @classmethod
    def from_directory(cls, directory: Path) -> "SlurmJob | None":
        with suppress(FileNotFoundError, ValueError, TypeError):
            return cls(**json.loads((directory / JOB_FILENAME).read_text()))
        return None

    def write_record(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        write_text(directory / JOB_FILENAME, json.dumps(asdict(self)))

    @property
    def log_path(self) -> Path:
        return Path(self.logs, f"{self.id}_0_log.out")

    def get_outcome_path(self, rank: int) -> Path:
        """Return the path to which `rank` writes its outcome if it does not finish."""
        return Path(self.logs, f"{self.id}_{rank}_outcome.json")

    def has_ended(self, states: Mapping[str, str]) -> bool:
        return states.get(self.id, "unknown") in TERMINAL_STATES

    def read_outcomes(self) -> dict[int, WorkerOutcome]:
        """Return the known outcomes of the latest attempt, by rank."""
        paths = {
            rank: self.get_outcome_path(rank)
            for rank in range(self.world)
            if self.get_outcome_path(rank).exists()
        }
        outcomes = {
            rank: WorkerOutcome(**json.loads(path.read_text())) for rank, path in paths.items()
        }
        if all(
            o.status == "interrupted" or o.message == RANK_LOST_MESSAGE for o in outcomes.values()
        ):
            # Only the first death can be a cause: srun then kills the ranks that hang.
            text = self.log_path.read_text(errors="replace") if self.log_path.exists() else ""
            if death := TASK_DEATH_PATTERN.search(
                text.rpartition("Starting with JobEnvironment")[2]
            ):
                outcomes[int(death[1])] = WorkerOutcome("failed", f"The process died ({death[2]}).")
        return outcomes

    def collect_failures(self, job: Job, states: Mapping[str, str]) -> Failures:
        """Delete the record of the terminated `job`, and return its failure, if any."""
        (job.directory / JOB_FILENAME).unlink(missing_ok=True)
        with suppress(InvalidInputError):
            if read_result(job.directory)["status"] == "finished":
                return {}
        outcomes = self.read_outcomes()
        if all(outcome.message == RANK_LOST_MESSAGE for outcome in outcomes.values()):
            message = f"Slurm job {self.id} ended as {states.get(self.id, 'unknown')}."
            outcomes = dict.fromkeys(range(self.world), WorkerOutcome("failed", message))
        return report_failure(job, outcomes, self.world, f" See {self.log_path}")
