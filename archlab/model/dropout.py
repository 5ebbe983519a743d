"""Dropout whose CPU masks are views of cached noise, which saves time and memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

DROPOUT_GENERATOR: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, p)
    return x * (sample_mask_copy if torch.compiler.is_compiling() else sample_mask)(x.detach(), p)


def sample_mask(like: Tensor, p: float) -> Tensor:
    """Return a slice of cached noise in the shape of `like`, at one of over 2**20 offsets."""
    samples = generate_noise(p, 2 * 2 ** max(like.numel().bit_length(), 20))
    start = int(torch.randint(len(samples) - like.numel(), (), generator=DROPOUT_GENERATOR.get()))
    return samples[start : start + like.numel()].view(like.shape)


@contextmanager
def use_generator(generator: torch.Generator | None) -> Iterator[None]:
    """Draw this thread's dropout masks from `generator` instead of torch's default generator."""
    token = DROPOUT_GENERATOR.set(generator)
    try:
        yield
    finally:
        DROPOUT_GENERATOR.reset(token)


def create_checkpoint_contexts() -> tuple[
    AbstractContextManager[None], AbstractContextManager[None]
]:
    """Return the contexts for a forward pass and its recomputation.

    `checkpoint` restores only torch's default generator, so the second one restores the thread's.
    """
    generator = DROPOUT_GENERATOR.get()
    return nullcontext(), use_generator(generator.clone_state()) if generator else nullcontext()


@lru_cache(maxsize=8)
def generate_noise(p: float, count: int) -> Tensor:
    """Return `count` independent values: 0 with probability `p`, otherwise 1 / (1 - p)."""
    return torch.from_numpy(np.random.default_rng(0).random(count, np.float32)).ge_(p).div_(1 - p)


@torch.library.custom_op("archlab::dropout_mask", mutates_args=())
def sample_mask_copy(like: Tensor, p: float) -> Tensor:
    """Return a copy of a sampled mask, which compiled code may overwrite."""
    return sample_mask(like, p).clone()


sample_mask_copy.register_fake(lambda like, p: like.new_empty(like.shape, dtype=torch.float32))
