"""Time and memory of a training step on one long example, for each attention pattern.

    python experiments/benchmarks/patterns.py [ARCH...]

The model is `size=tiny`, and each pattern has its defaults. A step is planning, forward, backward
and AdamW. Each case runs in a separate process, and its memory is that process's growth.
"""

import multiprocessing
import sys
import time

import psutil
import torch
import workloads

from archlab import build
from archlab.batch import Batch
from archlab.config.composition import Config, compose, list_group_options
from archlab.errors import InvalidInputError
from archlab.runtime import hardware

SHORT_LENGTH, LONG_LENGTH, VOCABULARY = 2048, 16384, 256
# Target length by total length. Cross-attention stays full, so the enc-dec target is short.
TARGET_LENGTH = {"decoder-only": lambda n: n, "prefix": lambda n: n // 2, "enc-dec": lambda n: 64}


def measure_step_cost(config: Config, length: int) -> tuple[float, float]:
    """Return the minimum seconds of up to three steps, and the memory growth in MB."""
    device = workloads.select_device()
    use_bf16 = hardware.has_bf16(device.type)
    design = build.select_training_kernel(
        build.design(config, VOCABULARY, 0), device.type, use_bf16
    )
    model = build.model(config, design).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def time_step(length: int) -> float:
        tokens = torch.randint(VOCABULARY, (length,)).tolist()
        target_length = TARGET_LENGTH[config["choices"]["arch"]](length)
        batch = Batch.from_examples([(tokens[target_length:], tokens[:target_length])])
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, use_bf16):
            loss, _ = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        hardware.synchronize_device(device)
        return time.perf_counter() - start

    time_step(72)  # loads code, and allocates the optimiser's state
    baseline_bytes = psutil.Process().memory_info().rss if device.type == "cpu" else 0
    times = [time_step(length)]
    while len(times) < 3 and sum(times) < 5:
        times.append(time_step(length))
    return min(times), (hardware.get_peak_memory(device) - baseline_bytes) / 1e6


if __name__ == "__main__":
    columns = (
        f"{unit} at {n:,}" for unit in ("Seconds", "MB") for n in (SHORT_LENGTH, LONG_LENGTH)
    )
    workloads.print_header(
        "Architecture", "Pattern", *columns, "Growth: time, memory", "Against full"
    )
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for arch in sys.argv[1:] or ["decoder-only", "enc-dec"]:
            full_attention_seconds = 0.0
            for pattern in dict.fromkeys(["full", *list_group_options()["pattern"]]):
                length_overrides = [f"pattern.max_length={LONG_LENGTH}"] * (pattern == "linformer")
                config = compose([f"arch={arch}", f"pattern={pattern}", *length_overrides])
                try:
                    short, long = (
                        pool.apply(measure_step_cost, (config, n))
                        for n in (SHORT_LENGTH, LONG_LENGTH)
                    )
                except InvalidInputError:
                    continue
                full_attention_seconds = full_attention_seconds or long[0]
                cells = f"{short[0]:.3f}", f"{long[0]:.2f}", f"{short[1]:,.0f}", f"{long[1]:,.0f}"
                growth = f"{long[0] / short[0]:.1f}, {long[1] / short[1]:.1f}"
                workloads.print_row(
                    arch, pattern, *cells, growth, f"{full_attention_seconds / long[0]:.1f}"
                )
