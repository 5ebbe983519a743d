"""Jobs on the ranks that `torchrun` or `srun` has started, each of which runs the same command."""

import os
import uuid
from collections.abc import Sequence
from typing import Any

import torch

from archlab.errors import InvalidInputError
from archlab.launch.local import Local
from archlab.launch.workers import WorkerGroup, WorkerSpec
from archlab.runtime import distributed
from archlab.training.job import Job
from archlab.training.recipe import Recipe


class ExternalLauncher(Local):
    """In a sweep, each rank forks one worker per job, so that the rank survives a job's failure."""

    def __post_init__(self) -> None:
        distributed.init_process_group()

    def check_recipe(self, recipe: Recipe) -> None:
        recipe.build_design()

    def validate_job(self, job: Job) -> dict[str, Any]:
        if any(other != job for other in distributed.all_gather_object(job)):
            raise InvalidInputError(
                "The ranks were given different overrides, but they train one model together. "
                "For separate runs, start each with its own srun --ntasks=1, or use -m."
            )
        local_result: dict[str, Any] | InvalidInputError
        try:
            local_result = super().validate_job(job)
        except InvalidInputError as error:
            local_result = error
        results: list[Any] = distributed.all_gather_object(local_result)
        for rank_error in (result for result in results if isinstance(result, InvalidInputError)):
            raise rank_error
        return results[0]

    def launch_job(self, job: Job) -> None:
        from archlab.training.run import run_job

        run_job(job)

    def get_max_parallel(self, jobs: Sequence[Job]) -> int:
        return 1

    def start_workers(self, job: Job, running: list[WorkerGroup], parallel: int) -> WorkerGroup:
        store_prefix = distributed.run_on_rank_zero(lambda: uuid.uuid4().hex)
        return WorkerGroup(
            job, [WorkerSpec(dict(os.environ), torch.get_num_threads(), store_prefix)], []
        )
