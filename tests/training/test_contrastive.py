"""CLIP, SimCSE and MoCo: reference losses, distributed training, resuming and evaluation."""

import json
import math
import sys
from dataclasses import replace

import faults
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import small
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import archlab
from archlab import evaluate, report
from archlab.config.composition import compose
from archlab.data.samplers import StepBatchSampler
from archlab.errors import InvalidInputError
from archlab.model.weights import get_weights
from archlab.studies.checks.audit import audit_corpus
from archlab.training import checkpoints
from archlab.training.module import DataModule
from archlab.training.recipe import Recipe
from archlab.training.run import run_job

COMMON = (
    "arch=encoder",
    "model.initialisation=xavier",
    "size.depth=1",
    "optim=muon",
    "optim.lr=0.01",
)
OBJECTIVES = {
    "clip": ("objective=clip",),
    "simcse": ("objective=simcse", "objective.projection=tanh", "objective.deletion=0.2"),
    "moco": ("objective=moco", "objective.queue=10", "objective.momentum=0.7"),
}
LABELS = {"a": "abc", "b": "def", "c": "ghi"}  # each class, and the letters of its words


def make_job(directory, objective, *overrides):
    return faults.make_job(directory, *COMMON, *OBJECTIVES[objective], *overrides)


def use_digit_images(job):
    """Switch `job` to scikit-learn's digits, in place, and return it."""
    pytest.importorskip("sklearn")
    digits = small.compose_config("data=digits")
    for group in ("data", "vision", "tokenizer"):
        job.config[group], job.config["choices"][group] = digits[group], digits["choices"][group]
    job.config["data"]["subset"], job.config["vision"]["patch"] = 100, 4
    return job


def use_table_data(job, directory, **splits):
    data = small.compose_config("data=table", "tokenizer=char", "data.source=0", "data.target=1")
    for name, pairs in splits.items():
        data["data"][name] = str(directory / f"{name}.tsv")
        (directory / f"{name}.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    for group in ("data", "tokenizer"):
        job.config[group], job.config["choices"][group] = data[group], data["choices"][group]
    return job


def prepare_first_step(job):
    """Return the criterion of `job` and the micro-batches of its first step."""
    recipe = Recipe(job.config)
    torch.manual_seed(0)
    criterion = recipe.build_criterion(recipe.build_model())
    criterion.initialize_state({})
    loader = DataModule(recipe, 0).train_dataloader()
    return criterion, [next(loader) for _ in range(recipe.batch.accumulate)]


def pop_gradient(model):
    flat = torch.cat([p.grad.flatten() for p in model.parameters()])
    model.zero_grad()
    return flat


def compute_loss_and_gradient(criterion, micro_batches):
    """Return the loss and the flat gradient, summed over `micro_batches`."""
    total = 0
    for micro_batch in micro_batches:
        loss, metrics = criterion(micro_batch)
        loss.backward()
        total += float(metrics[0])
    return total, pop_gradient(criterion.model)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("kind", OBJECTIVES)
def test_step_matches_reference_loss_and_gradient(tmp_path, kind, accumulate):
    """The reference is one autograd graph over the full batch, with the same dropout masks."""
    criterion, micro_batches = prepare_first_step(
        make_job(tmp_path, kind, f"batch.accumulate={accumulate}")
    )
    model, pairs = criterion.model, []
    for micro_batch in micro_batches:
        criterion.seed_dropout(micro_batch)
        first, second = micro_batch.batch.view_batches
        key_encoder = criterion.key_encoder if kind == "moco" else model
        pairs.append(
            (model.compute_embeddings(first, 0), key_encoder.compute_embeddings(second, 1))
        )
    q, k = map(torch.cat, zip(*pairs, strict=True))
    labels = torch.arange(len(q))
    if kind == "clip":
        logits = q @ k.T * model.log_scale.exp()
        expected = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    elif kind == "simcse":
        expected = F.cross_entropy(q @ k.T / 0.05, labels)
    else:
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ criterion.queue.T], 1)
        expected = F.cross_entropy(logits / 0.2, 0 * labels)
    expected.backward()
    expected_gradient = pop_gradient(model)
    loss, actual_gradient = compute_loss_and_gradient(criterion, micro_batches)
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert small.compute_relative_error(actual_gradient, expected_gradient) < 1e-4


