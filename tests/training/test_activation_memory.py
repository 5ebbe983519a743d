import runpy
from pathlib import Path

BENCHMARK = Path(__file__).parents[2] / "experiments/benchmarks/activation_memory.py"


def test_gradient_checkpointing_reduces_activation_memory_threefold():
    measure_peak = runpy.run_path(str(BENCHMARK))["measure_peak_bytes"]
    baseline_bytes, checkpointed_bytes = (
        measure_peak("size.width=64", f"gradient_checkpointing={n}", vocabulary=100) for n in (0, 1)
    )
    assert baseline_bytes > 3 * checkpointed_bytes
