"""Auxiliary outputs that modules record in a forward pass: losses, statistics and FLOPs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor, nn

from archlab.batch import Batch


class AuxiliaryOutputs:
    """The records of one forward pass. It is closed afterwards, so recomputation adds nothing."""

    def __init__(self, batch: Batch, on_source: bool) -> None:
        self.batch, self.on_source, self.is_open = batch, on_source, True
        self.losses: list[Tensor] = []
        self.sums: dict[nn.Module, Tensor] = {}
        self.flops = 0  # signed correction to the forward FLOPs counted from lengths

    @cached_property
    def predicted_counts(self) -> Tensor:
        """The number of tokens that have a loss in each example, [B]."""
        source_counts = (self.batch.source_lengths - 1).clamp(min=0)
        return self.batch.target_lengths + self.on_source * source_counts

    def merge_statistics(self, other: "AuxiliaryOutputs") -> None:
        """Add the FLOPs and sums that `other` recorded for another slice of the same batch."""
        self.flops += other.flops
        for part, sums in other.sums.items():
            self.sums[part] = self.sums.get(part, 0) + sums

    def add_losses_to(self, loss: Tensor) -> Tensor:
        """Return `loss` plus the recorded auxiliary losses, and clear them."""
        losses, self.losses = self.losses, []
        return sum(losses, loss)


CURRENT_OUTPUTS: ContextVar[AuxiliaryOutputs | None] = ContextVar("auxiliary_outputs", default=None)


@contextmanager
def collect_auxiliary_outputs(batch: Batch, on_source: bool = False) -> Iterator[AuxiliaryOutputs]:
    outputs = AuxiliaryOutputs(batch, on_source)
    token = CURRENT_OUTPUTS.set(outputs)
    try:
        yield outputs
    finally:
        outputs.is_open = False
        CURRENT_OUTPUTS.reset(token)


@dataclass(frozen=True)
class Ledger:
    """A sublayer's recorder of auxiliary outputs, which maps each of its tokens to an example."""

    auxiliary_outputs: AuxiliaryOutputs
    segment: Tensor  # [N]

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, segment=self.segment[rows])

    def last(self, count: int) -> Self:
        return self[len(self.segment) - count :]

    @property
    def real(self) -> Tensor:
        """A mask [N] that is false for padding tokens."""
        return self.segment < len(self.auxiliary_outputs.batch)

    def means(self, values: Tensor) -> Tensor:
        """Return each example's mean [B, F] of `values` [N, F], or 0 if it has no token here."""
        example_count = len(self.auxiliary_outputs.batch)
        rows = self.segment.clamp(max=example_count)  # an extra row collects the padding tokens
        sums = values.new_zeros(example_count + 1, values.shape[1]).index_add(0, rows, values)
        counts = rows.bincount(minlength=example_count + 1).clamp(min=1)
        return (sums / counts[:, None])[:example_count]

    def penalise(self, loss: Tensor) -> None:
        """Add `loss` ([B] or a scalar) to the loss of each token that an example predicts."""
        total = (loss * self.auxiliary_outputs.predicted_counts.to(loss)).sum()
        if self.auxiliary_outputs.is_open:
            self.auxiliary_outputs.losses.append(total)

    def count(self, part: nn.Module, sums: Tensor) -> None:
        """Accumulate `sums` over the step and all ranks, for `part.statistics`."""
        if self.auxiliary_outputs.is_open:
            self.auxiliary_outputs.sums[part] = (
                self.auxiliary_outputs.sums.get(part, 0) + sums.detach()
            )

    def work(self, flops: int) -> None:
        """Add `flops`, which may be negative, to the forward FLOPs counted from lengths."""
        self.auxiliary_outputs.flops += flops * self.auxiliary_outputs.is_open
