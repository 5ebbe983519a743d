"""Prefill and step as pure functions of tensors. Every export format is traced from them.

Both run the model's own blocks. Only the kernel differs: its cache is an argument and a result.
With B examples, K beams, G key heads of width D, and the `state` that prefill returns:

    source          [B, S]           padded on the right, with any token
    lengths         [B]
    tokens          [B, K]           the latest token of each hypothesis
    seen            [B, K, slots]    which slots hold a hypothesis's own history, oldest first
    keys.N          [B, G, slots, D] of self-attention N, and values.N likewise
    source_keys.N   [B, G, S, D]     of cross-attention N, and source_values.N likewise

A step returns `logits`, and K more slots for `seen`, `keys.N` and `values.N`. The caller stores
them, so no step copies a cache.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor, nn

from archlab.model.kernels.gather import PADDING_INDEX
from archlab.model.kernels.kernel import (
    AttentionBias,
    AttentionFunction,
    Kernel,
    Plan,
    build_additive_mask,
)
from archlab.model.layout import Layout, is_visible
from archlab.model.position_tracker import TokensWithLayout
from archlab.model.transformer import Transformer

Tensors = dict[str, Tensor]
MASKED_SCORE = -1e30  # finite, since runtimes disagree on the softmax of a row of -inf
AttentionFactory = Callable[[AttentionBias | None], AttentionFunction]


@dataclass
class CallbackKernel(Kernel):
    """A kernel whose plan calls `attention_factory`, since padded rows have no layout to lower."""

    attention_factory: AttentionFactory

    def build_plan(self, query: Layout, key: Layout, device: str) -> Plan:
        return CallbackPlan(self.attention_factory)


@dataclass(frozen=True)
class CallbackPlan(Plan):
    attention_factory: AttentionFactory

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        return self.attention_factory(bias)


def get_head_shape(x: Tensor) -> tuple[int, int]:
    """Return H and D of [N, H, D] or [B, H, Q, D], as constants that no graph has to compute."""
    return int(x.shape[1]), int(x.shape[-1])


def unflatten_tokens(x: Tensor, like: Tensor) -> Tensor:
    """Reshape `x` from [B * Q, H, D] to [B, H, Q, D], where `like` is [B, Q]."""
    return x.reshape(*like.shape, *get_head_shape(x)).transpose(1, 2)


def flatten_tokens(y: Tensor) -> Tensor:
    return y.transpose(1, 2).reshape(-1, *get_head_shape(y))


def multiply_heads(x: Tensor, y: Tensor) -> Tensor:
    """Return `x @ y` per head. If one has fewer heads, each is shared by a group of the other's."""
    min_heads, max_heads = sorted(int(factor.shape[1]) for factor in (x, y))
    if min_heads == max_heads:
        return x @ y
    return (x.unflatten(1, (min_heads, -1)) @ y.unflatten(1, (min_heads, -1))).flatten(1, 2)


def compute_scores(q: Tensor, k: Tensor) -> Tensor:
    """Return the attention scores of queries [B, H, Q, D] for keys [B, G, n, D].

    With `k` as the left operand, one query needs only a matrix-vector multiplication, and a CPU
    does not have to repack the keys.
    """
    return multiply_heads(k, q.transpose(2, 3)).transpose(2, 3)


def scale_queries(q: Tensor) -> Tensor:
    return q * get_head_shape(q)[1] ** -0.5


def compute_attention(q: Tensor, k: Tensor, v: Tensor, additive_mask: Tensor) -> Tensor:
    return flatten_tokens(multiply_heads((compute_scores(q, k) + additive_mask).softmax(-1), v))


def build_score_term(
    mask: Tensor, query: Layout, key: Layout, bias: AttentionBias | None
) -> Tensor:
    return build_additive_mask(mask, query, key, bias).clamp(min=MASKED_SCORE)


def flatten_inputs(ids: Tensor, layout: Layout) -> TokensWithLayout:
    return ids.flatten(), layout.map(torch.flatten)


def build_empty_inputs(like: Tensor) -> TokensWithLayout:
    empty = like.new_zeros(0)
    return empty, Layout(empty, empty, empty)


