"""FLOP counts of a user's modules, against torch's counter on the whole model."""

from dataclasses import dataclass

import pytest
import small
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from archlab import build
from archlab.batch import Batch
from archlab.errors import ExecutionError, InvalidInputError
from archlab.model import flops
from archlab.model.architectures import EncoderDecoder
from archlab.model.attention import CrossAttention, SelfAttention
from archlab.model.experts import Experts
from archlab.model.ffn import Relu
from archlab.model.memory.xl import Recurrent, Xl
from archlab.model.norm import PreNorm
from archlab.model.patterns.linformer import Linformer, LowRankAttention
from archlab.model.patterns.pattern import Pattern
from archlab.model.position import Position
from archlab.model.stack import Stack
from archlab.model.sublayer import TokenCounts
from archlab.studies.checks import cost, preflight, probes
from archlab.training.recipe import Recipe

WIDTH = 32
EXAMPLES = small.make_examples(((5, 4), (2, 7), (21, 2)))


class ExtraMatrix:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.extra = nn.Linear(WIDTH, WIDTH)


class OnInputs(ExtraMatrix, SelfAttention):
    def forward(self, x, view):
        return super().forward(self.extra(x), view)


class OnOutputs(ExtraMatrix, SelfAttention):
    def forward(self, x, view):
        return self.extra(super().forward(x, view))


class IgnoresFirst(ExtraMatrix, SelfAttention):
    """Valid only in stacks whose every token has an output."""

    def forward(self, x, view):
        return super().forward(x, view) * self.extra(x)


class PerHeadParameter(SelfAttention):
    def __init__(self, design):
        super().__init__(design)
        self.mixing = nn.Parameter(torch.eye(design.size.head_dim))

    def split_heads(self, x):
        return super().split_heads(x) @ self.mixing


class AttendsTwice(SelfAttention):
    def forward(self, x, view):
        return super().forward(x, view) - super().forward(x.flip(1), view)


class ReplacedProjection(SelfAttention):
    def __init__(self, design):
        super().__init__(design)
        self.qkv = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 3 * WIDTH))


class FrozenMatrix(OnInputs):
    def __init__(self, design):
        super().__init__(design)
        self.extra.requires_grad_(False)


class Declared(OnInputs):
    def flops(self, load):
        return super().flops(load) + 2 * load.tokens * WIDTH**2


class ExtendsDeclared(Declared):
    def forward(self, x, view):
        return self.extra(super().forward(x, view))


class InsidePackage(OnInputs):
    __module__ = "archlab.model.variant"


class Misdeclared(OnInputs):
    def flops(self, load):
        return super().flops(load)


class OnEncoderStates(ExtraMatrix, CrossAttention):
    def forward(self, x, view):
        return super().forward(
            x,
            type(view)(
                **vars(view) | {"encoder_hidden_states": self.extra(view.encoder_hidden_states)}
            ),
        )


class CrossVariant(EncoderDecoder):
    def __init__(self, design):
        super().__init__(design)
        self.decoder.blocks[0].sublayers[1] = OnEncoderStates(design)


class GatedLowRank(ExtraMatrix, LowRankAttention):
    def forward(self, x, view):
        return self.extra(super().forward(x, view))


@dataclass(frozen=True)
class GatedLinformer(Linformer):
    attention = GatedLowRank


class AppliedTwice(Relu):
    def forward(self, x, view):
        return super().forward(super().forward(x, view), view)


class WithLookupTable(Relu):
    def __init__(self, design):
        super().__init__(design)
        self.table = nn.Parameter(torch.ones(100, WIDTH))

    def forward(self, x, view):
        return super().forward(x + self.table[0], view)


class SharedExpert(Experts):
    def __init__(self, design):
        super().__init__(design, experts=4, top=2, every=1, capacity=0.5)
        self.shared = Relu(design)

    def forward(self, x, view):
        return super().forward(x, view) + self.shared(x, view)


class ReportsSkippedTokens(Relu):
    steady = False

    def forward(self, x, view):
        active = x[:, 0] > 0
        view.ledger.work(-self.flops(TokenCounts(0, int((~active).sum()), 0)))
        return x.index_put((active,), super().forward(x[active], view))


