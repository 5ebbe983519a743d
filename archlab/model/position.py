"""Position schemes. Each hooks into embeddings, queries and keys, or attention scores."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from archlab.errors import InvalidInputError, check_range
from archlab.model.design import Design
from archlab.model.position_tracker import PositionTracker, TokensWithLayout
from archlab.model.sublayer import TokenCounts


class Position(nn.Module):
    """The base class, whose hooks are no-ops. Each stack has a separate instance."""

    max_positions: float = math.inf
    caveat: str | None = None  # its limitation on a bidirectional source, shown in reports

    def __init__(self, design: Design, causal: bool) -> None:
        super().__init__()

    def embed(self, x: Tensor, position: Tensor) -> Tensor:
        """Return the stack's input for token embeddings `x` [N, d] at `position` [N]."""
        return x

    def rotation(self, position: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the function that every layer applies to its queries and keys [N, H, D]."""
        return lambda x: x

    def bias(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Return the term added to an attention score. It is elementwise; kernels broadcast it."""
        raise NotImplementedError

    def create_tracker(
        self, source: TokensWithLayout, example_count: int, cross: bool
    ) -> PositionTracker:
        """Return the tracker of token-dependent positions. `cross` means a separate encoder."""
        return PositionTracker(source)

    def flops(self, load: TokenCounts) -> int:
        """Return the FLOPs of the hooks' matrix multiplications in a stack's forward pass."""
        return 0

    @property
    def has_bias(self) -> bool:
        return type(self).bias is not Position.bias


class NoPosition(Position):
    caveat = "With position=none, the bidirectional source is a bag of words."


def compute_angles(position: Tensor, size: int, base: float) -> Tensor:
    """Return angles [N, size / 2] in float32, as bfloat16 rounds position 257 to 256."""
    exponent = torch.arange(0, size, 2, device=position.device) / size
    return position[:, None].float() * torch.full_like(exponent, base).pow(-exponent)


class Sinusoidal(Position):
    """Vaswani et al. 2017, sections 3.4 and 3.5."""

    def __init__(self, design: Design, causal: bool, base: float = 10_000.0) -> None:
        super().__init__(design, causal)
        check_range("position.base", base, above=1)
        self.base = base

    def embed(self, x: Tensor, position: Tensor) -> Tensor:
        width = x.shape[-1]
        angle = compute_angles(position, width, self.base)
        sinusoids = torch.stack([angle.sin(), angle.cos()], -1).flatten(1)
        return x * math.sqrt(width) + sinusoids[:, :width]


class Learned(Position):
    def __init__(self, design: Design, causal: bool, max_length: int = 512) -> None:
        super().__init__(design, causal)
        check_range("position.max_length", max_length, minimum=16)
        self.max_positions = max_length
        self.table = nn.Embedding(max_length, design.size.width)

    def embed(self, x: Tensor, position: Tensor) -> Tensor:
        return x + self.table(position)


class Rotary(Position):
    """Su et al. 2021. Each pair of adjacent features is rotated as a complex number."""

    def __init__(self, design: Design, causal: bool, base: float = 10_000.0) -> None:
        super().__init__(design, causal)
        check_range("position.base", base, above=1)
        self.head_dim, self.base = design.size.head_dim, base
        if self.head_dim % 2:
            raise InvalidInputError(
                f"position=rope needs heads of an even width, not {self.head_dim}. "
                "Change size.width, size.heads or size.head_width, or use position=alibi."
            )

    def rotation(self, position: Tensor) -> Callable[[Tensor], Tensor]:
        angle = compute_angles(position, self.head_dim, self.base)[:, None]
        cos, sin = angle.cos(), angle.sin()
        phase = torch.complex(cos, sin)

        def rotate(x: Tensor) -> Tensor:
            pairs = x.unflatten(-1, (-1, 2)).float()
            if torch.compiler.is_compiling():  # the compiler has no complex numbers
                a, b = pairs.unbind(-1)
                pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
            else:
                pairs = torch.view_as_real(torch.view_as_complex(pairs) * phase)
            return pairs.flatten(-2).to(x.dtype)

        return rotate


class Alibi(Position):
    """Press et al. 2022, using the absolute distance so that it applies in both directions."""

    caveat = "With position=alibi, the bidirectional source has distances but no direction."
    slopes: Tensor

    def __init__(self, design: Design, causal: bool) -> None:
        super().__init__(design, causal)
        heads = design.size.heads
        n = 2 ** int(math.log2(heads))  # heads beyond a power of two get intermediate slopes
        steps = torch.cat([torch.arange(1, n + 1), torch.arange(heads - n) + 0.5])
        self.register_buffer("slopes", 2 ** (-8 * steps / n), persistent=False)

    def bias(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return -self.slopes[head] * (query - key).abs()


class Relative(Position):
    """Raffel et al. 2020: a learned scalar per head and distance bucket, shared by all layers.

    A bidirectional stack uses half of its buckets for keys that follow the query.
    """

    bucket: Tensor

    def __init__(
        self, design: Design, causal: bool, buckets: int = 32, max_distance: int = 128
    ) -> None:
        super().__init__(design, causal)
        check_range("position.buckets", buckets, minimum=4)
        check_range("position.max_distance", max_distance, minimum=buckets)
        self.max_distance = max_distance
        self.table = nn.Embedding(buckets, design.size.heads)
        offset = torch.arange(-max_distance, max_distance + 1)  # key - query
        distance = (-offset).clamp(min=0) if causal else offset.abs()
        n = buckets if causal else buckets // 2
        max_exact = n // 2
        log_distance = (distance.clamp(min=max_exact) / max_exact).log() / math.log(
            max_distance / max_exact
        )
        log_bucket = (max_exact + (log_distance * (n - max_exact)).long()).clamp(max=n - 1)
        bucket = torch.where(distance < max_exact, distance, log_bucket)
        bucket = bucket + (0 if causal else n) * (offset > 0)
        self.register_buffer("bucket", bucket, persistent=False)

    def bias(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        offset = (key - query).clamp(-self.max_distance, self.max_distance)
        return self.table.weight[self.bucket[offset + self.max_distance], head]