@pytest.mark.parametrize(
    "variant", [("ffn=moe", "ffn.every=1"), ("stack=universal",), ("stack=reversible",)], ids=str
)
@pytest.mark.parametrize("kind", ["clip", "moco"])
def test_block_variants_are_invariant_to_accumulation(tmp_path, kind, variant):
    expected, actual = (
        compute_loss_and_gradient(
            *prepare_first_step(
                make_job(tmp_path, kind, *variant, "dropout=0", f"batch.accumulate={count}")
            )
        )
        for count in (1, 8)
    )
    assert actual[0] == pytest.approx(expected[0], rel=1e-4)
    assert small.compute_relative_error(actual[1], expected[1]) < 1e-4


@pytest.mark.slow
def test_compiled_blocks_use_same_dropout_masks_in_both_passes(tmp_path):
    criterion, [micro_batch, *_] = prepare_first_step(
        make_job(tmp_path, "simcse", "objective.deletion=0")
    )
    criterion.model.decoder.compile_blocks()
    first, second = (criterion.compute_embeddings(micro_batch) for _ in range(2))
    assert first.equal(second) and not first[:, 0].allclose(first[:, 1])
    assert compute_loss_and_gradient(criterion, [micro_batch])[1].isfinite().all()


def test_bf16_step_approximates_float32(tmp_path):
    criterion, micro_batches = prepare_first_step(
        make_job(tmp_path, "clip", "dropout=0", "batch.examples=24")
    )
    loss, expected_gradient = compute_loss_and_gradient(criterion, micro_batches)
    with torch.autocast("cpu", torch.bfloat16):
        surrogate_loss, metrics = criterion(micro_batches[0])
    surrogate_loss.backward()
    assert float(metrics[0]) == pytest.approx(loss, rel=0.02)
    assert F.cosine_similarity(pop_gradient(criterion.model), expected_gradient, 0) > 0.99


def test_views_differ_by_dropout_only(tmp_path):
    criterion, [micro_batch] = prepare_first_step(
        make_job(tmp_path, "simcse", "objective.deletion=0")
    )
    assert torch.equal(micro_batch.batch.source, micro_batch.batch.target)
    first, second = criterion.compute_embeddings(micro_batch).unbind(1)
    assert (first * second).sum(1).max() < 0.999


@pytest.mark.parametrize(
    ("kind", "pairs"),
    [
        ("clip", [("ab", "x"), ("cd", "x"), ("ef", "x")]),
        ("clip", [("x", "ab"), ("x", "cd"), ("x", "ef")]),
        ("simcse", [("abcde", "abcde")]),
        ("moco", [("abcde", "abcde")]),
    ],
    ids=str,
)
def test_duplicate_sources_or_captions_are_not_negatives(tmp_path, kind, pairs):
    duplicate_job = use_table_data(
        make_job(tmp_path, kind), tmp_path, train=pairs, val=pairs, test=pairs
    )
    criterion, micro_batches = prepare_first_step(duplicate_job)
    for _ in range(2):  # fill MoCo's queue
        compute_loss_and_gradient(criterion, micro_batches)
        criterion.finish_step()
    loss, actual_gradient = compute_loss_and_gradient(criterion, micro_batches)
    assert loss == 0 and actual_gradient.abs().max() < 1e-6


def test_moco_updates_momentum_encoder_and_evicts_oldest_keys(tmp_path):
    criterion, [micro_batch] = prepare_first_step(make_job(tmp_path, "moco", "dropout=0"))
    before = {name: w.clone() for name, w in criterion.gather_state().items()}
    keys = criterion.model.compute_embeddings(micro_batch.batch.view_batches[1]).detach()
    compute_loss_and_gradient(criterion, [micro_batch])
    for weight in get_weights(criterion.model).values():
        weight += 1
    criterion.finish_step()
    after = criterion.gather_state()
    assert (
        small.compute_relative_error(after.pop("queue"), torch.cat([before["queue"][7:], keys]))
        < 1e-5
    )
    assert torch.equal(after.pop("shows")[3:], micro_batch.batch.content_hashes[:, 1])
    assert all(torch.allclose(w, before[name] + 0.3, atol=1e-6) for name, w in after.items())


