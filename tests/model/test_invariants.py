"""Model invariants, for every option in conf/ with every architecture."""

import functools
import itertools

import pytest
import small
import torch
import torch.nn.functional as F
from small import compute_gradients, compute_logits, compute_relative_error, make_examples
from torch.utils.flop_counter import FlopCounterMode

from archlab import build
from archlab.batch import Batch
from archlab.config.composition import list_group_options
from archlab.decoding.beam import Beam
from archlab.decoding.search import DecodingRequest
from archlab.decoding.steps import CachedSteps
from archlab.errors import InvalidInputError
from archlab.model.patterns.pattern import Pattern
from archlab.studies.checks.probes import has_discrete_choices

MODEL_OPTIONS = [
    (),
    ("model.bias=true", "size.kv_heads=1"),
    ("model.qk_norm=true", "norm.kind=rms"),
    ("model.tie_embeddings=false", "norm.residual_scale=0.5"),
    ("size.head_width=8", "model.embedding_norm=true", "model.head=dense"),
]
AXES = [
    [(f"{g}={option}",) for option in list_group_options()[g]] for g in ("position", "norm", "ffn")
]
OPTION_COMBINATIONS = [
    sum((axis[i % len(axis)] for axis in [*AXES, MODEL_OPTIONS]), ())
    for i in range(max(map(len, [*AXES, MODEL_OPTIONS])))
]
DEFAULT_OPTIONS = {"pattern=full", "stack=plain", "memory=none"}
PATTERNS, STACKS, MEMORIES = (
    [
        f"{group}={name}"
        for name in list_group_options()[group]
        if f"{group}={name}" not in DEFAULT_OPTIONS
    ]
    for group in ("pattern", "stack", "memory")
)
VARIANTS = [
    (f"arch={arch}", *rest) for arch, rest in itertools.product(small.ARCHS, OPTION_COMBINATIONS)
] + [
    ("arch=enc-dec", "arch.shared=true"),
    ("arch=enc-dec", "arch.encoder_depth=3"),
    ("arch=prefix", "arch.restart_positions=true"),
    ("arch=decoder-only", "size.depth=1"),
]
# Combine each option with every architecture, and each pattern with every stack in one of them.
STRUCTURES = [(arch, option) for option in PATTERNS + STACKS + MEMORIES for arch in small.ARCHS] + [
    ("enc-dec" if "linformer" in pair[0] else small.ARCHS[n % len(small.ARCHS)], *pair)
    for n, pair in enumerate(itertools.product(PATTERNS, STACKS))
]
VARIANTS += [(f"arch={arch}", *options) for arch, *options in STRUCTURES]
KERNELS = [f"attention={name}" for name in list_group_options()["attention"] if name != "auto"]
BATCH = Batch.from_examples(make_examples())


@functools.cache
def get_build_error(overrides):
    try:
        build.build_meta_model(small.compose_config(*small.SIZE, *overrides), small.VOCABULARY)
    except InvalidInputError as error:
        return str(error)
    return None


@pytest.fixture(params=VARIANTS, ids=" ".join)
def variant(request):
    """Return overrides; a pattern, stack or memory also gets compatible options, round-robin."""
    overrides = request.param
    if {*overrides} & {*PATTERNS, *STACKS, *MEMORIES}:
        if reason := get_build_error(overrides):
            pytest.skip(reason)
        for option in OPTION_COMBINATIONS[VARIANTS.index(overrides) % len(OPTION_COMBINATIONS)]:
            overrides += (option,) * (not get_build_error((*overrides, option)))
    return overrides


def are_outputs_equal(model, a, b):
    """Compare bitwise, or with a tolerance if other tokens affect a token's shapes or indices."""
    if has_discrete_choices(model):
        return compute_relative_error(a, b) < 1e-5
    return torch.equal(a, b)


def build_model_with_kernel(variant, kernel, device="cpu", half=False):
    """Return the model and whether `kernel` supports training. Skip if it cannot run."""
    model = small.build_model(*variant, kernel, device=device, half=half)
    design = model.design
    if reason := design.kernel.lacks(
        build.get_kernel_requirements(design, device, half, training=False)
    ):
        pytest.skip(f"{kernel} {reason}")
    return model, not design.kernel.lacks(
        build.get_kernel_requirements(design, device, half, training=True)
    )


