"""Sublayers with fewer heads or neurons than `size` gives: what `model.pruned` lists.

    - {sublayer: decoder.blocks.0.sublayers.0, heads: [0, 3]}
    - {sublayer: decoder.blocks.0.sublayers.1, neurons: 712}

Heads keep their indices, since a position's bias depends on them. With grouped queries, a head
here is a key-value head with all of its queries.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from archlab.errors import InvalidInputError
from archlab.model.attention import Attention, CrossAttention, SelfAttention
from archlab.model.ffn import FeedForward
from archlab.model.sublayer import Sublayer, TokenCounts, View
from archlab.model.transformer import Transformer

SUBLAYER_PATTERN = re.compile(r"(?!vision)\w+\.blocks\.\d+\.sublayers\.\d+")


class PrunedSelfAttention(SelfAttention):
    """Pruned self-attention under a position bias, which a stack binds once for all heads.

    The remaining heads attend at their original indices. Copies of a remaining head pad the pruned
    indices, and their outputs are discarded.
    """

    places: Tensor  # the original index of each remaining head
    fillers: Tensor  # for each original index, the remaining head that occupies it

    def forward(self, x: Tensor, view: View) -> Tensor:
        def select_heads(x: Tensor, heads: Tensor, head_count: int) -> Tensor:
            return x.unflatten(1, (head_count, -1)).index_select(1, heads).flatten(1, 2)

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            padded = (select_heads(x, self.fillers, self.size.kv_head_count) for x in (q, k, v))
            return select_heads(view.attend(*padded, p), self.places, len(self.fillers))

        return super().forward(x, replace(view, attend=attend))

    def flops(self, load: TokenCounts) -> int:
        padding_width = (
            self.size.inner_dim // self.size.kv_head_count * (len(self.fillers) - len(self.places))
        )
        return super().flops(load) + 4 * load.pairs * padding_width


def find_sublayers(model: Transformer) -> dict[str, Sublayer]:
    """Return the sublayers by name, excluding the vision tower's. Shared ones appear once."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Sublayer) and SUBLAYER_PATTERN.fullmatch(name)
    }


def has_plain_heads(sublayer: nn.Module) -> bool:
    return type(sublayer) in (SelfAttention, CrossAttention, PrunedSelfAttention)


def find_feed_forwards(sublayer: nn.Module) -> list[FeedForward]:
    """Return the feed-forward layers in `sublayer`: itself, or its experts."""
    return [module for module in sublayer.modules() if isinstance(module, FeedForward)]


def compute_feature_indices(units: Tensor, unit_count: int, widths: Sequence[int]) -> Tensor:
    """Return the feature indices of `units` (out of `unit_count`) in a fused projection.

    `widths` gives the number of features per unit in each section of the projection.
    """
    sections = torch.arange(unit_count * sum(widths)).split(
        [unit_count * width for width in widths]
    )
    return torch.cat([section.view(unit_count, -1)[units].flatten() for section in sections])


def prune_linear(layer: nn.Linear, dim: int, index: Tensor) -> None:
    """Keep only the outputs (`dim` 0) or inputs (`dim` 1) of `layer` at `index`."""
    index = index.to(layer.weight.device)
    layer.weight = nn.Parameter(layer.weight.detach().index_select(dim, index))
    layer.out_features, layer.in_features = layer.weight.shape
    if dim == 0 and layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.detach()[index])


def keep_heads(attention: Attention, heads: Tensor) -> None:
    size, head_count = attention.size, len(heads)
    group_size = size.heads // size.kv_head_count
    q_widths, kv_widths = [group_size * size.head_dim], [size.head_dim, size.head_dim]
    attention.size = replace(
        size, heads=head_count * group_size, kv_heads=head_count, head_width=size.head_dim
    )
    prune_linear(attention.out, 1, compute_feature_indices(heads, size.kv_head_count, q_widths))
    if isinstance(attention, SelfAttention):
        prune_linear(
            attention.qkv,
            0,
            compute_feature_indices(heads, size.kv_head_count, q_widths + kv_widths),
        )
        attention.split = [head_count * group_size, head_count, head_count]
    elif isinstance(attention, CrossAttention):
        prune_linear(attention.q, 0, compute_feature_indices(heads, size.kv_head_count, q_widths))
        prune_linear(attention.kv, 0, compute_feature_indices(heads, size.kv_head_count, kv_widths))


def keep_neurons(ffn: FeedForward, neurons: Tensor) -> None:
    prune_linear(
        ffn.up, 0, compute_feature_indices(neurons, ffn.down.in_features, [1] * ffn.inputs)
    )
    prune_linear(ffn.down, 1, neurons)


def apply_pruned_shapes(model: Transformer, entries: Sequence[Any]) -> None:
    """Shrink the sublayers of an unpruned `model` to the shapes listed in `entries`."""
    remaining = find_sublayers(model)
    for entry in entries:
        name = str(entry.get("sublayer")) if isinstance(entry, Mapping) else ""
        if not (name in remaining and try_prune_sublayer(model, name, remaining.pop(name), entry)):
            raise InvalidInputError(
                f"model.pruned has {entry}, which does not fit this model. archlab.compress sets "
                "that key: do not change it, or the pattern or memory of a pruned model."
            )


def try_prune_sublayer(
    model: Transformer, name: str, sublayer: Sublayer, entry: Mapping[str, Any]
) -> bool:
    """Shrink `sublayer` to the shape in `entry`, and return whether `entry` is valid for it."""
    heads, neurons, ffns = entry.get("heads"), entry.get("neurons"), find_feed_forwards(sublayer)
    if isinstance(sublayer, Attention) and has_plain_heads(sublayer) and isinstance(heads, list):
        all_heads = range(sublayer.size.kv_head_count)
        if not heads or repr(heads) != repr([n for n in all_heads if n in heads]):
            return False
        keep_heads(sublayer, torch.tensor(heads))
        stack: Any = model.get_submodule(name.partition(".")[0])
        if stack.position.has_bias and isinstance(sublayer, SelfAttention):
            fillers = [heads.index(n) if n in heads else 0 for n in all_heads]
            sublayer.__class__ = PrunedSelfAttention
            sublayer.register_buffer("places", torch.tensor(heads), persistent=False)
            sublayer.register_buffer("fillers", torch.tensor(fillers), persistent=False)
        return True
    if not (ffns and type(neurons) is int and 0 < neurons <= ffns[0].down.in_features):
        return False
    idle_experts = sublayer.idle_parameters // sum(map(Tensor.numel, ffns[0].parameters()))
    for ffn in ffns:
        keep_neurons(ffn, torch.arange(neurons))
    sublayer.idle_parameters = idle_experts * sum(map(Tensor.numel, ffns[0].parameters()))
    return True
