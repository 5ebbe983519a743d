"""An encoder that outputs one embedding per example, and the InfoNCE contrastive loss."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.batch import Batch
from archlab.errors import check_range
from archlab.model.architectures import Encoder
from archlab.model.design import Design
from archlab.model.initialise import ParameterKey, construct_module, initialise_weights
from archlab.model.transfer import move_to_device
from archlab.model.transformer import Transformer, pad_batch

PROJECTIONS = {
    "none": lambda linear: [],
    "linear": lambda linear: [linear()],  # CLIP's
    "tanh": lambda linear: [linear(), nn.Tanh()],  # SimCSE's
    "mlp": lambda linear: [linear(), nn.ReLU(), linear()],  # MoCo v2's
}
# Prefixes of the weights that only an embedder has, then of those that it lacks.
OBJECTIVE_PREFIXES = "projections.", "target_stack.", "log_scale", "head.", "unembedding."


class Embedder(Encoder):
    """`arch=encoder` under a contrastive objective. Side 0 is the source, side 1 the target.

    With `towers=2`, the target has a separate stack and projection; with `towers=None`, both views
    are of the source. If `min_temperature` is set, the temperature is learned.
    """

    CONFIG_KEYS = (
        "pooling",
        "projection",
        "keep_projection",
        "towers",
        "temperature",
        "min_temperature",
    )

    def __init__(
        self,
        design: Design,
        pooling: Literal["mean", "first"] = "mean",
        projection: Literal["none", "linear", "tanh", "mlp"] = "none",
        keep_projection: bool = False,
        towers: Literal[1, 2] | None = None,
        temperature: float = 0.05,
        min_temperature: float | None = None,
    ) -> None:
        check_range("objective.min_temperature", min_temperature, above=0)
        check_range("objective.temperature", temperature, above=0)
        check_range("objective.temperature", temperature, minimum=min_temperature or 0)
        super().__init__(replace(design, head="plain", tie_embeddings=True))  # it has no logits
        self.pooling, self.keep_projection = pooling, keep_projection
        self.temperature, self.min_temperature = temperature, min_temperature
        self.reads_text = bool(towers) or self.vision is None
        size = design.size
        self.target_stack = design.stack(design, size.depth, causal=False) if towers == 2 else None

        def create_linear() -> nn.Linear:
            return nn.Linear(size.width, size.width, design.bias)

        layers = (PROJECTIONS[projection](create_linear) for _ in range(towers or 1))
        self.projections = nn.ModuleList([nn.Sequential(*tower_layers) for tower_layers in layers])
        self.log_scale = None
        if min_temperature:
            self.log_scale = nn.Parameter(torch.full([1], -math.log(temperature)))

    def compute_embeddings(self, batch: Batch, side: int = 0, project: bool = True) -> Tensor:
        """Return unit-norm embeddings [B, d] of the batch's sources, from the tower of `side`."""
        padded = pad_batch(batch) if torch.is_autocast_enabled(self.device.type) else batch
        route = self.build_source_route(padded)
        route, lengths = move_to_device(
            (route, route.segment.bincount(minlength=len(padded))), self.device
        )
        tower = side % len(self.projections)
        stack = self.target_stack if tower and self.target_stack else self.decoder
        states = stack(self.embed(route), route).to(self.embedding.weight.dtype)
        pooling_weights = (
            route.position == 0 if self.pooling == "first" else 1 / lengths[route.segment]
        )
        pooled = torch.segment_reduce(
            states * pooling_weights[:, None], "sum", lengths=lengths, unsafe=True
        )
        pooled = pooled[: len(batch)]  # drop the padding examples
        if project:
            pooled = self.projections[tower](pooled).to(states.dtype)
        return F.normalize(pooled, dim=1)

    def compute_logit_scale(self) -> Tensor:
        """Return 1 / temperature, with shape [1]."""
        if self.log_scale is None:
            return torch.full([1], 1 / self.temperature, device=self.device)
        return self.log_scale.exp()

    @torch.no_grad()
    def clamp_scale(self) -> None:
        """Clamp `log_scale` in place: a clamp in the loss would block its gradient permanently."""
        if self.log_scale is not None and self.min_temperature:
            self.log_scale.clamp_(max=-math.log(self.min_temperature))

    def count_embedding_flops(self, lengths: Tensor, images: bool, backward: bool = True) -> int:
        """Return the FLOPs to embed sources of `lengths`, with the backward pass if `backward`."""
        lengths = self.design.markers.compute_lengths(lengths, lengths)[0]
        projection_size = sum(p.numel() for p in self.projections[0].parameters() if p.ndim > 1)
        flops = self.flops(lengths, lengths, False) + 2 * len(lengths) * projection_size
        flops *= 3 if backward else 1
        if images and self.vision:
            count_flops = self.vision.count_training_flops if backward else self.vision.count_flops
            flops += count_flops(len(lengths))
        return flops

    def can_fit_lengths(self, source_lengths: Tensor, target_lengths: Tensor) -> Tensor:
        max_lengths = self.design.markers.compute_lengths(
            source_lengths.maximum(target_lengths), target_lengths
        )[0]
        return max_lengths <= int(min(self.decoder.position.max_positions, 2**62))


def compute_info_nce(
    queries: Tensor, positives: Tensor, candidates: Tensor, negative_mask: Tensor, scale: Tensor
) -> Tensor:
    """Return the summed InfoNCE loss of each query and its positive (van den Oord et al. 2018).

    `queries` and `positives` are [B, d] and `candidates` is [N, d]. `negative_mask` [B, N] selects
    the candidates that are negatives of each query.
    """
    with torch.autocast(queries.device.type, enabled=False):
        positive_logits = scale * (queries * positives).sum(1, keepdim=True)
        negative_logits = ((scale * queries) @ candidates.T).masked_fill(~negative_mask, -math.inf)
        return (
            torch.cat([positive_logits, negative_logits], 1).logsumexp(1, keepdim=True)
            - positive_logits
        ).sum()


def adapt_weights(model: Transformer, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Adapt trained `weights` to `model`, where either or both belong to an embedder.

    Modules that only the old objective used are dropped, and those that only the new one uses are
    initialised. A second text tower starts as a copy of the first, if that also encoded text.
    """
    adapted = {n: w for n, w in weights.items() if not n.startswith(OBJECTIVE_PREFIXES)}
    model_state = model.state_dict()
    design = model.design
    for prefix in OBJECTIVE_PREFIXES:
        provided = {name: w for name, w in weights.items() if name.startswith(prefix)}
        expected = {name: w for name, w in model_state.items() if name.startswith(prefix)}
        if not expected or (prefix == "unembedding." and design.tie_embeddings):
            continue
        if provided.keys() == expected.keys() or (provided and prefix == "head."):
            adapted |= provided
        elif prefix == "target_stack." and not model.vision:
            adapted |= {name: weights[name.replace(prefix, "decoder.")] for name in expected}
        elif prefix == "log_scale":
            adapted |= expected
        else:  # reinitialise, since `model` was built without its constructors' initialisation
            module, custom = model.get_submodule(prefix[:-1]), list[ParameterKey]()
            if prefix == "target_stack.":
                module, custom = construct_module(
                    lambda: design.stack(design, design.size.depth, causal=False)
                )
            initialise_weights(module, design.initialisation, custom)
            adapted |= module.state_dict(prefix=prefix)
    return adapted
