"""Reformer's LSH attention (Kitaev et al. 2020, section 2 and appendix A).

The paper sorts tokens by bucket and splits them into chunks. Chunk boundaries then depend on the
buckets of later tokens, which leaks information. This uses a sliding window per bucket.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.errors import InvalidInputError, check_range
from archlab.model.attention import SelfAttention
from archlab.model.cache import DecodeStepPlan, KeyValueCache, PrefillPlan
from archlab.model.design import Design
from archlab.model.dropout import dropout
from archlab.model.kernels.gather import PADDING_INDEX
from archlab.model.kernels.kernel import AttentionBias, AttentionFunction, Kernel, MaskType, Plan
from archlab.model.kernels.reference import DensePlan, Reference
from archlab.model.kernels.spans import reindex_order, upcast_tensor
from archlab.model.layout import Layout, is_visible
from archlab.model.patterns.pattern import Pattern
from archlab.model.patterns.window import Window
from archlab.model.sublayer import Sublayer, TokenCounts, View

if TYPE_CHECKING:
    from archlab.model.transformer import Transformer

MAX_SCORES_PER_PASS = 2**20  # tokens * window * heads, on a CPU


class LshAttention(SelfAttention):
    """A key is its token's query, normalised. Its bucket is argmax [kR; -kR] in each round."""

    discrete = True
    rotations: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        pattern, size = design.pattern, self.size
        assert isinstance(pattern, Reformer)
        self.qkv = nn.Linear(size.width, 2 * size.heads * size.head_dim, self.qkv.bias is not None)
        shape = pattern.rounds, size.heads, size.head_dim, pattern.buckets // 2
        rotations = np.random.RandomState(pattern.seed).randn(*shape)  # version-independent
        self.register_buffer("rotations", torch.as_tensor(rotations).float(), persistent=False)

    def split_heads(self, x: Tensor) -> Tensor:
        q, v = super().split_heads(x).chunk(2, 1)
        k = F.rms_norm(upcast_tensor(q), q.shape[-1:], eps=1e-6)
        return torch.cat([q, k.to(q.dtype), v], 1)

    def compute_buckets(self, k: Tensor) -> Tensor:
        """Hash the keys `k` [K, H, D] to buckets [rounds, H, K]."""
        with torch.autocast(k.device.type, enabled=False):
            k = upcast_tensor(k.detach())
            rotated = k.transpose(0, 1) @ self.rotations.to(k.dtype)
        return torch.cat([rotated, -rotated], -1).argmax(-1)

    def forward(self, x: Tensor, view: View) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            return view.attend(q, k, v, p, self.compute_buckets(k))

        return super().forward(x, replace(view, attend=attend))

    def flops(self, load: TokenCounts) -> int:
        """Add a third of the hashing FLOPs: a step counts as three passes, but hashes once."""
        return super().flops(load) + 2 * load.tokens * self.rotations.numel() // 3


@dataclass(frozen=True)
class Reformer(Pattern):
    """A token attends to those of its bucket, in any round, at a distance below `window`.

    Distance is counted within the bucket. A token attends to itself only if it attends to no other.
    """

    attention: ClassVar[type[Sublayer]] = LshAttention
    window: int = 64
    buckets: int = 16
    rounds: int = 2
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("pattern.window", self.window, minimum=2, maximum=2**16)
        check_range("pattern.buckets", self.buckets, minimum=2, maximum=2**12)
        check_range("pattern.rounds", self.rounds, minimum=1, maximum=16)
        check_range("pattern.seed", self.seed, minimum=0, below=2**32)
        if self.buckets % 2:
            raise InvalidInputError(f"pattern.buckets={self.buckets} must be even.")

    @property
    def mask(self) -> MaskType:
        return "content"

    def over(self, kernel: Kernel) -> Kernel:
        return LshKernel(kernel, self.window)

    def create_cache(
        self, kernel: Kernel, lengths: Tensor, beams: int, steps: int, device: torch.device
    ) -> KeyValueCache:
        return BucketCache(self.over(kernel), lengths, beams, steps, device)

    def count_pairs(self, queries: Tensor, keys: Tensor, causal: bool) -> int:
        return self.rounds * Window(self.window).count_pairs(queries, keys, causal)

    def check_model(self, model: "Transformer") -> None:
        size = model.design.size
        if size.kv_head_count != size.heads:
            raise InvalidInputError(
                f"pattern=reformer derives each head's keys from its queries, so it does not "
                f"support size.kv_heads={size.kv_heads}. Use size.kv_heads=null."
            )


@dataclass(frozen=True)
class LshKernel(Kernel):
    kernel: Kernel
    window: int

    def lower(self, query: Layout, key: Layout, device: str) -> Plan:
        window = min(self.window, int(key.segment.bincount().max()))
        if isinstance(self.kernel, Reference):
            return DenseLshPlan(
                DensePlan(*reindex_order(query, key), self.kernel.observe_weights), window
            )
        query, key = reindex_order(key, key)
        return SortedLshPlan(
            query, key, window, has_lookahead=bool((query.order > key.order).any())
        )


