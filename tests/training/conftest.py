import signal

import faults
import pytest
from forks import RankPool

from archlab.errors import ExecutionError
from archlab.runs.storage import read_result
from archlab.training.run import run_job


@pytest.fixture(scope="session")
def on(tmp_path_factory):
    """`on(2)(function, ...)` calls `function` on each of two ranks."""
    pools = {}

    def get_pool(world_size):
        if world_size in pools and not all(p.is_alive() for p in pools[world_size].processes):
            pools.pop(world_size).close()
        if world_size not in pools:
            pools[world_size] = RankPool(world_size, tmp_path_factory.mktemp("ranks"))
        return pools[world_size]

    yield get_pool
    for pool in pools.values():
        pool.close()


@pytest.fixture
def finish(on):
    """Return a function that trains `job` to completion on `world` ranks and returns its result."""

    def finish_job(job, world=1):
        results = [run_job(job)] if world == 1 else on(world)(run_job, job)
        assert all(isinstance(result, dict) for result in results), results
        return results[0]

    return finish_job


@pytest.fixture
def fail(on):
    """Return a function that runs a failing `job` and returns each rank's error."""

    def collect_errors(job, world):
        if world > 1:
            return on(world)(run_job, job)
        with pytest.raises(ExecutionError) as raised:
            run_job(job)
        return [raised.value]

    return collect_errors


@pytest.fixture
def stop(fail, monkeypatch):
    """Return a function that runs `job` until a signal to its last rank stops it after `step`."""

    def interrupt_job(job, step, world=1, name="SIGTERM"):
        with monkeypatch.context() as patch:
            # Ranks all-reduce pending signals at the start of a step's last micro-batch.
            lag = world > 1 and job.config["batch"]["accumulate"] == 1
            patch.setenv("FAULT", faults.encode_fault(name, step - lag, world - 1))
            errors = fail(job, world)
        for error in errors:
            assert str(error).startswith(f"Stopped by {name}. Saved at step {step};")
            assert error.exit_code == 128 + signal.Signals[name]
        assert read_result(job.directory)["status"] == "interrupted"

    return interrupt_job
