"""The base class of the architectures: embeddings, teacher forcing and the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.batch import IMAGE_TOKEN_ID, Batch
from archlab.errors import InvalidInputError
from archlab.model.auxiliary import collect_auxiliary_outputs
from archlab.model.design import Design
from archlab.model.head import HEADS
from archlab.model.kernels.kernel import Kernel
from archlab.model.layout import Layout
from archlab.model.loss import IGNORE_INDEX, cross_entropy
from archlab.model.position_tracker import PositionTracker, TokensWithLayout
from archlab.model.special_tokens import wrap_sequences
from archlab.model.stack import Route, Stack
from archlab.model.transfer import move_to_device

if TYPE_CHECKING:
    from archlab.model.vision.tower import ImageInputs

Planner = Callable[[Batch, bool], tuple[Route, ...]]  # replaces `plan_teacher_forcing`


@dataclass(frozen=True)
class TrainingInputs:
    """A planned batch: everything that the device needs for a training step."""

    routes: tuple[Route, ...]
    labels: Tensor  # one per output; the target's labels come last
    target_count: int  # the number of labels that belong to the target


@dataclass(frozen=True, kw_only=True)
class MultimodalInputs(Route):
    """A route whose image placeholder tokens are embedded from pixels."""

    images: tuple["ImageInputs", ...]
    image_indices: Tensor  # the indices of the placeholder tokens


class Transformer(nn.Module):
    """An architecture defines its stacks, `target_layout`, `routes`, `read` and `flops`."""

    decoder: Stack
    causal_source = False  # if not, the source is bidirectional and must not be predicted
    cross_attends = False  # if not, the source is part of the decoder's input
    generates = True  # if not, it only predicts masked source tokens

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        self.embedding = nn.Embedding(design.vocabulary, design.size.width)
        self.unembedding = self.embedding
        if not design.tie_embeddings:
            self.unembedding = nn.Embedding(design.vocabulary, design.size.width)
        self.head = HEADS[design.head](design)
        self.vision = design.vision.build_tower(design)

    def attach_images(self, routes: tuple[Route, ...], batch: Batch) -> tuple[Route, ...]:
        """Return `routes` with the batch's images, if any, attached to the first (source) route."""
        if batch.images is None:
            return routes
        if self.vision is None:
            raise InvalidInputError("This model reads text, not images: it has vision=none.")
        images = self.vision.plan_images(batch.images, self.design.kernel, self.device.type)
        image_indices = (routes[0].ids == IMAGE_TOKEN_ID).nonzero()[:, 0]
        return MultimodalInputs(
            **vars(routes[0]), images=images, image_indices=image_indices
        ), *routes[1:]

    def embed(self, route: Route) -> Tensor:
        if self.vision is None or not isinstance(route, MultimodalInputs):
            return self.embedding(route.ids)
        x = self.embedding(route.ids.clamp(min=0))
        return x.index_copy(
            0, route.image_indices, torch.cat([*map(self.vision, route.images)]).to(x.dtype)
        )

    def build_source_layout(self, lengths: Tensor) -> Layout:
        layout = Layout.from_lengths(lengths)
        return layout if self.causal_source else layout.to_bidirectional()

    def target_layout(self, segment: Tensor, index: Tensor, source_length: Tensor) -> Layout:
        """Return the layout of target tokens, from each one's example, index and source length."""
        raise NotImplementedError

    def routes(
        self,
        source: TokensWithLayout,
        target: TokensWithLayout,
        kernels: tuple[Kernel, Kernel],
        on_source: bool = False,
    ) -> tuple[Route, ...]:
        """Return a route per stack. `kernels` compute the decoder's self- and cross-attention.

        Decoding passes caches as `kernels`, with first only the source and then one token at a
        time.
        """
        raise NotImplementedError

    def read(self, routes: tuple[Route, ...]) -> Tensor:
        """Return the target's hidden states [T, d], preceded by the source's with `on_source`."""
        raise NotImplementedError

    def flops(self, source_lengths: Tensor, target_lengths: Tensor, on_source: bool) -> int:
        """Return the FLOPs of the stacks' matrix multiplications in one forward pass."""
        raise NotImplementedError

    def create_tracker(self, batch: Batch) -> PositionTracker:
        source = batch.source, self.build_source_layout(batch.source_lengths)
        return self.decoder.position.create_tracker(source, len(batch), self.cross_attends)

    def plan_teacher_forcing(self, batch: Batch, on_source: bool = False) -> tuple[Route, ...]:
        """Return routes whose decoder input is the start token, then the target minus its last."""
        batch, first_tokens = self.design.markers(batch, self.design.bos)
        packed_layout = Layout.from_lengths(batch.target_lengths)
        shifted = torch.where(
            packed_layout.position == 0, first_tokens[packed_layout.segment], batch.target.roll(1)
        )
        layout = self.target_layout(
            packed_layout.segment,
            packed_layout.position,
            batch.source_lengths[packed_layout.segment],
        )
        tracker = self.create_tracker(batch)
        kernels = self.decoder.design.pattern.over(self.design.kernel), self.design.kernel
        routes = self.routes(
            tracker.source, tracker.transform_sequence((shifted, layout)), kernels, on_source
        )
        return self.attach_images(routes, batch)

    def compute_hidden_states(self, batch: Batch, on_source: bool = False) -> Tensor:
        states = self.read(move_to_device(self.plan_teacher_forcing(batch, on_source), self.device))
        return (
            states
            if on_source
            else self.design.markers.select_target_outputs(states, batch.target_lengths)
        )

    def prepare_inputs(
        self, batch: Batch, on_source: bool = False, planner: Planner | None = None
    ) -> TrainingInputs:
        padded = pad_batch(batch) if torch.is_autocast_enabled(self.device.type) else batch
        labels = F.pad(
            batch.target, (0, len(padded.target) - len(batch.target)), value=IGNORE_INDEX
        )
        labels = wrap_sequences(
            labels, padded.target_lengths, [IGNORE_INDEX] * len(self.design.markers.target_prefix)
        )[0]
        target_count = len(labels)
        if on_source:  # each source token but the last predicts the next
            source_labels = torch.full_like(padded.source, IGNORE_INDEX)
            indices = (Layout.from_lengths(batch.source_lengths).position > 0).nonzero()[:, 0]
            source_labels[indices - 1] = self.create_tracker(batch).source[0][indices]  # input ids
            labels = torch.cat([source_labels, labels])
        return TrainingInputs(
            (planner or self.plan_teacher_forcing)(padded, on_source), labels, target_count
        )

    def compute_loss(self, inputs: TrainingInputs, smoothing: float) -> tuple[Tensor, Tensor]:
        """Run the on-device part of `forward`. Padding tokens come last and have an NLL of zero."""
        hidden, weight = self.head(self.read(inputs.routes), self.unembedding.weight)
        loss, nll = cross_entropy(hidden, weight, inputs.labels, smoothing)
        return loss, nll[len(nll) - inputs.target_count :]

    def forward(
        self,
        batch: Batch,
        smoothing: float = 0.0,
        on_source: bool = False,
        planner: Planner | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss including auxiliary losses, and each target token's NLL [T]."""
        inputs = self.prepare_inputs(batch, on_source, planner)
        with collect_auxiliary_outputs(batch, on_source) as self.auxiliary_outputs:
            loss, nll = self.execute_step(inputs, smoothing)
        return self.auxiliary_outputs.add_losses_to(
            loss
        ), self.design.markers.select_target_outputs(nll, batch.target_lengths)

    def execute_step(self, inputs: TrainingInputs, smoothing: float) -> tuple[Tensor, Tensor]:
        """Compute the loss on the model's device. GPU training substitutes a CUDA graph replay."""
        return self.compute_loss(move_to_device(inputs, self.device), smoothing)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return F.linear(*self.head(hidden, self.unembedding.weight))

    def count_training_flops(
        self, source_lengths: Tensor, target_lengths: Tensor, on_source: bool = False
    ) -> int:
        """Return the forward and backward FLOPs for these lengths, excluding recomputation."""
        source_lengths, target_lengths = self.design.markers.compute_lengths(
            source_lengths, target_lengths
        )
        output_count = int(target_lengths.sum() + on_source * source_lengths.sum())
        head_flops = 2 * output_count * self.head.count_weights(self.unembedding.weight)
        image_flops = self.vision.count_training_flops(len(source_lengths)) if self.vision else 0
        return (
            3 * (self.flops(source_lengths, target_lengths, on_source) + head_flops) + image_flops
        )

    def compute_target_limits(self, source_lengths: Tensor) -> Tensor:
        """Return the maximum target length for each source length, both with special tokens."""
        zeros = torch.zeros_like(source_lengths)
        start = self.target_layout(zeros, zeros, source_lengths).position
        limit = int(min(self.decoder.position.max_positions, 2**62))
        return torch.where(source_lengths > limit, 0, limit - start)

    def can_fit_lengths(self, source_lengths: Tensor, target_lengths: Tensor) -> Tensor:
        """Return whether each example's lengths are within the position scheme's maximum."""
        source_lengths, target_lengths = self.design.markers.compute_lengths(
            source_lengths, target_lengths
        )
        return target_lengths <= self.compute_target_limits(source_lengths)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device


def pad_batch(batch: Batch) -> Batch:
    """Round both token counts up, each by under 1/16 of the batch, with short padding examples.

    A low-precision matrix multiplication is autotuned for each new shape, and a CUDA graph supports
    only one shape.
    """
    multiple = 2 ** max(batch.token_count.bit_length() - 5, 0)
    padding = -len(batch.source) % multiple, -len(batch.target) % multiple
    starts = torch.arange(0, multiple - 1, 8)
    return Batch(
        F.pad(batch.source, (0, padding[0])),
        torch.cat([batch.source_lengths, (padding[0] - starts).clamp(0, 8)]),
        F.pad(batch.target, (0, padding[1])),
        torch.cat([batch.target_lengths, (padding[1] - starts).clamp(0, 8)]),
        batch.prediction_indices,
        images=batch.images,
    )
