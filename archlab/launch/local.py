"""Jobs as processes on this machine, one for each rank."""

import multiprocessing.connection
import os
import socket
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.distributed as dist

from archlab.errors import InvalidInputError, check_range
from archlab.launch.launcher import Failures, Launcher, report_failure
from archlab.launch.workers import WorkerGroup, WorkerSpec
from archlab.runtime import distributed
from archlab.training.job import Job
from archlab.training.recipe import Recipe, TrainerConfig
from archlab.training.signals import SignalHandler, build_interrupt_error

LOOPBACK = "127.0.0.1"


def count_local_processes(trainer: TrainerConfig) -> int:
    return trainer.count_processes(torch.cuda.device_count() if trainer.device == "cuda" else 0)


def is_single_process(trainer: TrainerConfig) -> bool:
    return count_local_processes(trainer) == 1 and trainer.strategy == "auto"


@dataclass(frozen=True)
class Local(Launcher):
    parallel: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        check_range(
            "launcher.parallel", None if self.parallel == "auto" else self.parallel, minimum=1
        )

    def check_recipe(self, recipe: Recipe) -> None:
        recipe.build_design()
        if recipe.trainer.num_nodes > 1:
            raise InvalidInputError(
                "trainer.num_nodes above 1 needs launcher=slurm, srun or torchrun."
            )
        gpu_count = torch.cuda.device_count()
        if recipe.trainer.device == "cuda" and count_local_processes(recipe.trainer) > gpu_count:
            raise InvalidInputError(
                f"trainer.devices={recipe.trainer.devices}, but there are {gpu_count} GPUs."
            )

    def launch_job(self, job: Job) -> None:
        """Run a single-process job in this process, where a debugger or profiler can attach."""
        if not is_single_process(job.trainer):
            return super().launch_job(job)
        from archlab.training.run import run_job

        run_job(job)

    def launch_jobs(self, jobs: Sequence[Job]) -> Failures:
        pending = deque(jobs)
        failures: Failures = {}
        running: list[WorkerGroup] = []
        parallel = min(len(jobs), self.get_max_parallel(jobs))
        with SignalHandler(deferred=True) as signals:
            while pending or running:
                if signal_number := max(distributed.all_gather_object(signals.received)):
                    pending.clear()
                    for group in running:
                        group.terminate_workers()
                while pending and len(running) < parallel:
                    if not (new_group := self.start_workers(pending[0], running, parallel)):
                        break
                    pending.popleft()
                    running.append(new_group)
                sentinels = [
                    p.sentinel for group in running for p in group.processes if p.is_alive()
                ]
                multiprocessing.connection.wait(sentinels, timeout=0.25 if sentinels else 0.01)
                for group in list(running):
                    if outcomes := group.poll_outcomes():
                        running.remove(group)
                        failures |= report_failure(
                            group.job, dict(enumerate(outcomes)), len(outcomes)
                        )
            if signal_number := max(distributed.all_gather_object(signals.received)):
                raise build_interrupt_error(signal_number)
        return failures

    def get_max_parallel(self, jobs: Sequence[Job]) -> int:
        if self.parallel != "auto":
            return self.parallel
        return torch.cuda.device_count() if all(j.trainer.device == "cuda" for j in jobs) else 1

    def start_workers(
        self, job: Job, running: list[WorkerGroup], parallel: int
    ) -> WorkerGroup | None:
        """Start the workers of `job`, or return None if too few GPUs are free."""
        world_size, gpus = count_local_processes(job.trainer), []
        if job.trainer.device == "cuda":
            gpus = list_free_gpus(running, parallel)[:world_size]
            if len(gpus) < world_size:
                return None
        if parallel > 1:  # bars would overwrite one another
            quiet_trainer = job.config["trainer"] | {"enable_progress_bar": False}
            job = replace(job, config=job.config | {"trainer": quiet_trainer})
        environment = dict(os.environ) | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        thread_count = max(torch.get_num_threads() // (world_size * parallel), 1)
        if is_single_process(job.trainer):
            return WorkerGroup(job, [WorkerSpec(environment, thread_count)], gpus)
        listener = socket.create_server((LOOPBACK, 0))  # torch would listen on every interface
        port, interface = listener.getsockname()[1], socket.if_indextoname(1)
        store = dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
        environment |= {
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(world_size),
        }
        environment |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        rank_environments = [
            environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)
        ]
        return WorkerGroup(
            job,
            [
                WorkerSpec(rank_environment, thread_count, "job")
                for rank_environment in rank_environments
            ],
            gpus,
            store,
        )


def list_free_gpus(running: list[WorkerGroup], parallel: int) -> list[str]:
    """Return the available GPUs, least loaded first.

    Jobs share a GPU only if `parallel` exceeds the GPU count.
    """
    gpu_count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count))))
    job_counts = Counter(gpu for group in running for gpu in group.gpus)
    free = [gpu for gpu in visible.split(",")[:gpu_count] if job_counts[gpu] < parallel / gpu_count]
    return sorted(free, key=lambda gpu: job_counts[gpu])
