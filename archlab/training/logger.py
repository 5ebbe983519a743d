"""Base classes for experiment loggers, which report in addition to the run's own files."""

import csv
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from archlab.config.composition import flatten_config

if TYPE_CHECKING:
    from archlab.training.job import Job

TableRows = Sequence[Sequence[Any]]  # the first row is the header


class Logger:
    """A no-op logger. Only rank 0 calls its methods; a constructor must only validate its keys."""

    def start(self, job: "Job", step: int) -> None:
        """Start logging `job`, which begins or resumes after `step`."""

    def log(self, row: Mapping[str, float]) -> None:
        """Log one row of metrics.csv."""

    def finish(self, result: Mapping[str, Any]) -> None:
        """Log the final `result`, whatever its status, even if `start` was never called.

        The files of the run are final by then.
        """

    def backfill_run(self, job: "Job", result: Mapping[str, Any]) -> None:
        """Log a finished run that a study reuses, possibly trained with another logger."""

    def log_comparison(self, directory: Path, study: str, tables: Mapping[str, TableRows]) -> None:
        """Log the `tables` of a finished study."""


class MirroringLogger(Logger):
    """A logger that rebuilds its copy of metrics.csv in `subdirectory` whenever the run starts.

    Rows that an interrupted run logged after its last checkpoint are therefore never duplicated.
    """

    subdirectory: str
    job: "Job | None" = None

    def open_run(self, job: "Job", directory: Path) -> None:
        """Start an empty log in `directory`, replacing any earlier one."""
        raise NotImplementedError

    def close_run(self, job: "Job", summary: dict[str, Any]) -> None:
        """Close the log. `summary` is result.json flattened to keys such as `test/bleu`."""
        raise NotImplementedError

    def start(self, job: "Job", step: int) -> None:
        (job.directory / self.subdirectory).mkdir(exist_ok=True)
        self.open_run(job, job.directory / self.subdirectory)
        self.job = job
        for row in iterate_metrics(job.directory, step) if step else ():
            self.log(row)

    def finish(self, result: Mapping[str, Any]) -> None:
        if job := self.job:
            self.job = None
            self.close_run(job, {k.replace(".", "/"): v for k, v in flatten_config(result).items()})
            if result["status"] == "finished":
                (job.directory / self.subdirectory / "complete").touch()

    def backfill_run(self, job: "Job", result: Mapping[str, Any]) -> None:
        if not (job.directory / self.subdirectory / "complete").exists():
            self.start(job, result["steps"])
            self.finish(result)


def iterate_metrics(directory: Path, step_count: int) -> Iterator[dict[str, float]]:
    with (directory / "metrics.csv").open(newline="") as file:
        for row in itertools.islice(csv.DictReader(file), step_count):
            yield {k: int(v) if v.isdigit() else float(v) for k, v in row.items() if v}
