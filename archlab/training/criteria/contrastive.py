"""Contrastive criteria, with negatives from the global batch or from MoCo's queue."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from archlab import build
from archlab.data.objectives.contrastive import Contrastive, MoCo, RankingSplit
from archlab.data.objectives.views import ContrastiveBatch
from archlab.errors import InvalidInputError
from archlab.model.auxiliary import AuxiliaryOutputs, collect_auxiliary_outputs
from archlab.model.embedder import Embedder, compute_info_nce
from archlab.model.transformer import Transformer
from archlab.model.weights import get_weights, set_weights
from archlab.runtime import distributed
from archlab.training.criteria.criterion import Criterion, MicroBatch

if TYPE_CHECKING:
    from archlab.training.recipe import Recipe


def build_base_criterion(model: Transformer, recipe: "Recipe") -> Criterion:
    """Build the cross-entropy or contrastive criterion. Raise on settings that alter its loss."""
    if not isinstance(model, Embedder):
        return Criterion(model, recipe)
    return (MoCoCriterion if isinstance(recipe.data[2], MoCo) else InBatchCriterion)(model, recipe)


class ContrastiveCriterion(Criterion):
    model: Embedder
    columns = "train/loss", "train/temperature"
    supports_cuda_graphs = False

    def __init__(self, model: Embedder, recipe: "Recipe") -> None:
        super().__init__(model, recipe)
        self.objective: Contrastive = recipe.data[2]
        self.has_images = model.vision is not None
        self.objective.resolve_score(self.has_images)
        self.name = name = f"objective={recipe.config['choices']['objective']}"
        if recipe.trainer.strategy == "fsdp":
            raise InvalidInputError(
                f"{name} does not support FSDP. Use trainer=ddp; batch.accumulate saves memory."
            )
        if recipe.loss.label_smoothing:
            raise InvalidInputError(f"{name} has no label smoothing. Use loss.label_smoothing=0.")
        has_dropout = model.design.dropout or model.design.attention_dropout
        views_differ = (
            has_dropout or self.objective.paired or self.objective.is_enabled(self.has_images)
        )
        if recipe.trainer.max_steps and not views_differ:
            remedy = "use objective=moco's crops" if self.has_images else "objective.deletion=0.1"
            raise InvalidInputError(
                f"With dropout=0, the two views of {name} would be equal, and nothing would be "
                f"learned from matching them. Set dropout=0.1, or {remedy}."
            )

    @property
    def validation_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return cast(RankingSplit, self.recipe.corpus.val).metrics

    @property
    def notes(self) -> list[str]:
        origin, current_keys = self.recipe.origin, build.get_embedder_options(self.recipe.config)
        if not origin or not (initial_keys := build.get_embedder_options(origin.config)):
            return []
        keys = "pooling", "projection", "keep_projection", "towers"
        changes = " ".join(
            f"objective.{k}={initial_keys[k]}"
            for k in keys
            if initial_keys.get(k) not in (None, current_keys.get(k))
        )
        if not changes and initial_keys.get("towers") == current_keys.get("towers"):
            return []
        return [
            f"init has {changes or 'one tower'}, and this run does not, so its vectors are others. "
            "A projection, or a text tower beside images, that init lacks starts untrained."
        ]

    @contextmanager
    def prepare_forward(self, micro_batch: MicroBatch) -> Iterator[ContrastiveBatch]:
        """Seed dropout and yield the views. Auxiliary losses count once per view of an example."""
        self.seed_dropout(micro_batch)
        ones = torch.ones_like(micro_batch.batch.target_lengths)
        with collect_auxiliary_outputs(
            replace(micro_batch.batch, target_lengths=ones)
        ) as self.model.auxiliary_outputs:
            yield cast(ContrastiveBatch, micro_batch.batch)

    def stack_metrics(self, micro_batch: MicroBatch, loss: Tensor) -> Tensor:
        micro_batch_count = len(micro_batch.batches) * distributed.get_world_size()
        return torch.stack(
            [loss, 1 / self.model.compute_logit_scale()[0] / micro_batch_count]
        ).detach()

    def finish_step(self) -> None:
        self.model.clamp_scale()


class InBatchCriterion(ContrastiveCriterion):
    """The symmetric CLIP loss or the one-directional SimCSE loss, with in-batch negatives.

    A step first computes all embeddings on all ranks, and the gradient of the loss with respect to
    each. Each micro-batch then backpropagates its slice of that gradient; all but the first repeat
    their forward pass with the same dropout masks (gradient caching, Gao et al. 2021).
    """

    def __init__(self, model: Embedder, recipe: "Recipe") -> None:
        super().__init__(model, recipe)
        if recipe.batch.examples == 1:
            raise InvalidInputError(
                f"batch.examples=1 leaves {self.name} no negatives. Use 2 or more."
            )
        self.directions = [(0, 1), (1, 0)] if self.objective.paired else [(0, 1)]

    def compute_embeddings(self, micro_batch: MicroBatch) -> Tensor:
        """Return the embeddings of both views of each example, with shape [b, 2, d]."""
        with self.prepare_forward(micro_batch) as views:
            return torch.stack([*map(self.model.compute_embeddings, views.view_batches, (0, 1))], 1)

    def __call__(self, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        later_indices = [] if micro_batch.index else range(1, len(micro_batch.batches))
        # Gradients stay enabled, so that both passes use the same kernels and dropout masks.
        later_embeddings = [
            self.compute_embeddings(replace(micro_batch, index=index)).detach()
            for index in later_indices
        ]
        embeddings = self.compute_embeddings(micro_batch)
        micro_batch_count = len(micro_batch.batches)
        if not micro_batch.index:
            self.cache_gradients(micro_batch, torch.cat([embeddings.detach(), *later_embeddings]))
        surrogate_loss = (embeddings * self.embedding_gradients[micro_batch.index]).sum()
        surrogate_loss = (
            surrogate_loss
            + (self.model.compute_logit_scale() * self.scale_gradient).sum() / micro_batch_count
        )
        auxiliary_loss = self.model.auxiliary_outputs.add_losses_to(0 * self.loss) / (
            2 * len(micro_batch.lengths[0])
        )
        return surrogate_loss + auxiliary_loss, self.stack_metrics(
            micro_batch, self.loss / micro_batch_count + auxiliary_loss
        )

    def cache_gradients(self, micro_batch: MicroBatch, local_embeddings: Tensor) -> None:
        """Cache the loss of this rank's queries against all ranks' keys, and its gradients."""
        embeddings, local_indices = distributed.all_gather_rows(local_embeddings)
        content_ids = distributed.all_gather_rows(
            torch.cat([cast(ContrastiveBatch, b).content_hashes for b in micro_batch.batches])
        )[0]
        content_ids = content_ids.to(local_embeddings.device)
        scale = self.model.compute_logit_scale().detach().requires_grad_()
        is_negative = (content_ids[local_indices, None] != content_ids).all(2)
        embeddings.requires_grad_()
        losses = [
            compute_info_nce(
                embeddings[local_indices, a],
                embeddings[local_indices, b],
                embeddings[:, b],
                is_negative,
                scale,
            )
            for a, b in self.directions
        ]
        loss = torch.stack(losses).mean() / len(embeddings)
        with torch.autocast(local_embeddings.device.type, enabled=False):
            gradients, self.scale_gradient = torch.autograd.grad(loss, [embeddings, scale])
        local_gradients = distributed.all_reduce_sum(gradients.contiguous())[local_indices]
        self.embedding_gradients = local_gradients.split([*map(len, micro_batch.batches)])
        self.loss = loss.detach()

    def compute_flops(self, sources: Tensor, targets: Tensor, step_count: float = 1) -> int:
        encoder_flops = self.model.count_embedding_flops(sources, self.has_images)
        encoder_flops += self.model.count_embedding_flops(
            targets, self.has_images and not self.objective.paired
        )
        pair_count = len(self.directions) * len(sources) ** 2 / step_count
        return encoder_flops + round(6 * self.model.design.size.width * pair_count)


class MoCoCriterion(ContrastiveCriterion):
    """MoCo: keys come from a momentum encoder, and negatives from a queue of earlier steps' keys.

    Neither belongs to the model. Both change only between steps, so micro-batches are independent.
    """

    objective: MoCo

    def initialize_state(self, saved_state: Mapping[str, Tensor]) -> None:
        self.key_encoder = copy.deepcopy(self.model).requires_grad_(False)
        shape = self.objective.queue, self.model.design.size.width
        generator = torch.Generator().manual_seed(self.recipe.seed)
        queue = F.normalize(torch.randn(shape, generator=generator), dim=1)
        state = dict(saved_state) or {
            "queue": queue,
            "shows": torch.zeros(len(queue), dtype=torch.long),
        }
        self.queue, self.queue_content_ids = (
            state.pop(n).to(self.model.device) for n in ("queue", "shows")
        )
        if state:
            set_weights(self.key_encoder, {n.removeprefix("key."): w for n, w in state.items()})
        self.pending_keys: list[tuple[Tensor, Tensor]] = []

    def gather_state(self) -> dict[str, Tensor]:
        key_weights = {f"key.{name}": w for name, w in get_weights(self.key_encoder).items()}
        return key_weights | {"queue": self.queue, "shows": self.queue_content_ids}

    def __call__(self, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        with self.prepare_forward(micro_batch) as views:
            queries = self.model.compute_embeddings(views.view_batches[0])
            keys, key_outputs = self.encode_keys(views)
        self.model.auxiliary_outputs.flops += key_outputs.flops // 3  # keys have no backward pass
        content_ids = views.content_hashes[:, 1].to(keys.device)
        self.pending_keys.append((keys, content_ids))
        loss = compute_info_nce(
            queries,
            keys,
            self.queue,
            content_ids[:, None] != self.queue_content_ids,
            self.model.compute_logit_scale(),
        )
        loss = self.model.auxiliary_outputs.add_losses_to(loss) / len(micro_batch.lengths[0])
        return loss, self.stack_metrics(micro_batch, loss)

    @torch.no_grad()
    def encode_keys(self, views: ContrastiveBatch) -> tuple[Tensor, AuxiliaryOutputs]:
        with collect_auxiliary_outputs(views) as auxiliary_outputs:
            return self.key_encoder.compute_embeddings(views.view_batches[1]), auxiliary_outputs

    @torch.no_grad()
    def finish_step(self) -> None:
        super().finish_step()
        key_parameters, query_parameters = (
            [*model.parameters()] for model in (self.key_encoder, self.model)
        )
        torch._foreach_lerp_(key_parameters, query_parameters, 1 - self.objective.momentum)  # type: ignore[arg-type]
        keys, content_ids = (
            distributed.all_gather_rows(torch.cat(tensors))[0]
            for tensors in zip(*self.pending_keys, strict=True)
        )
        self.queue = torch.cat([self.queue, keys])[len(keys) :]
        self.queue_content_ids = torch.cat([self.queue_content_ids, content_ids])[len(keys) :]
        self.pending_keys = []

    def compute_flops(self, sources: Tensor, targets: Tensor, step_count: float = 1) -> int:
        encoder_flops = self.model.count_embedding_flops(sources, self.has_images)
        encoder_flops += self.model.count_embedding_flops(targets, self.has_images, backward=False)
        return (
            encoder_flops + 4 * self.model.design.size.width * len(sources) * self.objective.queue
        )
