"""Workload P's peer: archlab's default model in plain PyTorch, compiled whole.

As in nanoGPT, the vocabulary is padded to a multiple of 128, and SDPA may choose any kernel.
"""

import torch
import torch.nn.functional as F
from peers import Inputs, PeerTrainer, compute_cross_entropy
from torch import Tensor, nn

from archlab.model.design import Size

Angles = tuple[Tensor, Tensor]  # cosines and sines, [T, 1, D / 2]


def rotate(x: Tensor, angles: Angles) -> Tensor:
    (a, b), (cos, sin) = x.float().chunk(2, -1), angles
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, prefix_length: int) -> Tensor:
    """On [B, T, H, D]. The first `prefix_length` tokens attend to one another in full."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if prefix_length >= q.shape[2]:
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    if prefix_length:  # two fused calls, where one with a mask would skip no blocks
        prefix = F.scaled_dot_product_attention(*(x[:, :, :prefix_length] for x in (q, k, v)))
        y = torch.cat([prefix, y[:, :, prefix_length:]], 2)
    return y.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, size: Size, cross: bool) -> None:
        super().__init__()
        width, self.head = size.width, size.head_dim
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2 + cross))
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)
        if cross:
            self.q, self.kv = nn.Linear(width, width, False), nn.Linear(width, 2 * width, False)
            self.cross_out = nn.Linear(width, width, False)

    def forward(
        self, x: Tensor, angles: Angles, prefix_length: int, memory: Tensor | None
    ) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, self.head)).unbind(2)
        x = x + self.out(attend(rotate(q, angles), rotate(k, angles), v, prefix_length))
        if memory is not None:
            q = self.q(self.norms[2](x)).unflatten(-1, (-1, self.head))
            k, v = self.kv(memory).unflatten(-1, (2, -1, self.head)).unbind(2)
            x = x + self.cross_out(attend(q, k, v, q.shape[1]))
        return x + self.down(self.up(self.norms[1](x)).relu())


class Stack(nn.Module):
    def __init__(self, size: Size, depth: int, cross: bool = False) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(size, cross) for _ in range(depth))
        self.norm = nn.LayerNorm(size.width, bias=False)
        frequencies = 10_000 ** (-torch.arange(0, size.head_dim, 2) / size.head_dim)
        angles = torch.arange(1024)[:, None, None] * frequencies
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, x: Tensor, prefix_length: int = 0, memory: Tensor | None = None) -> Tensor:
        angles = self.cos[: x.shape[1]], self.sin[: x.shape[1]]
        for block in self.blocks:
            x = block(x, angles, prefix_length, memory)
        return self.norm(x)


class Model(nn.Module):
    def __init__(self, arch: str, size: Size, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size + -vocabulary_size % 128, size.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        cross = arch == "enc-dec"
        self.encoder = Stack(size, size.depth // 2) if cross else None
        self.decoder = Stack(size, size.depth // (1 + cross), cross)

    def forward(self, x: Inputs) -> Tensor:
        """Return the loss. All sources have one length, and only targets get logits."""
        source_length, states = x["source"].shape[1], self.embedding(x["inputs"])
        if self.encoder:
            memory = self.encoder(self.embedding(x["source"]), source_length)
            states, labels = self.decoder(states, 0, memory), x["labels"]
        else:
            states = self.decoder(states, source_length)[:, source_length:]
            labels = x["labels"][:, source_length:]
        return compute_cross_entropy(F.linear(states, self.embedding.weight), {"labels": labels})


class PlainPeer(PeerTrainer):
    def __init__(self, arch: str, size: Size, vocabulary_size: int, device: torch.device) -> None:
        with device:
            model = Model(arch, size, vocabulary_size)
        super().__init__((model, lambda module, x: module(x)), True, device, dynamic=False)

    def forward(self, inputs: Inputs) -> Tensor:
        inputs = {name: x.to(self.device, non_blocking=True) for name, x in inputs.items()}
        with torch.autocast(self.device.type, torch.bfloat16, self.half):
            return self.loss(self.module, inputs)
