"""BigBird (Zaheer et al. 2020, appendix D): neighbouring, global and random blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from archlab.errors import check_range
from archlab.model.kernels.spans import KeySpan
from archlab.model.patterns.sparse import Sparse


@dataclass(frozen=True)
class BigBird(Sparse):
    """Block-sparse attention over blocks of `window` tokens.

    A block attends to itself, its two neighbours, the first `global_blocks` blocks, and
    `random_blocks` of the others. Global blocks attend to all.

    Random blocks are sampled only from those that the visibility rule allows, so a causal model's
    sample does not depend on the example's final length. All layers and heads share the sample.
    """

    window: int = 64
    global_blocks: int = 2
    random_blocks: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("pattern.global_blocks", self.global_blocks, minimum=0, maximum=2**16)
        check_range("pattern.random_blocks", self.random_blocks, minimum=0, maximum=64)
        check_range("pattern.seed", self.seed, minimum=0, below=2**32)

    def spans(self, index: Tensor, reach: Tensor) -> list[KeySpan]:
        query_block, block_count = index // self.window, (reach + self.window - 1) // self.window
        global_count = self.global_blocks
        blocks = [
            (query_block - 1, query_block + 2),
            (0 * query_block, torch.where(query_block < global_count, block_count, global_count)),
        ]
        local_start = (query_block - 1).clamp(min=global_count)
        local_count = ((query_block + 2).minimum(block_count) - local_start).clamp(min=0)
        other_count = (block_count - global_count - local_count).clamp(min=0)
        block_hash = compute_hash(query_block ^ self.seed * 0x9E3779B & 0xFFFFFFFF)
        for n in range(self.random_blocks):  # stratified sampling of the other blocks
            low, high = (other_count * i // self.random_blocks for i in (n, n + 1))
            block = global_count + low + compute_hash(block_hash ^ n) % (high - low).clamp(min=1)
            block = block + local_count * (block >= local_start)
            blocks.append((block, block + (high > low)))
        return [(start * self.window, stop * self.window) for start, stop in blocks]

    def width(self, causal: bool) -> int:
        return ((2 if causal else 3) + self.global_blocks + self.random_blocks) * self.window

    @property
    def global_token_count(self) -> int:
        return self.global_blocks * self.window

    @property
    def recent_token_count(self) -> int | None:
        return None if self.random_blocks else 2 * self.window


def compute_hash(x: Tensor) -> Tensor:
    """Return a 32-bit hash of `x`. Unlike RNG output, it is independent of device and batch."""
    for _ in range(2):
        x = ((x >> 16 ^ x) + 1) * 0x45D9F3B & 0xFFFFFFFF
    return x >> 16 ^ x
