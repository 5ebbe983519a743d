"""Profile the fraction of a CPU training step that is spent in matrix multiplications.

    python experiments/benchmarks/shares.py A B C

Linux's `perf` samples the process, which slows it less than torch's profiler does. Fractions are of
all cores' wall time, idle time included. Matrix multiplications are the samples inside MKL's BLAS.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import workloads

FIRST_STEP, LAST_STEP, SAMPLE_RATE_HZ = 10, 50, 500


def collect_samples(name: str, arch: str, file: Path) -> list[list[str]]:
    """Return the time, address and function of each `perf` sample."""
    command = [
        "perf",
        "record",
        "-q",
        "-e",
        "cpu-clock",
        "-F",
        SAMPLE_RATE_HZ,
        "-o",
        file,
        "-p",
        os.getpid(),
    ]
    processes = []

    def on_step(step: int) -> None:
        if step == FIRST_STEP:
            processes.append(subprocess.Popen(list(map(str, command))))
        if step == LAST_STEP:
            processes[0].send_signal(signal.SIGINT)
            processes[0].wait()

    workloads.run_first_steps(workloads.build_overrides(name, arch), LAST_STEP, on_step)
    text = subprocess.check_output(["perf", "script", "-i", file, "-F", "time,ip,sym"], text=True)
    return [line.split(maxsplit=2) for line in text.splitlines()]


def print_time_fractions(name: str, arch: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        perf_samples = collect_samples(name, arch, Path(scratch, "samples"))
    first, last = (float(perf_samples[i][0].rstrip(":")) for i in (0, -1))
    total_count = (last - first) * SAMPLE_RATE_HZ * torch.get_num_threads()
    matmul_count = sum(sample[-1].startswith("mkl_blas") for sample in perf_samples)
    counts = matmul_count, len(perf_samples) - matmul_count, total_count - len(perf_samples)
    workloads.print_row(name, arch, *(f"{count / total_count:.1%}" for count in counts))


if __name__ == "__main__":
    workloads.print_header("Workload", "Architecture", "Matmul time", "Other work", "Idle")
    for name in sys.argv[1:] or workloads.DATA:
        for arch in workloads.ARCHS:
            print_time_fractions(name, arch)
