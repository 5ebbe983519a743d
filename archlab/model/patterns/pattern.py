"""The attention pattern interface."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from archlab.model.cache import KeyValueCache
from archlab.model.kernels.kernel import Kernel, MaskType

if TYPE_CHECKING:
    from archlab.model.sublayer import Sublayer
    from archlab.model.transformer import Transformer


@dataclass(frozen=True)
class Pattern:
    """Full attention (`pattern=full`), and the base class. No pattern restricts cross-attention."""

    attention: ClassVar["type[Sublayer] | None"] = None  # replaces the default self-attention

    @property
    def mask(self) -> MaskType:
        """The mask type that the kernel must support."""
        return "rule"

    def over(self, kernel: Kernel) -> Kernel:
        """Wrap `kernel` in the kernel that plans a stack's self-attention."""
        return kernel

    def create_cache(
        self, kernel: Kernel, lengths: Tensor, beams: int, steps: int, device: torch.device
    ) -> KeyValueCache:
        """Create the key-value cache that plans self-attention during decoding."""
        return KeyValueCache(kernel, lengths, beams, steps, device)

    def get_decoder_pattern(self) -> "Pattern":
        """Return the pattern of a decoder whose encoder uses this one."""
        return self

    def count_pairs(self, queries: Tensor, keys: Tensor, causal: bool) -> int:
        """Count one head's query-key pairs for FLOPs, from the counts `queries` and `keys` [B]."""
        return int(queries @ keys)

    def check_model(self, model: "Transformer") -> None:
        """Raise `InvalidInputError` if this pattern is undefined for `model`."""

    def check_source_lengths(self, source_lengths: Tensor) -> None:
        """Raise `InvalidInputError` if this pattern does not support `source_lengths`."""
