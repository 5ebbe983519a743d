"""Multi-head attention with fused projections, grouped-query heads and QK-norm."""

from torch import Tensor, nn

from archlab.model.design import Design
from archlab.model.sublayer import OutputProjection, Sublayer, TokenCounts, View


class HeadNorm(nn.RMSNorm):
    """QK-norm, computed in float32 regardless of the projection's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class Attention(Sublayer):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.size, self.dropout = design.size, design.attention_dropout
        norm_class = HeadNorm if design.qk_norm else nn.Identity
        self.q_norm = norm_class(self.size.head_dim, 1e-6)
        self.k_norm = norm_class(self.size.head_dim, 1e-6)
        self.out = OutputProjection(self.size.inner_dim, self.size.width, design.bias)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.size.head_dim))


class SelfAttention(Attention):
    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.split = [self.size.heads, self.size.kv_head_count, self.size.kv_head_count]
        self.qkv = nn.Linear(self.size.width, sum(self.split) * self.size.head_dim, design.bias)

    def forward(self, x: Tensor, view: View) -> Tensor:
        q, k, v = self.split_heads(self.qkv(x)).split(self.split, 1)
        q, k = view.rotate(self.q_norm(q)), view.rotate(self.k_norm(k))
        q = q if view.first_output is None else q[view.first_output :]
        y = view.attend(q.to(v.dtype), k.to(v.dtype), v, self.dropout * self.training)
        return self.out(y.flatten(1))

    def flops(self, load: TokenCounts) -> int:
        multiply_adds = (
            load.tokens * self.qkv.weight.numel() + load.outputs * self.out.weight.numel()
        )
        return 2 * multiply_adds + 4 * load.pairs * self.size.inner_dim


class CrossAttention(Attention):
    """Attention from the decoder to the encoder's hidden states, without a position term."""

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.q = nn.Linear(self.size.width, self.size.inner_dim, design.bias)
        self.kv = nn.Linear(
            self.size.width, 2 * self.size.kv_head_count * self.size.head_dim, design.bias
        )

    def forward(self, x: Tensor, view: View) -> Tensor:
        assert view.cross_attend is not None
        k, v = self.split_heads(self.kv(view.encoder_hidden_states)).chunk(2, 1)
        q, k = self.q_norm(self.split_heads(self.q(x))), self.k_norm(k)
        y = view.cross_attend(q.to(v.dtype), k.to(v.dtype), v, self.dropout * self.training)
        return self.out(y.flatten(1))

    def flops(self, load: TokenCounts) -> int:
        multiply_adds = (
            load.encoder_tokens * self.kv.weight.numel() + 2 * load.outputs * self.q.weight.numel()
        )
        return 2 * multiply_adds + 4 * load.cross_pairs * self.size.inner_dim
