import copy
import json

import pytest
import small
import torch
from torch.utils.flop_counter import FlopCounterMode

import archlab
from archlab import build
from archlab.batch import Batch
from archlab.config.composition import compose
from archlab.decoding.decoder import Decoder
from archlab.decoding.search import Greedy
from archlab.deploy import importance
from archlab.deploy.method import SourceRun
from archlab.deploy.pruning import (
    Prune,
    count_heads_and_neurons,
    has_elementwise_neurons,
    select_kept_units,
)
from archlab.errors import ExecutionError, InvalidInputError
from archlab.model import pruned
from archlab.model.attention import Attention
from archlab.model.ffn import Relu
from archlab.model.weights import count_parameters, get_weights, set_weights
from archlab.training.callback import TrainingCallback
from archlab.training.job import Job
from archlab.training.run import run_job

PAIRS = small.make_examples()
BATCH = Batch.from_examples(PAIRS)
VARIANTS = [
    (),
    ("position=alibi", "ffn=swiglu", "model.bias=true"),
    ("position=relative", "size.heads=8", "size.kv_heads=4", "model.qk_norm=true"),
    ("size.kv_heads=2", "size.head_width=6", "norm=post", "pattern=window", "ffn=geglu"),
    ("ffn=moe", "ffn.every=2", "ffn.top=2", "ffn.expert=swiglu", "size.ffn=44"),
    ("stack=universal", "position=alibi"),
    ("stack=reversible", "position=relative"),
]
CASES = [(f"arch={arch}", *variant) for arch in small.ARCHS for variant in VARIANTS]
CASES += [("arch=enc-dec", "arch.shared=true", "position=relative")]


def build_unpruned_model(*overrides):
    overrides = "size.heads=4", "attention=reference", *overrides
    activating_overrides = [
        setting for o in overrides for setting in small.SMALL_OPTION_OVERRIDES.get(o, ())
    ]
    config = small.compose_config(*small.SIZE, *activating_overrides, *overrides)
    return config, small.build_model(*overrides, dtype=torch.float64).eval()


def rebuild_model(config, model):
    """Build a new model from only `config` and the weights of `model`."""
    built = build.build_architecture(config, build.design(config, small.VOCABULARY, 0)).double()
    set_weights(built, get_weights(model))
    return built.eval()


def mask_pruned_units(model, pruned_model):
    """Return a copy of `model` with zero output weights for each unit that `pruned_model` lacks."""
    model = copy.deepcopy(model)
    for name, sublayer in pruned.find_sublayers(model).items():
        pruned_outputs = importance.get_output_projections(pruned_model.get_submodule(name))
        for output, pruned_output in zip(
            importance.get_output_projections(sublayer), pruned_outputs, strict=True
        ):
            output.weight.data *= torch.isin(output.weight[0], pruned_output.weight[0])
    return model


@pytest.mark.parametrize("overrides", CASES, ids=" ".join)
def test_pruned_model_matches_masked_original(overrides):
    config, original = build_unpruned_model(*overrides)
    model = copy.deepcopy(original)
    model = rebuild_model(Prune().prune_model(model, config, [BATCH]), model)
    for unit_type, count in count_heads_and_neurons(original).items():
        assert 0.45 * count < count_heads_and_neurons(model)[unit_type] <= 0.7 * count
    expected = mask_pruned_units(original, model)
    logits = [torch.cat(small.compute_logits(m, PAIRS)) for m in (model, expected, original)]
    assert (
        small.compute_relative_error(logits[0], logits[1])
        < 1e-6
        < 0.01
        < small.compute_relative_error(logits[0], logits[2])
    )
    prompts, limits = [(source, []) for source, _ in PAIRS], [4] * len(PAIRS)
    actual_tokens, expected_tokens = (
        Decoder(m, Greedy(), None).generate(prompts, limits, range(len(PAIRS)))
        for m in (model, expected)
    )
    assert actual_tokens == expected_tokens


@pytest.mark.parametrize("by", ["gradient", "magnitude"])
def test_repeated_pruning_tracks_original_head_indices(by):
    config, original = build_unpruned_model("position=alibi")
    model = copy.deepcopy(original)
    for _ in range(2):
        config = Prune(by=by).prune_model(model, config, [BATCH])
        model = rebuild_model(config, model)
    assert count_heads_and_neurons(model)["heads"] == 11  # of 24, and then of 16
    logits = [
        torch.cat(small.compute_logits(m, PAIRS))
        for m in (model, mask_pruned_units(original, model))
    ]
    assert small.compute_relative_error(*logits) < 1e-6


@pytest.mark.parametrize("by", ["gradient", "magnitude"])
@pytest.mark.parametrize("ffn", ["relu", "swiglu"])
def test_near_zero_units_are_pruned_first(by, ffn):
    config, model = build_unpruned_model(f"ffn={ffn}", "size.ffn=32")
    for n, sublayer in enumerate(pruned.find_sublayers(model).values()):
        is_attention = isinstance(sublayer, Attention)
        weights = (
            importance.get_input_weights(sublayer)[0][n % 4]
            if is_attention
            else sublayer.down.weight[:, 1::4]
        )
        weights.data *= 1e-9
    expected = torch.cat(small.compute_logits(model, PAIRS))
    model = rebuild_model(Prune(0.25, 0.25, by).prune_model(model, config, [BATCH]), model)
    assert count_heads_and_neurons(model) == {"heads": 18, "neurons": 96}
    assert (
        small.compute_relative_error(torch.cat(small.compute_logits(model, PAIRS)), expected) < 1e-6
    )


