"""The tiled kernel matches the reference for any grouping and tiling of examples."""

import pytest
import small
import torch

from archlab.batch import Batch
from archlab.model.kernels import tiled
from archlab.model.kernels.reference import Reference
from archlab.model.kernels.sdpa import SdpaPlan
from archlab.model.layout import Layout

LENGTHS = [(5, 4), (130, 150), (0, 140), (200, 3), (6, 5), (70, 0), (1, 1), (40, 45)]


@pytest.mark.parametrize("position", ["rope", "relative"])
@pytest.mark.parametrize("arch", small.ARCHS)
def test_mixed_length_batch_matches_reference(arch, position):
    batch = Batch.from_examples(small.make_examples(LENGTHS))
    settings = f"arch={arch}", f"position={position}", "size.depth=2", "size.kv_heads=1"
    settings += ("size.head_width=32",)  # avoids the sdpa fallback for the longest example
    models = [
        small.build_model(*settings, f"attention={k}").double() for k in ("tiled", "reference")
    ]
    assert (
        small.compute_relative_error(*(small.compute_gradients(model, batch) for model in models))
        < 1e-5
    )


@pytest.mark.parametrize("saving", ["stack=reversible", "gradient_checkpointing=1"])
def test_learned_bias_gradient_matches_reference_with_recomputation(saving):
    batch = Batch.from_examples(small.make_examples(LENGTHS[:1] * 2))
    settings = ("position=relative", saving)
    models = [
        small.build_model(*settings, f"attention={k}").train() for k in ("tiled", "reference")
    ]
    for model in models:
        model(batch)[0].backward()
    assert (
        small.compute_relative_error(*(m.decoder.position.table.weight.grad for m in models)) < 1e-4
    )


@pytest.mark.parametrize("seed", range(20))
def test_random_layouts_match_reference(monkeypatch, seed):
    """Covers fully masked queries, fully masked keys and interleaved examples."""
    for name, value in {
        "QUERY_BLOCK_SIZE": 3,
        "MAX_PADDING_PAIRS": 40,
        "MIN_UNGROUPED_KEYS": 12,
    }.items():
        monkeypatch.setattr(tiled, name, value)
    torch.manual_seed(seed)
    query, key = (
        Layout(torch.randint(6, (n,)), torch.arange(n), torch.randint(9, (n,)).sort().values)
        for n in torch.randint(1, 70, (2,)).tolist()
    )
    inputs = [torch.randn(len(x), 2, 4).double().requires_grad_() for x in (query, key, key)]
    output_gradient, results = torch.randn_like(inputs[0]), []
    for kernel in tiled.Tiled(), Reference():
        y = kernel.build_plan(query, key, "cpu").build_attention(None)(*inputs, 0.0)
        results.append([y, *torch.autograd.grad(y, inputs, output_gradient)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_causal_tiles_skip_most_masked_pairs_without_gather():
    layout = Layout.from_lengths(torch.tensor([512, 300]))
    plan = tiled.Tiled().build_plan(layout, layout, "cpu")
    assert sum(tile.query.numel() * tile.key.numel() for tile in plan.tiles) < 0.6 * (
        512**2 + 300**2
    )
    assert plan.queries.index_maps is None and plan.keys.index_maps is None


@pytest.mark.parametrize("kernel", ["auto", "tiled"])
@pytest.mark.parametrize(("heads", "longest"), [(2, 192), (8, 48)])
def test_long_example_falls_back_to_sdpa(kernel, heads, longest):
    resolved_kernel = small.build_model(f"attention={kernel}", f"size.heads={heads}").design.kernel
    for length, plan_type in (longest, tiled.TiledPlan), (longest + 1, SdpaPlan):
        layout = Layout.from_lengths(torch.tensor([5, length]))
        assert isinstance(resolved_kernel.build_plan(layout, layout, "cpu"), plan_type)
