"""Soak test: 50 runs, each killed at a random time, resume to the uninterrupted result."""

import itertools
import random
import time

import faults
import pytest

from archlab.launch.local import Local
from archlab.runs.storage import read_result

pytestmark = pytest.mark.slow


def wait_for_workers(group):
    """Wait for every worker of `group` to exit, and return whether all finished successfully."""
    while not (outcomes := group.poll_outcomes()):
        time.sleep(0.01)
    return all(outcome.status == "finished" for outcome in outcomes)


@pytest.fixture(scope="module", params=[1, 2], ids=["single", "ddp"])
def soak(request, tmp_path_factory):
    def make_job(directory):  # saving at every step makes many kills interrupt a write
        return faults.make_job(
            directory, "checkpoint.every_steps=1", f"trainer.devices={request.param}"
        )

    for _ in range(2):  # the first also starts the server
        directory, start = tmp_path_factory.mktemp("unbroken"), time.monotonic()
        assert wait_for_workers(Local().start_workers(make_job(directory), [], 1))
    return make_job, faults.read_outputs(directory), time.monotonic() - start


@pytest.mark.parametrize("seed", range(25))
def test_run_killed_at_random_time_resumes_identically(tmp_path, soak, seed, record_property):
    (make_job, expected, seconds), generator = soak, random.Random(seed)
    for attempt in itertools.count():  # retry until the kill precedes the run's completion
        job = make_job(tmp_path / str(attempt))
        group = Local().start_workers(job, [], 1)
        while not (job.directory / ".lock").exists():
            time.sleep(0.001)
        time.sleep(generator.uniform(0, seconds))
        for process in generator.sample(
            group.processes, generator.randint(1, len(group.processes))
        ):
            process.kill()
        wait_for_workers(group)
        if not (job.directory / "result.json").exists() or "test" not in read_result(job.directory):
            break
    assert Local()([job]) == {}
    assert faults.read_outputs(job.directory) == expected
    record_property("resumed_from_step", read_result(job.directory)["resumed_from_step"])