@functools.cache
def compute_reference_outputs(variant):
    model = small.build_model(*variant, "attention=reference")
    return torch.cat(compute_logits(model, make_examples())).detach(), compute_gradients(
        model, BATCH
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_matches_reference_and_isolates_examples(variant, kernel):
    model, can_train = build_model_with_kernel(variant, kernel)
    expected_logits, expected_gradients = compute_reference_outputs(variant)
    with torch.no_grad():
        batched = compute_logits(model, make_examples())
        assert compute_relative_error(torch.cat(batched), expected_logits) < 1e-5
        if can_train:  # skips flex, which takes 0.1 seconds per call on a CPU
            for example, expected in zip(make_examples(), batched, strict=True):
                assert compute_relative_error(compute_logits(model, [example])[0], expected) < 1e-5
    if (
        can_train
        and not compute_relative_error(compute_gradients(model, BATCH), expected_gradients) < 1e-5
    ):
        # Rounding may have flipped the sign of a ReLU's input.
        float64_reference = small.build_model(*variant, "attention=reference", dtype=torch.float64)
        assert (
            compute_relative_error(
                compute_gradients(model.double(), BATCH),
                compute_gradients(float64_reference, BATCH),
            )
            < 1e-6
        )


@pytest.mark.parametrize("position", list_group_options()["position"])
@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize("pattern", PATTERNS)
@torch.no_grad()
def test_pattern_with_position_scheme_matches_reference(pattern, arch, position):
    """Compare the default kernel and the cache with the reference, far beyond the window."""
    variant = f"arch={arch}", pattern, f"position={position}", "size.depth=2"
    if reason := get_build_error(variant):
        pytest.skip(reason)
    pairs = make_examples([(13, 7), (0, 7), (2, 7)])
    model = small.build_model(*variant).eval()
    expected = torch.stack(
        compute_logits(small.build_model(*variant, "attention=reference"), pairs)
    )
    assert compute_relative_error(torch.stack(compute_logits(model, pairs)), expected) < 1e-5
    steps = CachedSteps(model, Batch.from_examples(pairs), 1, 7)
    input_ids = torch.tensor([[0, *target[:-1]] for _, target in pairs])
    assert (
        compute_relative_error(
            torch.cat([steps(tokens) for tokens in input_ids.split(1, 1)], 1), expected
        )
        < 1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("half", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel != "attention=flex"])
def test_kernel_matches_reference_on_gpu(variant, kernel, half):
    assert_gpu_matches_reference(variant, kernel, half)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("turn", "options"), list(enumerate([*OPTION_COMBINATIONS, *zip(PATTERNS)]))
)
def test_flex_matches_reference_on_gpu(turn, options):
    """Each variant compiles separately, so architectures and precisions alternate."""
    arch = "enc-dec" if "pattern=linformer" in options else small.ARCHS[turn % len(small.ARCHS)]
    torch.compiler.reset()
    assert_gpu_matches_reference((f"arch={arch}", *options), "attention=flex", half=turn % 2 == 1)


def assert_gpu_matches_reference(variant, kernel, half):
    model, _ = build_model_with_kernel(variant, kernel, "cuda", half)
    reference = small.build_model(*variant, "attention=reference")
    batch = Batch.from_examples(
        make_examples([(5, 4), (0, 3), (200, 190), (1, 7), (140, 1), (14, 17)])
    )
    with torch.autocast("cuda", torch.bfloat16, enabled=half):
        loss, nll = model(batch)
    loss.backward()
    actual = torch.cat([p.grad.flatten() for p in model.parameters()]).cpu()
    expected = compute_gradients(reference, batch)
    # Rounding flips a few discrete choices, so only most tokens agree.
    if has_discrete_choices(model):
        expected_nll = reference(batch)[1]
        assert ((nll.cpu() - expected_nll).abs() / expected_nll.max()).median() < (
            0.06 if half else 1e-4
        )
        assert F.cosine_similarity(actual, expected, 0) > (0.5 if half else 0.99)
        return
    assert compute_relative_error(nll.cpu(), reference(batch)[1]) < (0.03 if half else 1e-4)
    assert (actual - expected).norm() / expected.norm() < (0.06 if half else 1e-4)


@torch.no_grad()
def test_outputs_are_independent_of_later_tokens_and_other_examples(variant):
    model, pairs = small.build_model(*variant), make_examples()
    before = compute_logits(model, pairs)
    pairs[4][1][3] = 1
    pairs[0][0][3:] = 1, 1
    after = compute_logits(model, pairs)
    assert all(are_outputs_equal(model, before[i], after[i]) for i in (1, 2, 3))
    assert are_outputs_equal(model, before[4][:4], after[4][:4])  # row 3 predicts token 3
    assert compute_relative_error(after[4][4], before[4][4]) > 1e-3
    assert compute_relative_error(after[0][0], before[0][0]) > 1e-3


