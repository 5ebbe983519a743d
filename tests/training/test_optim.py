import copy

import pytest
import small
import torch
from torch import nn

from archlab.training.optim import AdamW, Muon


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"decay": "constant"}, [0.5, 1, 1, 1, 1, 1]),
        ({"decay": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"decay": "linear", "warmup": 1 / 3, "final_lr": 0.2}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ({"decay": "cosine"}, [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
        ({"decay": "inverse-sqrt"}, [0.5, 1, 0.8165, 0.7071, 0.6325, 0.5774]),
        ({"decay": "constant", "warmup": 0}, [1] * 6),
    ],
)
def test_learning_rate_schedules(options, rates):
    optim = AdamW(**{"lr": 1.0, "warmup": 2} | options)
    assert [optim.rate(step, 6) for step in range(1, 7)] == pytest.approx(rates, abs=1e-4)


def test_muon_matches_torch_muon_on_matrices_and_adamw_elsewhere():
    torch.manual_seed(0)
    widths = [(16, 80), (80, 16), (16, 16), (16, 16)]
    actual = nn.Sequential(nn.Embedding(9, 16), *(nn.Linear(*pair) for pair in widths))
    expected, initial = copy.deepcopy(actual), copy.deepcopy(actual)
    matrices, biases = ([getattr(x, name) for x in expected[1:]] for name in ("weight", "bias"))
    optimizers = [
        Muon(lr=0.01, weight_decay=0.1, momentum=0.9).optimizer(actual),
        torch.optim.Muon(matrices, 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([expected[0].weight], 0.01, (0.9, 0.98), weight_decay=0.1),
        torch.optim.AdamW(biases, 0.01, (0.9, 0.98), weight_decay=0.0),
    ]
    for _ in range(3):
        for a, b in zip(actual.parameters(), expected.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, c in zip(
        actual.parameters(), expected.parameters(), initial.parameters(), strict=True
    ):
        assert (a - b).norm() < 0.04 * (b - c).norm()  # torch's Muon iterates in bfloat16


def test_muon_does_not_update_idle_expert():
    model = small.build_model("arch=prefix", "ffn=moe")
    optimizer = Muon(0.01).optimizer(model)
    idle, active = (e.up.weight for e in model.decoder.blocks[0].sublayers[1].experts[:2])
    for step in range(2):
        for p in model.parameters():
            p.grad = torch.randn_like(p) * (p is not idle or not step)
        before = idle.clone(), active.clone()
        optimizer.step()
        assert [idle.equal(before[0]), active.equal(before[1])] == [step == 1, False]
