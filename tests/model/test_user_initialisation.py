"""`model.initialisation` applies only to parameters that a constructor left at torch's default."""

import copy

import pytest
import small
import torch
from torch import nn

from archlab import build
from archlab.model.ffn import Relu
from archlab.model.weights import get_weights

PREFIX = "decoder.blocks.0.sublayers.1."


class Customised(Relu):
    def __init__(self, design):
        super().__init__(design)
        self.linear, self.table = nn.Linear(32, 32), nn.Embedding(32, 32)
        self.customise()

    def customise(self):
        pass


class CustomResetLinear(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.constant_(self.weight, 2)


@pytest.fixture
def create_weights(monkeypatch):
    def create_weights(customise, *overrides, earlier_weights=None):
        monkeypatch.setattr(Customised, "customise", customise)
        config = small.compose_config(
            *small.SIZE, "arch=prefix", "model.initialisation=normal", *overrides
        )
        config["ffn"] = {"_target_": f"{__name__}.Customised"}
        design = build.design(config, small.VOCABULARY, 0)
        torch.manual_seed(0)
        if earlier_weights:
            return get_weights(build.build_from_weights(config, design, earlier_weights))
        return get_weights(build.model(config, design))

    return create_weights


def create_parameter(*shape):
    return nn.Parameter(torch.full(shape, 2.0))


CUSTOMISATIONS = {
    "nn.init": ("linear.weight", lambda m: nn.init.constant_(m.linear.weight, 2)),
    "bias only": ("linear.bias", lambda m: nn.init.constant_(m.linear.bias, 2)),
    "embedding": ("table.weight", lambda m: nn.init.constant_(m.table.weight, 2)),
    "inherited layer": ("down.weight", lambda m: nn.init.constant_(m.down.weight, 2)),
    "data in place": ("linear.weight", lambda m: m.linear.weight.data.fill_(2)),
    "detached in place": ("linear.weight", lambda m: m.linear.weight.detach().mul_(0).add_(2)),
    "numpy": ("linear.weight", lambda m: m.linear.weight.detach().numpy().fill(2)),
    "data assigned": ("linear.bias", lambda m: setattr(m.linear.bias, "data", torch.ones(32) * 2)),
    "new parameter": ("linear.bias", lambda m: setattr(m.linear, "bias", create_parameter(32))),
    "from_pretrained": (
        "table.weight",
        lambda m: setattr(m, "table", nn.Embedding.from_pretrained(create_parameter(32, 32))),
    ),
}


@pytest.mark.parametrize(("name", "customise"), CUSTOMISATIONS.values(), ids=CUSTOMISATIONS)
def test_custom_values_are_kept_and_other_weights_are_unaffected(create_weights, name, customise):
    actual, baseline = create_weights(customise), create_weights(lambda m: None)
    assert (actual[PREFIX + name] == 2).all()
    assert all(actual[key].equal(baseline[key]) for key in baseline if not key.endswith(name))


def test_overridden_reset_parameters_is_kept(create_weights):
    weights = create_weights(lambda m: setattr(m, "linear", CustomResetLinear(32, 32)))
    assert (weights[f"{PREFIX}linear.weight"] == 2).all()
    assert not weights[f"{PREFIX}linear.bias"].any()


def test_copied_values_stay_equal(create_weights):
    weights = create_weights(lambda m: m.table.weight.data.copy_(m.linear.weight))
    assert weights[f"{PREFIX}table.weight"].equal(weights[f"{PREFIX}linear.weight"])


@pytest.mark.parametrize(
    "customise",
    [
        lambda m: None,
        lambda m: setattr(m, "linear", copy.deepcopy(m.linear)),
        lambda m: setattr(m.table, "weight", m.linear.weight),
        lambda m: m.linear.double(),
    ],
    ids=["untouched", "deep copy", "tied", "cast"],
)
def test_scheme_overwrites_default_values(create_weights, customise):
    weights = create_weights(customise)
    assert float(weights[f"{PREFIX}linear.weight"].std()) == pytest.approx(0.02, rel=0.1)
    assert not weights[f"{PREFIX}linear.bias"].any()


def test_padding_row_stays_zero(create_weights):
    weights = create_weights(lambda m: setattr(m, "table", nn.Embedding(32, 32, padding_idx=1)))
    assert weights[f"{PREFIX}table.weight"].any(1).tolist() == [i != 1 for i in range(32)]


def test_new_target_stack_keeps_custom_values(create_weights):
    customise, encoder = CUSTOMISATIONS["bias only"][1], ("arch=encoder", "vision=vit")
    earlier = create_weights(customise, *encoder, "objective=moco")
    weights = create_weights(customise, *encoder, "objective=clip", earlier_weights=earlier)
    assert (weights["target_stack.blocks.0.sublayers.1.linear.bias"] == 2).all()


def test_failing_constructor_restores_torch(create_weights):
    originals = nn.Linear.reset_parameters, nn.Embedding.reset_parameters
    with pytest.raises(ZeroDivisionError):
        create_weights(lambda m: 1 / 0)
    assert (nn.Linear.reset_parameters, nn.Embedding.reset_parameters) == originals
