"""Importance scores of heads and neurons: a tensor [experts or 1, units] for each sublayer."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from archlab.batch import Batch
from archlab.model.attention import Attention, SelfAttention
from archlab.model.pruned import find_feed_forwards
from archlab.model.transformer import Transformer


def get_output_projections(sublayer: nn.Module) -> list[nn.Linear]:
    """Return the projections from the units of `sublayer` to the residual stream."""
    if isinstance(sublayer, Attention):
        return [sublayer.out]
    return [ffn.down for ffn in find_feed_forwards(sublayer)]


def count_units(sublayer: nn.Module) -> int:
    if isinstance(sublayer, Attention):
        return sublayer.size.kv_head_count
    return get_output_projections(sublayer)[0].in_features


def get_input_weights(sublayer: nn.Module) -> list[Tensor]:
    """Return, for each output projection, the weights [units, any] that compute its inputs."""
    if isinstance(sublayer, Attention):
        fused: Any = sublayer.qkv if isinstance(sublayer, SelfAttention) else sublayer.kv
        count = count_units(sublayer)
        return [fused.weight[-count * sublayer.size.head_dim :].view(count, -1)]
    return [torch.cat(ffn.up.weight.chunk(ffn.inputs), 1) for ffn in find_feed_forwards(sublayer)]


@torch.no_grad()
def compute_magnitude_scores(sublayers: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """Score each unit by its input norm times its output norm, divided by its sublayer's mean."""
    scores = {}
    for name, sublayer in sublayers.items():
        pairs = zip(get_input_weights(sublayer), get_output_projections(sublayer), strict=True)
        norms = [w.norm(dim=1) * out.weight.T.reshape(len(w), -1).norm(dim=1) for w, out in pairs]
        score = torch.stack(norms).cpu()
        scores[name] = score / score.mean().clamp(min=1e-30)
    return scores


def compute_gradient_scores(
    sublayers: Mapping[str, nn.Module], model: Transformer, batches: Iterable[Batch]
) -> dict[str, Tensor]:
    """Score each unit by a second-order estimate of the loss increase from removing it.

    The score is the derivative with respect to a gate on the unit's output, squared and summed over
    tokens. This is the diagonal of the empirical Fisher matrix.
    """
    scores = {
        name: torch.zeros(
            len(get_output_projections(sublayer)), count_units(sublayer), device=model.device
        )
        for name, sublayer in sublayers.items()
    }

    def accumulate_score(score: Tensor, y: Tensor, d_y: Tensor) -> None:
        score += (y * d_y).unflatten(1, (len(score), -1)).sum(2).square().sum(0)

    def register_gradient_hook(score: Tensor, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        arguments[0].register_hook(partial(accumulate_score, score, arguments[0].detach()))

    with ExitStack() as hooks:
        for name, sublayer in sublayers.items():
            for score, output in zip(scores[name], get_output_projections(sublayer), strict=True):
                hooks.enter_context(
                    output.register_forward_pre_hook(partial(register_gradient_hook, score))
                )
        model.eval()
        # Gradients of the parameters outside the blocks are enough to trigger every hook.
        outer_parameters = [p for name, p in model.named_parameters() if ".blocks." not in name]
        for batch in batches:
            torch.autograd.grad(model(batch)[0], outer_parameters, allow_unused=True)
    return {name: score.cpu() for name, score in scores.items()}