def sort_by_bucket(buckets: Tensor, key: Layout, window: int) -> tuple[Tensor, Tensor]:
    """Sort tokens by example, bucket and index; return the order and each token's coordinate.

    Coordinates follow the sorted order, with a gap of `window` between buckets. `buckets` and both
    results are [rounds, H, K].
    """
    sort_keys, tokens = (((key.segment << 12) + buckets << 32) + key.order).sort()
    gaps = F.pad((sort_keys >> 32).diff().bool(), (1, 0)).cumsum(-1) * window
    coordinates = gaps + torch.arange(len(key), device=gaps.device)
    return tokens, torch.empty_like(coordinates).scatter_(-1, tokens, coordinates)


def build_window_mask(query: Tensor, key: Tensor, window: int) -> Tensor:
    """Return the mask [..., Q, K] of `query` and `key` coordinates less than `window` apart."""
    query, key = query[..., None], key[..., None, :]
    return (query - window < key) & (key < query + window)


def offset_bias_heads(bias: AttentionBias | None, first_head: int) -> AttentionBias | None:
    """Return `bias` for the heads from `first_head` on."""
    return bias and replace(
        bias, score=lambda head, *positions: bias.score(head + first_head, *positions)
    )


@dataclass(frozen=True)
class DenseLshPlan(Plan):
    """LSH attention with an explicit dense mask, for the reference kernel."""

    dense: DensePlan
    window: int

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        query, key = self.dense.query, self.dense.key
        diagonal = torch.eye(len(key), dtype=torch.bool, device=key.order.device)[-len(query) :]
        allowed = is_visible(query[:, None], key[None]) & ~diagonal

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float, buckets: Tensor) -> Tensor:
            _, coordinates = sort_by_bucket(buckets, key, self.window)
            mask = (
                build_window_mask(coordinates[..., -len(query) :], coordinates, self.window).any(0)
                & allowed
            )
            fully_masked = ~mask.any(-1, keepdim=True)
            mask = mask | diagonal & fully_masked
            return self.dense.build_masked_attention(mask, bias)(q, k, v, p)

        return attend


