"""The default recipe against one-setting ablations: validation bits per byte, lower is better.

python experiments/benchmarks/recipe.py --jobs 14
"""

import argparse
import itertools
import multiprocessing

import torch
import workloads

DATA = ["multi30k", "tatoeba", "tinyshakespeare"]
ABLATIONS = ["", "optim.lr=0.005", "optim.lr=0.02", "model.initialisation=normal", "optim=adamw"]


def measure_bits_per_byte(data: str, arch: str, ablation: str) -> float:
    torch.set_num_threads(1)
    overrides = [f"data={data}", f"arch={arch}", "decode.max_length=1", *ablation.split()]
    return workloads.run_archlab(overrides, 600)["val"]["bits_per_byte"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    workloads.print_header(
        "Data", "Architecture", *(f"`{c}`" if c else "Default" for c in ABLATIONS)
    )
    with multiprocessing.get_context("spawn").Pool(parser.parse_args().jobs) as pool:
        pending = {
            case: [pool.apply_async(measure_bits_per_byte, (*case, change)) for change in ABLATIONS]
            for case in itertools.product(DATA, workloads.ARCHS)
        }
        for case, results in pending.items():
            workloads.print_row(*case, *(f"{result.get():.3f}" for result in results))
