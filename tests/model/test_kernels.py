"""Kernel properties that the CPU invariant tests do not cover: GPU plans and memory use."""

import types

import pytest
import small
import torch
from torch.nn.attention import SDPBackend, varlen

from archlab import build
from archlab.batch import Batch
from archlab.errors import InvalidInputError
from archlab.model.kernels import flash, flex
from archlab.model.layout import Layout, is_visible
from archlab.model.patterns.bigbird import BigBird
from archlab.model.patterns.longformer import Longformer
from archlab.model.patterns.window import Window
from archlab.model.transfer import map_tensors
from archlab.model.weights import get_weights

LENGTHS = [(5, 4), (0, 3), (300, 290), (1, 7), (140, 1), (14, 0)]


def compute_varlen_reference(q, k, v, q_offsets, k_offsets, q_max, k_max, window_size):
    """Compute FlashAttention's documented result, one example at a time."""
    sizes = q_offsets.diff().tolist(), k_offsets.diff().tolist()
    assert max(sizes[0]) <= q_max and max(sizes[1]) <= k_max
    ys = []
    for a, b, c in zip(q.split(sizes[0]), k.split(sizes[1]), v.split(sizes[1]), strict=True):
        scores = torch.einsum("qhd,khd->hqk", a, b) / a.shape[-1] ** 0.5
        offset = torch.arange(len(b)) - torch.arange(len(b) - len(a), len(b))[:, None]
        for distance, max_distance in zip((-offset, offset), window_size, strict=True):
            scores = scores.masked_fill((distance > max_distance) & (max_distance >= 0), -torch.inf)
        ys.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), c))
    return torch.cat(ys)


@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize("lengths", [LENGTHS, [(0, 5), (0, 2)], [(1, 1)], [(9, 1), (5, 1)]])
@pytest.mark.parametrize("pattern", ["full", "window"])
def test_flash_plans_match_reference(monkeypatch, arch, lengths, pattern):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", compute_varlen_reference)
    batch = Batch.from_examples(small.make_examples(lengths))
    models = [
        small.build_model(f"arch={arch}", "size.kv_heads=1", f"pattern={pattern}", f"attention={k}")
        for k in ("flash", "reference")
    ]
    assert (
        small.compute_relative_error(*(small.compute_gradients(model, batch) for model in models))
        < 1e-5
    )


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_flash_never_selects_cudnn_for_variable_lengths(monkeypatch, compiled):
    """With the installed `varlen_attn` on meta tensors, as if cuDNN supported every call."""
    if not hasattr(varlen, "_select_backend"):
        pytest.skip("this torch has no choice of backend")
    monkeypatch.setattr(varlen, "_cudnn_rejection_reasons", lambda *_: [])
    layout = Layout.from_lengths(torch.tensor([5, 3])).to_bidirectional()
    plan = map_tensors(flash.Flash().build_plan(layout, layout, "cuda"), lambda x: x.to("meta"))
    attend, x = (
        plan.build_attention(None),
        torch.empty(8, 2, 16, dtype=torch.bfloat16, device="meta"),
    )
    if compiled:
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        attend(x, x, x, 0.0)
    calls = [event for event in profile.events() if event.name == "torch_attn::_varlen_attn"]
    assert {call.concrete_inputs[14] for call in calls} == {SDPBackend.FLASH_ATTENTION.value}


