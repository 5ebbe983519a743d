"""Initialise a run from another with init=RUN_DIRECTORY."""

import shutil

import pytest
import safetensors.torch
import small
import torch
import yaml

import archlab
from archlab import build
from archlab.config.composition import compose
from archlab.errors import InvalidInputError
from archlab.training.identity import hash_inputs
from archlab.training.job import Job
from archlab.training.recipe import Recipe
from archlab.training.run import run_job

TASK_OVERRIDES = [o for o in small.RUN if not o.startswith("size.")]
MODEL_OVERRIDES = (
    "arch=decoder-only",
    "position=alibi",
    "norm.kind=rms",
    "tokenizer=char",
    "optim.lr=0.002",
)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "first"
    return run_directory, small.train_run(run_directory, *MODEL_OVERRIDES)


def train_from_init(run_directory, init, *overrides):
    return run_job(
        Job(compose([*TASK_OVERRIDES, f"init={init}", *overrides]), run_directory, "test")
    )


def load_weights(run_directory):
    return safetensors.torch.load_file(run_directory / "model.safetensors")


def test_zero_step_run_is_standalone_copy_of_init(first, tmp_path):
    init_directory = shutil.copytree(first[0], tmp_path / "old")
    result = train_from_init(tmp_path / "new", init_directory, "trainer.max_steps=0")
    shutil.rmtree(init_directory)
    assert (result["val"], result["test"]) == (first[1]["val"], first[1]["test"])
    assert (result["steps"], result["init"]["steps"]) == (0, 12)
    assert [row["step"] for row in small.read_metrics(tmp_path / "new")] == ["0"]
    scores = [archlab.load(f).score(["a b"], ["b a"]) for f in (first[0], tmp_path / "new")]
    assert scores[0] == scores[1]


def test_causal_model_fine_tunes_as_prefix_decoder_on_other_data(first, tmp_path):
    overrides = "arch=prefix", "data=copy", "optim.lr=1e-6"
    result = train_from_init(tmp_path / "a", first[0], *overrides)
    assert not archlab.load(tmp_path / "a").model.causal_source
    assert result["identity"]["data"]["tokenizer"] == first[1]["identity"]["data"]["tokenizer"]
    for name, tensor in load_weights(first[0]).items():
        assert 0 < (load_weights(tmp_path / "a")[name] - tensor).abs().max() < 1e-4
    metadata = Recipe(compose([*TASK_OVERRIDES, f"init={tmp_path / 'a'}"])).origin.get_metadata()
    assert metadata["train_tokens"] == result["train_tokens"] + first[1]["train_tokens"]


def test_init_provides_defaults_and_caps_default_learning_rate(first):
    config = compose([f"init={first[0]}", "optim=adamw", "size=tiny", "data=tinyshakespeare"])
    assert (config["size"]["width"], config["norm"]["kind"]) == (16, "rms")
    assert (config["choices"]["position"], config["optim"]["lr"]) == ("alibi", 0.002)
    assert compose([f"init={first[0]}", "optim.lr=0.1"])["optim"]["lr"] == 0.1


def test_run_identity_depends_on_init_weights_not_path(first, tmp_path):
    moved, modified = (shutil.copytree(first[0], tmp_path / name) for name in ("moved", "other"))
    halved = {name: tensor / 2 for name, tensor in load_weights(modified).items()}
    safetensors.torch.save_file(halved, modified / "model.safetensors")
    hashes = [hash_inputs(Recipe(compose([f"init={f}"]))) for f in (first[0], moved, modified)]
    assert hashes[0] == hashes[1] != hashes[2]
    result = train_from_init(tmp_path / "run", first[0], "trainer.max_steps=0")
    assert train_from_init(tmp_path / "run", moved, "trainer.max_steps=0")["init"] == result["init"]
    with pytest.raises(InvalidInputError, match="the weights of init"):
        train_from_init(tmp_path / "run", modified, "trainer.max_steps=0")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("size.heads=4", "size.heads=2, not 4"),
        ("size=small", "size.width=16, not 256"),
        ("arch=enc-dec", "arch=decoder-only, not enc-dec"),
        ("arch=prefix arch.restart_positions=true", "restart_positions=False, not True"),
        ("position=rope", "position=alibi, not rope"),
        ("tokenizer=bpe", "tokenizer=char, not bpe"),
        ("preset=llama", "preset=None, not llama"),
        ("model=gpt2", "must be a section"),
        ("model={bias:true}", "model.bias=False, not True"),
        ("init=nowhere", "does not exist.*init=hf:nowhere"),
        ("init=null trainer.max_steps=0", "unless init="),
    ],
)
def test_config_incompatible_with_weights_raises_input_error(first, overrides, message):
    with pytest.raises(InvalidInputError, match=message):
        Recipe(compose([f"init={first[0]}", *overrides.split()]))