class DecodingStages(nn.Module):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, lengths: Tensor, state: Tensors | None = None) -> Tensors:
        return self.prefill(ids, lengths) if state is None else self.step(ids, lengths, state)

    def compute_hidden_states(
        self,
        source: TokensWithLayout,
        target: TokensWithLayout,
        encoder_attention: AttentionFactory,
        self_attention: AttentionFactory,
        cross_attention: AttentionFactory,
    ) -> Tensor:
        model = copy.copy(self.model)  # with the same weights; threads share the original
        model.design = replace(model.design, kernel=CallbackKernel(encoder_attention))
        return model.read(
            model.routes(
                source,
                target,
                (CallbackKernel(self_attention), CallbackKernel(cross_attention)),
                on_source=True,
            )
        )

    def prefill(self, source: Tensor, lengths: Tensor) -> Tensors:
        index = torch.arange(source.shape[1], device=source.device).expand_as(source)
        is_real, zeros = index < lengths[:, None], torch.zeros_like(source)
        layout = Layout(zeros, index, index if self.model.causal_source else zeros)
        mask = is_visible(
            layout[:, :, None],
            replace(layout, segment=zeros.where(is_real, PADDING_INDEX))[:, None],
        )
        self_cache, cross_cache = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()

        def build_source_attention(
            bias: AttentionBias | None, cache: list[tuple[Tensor, Tensor]]
        ) -> AttentionFunction:
            additive_mask = build_score_term(mask, layout, layout, bias)

            def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
                q, k, v = (unflatten_tokens(x, source) for x in (scale_queries(q), k, v))
                cache.append((k, v))
                return compute_attention(q, k, v, additive_mask)

            return attend

        def cache_placeholder(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            """Start the cache of an encoder-decoder's self-attention with one masked slot."""
            placeholder = k.new_zeros(
                source.shape[0], get_head_shape(k)[0], 1, get_head_shape(k)[1]
            )
            self_cache.append((placeholder, placeholder.clone()))
            return q

        def cache_source(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            """Cache `k` and `v`. Values of padding are zero, so an empty source outputs zeros."""
            cross_cache.append(
                (
                    unflatten_tokens(k, source),
                    unflatten_tokens(v * is_real.reshape(-1, 1, 1), source),
                )
            )
            return q

        # A separate decoder has to run on one dummy token, to compute its cross-attention keys.
        has_cross_attention = self.model.cross_attends
        self.compute_hidden_states(
            flatten_inputs(source, layout),
            flatten_inputs(source[:, :1], layout[:, :1])
            if has_cross_attention
            else build_empty_inputs(source),
            lambda bias: build_source_attention(bias, []),
            lambda bias: (
                cache_placeholder
                if has_cross_attention
                else build_source_attention(bias, self_cache)
            ),
            lambda bias: cache_source,
        )
        state = {
            "seen": torch.zeros_like(lengths[:, None], dtype=torch.bool)
            if has_cross_attention
            else is_real
        }
        state["seen"] = state["seen"][:, None]
        for prefix, layers in ("", self_cache), ("source_", cross_cache):
            for n, (k, v) in enumerate(layers):
                state[f"{prefix}keys.{n}"] = k.contiguous()
                state[f"{prefix}values.{n}"] = v.contiguous()
        return state

    def step(self, tokens: Tensor, lengths: Tensor, state: Tensors) -> Tensors:
        model, history_mask, (row_count, beam_count) = self.model, state["seen"], tokens.shape
        zeros, length = torch.zeros_like(tokens), lengths[:, None].expand_as(tokens)
        prefix_length = zeros if model.cross_attends else length  # source tokens among the slots
        query = model.target_layout(zeros, history_mask.long().sum(-1) - prefix_length, length)
        beam = torch.arange(beam_count, device=tokens.device)
        new_state = {
            "seen": (beam[:, None] == beam).expand(row_count, beam_count, beam_count).contiguous()
        }

        def build_self_attention(bias: AttentionBias | None) -> AttentionFunction:
            """Treat each hypothesis as a separate row, whose last key is its newest token's."""
            row_query, layer_indices = query.map(lambda x: x.reshape(-1, 1)), count()
            key_mask = torch.cat(
                [history_mask, torch.ones_like(history_mask[..., :1])], -1
            ).flatten(0, 1)
            key_index, start = key_mask.long().cumsum(-1) - 1, prefix_length.reshape(-1, 1)
            key = model.target_layout(key_index, key_index - start, length.reshape(-1, 1))
            key = replace(
                key, position=key_index.where(key_index < start, key.position).clamp(min=0)
            )
            additive_mask = build_score_term(key_mask[:, None], row_query, key, bias)
            additive_mask = additive_mask.reshape(
                row_count, beam_count, -1, key_mask.shape[1]
            ).transpose(1, 2)

            def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
                n = next(layer_indices)
                q, k, v = (unflatten_tokens(x, tokens) for x in (scale_queries(q), k, v))
                new_state[f"keys.{n}"], new_state[f"values.{n}"] = k, v
                if (group_size := get_head_shape(q)[0] // get_head_shape(k)[0]) > 1:
                    k, v = k.repeat_interleave(group_size, 1), v.repeat_interleave(group_size, 1)
                score_parts = compute_scores(q, state[f"keys.{n}"]), (q * k).sum(-1, keepdim=True)
                weights = (torch.cat(score_parts, -1) + additive_mask).softmax(-1)
                cached_weights, new_weight = weights[..., :-1], weights[..., -1:]
                return flatten_tokens(
                    multiply_heads(cached_weights, state[f"values.{n}"]) + new_weight * v
                )

            return attend

        def build_cross_attention(bias: AttentionBias | None) -> AttentionFunction:
            index = torch.arange(state["source_keys.0"].shape[2], device=tokens.device)
            additive_mask = torch.where(index < lengths[:, None, None, None], 0.0, MASKED_SCORE)
            layer_indices = count()

            def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
                n = next(layer_indices)
                k, v = state[f"source_keys.{n}"], state[f"source_values.{n}"]
                return compute_attention(
                    unflatten_tokens(scale_queries(q), tokens), k, v, additive_mask
                )

            return attend

        hidden = self.compute_hidden_states(
            build_empty_inputs(tokens),
            flatten_inputs(tokens, query),
            Plan().build_attention,
            build_self_attention,
            build_cross_attention,
        )
        return {
            "logits": model.compute_logits(
                hidden.reshape(row_count, beam_count, int(hidden.shape[1]))
            ),
            **new_state,
        }
