"""Each pattern against its paper's formula, and its cost. The invariant tests cover the rest."""

from dataclasses import replace
from pathlib import Path

import pytest
import small
import torch
import torch.nn.functional as F
from small import compute_gradients, compute_relative_error, make_examples
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from archlab import build
from archlab.batch import Batch
from archlab.decoding.steps import CachedSteps, create_model_steps
from archlab.errors import InvalidInputError
from archlab.model.cuda_graphs import CudaGraphRunner
from archlab.model.kernels.sdpa import Sdpa
from archlab.model.kernels.spans import apply_pattern
from archlab.model.layout import Layout, is_visible
from archlab.model.patterns.bigbird import BigBird
from archlab.model.patterns.window import Window
from archlab.model.transfer import map_tensors
from archlab.training.recipe import Recipe

S, T = 23, 18
PATTERNS = [name for name in small.GROUPS["pattern"] if name != "full"]


def capture_first_attention(*overrides, source=S, target=T):
    """Return the first self-attention layer, with its input and output on one example."""
    model, captured = small.build_model("position=none", "size.depth=2", *overrides), []
    layer = getattr(model, "encoder", model.decoder).blocks[0].sublayers[0]
    layer.register_forward_hook(lambda _, inputs, output: captured.extend([inputs[0], output]))
    model.compute_hidden_states(Batch.from_examples(make_examples([(source, target)])))
    return layer, *captured


def build_visibility_rule(arch):
    """Return the first stack's token count, and a predicate for whether token i may attend to j."""
    prefix_length = 0 if arch == "decoder-only" else S
    return S + T * (arch != "enc-dec"), lambda i, j: j <= i or j < prefix_length


def compute_reference_attention(layer, q, k, v, list_keys):
    """Attend one head and query at a time. `list_keys(head, i)` returns query i's key indices."""
    y = torch.zeros_like(q)
    for i in range(len(q)):
        for h in range(q.shape[1]):
            key_indices = sorted(list_keys(h, i))
            y[i, h] = (k[key_indices, h] @ q[i, h] / q.shape[2] ** 0.5).softmax(0) @ v[
                key_indices, h
            ]
    return layer.out(y.flatten(1))


def project_heads(layer, x, projection_count):
    return layer.qkv(x).unflatten(1, (projection_count, layer.size.heads, -1)).unbind(1)


