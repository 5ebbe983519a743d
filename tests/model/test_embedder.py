import pytest
import small
import torch
import torch.nn.functional as F

from archlab import build
from archlab.batch import Batch
from archlab.model.embedder import compute_info_nce
from archlab.model.weights import get_weights

CLIP = "arch=encoder", "objective=clip"
PAIRS = [(source, []) for source, _ in small.make_examples()]  # one of them is empty


@pytest.mark.parametrize("pooling", ["mean", "first"])
@pytest.mark.parametrize("markers", [(), ("tokens.before=[1]", "tokens.after=[0]")], ids=str)
def test_embedding_pools_states_of_one_example(pooling, markers):
    model = small.build_model(*CLIP, f"objective.pooling={pooling}", *markers)
    for vector, pair in zip(
        model.compute_embeddings(Batch.from_examples(PAIRS), project=False), PAIRS, strict=True
    ):
        route = model.build_source_route(Batch.from_examples([pair]))
        if len(states := model.decoder(model.embed(route), route)):
            pooled = states.mean(0) if pooling == "mean" else states[0]
            assert small.compute_relative_error(vector, pooled / pooled.norm()) < 1e-5
        else:
            assert not vector.any()


def test_padding_examples_produce_no_embeddings():
    # 533 tokens are rounded up to 544.
    model = small.build_model(*CLIP)
    batch = Batch.from_examples(PAIRS * 13)
    with torch.autocast("cpu", torch.bfloat16):
        bf16_embeddings = model.compute_embeddings(batch)
    assert bf16_embeddings.dtype == torch.float32
    assert small.compute_relative_error(bf16_embeddings, model.compute_embeddings(batch)) < 0.05


@pytest.mark.parametrize("towers", [1, 2])
def test_towers_option_controls_weight_sharing(towers):
    model = small.build_model(*CLIP, f"objective.towers={towers}")
    batch = Batch.from_examples(PAIRS)
    assert torch.equal(model.compute_embeddings(batch, 0), model.compute_embeddings(batch, 1)) == (
        towers == 1
    )


def test_empty_batch_gives_all_parameters_zero_gradients():
    model = small.build_model(*CLIP, "model.head=dense", "model.tie_embeddings=false")
    empty = Batch.from_examples([])
    (
        model.compute_logit_scale()
        * (model.compute_embeddings(empty, 0) + model.compute_embeddings(empty, 1))
    ).sum().backward()
    assert all(not p.grad.any() for p in model.parameters())


def test_info_nce_matches_cross_entropy():
    queries, keys = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    negative_mask, scale = ~torch.eye(5, dtype=torch.bool), torch.tensor([3.0])
    expected = F.cross_entropy(3 * queries @ keys.T, torch.arange(5), reduction="sum")
    assert float(compute_info_nce(queries, keys, keys, negative_mask, scale)) == pytest.approx(
        float(expected)
    )
    assert compute_info_nce(queries, keys, keys, negative_mask & False, scale) == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (("objective=moco", "vision=vit"), ("objective=clip", "vision=vit")),
        (("objective=clip",), ("objective=masked-lm",)),
    ],
    ids=str,
)
def test_objective_change_initialises_new_modules(old, new, monkeypatch):
    overrides = (
        "arch=encoder",
        "pattern=linformer",
        "model.head=dense",
        "model.tie_embeddings=false",
    )
    weights = get_weights(small.build_model(*overrides, *old))
    config = small.compose_config(*small.SIZE, "pattern.rank=3", *overrides, *new)
    original_empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **k: original_empty(*a, **k).fill_(torch.nan))
    model = build.build_from_weights(config, build.design(config, small.VOCABULARY, 0), weights)
    adapted = get_weights(model)
    assert all(w.isfinite().all() for w in adapted.values()) and adapted.keys() - weights.keys()
    assert all(w.equal(adapted[name]) for name, w in weights.items() if name.startswith("decoder."))
