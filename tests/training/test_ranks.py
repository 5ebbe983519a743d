"""Results are invariant to how a step or a split is distributed over ranks."""

import faults
import pyarrow.parquet
import pytest
import small
import torch

FSDP = "trainer.strategy=fsdp"


def write_parallel_data(directory, train, test=("ab",)):
    """Write a character-level task with `train` and `test` as targets, and return its overrides."""
    for split, lines in {"train": train, "val": ["ba"], "test": test}.items():
        (directory / f"{split}.a").write_text("".join(f"{split} {line[::-1]}\n" for line in lines))
        (directory / f"{split}.b").write_text("".join(f"{line}\n" for line in lines))
    files = [f"data.{split}={directory / split}" for split in ("train", "val", "test")]
    return "data=parallel", "tokenizer=char", "data.source=a", "data.target=b", *files


def make_job_with_data(data, directory, *overrides):
    job = faults.make_job(directory, "dropout=0", "model.initialisation=xavier", *overrides)
    data_config = small.compose_config(*data)
    for group in ("data", "tokenizer"):
        job.config[group], job.config["choices"][group] = (
            data_config[group],
            data_config["choices"][group],
        )
    return job


@pytest.mark.parametrize(
    "variant",
    [
        *((f"arch={arch}",) for arch in small.ARCHS),
        ("arch=enc-dec", "arch.shared=true", "position=relative", "model.tie_embeddings=false"),
        (
            "arch=decoder-only",
            "loss.on_source=true",
            "loss.label_smoothing=0.1",
            "position=learned",
        ),
    ],
    ids=" ".join,
)
def test_gradients_do_not_depend_on_ranks_or_accumulation(tmp_path, monkeypatch, finish, variant):
    # 2 and 20 tokens, with the end token.
    data = write_parallel_data(tmp_path, ["a", "abcdefghijklmnopqrs"])
    step_overrides = (
        *variant,
        "optim=adamw",
        "optim.clip=null",
        "batch.examples=2",
        "trainer.max_steps=1",
    )
    monkeypatch.setenv("GRADIENTS", str(tmp_path / "gradients"))

    def compute_gradients(name, world_size, *overrides):
        finish(make_job_with_data(data, tmp_path / name, *step_overrides, *overrides), world_size)
        return torch.load(tmp_path / "gradients")

    expected = compute_gradients("whole", 1)
    cases = {
        "two micro-batches": (1, "batch.accumulate=2"),
        "two ranks": (2,),
        "a rank with nothing": (3,),
        "empty micro-batches": (2, "batch.accumulate=3", "gradient_checkpointing=1"),
        "sharded": (3, FSDP, "batch.accumulate=2", "gradient_checkpointing=1"),
    }
    scale = max(gradient.abs().max() for gradient in expected.values())
    for case, arguments in cases.items():
        actual = compute_gradients(case, *arguments)
        assert actual.keys() == expected.keys()
        assert max((actual[k] - expected[k]).abs().max() for k in expected) < 1e-5 * scale, case


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_distributed_runs_match_single_process(tmp_path, finish, optim):
    """Neither 7 examples nor 16 matrix rows are divisible by 3 ranks."""
    common = f"optim={optim}", "dropout=0", "optim.clip=0.1", "trainer.max_steps=5"
    expected = finish(faults.make_job(tmp_path / "alone", *common))
    for strategy in ("ddp", "fsdp"):
        result = finish(
            faults.make_job(tmp_path / strategy, *common, f"trainer.strategy={strategy}"), 3
        )
        faults.assert_runs_close(tmp_path / strategy, tmp_path / "alone")
        assert result["hardware"]["devices"] == 3
        for key in ("parameters", "train_tokens", "train_flops"):
            assert result[key] == expected[key]


@pytest.mark.parametrize(("rows", "world"), [(5, 2), (2, 3)])
def test_ranks_score_each_test_row_once_and_in_order(tmp_path, finish, rows, world):
    lines = ["abcd", "b", "dcbadcba", "cc", "dab"]
    data = write_parallel_data(tmp_path, lines, lines[:rows])
    common = "batch.examples=5", "decode.batch=2", "optim=adamw", "optim.lr=0.03"
    common += "trainer.max_steps=25", "validation.every_steps=25"
    single_result = finish(make_job_with_data(data, tmp_path / "alone", *common))
    distributed_result = finish(make_job_with_data(data, tmp_path / "shared", *common), world)
    expected, actual = (
        pyarrow.parquet.read_table(tmp_path / name / "test.parquet").to_pydict()
        for name in ("alone", "shared")
    )
    assert actual.pop("nll") == pytest.approx(expected.pop("nll"), rel=1e-3)
    assert actual == expected
    assert len(set(actual["hypothesis"])) > 1
    assert (tmp_path / "shared/test.hyp").read_text().splitlines() == expected["hypothesis"]
    assert len(expected["hypothesis"]) == rows
    for key in ("bleu", "chrf", "exact_match"):
        assert distributed_result["test"][key] == single_result["test"][key]
