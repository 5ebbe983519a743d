import sys

import numpy as np
import pytest
import small
import torch

from archlab import check
from archlab.batch import Batch
from archlab.config.composition import compose
from archlab.data.tokenizer import Bpe
from archlab.model.architectures import DecoderOnly
from archlab.model.ffn import Relu
from archlab.model.layout import Layout
from archlab.model.position import Position
from archlab.studies.checks import attention, preflight, probes
from archlab.studies.checks.audit import audit_corpus
from archlab.training.recipe import Recipe


class LookaheadDecoder(DecoderOnly):
    """Every other target token attends to the next."""

    def target_layout(self, segment, index, source_length):
        return Layout(segment, index, source_length + index // 2)


class NonCausalSourceDecoder(DecoderOnly):
    """Declares a causal source, but attends to it bidirectionally."""

    def build_source_layout(self, lengths):
        return Layout.from_lengths(lengths).to_bidirectional()


class BatchCentredRelu(Relu):
    """Subtracts the batch mean, as batch norm does, in training only."""

    def forward(self, x, view):
        return super().forward(x - x.mean(0) * self.training, view)


class CrossExampleRelu(Relu):
    """A causal convolution over packed tokens, which crosses example boundaries."""

    def forward(self, x, view):
        return super().forward(x + torch.cat([0 * x[:3], x[:-3]]), view)


class PackedIndexPosition(Position):
    """Embeds each token's index in the packed batch instead of its position."""

    def embed(self, x, position):
        return x + torch.arange(len(x))[:, None].sin() * x.roll(1, 1)


class ZeroEmbedding(Position):
    def embed(self, x, position):
        return 0 * x


def build_recipe(*overrides, **classes):
    config = small.compose_config(*small.RUN, *overrides)
    return Recipe(
        config | {k: {"_target_": f"{__name__}.{v.__name__}"} for k, v in classes.items()}
    )


@pytest.mark.parametrize(
    "overrides",
    [
        *([f"arch={arch}", "dropout=0.3"] for arch in small.ARCHS),
        ["arch=decoder-only", "loss.on_source=true"],
        ["arch=prefix", "position=relative", "norm=post", "trainer.precision=bf16-mixed"],
        ["arch=prefix", "pattern=bigbird", "pattern.window=2", "dropout=0.3"],
        ["pattern=linformer", "dropout=0.3"],
        ["pattern=reformer", "model.qk_norm=true", "trainer.precision=bf16-mixed", "dropout=0.3"],
    ],
    ids=" ".join,
)
def test_correct_models_pass_leak_probe(overrides):
    outcome = probes.leaks(build_recipe(*overrides))
    assert outcome.passed, outcome.message


@pytest.mark.parametrize(
    ("overrides", "classes", "cause"),
    [
        ([], {"arch": LookaheadDecoder}, "target token 1"),
        (["loss.on_source=true"], {"arch": NonCausalSourceDecoder}, "source token 2"),
        (["pattern=reformer", "pattern.buckets=2"], {"ffn": CrossExampleRelu}, "another example"),
        ([], {"ffn": BatchCentredRelu}, "In training"),
        ([], {"ffn": CrossExampleRelu}, "another example"),
        ([], {"position": PackedIndexPosition}, "index in the batch"),
    ],
)
def test_leak_probe_detects_each_leak_type(overrides, classes, cause):
    outcome = probes.leaks(build_recipe(*overrides, **classes))
    assert not outcome.passed and cause in outcome.message


def test_overfit_probe_fails_on_zero_embeddings(monkeypatch):
    monkeypatch.setattr(probes, "OVERFIT_STEPS", 100)
    assert probes.overfits(build_recipe("size.width=32", "dropout=0.9")).passed
    assert not probes.overfits(build_recipe("size.width=32", position=ZeroEmbedding)).passed


@pytest.mark.parametrize(
    ("arch", "masks"),
    [
        ("enc-dec", {"encoder": "11 11", "decoder": "100 110 111", "cross": "11 11 11"}),
        ("decoder-only", {"decoder": "10000 11000 11100 11110 11111"}),
        ("prefix", {"decoder": "11000 11000 11100 11110 11111"}),
    ],
)
def test_attention_maps_have_expected_masks_and_shifted_targets(arch, masks):
    tokenizer = Bpe().train(["a b"], running=False)
    source, target = [2, 3], [4, 5, tokenizer.eos]
    layers = attention.maps(small.build_model(f"arch={arch}"), tokenizer, (source, target))
    for layer in layers:
        assert (
            " ".join("".join(map(str, r)) for r in layer.mask.int().tolist()) == masks[layer.kind]
        )
        assert np.allclose(layer.weights.sum(-1), 1, atol=1e-5)
    assert {layer.kind for layer in layers} == masks.keys()
    assert (layers[-1].queries[-3:], layers[-1].labels[-3:]) == (
        ["<s>", "#", "$"],
        ["#", "$", "</s>"],
    )


def test_attention_maps_label_actual_input_tokens():
    tokenizer = Bpe().train(["a b"], running=False)
    model = small.build_model("arch=prefix", "position=rope-2d")
    example = [2, 20, 3, 21], [20, 4, 19, 21, 5, 19]  # two blanks, and 19 ends a span
    input_ids = model.plan_teacher_forcing(Batch.from_examples([example]))[0].ids.tolist()
    assert input_ids != [*example[0], tokenizer.bos, *example[1][:-1]]
    assert attention.maps(model, tokenizer, example)[0].queries == attention.decode_tokens(
        tokenizer, input_ids
    )


def test_show_pattern_prints_mask_and_flop_savings(capsys):
    overrides = "arch=decoder-only", "data.train_lengths=32", "pattern=longformer"
    preflight.show_pattern(build_recipe(*overrides, "pattern.window=7", "pattern.global_tokens=3"))
    stdout = capsys.readouterr().out
    assert "# . . . . . . + # + . ." in stdout and "too short" not in stdout
    preflight.show_pattern(build_recipe(*overrides))
    assert "too short for this pattern" in capsys.readouterr().out


def test_linformer_keys_are_shown_as_mixtures(capsys):
    preflight.show_example(build_recipe("pattern=linformer", "pattern.rank=9"))
    stdout = capsys.readouterr().out
    assert "9 mixtures of all" in stdout and "Not shown. pattern=linformer" in stdout


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ("arch=encoder objective=masked-lm pattern=window pattern.window=3", "encoder: encoder"),
        ("arch=prefix objective=blank-infilling position=rope-2d ffn=moe", "Active parameters"),
        (
            "arch=decoder-only objective=causal-lm memory=xl batch.consecutive=true",
            "Not shown. A memory",
        ),
        ("arch=enc-dec objective=span-corruption stack=universal", "enc-dec: cross"),
    ],
)
def test_preflight_supports_other_objectives_and_stacks(
    options, shown, tmp_path, monkeypatch, capsys
):
    words = np.random.default_rng(0).choice([*"abcdefgh"], 3000)
    (tmp_path / "text").write_text(" ".join(words))
    monkeypatch.setattr("archlab.studies.checks.cost.SECONDS_MEASURED", 0)
    monkeypatch.setattr(probes, "OVERFIT_LOSS_RATIO", 0.9)
    data = "data=text", f"data.train={tmp_path / 'text'}", "data.context=24", "batch.examples=4"
    preflight.run_checks(compose([*data, *small.SIZE, *options.split()]))
    assert shown in capsys.readouterr().out


