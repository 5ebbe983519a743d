"""Workload S: a study's wall time, from the command to the report.

    python experiments/benchmarks/study_time.py --parallel auto 8

The study has three architectures, three learning rates and three seeds. It is the demo on a CPU,
and Multi30k at `size=small` on a GPU. To time another version, put its checkout on PYTHONPATH.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import workloads
import yaml

from archlab.config.composition import CONF
from archlab.runs.storage import read_result
from archlab.runtime import hardware


def build_spec(parallel: int | str, steps: int | None) -> dict:
    spec = yaml.safe_load((CONF / "study/quickstart.yaml").read_text())
    spec["tune"]["widen"] = 0
    if workloads.select_device().type == "cuda":
        spec |= {"metric": "bleu", "base": {"data": "multi30k", "size": "small"}}
        spec["question"] = "Which architecture translates Multi30k best?"
        spec["tune"]["lr"] = [0.002, 0.006, 0.018]
    spec["base"] |= {"launcher.parallel": parallel} | (
        {"trainer.max_steps": steps} if steps else {}
    )
    return spec


def time_study(spec: dict) -> None:
    """Print a row. The data cache starts empty."""
    with TemporaryDirectory() as directory:
        Path(directory, "spec.yaml").write_text(yaml.safe_dump(spec))
        command = [sys.executable, "-m", "archlab.study", "study=spec.yaml", "out=study"]
        environment = os.environ | {"ARCHLAB_CACHE": f"{directory}/cache"}
        start = time.perf_counter()
        subprocess.run(command, cwd=directory, env=environment, stdout=sys.stderr, check=True)
        seconds = time.perf_counter() - start
        results = [read_result(run) for run in Path(directory, "study/runs").iterdir()]
    training_seconds = sum(result["train_seconds"] for result in results)
    cells = spec["base"]["launcher.parallel"], len(results), results[0]["steps"]
    workloads.print_row(*cells, f"{seconds:.0f}", f"{training_seconds:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", nargs="+", default=["auto"], type=yaml.safe_load)
    parser.add_argument("--steps", type=int, help="of each run; by default the study's own")
    options = parser.parse_args()
    print(hardware.get_device_name(workloads.select_device()))
    workloads.print_header(
        "launcher.parallel", "Runs", "Steps", "Seconds", "Sum of training seconds"
    )
    for parallel in options.parallel:
        time_study(build_spec(parallel, options.steps))