def test_clamped_temperature_still_receives_gradient(tmp_path):
    criterion, micro_batches = prepare_first_step(make_job(tmp_path, "clip"))
    log_scale = criterion.model.log_scale
    assert log_scale.item() == pytest.approx(math.log(1 / 0.07))
    log_scale.data += 9
    criterion.finish_step()
    loss, metrics = criterion(micro_batches[0])
    loss.backward()
    assert float(metrics[1]) == pytest.approx(0.01) and log_scale.grad > 0


@pytest.mark.parametrize("images", [False, True])
@pytest.mark.parametrize("kind", OBJECTIVES)
def test_flop_and_token_counts_include_both_views(tmp_path, kind, images):
    training_job = make_job(tmp_path, kind, "attention=reference")
    rows = [(word * 3, word[::-1] * 3) for word in ("abc", "def", "ghi", "jkl")]
    training_job = (
        use_digit_images(training_job)
        if images
        else use_table_data(training_job, tmp_path, train=rows, val=rows, test=rows)
    )
    criterion, [micro_batch] = prepare_first_step(training_job)
    with FlopCounterMode(display=False) as counter:
        compute_loss_and_gradient(criterion, [micro_batch])
    masked_flops = 0  # scores between different examples, which only this kernel computes
    for side, passes in zip(micro_batch.lengths, (3, 1 if kind == "moco" else 3), strict=True):
        masked_flops += passes * 4 * 16 * int(side.sum() ** 2 - side @ side)
    assert criterion.compute_flops(*micro_batch.lengths) == counter.get_total_flops() - masked_flops
    assert sum(map(sum, micro_batch.lengths)) == sum(
        view.token_count for view in micro_batch.batch.view_batches
    )


@pytest.mark.parametrize(
    ("kind", "images"), [*((kind, False) for kind in OBJECTIVES), ("clip", True), ("moco", True)]
)
def test_distributed_run_matches_single_process(tmp_path, finish, kind, images):
    """Seven examples split unevenly over two ranks, and leave one of eight micro-batches empty."""

    def make_short_job(name, *overrides):
        short = "dropout=0", "optim=adamw", "trainer.max_steps=4", "tokens.before=[0]"
        return (use_digit_images if images else replace)(
            make_job(tmp_path / name, kind, *short, *overrides)
        )

    expected = finish(make_short_job("alone"))
    for accumulate in (1, 4):
        actual = finish(make_short_job(str(accumulate), f"batch.accumulate={accumulate}"), 2)
        faults.assert_runs_close(tmp_path / str(accumulate), tmp_path / "alone")
        assert actual["test"] == pytest.approx(expected["test"])
        for key in ("parameters", "train_tokens", "train_flops"):
            assert actual[key] == expected[key]


def test_two_ranks_match_two_micro_batches_with_dropout(tmp_path, finish):
    short = "objective.deletion=0", "optim=adamw", "trainer.max_steps=4"
    finish(make_job(tmp_path / "alone", "simcse", *short, "batch.accumulate=2"))
    finish(make_job(tmp_path / "shared", "simcse", *short), 2)
    faults.assert_runs_close(tmp_path / "shared", tmp_path / "alone")


