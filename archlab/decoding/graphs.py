"""Decoding and scoring through exported graphs. `archlab.deploy.modules` describes them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.batch import Batch, Example
from archlab.decoding.decoder import Decoder, get_half_dtype
from archlab.decoding.search import select_active_rows
from archlab.decoding.steps import Steps
from archlab.errors import InvalidInputError

Arrays = dict[str, np.ndarray]
MAX_SOURCE_LENGTH = 4096  # prefill materialises each head's full score matrix
# Minimum and maximum. Fewer do not amortise reading the weights; more overflow the CPU caches.
HYPOTHESES_PER_CORE = 32, 160  # the maximum doubles for beams, which share their source
MAX_PADDING_TOKENS = 48  # per prefill call; they cost about as much as one more call
MIN_RESERVED_STEPS = 4  # per reallocation; small, because steps also read empty slots


class Graphs(Protocol):
    on_cpu: bool

    def run_prefill(self, source: np.ndarray, lengths: np.ndarray) -> Arrays:
        """Return the state for the first step."""

    def run_step(self, tokens: np.ndarray, lengths: np.ndarray, state: Arrays) -> Arrays:
        """Return `logits`, and the new slots of each state array that grows."""

    def get_single_threaded(self) -> Self:
        """Return the same graphs, running on the calling thread only."""


def pad_token_ids(ids: Tensor, lengths: Tensor) -> Tensor:
    is_token = torch.arange(max(int(lengths.max()), 1)) < lengths[:, None]
    return ids.new_zeros(is_token.shape).masked_scatter(is_token, ids)


def check_source_length(length: int, name: str) -> None:
    if length > MAX_SOURCE_LENGTH:
        raise InvalidInputError(
            f"{name} has a source of {length:,} tokens, and exported or quantised graphs read "
            f"{MAX_SOURCE_LENGTH:,}. Shorten it, or use the run that they were made from."
        )


def prefill_by_length(graphs: Graphs, source: np.ndarray, lengths: np.ndarray) -> Arrays:
    """Run prefill on groups of similar length, to minimise padding, and merge their states."""
    parts, order = [], np.argsort(-lengths, kind="stable")
    while len(order):
        max_length = max(int(lengths[order[0]]), 1)
        padding_counts = np.cumsum(
            max_length - lengths[order[: max(MAX_SOURCE_LENGTH // max_length, 1)]]
        )
        rows, order = np.split(order, [int((padding_counts <= MAX_PADDING_TOKENS).sum())])
        if len(rows) == len(lengths):
            return graphs.run_prefill(source, lengths)
        parts.append((rows, graphs.run_prefill(source[rows, :max_length], lengths[rows])))
    state = {
        name: np.zeros((len(lengths), *array.shape[1:]), array.dtype)
        for name, array in parts[0][1].items()
    }
    for rows, part in parts:
        for name, array in part.items():
            state[name][rows, :, : array.shape[2]] = array
    return state


class GraphSteps:
    """Decoding steps on exported graphs. Beams share their example's row of the state."""

    def __init__(self, graphs: Graphs, batch: Batch, max_target_lengths: Tensor) -> None:
        """`max_target_lengths` [B] is the number of positions available to each target."""
        check_source_length(int(batch.source_lengths.max()), "An example")
        source = pad_token_ids(batch.source, batch.source_lengths)
        self.graphs, self.max_target_lengths, self.index = graphs, max_target_lengths.numpy(), 0
        self.lengths = batch.source_lengths.numpy()
        self.state = prefill_by_length(graphs, source.numpy(), self.lengths)
        self.used_slots = self.state["seen"].shape[2]

    def __call__(self, tokens: Tensor) -> Tensor:
        ids, state, beams = tokens.contiguous().numpy(), self.state, tokens.shape[1]
        if not self.index and (ids == ids[:, :1]).all():  # identical beams share the first step
            ids = ids[:, :1].copy()
        self.expand_beams(ids.shape[1])
        outputs = self.graphs.run_step(ids, self.lengths, state)
        logits = torch.from_numpy(outputs.pop("logits"))
        self.index += 1
        # A finished row that runs extra steps stays at its last position.
        outputs["seen"] = outputs["seen"] & (self.index < self.max_target_lengths)[:, None, None]
        if self.used_slots + ids.shape[1] > state["seen"].shape[2]:
            self.reallocate_state(list(outputs), beams)
        for name, slots in outputs.items():
            state[name][:, :, self.used_slots : self.used_slots + ids.shape[1]] = slots
        self.used_slots += ids.shape[1]
        self.expand_beams(beams)
        return logits.expand(-1, beams, -1).contiguous()

    def expand_beams(self, beams: int) -> None:
        if self.state["seen"].shape[1] < beams:
            self.state["seen"] = self.state["seen"].repeat(beams, 1)

    def reallocate_state(self, names: list[str], beams: int) -> None:
        """Reallocate the state arrays `names` with free slots for further steps.

        Slots that no hypothesis attends to, from padding or pruned beams, are discarded.
        """
        allowed = self.state["seen"]
        is_live = allowed.any(1)
        self.used_slots = int(is_live.sum(1).max())
        slot_count = self.used_slots + max(MIN_RESERVED_STEPS * beams, self.used_slots // 8)
        order = np.zeros((len(allowed), 1, slot_count), np.int64)
        live_first = np.argsort(~is_live, 1, kind="stable")
        order[:, 0, : self.used_slots] = live_first[:, : self.used_slots]
        for name in names:
            array = self.state[name]
            offsets = np.arange(0, np.prod(array.shape[:3]), array.shape[2])
            starts = offsets.reshape(len(array), -1, 1)
            self.state[name] = array.reshape(-1, *array.shape[3:]).take(starts + order, 0)
        self.state["seen"][:, :, self.used_slots :] = False

    def reorder(self, parents: Tensor) -> None:
        allowed = self.state["seen"]
        self.state["seen"] = allowed[np.arange(len(allowed))[:, None], parents.numpy()]

    def keep(self, rows: Tensor) -> None:
        """Keep only `rows`, in place. Only rows whose index changes are copied."""
        kept = rows.numpy()
        moved = np.flatnonzero(kept != np.arange(len(kept)))
        self.lengths, self.max_target_lengths = self.lengths[kept], self.max_target_lengths[kept]
        for name, array in self.state.items():
            array[moved] = array[kept[moved]]
            self.state[name] = array[: len(kept)]


@dataclass(frozen=True, kw_only=True)
class GraphDecoder(Decoder):
    """Decodes with `graphs`. `model` has no weights; it provides the special tokens and limits."""

    graphs: Graphs
    workers: int = 1  # concurrent batches

    def __post_init__(self) -> None:
        if get_half_dtype(self.search.precision):
            raise InvalidInputError(
                f"decode.precision={self.search.precision} cannot change exported or quantised "
                "graphs. Use decode.precision=32-true."
            )

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def create_steps(self, batch: Batch, beams: int, step_count: int) -> Steps:
        return GraphSteps(
            self.graphs, batch, self.model.compute_target_limits(batch.source_lengths)
        )

    @torch.inference_mode()
    def compute_nll(self, batch: Batch) -> list[Tensor]:
        design = self.model.design
        templated, start_tokens = design.markers(batch, design.bos)
        lengths, steps = templated.target_lengths, self.create_steps(templated, 1, 0)
        labels, rows = pad_token_ids(templated.target, lengths), torch.arange(len(batch))
        inputs, nll = torch.cat([start_tokens[:, None], labels], 1), torch.zeros(labels.shape)
        for i in range(int(lengths.max())):
            logits = steps(inputs[rows, i, None])[:, 0]
            nll[rows, i] = F.cross_entropy(logits, labels[rows, i], reduction="none")
            if (active_rows := select_active_rows(lengths[rows] > i + 1)) is not None:
                rows = rows[active_rows]
                steps.keep(active_rows)
        lead_length = len(design.markers.target_prefix)
        return [row[lead_length:n] for row, n in zip(nll.double(), lengths.tolist(), strict=True)]

    def generate(
        self, examples: Sequence[Example], limits: Sequence[int], example_ids: Sequence[int]
    ) -> list[list[int]]:
        """Generate with one batch per core, unless at least half of the cores would be idle.

        A step's operators are too small for intra-op parallelism. Long sources reduce the number of
        workers, to bound memory use.
        """
        for (source, _), example_id in zip(examples, example_ids, strict=True):
            check_source_length(len(source), f"Input {example_id + 1}")
        if not self.graphs.on_cpu or not examples:
            return super().generate(examples, limits, example_ids)
        threads, (minimum, maximum) = torch.get_num_threads(), HYPOTHESES_PER_CORE
        per_thread = -(-len(examples) // threads) * self.search.beams
        batch_size = min(
            self.search.batch, maximum * min(self.search.beams, 2), max(per_thread, minimum)
        )
        decoder = replace(self, search=replace(self.search, batch=batch_size))
        max_workers = 2 * MAX_SOURCE_LENGTH // max(1, *(len(source) for source, _ in examples))
        workers = min(
            threads, max_workers, len(list(decoder.iterate_generation_batches(examples, limits)))
        )
        if 2 * workers > threads:
            decoder = replace(decoder, graphs=self.graphs.get_single_threaded(), workers=workers)
        torch.set_num_threads(1)  # torch's spinning threads would contend with the runtime's
        try:
            return Decoder.generate(decoder, examples, limits, example_ids)
        finally:
            torch.set_num_threads(threads)

    def map_batches(
        self, function: Callable[[list[int]], list[list[int]]], index_batches: list[list[int]]
    ) -> list[list[list[int]]]:
        if self.workers == 1:
            return list(map(function, index_batches))
        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(function, index_batches))

    def compute_cache_bytes(self, source_length: float, target_length: float) -> int:
        state = self.graphs.run_prefill(np.zeros((1, 1), np.int64), np.ones(1, np.int64))
        cross_bytes = sum(
            array.nbytes for name, array in state.items() if name.startswith("source_")
        )
        self_bytes = (
            sum(array.nbytes for name, array in state.items() if name != "seen") - cross_bytes
        )
        return round(
            self_bytes * target_length * self.search.beams
            + (cross_bytes or self_bytes) * source_length
        )
