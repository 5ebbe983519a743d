"""Language-model heads, applied between the final hidden states and the output embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.model.design import Design


class Head(nn.Module):
    """Returns the two factors of the logits, [T, n] and [V, n], for the loss to multiply."""

    def __init__(self, design: Design) -> None:
        super().__init__()

    def forward(self, hidden: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, embedding

    def count_weights(self, embedding: Tensor) -> int:
        """Return the number of weights by which each output token is multiplied."""
        return embedding.numel()


class ScaledHead(Head):
    """T5's head: scales by d ** -0.5, for a tied embedding of unit variance."""

    def forward(self, hidden: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:
        return hidden * hidden.shape[-1] ** -0.5, embedding


class DenseHead(Head):
    """BERT's head: a linear layer, a GELU, a norm, and a bias for each vocabulary entry."""

    bias_features = 8  # the bias is appended as this many features, to keep rows aligned

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.dense = nn.Linear(design.size.width, design.size.width, design.bias)
        self.norm = design.norm(design).norm
        self.bias = nn.Parameter(torch.zeros(design.vocabulary))

    def forward(self, hidden: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.norm(F.gelu(self.dense(hidden)).to(hidden.dtype))
        bias = self.bias[:, None].expand(-1, self.bias_features).to(embedding.dtype)
        hidden = F.pad(hidden, (0, self.bias_features), value=1 / self.bias_features)
        return hidden, torch.cat([embedding, bias], 1)

    def count_weights(self, embedding: Tensor) -> int:
        return self.dense.weight.numel() + embedding.numel() + self.bias_features * len(embedding)


HEADS = {"plain": Head, "scaled": ScaledHead, "dense": DenseHead}
