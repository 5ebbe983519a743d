"""The invariants with images as sources, for every option of vision= with every architecture."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import small
import torch
from small import compute_gradients, compute_logits, compute_relative_error
from torch.utils.flop_counter import FlopCounterMode

from archlab import build
from archlab.batch import Batch, ImageTokens
from archlab.decoding.steps import CachedSteps
from archlab.errors import InvalidInputError
from archlab.model.cuda_graphs import CudaGraphRunner, can_capture_graph
from archlab.model.transfer import map_tensors, unpack_tensors

SMALL_OVERRIDES = "vision.size=[12,20]", "vision.width=8", "size.depth=2"
TOWERS = {
    "vit": ("vision=vit", "vision.patch=4"),
    "deep vit": ("vision=vit", "vision.patch=[6,4]", "vision.depth=2", "vision.class_token=true"),
    # Grids of 6 by 10 and 3 by 5: partial windows, and a side that fits in one window
    "swin": ("vision=swin", "vision.patch=2", "vision.window=3", "vision.heads=[1,2]"),
}
EXTRA_OVERRIDES = [
    (),
    ("position=learned", "tokens.before=[3]", "tokens.after=[4]"),
    ("position=alibi",),
]
TARGETS = [5, 6, 7], [8], [9, 10, 11, 12]


def test_every_option_is_tested():
    assert {keys[0] for keys in TOWERS.values()} == {
        f"vision={name}" for name in small.GROUPS["vision"] if name != "none"
    }


@pytest.fixture(params=[(t, a) for t in TOWERS for a in small.ARCHS], ids=" ".join)
def variant(request):
    tower, arch = request.param
    extra_overrides = EXTRA_OVERRIDES[
        ([*TOWERS].index(tower) + small.ARCHS.index(arch)) % len(EXTRA_OVERRIDES)
    ]
    return *TOWERS[tower], f"arch={arch}", *SMALL_OVERRIDES, *extra_overrides


def create_examples(model, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(3, 3, 12, 20), dtype=np.uint8)
    token_count = model.design.vision.image_spec.token_count
    return [
        (ImageTokens(x, token_count), target) for x, target in zip(pixels, TARGETS, strict=True)
    ]


def test_kernels_match_reference_and_isolate_examples(variant):
    reference = small.build_model(*variant, "attention=reference")
    pairs = create_examples(reference)
    expected = compute_logits(reference, pairs)
    expected_gradients = compute_gradients(reference, Batch.from_examples(pairs))
    for kernel in ("attention=sdpa", "attention=chunked"):
        model = small.build_model(*variant, kernel)
        assert (
            compute_relative_error(torch.cat(compute_logits(model, pairs)), torch.cat(expected))
            < 1e-5
        )
        assert (
            compute_relative_error(
                compute_gradients(model, Batch.from_examples(pairs)), expected_gradients
            )
            < 1e-5
        )
        assert compute_relative_error(compute_logits(model, pairs[1:2])[0], expected[1]) < 1e-5
    assert all(p.grad.any() for p in model.vision.parameters())


@torch.no_grad()
def test_corner_pixel_affects_only_its_example(variant):
    model = small.build_model(*variant)
    before = compute_logits(model, create_examples(model))
    for corner in (0, -1):
        pairs = create_examples(model)
        pairs[1][0].pixels[:, corner, corner] ^= 128
        after = compute_logits(model, pairs)
        assert compute_relative_error(after[1], before[1]) > 1e-4
        assert torch.equal(after[0], before[0]) and torch.equal(after[2], before[2])


@pytest.mark.parametrize("arch", small.ARCHS)
@torch.no_grad()
def test_first_patch_attends_to_last_unless_causal(arch):
    model, states = small.build_model(*TOWERS["vit"], *SMALL_OVERRIDES, f"arch={arch}"), []
    stack = getattr(model, "encoder", model.decoder)
    stack.register_forward_hook(lambda _, __, output: states.append(output[0]))
    pairs = create_examples(model)
    for _ in range(2):
        pairs[0][0].pixels[:, -1, -1] ^= 128
        model.compute_hidden_states(Batch.from_examples(pairs), on_source=True)
    assert torch.equal(*states) == (arch == "decoder-only")


@torch.no_grad()
def test_cached_decoding_matches_recomputation(variant):
    model = small.build_model(*variant).eval()
    pairs = [(picture, [5, 9, 7]) for picture, _ in create_examples(model)]
    steps = CachedSteps(model, model.design.markers(Batch.from_examples(pairs), 0)[0], 1, 3)
    cached = torch.cat([steps(torch.full((3, 1), token)) for token in (0, 5, 9)], 1)
    assert compute_relative_error(cached, torch.stack(compute_logits(model, pairs))) < 1e-4


def test_accumulation_and_checkpointing_preserve_gradients(variant):
    model = small.build_model(*variant)
    batch, pairs = Batch.from_examples(create_examples(model)), create_examples(model)
    empty = replace(Batch.from_examples([]), images=batch.images[:0])
    expected = compute_gradients(model, batch)
    assert not compute_gradients(model, empty).any()  # DDP needs a gradient for every weight
    assert (
        compute_relative_error(
            compute_gradients(
                model, Batch.from_examples(pairs[:1]), Batch.from_examples(pairs[1:])
            ),
            expected,
        )
        < 1e-5
    )
    results = []
    for interval in (0, 1):
        model = small.build_model(*variant, "dropout=0.3", f"gradient_checkpointing={interval}")
        torch.manual_seed(0)
        results.append(compute_gradients(model, batch))
    assert compute_relative_error(*results) < 1e-6 < compute_relative_error(results[0], expected)


def test_flops_match_torch_counter(variant):
    """The reference kernel computes all token pairs of an image, even across windows."""
    model, masked_counts = small.build_model(*variant, "attention=reference"), []
    stages = getattr(model.vision, "stages", ())
    widths = [stage.design.size.width for stage in stages for _ in stage.blocks]

    def count_masked_pairs(weights):
        masked_counts.append(int((weights[0] == 0).sum()))
        return weights

    model.design.kernel.observe_weights = count_masked_pairs
    batch = Batch.from_examples(create_examples(model)[:1])
    with FlopCounterMode(display=False) as counter:
        compute_gradients(model, batch)
    masked_flops = 3 * 4 * sum(n * width for n, width in zip(masked_counts, widths, strict=False))
    counted = model.count_training_flops(batch.source_lengths, batch.target_lengths)
    assert counted == pytest.approx(counter.get_total_flops() - masked_flops, rel=0.001)


@pytest.mark.parametrize(
    "option",
    [f"{g}={name}" for g in ("pattern", "stack") for name in small.GROUPS[g]] + ["ffn=moe"],
)
def test_model_variants_support_image_tokens(option):
    model = small.build_model(*TOWERS["deep vit"], *SMALL_OVERRIDES, option).double()
    pairs = create_examples(model)
    accumulated = compute_gradients(
        model, Batch.from_examples(pairs[:1]), Batch.from_examples(pairs[1:])
    )
    assert (
        compute_relative_error(accumulated, compute_gradients(model, Batch.from_examples(pairs)))
        < 1e-5
    )
    assert all(p.grad.any() for p in model.vision.parameters())


@torch.no_grad()
def test_evaluation_processes_images_in_chunks(monkeypatch):
    model, counts = small.build_model(*TOWERS["swin"], *SMALL_OVERRIDES), []
    monkeypatch.setattr("archlab.model.vision.tower.MAX_CHUNK_PATCHES", 120)
    model.vision.register_forward_pre_hook(lambda _, args: counts.append(args[0].image_count))
    batch = Batch.from_examples(create_examples(model))
    assert compute_relative_error(model(batch)[1], model.eval()(batch)[1]) < 1e-5
    assert counts == [3, 2, 1]


def test_shifted_windows_match_paper():
    overrides = "vision=swin", "vision.size=[4,8]", "vision.patch=1", "vision.window=4"
    stage = small.build_model(*overrides).vision.stages[0]
    unshifted, shifted = (stage.build_layout(2, is_shifted)[32:] for is_shifted in (False, True))
    assert unshifted.segment.view(4, 8).tolist() == [[2, 2, 2, 2, 3, 3, 3, 3]] * 4
    assert shifted.segment.view(4, 8).tolist() == [[3, 3, 4, 4, 4, 4, 5, 5]] * 4
    assert shifted.position[8:16].tolist() == [7 + x for x in (2, 3, 0, 1, 2, 3, 0, 1)]


@pytest.mark.parametrize("tower", TOWERS)
def test_encoder_returns_states_for_images_and_texts(tower):
    model = small.build_model(*TOWERS[tower], *SMALL_OVERRIDES, "arch=encoder")
    pairs, token_count = create_examples(model), model.design.vision.image_spec.token_count

    def encode_pairs(pairs):
        route = model.build_source_route(Batch.from_examples(pairs))
        return model.decoder(model.embed(route), route), route.segment

    states, segment = encode_pairs(pairs)
    assert segment.bincount().tolist() == [token_count] * 3
    assert compute_relative_error(encode_pairs(pairs[2:])[0], states[segment == 2]) < 1e-5
    assert encode_pairs([([2, 3], []), ([4], [])])[1].tolist() == [0, 0, 1]


@pytest.mark.parametrize("tower", TOWERS)
def test_packed_plan_includes_pixels(tower):
    """Unpack one batch's values into another's plan, as a graph replay does, in padded bf16."""
    model = small.build_model(*TOWERS[tower], *SMALL_OVERRIDES, "arch=prefix", half=True)
    batches, chunks = [Batch.from_examples(create_examples(model, seed)) for seed in (0, 1)], []
    expected = model(batches[1])[1]
    with torch.autocast("cpu", torch.bfloat16):
        first, second = map(model.prepare_inputs, batches)
        assert len({map_tensors(inputs, lambda x: x.shape) for inputs in (first, second)}) == 1
        map_tensors(second, lambda x: chunks.extend([x.flatten(), x.new_zeros(x.numel() % 2)]))
        assert {chunk.dtype for chunk in chunks} == {torch.int64} and can_capture_graph(model)
        stale, fresh = (
            model.compute_loss(x, 0)[1][:8]
            for x in (first, unpack_tensors(first, torch.cat(chunks)))
        )
        assert torch.equal(fresh, model(batches[1])[1]) and not torch.equal(fresh, stale)
    assert compute_relative_error(fresh, expected) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("tower", TOWERS)
def test_gpu_matches_cpu_with_cuda_graphs_where_supported(tower):
    overrides = *TOWERS[tower], *SMALL_OVERRIDES, "vision.width=32"
    model = small.build_model(*overrides, device="cuda", half=True)
    reference = small.build_model(*overrides)
    assert (model.design.kernel.name == "flash") == (tower != "swin")
    if tower != "swin":
        model.execute_step = CudaGraphRunner(model)
    for seed in range(5):
        batch = Batch.from_examples(create_examples(model, seed))
        with torch.autocast("cuda", torch.bfloat16):
            assert compute_relative_error(model(batch)[1].cpu(), reference(batch)[1]) < 0.05


@functools.cache
def get_kernel_requirements(*overrides):
    return build.get_kernel_requirements(
        build.design(small.compose_config(*overrides), 1, 0), "cuda", True, True
    )


def test_kernel_requirements_include_tower():
    assert (
        get_kernel_requirements("vision=swin").bias
        and not get_kernel_requirements("vision=vit").bias
    )
    assert get_kernel_requirements("vision=vit", "vision.depth=1", "vision.width=80").head == 20
    assert get_kernel_requirements("vision=vit", "vision.width=80").head == 32


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("vision=vit vision.size=30", "vision.patch=8 must divide vision.size=30"),
        ("vision=vit vision.size=[8,8,8]", "must list 2 integers"),
        ("vision=vit vision.patch=0", "vision.patch=0 must be at least 1"),
        ("vision=vit vision.size=4096 vision.patch=1", "over 65,536 patches"),
        ("vision=vit vision.channels=4", "1 .grey. or 3"),
        ("vision=vit vision.mean=[0.5,0.5]", "one for each channel"),
        ("vision=vit vision.std=0", "vision.std=0.0 must be above 0"),
        ("vision=vit vision.heads=3", "vision.heads=3 must divide vision.width"),
        ("vision=swin vision.size=12", "halves the grid of patches 1 times, but it is 3 by 3"),
        ("vision=swin vision.heads=[2]", "must list 2 integers"),
        ("vision=swin vision.heads=[2,3]", "must divide each stage's width"),
        ("vision=vit position=rope-2d", "not for images"),
        ("vision=vit arch=decoder-only memory=xl", "not images"),
        ("vision=vit arch=prefix tokens.start=[]", "cannot be used with images"),
    ],
)
def test_invalid_vision_config_raises_input_error(keys, message):
    with pytest.raises(InvalidInputError, match=message):
        build.build_meta_model(small.compose_config(*keys.split()), 1)


def test_unsupported_images_raise_input_error():
    batch = Batch.from_examples(
        create_examples(small.build_model(*TOWERS["vit"], *SMALL_OVERRIDES))
    )
    with pytest.raises(InvalidInputError, match="reads text"):
        small.build_model()(batch)
    with pytest.raises(InvalidInputError, match=r"images of \[3, 20, 12\]"):
        small.build_model(*TOWERS["vit"], "vision.size=[20,12]")(batch)