@pytest.mark.parametrize(("kind", "world"), [("clip", 1), ("simcse", 1), ("moco", 1), ("moco", 2)])
def test_resumed_run_matches_uninterrupted_run(tmp_path, stop, finish, kind, world):
    uninterrupted, resumed = (make_job(tmp_path / name, kind) for name in ("whole", "broken"))
    finish(uninterrupted, world)
    stop(resumed, 7, world)
    checkpoint = checkpoints.load_checkpoint(checkpoints.list_checkpoints(resumed.directory)[0])
    assert ({"queue", "key.embedding.weight"} <= checkpoint.memory.keys()) == (kind == "moco")
    result = finish(resumed, world)
    assert faults.read_outputs(resumed.directory) == faults.read_outputs(uninterrupted.directory)
    weights = safetensors.torch.load_file(resumed.directory / "model.safetensors")
    assert (
        weights.keys() == checkpoint.weights.keys()
        and not weights.keys() & checkpoint.memory.keys()
    )
    assert result["parameters"] == sum(w.numel() for w in weights.values())
    rows = [row for row in small.read_metrics(resumed.directory) if row["val/log_rank"]]
    assert result["val"]["log_rank"] == min(float(row["val/log_rank"]) for row in rows)


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("simcse", ("dropout=0", "objective.deletion=0"), "views of objective=simcse would be eq"),
        ("moco", ("dropout=0", "objective.deletion=0"), "would be equal"),
        ("clip", ("arch=prefix",), "needs arch=encoder"),
        ("clip", ("trainer.strategy=fsdp",), "does not support FSDP"),
        ("clip", ("batch.examples=1",), "no negatives"),
        ("clip", ("loss.label_smoothing=0.1",), "no label smoothing"),
        ("clip", ("objective.temperature=0.001",), "at least 0.01"),
        ("clip", ("objective.pooling=max",), "one of mean, first"),
        ("moco", ("objective.momentum=1",), "objective.momentum"),
        ("moco", ("objective.score=probe",), "targets that name classes"),
    ],
    ids=str,
)
def test_settings_that_alter_the_loss_are_rejected(tmp_path, kind, overrides, message):
    with pytest.raises(InvalidInputError, match=message):
        run_job(make_job(tmp_path / "run", kind, *overrides))
    assert not (tmp_path / "run/result.json").exists()


