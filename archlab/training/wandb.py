"""Weights & Biases: one run for each arm and seed, and one for a study's tables."""

import os
import re
import secrets
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pyarrow import parquet

from archlab.config.composition import flatten_config
from archlab.errors import InvalidInputError, import_optional
from archlab.evaluation.metrics import METRIC_COLUMNS
from archlab.runs.storage import read_result, write_text
from archlab.training.logger import MirroringLogger, TableRows

if TYPE_CHECKING:
    from archlab.training.job import Job

SAMPLE_COUNT = 50
SAMPLE_COLUMNS = ["source", "references", "hypothesis", "exact_match", "nll"]
SCOPED_METRICS = {
    "train/loss",
    "val/bits_per_byte",
    "val/log_rank",
    *(f"test/{name}" for name in METRIC_COLUMNS),
}


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read when it is imported
    return import_optional("wandb", "wandb")


def is_logged_in() -> bool:
    """Return whether an API key exists and W&B's settings allow online use. Sends no request."""
    wandb = import_wandb()
    is_online = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
    return is_online and wandb.login(prompt=False, verify=False)


def format_group_name(study: str) -> str:
    """Replace the characters of `study` that a workspace filter or title cannot contain."""
    return re.sub(r"[^\w.,-]", "_", study)


def format_scoped_key(key: str, objective: str, data_hashes: Mapping[str, str]) -> str:
    """Return an alias of `key`, one of `SCOPED_METRICS`, that only comparable runs share.

    A panel shows every run that logs its key, and has no run filter of its own.
    """
    split = key.partition("/")[0]
    return f"apart/{objective if split == 'train' else data_hashes[f'{split}_spans'][:8]}/{key}"


class Wandb(MirroringLogger):
    subdirectory = "wandb"

    def __init__(
        self,
        project: str = "archlab",
        entity: str | None = None,
        mode: Literal["auto", "offline"] = "auto",
    ) -> None:
        if not re.fullmatch(r"[^/\\#?%:]{1,128}", project):
            raise InvalidInputError(
                f"logger.project={project} needs 1 to 128 characters, none of /\\#?%:"
            )
        self.project, self.entity, self.mode = project, entity, mode
        self.wandb = import_wandb()

    def open_run(self, job: "Job", directory: Path) -> None:
        config = {key.removeprefix("choices."): v for key, v in flatten_config(job.config).items()}
        config["arm"] = re.sub(r"(^| )seed=\d+", "", job.name).strip() or config["arch"]
        group = job.group and format_group_name(job.group)
        self.init_run(directory, name=job.name, group=group, job_type="train", config=config)
        self.run.define_metric("*", step_metric="tokens")
        self.first_step = self.run.step
        data_hashes = read_result(job.directory)["identity"]["data"]
        self.scoped_keys = {
            key: format_scoped_key(key, config["objective"], data_hashes) for key in SCOPED_METRICS
        }

    def add_scoped_keys(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **values,
            **{self.scoped_keys[key]: values[key] for key in SCOPED_METRICS & values.keys()},
        }

    def log(self, row: Mapping[str, float]) -> None:
        # The server keeps its existing rows, which a resumed run would only duplicate.
        if row["step"] >= self.first_step:
            self.run.log(self.add_scoped_keys(row), step=int(row["step"]), commit=True)

    def close_run(self, job: "Job", summary: dict[str, Any]) -> None:
        if "test/exact_match" in summary:
            table = parquet.read_table(job.directory / "test.parquet", columns=SAMPLE_COLUMNS)
            indices = np.sort(np.random.default_rng(0).permutation(len(table))[:SAMPLE_COUNT])
            rows = [
                [int(index) + 1, *(row | {"references": "\n".join(row["references"])}).values()]
                for index, row in zip(indices, table.take(indices).to_pylist(), strict=True)
            ]
            self.run.log({"samples": self.build_table([["example", *SAMPLE_COLUMNS], *rows])})
        visible_summary = {
            key: value for key, value in summary.items() if not key.startswith("identity")
        }
        self.run.summary.update(self.add_scoped_keys(visible_summary))
        self.finish_run(failed=summary["status"] != "finished")

    def log_comparison(self, directory: Path, study: str, tables: Mapping[str, TableRows]) -> None:
        (directory / self.subdirectory).mkdir(exist_ok=True)
        self.init_run(
            directory / self.subdirectory,
            name=f"{study} report",
            group=format_group_name(study),
            job_type="report",
        )
        self.run.log({name: self.build_table(rows) for name, rows in tables.items()})
        if self.finish_run():
            find_command = f"find {shlex.quote(str(directory))} -name 'offline-run-*'"
            print(f"To upload the whole study: {find_command} -exec wandb sync {{}} +")

    def build_table(self, rows: TableRows) -> Any:
        return self.wandb.Table(list(rows[0]), [list(row) for row in rows[1:]])

    def init_run(self, directory: Path, **init_options: Any) -> None:
        """Start a W&B run. Its id is stored in `directory`, so that a resumed run reuses it."""
        if not (directory / "id").exists():
            write_text(directory / "id", secrets.token_hex(8))
        init_options |= {"project": self.project, "entity": self.entity, "dir": directory.parent}
        init_options |= {"id": (directory / "id").read_text(), "reinit": "create_new"}
        # Otherwise an offline run stages its tables in the home directory.
        os.environ["WANDB_DATA_DIR"] = str(directory.resolve())
        settings = self.wandb.Settings(silent=True, console="off", symlink=False)
        for old_path in (*directory.glob("offline-run-*"), *directory.glob("artifacts")):
            shutil.rmtree(old_path)
        if self.mode == "auto" and is_logged_in():
            try:
                self.run = self.wandb.init(**init_options, settings=settings, resume="allow")
                print(f"{init_options['name']}: {self.run.url}", file=sys.stderr)
                return
            except self.wandb.errors.Error as error:
                print(f"W&B cannot be reached, so it logs offline: {error}", file=sys.stderr)
        self.run = self.wandb.init(**init_options, settings=settings, mode="offline")

    def finish_run(self, failed: bool = False) -> bool:
        """Finish the W&B run, and return whether it is offline and still needs uploading."""
        is_offline, sync_path = self.run.offline, os.path.relpath(Path(self.run.dir).parent)
        self.run.finish(exit_code=int(failed))
        self.wandb.teardown()  # or later jobs, on any host, would look for this process's service
        if is_offline:
            print(
                f"W&B logged offline. To upload: wandb sync {shlex.quote(sync_path)}",
                file=sys.stderr,
            )
        return is_offline
