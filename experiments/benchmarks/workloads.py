"""The benchmark workloads, and helpers that run archlab and print results."""

import contextlib
import io
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar

import torch

from archlab import train
from archlab.model.ffn import FeedForward
from archlab.runtime import hardware
from archlab.training.logger import Logger

ARCHS = ["enc-dec", "decoder-only", "prefix"]
GPT2_VOCABULARY_SIZE = 50_257
DATA = {
    "A": ["data=multi30k", "tokenizer.vocab_size=8000", "batch.examples=128"],
    "B": ["data=scitldr", "tokenizer.vocab_size=8000", "batch.examples=16"],
    "C": ["data=tinyshakespeare", "data.context=512", "batch.examples=8"],
    "P": [
        *("data=wikitext2", "data.context=1024", "batch.examples=32"),
        *(f"{key}={GPT2_VOCABULARY_SIZE}" for key in ("tokenizer.vocab_size", "tokens.vocabulary")),
    ],
}
VARIANTS = {  # workload V
    "alibi": ["position=alibi"],
    "relative": ["position=relative"],
    "moe": ["ffn=moe"],
    "external-ffn": ["ffn._target_=workloads.SquaredRelu"],
    "checkpointing": ["gradient_checkpointing=1"],
    "accumulation": ["batch.accumulate=2"],
}
DROPOUT = 0.1


class SquaredRelu(FeedForward):
    """A feed-forward layer from outside archlab, as a user would write it."""

    def activate(self, h: torch.Tensor) -> torch.Tensor:
        return h.relu().square()


def build_overrides(name: str, arch: str, size: str | None = None) -> list[str]:
    """Return archlab's overrides for workload `name`, with the peers' optimiser and dropout."""
    objective = ["objective=causal-lm"] * (name in "CP" and arch == "decoder-only")
    shape = [f"size={size or 'small'}"]
    if name == "P" and not size:
        shape = ["size.width=768", "size.depth=12", "size.heads=12"]
    shared = ["optim=adamw", "optim.lr=0.0001", f"dropout={0 if name == 'P' else DROPOUT}"]
    return [*DATA[name], *objective, f"arch={arch}", *shape, *shared]


def run_archlab(overrides: list[str], steps: int) -> dict:
    """Run `python -m archlab.train` in this process, and return its result."""
    captured_output = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch:
        run_directory = Path(scratch)
        budget = [f"trainer.max_steps={steps}", f"validation.every_steps={steps}"]
        sys.argv = ["train", *overrides, *budget, f"out={run_directory}"]
        try:
            with (
                contextlib.redirect_stdout(captured_output),
                contextlib.redirect_stderr(captured_output),
            ):
                train.main()
        except SystemExit:
            raise RuntimeError(captured_output.getvalue()) from None
        return json.loads((run_directory / "result.json").read_text())


class StopTraining(BaseException):
    pass


class CallbackLogger(Logger):
    on_row: ClassVar[Callable[[Mapping[str, float]], None]]

    def log(self, row: Mapping[str, float]) -> None:
        CallbackLogger.on_row(row)


def run_first_steps(
    overrides: list[str], steps: int, on_step: Callable[[int], None] | None = None
) -> list[Mapping[str, float]]:
    """Return the first `steps` rows of a long run's metrics, and then abort the run."""
    rows = []

    def record_row(row: Mapping[str, float]) -> None:
        rows.append(row)
        if on_step:
            on_step(len(rows))
        if len(rows) == steps:
            raise StopTraining

    CallbackLogger.on_row = record_row
    with contextlib.suppress(StopTraining):
        run_archlab([*overrides, "logger._target_=workloads.CallbackLogger"], 10_000)
    return rows


def select_device() -> torch.device:
    hardware.keep_freed_memory()
    return torch.device(hardware.resolve_device_type("auto"))


def measure_matmul_flops(device: torch.device) -> float:
    """Return the FLOP/s of a large matrix multiplication, in this device's training precision."""
    n = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if hardware.has_bf16(device.type) else torch.float32
    a, rates = torch.randn(n, n, device=device, dtype=dtype), []
    for _ in range(10):
        hardware.synchronize_device(device)
        start = time.perf_counter()
        a @ a
        hardware.synchronize_device(device)
        rates.append(2 * n**3 / (time.perf_counter() - start))
    return max(rates)


def format_median_and_range(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f}-{max(values):,.0f})"


def format_paired_ratios(numerators: list[float], denominators: list[float]) -> str:
    """Format the median and range of the per-repeat ratios."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
