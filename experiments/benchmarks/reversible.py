"""Peak activation memory by depth: plain blocks, checkpointed ones and reversible ones.

    python experiments/benchmarks/reversible.py

As activation_memory.py, on a decoder of width 256 with a vocabulary of 256.
"""

import workloads
from activation_memory import measure_peak_bytes

ARMS = "stack=plain", "gradient_checkpointing=1", "stack=reversible"

if __name__ == "__main__":
    workloads.print_header("Blocks", *(f"`{arm}`" for arm in ARMS))
    for depth in (4, 32):
        model = "arch=decoder-only", "size=small", f"size.depth={depth}"
        peaks = (measure_peak_bytes(*model, arm, vocabulary=256) for arm in ARMS)
        workloads.print_row(depth, *(f"{peak / 1e6:.0f} MB" for peak in peaks))
