"""A sliding window (Beltagy et al. 2020, figure 2b)."""

from dataclasses import dataclass

from torch import Tensor

from archlab.model.kernels.kernel import MaskType
from archlab.model.kernels.spans import KeySpan
from archlab.model.patterns.sparse import Sparse


@dataclass(frozen=True)
class Window(Sparse):
    """A token attends to the tokens at a distance below `window`, itself included."""

    def spans(self, index: Tensor, reach: Tensor) -> list[KeySpan]:
        return [(index - self.window + 1, index + self.window)]

    def width(self, causal: bool) -> int:
        return self.window if causal else 2 * self.window - 1

    @property
    def mask(self) -> MaskType:
        """A band, unless a subclass overrides `spans` and so may need any earlier token."""
        return "band" if type(self).spans is Window.spans else "spans"

    @property
    def recent_token_count(self) -> int | None:
        return self.window if self.mask == "band" else None
