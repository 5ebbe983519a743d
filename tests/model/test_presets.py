"""Presets, and the features that they use: special tokens, heads and the encoder."""

from dataclasses import replace

import pytest
import small
import torch
from torch.utils.flop_counter import FlopCounterMode

from archlab import build
from archlab.batch import Batch
from archlab.config.composition import compose
from archlab.model.special_tokens import SpecialTokenTemplate
from archlab.model.transformer import pad_batch
from archlab.training.recipe import Recipe

BASE = "size.width=768 size.depth=12 size.heads=12"


@pytest.mark.parametrize(
    ("overrides", "vocabulary", "parameters"),
    [
        # torch.nn.Transformer's 44,140,544, without its two final norms
        ("transformer size=base", 37_000, 44_140_544 - 2 * 1024 + 37_000 * 512),
        (f"gpt2 {BASE} position.max_length=1024", 50_257, 124_439_808),
        ("llama size.width=4096 size.depth=32 size.heads=32 size.ffn=11008", 32_000, 6_738_415_616),
        ("t5 size=base", 32_128, 60_506_624),
        # The published counts, without two unused positions per stack, or two segment embeddings.
        (f"bart {BASE} position.max_length=1024", 50_265, 139_420_416 - 4 * 768),
        (f"bert {BASE}", 30_522, 109_514_298 - 2 * 768),
    ],
)
def test_preset_matches_published_parameter_count(overrides, vocabulary, parameters):
    model = build.build_meta_model(compose(f"preset={overrides}".split()), vocabulary)
    assert sum(p.numel() for p in model.parameters()) == parameters


def test_overrides_take_precedence_over_preset():
    overrides = "preset=llama position=alibi norm=post arch=prefix model.bias=true"
    config = Recipe(compose(overrides.split())).config
    choices = [config["choices"][group] for group in ("position", "norm", "arch", "ffn")]
    assert choices == ["alibi", "post", "prefix", "swiglu"]
    assert (config["norm"]["kind"], config["model"]["bias"]) == ("rms", True)


@pytest.mark.parametrize(
    ("markers", "source", "target", "first"),
    [
        (SpecialTokenTemplate(), [5, 6, 9], [7, 8, 4], [0, 0, 0]),
        (
            SpecialTokenTemplate([1], [2], [2, 1]),
            [1, 5, 6, 2, 1, 2, 1, 9, 2],
            [1, 7, 1, 8, 4, 1],
            [2, 2, 2],
        ),
        (SpecialTokenTemplate(start=[]), [5], [7, 8, 4], [6, 0, 9]),
        (SpecialTokenTemplate([1], start=[]), [1, 5, 1], [7, 8, 4], [6, 1, 9]),
    ],
)
def test_template_adds_special_tokens(markers, source, target, first):
    batch = Batch.from_examples([([5, 6], [7]), ([], [8, 4]), ([9], [])])
    wrapped, first_tokens = markers(batch, bos=0)
    assert [x.tolist() for x in (wrapped.source, wrapped.target, first_tokens)] == [
        source,
        target,
        first,
    ]
    lengths = markers.compute_lengths(batch.source_lengths, batch.target_lengths)
    assert all(map(torch.equal, lengths, (wrapped.source_lengths, wrapped.target_lengths)))


def build_masked_batch(pairs):
    """Return a batch in which target token i is predicted at source index i."""
    batch = Batch.from_examples(pairs)
    return replace(
        batch, prediction_indices=torch.cat([torch.arange(len(target)) for _, target in pairs])
    )


@pytest.mark.parametrize(
    "overrides",
    [
        "arch=enc-dec tokens.before=[1] tokens.after=[2] tokens.start=[2,1] model.head=scaled",
        "arch=prefix tokens.start=[] size.head_width=6",
        "arch=encoder tokens.before=[1] tokens.after=[2] model.head=dense",
    ],
)
def test_padding_preserves_loss_and_flops_match_torch_counter(overrides, monkeypatch):
    model = small.build_model(*overrides.split(), "attention=reference")
    pairs = small.make_examples([(40, 30), (9, 2), (33, 22)])
    batch = build_masked_batch(pairs)
    with FlopCounterMode(display=False) as counter:
        unbatched = [model(build_masked_batch([pair])) for pair in pairs]
        sum(loss for loss, _ in unbatched).backward()
    counted = model.count_training_flops(batch.source_lengths, batch.target_lengths)
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.001)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: True)
    inputs = model.prepare_inputs(batch)
    monkeypatch.undo()
    assert inputs.target_count >= len(pad_batch(batch).target) > len(batch.target)
    loss, nll = model.compute_loss(inputs, 0.0)
    nll = model.design.markers.select_target_outputs(nll, batch.target_lengths)
    assert (
        small.compute_relative_error(nll, torch.cat([example_nll for _, example_nll in unbatched]))
        < 1e-5
    )
    assert small.compute_relative_error(loss, nll.sum()) < 1e-5


@torch.no_grad()
def test_encoder_depends_on_full_source_and_not_on_target():
    model = small.build_model("arch=encoder")
    pairs = ([2, 3, 4], [5, 6]), ([2, 3, 4], [7, 8]), ([2, 3, 9], [5, 6])
    baseline, other_target, other_source = (
        model.compute_hidden_states(build_masked_batch([pair])) for pair in pairs
    )
    assert torch.equal(baseline, other_target)
    assert small.compute_relative_error(other_source[0], baseline[0]) > 1e-3