def test_audit_counts_duplicates_overlap_and_unseen_tokens(tmp_path):
    files = {"train": "a\tb\na\tb\nc\td d\n", "val": "d\ta\n", "test": "a\tb\nc\tb\nz\tb\nb\tb\n"}
    for name, text in files.items():
        (tmp_path / f"{name}.tsv").write_text(text)
    paths = [f"data.{name}={tmp_path / name}.tsv" for name in files]
    config = small.compose_config(
        "data=table", "data.source=0", "data.target=1", "tokenizer=char", *paths
    )
    table, warnings = audit_corpus(Recipe(config).corpus)
    rows = {row[0]: row[1:] for row in table.rows}
    assert rows["Examples"] == ["3", "1", "4"]
    assert rows["Target tokens: median, 99%, most"][0] == "2, 4, 4"
    assert rows["Repeats of an earlier example"] == ["1 (33.33%)", "0", "0"]
    assert rows["Examples also in train"][1:] == ["0", "1 (25.00%)"]
    assert rows["Sources also in train"][1:] == ["0", "2 (50.00%)"]
    assert rows["Tokens never trained on"][1:] == ["0", "1 (12.50%)"]
    assert len(warnings) == 1 and "1 of the test examples" in warnings[0]


@pytest.mark.parametrize("leaky", [False, True])
def test_check_command_with_custom_architecture(leaky, tmp_path, monkeypatch, capsys):
    (tmp_path / "arch").mkdir()
    name = "LookaheadDecoder" if leaky else "DecoderOnly"
    (tmp_path / "arch/mine.yaml").write_text(f"_target_: {__name__}.{name}")
    monkeypatch.setattr("archlab.studies.checks.cost.SECONDS_MEASURED", 0)
    arguments = [*small.RUN, "size.width=32", "arch=mine", "--config-dir", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    if leaky:
        with pytest.raises(SystemExit, match="1"):
            check.main()
    else:
        check.main()
    stdout = capsys.readouterr().out
    assert f"Leak test {'FAILED' if leaky else 'passed'}" in stdout
    for fragment in (
        "mine: decoder",
        "enc-dec: cross",
        "Peak memory",
        "Overfitting one batch passed",
    ):
        assert fragment in stdout


@pytest.mark.parametrize("objective", ["clip", "moco"])
def test_preflight_probes_embedding_model_for_leaks(objective, monkeypatch, capsys):
    monkeypatch.setattr("archlab.studies.checks.cost.SECONDS_MEASURED", 0)
    config = small.compose_config(*small.RUN, "arch=encoder", f"objective={objective}")
    preflight.run_checks(config)
    assert "Leak test passed" in capsys.readouterr().out
    monkeypatch.setattr(Relu, "forward", lambda self, x, view: x.roll(1, 0))
    assert not probes.probe_embedding_leaks(Recipe(config)).passed
