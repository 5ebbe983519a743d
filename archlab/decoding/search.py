"""The search interface, greedy search and sampling."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from archlab.decoding.steps import Steps
from archlab.errors import check_range


@dataclass(frozen=True)
class DecodingRequest:
    """The decoding constraints of B examples."""

    bos: int | Tensor  # the decoder's first input, for all examples or for each [B]
    eos: int | None  # None: generate until the limit
    banned: Tensor  # ids that are never generated
    limits: Tensor  # [B], each example's maximum token count, including its prompt
    prompts: Tensor  # [B, P], tokens that each output must start with, padded with -1
    seeds: list[tuple[int, int]]  # the run's seed and each example's index

    @property
    def start_tokens(self) -> Tensor:
        return torch.as_tensor(self.bos).to(self.limits).expand(len(self.limits))

    def constrain_scores(self, scores: Tensor, rows: Tensor, step: int) -> Tensor:
        """Mask the banned tokens in `scores` [rows, beams, V], and force the prompts at `step`."""
        scores.index_fill_(-1, self.banned, -torch.inf)
        if step >= self.prompts.shape[1]:
            return scores
        forced = self.prompts[rows, step, None, None]
        forced_scores = torch.where(
            torch.arange(scores.shape[-1]).to(forced) == forced, 0, -torch.inf
        )
        return torch.where(forced >= 0, forced_scores, scores)

    def is_eos(self, tokens: Tensor) -> Tensor:
        return tokens == (-1 if self.eos is None else self.eos)


@dataclass(frozen=True)
class Search:
    repetition_penalty: float = 1.0
    max_length: int | None = None
    batch: int = 1024  # hypotheses per batch
    precision: Literal["32-true", 32, "bf16-mixed", "bf16-true", "16-mixed", "16-true"] = "32-true"
    beams: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_range("decode.repetition_penalty", self.repetition_penalty, above=0)
        check_range("decode.max_length", self.max_length, minimum=1)
        check_range("decode.batch", self.batch, minimum=1)

    def __call__(self, steps: Steps, request: DecodingRequest) -> list[list[int]]:
        """Return each example's prompt, generated tokens, and end token if one was generated."""
        raise NotImplementedError

    def apply_repetition_penalty(self, scores: Tensor, generated: Tensor) -> Tensor:
        """Penalise the `scores` of `generated` tokens (Keskar et al. 2019).

        Only target tokens count, so no architecture is penalised for copying its source.
        """
        if self.repetition_penalty == 1:
            return scores
        repeated, penalty = scores.gather(-1, generated), self.repetition_penalty
        return scores.scatter_(
            -1, generated, torch.where(repeated < 0, repeated * penalty, repeated / penalty)
        )


@dataclass(frozen=True)
class Greedy(Search):
    def __call__(self, steps: Steps, request: DecodingRequest) -> list[list[int]]:
        limits, tokens = request.limits, request.start_tokens[:, None]
        generated = limits.new_zeros(len(limits), int(limits.max()))
        rows = torch.arange(len(limits), device=limits.device)
        uniforms = self.sample_uniforms(request, generated.shape[1]).to(rows.device)
        for step in range(generated.shape[1]):
            logits = steps(tokens)
            if self.repetition_penalty != 1:
                logits = self.apply_repetition_penalty(logits, generated[rows, None, :step])
            tokens = self.select_tokens(
                request.constrain_scores(logits, rows, step)[:, 0], uniforms[:, step]
            )
            generated[rows, step] = new_tokens = tokens[:, 0]
            limits = limits.masked_fill(request.is_eos(new_tokens), 0)
            if (active_rows := select_active_rows(limits > step + 1)) is not None:
                if not len(active_rows):
                    break
                rows, tokens, limits, uniforms = (
                    x[active_rows] for x in (rows, tokens, limits, uniforms)
                )
                steps.keep(active_rows)
        is_eos = request.is_eos(generated)  # a finished row may have run extra steps
        lengths = (is_eos.cumsum(1) == is_eos).sum(1).minimum(request.limits)
        return [row[:n] for row, n in zip(generated.tolist(), lengths.tolist(), strict=True)]

    def sample_uniforms(self, request: DecodingRequest, step_count: int) -> Tensor:
        return torch.zeros(len(request.seeds), step_count)

    def select_tokens(self, logits: Tensor, uniform: Tensor) -> Tensor:
        return select_top_k(logits, 1)[1]


@dataclass(frozen=True)
class Sample(Greedy):
    """Temperature, then top-k (Fan et al. 2018), then top-p (Holtzman et al. 2020)."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("decode.temperature", self.temperature, above=0)
        check_range("decode.top_k", self.top_k, minimum=1)
        check_range("decode.top_p", self.top_p, above=0, maximum=1)

    def sample_uniforms(self, request: DecodingRequest, step_count: int) -> Tensor:
        """Return uniforms [B, step_count] from one RNG per example, independent of batching."""
        streams = [
            np.random.default_rng(seed).random(step_count, np.float32) for seed in request.seeds
        ]
        return torch.from_numpy(np.stack(streams))

    def select_tokens(self, logits: Tensor, uniform: Tensor) -> Tensor:
        ids = None
        if self.top_k or self.top_p < 1:
            logits, ids = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        p = (logits / self.temperature).softmax(-1)
        if self.top_p < 1:
            p = p * (p.cumsum(-1) - p < self.top_p)
        cumulative = p.cumsum(-1)
        choice = torch.searchsorted(cumulative, (1 - uniform[:, None]) * cumulative[:, -1:])
        return choice if ids is None else ids.gather(-1, choice)


def select_top_k(scores: Tensor, k: int, block_size: int = 64) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(k)` for `scores` [rows, n].

    On a CPU, max is much faster than argmax, so this searches only the `k` blocks with the highest
    maxima and the final partial block.
    """
    if k == 1 and scores.is_cpu:
        ids = torch.from_numpy(scores.numpy().argmax(1, keepdims=True))
        return scores.gather(1, ids), ids
    block_count = scores.shape[1] // block_size
    if scores.is_cuda or block_count <= 4 * k:
        values, ids = scores.topk(k)
        return values, ids
    block_maxima = (
        scores[:, : block_count * block_size].unflatten(1, (block_count, block_size)).amax(-1)
    )
    block_ids = (
        block_maxima.topk(k).indices[:, :, None] * block_size + torch.arange(block_size)
    ).flatten(1)
    remainder_ids = torch.arange(block_count * block_size, scores.shape[1]).expand(len(scores), -1)
    ids = torch.cat([block_ids, remainder_ids], 1)
    values, indices = scores.gather(1, ids).topk(k)
    return values, ids.gather(1, indices)


def select_active_rows(is_active: Tensor) -> Tensor | None:
    """Return the indices of the `is_active` rows, or None if too few have finished to compact.

    The last active rows fill the gaps, so that all other rows keep their index in the cache.
    """
    active_count = int(is_active.sum())
    if active_count > (0.5 if is_active.is_cuda else 0.95) * len(is_active):
        return None
    rows = torch.arange(active_count, device=is_active.device)
    rows[~is_active[:active_count]] = is_active[active_count:].nonzero()[:, 0] + active_count
    return rows
