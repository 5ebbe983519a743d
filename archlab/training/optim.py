"""The `optim` config section: optimisers, learning-rate schedules and gradient clipping."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor, nn

from archlab.errors import InvalidInputError, check_range
from archlab.model.sublayer import find_parts


@dataclass(frozen=True)
class AdamW:
    lr: float
    warmup: float = 0
    decay: Literal["linear", "cosine", "inverse-sqrt", "constant"] = "linear"
    final_lr: float = 0.0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.98)
    clip: float | None = None

    def __post_init__(self) -> None:
        check_range("optim.lr", self.lr, above=0)
        check_range("optim.warmup", self.warmup, minimum=0)
        check_range("optim.final_lr", self.final_lr, minimum=0, maximum=1)
        check_range("optim.weight_decay", self.weight_decay, minimum=0)
        check_range("optim.clip", self.clip, above=0)
        if len(self.betas) != 2 or not all(type(b) is float and 0 <= b < 1 for b in self.betas):
            raise InvalidInputError(
                f"optim.betas={self.betas} must be two fractions, as in [0.9,0.98]."
            )

    def rate(self, step: int, steps: int) -> float:
        """Return the learning rate of the 1-based `step`, in a run of `steps` steps."""
        warmup = round(self.warmup * steps if self.warmup < 1 else self.warmup)
        if step <= warmup:
            return self.lr * step / warmup
        if self.decay == "inverse-sqrt":
            return self.lr * math.sqrt(max(warmup, 1) / step)
        progress = (step - 1 - warmup) / (steps - warmup)
        decay_factors = {
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "constant": 1,
        }
        return self.lr * (self.final_lr + (1 - self.final_lr) * decay_factors[self.decay])

    def build_parameter_groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        return [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
        ]

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        groups = self.build_parameter_groups(list(model.parameters()))
        return torch.optim.AdamW(groups, self.lr, self.betas, fused=True)


@dataclass(frozen=True)
class Muon(AdamW):
    momentum: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("optim.momentum", self.momentum, minimum=0, below=1)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        linear_weights = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)}
        matrix_group = {
            "params": [p for p in model.parameters() if p in linear_weights],
            "weight_decay": self.weight_decay,
            "momentum": self.momentum,
        }
        groups = self.build_parameter_groups(
            [p for p in model.parameters() if p not in linear_weights]
        )
        optimizer = MuonOptimizer([matrix_group, *groups], self.lr, self.betas, fused=True)
        optimizer.routed_parameters = {
            p for part in find_parts(model) if part.idle_parameters for p in part.parameters()
        }
        return optimizer


class MuonOptimizer(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for the first parameter group, and AdamW for the others.

    Updates are scaled to AdamW's typical RMS (Liu et al. 2025), so both share one learning rate. It
    is equivalent to `torch.optim.Muon`, but batches matrices of equal shape.
    """

    # Matrices that may receive no tokens in a step. Such a step skips their update: otherwise
    # their decaying momentum would be orthogonalised back to full magnitude at every step.
    routed_parameters: Set[nn.Parameter] = frozenset()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        group, matrices_by_shape = self.param_groups[0], defaultdict(list)
        for p in group["params"]:
            if p.grad is not None:
                matrices_by_shape[p.shape].append(p)
        with torch.no_grad():
            for shape, matrices in iterate_matrix_batches(matrices_by_shape):
                for p in matrices:
                    if not self.state[p]:  # AdamW requires `step` in every state that it loads
                        self.state[p].update(step=torch.zeros(()), momentum=torch.zeros_like(p))
                gradients = [p.grad for p in matrices]
                momenta = [self.state[p]["momentum"] for p in matrices]
                step_size = group["lr"] * 0.2 * max(shape) ** 0.5  # a tensor, in a CUDA graph
                if not self.routed_parameters.isdisjoint(matrices):
                    step_size = (
                        step_size * torch.stack(gradients).abs().sum((1, 2), keepdim=True).sign()
                    )
                torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
                torch._foreach_lerp_(gradients, momenta, group["momentum"])  # Nesterov
                updates = orthogonalise_matrices(torch.stack(gradients)).mul_(step_size).unbind()
                torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_sub_(matrices, updates)
                for p in matrices:
                    p.grad = None  # so that AdamW skips it
        super().step()
        return loss


def iterate_matrix_batches(
    matrices_by_shape: dict[torch.Size, list[Any]],
) -> Iterator[tuple[torch.Size, list[Any]]]:
    """Yield batches of equally shaped matrices, limited on a CPU to what fits in its cache."""
    for shape, matrices in matrices_by_shape.items():
        batch_size = max(2**20 // shape.numel(), 2) if matrices[0].is_cpu else len(matrices)
        for start in range(0, len(matrices), batch_size):
            yield shape, matrices[start : start + batch_size]


def orthogonalise_matrices(g: Tensor) -> Tensor:
    """Bring the singular values of each matrix in `g` [b, m, n] near 1 by 5 Newton-Schulz steps."""
    if hasattr(g, "device_mesh"):
        return orthogonalise_sharded(g)
    is_tall = g.shape[1] > g.shape[2]
    x = g.mT if is_tall else g
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if g.is_cuda else x
    a, b, c = 3.4445, -4.7750, 2.0315
    # A step is x <- z x, where z = a + b G + c G G and G = x x^T, so G <- z G z. For a wide x,
    # all five steps can run on the small G with a single multiplication by x, in float32 only.
    fused_steps = 1 if g.is_cuda or x.shape[2] < 2 * x.shape[1] else 5
    for _ in range(5 // fused_steps):
        gram, factors = x @ x.mT, []
        for remaining in reversed(range(fused_steps)):
            z = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            z.diagonal(dim1=1, dim2=2).add_(a)
            gram = z @ gram @ z if remaining else gram
            factors.append(z)
        z = reduce(lambda product, z: z @ product, factors)
        x = (x.mT @ z.mT).mT if is_tall else z @ x  # in the layout that the result needs
    return (x.mT if is_tall else x).to(g.dtype).contiguous()


def orthogonalise_sharded(g: Any) -> Tensor:
    """Orthogonalise FSDP-sharded `g` by redistributing row shards into complete matrices."""
    from torch.distributed.tensor import DTensor, Shard

    local_result = orthogonalise_matrices(g.redistribute(placements=[Shard(0)]).to_local())
    global_result = DTensor.from_local(
        local_result, g.device_mesh, [Shard(0)], shape=g.shape, stride=g.stride()
    )
    return global_result.redistribute(placements=g.placements)
