"""The default recipe against nanoGPT's in plain PyTorch: python experiments/nanogpt/race.py

Each is timed as a whole command. archlab runs before and after the other, since timings drift.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from archlab.config.composition import compose
from archlab.data.named import resolve_dataset_file
from archlab.runs.storage import read_result
from archlab.studies.planning import spec
from archlab.training.recipe import Recipe

STUDY = spec.read(spec.locate_study("nanogpt"))
DEFAULT_OVERRIDES = [*(STUDY.base | STUDY.arms["default"]).values(), "trainer=cpu"]


def time_command(*arguments: object) -> tuple[str, float]:
    start = time.perf_counter()
    stdout = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
    return stdout, time.perf_counter() - start


def run_plain_pytorch() -> dict[str, float]:
    stdout, seconds = time_command(
        Path(__file__).parent / "plain.py", resolve_dataset_file("tinyshakespeare/input.txt")
    )
    return json.loads(stdout) | {"seconds": seconds}


def run_archlab(seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        _, seconds = time_command(
            "-m", "archlab.train", *DEFAULT_OVERRIDES, f"seed={seed}", f"out={out}"
        )
        result = read_result(Path(out))
    return {
        "steps": result["steps"],
        "loss": (result["val"]["nll"] + result["test"]["nll"]) / 2,  # halves of the last tenth
        "train_seconds": result["train_seconds"],
        "seconds": seconds,
    }


if __name__ == "__main__":
    Recipe(compose(DEFAULT_OVERRIDES)).order.get_lengths(0)  # fills the data cache
    results = [
        ("archlab", run_archlab(0)),
        ("plain PyTorch", run_plain_pytorch()),
        ("archlab", run_archlab(1)),
    ]
    print("side,steps,loss,train_seconds,seconds")
    for side, row in results:
        print("{},{steps},{loss:.4f},{train_seconds:.1f},{seconds:.1f}".format(side, **row))
