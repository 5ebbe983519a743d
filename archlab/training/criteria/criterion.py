"""The loss that a training step minimises, and the micro-batches that it is computed on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from archlab.batch import Batch
from archlab.model.transformer import Transformer
from archlab.runtime import distributed
from archlab.training.streams import StreamStates

if TYPE_CHECKING:
    from archlab.training.recipe import Recipe


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch of one rank, with the step-level values needed to normalise its loss."""

    batches: Sequence[Batch]  # all of this rank's micro-batches in the step
    index: int
    step: int  # 1-based
    lengths: tuple[Tensor, Tensor]  # of the step's sources and targets, on all ranks
    next_batch: Batch | None = None  # this rank's next micro-batch, for planning ahead

    @property
    def batch(self) -> Batch:
        return self.batches[self.index]

    @property
    def global_index(self) -> int:
        """The index of this micro-batch among those of all ranks in the step."""
        return distributed.get_rank() * len(self.batches) + self.index

    @property
    def is_last(self) -> bool:
        return self.index == len(self.batches) - 1


def iterate_micro_batches(recipe: "Recipe", completed_steps: int) -> Iterator[MicroBatch]:
    """Yield this rank's micro-batches for each step after `completed_steps`."""
    order, local_count = recipe.order, recipe.batch.accumulate
    for step in range(completed_steps, recipe.trainer.max_steps):
        sources, targets = (torch.tensor(side).long() for side in order.get_lengths(step))
        local_indices = range(
            distributed.get_rank() * local_count, (distributed.get_rank() + 1) * local_count
        )
        batches = [
            order.get_batch(step, index, distributed.get_world_size() * local_count)
            for index in local_indices
        ]
        for index in range(local_count):
            yield MicroBatch(batches, index, step + 1, (sources, targets))


class Criterion:
    """The mean cross-entropy over the tokens of a step. Subclasses define other losses.

    Construction is cheap and reads no weights. Call `initialize_state` before the first step.
    """

    columns: Sequence[str] = "train/loss", "train/nll"
    validation_metrics: Sequence[str] = "nll", "bits_per_byte"
    supports_cuda_graphs = True  # whether a captured graph of the model's loss is valid

    def __init__(self, model: Transformer, recipe: "Recipe") -> None:
        self.model, self.recipe = model, recipe
        self.stream_states: StreamStates | None = None

    @property
    def notes(self) -> list[str]:
        """Caveats for the run's result."""
        return []

    def initialize_state(self, saved_state: Mapping[str, Tensor]) -> None:
        """Restore `saved_state`, from `gather_state` or empty, once the model is on its device."""
        if self.model.design.memory.stateful:
            self.stream_states = StreamStates(
                self.recipe.order.batch_size, self.recipe.batch.accumulate, saved_state
            )

    def gather_state(self) -> dict[str, Tensor]:
        """Return the non-weight state that persists across steps. All ranks must call this."""
        return self.stream_states.gather_state() if self.stream_states else {}

    def __call__(self, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Return the loss and the `columns` values.

        Summed over micro-batches, they give the totals of the step.
        """
        self.seed_dropout(micro_batch)
        options = self.recipe.loss
        if self.stream_states:
            loss, nll = self.stream_states.compute_loss(
                self.model, micro_batch.batch, micro_batch.global_index, options.label_smoothing
            )
        else:
            loss, nll = self.model(micro_batch.batch, options.label_smoothing, options.on_source)
        return self.normalize_loss(micro_batch, loss, nll)

    def normalize_loss(
        self, micro_batch: MicroBatch, loss: Tensor, nll: Tensor
    ) -> tuple[Tensor, Tensor]:
        loss = loss / self.count_predicted_tokens(micro_batch)
        return loss, torch.stack([loss.detach(), nll.sum() / int(micro_batch.lengths[1].sum())])

    def count_predicted_tokens(self, micro_batch: MicroBatch) -> int:
        """Return the number of tokens in the step that contribute to the loss."""
        sources, targets = micro_batch.lengths
        return int(targets.sum() + self.recipe.loss.on_source * (sources - 1).clamp(min=0).sum())

    def seed_dropout(self, micro_batch: MicroBatch) -> None:
        """Seed dropout from the step and micro-batch index, so that no RNG state is saved."""
        generators = torch.cuda if self.model.device.type == "cuda" else torch.default_generator
        generators.manual_seed(self.derive_seed(micro_batch))

    def derive_seed(self, micro_batch: MicroBatch, *extra_entropy: int) -> int:
        seed_sequence = np.random.SeedSequence(
            [self.recipe.seed, micro_batch.step, micro_batch.global_index, *extra_entropy]
        )
        return int(seed_sequence.generate_state(1, np.uint64)[0])

    def finish_step(self) -> None:
        """Update the criterion's state after the optimiser step."""

    def compute_flops(self, sources: Tensor, targets: Tensor, step_count: float = 1) -> int:
        """Return the training FLOPs of examples with these lengths, over `step_count` steps."""
        return self.model.count_training_flops(sources, targets, self.recipe.loss.on_source)
