"""Start-up time of the commands, and the overhead per arm of a sweep, in seconds.

python experiments/benchmarks/startup.py
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads

TRAIN_COMMAND = [sys.executable, "-m", "archlab.train"]
MINIMAL_OVERRIDES = [
    "data=copy",
    "data.train_examples=200",
    "data.test_examples=8",
    "trainer.max_steps=1",
]


def time_command(*arguments: str, expected_exit_code: int = 0) -> float:
    start = time.perf_counter()
    process = subprocess.run([*TRAIN_COMMAND, *arguments], capture_output=True, text=True)
    if process.returncode != expected_exit_code:
        sys.exit(process.stderr)
    return time.perf_counter() - start


def time_first_step() -> float:
    """Return the seconds until metrics.csv has a row."""
    with tempfile.TemporaryDirectory() as out:
        metrics, start = Path(out, "metrics.csv"), time.perf_counter()
        with subprocess.Popen(
            [*TRAIN_COMMAND, "data=multi30k", f"out={out}"], stderr=subprocess.DEVNULL
        ) as process:
            while not metrics.exists() or metrics.read_text().count("\n") < 2:
                if process.poll() is not None:
                    sys.exit("The run ended before its first step.")
                time.sleep(0.02)
            seconds = time.perf_counter() - start
            process.kill()
    return seconds


def measure_arm_overhead() -> float:
    """Return the seconds that one more minimal arm adds to a sweep, excluding its training time."""
    seconds = []
    for arm_count in (2, 6):
        with tempfile.TemporaryDirectory() as out:
            total = time_command("-m", *MINIMAL_OVERRIDES, f"seed=range({arm_count})", f"out={out}")
            results = [json.loads(path.read_text()) for path in Path(out).glob("*/result.json")]
            seconds.append(total - sum(result["train_seconds"] for result in results))
    return (seconds[1] - seconds[0]) / 4


if __name__ == "__main__":
    time_first_step()  # fills the data cache
    measures = {
        "`--help`": lambda: time_command("--help"),
        "An unknown key": lambda: time_command("optim.lrr=1", expected_exit_code=2),
        "An impossible combination": lambda: time_command(
            "arch=prefix", "loss.on_source=true", expected_exit_code=2
        ),
        "First training step on cached Multi30k": time_first_step,
        "Each extra arm of a sweep": measure_arm_overhead,
    }
    workloads.print_header("Measure", "Seconds, median of 3")
    for name, measure in measures.items():
        workloads.print_row(name, f"{statistics.median(measure() for _ in range(3)):.1f}")