@pytest.mark.parametrize("overrides", VARIANTS[:3], ids=" ".join)
@pytest.mark.parametrize("arch", ["enc-dec", "prefix"])
def test_pruned_flops_match_flop_counter(arch, overrides):
    config, model = build_unpruned_model(f"arch={arch}", *overrides)
    model = rebuild_model(Prune().prune_model(model, config, [BATCH]), model)
    batch = Batch.from_examples(PAIRS[-1:])
    with FlopCounterMode(display=False) as counter:
        model.compute_hidden_states(batch)
    assert counter.get_total_flops() == model.flops(
        batch.source_lengths, batch.target_lengths, False
    )


def test_pruning_experts_reduces_inactive_parameters():
    config, model = build_unpruned_model("arch=prefix", "ffn=moe")
    model = rebuild_model(Prune(0, 0.5).prune_model(model, config, [BATCH]), model)
    counts = count_parameters(model)
    assert counts["parameters"] - counts["active_parameters"] == 3 * 4 * 2 * 32 * 64


def test_selection_is_global_and_keeps_one_head_per_sublayer():
    scores = {"a": torch.tensor([[2.0, 3, 1]]), "b": torch.tensor([[9.0, 4, 8]])}
    kept = select_kept_units(scores, "heads", 0.5)
    assert {name: units.tolist() for name, units in kept.items()} == {"a": [[1]], "b": [[0, 2]]}


@pytest.mark.parametrize(
    ("overrides", "keys", "message"),
    [
        (("pattern=reformer",), {}, "heads of pattern=reformer .* method.heads=0"),
        (("pattern=linformer",), {}, "heads of pattern=linformer"),
        (("arch=decoder-only", "memory=xl"), {}, "heads of memory=xl"),
        (("arch=decoder-only", "memory=xl"), {"steps": 1}, "Set method.distill=false"),
        (("size.kv_heads=1",), {}, "method.heads=0.3 must be at most 0.0"),
        ((), {"heads": 0.8}, "must be at most 0.75"),
        (("size.ffn=16",), {"neurons": 0.6}, "must be at most 0.5"),
    ],
)
def test_unprunable_config_is_named_in_error(overrides, keys, message):
    config = small.compose_config(*overrides)
    with pytest.raises(InvalidInputError, match=message):
        Prune(**keys).check_config(config)
    Prune(heads=0).check_config(config)


def test_softmax_activation_is_not_elementwise():
    class Competing(Relu):
        def activate(self, h):
            return h.softmax(-1)

    assert not has_elementwise_neurons(Competing(small.build_model().design))


@pytest.mark.parametrize(
    "entry",
    [
        "text",
        {"sublayer": "decoder.blocks.9.sublayers.0", "heads": [0]},
        *({"sublayer": "decoder.blocks.0.sublayers.0", "heads": h} for h in ([], [4], [1, 1], 2)),
        *({"sublayer": "decoder.blocks.0.sublayers.2", "neurons": n} for n in (0, 513, "8")),
    ],
)
def test_invalid_pruned_entry_is_rejected(entry):
    config = small.compose_config()
    config["model"]["pruned"] = [entry]
    with pytest.raises(InvalidInputError, match=r"model\.pruned has"):
        build.build_meta_model(config, 1)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    small.train_run(directory, "size.heads=4", "position=relative", "trainer.max_steps=30")
    return SourceRun(directory, "cpu")


def test_interrupted_recovery_resumes_exactly(original, tmp_path, monkeypatch):
    method, save = Prune(0.5, 0.5, steps=8, lr=0.01), TrainingCallback.save_checkpoint
    original.config["checkpoint"]["every_steps"] = 3
    uninterrupted = method(original, tmp_path / "unbroken")
    result = json.loads((uninterrupted.recovery / "result.json").read_text())
    assert (result["steps"], result["teacher"]["name"]) == (8, str(original.directory))
    assert result["val"]["nll"] < uninterrupted.result_fields["before_recovery"]["val"]["nll"]
    assert uninterrupted.result_fields["units"] == {"heads": 6, "neurons": 64}
    assert uninterrupted.config | {"model": None} == original.config | {"model": None}

    def save_and_interrupt(callback):
        save(callback)
        raise ExecutionError("Stopped.", "interrupted")

    with monkeypatch.context() as patch, pytest.raises(ExecutionError):
        patch.setattr(TrainingCallback, "save_checkpoint", save_and_interrupt)
        method(original, tmp_path / "broken")
    resumed = method(original, tmp_path / "broken")
    assert json.loads((resumed.recovery / "result.json").read_text())["resumed_from_step"] == 3
    torch.testing.assert_close(resumed.weights, uninterrupted.weights, rtol=0, atol=0)


def test_diverged_recovery_error_names_method_lr(original, tmp_path):
    with pytest.raises(ExecutionError, match=r"Lower method\.lr"):
        Prune(by="magnitude", steps=2, lr=1e30)(original, tmp_path)


def test_pruned_run_loads_and_initialises_training(original, tmp_path):
    compressed = Prune(by="magnitude")(original, tmp_path)
    directory = original.write_variant(tmp_path / "run", compressed.config, compressed.weights)
    assert (
        count_heads_and_neurons(archlab.load(directory).model)
        == compressed.result_fields["units"]
        != compressed.result_fields["units_before"]
    )
    task = [o for o in small.RUN if not o.startswith("size.")]
    config = compose([*task, f"init={directory}", "trainer.max_steps=1"])
    result = run_job(Job(config, tmp_path / "more", "more"))
    assert result["parameters"] == sum(w.numel() for w in compressed.weights.values())
    assert result["parameters"] < original.result["parameters"]
