"""End-to-end training with experts, halting, reversible stacks and memories."""

import math
import re
from pathlib import Path

import faults
import pyarrow.parquet
import pytest
import small

import archlab
from archlab.errors import InvalidInputError
from archlab.evaluation import scoring
from archlab.model.ffn import Relu
from archlab.studies.checks import cost
from archlab.training.job import Job
from archlab.training.recipe import Recipe
from archlab.training.run import run_job

FACTS = (
    *("data=facts", "tokenizer=char", "data.pairs=6", "data.context=8", "data.train_documents=12"),
    *("data.test_documents=3", "arch=decoder-only", "batch.examples=3", "trainer.max_steps=6"),
)
XL = "memory=xl", "memory.length=12"
KNN = "memory=knn", "memory.size=16", "memory.neighbours=4", "memory.length=3"
MOE = "ffn=moe", "ffn.experts=24", "size.ffn=16"
FSDP = "trainer.strategy=fsdp"


def make_job(directory, *overrides):
    common = [o for o in small.RUN if not o.startswith("data")]
    config = small.compose_config(*common, "model.initialisation=xavier", *FACTS, *overrides)
    config["optim"]["_target_"] = "faults.Muon"
    return Job(config, directory, directory.name)


@pytest.mark.parametrize(
    ("variant", "column"),
    [
        (MOE, "router_idle/decoder.1"),
        (("stack=universal", "size.depth=4"), "ponder_steps/decoder"),
        (("stack=reversible", "ffn=moe", "position=relative"), "router_balance/decoder.1"),
        ((*KNN, "ffn=gelu"), "memory_gate/decoder.1"),  # with relu, one input rounds across 0
    ],
    ids=["moe", "universal", "reversible", "knn"],
)
def test_weights_and_statistics_are_invariant_to_ranks_and_accumulation(
    tmp_path, finish, variant, column
):
    """Three examples leave a micro-batch empty, and their 24 tokens leave experts idle."""
    expected = finish(make_job(tmp_path / "alone", *variant))
    assert all(float(row[column]) > 0 for row in small.read_metrics(tmp_path / "alone"))
    for name, override in {"ddp": "batch.accumulate=2", "fsdp": FSDP}.items():
        result = finish(
            make_job(tmp_path / name, *variant, override, "gradient_checkpointing=1"), 2
        )
        faults.assert_runs_close(tmp_path / name, tmp_path / "alone", 3e-4)
        assert result["train_flops"] == expected["train_flops"]
        assert result["test"]["nll"] == pytest.approx(expected["test"]["nll"], rel=1e-4)


@pytest.mark.parametrize(("memory", "world"), [(XL, 1), (KNN, 2)], ids=["xl", "knn"])
def test_resume_with_memory_is_bitwise_identical(tmp_path, stop, finish, memory, world):
    uninterrupted, resumed = (
        make_job(tmp_path / name, *memory, "dropout=0.2") for name in ("whole", "broken")
    )
    finish(uninterrupted, world)
    stop(resumed, 3, world)
    assert finish(resumed, world)["resumed_from_step"] == 3
    assert faults.read_outputs(resumed.directory) == faults.read_outputs(uninterrupted.directory)


def test_memory_resumes_with_different_ranks_and_accumulation(tmp_path, stop, finish):
    finish(make_job(tmp_path / "alone", *KNN))
    stop(make_job(tmp_path / "moved", *KNN), 2)
    stop(make_job(tmp_path / "moved", *KNN, "batch.accumulate=2"), 4, world=2)
    finish(make_job(tmp_path / "moved", *KNN, "batch.accumulate=3"))
    faults.assert_runs_close(tmp_path / "moved", tmp_path / "alone")


def test_evaluation_scoring_and_generation_use_memory(tmp_path):
    trained = make_job(tmp_path, *XL)
    run_job(trained)
    test, model = Recipe(trained.config).corpus.test, archlab.load(tmp_path, device="cpu")
    windows = [texts[0] for texts in test.get_references(range(4))]  # of the first document
    nll = pyarrow.parquet.read_table(tmp_path / "test.parquet")["nll"].to_pylist()[:4]
    assert model.score([""], ["".join(windows)]) == pytest.approx([-sum(nll)], rel=1e-5)
    assert model.score([windows[0]], [windows[1]]) == pytest.approx([-nll[1]], rel=1e-5)
    assert model.score([""], [windows[1]]) != pytest.approx([-nll[1]], rel=1e-4)

    prompt = "".join(windows)[:14]
    (generated,) = model.generate([prompt], max_length=4)
    for index, letter in enumerate(generated):
        candidates = [letter, *"abcdefghij "]
        scores = model.score([prompt + generated[:index]] * len(candidates), candidates)
        assert scores[0] == pytest.approx(max(scores), abs=1e-5)
    assert len(generated) == 4

    with pytest.raises(InvalidInputError, match="objective=causal-lm"):
        scoring.evaluate_likelihood(
            model, Recipe(make_job(tmp_path, "objective=prefix-lm").config).corpus.test
        )


def test_xl_memory_adds_no_parameters():
    baseline, recurrent = (small.build_model("arch=decoder-only", *memory) for memory in ((), XL))
    assert baseline.state_dict().keys() == recurrent.state_dict().keys()