class GatedResidual(ExtraMatrix, PreNorm):
    def forward(self, x, sublayer):
        return super().forward(x, lambda y: self.extra(sublayer(y)))


class ProjectedPosition(ExtraMatrix, Position):
    def __init__(self, design, causal):
        super().__init__(design, causal)

    def embed(self, x, position):
        return self.extra(x)


class UncountedStack(Stack):
    def __init__(self, design, depth, causal, cross=False):
        super().__init__(design, depth, causal, cross)
        self.extra = nn.Linear(WIDTH, WIDTH)

    def through(self, x, route, memory):
        return super().through(self.extra(x), route, memory)


class Bilinear(Relu):
    def __init__(self, design):
        super().__init__(design)
        self.bilinear = nn.Bilinear(WIDTH, WIDTH, WIDTH)

    def forward(self, x, view):
        return super().forward(self.bilinear(x, x), view)


class AttendsToSlots(Relu):
    def forward(self, x, view):
        slots = self.up.weight[None, None]
        return x + F.scaled_dot_product_attention(x[None, None], slots, slots)[0, 0]


class Quadratic(Relu):
    def forward(self, x, view):
        return super().forward(x @ x.T @ x, view)


class NeedsCustomView(SelfAttention):
    def forward(self, x, view):
        return super().forward(x + view.first_values, view)


class NeedsCustomViewAndMatrix(ExtraMatrix, NeedsCustomView):
    pass


@dataclass(frozen=True)
class SelectsAttention(Pattern):
    name: str = ""

    @property
    def attention(self):
        return globals()[self.name]


def create_config(group, variant, *overrides):
    config = small.compose_config(*small.RUN, *small.SIZE, "attention=reference", *overrides)
    if issubclass(variant, SelfAttention):
        group_config = {"_target_": f"{__name__}.SelectsAttention", "name": variant.__name__}
    else:
        group_config = {"_target_": f"{__name__}.{variant.__name__}"}
    return config | {group: group_config}


def create_model(config):
    return build.model(config, build.design(config, small.VOCABULARY, 0))


def count_flops(model):
    batch = Batch.from_examples(EXAMPLES)
    return model.count_training_flops(batch.source_lengths, batch.target_lengths)


