"""The launcher base class: resolve invalid and completed jobs, and launch the others."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from archlab.errors import ExecutionError, InvalidInputError
from archlab.launch.outcome import WorkerOutcome, find_root_cause
from archlab.runtime import distributed
from archlab.runtime.snapshot import use_snapshot
from archlab.training.identity import read_existing_result
from archlab.training.job import Job, record_failure
from archlab.training.probe import get_behaviour
from archlab.training.provenance import record_verification
from archlab.training.recipe import Recipe

Failures = dict[Path, str]  # error message by run directory


def print_on_rank_zero(line: str) -> None:
    if distributed.get_rank() == 0:
        print(line, file=sys.stderr)


def report_failure(
    job: Job, outcomes: Mapping[int, WorkerOutcome], world_size: int, hint: str = ""
) -> Failures:
    """Record and report a job's root failure from its ranks' `outcomes`. Return {} on success."""
    if not (outcome := find_root_cause(outcomes, world_size)):
        return {}
    if outcome.status != "refused" and distributed.get_rank() == 0:
        record_failure(job, outcome.status, outcome.message)
    if job.group:  # a single job's failure is raised by the caller
        print_on_rank_zero(f"{job.name}: {outcome.message}")
    return {job.directory: outcome.message + hint}


def probe_before_launch(job: Job) -> None:
    """Add the job's behaviour to the snapshot, so that a worker with different code rejects it."""
    with suppress(Exception):  # the worker hits the same error and reports it for the job
        get_behaviour(Recipe(job.config))


class Launcher:
    @use_snapshot()
    def __call__(self, jobs: Sequence[Job]) -> Failures:
        """Run all `jobs` and return their failures. A failed job does not stop the others."""
        failures: Failures = {}
        pending = []
        for job in jobs:
            try:
                result = self.validate_job(job)
            except InvalidInputError as error:
                failures[job.directory] = str(error)
                print_on_rank_zero(f"{job.name}: refused. {error}")
                continue
            if result.get("status") == "diverged":
                failures[job.directory] = result["message"]
            elif result.get("status") == "finished":
                record_verification(job, Recipe(job.config), result)
            else:
                pending.append(job)
        return failures | (self.launch_jobs(pending) if pending else {})

    @use_snapshot()
    def run_single_job(self, job: Job) -> None:
        """Run `job` to completion, or raise the error that prevents it."""
        result = self.validate_job(job)
        if result.get("status") == "diverged":
            raise ExecutionError(result["message"], "diverged")
        if result.get("status") == "finished":
            record_verification(job, Recipe(job.config), result)
        else:
            self.launch_job(job)

    def launch_job(self, job: Job) -> None:
        for message in self.launch_jobs([job]).values():
            raise ExecutionError(message)

    def validate_job(self, job: Job) -> dict[str, Any]:
        """Validate the config, data and directory of `job`. Return its existing result or {}."""
        recipe = Recipe(job.config)
        result = read_existing_result(job, recipe) or {}
        if result.get("status") not in ("finished", "diverged"):
            self.check_recipe(recipe)
            recipe.order.get_lengths(0)
        return result

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise InvalidInputError if `recipe` cannot run with this launcher."""

    def launch_jobs(self, jobs: Sequence[Job]) -> Failures:
        raise NotImplementedError