def test_flop_estimate_includes_memory_and_measured_flops_reflect_halting(tmp_path):
    def compute_flop_ratio(name, *overrides):
        planned = make_job(tmp_path / name, "batch.examples=16", "trainer.max_steps=20", *overrides)
        planned.config["validation"]["every_steps"] = 20
        return run_job(planned)["train_flops"] / cost.count_flops(Recipe(planned.config))

    # 3 windows per stream.
    long_documents = (
        "data.pairs=48",
        "data.train_documents=2",
        "memory.length=100",
    )
    assert compute_flop_ratio("knn", *KNN, *long_documents) == pytest.approx(1, abs=0.02)
    (note,) = Recipe(make_job(tmp_path, *KNN, *long_documents, "batch.examples=16").config).notes
    assert "at most 16 of its 100 tokens" in note
    assert not Recipe(make_job(tmp_path, *XL, "memory.length=100").config).notes
    assert (
        compute_flop_ratio(
            "halting", "stack=universal", "size.depth=4", "stack.ponder_cost=1", "optim.lr=0.03"
        )
        < 0.9
    )


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("batch.consecutive=false", "batch.consecutive=true"),
        ("objective=prefix-lm", "objective=causal-lm"),
        ("batch.examples=49", "has only 48"),
    ],
)
def test_memory_rejects_incompatible_data(tmp_path, setting, remedy):
    with pytest.raises(InvalidInputError, match=remedy):
        Recipe(make_job(tmp_path, *XL, setting).config).order.get_lengths(0)


def test_batch_level_balance_loss_adds_note(tmp_path):
    assert not Recipe(make_job(tmp_path, *MOE).config).notes
    (note,) = Recipe(make_job(tmp_path, *MOE, "ffn.balance_over=batch").config).notes
    assert "batch.accumulate" in note


def test_streams_are_contiguous_and_cover_each_window_once_per_epoch(tmp_path):
    recipe = Recipe(make_job(tmp_path, "batch.examples=null", "batch.tokens=31").config)
    order, corpus = recipe.order, recipe.corpus
    documents = {text for _, (text,) in recipe.data[0].rows("train")}
    epochs = []
    for steps in (range(16), range(16, 32)):
        streams, window_texts = [[], [], []], []
        for step in steps:
            batch = order.get_batch(step)
            assert [t for p in (0, 1) for t in order.get_batch(step, p, 2).target] == [
                *batch.target
            ]
            assert order.get_lengths(step)[1].tolist() == batch.target_lengths.tolist()
            windows = [ids.tolist() for ids in batch.target.split(batch.target_lengths.tolist())]
            texts = corpus.tokenizer.decode(windows)
            for stream, text, continues in zip(streams, texts, batch.continues, strict=True):
                stream.append(stream.pop() + text if continues else text)
            window_texts += texts
        stream_texts = [text for stream in streams for text in stream]
        assert all(any(text in document for document in documents) for text in stream_texts)
        assert len(documents & set(stream_texts)) >= len(documents) - 3  # each stream may split one
        epochs.append(window_texts)
    assert sorted(epochs[0]) == sorted(epochs[1]) != epochs[0] != epochs[1]
    assert len(epochs[0]) == len(documents) * math.ceil(30 / 8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant",
    [("ffn=moe",), ("stack=universal",), ("stack=reversible",), XL, KNN],
    ids=lambda variant: variant[0],
)
def test_gpu_bf16_run_matches_cpu_run(tmp_path, variant):
    size = *variant, "size.width=64", "batch.examples=16", "data.train_documents=64"
    gpu = "trainer.accelerator=gpu", "trainer.precision=bf16-mixed"
    expected = run_job(make_job(tmp_path / "cpu", *size))
    actual = run_job(make_job(tmp_path / "gpu", *size, *gpu))
    assert not actual["cuda_graphs"]
    assert actual["test"]["nll"] == pytest.approx(expected["test"]["nll"], rel=0.03)
    assert len(archlab.load(tmp_path / "gpu").generate(["a ab c cd a"], max_length=9)[0]) == 9


def test_documented_custom_part_statistics_are_invariant_to_accumulation(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    code = re.search(r"(?s)```python\n(class Sparse.*?)```", page)[1]
    (tmp_path / "own_sparse.py").write_text(
        f"import torch\nfrom {Relu.__module__} import *\n{code}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for accumulate in (1, 4):
        custom_job = Job(
            small.compose_config(*small.RUN, f"batch.accumulate={accumulate}"),
            tmp_path / f"{accumulate}",
            "own",
        )
        custom_job.config["ffn"]["_target_"], custom_job.config["trainer"]["max_steps"] = (
            "own_sparse.Sparse",
            3,
        )
        run_job(custom_job)
    faults.assert_runs_close(tmp_path / "4", tmp_path / "1")
    first_row = small.read_metrics(tmp_path / "1")[0]
    assert float(first_row["firing/decoder.0"]) == pytest.approx(0.5, abs=0.15)
    assert float(first_row["train/loss"]) > float(first_row["train/nll"]) + 0.01
