"""The special tokens that a pretrained model expects around an example: the `tokens` keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from archlab.batch import Batch
from archlab.errors import InvalidInputError, check_range
from archlab.model.layout import Layout


@dataclass(frozen=True)
class SpecialTokenTemplate:
    """For the source `a b` and the target `x y`, the stacks' inputs are:

    by default   a b            <s> x
    T5           a b </s>       <pad> x          after=[</s>]  start=[<pad>]
    BART         <s> a b </s>   </s> <s> x       before=[<s>]  after=[</s>]  start=[</s>, <s>]
    GPT-2        a              b x              start=[]: the target continues the source

    None of these tokens is ever predicted, so an example's loss covers only its target.
    """

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    start: tuple[int, ...] | None = None  # None: the tokenizer's start token
    vocabulary: int | None = None  # rows of the embedding, where the tokenizer has fewer tokens

    def __post_init__(self) -> None:
        check_range("tokens.vocabulary", self.vocabulary, minimum=1, maximum=2**24)

    def check_ids(self, vocabulary_size: int) -> None:
        for key in ("before", "after", "start"):
            ids = getattr(self, key)
            if not all(type(i) is int and 0 <= i < vocabulary_size for i in ids or ()):
                raise InvalidInputError(
                    f"tokens.{key}={ids} must list ids below {vocabulary_size:,}, as in [0]."
                )

    @property
    def continues_source(self) -> bool:
        return self.start is not None and not self.start

    @property
    def target_prefix(self) -> Sequence[int]:
        """The start tokens after the first."""
        return self.start[1:] if self.start else ()

    @property
    def is_identity(self) -> bool:
        """Whether the template leaves every token at its index."""
        return not (self.before or self.after or self.target_prefix or self.continues_source)

    def __call__(self, batch: Batch, bos: int) -> tuple[Batch, Tensor]:
        """Return `batch` with special tokens, and each example's first decoder input."""
        first_tokens = torch.full_like(batch.target_lengths, self.start[0] if self.start else bos)
        if self.is_identity:
            return batch, first_tokens
        source, lengths = wrap_sequences(
            batch.source, batch.source_lengths, self.before, self.after
        )
        if self.continues_source:
            last_indices = (lengths.cumsum(0) - 1)[lengths > 0]
            first_tokens[lengths > 0] = source[last_indices]
            source = source[
                torch.ones_like(source, dtype=torch.bool).index_fill_(0, last_indices, False)
            ]
            lengths = (lengths - 1).clamp(min=0)
        target = wrap_sequences(batch.target, batch.target_lengths, self.target_prefix)
        return Batch(source, lengths, *target, images=batch.images), first_tokens

    def compute_lengths(
        self, source_lengths: Tensor, target_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the source and target lengths including the special tokens."""
        added_count = len(self.before) + len(self.after) - self.continues_source
        return (source_lengths + added_count).clamp(min=0), target_lengths + len(self.target_prefix)

    def select_target_outputs(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """Return the `outputs` that predict targets of `lengths`, excluding `target_prefix`."""
        if not self.target_prefix:
            return outputs[: int(lengths.sum())]
        position = Layout.from_lengths(lengths + len(self.target_prefix)).position
        return outputs[(position >= len(self.target_prefix)).nonzero()[:, 0]]


def wrap_sequences(
    ids: Tensor, lengths: Tensor, before: Sequence[int], after: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """Wrap each packed sequence in `before` and `after`; return the new ids and lengths."""
    if not (before or after):
        return ids, lengths
    new_lengths = lengths + len(before) + len(after)
    layout = Layout.from_lengths(new_lengths)
    is_prefix = layout.position < len(before)
    is_suffix = layout.position >= (new_lengths - len(after))[layout.segment]
    wrapped = ids.new_empty(len(layout))
    wrapped[is_prefix], wrapped[is_suffix] = (
        ids.new_tensor(x).repeat(len(new_lengths)) for x in (before, after)
    )
    wrapped[~(is_prefix | is_suffix)] = ids
    return wrapped, new_lengths