def generate_labelled_words(count, seed):
    generator = np.random.default_rng(seed)
    classes = generator.choice([*LABELS], count)
    return [("".join(generator.choice([*LABELS[name]], 6)), name) for name in classes]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Untrained and CLIP-trained runs on words labelled with their classes."""
    directory = tmp_path_factory.mktemp("vectors")
    splits = {
        "train": generate_labelled_words(60, 0),
        "val": generate_labelled_words(9, 1),
        "test": generate_labelled_words(12, 2),
    }
    for steps in (0, 20):
        for seed in (0, 1):
            keys = f"trainer.max_steps={steps}", f"seed={seed}", "validation.every_steps=10"
            run_job(
                use_table_data(
                    make_job(directory / f"runs/{steps}-{seed}", "clip", *keys), directory, **splits
                )
            )
    return directory / "runs"


def test_loaded_run_embeddings_reproduce_test_scores(runs):
    for name in ("0-0", "20-0"):
        model, rows = archlab.load(runs / name), pd.read_parquet(runs / name / "test.parquet")
        sources, classes = model.embed([*rows.source]), model.embed([*LABELS], side="target")
        assert np.linalg.norm(sources, axis=1) == pytest.approx(1)
        nearest = np.array([*LABELS])[(sources @ classes.T).argmax(1)]
        assert [*nearest] == [*rows.hypothesis]
        assert [*(nearest == rows.references.str[0])] == [*rows.recall1]
    assert rows.recall1.mean() > 0.9
    for call in (lambda: model.generate(["abc"]), lambda: model.score(["abc"], ["a"])):
        with pytest.raises(InvalidInputError, match="embed"):
            call()


def test_evaluate_supports_each_scoring_mode(runs, monkeypatch, capsys):
    def run_evaluate(*overrides):
        monkeypatch.setattr(sys, "argv", ["evaluate", f"run={runs / '20-0'}", *overrides])
        evaluate.main()
        return json.loads(capsys.readouterr().out)

    recorded = json.loads((runs / "20-0/result.json").read_text())["test"]
    assert recorded.items() <= run_evaluate().items() and recorded["candidates"] == 3
    (small_table := runs.parent / "few.tsv").write_text(
        "aabbcc\ta\nddeeff\tb\ngghhii\tc\nihgihg\tc\n"
    )
    reverse_scores = run_evaluate("objective.score=reverse-retrieval", f"data.test={small_table}")
    assert (reverse_scores["recall1"], reverse_scores["candidates"]) == (1, 4)
    probe_scores = run_evaluate("objective.score=probe", "objective.probe_examples=30")
    assert probe_scores["probe_accuracy"] > 0.9 and probe_scores["probe_examples"] == 30
    for invalid_override in ("objective.pooling=first", "objective.score=reverse-retrieval"):
        with pytest.raises(SystemExit):
            run_evaluate(invalid_override)


def test_linear_probe_rejects_changed_training_data(tmp_path, monkeypatch, capsys):
    training_job = make_job(
        tmp_path / "run", "moco", "objective.score=probe", "trainer.max_steps=0"
    )
    run_job(
        use_table_data(
            training_job,
            tmp_path,
            train=generate_labelled_words(20, 0),
            val=generate_labelled_words(5, 1),
            test=generate_labelled_words(5, 2),
        )
    )
    use_table_data(
        training_job, tmp_path, train=generate_labelled_words(20, 0) + generate_labelled_words(5, 2)
    )
    monkeypatch.setattr(sys, "argv", ["evaluate", f"run={training_job.directory}"])
    with pytest.raises(SystemExit):
        evaluate.main()
    assert "The train data has changed" in capsys.readouterr().err


def test_audit_accepts_image_views_and_detects_text_overlap(tmp_path):
    assert not audit_corpus(Recipe(use_digit_images(make_job(tmp_path, "moco")).config).corpus)[1]
    pairs = [("ab", "cd"), ("ef", "gh")]
    training_job = use_table_data(
        make_job(tmp_path, "simcse"), tmp_path, train=pairs, val=pairs[:1], test=pairs
    )
    assert "Training holds 2 of the test sources" in str(
        audit_corpus(Recipe(training_job.config).corpus)[1]
    )


def test_report_includes_untrained_baseline_with_intervals(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["report", str(runs), f"out={tmp_path}"])
    report.main()
    untrained, trained = (row for _, row in pd.read_csv(tmp_path / "report.csv").iterrows())
    assert untrained["train_flops"] == 0 < trained["train_flops"]
    assert untrained["test.recall1.low"] < untrained["test.recall1"] < trained["test.recall1"]


def test_init_from_embedder_keeps_its_keys_or_notes_changes(runs):
    def list_notes(*overrides):
        recipe = Recipe(compose([f"init={runs / '20-0'}", *overrides]))
        return recipe.build_criterion(recipe.meta_model).notes

    assert not list_notes("objective=clip")
    assert "init has objective.towers=2," in list_notes("objective=clip", "objective.towers=1")[0]


def test_image_views_differ_across_epochs_and_seeds(tmp_path):
    train = Recipe(use_digit_images(make_job(tmp_path, "moco")).config).corpus.train
    shifts = np.array(
        [
            StepBatchSampler(train, seed, 1)._shuffle_epoch(n)[2]
            for seed in (0, 1)
            for n in range(20)
        ]
    )
    assert len(train.get_batch(0 * shifts, shifts).images.unique(dim=0)) == 40


def test_simcse_initializes_from_masked_lm(tmp_path):
    (tmp_path / "text").write_text(
        "".join(f"{word} {name}\n" for word, name in generate_labelled_words(400, 0))
    )
    model_overrides = *COMMON, "tokenizer=char", "model.head=dense", "model.tie_embeddings=false"
    first = faults.make_job(
        tmp_path / "first", *model_overrides, "objective=masked-lm", "trainer.max_steps=2"
    )
    first.config["data"] = small.compose_config("data=text", "data.context=16")["data"]
    first.config["data"]["train"] = str(tmp_path / "text")
    run_job(first)
    second = make_job(tmp_path / "second", "simcse", *model_overrides, "trainer.max_steps=0")
    second.config["init"] = str(first.directory)
    with pytest.raises(InvalidInputError, match="If they are labels"):
        run_job(use_table_data(second, tmp_path, train=generate_labelled_words(60, 1)))
    second.config["objective"]["score"] = "probe"
    run_job(second)
    pretrained_weights, simcse_weights = (
        safetensors.torch.load_file(j.directory / "model.safetensors") for j in (first, second)
    )
    assert simcse_weights.keys() - pretrained_weights.keys() == {"projections.0.0.weight"}
    assert 0.1 < simcse_weights.pop("projections.0.0.weight").std() < 0.5  # Xavier initialisation
    assert all(
        torch.equal(simcse_weights[name], pretrained_weights[name]) for name in simcse_weights
    )
    assert not any(name.startswith(("head.", "unembedding.")) for name in simcse_weights)
