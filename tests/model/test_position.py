import math

import pytest
import small
import torch

from archlab.batch import Batch


def build_position_scheme(*overrides):
    return small.build_model("arch=prefix", *overrides).decoder.position


def test_rope_distinguishes_256_from_257_in_bf16():
    x = torch.randn(1, 2, 16, generator=torch.Generator().manual_seed(0)).expand(2, -1, -1)
    rope, positions = build_position_scheme("position=rope"), torch.tensor([256, 257])
    with torch.autocast("cpu", torch.bfloat16):
        rotated = rope.rotation(positions)(x.bfloat16())
    assert rotated.dtype == torch.bfloat16
    assert small.compute_relative_error(rotated[0], rotated[1]) > 0.1
    assert small.compute_relative_error(rotated, rope.rotation(positions)(x.contiguous())) < 0.01


def test_rope_rotates_each_pair_by_its_angle():
    x = torch.tensor([1.0, 0.0] * 8).view(1, 1, 16)
    angles = [3 * 10_000 ** (-i / 8) for i in range(8)]
    expected = [f(angle) for angle in angles for f in (math.cos, math.sin)]
    rotated = build_position_scheme("position=rope").rotation(torch.tensor([3]))(x)
    assert rotated.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("heads", "exponents"), [(8, range(1, 9)), (6, [2, 4, 6, 8, 1, 3])], ids=["8", "6"]
)
def test_alibi_uses_absolute_distance_and_published_slopes(heads, exponents):
    alibi = build_position_scheme("position=alibi", "size.width=48", f"size.heads={heads}")
    bias = alibi.bias(torch.arange(heads)[:, None], torch.tensor(2), torch.arange(5))
    slopes = torch.tensor([2.0**-e for e in exponents])
    torch.testing.assert_close(bias, -slopes[:, None] * torch.tensor([2, 1, 0, 1, 2]))


def test_sinusoids_are_added_to_scaled_embeddings():
    x = (
        build_position_scheme("position=sinusoidal").embed(torch.ones(1, 32), torch.tensor([5]))[0]
        - 32**0.5
    )
    angle = 5 / 10_000 ** (2 / 32)
    expected = [math.sin(5), math.cos(5), math.sin(angle), math.cos(angle)]
    assert x[:4].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("arch", "buckets"),
    [
        (
            "prefix",
            {0: 0, -7: 7, -8: 8, -12: 9, -16: 10, -90: 14, -91: 15, -999: 15, 1: 17, 999: 31},
        ),
        ("decoder-only", {0: 0, -15: 15, -18: 16, -19: 17, -112: 30, -113: 31, -999: 31}),
    ],
)
def test_relative_buckets_match_t5(arch, buckets):
    relative = small.build_model(f"arch={arch}", "position=relative").decoder.position
    bias = relative.bias(torch.tensor(1), torch.tensor(1000), 1000 + torch.tensor([*buckets]))
    assert torch.equal(bias, relative.table.weight[[*buckets.values()], 1])


@pytest.mark.parametrize("position", small.GROUPS["position"])
def test_caveat_is_set_only_for_reversal_invariant_schemes(position):
    model = small.build_model("arch=enc-dec", f"position={position}")
    original_nll, reversed_nll = (
        model(Batch.from_examples([(s, [5, 6])]))[1] for s in ([2, 3, 4], [4, 3, 2])
    )
    assert (small.compute_relative_error(original_nll, reversed_nll) < 1e-5) == bool(
        model.decoder.position.caveat
    )
