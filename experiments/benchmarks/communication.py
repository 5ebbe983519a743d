"""Communication volume of one optimiser step, and the scaling efficiency that it predicts.

    python -m torch.distributed.run --nproc-per-node=2 experiments/benchmarks/communication.py \\
        measure [overrides]
    python experiments/benchmarks/communication.py predict PARAMETERS SECONDS_PER_STEP

`measure` counts the bytes passed to each collective in real training steps. `predict` is only
arithmetic: ring collectives at assumed bandwidths, with no overlap with computation.
"""

import sys
import warnings
from collections import Counter
from typing import Any

import lightning
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from archlab import build
from archlab.config.composition import compose
from archlab.runtime import distributed
from archlab.training import strategies
from archlab.training.module import DataModule, TrainingModule
from archlab.training.recipe import Recipe

STEPS = 3  # the last is counted
GPUS_PER_NODE = 8
NETWORK_BANDWIDTHS = {
    "8 x 400 Gb/s": 300e9,
    "1 x 100 Gb/s": 10e9,
}  # bytes/s that a ring attains across nodes
NVLINK_BANDWIDTH = 300e9
RING_PASSES = {"ddp": 2, "fsdp": 3}  # ring passes of the float32 weights; an all-reduce is two


class CollectiveByteCounter(TorchDispatchMode):
    """Sums the bytes of each collective's full tensor: a gather's output, otherwise the input."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(tensor_type is not torch.Tensor for tensor_type in types):
            return NotImplemented  # sharded tensors redispatch as local ones and collectives
        if op.namespace == "c10d":
            sizes = [sum(x.nbytes for x in tree_leaves(a) if torch.is_tensor(x)) for a in args]
            self.bytes[op.__name__.partition(".")[0].strip("_")] += max(sizes)
        return op(*args, **kwargs or {})


class LastStepProfiler(lightning.Callback):
    def __init__(self, accumulate: int) -> None:
        self.mode, self.accumulate = CollectiveByteCounter(), accumulate

    def on_train_batch_start(self, _: Any, __: Any, ___: Any, index: int) -> None:
        if index == (STEPS - 1) * self.accumulate:
            self.mode.__enter__()

    def on_train_batch_end(self, _: Any, __: Any, ___: Any, ____: Any, index: int) -> None:
        if index == STEPS * self.accumulate - 1:
            self.mode.__exit__(None, None, None)


def measure_communication(overrides: list[str]) -> None:
    distributed.init_process_group()
    warnings.filterwarnings("ignore", module="lightning")
    for strategy, accumulate in [("ddp", 1), ("ddp", 2), ("fsdp", 1), ("fsdp", 2)]:
        keys = [f"trainer={strategy}", f"batch.accumulate={accumulate}", "batch.examples=4"]
        recipe = Recipe(compose(["size=base", "optim=adamw", "data=reverse", *keys, *overrides]))
        tokenizer, counter = recipe.corpus.tokenizer, LastStepProfiler(accumulate)
        model = build.model(recipe.config, recipe.build_design(tokenizer.size, tokenizer.bos))
        trainer = strategies.build_trainer(
            recipe, distributed.select_device(recipe.trainer.device), STEPS, counter
        )
        trainer.fit(TrainingModule(model, recipe), datamodule=DataModule(recipe, 0))
        count = sum(p.numel() for p in model.parameters())
        cells = [
            f"{k} {n / 1e6:.1f} MB ({n / count:.2f} B each)" for k, n in counter.mode.bytes.items()
        ]
        if distributed.get_rank() == 0:
            print(f"{strategy}, accumulate={accumulate}, {count:,} parameters: {', '.join(cells)}")
    distributed.destroy_process_group()


def predict_efficiency(parameter_count: float, seconds: float) -> None:
    """Print weak-scaling efficiency, for a per-GPU batch that takes `seconds` on one GPU."""
    gpu_counts = 8, 16, 32, 64
    print(f"| trainer | network | {' | '.join(f'{n} GPUs' for n in gpu_counts)} |")
    print("| --- " * (2 + len(gpu_counts)) + "|")
    for strategy, passes in RING_PASSES.items():
        for network, bandwidth in NETWORK_BANDWIDTHS.items():
            cells = []
            for n in gpu_counts:
                sent_bytes = passes * 4 * parameter_count * (n - 1) / n
                transfer_seconds = sent_bytes / (
                    NVLINK_BANDWIDTH if n <= GPUS_PER_NODE else bandwidth
                )
                cells.append(f"{seconds / (seconds + transfer_seconds):.0%}")
            print(f"| `{strategy}` | {network} | {' | '.join(cells)} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", *overrides]:
            measure_communication(overrides)
        case ["predict", parameters, seconds]:
            predict_efficiency(float(parameters), float(seconds))
        case _:
            sys.exit(__doc__)
