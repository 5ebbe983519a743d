"""Scoring and decoding for models with a memory, one segment at a time as in training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from archlab.batch import Batch
from archlab.decoding.decoder import (
    MAX_BATCH_TOKENS,
    MAX_CACHE_SLOTS,
    Decoder,
    iterate_length_batches,
)
from archlab.decoding.graphs import GraphDecoder
from archlab.decoding.steps import Steps
from archlab.errors import InvalidInputError
from archlab.model.cache import KeyValueCache
from archlab.model.layout import Layout
from archlab.model.memory.state import MemoryState, SegmentContext, forward_segment, get_max_length
from archlab.model.stack import Route
from archlab.model.transfer import move_to_device
from archlab.model.transformer import Transformer

SOURCE_UNSUPPORTED_MESSAGE = (
    "A model with a memory does not accept source tokens. Use objective=causal-lm."
)


def build_target_batch(tokens: Tensor, lengths: Tensor) -> Batch:
    return Batch(tokens[:0], torch.zeros_like(lengths), tokens, lengths)


class SegmentSteps:
    """Decoding steps whose key-value cache covers one segment.

    A full segment is written to the memory, from which the next cache is prefilled. Each hypothesis
    has its own memory state, and therefore its own row.
    """

    def __init__(self, model: Transformer, row_count: int, beams: int, segment: int) -> None:
        self.model, self.beams, self.segment = model, beams, segment
        self.start_segment(MemoryState.create_empty(row_count * beams))

    def start_segment(self, memory_state: MemoryState) -> None:
        model, zeros = self.model, torch.zeros_like(memory_state.consumed_tokens)
        self.memory_state, self.segment_tokens = memory_state, zeros.new_zeros(len(zeros), 0)
        memory_lengths = memory_state.consumed_tokens.clamp(max=model.design.memory.length)
        self.start_position = int(memory_lengths[0])  # equal for all hypotheses
        self.segments = torch.arange(len(memory_lengths), device=model.device)
        self.cache = KeyValueCache(
            model.design.kernel, memory_lengths, 1, self.segment, model.device
        )
        model.read(
            (
                move_to_device(
                    SegmentContext(model, memory_state, zeros).build_route(
                        zeros[:0], zeros, self.cache
                    ),
                    model.device,
                ),
            )
        )
        self.cache.has_source = True

    def __call__(self, tokens: Tensor) -> Tensor:
        model, ids = self.model, tokens.flatten()
        ones = torch.ones(len(ids), dtype=torch.long)
        if self.segment_tokens.shape[1] == self.segment:
            predicted = torch.cat([self.segment_tokens[:, 1:], ids.cpu()[:, None]], 1).flatten()
            self.start_segment(
                forward_segment(
                    model, build_target_batch(predicted, ones * self.segment), self.memory_state
                )[2]
            )
        position = torch.full_like(ids, self.start_position + self.segment_tokens.shape[1])
        layout = Layout(self.segments, position, position)
        plan = self.cache.build_plan(layout, layout, model.device.type)
        route = Route(
            ids,
            position,
            layout.segment,
            plan,
            segment_context=SegmentContext(model, self.memory_state, ones),
        )
        self.segment_tokens = torch.cat([self.segment_tokens, ids.cpu()[:, None]], 1)
        return model.compute_logits(model.read((route,))).float().unflatten(0, tokens.shape)

    def reorder(self, parents: Tensor) -> None:
        self.select_hypotheses(
            parents + self.beams * torch.arange(len(parents), device=parents.device)[:, None]
        )

    def keep(self, rows: Tensor) -> None:
        self.select_hypotheses(
            self.beams * rows[:, None] + torch.arange(self.beams, device=rows.device)
        )

    def select_hypotheses(self, hypotheses: Tensor) -> None:
        rows = hypotheses.flatten()
        self.cache.select_rows(rows)
        self.segments = self.segments[rows]
        self.memory_state, self.segment_tokens = (
            self.memory_state[rows.cpu()],
            self.segment_tokens[rows.cpu()],
        )


@dataclass(frozen=True, kw_only=True)
class SegmentedDecoder(Decoder):
    segment: int

    @torch.inference_mode()
    def compute_nll(self, batch: Batch) -> list[Tensor]:
        """Return each target token's NLL. An example that `continues` extends the previous one."""
        if len(batch.source):
            raise InvalidInputError(SOURCE_UNSUPPORTED_MESSAGE)
        starts = batch.target_lengths.cumsum(0) - batch.target_lengths
        starts = starts if batch.continues is None else starts[~batch.continues]
        remaining = starts.diff(append=torch.tensor([len(batch.target)]))
        nll = torch.zeros(len(batch.target), dtype=torch.float64)
        memory_state = MemoryState.create_empty(len(remaining))
        while get_max_length(remaining):
            if not remaining.all():
                starts = starts[remaining > 0]
                memory_state = memory_state[remaining > 0]
                remaining = remaining[remaining > 0]
            lengths = remaining.clamp(max=self.segment)
            layout = Layout.from_lengths(lengths)
            indices = starts[layout.segment] + layout.position
            with self.enable_autocast():
                _, segment_nll, memory_state = forward_segment(
                    self.model, build_target_batch(batch.target[indices], lengths), memory_state
                )
            nll[indices], starts, remaining = (
                segment_nll.cpu().double(),
                starts + lengths,
                remaining - lengths,
            )
        return list(nll.split(batch.target_lengths.tolist()))

    def iterate_scoring_batches(
        self, lengths: Sequence[int], continues: np.ndarray | None = None
    ) -> Iterator[list[int]]:
        """Yield batches of example indices that consist of complete documents."""
        document_starts = (
            np.arange(len(lengths)) if continues is None else np.flatnonzero(~continues)
        )
        documents = (
            np.split(np.arange(len(lengths)), document_starts[1:]) if len(document_starts) else []
        )
        max_slots = self.model.design.memory.max_slots + self.segment
        token_counts = np.asarray(lengths)
        sizes = [min(int(token_counts[document].sum()), max_slots) for document in documents]
        device = self.model.device.type
        for group in iterate_length_batches(
            sizes, MAX_BATCH_TOKENS[device] // self.segment, MAX_CACHE_SLOTS[device]
        ):
            yield np.concatenate([documents[i] for i in group]).tolist()

    def create_steps(self, batch: Batch, beams: int, step_count: int) -> Steps:
        if len(batch.source):
            raise InvalidInputError(SOURCE_UNSUPPORTED_MESSAGE)
        return SegmentSteps(self.model, len(batch), beams, self.segment)


def get_decoder_factory(model: Transformer, context: int | None) -> Callable[..., Decoder]:
    if graphs := getattr(model, "graphs", None):  # `load` sets them on a weightless model
        return partial(GraphDecoder, graphs=graphs)
    if not model.design.memory.stateful:
        return Decoder
    if context is None:
        raise InvalidInputError(SOURCE_UNSUPPORTED_MESSAGE)
    return partial(SegmentedDecoder, segment=context)
