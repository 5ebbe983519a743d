"""Training and inference on image sources, through the same commands as text."""

import json
import subprocess
import sys

import faults
import numpy as np
import pyarrow.parquet
import pytest
import small
from PIL import Image

import archlab
from archlab import evaluate, generate
from archlab.config.composition import compose
from archlab.data.digits import DigitStrips
from archlab.errors import InvalidInputError
from archlab.studies.checks import cost, preflight, probes
from archlab.training.job import Job
from archlab.training.recipe import Recipe
from archlab.training.run import run_job

SIZE = "vision.size=[16,64]", "vision.channels=1", "vision.width=8", "tokenizer=char"
STRIPS = "data=digit-strips", "data.train_examples=40", "data.test_examples=5", *SIZE


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run trained on a table of image files, and the paths of its test images."""
    directory = tmp_path_factory.mktemp("images")
    strips = DigitStrips(train_lengths=[1, 3], train_examples=60, test_examples=5)
    for split in ("train", "test"):
        lines = ["file,text"]
        for row in strips.iterate_images(split):
            row.image.resize((100, 30)).save(directory / f"{row.name}.png")
            lines.append(f"{row.name}.png,{row.references[0]}")
        (directory / f"{split}.csv").write_text("\n".join(lines))
    data = "data=table", "data.source=file", "data.target=text"
    files = f"data.train={directory}/train.csv", f"data.test={directory}/test.csv"
    keys = *data, *files, "vision=swin", *SIZE, *small.RUN[3:], "model.initialisation=xavier"
    run_job(Job(small.compose_config(*keys), directory / "run", "test"))
    return directory / "run", [directory / f"test strip {n + 1}.png" for n in range(5)]


def run_command(module, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
    module.main()


def test_paths_and_pil_images_reproduce_test_outputs(trained):
    directory, paths = trained
    model = archlab.load(directory)
    test_table = pyarrow.parquet.read_table(directory / "test.parquet")
    assert test_table["source"].to_pylist() == [path.name for path in paths]
    targets = [texts[0] for texts in test_table["references"].to_pylist()]
    expected = [-nll for nll in test_table["nll"].to_pylist()]
    for sources in (paths, [*map(str, paths)], [*map(Image.open, paths)]):
        assert model.generate(sources) == test_table["hypothesis"].to_pylist()
        assert model.score(sources, targets) == pytest.approx(expected, rel=1e-5)
    assert model.score(paths[::-1], targets) != pytest.approx(expected, rel=1e-5)
    beams = [model.generate([path], decode="beam")[0] for path in paths]
    assert model.generate(paths, decode="beam") == beams
    assert model.generate([]) == []
    with pytest.raises(InvalidInputError, match="Input 2: there is no image file"):
        model.generate([paths[0], "a text"])
    with pytest.raises(InvalidInputError, match="not ndarray"):
        model.generate([np.zeros((16, 64))])
    with pytest.raises(InvalidInputError, match="Give a list of sources"):
        model.generate(paths[0])


def test_generate_and_evaluate(trained, tmp_path, monkeypatch, capsys):
    directory, paths = trained
    monkeypatch.chdir(directory.parent)
    input_path, output_path = tmp_path / "paths", tmp_path / "written"
    input_path.write_text("".join(f"{path.name}\r\n" for path in paths))
    run_command(
        generate, monkeypatch, f"run={directory}", f"input={input_path}", f"output={output_path}"
    )
    assert output_path.read_text() == (directory / "test.hyp").read_text()
    run_command(evaluate, monkeypatch, f"run={directory}")
    expected = json.loads((directory / "result.json").read_text())["test"]
    assert json.loads(capsys.readouterr().out)["nll"] == pytest.approx(expected["nll"])
    for override, message in {
        "data=copy": "holds no images",
        "prompt.shots=1": "need text",
    }.items():
        with pytest.raises(SystemExit):
            run_command(evaluate, monkeypatch, f"run={directory}", override)
        assert message in capsys.readouterr().err


def test_image_run_is_invariant_to_ranks_accumulation_and_resume(tmp_path, finish, stop):
    """Three examples in four micro-batches leave one empty."""

    def make_job(name, *overrides):
        keys = *STRIPS, "vision=swin", "arch=prefix", "dropout=0", "model.initialisation=xavier"
        short = "batch.examples=3", "trainer.max_steps=4"
        return faults.make_job(tmp_path / name, *keys, *short, *overrides)

    expected = finish(make_job("alone"))
    assert expected["train_flops"] == pytest.approx(
        cost.count_flops(Recipe(make_job("").config)), rel=0.05
    )
    stop(make_job("resumed"), 2)
    finish(make_job("resumed"))
    assert faults.read_outputs(tmp_path / "resumed") == faults.read_outputs(tmp_path / "alone")
    for name, override in {"ddp": "batch.accumulate=2", "fsdp": "trainer.strategy=fsdp"}.items():
        assert finish(make_job(name, override), 2)["train_flops"] == expected["train_flops"]
        rows = zip(*(small.read_metrics(tmp_path / n) for n in (name, "alone")), strict=True)
        for row, expected_row in rows:
            for key in ("train/nll", "grad_norm/total"):
                assert float(row[key]) == pytest.approx(float(expected_row[key]), rel=1e-3)


def test_check_shows_image_tokens_and_detects_cross_image_leak(monkeypatch, capsys):
    monkeypatch.setattr(cost, "SECONDS_MEASURED", 0)
    monkeypatch.setattr(probes, "OVERFIT_LOSS_RATIO", 0.9)
    config = compose([*STRIPS, *small.SIZE, "vision=swin", "batch.examples=4"])
    preflight.run_checks(config)
    assert "<image 6>" in capsys.readouterr().out
    tower = type(Recipe(config).meta_model.vision)
    patched = tower.embed_patches
    monkeypatch.setattr(
        tower, "embed_patches", lambda *arguments: (x := patched(*arguments)) - x.mean(0) / 2
    )
    assert "another example" in probes.leaks(Recipe(config)).message
    assert not probes.leaks(Recipe(config)).passed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("vision=none", "This data holds images"),
        ("arch=decoder-only loss.on_source=true", "an image has none"),
        ("objective=span-corruption", "needs running text"),
        ("vision=swin attention=flash", "attention=flash"),
    ],
)
def test_options_incompatible_with_images_are_rejected(keys, message):
    with pytest.raises(InvalidInputError, match=message):
        Recipe(compose([*STRIPS[:3], *keys.split()])).build_model()


TEXT_ONLY_SCRIPT = """
import sys, archlab, archlab.evaluate, archlab.generate, archlab.studies.checks.preflight
from archlab.config.composition import compose
from archlab.training.job import Job
from archlab.training.run import run_job
from pathlib import Path

run_job(Job(compose(sys.argv[2:]), Path(sys.argv[1]), "text"))
archlab.load(sys.argv[1]).generate(["a b"])
print(*sys.modules)
"""


def test_text_run_imports_no_image_modules(tmp_path):
    command_line = [
        sys.executable,
        "-c",
        TEXT_ONLY_SCRIPT,
        tmp_path / "run",
        *small.RUN,
        "trainer.max_steps=1",
    ]
    modules = set(
        subprocess.run(command_line, capture_output=True, text=True, check=True).stdout.split()
    )
    image_modules = (
        "data.images",
        "data.pixels",
        "data.digits",
        "origins.towers",
        "model.vision.tower",
    )
    assert "archlab.inference.predictor" in modules
    assert not modules & {f"archlab.{name}" for name in image_modules}
