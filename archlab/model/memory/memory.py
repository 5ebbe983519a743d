"""The memory interface: self-attention that also attends to earlier segments."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

if TYPE_CHECKING:
    from archlab.model.design import Design
    from archlab.model.stack import Stack
    from archlab.model.sublayer import Sublayer


@dataclass(frozen=True)
class Memory:
    """The base class, which stores nothing: each example is processed independently."""

    length: int = 0  # the number of tokens before the segment that each block attends to

    stateful: ClassVar[bool] = False

    @property
    def max_slots(self) -> int:
        """The capacity of the largest store, in tokens."""
        return self.length

    def count_flops(self, stack: "Stack", consumed_tokens: Tensor, lengths: Tensor) -> int:
        """Return the extra forward FLOPs for segments of `lengths` after `consumed_tokens`."""
        return 0

    def attention(self, design: "Design") -> "Sublayer | None":
        """Return the self-attention of block `design.layer`, or None for the default."""
        return None

    def check_stack(self, stack: "Stack", causal: bool, cross: bool) -> None:
        """Raise `InvalidInputError` if this memory does not support `stack`."""
