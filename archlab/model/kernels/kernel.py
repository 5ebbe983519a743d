"""The kernel interface: a kernel builds one plan per batch, and every layer executes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import torch
from torch import Tensor

from archlab.errors import InvalidInputError
from archlab.model.layout import Layout

if TYPE_CHECKING:
    from archlab.model.patterns.sparse import Sparse

# q [Q, H, D], k [K, G, D], v [K, G, D] and the dropout rate, to [Q, H, D]. A pattern's
# sublayer may pass extra tensors to that pattern's plan.
AttentionFunction = Callable[..., Tensor]
# What the mask depends on: the visibility rule alone, or also distance, indices or token content
MaskType = Literal["rule", "band", "spans", "content"]


@dataclass(frozen=True)
class AttentionBias:
    """A position scheme's additive score term: `score(head, query position, key position)`."""

    score: Callable[[Tensor, Tensor, Tensor], Tensor]
    heads: int


@dataclass(frozen=True)
class KernelRequirements:
    """The features that a run requires of its attention kernel."""

    device: str
    half_precision: bool  # 16-bit precision
    training: bool
    bias: bool
    dropout: bool
    head: int  # head width
    mask: MaskType = "rule"
    threads: int = 1  # intra-op threads on a CPU


@dataclass(frozen=True)
class Plan:
    """Index tensors and plain values, built on the CPU so that planning never waits for a GPU.

    The base class handles batches with no queries or no keys.
    """

    traceable: ClassVar[bool] = False  # whether `torch.compile` may trace `attend`

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        """Return the attention function that applies `bias`.

        This is called once the plan is on the device. A query that attends to no key gets zeros.
        """

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float, *extra_inputs: Tensor) -> Tensor:
            # The zeros depend on every input: all ranks need gradients for the same weights.
            empty_index = q.new_zeros(0, dtype=torch.long)
            bias_term = bias.score(empty_index, empty_index, empty_index).sum() if bias else 0
            return 0 * (q + sum(x.sum() for x in (k, v, *extra_inputs)) + bias_term).to(q.dtype)

        return attend


class Kernel:
    name: str
    masks: tuple[MaskType, ...] = ("rule",)  # the supported mask types

    def lacks(self, needs: KernelRequirements) -> str | None:
        """Return the reason why this kernel does not meet `needs`, or None if it does."""
        return None if needs.mask in self.masks else "cannot express this pattern's mask"

    def resolve_kernel(self, needs: KernelRequirements) -> "Kernel":
        """Return the concrete kernel to run for `needs`."""
        return self

    def build_plan(self, query: Layout, key: Layout, device: str) -> Plan:
        return self.lower(query, key, device) if len(query) and len(key) else Plan()

    def lower(self, query: Layout, key: Layout, device: str) -> Plan:
        """Build the plan for non-empty `query` and `key` layouts."""
        raise NotImplementedError

    def narrow(self, query: Layout, key: Layout, pattern: "Sparse", device: str) -> Plan:
        """Like `lower`, for self-attention restricted to the spans of `pattern`."""
        raise InvalidInputError(
            f"attention={self.name} supports only pattern=full. Use attention=auto."
        )


def build_additive_mask(
    allowed: Tensor, query: Layout, key: Layout, bias: AttentionBias | None
) -> Tensor:
    """Combine the boolean `allowed` [rows, Q, K] and `bias` into a mask [rows, H or 1, Q, K]."""
    if bias is None:
        return torch.where(allowed[:, None], 0.0, -torch.inf)
    head = torch.arange(bias.heads, device=allowed.device)[:, None, None]
    bias_term = bias.score(head, query.position[:, None, :, None], key.position[:, None, None, :])
    return torch.where(allowed[:, None], bias_term, -torch.inf)
