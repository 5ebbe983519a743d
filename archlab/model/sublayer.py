"""The sublayer interface: its inputs, and the properties that it declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from archlab.model.auxiliary import Ledger
from archlab.model.kernels.kernel import AttentionFunction

if TYPE_CHECKING:
    from archlab.model.memory.state import SegmentContext


@dataclass(frozen=True)
class View:
    """The forward context of one block, which a stack prepares once per batch."""

    attend: AttentionFunction
    rotate: Callable[[Tensor], Tensor]
    first_output: int | None = None  # earlier tokens are only keys and values, with no output
    encoder_hidden_states: Tensor | None = None  # [S, d]
    cross_attend: AttentionFunction | None = None
    ledger: Ledger | None = None  # records auxiliary losses and statistics; None in decoding
    segment_context: "SegmentContext | None" = None  # the documents' earlier segments


@dataclass(frozen=True)
class TokenCounts:
    """The numbers of tokens and query-key pairs that one block processes, for counting FLOPs."""

    tokens: int
    outputs: int
    pairs: int  # queries times keys, summed over examples
    encoder_tokens: int = 0
    cross_pairs: int = 0


class OutputProjection(nn.Linear):
    """A projection that writes to the residual stream; initialisation may zero it."""


class Part(nn.Module):
    """The base class of sublayers and stacks, with the properties that they may declare."""

    steady = True  # its shapes depend only on the batch's, and it keeps no Python state
    breaks: str | None = None  # why results depend on micro-batch composition, if they do
    idle_parameters = 0  # the number of parameters that are inactive for any one token
    counts = 0  # the length of the `sums` that it passes to `Ledger.count`

    def statistics(self, sums: Tensor) -> dict[str, float]:
        """Return the metrics to log, given the `sums` accumulated over one step."""
        return {}


def find_parts(model: nn.Module) -> list[Part]:
    return [module for module in model.modules() if isinstance(module, Part)]


class Sublayer(Part):
    """`forward(x: [N, d], view: View) -> [N, d]`."""

    def flops(self, load: TokenCounts) -> int:
        """Return the forward FLOPs of matrix multiplications: by default, one per matrix and token.

        `calibrate_flops` replaces this method on a user's subclass that does not define it.
        """
        return 2 * load.outputs * sum(p.numel() for p in self.parameters() if p.ndim > 1)

    def count_plan_flops(self, load: TokenCounts) -> int:
        """Return the portion of `flops` that a pattern's plan adds inside `view.attend`."""
        return 0
