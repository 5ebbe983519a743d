"""A config paired with its run directory, and that directory's validation and locking."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock

from archlab.config.composition import Config
from archlab.data.files import path_exists
from archlab.errors import InvalidInputError
from archlab.runs.storage import read_result, write_result
from archlab.training.recipe import TrainerConfig

LOCK_TIMEOUT_SECONDS = 5.0  # lets an exiting process finish its checkpoint


@dataclass(frozen=True)
class Job:
    config: Config
    directory: Path
    name: str  # distinguishes the job within its sweep or study
    group: str | None = None  # the name of that sweep or study
    explicit_keys: Sequence[str] | None = None  # the config keys that the user set, if known

    @cached_property
    def trainer(self) -> TrainerConfig:
        return TrainerConfig(**self.config["trainer"])


def read_directory_result(directory: Path) -> dict[str, Any]:
    """Return the result in `directory`, or {} if it is empty. Raise if it has only other files."""
    if path_exists(directory / "result.json"):
        return read_result(directory)
    if directory.is_file() or any(directory.glob("[!.]*")):
        raise InvalidInputError(
            f"{directory} is not empty and is not a run directory. Choose another out=."
        )
    return {}


def check_no_changes(directory: Path, changes: list[str], verb: str, hint: str = "") -> None:
    """Raise InvalidInputError if `changes` lists any difference from the run in `directory`."""
    if changes:
        raise InvalidInputError(
            f"{directory} holds a different run. What differs: {'; '.join(changes)}.\n"
            f"Choose another out=, or delete that directory to {verb} from scratch.{hint}"
        )


def record_failure(job: Job, status: str, message: str) -> None:
    """Write a failure to result.json for a launcher, when rank 0 was killed or lacks the cause."""
    with suppress(InvalidInputError, OSError):  # the directory is locked, unreadable or unwritable
        if (job.directory / "result.json").exists():
            with lock_run_directory(job.directory):
                result = read_result(job.directory)
                if result["status"] not in ("finished", "diverged"):
                    write_result(job.directory, result | {"status": status, "message": message})


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. The OS releases the lock however the process exits."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / ".lock", timeout=LOCK_TIMEOUT_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise InvalidInputError(
            f"Another process is working in {directory}. Wait for it, or choose another out=."
        ) from error
    try:
        yield
    finally:
        lock.release()
