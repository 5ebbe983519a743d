"""Time to build a training batch of 64 windows of 256 tokens, by objective."""

import statistics
import time

from archlab.config.composition import compose, list_group_options
from archlab.training.recipe import Recipe

for name in list_group_options()["objective"]:
    if name != "seq2seq":
        arch = "encoder" if name == "masked-lm" else "prefix"
        overrides = ["data=tinyshakespeare", "batch.examples=64", f"arch={arch}"]
        sampler, seconds = Recipe(compose([*overrides, f"objective={name}"])).order, []
        for step in range(100):
            start = time.perf_counter()
            sampler.get_batch(step)
            seconds.append(time.perf_counter() - start)
        print(f"{name:16} {1000 * statistics.median(seconds):.2f} ms")
