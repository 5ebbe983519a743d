"""Jobs as a Slurm job array, through submitit. The command waits for them."""

import json
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from archlab.errors import InvalidInputError, check_range, import_optional
from archlab.launch.launcher import Failures, Launcher, print_on_rank_zero, probe_before_launch
from archlab.launch.outcome import WorkerOutcome
from archlab.launch.slurm_jobs import (
    SlurmJob,
    query_gpus_per_node,
    query_job_states,
    run_slurm_command,
)
from archlab.runs.storage import write_text
from archlab.runtime import distributed
from archlab.runtime.snapshot import Snapshot, get_snapshot, use_snapshot
from archlab.training.failures import RANK_LOST_MESSAGE
from archlab.training.job import Job
from archlab.training.recipe import Recipe
from archlab.training.signals import SignalHandler, build_interrupt_error

MAX_ARRAY_SIZE = 1000  # Slurm's default limit


@dataclass(frozen=True)
class Slurm(Launcher):
    partition: str | None = None
    minutes: int = 240
    warning_seconds: int = 120
    requeues: int = 20
    cpus_per_task: int = 1
    parallel: int = 256
    setup: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    logs: str = "runs/slurm"

    def __post_init__(self) -> None:
        check_range("launcher.warning_seconds", self.warning_seconds, minimum=1)
        # Slurm may warn a minute early.
        check_range("launcher.minutes", self.minutes, above=self.warning_seconds // 60 + 1)
        check_range("launcher.requeues", self.requeues, minimum=0)
        check_range("launcher.cpus_per_task", self.cpus_per_task, minimum=1)
        check_range("launcher.parallel", self.parallel, minimum=1)
        if not isinstance(self.options, dict):
            raise InvalidInputError(
                "launcher.options must map sbatch options to values: +launcher.options.mem=8G."
            )

    def check_recipe(self, recipe: Recipe) -> None:
        import_optional("submitit", "slurm")
        if not shutil.which("sbatch"):
            raise InvalidInputError(
                "launcher=slurm needs sbatch on the PATH. Run this on a login node."
            )

    def launch_jobs(self, jobs: Sequence[Job]) -> Failures:
        failures: Failures = {}
        with SignalHandler(deferred=True) as signals:
            initial_states, slurm_jobs = query_job_states(), {}
            for job in jobs:
                if (
                    slurm_job := SlurmJob.from_directory(job.directory)
                ) and not slurm_job.has_ended(initial_states):
                    print_on_rank_zero(
                        f"{job.name}: already in the queue as Slurm job {slurm_job.id}"
                    )
                    slurm_jobs[job.directory] = slurm_job
            slurm_jobs |= self.submit_jobs([job for job in jobs if job.directory not in slurm_jobs])
            pending, start_time, next_poll = list(jobs), time.monotonic(), 0.0
            while pending and not signals.received:
                time.sleep(0.1)
                if (elapsed := time.monotonic() - start_time) < next_poll:
                    continue
                # Back off the polling interval, to limit the load on the Slurm controller.
                next_poll = elapsed + min(0.5 + elapsed / 20, 30)
                with suppress(InvalidInputError):  # the controller may be temporarily unreachable
                    states = query_job_states()
                    for job in [j for j in pending if slurm_jobs[j.directory].has_ended(states)]:
                        pending.remove(job)
                        failures |= slurm_jobs[job.directory].collect_failures(job, states)
            if pending:
                ids = " ".join(slurm_jobs[job.directory].id for job in pending)
                hint = "The jobs keep running, and the same command waits for them again."
                raise build_interrupt_error(
                    signals.received, f"{hint} To save and stop: scancel {ids}"
                )
        return failures

    def submit_jobs(self, jobs: Sequence[Job]) -> dict[Path, SlurmJob]:
        """Submit `jobs`, as one job array per combination of node count, task count and device
        type.
        """
        submitit = import_optional("submitit", "slurm")
        gpu_count = query_gpus_per_node(self.partition)
        arrays, slurm_jobs = defaultdict(list), {}
        for job in jobs:
            probe_before_launch(job)
            uses_gpus = {"auto": gpu_count > 0, "cpu": False}.get(job.trainer.accelerator, True)
            task_count = job.trainer.count_processes(gpu_count * uses_gpus)
            arrays[job.trainer.num_nodes, task_count, uses_gpus].append(job)
        log_directory = Path(self.logs).expanduser().absolute()
        for (node_count, task_count, uses_gpus), array_jobs in arrays.items():
            executor = submitit.SlurmExecutor(log_directory)
            executor.update_parameters(
                job_name=array_jobs[0].group or "archlab",
                partition=self.partition,
                time=self.minutes,
                nodes=node_count,
                ntasks_per_node=task_count,
                gpus_per_node=task_count if uses_gpus else None,
                cpus_per_task=self.cpus_per_task,
                signal_delay_s=self.warning_seconds,
                array_parallelism=self.parallel,
                setup=[str(line) for line in self.setup],
                stderr_to_stdout=True,
                srun_args=["--kill-on-bad-exit", f"--cpus-per-task={self.cpus_per_task}"],
                wckey=None,
                additional_parameters={"requeue": True, **self.options},
            )
            for array in batched(array_jobs, MAX_ARRAY_SIZE):
                for job, submitted in zip(array, self.submit_array(executor, array), strict=True):
                    slurm_jobs[job.directory] = slurm_job = SlurmJob(
                        submitted.job_id, str(log_directory), node_count * task_count
                    )
                    slurm_job.write_record(job.directory)
                    print_on_rank_zero(
                        f"{job.name}: Slurm job {slurm_job.id}, logging to {slurm_job.log_path}"
                    )
        return slurm_jobs

    def submit_array(self, executor: Any, jobs: Sequence[Job]) -> list[Any]:
        from submitit.core.utils import FailedJobError
        from submitit.helpers import clean_env

        settings = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
        try:
            with clean_env():  # this command may itself be running inside a Slurm job
                os.environ.update(settings)
                return executor.map_array(partial(self.run_task, get_snapshot()), jobs)
        except FailedJobError as error:
            raise InvalidInputError(
                f"Slurm rejected the jobs: {' '.join(str(error).split())}"
            ) from error

    def run_task(self, snapshot: Snapshot, job: Job) -> None:
        """Run one rank of `job` on a compute node. The run handles signals, instead of submitit."""
        task = import_optional("submitit", "slurm").JobEnvironment()
        slurm_job = SlurmJob(task.job_id, str(task.paths.folder), task.num_tasks)
        outcome_path = slurm_job.get_outcome_path(task.global_rank)
        outcome_path.unlink(missing_ok=True)
        with use_snapshot(snapshot), SignalHandler(deferred=True) as signals:
            from archlab.training.run import run_job

            torch.set_num_threads(self.cpus_per_task)
            try:
                if distributed.is_launched():
                    distributed.init_process_group()
                run_job(job, signals)
                return distributed.destroy_process_group()
            except Exception as error:
                outcome = WorkerOutcome.from_error(error)
            print(outcome.message, file=sys.stderr)
            with suppress(OSError):
                write_text(outcome_path, json.dumps(asdict(outcome)))
            if task.global_rank > 0 and outcome.status != "failed":
                return  # a non-zero exit would make srun kill rank 0 before it finishes
            # A job that was cancelled, or that Slurm is requeueing itself, is no longer RUNNING.
            if (
                outcome.status == "interrupted"
                and all(
                    o.status != "failed" or o.message == RANK_LOST_MESSAGE
                    for o in slurm_job.read_outcomes().values()
                )
                and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < self.requeues
                and query_job_states()[slurm_job.id] == "RUNNING"
            ):
                run_slurm_command("scontrol", "requeue", slurm_job.id)
            sys.exit(1)
