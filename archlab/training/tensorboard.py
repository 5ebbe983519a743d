"""Logging of metrics and test scores as TensorBoard event files in the run directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from archlab.errors import import_optional
from archlab.training.logger import MirroringLogger

if TYPE_CHECKING:
    from archlab.training.job import Job


class TensorBoard(MirroringLogger):
    subdirectory = "tensorboard"

    def __init__(self) -> None:
        import_optional("tensorboard", "tensorboard")

    def open_run(self, job: "Job", directory: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for old_path in directory.glob("events.out.tfevents.*"):
            old_path.unlink()
        self.writer = SummaryWriter(directory, max_queue=1000, flush_secs=10, purge_step=0)

    def log(self, row: Mapping[str, float]) -> None:
        for name in row.keys() - {"step"}:
            self.writer.add_scalar(name, row[name], row["step"])

    def close_run(self, job: "Job", summary: dict[str, Any]) -> None:
        scores = {k: v for k, v in summary.items() if k.startswith("test/") and k.count("/") == 1}
        self.log(scores | {"step": summary.get("steps", 0)})
        self.writer.close()
