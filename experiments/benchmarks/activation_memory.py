"""Peak activation memory of one forward and backward pass, with gradient checkpointing and without.

    python experiments/benchmarks/activation_memory.py [overrides]

One example of 1,024 tokens goes through size=base (12 blocks) in float32 on the CPU. Every
allocation is counted, except the weights and their gradients, which exist beforehand.
"""

import itertools
import sys

import torch
from torch.profiler import ProfilerActivity, profile

from archlab import build
from archlab.batch import Batch
from archlab.config.composition import compose, list_group_options

TOKENS, VOCABULARY = 1024, 8000


def measure_peak_bytes(*overrides: str, vocabulary: int = VOCABULARY) -> int:
    config = compose(["size=base", *overrides])
    design = build.select_training_kernel(build.design(config, vocabulary, 0), "cpu", half=False)
    model, batch = build.model(config, design), Batch.from_examples([([1] * (TOKENS // 2),) * 2])
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        model(batch)[0].backward()
    events = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


if __name__ == "__main__":
    print("| arch | off | every 2nd block | every block | cut |\n" + "| --- " * 5 + "|")
    for arch in list_group_options()["arch"]:
        peaks = [
            measure_peak_bytes(f"arch={arch}", f"gradient_checkpointing={n}", *sys.argv[1:])
            for n in (0, 2, 1)
        ]
        cells = " | ".join(f"{peak / 1e6:.0f} MB" for peak in peaks)
        print(f"| `{arch}` | {cells} | {peaks[0] / peaks[2]:.1f}x |")