@pytest.mark.parametrize(
    ("group", "variant", "overrides"),
    [
        ("pattern", OnInputs, "arch=prefix"),
        ("pattern", OnOutputs, "arch=prefix"),
        ("pattern", OnInputs, "arch=enc-dec arch.shared=true"),
        ("pattern", OnOutputs, "arch=decoder-only stack=reversible"),
        ("pattern", IgnoresFirst, "arch=enc-dec"),
        ("pattern", PerHeadParameter, "arch=prefix size.kv_heads=1"),
        ("pattern", AttendsTwice, "arch=prefix"),
        ("pattern", ReplacedProjection, "arch=prefix"),
        ("pattern", FrozenMatrix, "arch=prefix"),
        ("pattern", Declared, "arch=prefix"),
        ("pattern", ExtendsDeclared, "arch=prefix"),
        ("pattern", InsidePackage, "arch=prefix"),
        ("pattern", GatedLinformer, "arch=enc-dec"),
        ("arch", CrossVariant, ""),
        ("ffn", AppliedTwice, "arch=prefix stack=universal"),
        ("ffn", WithLookupTable, "arch=prefix"),
        ("ffn", SharedExpert, "arch=prefix"),
        ("ffn", ReportsSkippedTokens, "arch=prefix"),
        ("norm", GatedResidual, "arch=prefix"),
        ("position", ProjectedPosition, "arch=enc-dec"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_count_equals_flop_counter(group, variant, overrides):
    config = create_config(group, variant, *overrides.split())
    model, reported = create_model(config).eval(), 0
    with FlopCounterMode(display=False) as counter:
        for example in EXAMPLES:
            model(Batch.from_examples([example]))[0].backward()
            reported += 3 * model.auxiliary_outputs.flops
    assert count_flops(model) + reported == pytest.approx(counter.get_total_flops(), abs=6)
    assert count_flops(build.build_meta_model(config, small.VOCABULARY)) == count_flops(model)


def test_memory_recall_includes_extra_matrix():
    class Projected(ExtraMatrix, Recurrent):
        def apply_attention(self, x, view):
            return super().apply_attention(self.extra(x), view)

    config = small.compose_config(*small.SIZE, "arch=decoder-only", "memory=xl", "position=rope")
    model = create_model(config)
    arguments = model.decoder, torch.tensor([5]), torch.tensor([3])
    baseline = Xl().count_flops(*arguments)
    model.decoder.blocks[0].sublayers[0] = Projected(model.design, 256)
    flops.calibrate_flops(model)
    assert Xl().count_flops(*arguments) - baseline == 2 * 5 * WIDTH**2


def test_depthwise_convolution_counts_three_forward_passes():
    x, weight = torch.ones(1, 8, 10, requires_grad=True), torch.ones(8, 1, 3, requires_grad=True)
    with flops.count_flops() as counter:
        F.conv1d(x, weight, groups=8).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 8 * weight.numel()


def test_measurement_preserves_random_state_and_gradients():
    model = create_model(small.compose_config(*small.SIZE))
    model.decoder.blocks[0].sublayers[-1] = sublayer = SharedExpert(model.design)
    state = torch.get_rng_state()
    flops.calibrate_flops(model)
    assert isinstance(sublayer.flops, flops.FlopRates) and sublayer.training
    assert torch.get_rng_state().equal(state)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("group", "variant", "reason"),
    [("ffn", Quadratic, "not linear"), ("pattern", NeedsCustomViewAndMatrix, "first_values")],
)
def test_unmeasurable_module_builds_but_counting_raises(group, variant, reason):
    model = create_model(create_config(group, variant))
    with pytest.raises(InvalidInputError, match=f"{variant.__name__}.*{reason}.*flops"):
        count_flops(model)


def test_unmeasurable_module_without_extra_weights_keeps_formula():
    model = create_model(create_config("pattern", NeedsCustomView))
    assert count_flops(model) == count_flops(create_model(small.compose_config(*small.SIZE)))


@pytest.mark.parametrize(
    ("group", "variant", "expected"),
    [
        ("pattern", OnInputs, True),
        ("ffn", AttendsToSlots, True),
        ("pattern", Misdeclared, False),
        ("stack", UncountedStack, False),
    ],
)
def test_check_compares_count_with_measurement(group, variant, expected):
    outcome = probes.compare_flops(Recipe(create_config(group, variant)))
    assert outcome.passed is expected, outcome.message


def test_operator_without_formula_is_not_counted_as_zero():
    config = create_config("ffn", Bilinear)
    sublayer = create_model(config).decoder.blocks[0].sublayers[-1]
    assert sublayer.flops(TokenCounts(1, 1, 0)) == 2 * (WIDTH**3 + 8 * WIDTH**2)
    assert "not verified" in probes.compare_flops(Recipe(config)).message


def test_wrong_count_fails_check(monkeypatch):
    monkeypatch.setattr(cost, "SECONDS_MEASURED", 0)
    monkeypatch.setattr(probes, "OVERFIT_LOSS_RATIO", 1)
    monkeypatch.setattr(preflight, "SMALL_MODEL", [])  # `ExtraMatrix` has a fixed width
    with pytest.raises(ExecutionError, match=r"failed: flop count\."):
        preflight.run_checks(create_config("pattern", Misdeclared))


@pytest.mark.parametrize(
    "overrides",
    [
        "arch=decoder-only loss.on_source=true pattern=reformer pattern.window=3",
        "arch=prefix pattern=window pattern.window=2 stack=universal",
        "arch=enc-dec pattern=linformer ffn=moe model.head=dense",
        "arch=encoder objective=clip position=learned",
    ],
)
def test_builtin_options_use_formulas_that_pass_check(overrides):
    recipe = Recipe(small.compose_config(*small.RUN, *overrides.split()))
    assert not any("flops" in vars(module) for module in recipe.meta_model.modules())
    outcome = probes.compare_flops(recipe)
    assert outcome.passed, outcome.message
