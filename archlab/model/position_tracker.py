"""The extension point for positions that depend on the token ids, as in GLM."""

from dataclasses import dataclass

from torch import Tensor

from archlab.model.layout import Layout

TokensWithLayout = tuple[Tensor, Layout]  # token ids, and their layout


@dataclass(eq=False)
class PositionTracker:
    """Applies the final changes to one batch's ids and positions. The base class makes none."""

    source: TokensWithLayout  # the source as the model receives it

    def transform_sequence(self, target: TokensWithLayout) -> TokensWithLayout:
        """Return the decoder's input for `target` under teacher forcing, on the CPU."""
        return target

    def transform_step(self, target: TokensWithLayout) -> TokensWithLayout:
        """Return the next decoding input: one token per beam, on the model's device."""
        return target

    def reorder_beams(self, parents: Tensor) -> None:
        """Make beam j of row i continue the beam `parents[i, j]`."""

    def select_rows(self, rows: Tensor) -> None:
        """Keep only `rows`, in the given order."""
