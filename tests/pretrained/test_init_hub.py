"""Compare models loaded by init=hf:NAME with `transformers`."""

import json
import shutil
import sys

import hub
import pytest
import safetensors.torch
import small
import torch
from hub import transformers

import archlab
from archlab.batch import Batch
from archlab.config.composition import compose
from archlab.errors import InvalidInputError
from archlab.training.job import Job
from archlab.training.recipe import Recipe
from archlab.training.run import run_job

ENCODERS = [kind for kind in hub.MODEL_SPECS if kind.startswith("bert")]
GENERATORS = [kind for kind in hub.MODEL_SPECS if kind not in ENCODERS]
TASK_OVERRIDES = [o for o in small.RUN if not o.startswith("size.")]
SENTENCES = [
    "translate English to German: The house is wonderful.",
    "The capital of France is",
    "Question: Why do birds fly south in the autumn? Answer:",
    "summarize: After three days of rain, the river rose by 2.5 m and closed the naïve café.",
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    cache = {}

    def save_cached(kind):
        if kind not in cache:
            directory = tmp_path_factory.mktemp(kind)
            cache[kind] = directory, *hub.save_model(kind, directory)
        return cache[kind]

    return save_cached


def compare_generators(predictor, reference, tokenizer, texts, max_length):
    """Assert equal logits, scores and outputs, and return the logits' maximum relative error."""
    sources, reference_ids = predictor.encode(texts), tokenizer(texts).input_ids
    pairs = list(zip(sources, reversed(sources), strict=True))
    expected = [
        hub.compute_logits(reference, s, t) for s, (_, t) in zip(reference_ids, pairs, strict=True)
    ]
    with torch.no_grad():
        error = small.compute_relative_error(
            torch.cat(small.compute_logits(predictor.model, pairs)), torch.cat(expected)
        )
    assert error < 1e-4
    targets_with_eos = [[*target, predictor.tokenizer.eos] for _, target in pairs]
    scores = [
        hub.compute_log_probability(reference, s, t)
        for s, t in zip(reference_ids, targets_with_eos, strict=True)
    ]
    assert predictor.score(texts, texts[::-1]) == pytest.approx(scores, rel=1e-4)
    for beams, search in ((1, {}), (3, {"decode": "beam", "beams": 3})):
        outputs = [
            hub.generate_tokens(reference, source, max_length, beams) for source in reference_ids
        ]
        assert predictor.generate(
            texts, max_length=max_length, **search
        ) == predictor.tokenizer.decode(outputs)
        assert any(outputs)
    return error


@torch.no_grad()
def compare_encoders(predictor, reference, tokenizer, texts):
    sources = predictor.encode(texts)
    batch = Batch.from_examples([(source, source[1::2]) for source in sources])
    target_indices = torch.cat([torch.arange(len(source))[1::2] for source in sources])
    batch = Batch(
        batch.source, batch.source_lengths, batch.target, batch.target_lengths, target_indices
    )
    reference_ids = tokenizer(texts).input_ids
    expected = torch.cat(
        [reference(torch.tensor([ids])).logits[0, 2:-1:2] for ids in reference_ids]
    )
    error = small.compute_relative_error(
        predictor.model.compute_logits(predictor.model.compute_hidden_states(batch)), expected
    )
    assert error < 1e-4
    nll = torch.nn.functional.cross_entropy(expected, batch.target, reduction="none")
    assert small.compute_relative_error(predictor.model(batch)[1], nll) < 1e-4
    return error


@pytest.mark.parametrize("kind", GENERATORS)
def test_logits_scores_and_outputs_match_transformers(saved, kind):
    directory, reference, tokenizer = saved(kind)
    compare_generators(
        archlab.load(f"hf:{directory}", device="cpu"), reference, tokenizer, hub.TEXTS, 6
    )


@pytest.mark.parametrize("kind", ENCODERS)
def test_encoder_logits_match_transformers(saved, kind):
    directory, reference, tokenizer = saved(kind)
    predictor = archlab.load(f"hf:{directory}", device="cpu")
    compare_encoders(predictor, reference, tokenizer, hub.TEXTS)
    with pytest.raises(InvalidInputError, match="writes no text"):
        predictor.generate(["a"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
        ("facebook/bart-large-cnn", "AutoModelForSeq2SeqLM"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
    ],
)
def test_pretrained_weights_match_transformers(name, cls):
    try:
        reference = getattr(transformers, cls).from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"Cannot download {name}: {error}")
    predictor = archlab.load(f"hf:{name}", device="cpu")
    arguments = predictor, reference, transformers.AutoTokenizer.from_pretrained(name), SENTENCES
    error = (
        compare_generators(*arguments, 20)
        if predictor.model.generates
        else compare_encoders(*arguments)
    )
    print(f"{name}: relative error of logits {error:.1e}")
    [ids] = predictor.encode(["a</s> <pad> [SEP] <|endoftext|> <extra_id_0>"])
    assert not set(ids) & (predictor.tokenizer.special_tokens.keys() - {predictor.tokenizer.unk})


@pytest.mark.parametrize("kind", ["gpt2", "bart-forced"])
def test_zero_step_run_is_standalone_copy_of_model(saved, kind, tmp_path, monkeypatch):
    directory = shutil.copytree(saved(kind)[0], tmp_path / "model")
    monkeypatch.setitem(sys.modules, "transformers", None)
    overrides = (
        *TASK_OVERRIDES,
        f"init=hf:{directory}",
        "trainer.max_steps=0",
        "decode.max_length=4",
    )
    result = run_job(Job(compose(overrides), tmp_path / "run", "test"))
    assert result["parameters"] == saved(kind)[1].num_parameters() - 128 * (kind != "gpt2")
    original = archlab.load(f"hf:{directory}", "decode.max_length=4")
    moved = directory.rename(tmp_path / "moved")
    repeated_result = run_job(
        Job(compose([*overrides, f"init=hf:{moved}"]), tmp_path / "run", "test")
    )
    assert repeated_result["init"] == result["init"]
    shutil.rmtree(moved)
    stored = archlab.load(tmp_path / "run")
    assert stored.generate(hub.TEXTS) == original.generate(hub.TEXTS)
    assert stored.score(hub.TEXTS, hub.TEXTS) == original.score(hub.TEXTS, hub.TEXTS)


@pytest.mark.parametrize("kind", ["llama", "bart-forced", "bert"])
def test_fine_tuning_uses_low_learning_rate_and_reduces_nll(saved, kind, tmp_path):
    arch = ["arch=prefix"] * (kind == "bert")
    config = compose([*TASK_OVERRIDES, f"init=hf:{saved(kind)[0]}", "decode.max_length=2", *arch])
    assert (config["choices"]["optim"], config["optim"]["lr"]) == ("adamw", 1e-4)
    assert config["tokens"]["start"] != []  # a start token separates source and target
    run_job(Job(config, tmp_path / "run", "test"))
    nlls = [float(row["val/nll"]) for row in small.read_metrics(tmp_path / "run") if row["val/nll"]]
    assert nlls == sorted(nlls, reverse=True)
    for init in (config["init"], tmp_path / "run"):
        assert compose([f"init={init}", "optim=muon"])["optim"]["lr"] == 1e-4
    assert (
        Recipe(compose([f"init={tmp_path / 'run'}"])).origin.get_metadata()["uncounted"]
        == config["init"]
    )


def test_loads_bfloat16_shards_with_legacy_names(saved, tmp_path):
    reference, tokenizer = hub.save_model("bert", tmp_path, max_shard_size="30KB")
    for path in (shards := list(tmp_path.glob("*.safetensors"))):
        legacy_tensors = {
            name.replace("Norm.weight", "Norm.gamma").removeprefix("bert."): tensor.bfloat16()
            for name, tensor in safetensors.torch.load_file(path).items()
        }
        safetensors.torch.save_file(legacy_tensors, path)
    assert len(shards) > 1
    predictor = archlab.load(f"hf:{tmp_path}", device="cpu")
    compare_encoders(predictor, reference.bfloat16().float(), tokenizer, hub.TEXTS)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gpt2", {"model_type": "mamba"}, "model_type is mamba, and archlab has gpt2"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "reproduces only false"),
        ("gpt2", {"activation_function": "quick_gelu"}, "activation_function=quick_gelu"),
        ("gpt2", {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ("gpt2", {"n_layer": 1}, r"h\.1\..* is unexpected"),
        ("gpt2", {"n_layer": 3}, r"no tensor h\.2\."),
        ("gpt2", {"n_inner": 8}, r"shape \[128, 32\]; the config expects \[8, 32\]"),
        ("gpt2", {"n_embd": "wide"}, "size.width=wide"),
        ("gpt2", {"vocab_size": 200}, "embedding only 200"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "rope_type=llama3"),
        ("llama", {"mlp_bias": True}, "mlp_bias=True; .* needs False"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"eos_token_id": [1, 2]}, "one end token"),
        ("bart", {"scale_embedding": True}, "scale_embedding"),
        ("bart", {"decoder_attention_heads": 2}, "needs 4"),
        ("t5", {"dense_act_fn": "gelu"}, "dense_act_fn=gelu; .* needs relu"),
        ("t5", {"is_causal": False}, "is_causal"),
        ("gpt2", {"is_causal": False}, "is_causal"),
        ("gpt2", {"num_attention_heads": 2}, "needs 4"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", {"is_decoder": True}, "is_decoder"),
    ],
)
def test_unsupported_setting_raises_input_error(saved, tmp_path, kind, settings, message):
    shutil.copytree(saved(kind)[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").unlink(missing_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | settings))
    with pytest.raises(InvalidInputError, match=message):
        archlab.load(f"hf:{tmp_path}")


def add_logits_bias(path):
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file(
        tensors | {"final_logits_bias": torch.ones(1, hub.VOCABULARY_SIZE)}, path
    )


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("model.safetensors", lambda p: p.rename(p.with_name("pytorch_model.bin")), "never read"),
        ("model.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-9]), "corrupt"),
        ("model.safetensors", add_logits_bias, "final_logits_bias is unexpected"),
        ("config.json", lambda p: p.write_text("{"), "corrupt"),
        ("config.json", lambda p: p.unlink(), "no config.json"),
        ("tokenizer.json", lambda p: p.unlink(), "no tokenizer.json"),
        ("tokenizer_config.json", lambda p: p.write_text('{"add_prefix_space": true}'), "prefix"),
    ],
)
def test_invalid_model_file_raises_input_error(saved, tmp_path, name, spoil, message):
    spoil(shutil.copytree(saved("bart")[0], tmp_path / "model") / name)
    with pytest.raises(InvalidInputError, match=message):
        archlab.load(f"hf:{tmp_path / 'model'}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("size=tiny", "size.width=32, not 128"),
        ("tokenizer=bpe", "tokenizer=pretrained, not bpe"),
        ("tokens.start=[999]", "ids below 290"),
        ("loss.on_source=true", "tokens.before"),
    ],
)
def test_incompatible_override_raises_input_error(saved, override, message):
    with pytest.raises(InvalidInputError, match=message):
        assert Recipe(compose([*TASK_OVERRIDES, f"init=hf:{saved('llama')[0]}", override])).corpus
