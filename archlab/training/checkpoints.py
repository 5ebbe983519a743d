"""Checkpoint files: safetensors with a checksum, so that loading one executes no code."""

import json
import sys
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from archlab.errors import ExecutionError
from archlab.runs.storage import FORMAT_VERSION, write_atomically


@dataclass
class TrainerState:
    """Cumulative counters and best validation scores of a run after `step` steps."""

    step: int = 0
    tokens: int = 0
    flops: int = 0
    seconds: float = 0.0
    warm_tokens: int = 0  # the warm_* fields exclude the warm-up steps after each start
    warm_seconds: float = 0.0
    peak_memory_bytes: int = 0  # of the last attempt that trained
    best_step: int = 0
    best: dict[str, float] = field(default_factory=dict)  # validation scores at `best_step`


@dataclass
class Checkpoint:
    run: str  # the fingerprint of the config, code and data
    progress: TrainerState = field(default_factory=TrainerState)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)  # as "parameter name/moment"
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights at `best_step`
    memory: dict[str, Tensor] = field(default_factory=dict)  # the criterion's state


SECTIONS = ("weights", "optimizer", "best", "memory")


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint paths in `directory`, newest first."""
    return sorted(directory.glob("step-*.ckpt"), reverse=True)


def compute_checksum(progress: str, tensors: dict[str, Tensor]) -> str:
    value = zlib.crc32(progress.encode())
    for name in sorted(tensors):
        value = zlib.crc32(name.encode(), value)
        value = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, value)
    return str(value)


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically. Keep the previous one as a fallback, and delete older ones."""
    tensors = {
        f"{section}/{name}": tensor.cpu().contiguous()
        for section in SECTIONS
        for name, tensor in getattr(checkpoint, section).items()
    }
    progress = json.dumps(asdict(checkpoint.progress))
    metadata = {"format": str(FORMAT_VERSION), "run": checkpoint.run, "progress": progress}
    metadata["checksum"] = compute_checksum(progress, tensors)
    path = directory / f"step-{checkpoint.progress.step:09d}.ckpt"
    try:
        with write_atomically(path) as temporary_path:
            safetensors.torch.save_file(tensors, temporary_path, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise ExecutionError(
            f"Cannot write {path} ({error}). Earlier checkpoints are intact: "
            "free disk space, then run the same command again."
        ) from error
    for old_path in list_checkpoints(directory)[2:]:
        old_path.unlink()


def load_checkpoint(path: Path) -> Checkpoint:
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    if metadata["checksum"] != compute_checksum(metadata["progress"], tensors):
        raise ValueError("its checksum does not match")
    checkpoint = Checkpoint(metadata["run"], TrainerState(**json.loads(metadata["progress"])))
    for name, tensor in tensors.items():
        section, _, key = name.partition("/")
        getattr(checkpoint, section)[key] = tensor
    return checkpoint


def find_latest_valid_checkpoint(directory: Path, fingerprint: str | None) -> Path | None:
    """Return the newest checkpoint with a valid checksum and a matching `fingerprint`, or None.

    Newer invalid ones are renamed to `*.rejected`, so that retention never deletes a valid one in
    their favour. If `fingerprint` is None because it was lost, any intact checkpoint matches.
    """
    for path in list_checkpoints(directory):
        try:
            if fingerprint in (load_checkpoint(path).run, None):
                return path
            problem = "is from a different run"
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            problem = f"is damaged ({error})"
        rejected_path = path.replace(path.with_suffix(".rejected"))
        print(f"{path} {problem}. Skipped and renamed to {rejected_path.name}.", file=sys.stderr)
    return None
