"""nanoGPT's CPU recipe in plain PyTorch, without archlab: python plain.py input.txt

Prints the loss on all of the last tenth of the text, and the seconds spent on training steps.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, DEPTH, HEADS, CONTEXT, BATCH = 128, 4, 4, 64, 12
STEPS, WARMUP, MAX_LR, MIN_LR = 2000, 100, 1e-3, 1e-4


def build_linear(in_features: int, out_features: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        residual_std = 0.02 / math.sqrt(2 * DEPTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv = build_linear(WIDTH, 3 * WIDTH)
        self.out = build_linear(WIDTH, WIDTH, residual_std)
        self.up = build_linear(WIDTH, 4 * WIDTH)
        self.down = build_linear(4 * WIDTH, WIDTH, residual_std)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        q, k, v = heads.chunk(3, 1)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, WIDTH))
        self.places = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.body = nn.Sequential(*(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        """Return the mean loss of the tokens after the first, for `windows` [B, CONTEXT + 1]."""
        logits = self.body(F.embedding(windows[:, :-1], self.tokens) + self.places) @ self.tokens.T
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def compute_learning_rate(step: int) -> float:
    if step <= WARMUP:
        return MAX_LR * step / WARMUP
    return (
        MIN_LR + (MAX_LR - MIN_LR) * math.cos(math.pi / 2 * (step - WARMUP) / (STEPS - WARMUP)) ** 2
    )


def main() -> None:
    torch.manual_seed(0)
    vocabulary, ids = torch.tensor(list(Path(sys.argv[1]).read_bytes())).unique(return_inverse=True)
    train_length = len(ids) * 9 // 10
    train = ids[:train_length].unfold(0, CONTEXT + 1, 1)
    holdout = ids[train_length:].unfold(0, CONTEXT + 1, CONTEXT)
    model = Model(len(vocabulary))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    start = time.perf_counter()
    for step in range(1, STEPS + 1):
        for group in optimizer.param_groups:
            group["lr"] = compute_learning_rate(step)
        model(train[torch.randint(len(train), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        loss = sum(float(model(batch)) * len(batch) for batch in holdout.split(64)) / len(holdout)
    print(json.dumps({"steps": STEPS, "loss": loss, "train_seconds": seconds}))


if __name__ == "__main__":
    main()
