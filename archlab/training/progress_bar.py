"""Console output: a progress bar on terminals, and one line per validation."""

from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

VALIDATION_LABELS = {"val/nll": "NLL", "val/log_rank": "log rank"}


class ProgressBar:
    def __init__(self, name: str, completed_steps: int, steps: int, is_enabled: bool) -> None:
        self.name, self.step_count = name, steps
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        text_column = TextColumn("{task.description}", markup=False)
        self.bar = Progress(
            *(BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), text_column),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            disable=not (is_enabled and self.console.is_terminal),
        )
        self.task = self.bar.add_task("", total=steps, completed=completed_steps)

    def show_metrics(self, row: Mapping[str, float]) -> None:
        status = f"loss {row['train/loss']:.3f}, {row['tokens'] / row['seconds']:,.0f} tokens/s"
        self.bar.update(self.task, completed=row["step"], description=status)
        for key in VALIDATION_LABELS.keys() & row.keys():
            step = f"step {row['step']}/{self.step_count}"
            score = f"{VALIDATION_LABELS[key]} {row[key]:.4f}"
            self.console.print(f"{self.name}: {step}, {status}, val {score}")
