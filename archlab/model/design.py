"""The model configuration from which an architecture is built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from torch import nn

from archlab.errors import InvalidInputError, check_range
from archlab.model.memory.memory import Memory
from archlab.model.patterns.pattern import Pattern
from archlab.model.special_tokens import SpecialTokenTemplate
from archlab.model.vision.vision import Vision

if TYPE_CHECKING:
    from archlab.model.kernels.kernel import Kernel
    from archlab.model.norm import Placement
    from archlab.model.position import Position
    from archlab.model.stack import Stack


@dataclass(frozen=True)
class Size:
    width: int
    depth: int  # blocks over all stacks
    heads: int
    kv_heads: int | None = None  # fewer than `heads` gives grouped-query attention
    ffn: int | None = None  # None: as many parameters as a hidden layer of 4 * width
    head_width: int | None = None  # None: width / heads

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            check_range(f"size.{key}", value, minimum=1, maximum=1024 if key == "depth" else 2**18)
        if self.width % self.heads and not self.head_width:
            raise InvalidInputError(f"size.heads={self.heads} must divide size.width={self.width}.")
        if self.heads % self.kv_head_count:
            raise InvalidInputError(
                f"size.kv_heads={self.kv_heads} must divide size.heads={self.heads}."
            )

    @property
    def head_dim(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def inner_dim(self) -> int:
        """The total dimension of all query heads."""
        return self.heads * self.head_dim

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads


@dataclass(frozen=True)
class ModelOptions:
    """The `model` section of the config."""

    bias: bool = False
    qk_norm: bool = False
    tie_embeddings: bool = True
    embedding_norm: bool = False
    norm_eps: float | None = None
    head: Literal["plain", "scaled", "dense"] = "plain"
    attention_dropout: float = 0.0
    initialisation: Literal["normal", "xavier", "lecun", "zero"] = "zero"
    pruned: list[object] | None = None  # see pruned.py

    def __post_init__(self) -> None:
        check_range("model.attention_dropout", self.attention_dropout, minimum=0, below=1)
        check_range("model.norm_eps", self.norm_eps, above=0)


@dataclass(frozen=True, kw_only=True)
class Design(ModelOptions):
    """The model configuration. Components are factories that take this design as an argument."""

    vocabulary: int
    bos: int
    size: Size
    norm: "Callable[..., Placement]"
    position: "Callable[..., Position]"
    ffn: Callable[..., nn.Module]
    stack: "Callable[..., Stack]"
    kernel: "Kernel"
    pattern: Pattern = field(default_factory=Pattern)
    memory: Memory = field(default_factory=Memory)
    vision: Vision = field(default_factory=Vision)
    markers: SpecialTokenTemplate = field(default_factory=SpecialTokenTemplate)
    blanks: tuple[int, ...] = ()  # blank-infilling token ids: end of span, then each blank
    dropout: float = 0.0
    gradient_checkpointing: int = 0
    layer: int = 0  # the index of the block under construction
    layers: int = 1  # the number of blocks in its stack