def test_init_directory_can_be_deleted_but_not_overwritten(first, tmp_path):
    init_directory = shutil.copytree(first[0], tmp_path / "old")
    with pytest.raises(InvalidInputError, match="is the run that init starts from"):
        train_from_init(init_directory, init_directory)
    source = Recipe(compose([f"init={init_directory}"])).origin
    digest = source.digest
    shutil.rmtree(init_directory)
    assert source.get_metadata()["weights"] == digest


def test_holdout_from_init_training_data_raises_input_error(tmp_path):
    (tmp_path / "rows.csv").write_text("q,a\n" + "".join(f"q{i},a{i}\n" for i in range(40)))
    data = "data=table", f"data.train={tmp_path / 'rows.csv'}", "data.source=q", "data.target=a"
    base_overrides = [o for o in small.RUN if not o.startswith("data")]
    run_job(
        Job(
            small.compose_config(*base_overrides, *data, "trainer.max_steps=1"),
            tmp_path / "run",
            "test",
        )
    )
    overrides = *data, f"init={tmp_path / 'run'}"
    assert Recipe(compose(overrides)).corpus
    with pytest.raises(InvalidInputError, match="cut another val split"):
        assert Recipe(compose([*overrides, "data.holdout=0.3"])).corpus


def copy_with_edited_config(trained_run, directory, **sections):
    shutil.copytree(trained_run[0], directory)
    config = yaml.safe_load((directory / "config.yaml").read_text())
    for name, values in sections.items():
        config[name] |= values
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return directory


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"ffn": {"_target_": "this.Layer"}}, r"ffn._target_=this.Layer, not archlab"),
        ({"pattern": {"_target_": "this.Pattern"}}, "outside archlab"),
        ({"norm": {"kind": "${oc.env:HOME}"}}, r"norm.kind=\$\{oc.env:HOME\} must be"),
    ],
)
def test_init_config_is_never_imported_or_interpolated(first, tmp_path, capsys, sections, message):
    with pytest.raises(InvalidInputError, match=message):
        Recipe(compose([f"init={copy_with_edited_config(first, tmp_path / 'run', **sections)}"]))
    assert not capsys.readouterr().out  # importing `this` prints


def test_causal_relative_buckets_reject_bidirectional_attention(first, tmp_path):
    position = compose(["position=relative"])["position"]
    directory = copy_with_edited_config(
        first, tmp_path / "run", position=position, choices={"position": "relative"}
    )
    with pytest.raises(InvalidInputError, match="buckets"):
        Recipe(compose([f"init={directory}", "arch=prefix"]))


def test_added_tokens_extend_embedding(first):
    config, old_weights = compose([f"init={first[0]}"]), load_weights(first[0])
    row_count = len(old_weights["embedding.weight"])
    embedding = build.build_from_weights(
        config, build.design(config, row_count + 2, 0), old_weights
    ).embedding.weight
    assert torch.equal(embedding[:row_count], old_weights["embedding.weight"])
    assert 0 < (embedding[-1] - embedding[-2]).abs().max() < 10 * embedding[:row_count].std()


def test_run_with_missing_config_keys_loads_and_serves_as_init(first, tmp_path):
    directory = shutil.copytree(first[0], tmp_path / "run")
    config = yaml.safe_load((directory / "config.yaml").read_text())
    for group in ("pattern", "stack", "memory"):
        del config[group], config["choices"][group]
    del config["tokens"], config["init"], config["choices"]["preset"]
    del config["size"]["head_width"], config["model"]["head"]
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    assert archlab.load(directory).config == archlab.load(first[0]).config
    assert Recipe(compose([f"init={directory}", "arch=prefix"])).origin
