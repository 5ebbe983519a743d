"""Move a plan to a device in one copy. Plans are frozen dataclasses and tuples of int64 tensors."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor


def map_tensors(tree: Any, function: Callable[[Tensor], Any]) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, tuple):
        return tuple(map_tensors(item, function) for item in tree)
    if is_dataclass(tree) and not isinstance(tree, type):
        return type(tree)(
            **{name: map_tensors(item, function) for name, item in vars(tree).items()}
        )
    return tree


def pack_tensors(tree: Any) -> Tensor:
    """Concatenate the tensors of `tree` in pinned memory, for an asynchronous copy to a GPU."""
    chunks: list[Tensor] = []
    map_tensors(tree, lambda x: chunks.extend([x.flatten(), x.new_zeros(x.numel() % 2)]))
    return torch.cat(chunks).pin_memory()


def unpack_tensors[T](tree: T, buffer: Tensor) -> T:
    """Return `tree` with its tensors as views of `buffer`, 16-byte aligned for compiled code."""
    offset = 0

    def take_view(x: Tensor) -> Tensor:
        nonlocal offset
        view = buffer[offset : offset + x.numel()].view(x.shape).detach()
        offset += x.numel() + x.numel() % 2
        return view

    return map_tensors(tree, take_view)


def move_to_device[T](tree: T, device: torch.device) -> T:
    if device.type == "cpu":
        return tree
    return unpack_tensors(tree, pack_tensors(tree).to(device, non_blocking=True))
