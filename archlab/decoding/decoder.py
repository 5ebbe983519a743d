"""Batched scoring and generation: sort examples by length, batch them, and restore the order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from archlab.batch import Batch, Example
from archlab.decoding.packed import prepack_weights
from archlab.decoding.search import DecodingRequest, Search
from archlab.decoding.steps import CachedSteps, Steps, create_model_steps
from archlab.model.transformer import Transformer

MAX_BATCH_TOKENS = {"cpu": 2**12, "cuda": 2**15}  # per forward pass
MAX_CACHE_SLOTS = {"cpu": 2**16, "cuda": 2**17}  # per key-value cache


def iterate_length_batches(
    sizes: Sequence[int], max_count: int, max_padded_size: int
) -> Iterator[list[int]]:
    """Yield batches of indices into `sizes`, in descending order of size.

    A batch has at most `max_count` indices and a padded size of at most `max_padded_size`, but
    always at least one index.
    """
    order = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    start = 0
    while start < len(order):
        count = max(min(max_count, max_padded_size // max(sizes[order[start]], 1)), 1)
        yield order[start : start + count]
        start += count


def get_half_dtype(precision: str | int) -> torch.dtype | None:
    return {"bf16": torch.bfloat16, "16": torch.float16}.get(str(precision).split("-")[0])


@dataclass(frozen=True)
class Decoder:
    """Scores and generates with `model`.

    Modifies `model` in place: it is frozen, set to evaluation mode and cast to `search.precision`.
    """

    model: Transformer
    search: Search
    eos: int | None
    banned: Sequence[int] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False)
        if half_dtype := get_half_dtype(self.search.precision):  # cast once; norms stay in float32
            self.model.unembedding = nn.Embedding.from_pretrained(
                self.model.unembedding.weight.to(half_dtype)
            )
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear) and not getattr(layer, "keep_float32", False):
                    layer.to(half_dtype)

    @property
    def device(self) -> torch.device:
        """The device on which the search runs."""
        return self.model.device

    def enable_autocast(self) -> torch.autocast:
        half_dtype = get_half_dtype(self.search.precision)
        return torch.autocast(self.device.type, half_dtype, enabled=half_dtype is not None)

    @torch.inference_mode()
    def compute_nll(self, batch: Batch) -> list[Tensor]:
        """Return the negative log-likelihood of each target token, as one tensor per example."""
        with self.enable_autocast():
            return list(self.model(batch)[1].cpu().double().split(batch.target_lengths.tolist()))

    def iterate_scoring_batches(
        self, lengths: Sequence[int], continues: np.ndarray | None = None
    ) -> Iterator[list[int]]:
        """Yield batches of example indices for `compute_nll`, given the examples' `lengths`.

        `continues` marks examples that continue the previous one; only a model with a memory uses
        it.
        """
        return iterate_length_batches(lengths, len(lengths), MAX_BATCH_TOKENS[self.device.type])

    def create_steps(self, batch: Batch, beams: int, step_count: int) -> Steps:
        return create_model_steps(self.model, batch, beams, step_count)

    def iterate_generation_batches(
        self, examples: Sequence[Example], limits: Sequence[int]
    ) -> Iterator[list[int]]:
        """Yield batches of indices into `examples` for generation."""
        beams = self.search.beams
        slots = [len(s) + beams * (len(p) + n) for (s, p), n in zip(examples, limits, strict=True)]
        return iterate_length_batches(
            slots, self.search.batch // beams, MAX_CACHE_SLOTS[self.device.type]
        )

    def map_batches(
        self, function: Callable[[list[int]], list[list[int]]], index_batches: list[list[int]]
    ) -> list[list[list[int]]]:
        with self.enable_autocast(), prepack_weights(self.model):
            return list(map(function, index_batches))

    def generate(
        self, examples: Sequence[Example], limits: Sequence[int], example_ids: Sequence[int]
    ) -> list[list[int]]:
        """Generate up to `limits[i]` tokens after the prompt of each (source, prompt) example.

        `example_ids[i]` selects the example's random stream.
        """

        @torch.inference_mode()
        def generate_batch(indices: list[int]) -> list[list[int]]:
            design, device = self.model.design, self.device
            batch, start_tokens = design.markers(
                Batch.from_examples([examples[i] for i in indices]), design.bos
            )
            max_lengths = batch.target_lengths + torch.tensor([limits[i] for i in indices])
            prompts = batch.target.split(batch.target_lengths.tolist())
            request = DecodingRequest(
                start_tokens.to(device),
                self.eos,
                torch.tensor(self.banned, dtype=torch.long, device=device),
                max_lengths.minimum(self.model.compute_target_limits(batch.source_lengths)).to(
                    device
                ),
                pad_sequence(list(prompts), batch_first=True, padding_value=-1).to(device),
                [(self.seed, int(example_ids[i])) for i in indices],
            )
            steps = self.create_steps(batch, self.search.beams, int(request.limits.max()))
            sequences = self.search(steps, request)
            return [
                tokens[len(prompt) :] for tokens, prompt in zip(sequences, prompts, strict=True)
            ]

        index_batches = list(self.iterate_generation_batches(examples, limits))
        outputs = dict(
            zip(
                chain(*index_batches),
                chain(*self.map_batches(generate_batch, index_batches)),
                strict=True,
            )
        )
        return [outputs[i] for i in range(len(examples))]

    @torch.inference_mode()
    def compute_cache_bytes(self, source_length: float, target_length: float) -> int:
        """Return the key-value cache size in bytes at the last step of one example."""
        with self.enable_autocast():
            self_cache, cross_cache = CachedSteps(
                self.model, Batch.from_examples([([0], [])]), 1, 1
            ).caches
        slots = self_cache.count_cached_tokens(target_length) * self.search.beams
        slots += 0 if self.model.cross_attends else self_cache.count_cached_tokens(source_length)
        return round(
            self_cache.count_bytes_per_slot() * slots
            + cross_cache.count_bytes_per_slot() * source_length
        )
