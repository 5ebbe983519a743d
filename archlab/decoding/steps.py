"""Incremental decoding, one token per step: the interface that every search uses."""

from typing import Protocol

import torch
from torch import Tensor

from archlab.batch import Batch
from archlab.model.cache import KeyValueCache
from archlab.model.cuda_graphs import can_capture_graph, capture_graph
from archlab.model.transfer import move_to_device
from archlab.model.transformer import Transformer


class Steps(Protocol):
    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the next logits [B, beams, V], given each hypothesis's last token [B, beams]."""

    def reorder(self, parents: Tensor) -> None:
        """Make beam j of row i continue the beam `parents[i, j]`."""

    def keep(self, rows: Tensor) -> None:
        """Keep only `rows`, in that order."""


class CachedSteps:
    """Prefills a key-value cache with the sources, then decodes up to `steps` tokens."""

    def __init__(self, model: Transformer, batch: Batch, beams: int, steps: int) -> None:
        self.model, self.index = model, torch.zeros((), dtype=torch.long, device=model.device)
        lengths, kernel, device = batch.source_lengths, model.design.kernel, model.device
        self_lengths = torch.zeros_like(lengths) if model.cross_attends else lengths
        self.caches = (
            model.decoder.design.pattern.create_cache(kernel, self_lengths, beams, steps, device),
            KeyValueCache(kernel, lengths, beams, 0, device),
        )
        self.cursor = model.create_tracker(batch)
        source = self.cursor.source
        empty_target = source[0][:0], source[1][:0]
        model.read(
            move_to_device(
                model.attach_images(model.routes(source, empty_target, self.caches), batch), device
            )
        )
        for cache in self.caches:
            cache.has_source = True
        self.rows = torch.arange(len(batch), device=device)
        self.lengths = lengths.to(device)
        self.last_index = (model.compute_target_limits(lengths) - 1).to(device)

    def __call__(self, tokens: Tensor) -> Tensor:
        segment = self.rows.repeat_interleave(tokens.shape[1])
        index = self.last_index[segment].clamp(max=self.index)  # finished rows may exceed the limit
        layout = self.model.target_layout(segment, index, self.lengths[segment])
        ids, layout = self.cursor.transform_step((tokens.flatten(), layout))
        hidden = self.model.read(
            self.model.routes((ids[:0], layout[:0]), (ids, layout), self.caches)
        )
        self.index += 1
        return self.model.compute_logits(hidden).float().unflatten(0, tokens.shape)

    def reorder(self, parents: Tensor) -> None:
        self.caches[0].reorder_beams(parents)
        self.cursor.reorder_beams(parents)

    def keep(self, rows: Tensor) -> None:
        self.rows = self.rows[rows]
        self.cursor.select_rows(rows)
        for cache in self.caches:
            cache.select_rows(rows)


class CudaGraphSteps:
    """Replays a CUDA graph from the second step on, since kernel launches dominate a GPU step.

    The graph's shapes are fixed, so dropped rows are still computed.
    """

    def __init__(self, steps: CachedSteps) -> None:
        self.steps, self.rows, self.call_count = steps, steps.rows, 0
        self.tokens = steps.rows.new_zeros(len(steps.rows), steps.caches[0].beams)
        self.parents = torch.zeros_like(self.tokens)

    def __call__(self, tokens: Tensor) -> Tensor:
        self.tokens[self.rows] = tokens
        self.call_count += 1
        if self.call_count == 2:
            self.graph, self.logits = capture_graph(lambda: self.steps(self.tokens))
        if self.call_count == 1:
            return self.steps(self.tokens)[self.rows]
        self.graph.replay()
        return self.logits[self.rows]

    def reorder(self, parents: Tensor) -> None:
        self.parents[self.rows] = parents
        self.steps.reorder(self.parents)

    def keep(self, rows: Tensor) -> None:
        self.rows = self.rows[rows]


def create_model_steps(model: Transformer, batch: Batch, beams: int, step_count: int) -> Steps:
    cached = CachedSteps(model, batch, beams, step_count)
    return (
        CudaGraphSteps(cached)
        if model.device.type == "cuda" and can_capture_graph(model)
        else cached
    )
