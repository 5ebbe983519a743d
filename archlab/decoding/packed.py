"""Prepack weights in oneDNN's layout, for CPU matrix multiplications with few rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_PACKED_ROWS = 512  # above this, repacking the weight on each call is amortised


class PackedParameter(nn.Parameter):
    """A float32 matrix that `F.linear` packs once instead of on every call."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear and not kwargs and type(args[1]) is cls:
                return apply_packed_linear(*args)
            return func(*args, **(kwargs or {}))


def apply_packed_linear(x: Tensor, weight: PackedParameter, bias: Tensor | None = None) -> Tensor:
    if not 0 < len(x) <= MAX_PACKED_ROWS:
        return F.linear(x, weight, bias)
    if (blocks := vars(weight).get("blocks")) is None:
        blocks = vars(weight)["blocks"] = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    return torch.ops.mkldnn._linear_pointwise.default(x, blocks, bias, "none", [], "")


@contextmanager
def prepack_weights(model: nn.Module) -> Iterator[None]:
    """Prepack the weights of `model` within this context.

    The packed copies are discarded on exit, so they are never stale after a later weight update.
    """
    matrices = [p for p in model.parameters() if type(p) is nn.Parameter and p.ndim == 2]
    weights = [p for p in matrices if p.is_cpu and p.dtype == torch.float32]
    if torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.is_available():
        weights = []
    try:
        for weight in weights:
            weight.__class__ = PackedParameter
        yield
    finally:
        for weight in weights:
            weight.__class__ = nn.Parameter
            vars(weight).pop("blocks", None)
