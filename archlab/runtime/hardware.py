"""Select a run's device and precision, and measure its resource usage."""

import ctypes
import platform
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from archlab.errors import InvalidInputError


def resolve_device_type(accelerator: str) -> str:
    if accelerator not in ("auto", "cpu", "gpu", "cuda"):
        raise InvalidInputError(f"The device {accelerator} must be auto, cpu or gpu.")
    if accelerator != "cpu" and torch.cuda.is_available():
        return "cuda"
    if accelerator in ("gpu", "cuda"):
        raise InvalidInputError(
            "A GPU was requested, but PyTorch finds no CUDA device. Select the CPU."
        )
    return "cpu"


def has_bf16(device: str) -> bool:
    """Return whether `device` has native bfloat16. Emulation is about 10x slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def keep_freed_memory() -> None:
    """Make glibc reuse large freed blocks, which it would unmap and page-fault in at each step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(top_pad, 2**26)
        mallopt(mmap_threshold, 2**25)  # glibc's maximum


@contextmanager
def use_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo_path = Path("/proc/cpuinfo")
    match = (
        re.search(r"model name\s*: (.*)", cpuinfo_path.read_text())
        if cpuinfo_path.exists()
        else None
    )
    return match[1] if match else platform.machine()


def get_peak_memory(device: torch.device) -> int:
    """Return the peak bytes of allocated tensors on a GPU, or the process's peak RSS on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