@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize(
    ("pattern", "sees"),
    [
        ("window pattern.window=1", lambda i, j: i == j),
        ("window pattern.window=5", lambda i, j: abs(i - j) < 5),
        (
            "longformer pattern.window=4 pattern.global_tokens=6",
            lambda i, j: abs(i - j) < 4 or min(i, j) < 6,
        ),
        (
            "bigbird pattern.window=3 pattern.global_blocks=2 pattern.random_blocks=0",
            lambda i, j: abs(i // 3 - j // 3) < 2 or min(i, j) < 6,
        ),
        ("bigbird pattern.window=3 pattern.random_blocks=20", lambda i, j: True),
    ],
)
@torch.no_grad()
def test_fixed_patterns_match_formula(arch, pattern, sees):
    layer, x, y = capture_first_attention(f"arch={arch}", *f"pattern={pattern}".split())
    n, is_allowed = build_visibility_rule(arch)
    list_keys = lambda h, i: [j for j in range(n) if is_allowed(i, j) and sees(i, j)]  # noqa: E731
    assert (
        compute_relative_error(
            y, compute_reference_attention(layer, *project_heads(layer, x, 3), list_keys)
        )
        < 1e-5
    )


@torch.no_grad()
def test_documented_custom_pattern_trains_and_decodes():
    page, namespace = (Path(__file__).parents[2] / "docs/patterns.md").read_text(), {}
    exec(page.split("```python")[1].split("```")[0], globals(), namespace)
    config = small.compose_config(*small.SIZE, "arch=prefix", "model.initialisation=xavier")
    design = replace(build.design(config, 23, 0), pattern=namespace["Blocks"](4), kernel=Sdpa())
    model, pairs = build.model(config, design), make_examples([(8, 6), (8, 6)])
    pairs[1][1][:] = pairs[0][1]
    expected = torch.stack(small.compute_logits(model, pairs))
    # The target starts a block, so it attends to no source token.
    assert compute_relative_error(*expected) < 1e-5
    steps = CachedSteps(model, Batch.from_examples(pairs), 1, 6)
    decoded = [steps(torch.full((2, 1), token)) for token in [0, *pairs[0][1][:-1]]]
    assert compute_relative_error(torch.cat(decoded, 1), expected) < 1e-5


def test_overridden_window_spans_disable_flash_and_bounded_cache():
    class Sinks(Window):
        def spans(self, index, reach):
            return [*super().spans(index, reach), (0 * index, 0 * index + 4)]

    design = replace(build.design(small.compose_config(), 10, 0), pattern=Sinks(8))
    assert build.select_training_kernel(design, "cuda", half=True).kernel.name == "sdpa"
    assert design.pattern.recent_token_count is None


@pytest.mark.parametrize("scheme", ["zero", "normal", "lecun"])
def test_linformer_projection_is_initialised_to_unit_norm(scheme):
    config = small.compose_config(
        *small.SIZE, "pattern=linformer", f"model.initialisation={scheme}"
    )
    layer = build.model(config, build.design(config, 10, 0)).encoder.blocks[0].sublayers[0]
    assert (layer.e.detach() * layer.scale).norm(dim=0).mean() == pytest.approx(1, abs=0.05)


class HostSyncRecorder(TorchFunctionMode):
    """Records the calls that synchronise the host with the device."""

    NAMES = "__bool__ __int__ __index__ item tolist numpy nonzero unique bincount equal"

    def __init__(self):
        self.sync_calls = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.sync_calls |= {func.__name__} & {*self.NAMES.split()}
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("pattern", PATTERNS)
@torch.no_grad()
def test_decoding_step_has_no_host_sync(pattern):
    """CUDA graph capture requires this."""
    with HostSyncRecorder() as prefill:
        steps = CachedSteps(
            small.build_model(f"pattern={pattern}").eval(),
            Batch.from_examples(make_examples()),
            2,
            3,
        )
    with HostSyncRecorder() as step:
        steps(torch.ones(5, 2).long())
    assert prefill.sync_calls and not step.sync_calls


def build_pattern_mask(pattern, length, causal):
    layout = Layout.from_lengths(torch.tensor([length]))
    query, key = apply_pattern(*[layout if causal else layout.to_bidirectional()] * 2, pattern)
    return is_visible(query[:, None], key[None])


@pytest.mark.parametrize("causal", [False, True])
def test_bigbird_samples_full_blocks_uniformly(causal):
    def sample_blocks(seed):
        with_random, without_random = (
            build_pattern_mask(BigBird(2, 1, r, seed), 80, causal) for r in (3, 0)
        )
        assert (with_random >= without_random).all()
        return (with_random & ~without_random).view(40, 2, 40, 2).sum((1, 3)) / 4, without_random[
            1::2, ::2
        ]

    blocks, fixed = sample_blocks(0)
    candidates = ~fixed & (torch.ones(40, 40).tril().bool() | (not causal))
    assert set(blocks.unique().tolist()) == {0, 1}
    assert torch.equal(blocks.sum(1).long(), candidates.sum(1).clamp(max=3))
    frequency = torch.stack([sample_blocks(seed)[0][30] for seed in range(300)]).mean(0)[
        candidates[30]
    ]
    assert (frequency / frequency.mean() - 1).abs().max() < 0.7
    assert len({tuple(row.nonzero()[:, 0].tolist()) for row in blocks[20:]}) > 15


def test_causal_bigbird_mask_is_independent_of_length():
    short, long = (build_pattern_mask(BigBird(4, 1, 2), n, causal=True) for n in (61, 200))
    assert torch.equal(short, long[:61, :61])


@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize(("window", "buckets", "rounds"), [(3, 2, 1), (2, 8, 3), (40, 4, 2)])
@torch.no_grad()
def test_reformer_matches_formula(arch, window, buckets, rounds):
    settings = f"pattern.window={window}", f"pattern.buckets={buckets}", f"pattern.rounds={rounds}"
    layer, x, y = capture_first_attention(f"arch={arch}", "pattern=reformer", *settings)
    (n, is_allowed), (q, v) = build_visibility_rule(arch), project_heads(layer, x, 2)
    rotated = torch.einsum("nhd,rhdb->rhnb", q, layer.rotations)
    hashes = torch.cat([rotated, -rotated], -1).argmax(-1).tolist()

    def list_keys(h, i):
        union = set()
        for bucket in (by_head[h] for by_head in hashes):
            members = [j for j in range(n) if bucket[j] == bucket[i]]
            union |= {j for j in members if 0 < abs(members.index(j) - members.index(i)) < window}
        return [j for j in union if is_allowed(i, j)] or [i]

    k = F.normalize(q, dim=-1) * q.shape[-1] ** 0.5
    assert compute_relative_error(y, compute_reference_attention(layer, q, k, v, list_keys)) < 1e-5


@torch.no_grad()
def test_linformer_matches_formula():
    settings = "pattern=linformer", "pattern.rank=5", "pattern.max_length=45"
    layer, x, y = capture_first_attention(*settings)
    q, k, v = project_heads(layer, x, 3)
    k, v = (
        torch.einsum("nr,nhd->rhd", projection[:S] / 3, x)
        for projection, x in ((layer.e, k), (layer.f, v))
    )
    assert (
        compute_relative_error(
            y, compute_reference_attention(layer, q, k, v, lambda h, i: range(5))
        )
        < 1e-5
    )


def copy_weights(linears, weights):
    for linear, weight in zip(linears, weights, strict=True):
        linear.weight.data, linear.bias = weight, None


@torch.no_grad()
def test_longformer_matches_transformers():
    modeling = pytest.importorskip("transformers.models.longformer.modeling_longformer")
    settings = "pattern=longformer", "pattern.window=5", "pattern.global_tokens=3"
    layer, x, y = capture_first_attention(*settings, source=32)
    config = modeling.LongformerConfig(hidden_size=32, num_attention_heads=2, attention_window=[8])
    reference = modeling.LongformerSelfAttention(config, 0).eval()
    copy_weights(reference.children(), layer.qkv.weight.chunk(3) * 2)
    is_global = torch.arange(32)[None] < 3
    expected = reference(x[None], 1e4 * is_global, is_global & False, is_global, True)[0][0]
    assert compute_relative_error(y, layer.out(expected)) < 1e-5


@pytest.mark.parametrize("arch", ["enc-dec", "decoder-only"])
@torch.no_grad()
def test_single_bucket_reformer_matches_transformers(arch):
    """Chunks in `transformers` depend on later tokens, so only a single bucket is comparable."""
    modeling = pytest.importorskip("transformers.models.reformer.modeling_reformer")
    model = small.build_model(
        f"arch={arch}", "position=none", "pattern=reformer", "pattern.window=64"
    )
    layer, captured = getattr(model, "encoder", model.decoder).blocks[0].sublayers[0], []
    layer.rotations.zero_()
    layer.register_forward_hook(lambda _, inputs, output: captured.extend([inputs[0], output]))
    model.compute_hidden_states(Batch.from_examples(make_examples([(S, T)])))
    config = modeling.ReformerConfig(
        hidden_size=32, num_attention_heads=2, attention_head_size=16, is_decoder=arch != "enc-dec"
    )
    reference = modeling.LSHSelfAttention(config).eval()
    copy_weights([reference.query_key, reference.value], layer.qkv.weight.chunk(2))
    assert (
        compute_relative_error(
            captured[1], layer.out(reference(captured[0][None]).hidden_states[0])
        )
        < 1e-5
    )


@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize("pattern", ["window", "longformer", "bigbird"])
def test_oversized_window_matches_full_attention_gradients_and_flops(arch, pattern):
    wide = small.build_model(f"arch={arch}", f"pattern={pattern}", "pattern.window=31")
    full = small.build_model(f"arch={arch}", f"attention={wide.design.kernel.name}")
    batch = Batch.from_examples(make_examples())
    assert torch.equal(compute_gradients(wide, batch), compute_gradients(full, batch))
    lengths = batch.source_lengths, batch.target_lengths
    assert wide.count_training_flops(*lengths) == full.count_training_flops(*lengths)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("pattern", ["window", "longformer", "bigbird"])
def test_pair_count_approximates_unmasked_pairs(pattern, causal):
    pattern, n = small.build_model(f"pattern={pattern}").design.pattern, torch.tensor([600])
    unmasked_count = int(build_pattern_mask(pattern, 600, causal).sum())
    assert unmasked_count <= pattern.count_pairs(n, n, causal) < 1.15 * unmasked_count


@pytest.mark.parametrize("pattern", PATTERNS)
def test_flops_and_memory_are_linear_in_length(pattern):
    """This includes planning: the profiler records every tensor that a step allocates."""
    length_override = ("pattern.max_length=2048",) * (pattern == "linformer")
    model = small.build_model(f"pattern={pattern}", "size.depth=2", *length_override)

    def measure_cost(length):
        batch = Batch.from_examples(make_examples([(length, 8)]))
        with torch.profiler.profile(profile_memory=True) as profile:
            compute_gradients(model, batch)
        sizes = [max(event.self_cpu_memory_usage, 0) for event in profile.events()]
        return (
            max(sizes),
            sum(sizes),
            model.count_training_flops(batch.source_lengths, torch.tensor([8])),
        )

    assert max(b / a for a, b in zip(measure_cost(512), measure_cost(2048), strict=True)) < 4.5


def test_reformer_flops_include_rounds_and_hashing():
    def count_flops(*settings):
        model = small.build_model(
            "arch=decoder-only", "size.depth=1", "pattern=reformer", *settings
        )
        return model.count_training_flops(torch.tensor([0]), torch.tensor([90]))

    scores, hashing = 3 * 4 * 90 * 5 * 32, 2 * 90 * 32 * 3
    one_round, two_rounds = (
        count_flops("pattern.window=5", "pattern.buckets=6", f"pattern.rounds={n}") for n in "12"
    )
    assert two_rounds - one_round == scores + hashing


def test_linformer_parameters_and_flops_include_projections():
    settings = "pattern.rank=5", "pattern.max_length=40"
    low_rank = small.build_model("pattern=linformer", "attention=reference", *settings)
    full = small.build_model()
    counts = [sum(p.numel() for p in model.parameters()) for model in (low_rank, full)]
    assert counts[0] - counts[1] == len(low_rank.encoder.blocks) * 2 * 40 * 5
    batch = Batch.from_examples(make_examples([(S, T)]))
    with FlopCounterMode(display=False) as counter:
        compute_gradients(low_rank, batch)
    assert low_rank.count_training_flops(
        batch.source_lengths, batch.target_lengths
    ) == pytest.approx(counter.get_total_flops(), rel=0.001)


@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize(
    "pattern", ["window", "longformer", "bigbird pattern.random_blocks=0"], ids=lambda x: x[:7]
)
@torch.no_grad()
def test_window_cache_size_is_bounded(arch, pattern):
    model = small.build_model(f"arch={arch}", *f"pattern={pattern}".split())

    def measure_cache(source_length, step_count):
        cache = CachedSteps(
            model, Batch.from_examples(make_examples([(source_length, 1)])), 2, step_count
        ).caches[0]
        return sum(layer.numel() for layer in cache.layers), cache.count_cached_tokens(
            source_length
        )

    assert measure_cache(20, 20) == measure_cache(200, 5000)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_encoder_only_model_supports_each_pattern(pattern):
    batch = replace(
        Batch.from_examples(make_examples([(19, 2), (7, 1)])),
        prediction_indices=torch.tensor([0, 18, 3]),
    )
    patterned, reference, full = (
        small.build_model("arch=encoder", f"pattern={name}", f"attention={kernel}")
        for name, kernel in ((pattern, "sdpa"), (pattern, "reference"), ("full", "sdpa"))
    )
    assert (
        compute_relative_error(
            compute_gradients(patterned, batch), compute_gradients(reference, batch)
        )
        < 1e-5
    )
    assert compute_relative_error(patterned(batch)[1], full(batch)[1]) > 1e-2


@pytest.mark.parametrize("pattern", PATTERNS)
def test_plan_tensors_are_int64_with_static_shapes(pattern):
    """CUDA graph replay requires this."""
    model, types = small.build_model(f"pattern={pattern}", half=True), set()
    # Different token ids.
    plans = [model.prepare_inputs(Batch.from_examples(make_examples(seed=seed))) for seed in (0, 1)]
    map_tensors(plans[0], lambda x: types.add(x.dtype))
    assert types == {torch.int64}
    assert len({map_tensors(plan, lambda x: x.shape) for plan in plans}) == 1


def compute_gpu_gradients(model, seed, half):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=half):
        loss, _ = model(Batch.from_examples(make_examples([(50, 40), (3, 20), (30, 5)], seed)))
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["arch=prefix pattern=window", "pattern=linformer"])
def test_cuda_graph_training_matches_eager(options):
    """CUDA graphs require the flash kernel, which supports these two patterns."""
    eager, replayed = (
        small.build_model(*options.split(), device="cuda", half=True) for _ in range(2)
    )
    replayed.execute_step = CudaGraphRunner(replayed)
    for seed in range(5):
        assert (
            compute_relative_error(
                *(compute_gpu_gradients(m, seed, True) for m in (replayed, eager))
            )
            < 0.03
        )
    assert len(replayed.execute_step.captured_graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("pattern", "half"), [("window", True), ("reformer", False)])
