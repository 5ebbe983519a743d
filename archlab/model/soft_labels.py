"""Soft labels: a teacher's distribution as a second loss target (Hinton et al. 2015)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class SoftLabels:
    """The two factors of the teacher's logits, which the loss evaluates in chunks of rows."""

    hidden: Tensor  # [T, n], aligned with the student's rows
    weight: Tensor  # [V, n]; the student may have extra rows beyond the vocabulary
    temperature: float
    loss_fraction: float  # the hard labels get the remainder
    divergence_chunks: list[Tensor] = field(default_factory=list)

    def __call__(self, chunk: slice, logits: Tensor, dtype: torch.dtype) -> Tensor:
        """Store each row's KL(teacher || student) at temperature t, and return a gradient.

        It is that of t * t * KL with respect to `logits`: t * (p - q), whose magnitude is stable as
        t grows.
        """
        t, vocabulary_size = self.temperature, len(self.weight)
        log_q = ((self.hidden[chunk] / t) @ self.weight.T).log_softmax(-1, dtype)
        log_p = (logits if t == 1 else logits.to(dtype) / t).log_softmax(-1, dtype)
        q = log_q.exp()
        self.divergence_chunks.append(log_q.sub_(log_p[:, :vocabulary_size]).mul_(q).sum(-1))
        p = log_p.exp_()
        p[:, :vocabulary_size] -= q
        return p if t == 1 else p.mul_(t)

    @property
    def divergence(self) -> Tensor:
        """The KL divergence of each row [T], complete once the loss has processed all chunks."""
        return torch.cat([self.hidden.new_zeros(0), *self.divergence_chunks])