@torch.no_grad()
def test_first_source_token_attends_to_last_unless_causal(variant):
    """The source fits any window. Several last tokens are tried, as hashing separates some."""
    model, states = small.build_model(*variant), []
    first_stack = getattr(model, "encoder", model.decoder)
    first_stack.register_forward_hook(lambda _, __, output: states.append(output[0]))
    for last_token in range(5, 10):
        model.compute_hidden_states(
            Batch.from_examples([([2, 3, last_token], [7])]), on_source=True
        )
    unchanged = all(are_outputs_equal(model, states[0], state) for state in states)
    assert unchanged == (variant[0] == "arch=decoder-only")


class UncachedSteps:
    """Decoding steps without a cache: each step recomputes every hypothesis in full."""

    def __init__(self, model, sources, beams):
        self.model, self.sources = model, sources
        self.input_ids = torch.zeros(len(sources), beams, 0, dtype=torch.long)

    def __call__(self, tokens):
        self.input_ids = torch.cat([self.input_ids, tokens[..., None].cpu()], 2)
        rows = zip(self.sources, self.input_ids.tolist(), strict=True)
        pairs = [(source, [*beam[1:], 0]) for source, beams in rows for beam in beams]
        return torch.stack([x[-1] for x in compute_logits(self.model, pairs)]).unflatten(
            0, tokens.shape
        )

    def reorder(self, parents):
        self.input_ids = self.input_ids.take_along_dim(parents[..., None].cpu(), 1)

    def keep(self, rows):
        self.input_ids, self.sources = self.input_ids[rows.cpu()], [self.sources[i] for i in rows]


class ComparingSteps:
    def __init__(self, *steps):
        self.steps, self.errors = steps, []

    def __call__(self, tokens):
        cached, recomputed = (steps(tokens) for steps in self.steps)
        self.errors.append(compute_relative_error(cached, recomputed))
        return cached

    def __getattr__(self, name):
        return lambda index: [getattr(steps, name)(index) for steps in self.steps]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_cached_decoding_matches_recomputation(variant, device):
    model = small.build_model(*variant, device=device).eval()
    limits = torch.tensor([3, 9, 6, 2, 8], device=device)
    request = DecodingRequest(0, 1, limits[:0], limits, limits.new_zeros(5, 0), [(0, 0)] * 5)
    sources = [source for source, _ in make_examples()]
    steps = ComparingSteps(CachedSteps(model, BATCH, 3, 9), UncachedSteps(model, sources, 3))
    outputs = Beam(beams=3)(steps, request)
    assert len(steps.errors) > 3
    assert max(steps.errors) < 1e-4
    assert outputs == Beam(beams=3)(UncachedSteps(model, sources, 3), request)


@pytest.mark.parametrize("on_weights", [0.0, 0.2])
def test_checkpointing_preserves_gradients_under_dropout(variant, on_weights):
    """Attention dropout determines which kernel `auto` selects."""
    results = []
    for interval in (0, 1, 2):
        dropout_overrides = "dropout=0.3", f"model.attention_dropout={on_weights}"
        model = small.build_model(
            *variant, *dropout_overrides, f"gradient_checkpointing={interval}"
        )
        torch.manual_seed(0)
        results.append(compute_gradients(model, BATCH))
    assert max(compute_relative_error(other, results[0]) for other in results[1:]) < 1e-6


def test_accumulation_preserves_gradients(variant):
    """One micro-batch is empty, and one has only an empty source."""
    model, pairs = small.build_model(*variant), make_examples()
    micro_batches = [
        Batch.from_examples(micro_batch) for micro_batch in (pairs[:2], [], pairs[2:3], pairs[3:])
    ]
    assert (
        compute_relative_error(
            compute_gradients(model, *micro_batches), compute_gradients(model, BATCH)
        )
        < 1e-5
    )
    for micro_batch in micro_batches:
        # Every parameter has a gradient.
        assert compute_gradients(model, micro_batch).isfinite().all()


def test_flops_match_torch_counter(variant, monkeypatch):
    """The reference kernel also computes the scores that a pattern masks."""
    model, correction = small.build_model(*variant, "attention=reference").eval(), 0
    if model.design.pattern.mask != "rule":
        monkeypatch.setattr(type(model.design.pattern), "count_pairs", Pattern.count_pairs)
    with FlopCounterMode(display=False) as counter:
        for example in make_examples():
            compute_gradients(model, Batch.from_examples([example]))
            correction += 3 * float(model.auxiliary_outputs.flops)
    counted = model.count_training_flops(BATCH.source_lengths, BATCH.target_lengths) + correction
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.001)
