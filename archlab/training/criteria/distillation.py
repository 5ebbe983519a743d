"""Knowledge distillation from a teacher's predictions and final hidden states."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from archlab.model.loss import IGNORE_INDEX, cross_entropy
from archlab.model.soft_labels import SoftLabels
from archlab.model.transfer import move_to_device
from archlab.model.transformer import TrainingInputs, Transformer
from archlab.training.criteria.criterion import Criterion, MicroBatch

if TYPE_CHECKING:
    from archlab.training.recipe import Recipe


class DistillationCriterion(Criterion):
    """Per-token loss: (1 - soft) * cross-entropy + soft * t * t * KL + hidden * mismatch.

    Every architecture has one final hidden state per predicted token, in the same order.
    """

    columns = *Criterion.columns, "train/divergence", "train/mismatch"
    supports_cuda_graphs = False

    def __init__(self, model: Transformer, recipe: "Recipe") -> None:
        super().__init__(model, recipe)
        assert recipe.teacher is not None
        self.teacher, self.options = recipe.teacher, recipe.teacher.options
        self.projection = self.teacher.get_projection_widths(model)

    @cached_property
    def teacher_model(self) -> Transformer:
        precision = self.recipe.trainer.resolved_precision
        return self.teacher.load_model(self.recipe.config, self.model.device, precision)

    def initialize_state(self, saved_state: Mapping[str, Tensor]) -> None:
        super().initialize_state(saved_state)
        # Run inside the student's `forward`, where FSDP has gathered the weights.
        self.model.execute_step = self.compute_loss  # type: ignore[method-assign]

    def __call__(self, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            inputs = self.teacher_model.prepare_inputs(
                micro_batch.batch, self.recipe.loss.on_source
            )
            inputs, indices = move_to_device(
                (inputs, find_labelled_indices(inputs)), self.model.device
            )
            self.teacher_states = self.teacher_model.read(inputs.routes)[indices]
        loss, columns = super().__call__(micro_batch)
        return loss, torch.cat(
            [columns, self.distillation_metrics / self.count_predicted_tokens(micro_batch)]
        )

    def compute_loss(self, inputs: TrainingInputs, smoothing: float) -> tuple[Tensor, Tensor]:
        student, teacher, options = self.model, self.teacher_model, self.options
        inputs, indices = move_to_device((inputs, find_labelled_indices(inputs)), student.device)
        states, soft_labels = student.read(inputs.routes)[indices], None
        if options.soft:
            hidden, weight = teacher.head(self.teacher_states, teacher.unembedding.weight)
            weight = weight[: self.recipe.corpus.tokenizer.size]
            soft_labels = SoftLabels(hidden, weight, options.temperature, options.soft)
        hidden, weight = student.head(states, student.unembedding.weight)
        loss, labelled_nll = cross_entropy(
            hidden, weight, inputs.labels[indices], smoothing, soft_labels
        )
        divergence = soft_labels.divergence.sum() if soft_labels else torch.zeros_like(loss)
        mismatch = self.compute_mismatch(states) if options.hidden else torch.zeros_like(loss)
        self.distillation_metrics = torch.stack([divergence, mismatch.detach()])
        nll = labelled_nll.new_zeros(len(inputs.labels)).index_copy_(0, indices, labelled_nll)
        return loss + options.hidden * mismatch, nll[len(nll) - inputs.target_count :]

    def compute_mismatch(self, states: Tensor) -> Tensor:
        """Sum each token's squared error, divided by the squared norm of the teacher's state."""
        student_states = self.model.get_submodule("scaffold")(states) if self.projection else states
        teacher_states = self.teacher_states.float()
        return (
            (student_states - teacher_states).square().sum(1)
            / teacher_states.square().sum(1).clamp(min=1e-12)
        ).sum()

    def compute_flops(self, sources: Tensor, targets: Tensor, step_count: float = 1) -> int:
        """Return the FLOPs of the student, the teacher's forward passes and the projection."""
        teacher, on_source = self.teacher.meta_model, self.recipe.loss.on_source
        output_count = int(targets.sum() + on_source * sources.sum())
        teacher_flops = teacher.count_training_flops(sources, targets, on_source) // 3
        if not self.options.soft:
            teacher_flops -= (
                2 * output_count * teacher.head.count_weights(teacher.unembedding.weight)
            )
        projection_flops = 6 * output_count * math.prod(self.projection or [0])
        return (
            super().compute_flops(sources, targets, step_count) + teacher_flops + projection_flops
        )


def find_labelled_indices(inputs: TrainingInputs) -> Tensor:
    """Return the indices of the outputs with a label. Unlabelled outputs differ between models."""
    return (inputs.labels != IGNORE_INDEX).nonzero()[:, 0]
