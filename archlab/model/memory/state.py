"""The memory state of a batch of documents, and the forward pass over their next segment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.batch import Batch
from archlab.model.kernels.kernel import Kernel
from archlab.model.layout import Layout
from archlab.model.stack import Route

if TYPE_CHECKING:
    from archlab.model.transformer import Transformer


@dataclass(frozen=True)
class MemoryState:
    """The memory of B documents. A store is [B, slots, features], with the newest token last."""

    consumed_tokens: Tensor  # [B], tokens processed so far; any older slots are invalid
    last_token: Tensor  # [B], the last predicted token, which is the next input
    stores: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def create_empty(cls, document_count: int) -> Self:
        return cls(*torch.zeros(2, document_count, dtype=torch.long))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        stores = {name: store[rows] for name, store in self.stores.items()}
        return type(self)(self.consumed_tokens[rows], self.last_token[rows], stores)

    def reset_new_documents(self, continues: Tensor) -> Self:
        """Return the state with the rows reset where `continues` is false."""
        return replace(self, consumed_tokens=self.consumed_tokens * continues)

    def to_tensors(self) -> dict[str, Tensor]:
        return {"seen": self.consumed_tokens, "last": self.last_token} | {
            n: x.cpu() for n, x in self.stores.items()
        }

    @classmethod
    def from_tensors(cls, states: Sequence[Mapping[str, Tensor]]) -> Self:
        """Concatenate the rows of several `to_tensors` results."""
        states = [state for state in states if len(state["seen"])]

        def concatenate_stores(name: str) -> Tensor:
            slot_count = max(state[name].shape[1] for state in states)
            return torch.cat(
                [F.pad(p[name], (0, 0, slot_count - p[name].shape[1], 0)) for p in states]
            )

        consumed_tokens, last_token = (
            torch.cat([state[name] for state in states]) for name in ("seen", "last")
        )
        return cls(
            consumed_tokens,
            last_token,
            {n: concatenate_stores(n) for n in states[0] if n not in ("seen", "last")},
        )


def get_max_length(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


class SegmentContext:
    """One forward pass over the next `lengths` tokens of each document.

    `state` is never modified, so that a recomputed layer reads the same memory.
    """

    rotate: Callable[[Tensor], Tensor] | None = None  # for the stored states, then the segment

    def __init__(self, model: "Transformer", state: MemoryState, lengths: Tensor) -> None:
        self.model, self.state, self.lengths = model, state, lengths
        self.layout = Layout.from_lengths(lengths)
        self.pending_writes: dict[str, tuple[Tensor, int]] = {}

    def read_store(self, name: str, capacity: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the store `name` [B, slots, features] and its filled-slot mask [B, slots]."""
        stored_counts = self.state.consumed_tokens.clamp(max=capacity)
        slot_count = get_max_length(stored_counts)
        filled = torch.arange(slot_count) >= slot_count - stored_counts[:, None]
        if not slot_count:
            return like.new_zeros(len(stored_counts), 0, like.shape[1]), filled.to(like.device)
        return self.state.stores[name][:, -slot_count:].to(like), filled.to(like.device)

    def write_store(self, name: str, capacity: int, x: Tensor) -> None:
        self.pending_writes.setdefault(name, (x.detach(), capacity))

    def unpack_rows(self, x: Tensor) -> Tensor:
        """Unpack `x` [N, ...] to [B, max length, ...], dropping the trailing padding tokens."""
        rows = x.new_zeros(len(self.lengths), get_max_length(self.lengths), *x.shape[1:])
        rows[self.layout.segment, self.layout.position] = x[: len(self.layout)]
        return rows

    def build_route(self, ids: Tensor, lengths: Tensor, kernel: Kernel) -> Route:
        """Return a route in which stored states precede the segment as keys, but not as queries."""
        stored_counts = self.state.consumed_tokens.clamp(max=self.model.design.memory.length)
        stored_counts = F.pad(stored_counts, (0, len(lengths) - len(stored_counts)))
        packed_layout = Layout.from_lengths(lengths)
        position = stored_counts[packed_layout.segment] + packed_layout.position
        queries = Layout(packed_layout.segment, position, position)
        keys, device = Layout.from_lengths(stored_counts) + queries, self.model.device
        self.rotate = self.model.decoder.position.rotation(keys.position.to(device))
        return Route(
            ids,
            queries.position,
            queries.segment,
            kernel.build_plan(queries, keys, device.type),
            segment_context=self,
        )

    def plan_teacher_forcing(self, batch: Batch, on_source: bool = False) -> tuple[Route, ...]:
        """Return the teacher-forcing route for the segments in `batch`.

        Only a document's first segment begins with the start token. A later one begins with the
        last token of the previous segment, which was predicted but was not an input.
        """
        bos, packed_layout = self.model.design.bos, Layout.from_lengths(batch.target_lengths)
        first_tokens = torch.where(self.state.consumed_tokens > 0, self.state.last_token, bos)
        first_tokens = F.pad(first_tokens, (0, len(batch) - len(first_tokens)), value=bos)
        ids = torch.where(
            packed_layout.position == 0, first_tokens[packed_layout.segment], batch.target.roll(1)
        )
        return (self.build_route(ids, batch.target_lengths, self.model.design.kernel),)

    def compute_next_state(self, batch: Batch) -> MemoryState:
        consumed_tokens, stores = self.state.consumed_tokens + self.lengths, {}
        for name, (x, capacity) in self.pending_writes.items():
            old_store, _ = self.read_store(name, capacity, x)
            offsets = torch.arange(-get_max_length(consumed_tokens.clamp(max=capacity)), 0)
            slots = (old_store.shape[1] + self.lengths[:, None] + offsets).clamp(min=0)
            combined = torch.cat([old_store, self.unpack_rows(x)], 1)
            stores[name] = combined[torch.arange(len(consumed_tokens))[:, None], slots]
        return MemoryState(consumed_tokens, batch.target[self.lengths.cumsum(0) - 1], stores)


def forward_segment(
    model: "Transformer", batch: Batch, state: MemoryState, smoothing: float = 0.0
) -> tuple[Tensor, Tensor, MemoryState]:
    """Return the loss, the NLLs and the new memory state for the next segment of each document."""
    context = SegmentContext(model, state, batch.target_lengths)
    loss, nll = model(batch, smoothing, planner=context.plan_teacher_forcing)
    return loss, nll, context.compute_next_state(batch)