def test_compiled_training_matches_eager(pattern, half):
    """The compiler traces flash's sliding window and Reformer's hashing."""
    options = "arch=prefix", f"pattern={pattern}", "size.depth=2"
    eager, compiled = (small.build_model(*options, device="cuda", half=half) for _ in range(2))
    torch.compiler.reset()
    compiled.decoder.compile_blocks()
    assert (
        compute_relative_error(*(compute_gpu_gradients(m, 0, half) for m in (compiled, eager)))
        < 0.05
    )


@pytest.mark.gpu
@pytest.mark.parametrize("pattern", PATTERNS)
@torch.no_grad()
def test_cuda_graph_decoding_matches_eager(pattern):
    arch = "enc-dec" if pattern == "linformer" else "prefix"
    model = small.build_model(f"arch={arch}", f"pattern={pattern}", device="cuda").eval()
    batch, generator = Batch.from_examples(make_examples()), torch.Generator().manual_seed(0)
    replayed, eager = create_model_steps(model, batch, 2, 30), CachedSteps(model, batch, 2, 30)
    assert not isinstance(replayed, CachedSteps)
    for _ in range(30):
        tokens, parents = (torch.randint(n, (5, 2), generator=generator).cuda() for n in (9, 2))
        assert compute_relative_error(replayed(tokens), eager(tokens)) < 1e-4
        replayed.reorder(parents), eager.reorder(parents)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("pattern=linformer arch=decoder-only", "would see later tokens.*arch=enc-dec"),
        ("pattern=linformer arch=prefix", "would see later tokens"),
        ("pattern=linformer arch.shared=true", "without arch.shared"),
        ("pattern=linformer position=alibi", "bias by distance.*position=learned"),
        ("pattern=linformer pattern.rank=600", "pattern.rank=600 must be .* at most 512"),
        ("pattern=reformer size.kv_heads=1", "size.kv_heads=null"),
        ("pattern=reformer pattern.buckets=7", "must be even"),
        ("pattern=reformer attention=flex", "attention=flex"),
        ("pattern=window pattern.window=0", "pattern.window=0 must be at least 1"),
        ("pattern=longformer pattern.global_tokens=-1", "at least 0"),
    ],
)
def test_unsupported_pattern_config_raises_at_startup(overrides, reason):
    with pytest.raises(InvalidInputError, match=reason):
        Recipe(small.compose_config(*small.RUN, *overrides.split())).build_design()


def test_linformer_rejects_overlong_source_in_corpus_and_forward():
    settings = "pattern=linformer", "pattern.max_length=16", "pattern.rank=4"
    with pytest.raises(InvalidInputError, match=r"Train with pattern.max_length=20"):
        _ = Recipe(small.compose_config(*small.RUN, *settings, "data.train_lengths=20")).corpus
    with pytest.raises(InvalidInputError, match="21 tokens is longer"):
        small.build_model(*settings)(Batch.from_examples(make_examples()))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_auto_selects_flash_on_gpu_only_for_supported_patterns(pattern):
    def resolve_kernel_name(kernel):
        design = build.design(
            small.compose_config(f"pattern={pattern}", f"attention={kernel}"), 10, 0
        )
        return build.select_training_kernel(design, "cuda", half=True).kernel.name

    is_supported = pattern in ("window", "linformer")
    assert resolve_kernel_name("auto") == ("flash" if is_supported else "sdpa")
    if not is_supported:
        with pytest.raises(InvalidInputError, match="flash cannot express this pattern"):
            resolve_kernel_name("flash")