def test_flash_rejects_unsupported_mask():
    pairs = Layout(torch.zeros(6).long(), torch.arange(6), torch.arange(6) // 2)
    with pytest.raises(InvalidInputError, match="attention=sdpa"):
        flash.Flash().build_plan(pairs, pairs, "cuda")


@pytest.mark.parametrize("arch", small.ARCHS)
def test_flex_block_classification_matches_dense_mask(arch):
    routes = small.build_model(f"arch={arch}", "attention=flex").plan_teacher_forcing(
        Batch.from_examples(small.make_examples(LENGTHS))
    )
    for plan in filter(None, (p for r in routes for p in (r.plan, r.last_plan, r.cross_plan))):
        any_allowed, all_allowed = flex.classify_blocks(plan.query, plan.key)
        mask = is_visible(plan.query[:, None], plan.key[None])
        mask = mask.unflatten(1, (-1, flex.BLOCK_SIZE)).unflatten(0, (-1, flex.BLOCK_SIZE))
        assert (any_allowed >= mask.any(3).any(1)).all()
        assert torch.equal(all_allowed, mask.all(3).all(1))
        assert not any_allowed.all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("pattern", [Window(300), Longformer(5, 130), BigBird(96, 2, 1)], ids=repr)
def test_flex_skips_blocks_masked_by_pattern(pattern, causal):
    layout = Layout.from_lengths(torch.tensor([1400, 100, 30]))
    layout = layout if causal else layout.to_bidirectional()
    plan = pattern.over(flex.Flex()).build_plan(layout, layout, "cuda")
    any_allowed, all_allowed = flex.classify_blocks(plan.query, plan.key)
    mask = is_visible(plan.query[:, None], plan.key[None])
    mask = mask.unflatten(1, (-1, flex.BLOCK_SIZE)).unflatten(0, (-1, flex.BLOCK_SIZE))
    assert (any_allowed >= mask.any(3).any(1)).all()
    assert torch.equal(any_allowed[:10, :10], mask.any(3).any(1)[:10, :10])  # within one example
    assert all_allowed.any() and (all_allowed <= mask.all(3).all(1)).all()


@pytest.mark.parametrize("kernel", ["sdpa", "chunked"])
@pytest.mark.parametrize(
    "pattern",
    ["longformer pattern.window=131", "bigbird pattern.window=7", "reformer pattern.window=37"],
)
def test_multi_tile_examples_match_reference(monkeypatch, pattern, kernel):
    monkeypatch.setattr("archlab.model.kernels.sdpa.MAX_KEY_COPIES", 500)
    monkeypatch.setattr("archlab.model.patterns.reformer.MAX_SCORES_PER_PASS", 500)
    settings = "arch=prefix", "size.depth=2", "position=relative", *f"pattern={pattern}".split()
    models = [small.build_model(*settings, f"attention={k}") for k in (kernel, "reference")]
    batch = Batch.from_examples(small.make_examples([(5, 4), (190, 110), (0, 40)]))
    assert (
        small.compute_relative_error(*(small.compute_gradients(model, batch) for model in models))
        < 1e-4
    )


def test_sdpa_mask_matches_reference_in_float64():
    """The leak check runs in float64."""
    models = [
        small.build_model("arch=prefix", f"attention={k}", dtype=torch.float64)
        for k in ("sdpa", "reference")
    ]
    batch = Batch.from_examples(small.make_examples([(30, 30), (25, 28)]))
    assert (
        small.compute_relative_error(*(small.compute_gradients(model, batch) for model in models))
        < 1e-9
    )


def measure_step_memory(length, *overrides):
    """Return the bytes of a training step's largest allocation, and of all its saved tensors."""
    model = small.build_model("arch=prefix", "size.depth=2", "position=relative", *overrides)
    saved = {}

    def record_saved_tensor(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    hooks = torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda x: x)
    with hooks, torch.profiler.profile(profile_memory=True) as profile:
        small.compute_gradients(
            model, Batch.from_examples(small.make_examples([(length // 2, length // 2)]))
        )
    return max(event.self_cpu_memory_usage for event in profile.events()), sum(saved.values())


def test_chunked_memory_is_linear_and_sdpa_is_quadratic(monkeypatch):
    monkeypatch.setattr("archlab.model.kernels.sdpa.MIN_SPLIT_LENGTH", 256)  # both lengths

    def measure_growth(*kernel):
        short, long = (measure_step_memory(n, *kernel) for n in (256, 1024))
        return [b / a for a, b in zip(short, long, strict=True)]

    assert max(measure_growth("attention=chunked", "attention.queries=64")) < 4.5
    assert min(measure_growth("attention=sdpa")) > 9


@pytest.mark.parametrize(
    ("overrides", "device", "half", "chosen"),
    [
        ((), "cpu", True, "sdpa"),
        ((), "cuda", True, "flash"),
        ((), "cuda", False, "sdpa"),
        (("position=alibi",), "cuda", True, "sdpa"),
        (("model.attention_dropout=0.1",), "cuda", True, "sdpa"),
    ],
)
def test_auto_selects_supported_kernel(overrides, device, half, chosen):
    design = build.design(small.compose_config(*overrides), 10, 0)
    assert build.select_training_kernel(design, device, half).kernel.name == chosen


def test_long_example_scoring_uses_linear_memory():
    config = small.compose_config(*small.SIZE, "arch=prefix", "size.depth=2")
    weights = get_weights(small.build_model("arch=prefix", "size.depth=2"))
    tokenizer = types.SimpleNamespace(size=small.VOCABULARY, bos=0, infilling_ids=())
    model = build.build_inference_model(config, tokenizer, weights, torch.device("cpu"))
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        model(Batch.from_examples(small.make_examples([(4094, 2)])))
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 1024 * 4096