@dataclass(frozen=True)
class SortedLshPlan(Plan):
    """LSH attention on tiles of sorted queries, each with its surrounding keys.

    No tensor shape depends on the buckets.
    """

    query: Layout
    key: Layout
    window: int
    has_lookahead: bool  # whether any token attends to a later one

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        def attend(q: Tensor, k: Tensor, v: Tensor, p: float, buckets: Tensor) -> Tensor:
            # A CPU is slow to allocate large tensors, so heads are processed in chunks.
            chunk_size = (
                -(-MAX_SCORES_PER_PASS // (len(k) * self.window)) if q.is_cpu else q.shape[1]
            )
            chunks = enumerate(
                zip(*(x.split(chunk_size, 1) for x in (q, k, v, buckets)), strict=True)
            )
            return torch.cat(
                [
                    self.attend_heads(p, offset_bias_heads(bias, i * chunk_size), *chunk)
                    for i, chunk in chunks
                ],
                1,
            )

        return attend

    def attend_heads(
        self, p: float, bias: AttentionBias | None, q: Tensor, k: Tensor, v: Tensor, buckets: Tensor
    ) -> Tensor:
        """Compute one softmax over the union of the rounds, from each round's partial sums."""
        dtype, (tokens, coordinates) = v.dtype, sort_by_bucket(buckets, self.key, self.window)
        key_only_count = len(k) - len(q)  # these tokens are sorted too, with zero queries
        q = F.pad(upcast_tensor(q) / q.shape[-1] ** 0.5, (0, 0, 0, 0, key_only_count, 0))
        q, k, v = (upcast_tensor(x).contiguous() for x in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            rounds = [
                self.attend_round(q, k, v, p, order, coordinates[: n + 1], bias)
                for n, order in enumerate(tokens)
            ]
        max_score = torch.stack([round_max for round_max, _, _ in rounds]).amax(0)
        total = reduce(
            torch.add, [(round_max - max_score).exp() * total for round_max, total, _ in rounds]
        )
        weighted = reduce(
            torch.add,
            [(round_max - max_score).exp() * weighted for round_max, _, weighted in rounds],
        )
        fully_masked = total == 0
        outputs = torch.where(fully_masked, v, weighted / (total + fully_masked))
        return outputs[key_only_count:].to(dtype)

    def attend_round(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        p: float,
        sorted_tokens: Tensor,
        coordinates: Tensor,
        bias: AttentionBias | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the maximum score, sum(exp(score - max)) and sum(exp(score - max) * v).

        Each is per token and head. `sorted_tokens` is [H, K]; `coordinates` holds those of the
        earlier rounds, followed by this round's.
        """
        (heads, token_count), tile_size, before = (
            sorted_tokens.shape,
            max(self.window // 2, 16),
            self.window - 1,
        )
        after = before * self.has_lookahead
        padded = F.pad(
            sorted_tokens, (before, after + -token_count % tile_size), value=PADDING_INDEX
        )
        keys = padded.unfold(1, before + tile_size + after, tile_size)  # [H, tiles, keys of a tile]
        is_padding, keys = keys == PADDING_INDEX, keys.clamp(min=0)
        queries = keys[..., before : before + tile_size]
        head = torch.arange(heads, device=sorted_tokens.device)[:, None, None]

        index = self.key.order[keys].masked_fill(is_padding, token_count)
        allowed = index[..., None, :] <= self.query.order[queries][..., None]
        allowed.diagonal(before, -2, -1).fill_(False)  # mask the diagonal
        *earlier_masks, round_mask = (
            build_window_mask(x[head, queries], x[head, keys], self.window) for x in coordinates
        )
        allowed &= round_mask
        for earlier_mask in earlier_masks:  # a pair counts only in the first round that includes it
            allowed &= ~earlier_mask

        def select_rows(x: Tensor, rows: Tensor) -> Tensor:
            return x.flatten(0, -2).index_select(0, rows.flatten()).unflatten(0, rows.shape)

        scores = select_rows(q, queries * heads + head) @ select_rows(k, keys * heads + head).mT
        if bias:
            position = self.key.position
            scores += bias.score(
                head[..., None], position[queries][..., None], position[keys][..., None, :]
            )
        scores += torch.where(allowed, 0.0, -torch.inf)
        max_score = scores.detach().amax(-1, keepdim=True).clamp(min=-1e30)
        weights = scores.sub_(max_score).exp_()
        weighted = dropout(weights, p) @ select_rows(v, keys * heads + head)
        inverse = (sorted_tokens.argsort() + head[:, 0] * queries[0].numel()).T  # [K, H]
        return (
            select_rows(max_score, inverse),
            select_rows(weights.sum(-1, keepdim=True), inverse),
            select_rows(weighted, inverse),
        )


class BucketCache(KeyValueCache):
    """A cache that also stores each key's buckets: [rounds, B, H, slots] for each layer."""

    kernel: LshKernel

    def build_plan(self, query: Layout, key: Layout, device: str) -> Plan:
        if self.has_source:
            return BucketStep(self, query, key)
        self.buckets: list[Tensor] = []
        return BucketPrefill(**vars(super().build_plan(query, key, device)))

    def select_rows(self, rows: Tensor) -> None:
        super().select_rows(rows)
        self.buckets = [layer[:, rows] for layer in self.buckets]


@dataclass(frozen=True)
class BucketPrefill(PrefillPlan):
    cache: BucketCache

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        attend, (rows, slots) = super().build_attention(bias), self.cache.layout.segment.shape
        row, slot = self.slot_layout.segment, self.slot_layout.position

        def store_and_attend(q: Tensor, k: Tensor, v: Tensor, p: float, buckets: Tensor) -> Tensor:
            layer = buckets.new_full((len(buckets), rows, k.shape[1], slots), PADDING_INDEX).short()
            layer[:, row, :, slot] = buckets.permute(2, 0, 1).short()
            self.cache.buckets.append(layer)
            return attend(q, k, v, p, buckets)

        return store_and_attend


@dataclass(frozen=True)
class BucketStep(DecodeStepPlan):
    cache: BucketCache

    def build_attention(self, bias: AttentionBias | None) -> AttentionFunction:
        cache, new_slots = self.cache, self.cache.next_slots.clone()
        attend, layers = super().build_attention(bias), iter(cache.buckets)
        lineage = cache.beam_mask[:, None, :, : cache.active_slots]  # [B, 1, beams, span]
        is_self = new_slots[:, None] == torch.arange(cache.active_slots, device=new_slots.device)
        earlier = lineage & ~is_self

        def attend_step(q: Tensor, k: Tensor, v: Tensor, p: float, buckets: Tensor) -> Tensor:
            query_buckets = (
                buckets.short().unflatten(2, (-1, cache.beams)).transpose(1, 2).contiguous()
            )
            layer = next(layers).index_copy_(3, new_slots, query_buckets)
            same_bucket = (
                query_buckets[..., None] == layer[..., None, : cache.active_slots]
            ) & earlier
            bucket_rank = same_bucket.cumsum(-1, dtype=torch.int32)  # slots are chronological
            allowed = (
                same_bucket & (bucket_rank[..., -1:] - bucket_rank < cache.kernel.window - 1)
            ).any(0)
            return attend(q, k, v, p, allowed | is_self & ~allowed.any(-1, keepdim=True))

        return attend_step
