"""Fused linear cross-entropy, which computes the logits in chunks of rows."""

from typing import Any

import torch
from torch import Tensor

from archlab.model.soft_labels import SoftLabels

IGNORE_INDEX = -1
MAX_CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**27}


class CrossEntropy(torch.autograd.Function):
    """Returns the summed label-smoothed loss, and each token's unsmoothed NLL.

    The gradient of the logits (softmax minus target) is propagated chunk by chunk in the forward
    pass, so the [T, V] matrix is neither materialised nor computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        smoothing: float,
        soft: SoftLabels | None,
        needs_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        device, vocabulary_size = hidden.device.type, len(weight)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        valid = (labels != IGNORE_INDEX)[:, None]
        hidden, w, labels = (hidden * valid).to(dtype), weight.to(dtype), labels.clamp(min=0)
        full_dtype = torch.promote_types(weight.dtype, torch.float32)
        nll, uniform_nll = hidden.new_zeros(2, len(hidden), 1, dtype=full_dtype)
        if needs_gradient:
            d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight)
        chunk_size = max(MAX_CHUNK_LOGITS[device] // vocabulary_size // 64, 4) * 64
        for start in range(0, len(hidden), chunk_size):
            chunk = slice(start, start + chunk_size)
            h, label = hidden[chunk], labels[chunk, None]
            logits = h @ w.T
            d_soft = soft(chunk, logits, full_dtype) if soft else logits
            max_logit, label_logit = logits.amax(-1, keepdim=True), logits.gather(1, label)
            mean_logit = (
                logits.mean(-1, keepdim=True, dtype=full_dtype) if smoothing else label_logit
            )
            p = torch.softmax(
                logits, -1, full_dtype, out=logits if logits.dtype == full_dtype else None
            )
            # Use the most probable token, whose probability cannot underflow.
            log_sum = max_logit - p.amax(-1, keepdim=True).log()
            nll[chunk], uniform_nll[chunk] = log_sum - label_logit, log_sum - mean_logit
            if needs_gradient:
                d_logits = p.sub_(smoothing / vocabulary_size) if smoothing else p
                d_logits.scatter_add_(1, label, torch.full_like(nll[chunk], smoothing - 1))
                if soft:
                    d_logits.lerp_(d_soft, soft.loss_fraction)
                d_logits = d_logits.to(h.dtype)
                d_hidden[chunk] = d_logits @ w
                if h.dtype == d_weight.dtype:
                    torch.addmm(d_weight, d_logits.T, h, out=d_weight)
                else:
                    d_weight += d_logits.T @ h
        if needs_gradient:
            ctx.save_for_backward(d_hidden * valid, d_weight)
        loss = torch.lerp(nll, uniform_nll, smoothing)
        if soft:
            loss = loss.lerp(
                soft.temperature**2 * soft.divergence[:, None].to(full_dtype), soft.loss_fraction
            )
        loss, nll = (loss * valid).sum(), (nll * valid)[:, 0]
        ctx.mark_non_differentiable(nll)
        return loss, nll

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        return d_hidden.to(d_weight.dtype) * gradients[0], d_weight * gradients[0], *[None] * 4


def cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float, soft: SoftLabels | None = None
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and the NLL [T] for `hidden` [T, d], `weight` [V, d], `labels` [T].

    Rows labelled `IGNORE_INDEX` contribute nothing.
    """
    return CrossEntropy.apply(hidden, weight, labels, smoothing, soft, torch.is_grad_enabled())
