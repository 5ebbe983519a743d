import itertools
import sys

import pytest
import small

from archlab.config.arguments import expand_sweep
from archlab.config.composition import CONF, apply_overrides, compose
from archlab.errors import InvalidInputError
from archlab.training.recipe import Recipe


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("arch=prefx", "Did you mean prefix"),
        ("arhc=prefix", "Did you mean arch"),
        ("optim.lrr=1", "Did you mean optim.lr"),
        ("lr=1", "Did you mean optim.lr"),
        ("decode.beams=3", "decode=beam"),
        ("+extra=1", "extra is not a key"),
        ("+size.widht=8", "Did you mean size.width"),
        ("+trainer.accumulate_grad_batches=2", "batch.accumulate"),
        ("arch=prefix,enc-dec", "Add -m"),
        ("prefix", "key=value"),
        ("data={train:a}", "is not an option"),
        ("~seed", "key=value"),
        ("=3", "key=value"),
        ("hydra.run.dir=x", "out="),
        ("optim.lr=fast", "optim.lr=fast must be a number"),
        ("optim.lr=0", "above 0"),
        ("optim.lr=nan", "must be a number"),
        ("size.depth=2.5", "a whole number"),
        ("size.depth=99999999", "at most"),
        ("size.heads=3", "must divide size.width"),
        ("size.kv_heads=3", "must divide size.heads"),
        ("size.width=12", "even"),
        ("size.depth=1", "each needs one"),
        ("arch.shared=true size.depth=3", "equal depths"),
        ("norm.kind=batch", "one of layer, rms"),
        ("model.bias=maybe", "true or false"),
        ("dropout=1", "below 1"),
        ("compile=maybe", "auto, true or false"),
        ("arch=prefix loss.on_source=true", "needs arch=decoder-only"),
        ("arch=enc-dec loss.on_source=true", "needs arch=decoder-only"),
        ("attention=flex", "no backward pass on a CPU. Use attention=auto"),
        ("attention=flash", "needs a CUDA GPU"),
        ("objective=causal-lm", "objective=seq2seq"),
        ("position=learned position.max_length=16", r"position.max_length=\d+, or"),
        ("batch.examples=8 batch.tokens=999", "one of batch.examples and batch.tokens"),
        ("tokenizer=pretrained", "tokenizer.name is needed"),
        ("ffn._target_=no.Such", "cannot be imported"),
        ("ffn._target_=torch.nn.ReLU", "must derive from"),
    ],
)
def test_invalid_config_raises_one_line_error_with_remedy(overrides, message):
    with pytest.raises(InvalidInputError, match=message) as raised:
        recipe = Recipe(compose(["trainer.accelerator=cpu", *overrides.split()]))
        recipe.build_design()
        recipe.order.get_lengths(0)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        ("a b/c", "a b/c"),
        ("数据/x=1 (2).csv", "数据/x=1 (2).csv"),
        ("'a,b'", "a,b"),
        ("it's", "it's"),
        *((text, text) for text in ("1e3", "1.10", "2024_01_02", "nan", "true", "no", " ")),
    ],
)
def test_override_parsing_preserves_paths(typed, path):
    config = compose([f"out={typed}", "data=table", f"data.source={typed}"])
    assert config["out"] == config["data"]["source"] == path


def test_option_change_preserves_decode_keys_and_context():
    stored_config = compose(["data=wikitext2", "data.context=9", "decode.repetition_penalty=2"])
    config = apply_overrides(stored_config, ["data=text", "decode=beam"], ["data", "decode"])
    assert (config["data"]["context"], config["data"]["test"]) == (9, None)
    assert config["decode"] == compose(["decode=beam", "decode.repetition_penalty=2"])["decode"]


def test_sweep_expands_to_cartesian_product():
    jobs = expand_sweep(["arch=prefix,enc-dec", "dropout=0.1", "seed=range(2)"])
    pairs = itertools.product(["arch=prefix", "arch=enc-dec"], ["seed=0", "seed=1"])
    assert jobs == [([arch, "dropout=0.1", seed], [arch, seed]) for arch, seed in pairs]
    with pytest.raises(InvalidInputError, match="10,000"):
        expand_sweep(["seed=range(1000000000)"])


def test_each_yaml_starts_with_comment():
    for path in CONF.rglob("*.yaml"):
        assert path.read_text().removeprefix("# @package _global_\n").startswith("# "), path


@pytest.mark.parametrize("argument", ["--help", "optim.lrr=1"])
def test_help_and_unknown_keys_do_not_import_torch(argument):
    process = small.run_command(
        "train", argument, env={"PYTHONPROFILEIMPORTTIME": "1", "PYTHONPATH": ":".join(sys.path)}
    )
    assert process.returncode == (0 if argument == "--help" else 2)
    assert "Traceback" not in process.stderr
    assert "hydra" in process.stderr
    assert " torch" not in process.stderr
