"""The writer of metrics.csv, which has exactly one row per step across restarts."""

import csv
import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from archlab.runs.storage import write_atomically


class MetricsWriter:
    def __init__(self, directory: Path, metric_names: Iterable[str], completed_steps: int) -> None:
        """Truncate metrics.csv to `completed_steps` rows; later steps will be trained again."""
        self.path = directory / "metrics.csv"
        self.columns = ["step", "tokens", "flops", "seconds", "lr", *metric_names]
        self.path.touch()
        with (
            write_atomically(self.path) as temporary_path,
            self.path.open() as old_file,
            temporary_path.open("w") as new_file,
        ):
            new_file.write(",".join(self.columns) + "\n")
            new_file.writelines(itertools.islice(old_file, 1, completed_steps + 1))

    def append_rows(self, rows: list[Mapping[str, float]], sync: bool) -> None:
        with self.path.open("a", newline="") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerows(rows)
            if sync:  # a checkpoint must not reach the disk before its steps' rows
                file.flush()
                os.fsync(file.fileno())
