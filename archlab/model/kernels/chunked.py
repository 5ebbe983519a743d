"""Attention whose forward and backward memory is linear in length (Rabe and Staats 2021)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from archlab.errors import check_range
from archlab.model.kernels.kernel import AttentionBias
from archlab.model.kernels.sdpa import RowGroup, Sdpa, build_row_mask, run_sdpa
from archlab.model.layout import Layout


class Chunked(Sdpa):
    """Attends in chunks of `queries`; backward recomputes each chunk's mask, bias and weights."""

    name = "chunked"

    def __init__(self, queries: int = 256) -> None:
        check_range("attention.queries", queries, minimum=1)
        self.queries = queries

    def build_group(self, query: Layout, key: Layout) -> RowGroup:
        if query.order.shape[1] <= self.queries:
            return super().build_group(query, key)
        min_key_order = key.order.amin(0)  # a chunk skips keys after its last unmasked one
        chunks = query.order.split(self.queries, 1)
        key_counts = tuple(
            int((min_key_order <= chunk.max()).nonzero().max()) + 1 for chunk in chunks
        )
        return ChunkedGroup(query, key, chunk_size=self.queries, key_counts=key_counts)


@dataclass(frozen=True, kw_only=True)
class ChunkedGroup(RowGroup):
    chunk_size: int
    key_counts: tuple[int, ...]

    def build_attention(self, bias: AttentionBias | None) -> Callable[..., Tensor]:
        def attend_chunk(q: Tensor, k: Tensor, v: Tensor, p: float, chunk_index: int) -> Tensor:
            chunk = slice(chunk_index * self.chunk_size, (chunk_index + 1) * self.chunk_size)
            key_count = self.key_counts[chunk_index]
            chunk_mask = build_row_mask(self.query[:, chunk], self.key[:, :key_count], bias)
            return run_sdpa(q, k[:, :, :key_count], v[:, :, :key_count], p, chunk_mask)

        def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            chunks = enumerate(q.split(self.chunk_size, 2))
            ys = [
                checkpoint(attend_chunk, x, k, v, p, chunk_index, use_reentrant=False)
                for chunk_index, x in chunks
            ]
            return torch.cat(ys, 2)

        return attend
