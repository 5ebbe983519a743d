"""Thread-parallel training matches single-threaded training and is bitwise reproducible."""

import copy
from dataclasses import replace
from functools import partial
from itertools import pairwise

import faults
import pytest
import small
import torch

from archlab.batch import Batch
from archlab.config.composition import compose
from archlab.model.ffn import Relu
from archlab.training.acceleration import thread_parallel
from archlab.training.acceleration.executor import TwoThreadExecutor, partition_costs
from archlab.training.criteria.criterion import Criterion, MicroBatch
from archlab.training.module import DataModule
from archlab.training.optimizer_step import (
    OptimizerStep,
    ThreadParallelOptimizerStep,
    build_optimizer_step,
)
from archlab.training.recipe import Recipe
from archlab.training.run import run_job
from archlab.training.statistics import PartStatistics

OPTIONS = [
    f"{group}={name}"
    for group in ("position", "ffn", "pattern", "stack")
    for name in small.GROUPS[group]
    if name not in ("rope", "relu", "full", "plain")
]
PAIRS = small.make_examples([(5, 4), (1, 7), (0, 8), (6, 3), (4, 6), (7, 7), (5, 5), (8, 6)])


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(thread_parallel, "MIN_FLOPS", 0)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def recipe():
    return Recipe(small.compose_config(*small.RUN, "loss.label_smoothing=0.1"))


def run_step(criterion_class, model, recipe, batches):
    """Return the flat gradient, and the summed columns and part statistics of `batches`."""
    criterion, statistics, metrics = criterion_class(model, recipe), PartStatistics(model), 0
    full_batch = Batch.from_examples(PAIRS)
    model.zero_grad()
    for index in range(len(batches)):
        loss, columns = criterion(
            MicroBatch(batches, index, 1, (full_batch.source_lengths, full_batch.target_lengths))
        )
        assert loss.requires_grad == (criterion_class is Criterion)
        if loss.requires_grad:
            loss.backward()
        metrics += torch.cat([columns, *statistics.collect_counts()])
    assert torch.get_num_threads() == 2
    return torch.cat([p.grad.flatten() for p in model.parameters()]), metrics


@pytest.mark.parametrize("option", [*(f"arch={arch}" for arch in small.ARCHS), *OPTIONS])
def test_thread_parallel_step_matches_gradient_and_preserves_global_rng(recipe, option):
    model = small.build_model(option)
    batches = [Batch.from_examples(PAIRS[:4]), Batch.from_examples(PAIRS[4:])]
    assert thread_parallel.is_separable(model)
    expected = run_step(Criterion, model, recipe, [Batch.from_examples(PAIRS)])
    state = torch.get_rng_state()
    actual = run_step(thread_parallel.ThreadParallelStep, model, recipe, batches)
    assert small.compute_relative_error(actual[0], expected[0]) < 1e-4
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-4)
    assert torch.equal(state, torch.get_rng_state())


def test_gradient_checkpointing_reuses_dropout_masks(recipe):
    def compute_gradient(*overrides):
        return run_step(
            thread_parallel.ThreadParallelStep,
            small.build_model(*overrides),
            recipe,
            [Batch.from_examples(PAIRS)],
        )[0]

    expected = compute_gradient("dropout=0.3")
    assert torch.equal(expected, compute_gradient("dropout=0.3", "gradient_checkpointing=1"))
    assert small.compute_relative_error(expected, compute_gradient()) > 0.1


def test_reversible_stack_reuses_dropout_masks(recipe):
    model = small.build_model("arch=prefix", "stack=reversible", "dropout=0.3")
    reference = copy.deepcopy(model)
    reference.decoder.through = reference.decoder.forward_with_autograd
    actual, expected = (
        run_step(thread_parallel.ThreadParallelStep, m, recipe, [Batch.from_examples(PAIRS)])
        for m in (model, reference)
    )
    assert small.compute_relative_error(actual[0], expected[0]) < 1e-4


def test_threads_use_different_dropout_masks(recipe):
    """Both threads get the same example, so equal masks would give equal hidden states."""
    model, hidden_states = small.build_model("dropout=0.3"), []
    model.head.register_forward_hook(lambda _, inputs, __: hidden_states.append(inputs[0].detach()))
    run_step(
        thread_parallel.ThreadParallelStep, model, recipe, [Batch.from_examples(PAIRS[:1] * 2)]
    )
    assert small.compute_relative_error(*hidden_states) > 0.1


def test_threads_inherit_autocast_precision(recipe):
    model, dtypes = small.build_model("attention=sdpa"), []
    last_sublayer = model.decoder.blocks[-1].sublayers[-1]
    last_sublayer.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        run_step(thread_parallel.ThreadParallelStep, model, recipe, [Batch.from_examples(PAIRS)])
    assert dtypes == [torch.bfloat16] * 2


def test_unbalanced_batch_is_not_split():
    model = small.build_model()
    for lengths in [], [(5, 5)], [(20, 20), (2, 2), (3, 1)]:
        assert (
            thread_parallel.split_batch(model, Batch.from_examples(small.make_examples(lengths)))
            is None
        )
    first, second = thread_parallel.split_batch(
        model, Batch.from_examples(small.make_examples([(2, 2), (20, 20), (18, 18)]))
    )
    assert (first.source_lengths.tolist(), second.source_lengths.tolist()) == ([20], [2, 18])


def test_partition_is_more_balanced_than_greedy_assignment():
    costs = [8, 7, 6, 5, 4]  # greedy assignment gives sums of 17 and 13
    assert sum(c for c, side in zip(costs, partition_costs(costs), strict=True) if side) in (14, 16)
    assert (partition_costs([]), partition_costs([3]), sorted(partition_costs([2, 2]))) == (
        [],
        [0],
        [0, 1],
    )


def test_each_batch_is_planned_once_and_prefetched(monkeypatch):
    recipe = Recipe(small.compose_config(*small.RUN, "batch.examples=32", "batch.accumulate=2"))
    micro_batches = list(DataModule(recipe, recipe.trainer.max_steps - 2).train_dataloader())
    assert (
        all(a.next_batch is b.batch for a, b in pairwise(micro_batches))
        and not micro_batches[-1].next_batch
    )
    criterion = recipe.build_criterion(recipe.build_model())
    planned = []
    split_batch = thread_parallel.split_batch
    monkeypatch.setattr(
        thread_parallel, "split_batch", lambda m, b: planned.append(b) or split_batch(m, b)
    )
    actual = []
    for index, micro_batch in enumerate(micro_batches):
        actual.append(criterion(micro_batch)[1])
        assert [*map(id, planned)] == [id(s.batch) for s in micro_batches[: index + 2]]
    expected = [
        criterion(replace(micro_batch, next_batch=None))[1] for micro_batch in micro_batches
    ]
    assert torch.equal(torch.stack(actual), torch.stack(expected))


@pytest.mark.parametrize("optim", ["adamw", "muon"])
@pytest.mark.parametrize("ffn", ["relu", "moe"])
def test_thread_parallel_optimizer_step_matches_serial(optim, ffn):
    optim_config = Recipe(
        small.compose_config(*small.RUN, f"optim={optim}", "optim.weight_decay=0.1")
    ).optim
    results = []
    for step_class in (
        OptimizerStep,
        partial(ThreadParallelOptimizerStep, executor=TwoThreadExecutor()),
    ):
        model = small.build_model(f"ffn={ffn}")
        optimizer_step = step_class(model, optim_config.optimizer(model), 0.5)
        generator = torch.Generator().manual_seed(0)
        for step in range(3):
            for n, p in enumerate(model.parameters()):  # some are idle, as experts can be
                p.grad = torch.randn(p.shape, generator=generator) * bool((n + step) % 3)
            norms = optimizer_step(0.01 * (step + 1))
            assert all(p.grad is None for p in model.parameters())
        results.append([norms, *model.parameters()])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_thread_parallel_optimizer_step_handles_single_gradient(recipe):
    model = small.build_model()
    optimizer_step = ThreadParallelOptimizerStep(
        model, recipe.optim.optimizer(model), 1, TwoThreadExecutor()
    )
    weight = model.embedding.weight
    before, weight.grad = weight.detach().clone(), torch.ones_like(weight)
    assert (
        optimizer_step(0.1)[0] == pytest.approx(weight.numel() ** 0.5) and (weight != before).all()
    )


def test_custom_optimizer_uses_serial_step(recipe, tmp_path):
    """A custom optimiser may be an instance of torch's class, with hooks that must run once."""
    for case_recipe, expected_class in (
        (recipe, ThreadParallelOptimizerStep),
        (Recipe(faults.make_job(tmp_path).config), OptimizerStep),
    ):
        criterion = case_recipe.build_criterion(model := case_recipe.build_model())
        assert (
            case_recipe.is_thread_parallel
            and type(build_optimizer_step(criterion, case_recipe.optim.optimizer(model), None))
            is expected_class
        )


def test_worker_thread_error_propagates_to_caller(recipe):
    model = small.build_model("position=learned", "position.max_length=16")
    batch = Batch.from_examples(small.make_examples([(15, 15), (20, 8)]))
    with pytest.raises(IndexError):
        run_step(thread_parallel.ThreadParallelStep, model, recipe, [batch])
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(
    "overrides",
    [
        "model.attention_dropout=0.1",
        "ffn=moe ffn.capacity=1.0",
        "compile=true",
        "batch.accumulate=8",
        "batch.examples=3 data.train_lengths=5",
    ],
)
def test_incompatible_config_disables_thread_parallelism(overrides):
    assert Recipe(small.compose_config(*small.RUN)).is_thread_parallel
    assert not Recipe(small.compose_config(*small.RUN, *overrides.split())).is_thread_parallel


def test_thread_parallelism_depends_on_thread_count_not_seed(monkeypatch):
    recipes = [Recipe(small.compose_config(*small.RUN, f"seed={seed}")) for seed in range(6)]
    first_step_flops = [
        r.meta_model.count_training_flops(*map(torch.tensor, r.order.get_lengths(0)))
        for r in recipes
    ]
    assert (
        min(first_step_flops) < first_step_flops[0] or max(first_step_flops) > first_step_flops[0]
    )
    for flops, expected in (min(first_step_flops), True), (max(first_step_flops) + 1, False):
        monkeypatch.setattr(thread_parallel, "MIN_FLOPS", flops / 4)
        assert [recipe.is_thread_parallel for recipe in recipes] == [expected] * 6
    for flops in first_step_flops:
        monkeypatch.setattr(thread_parallel, "MIN_FLOPS", flops / 4)
        assert len({recipe.is_thread_parallel for recipe in recipes}) == 1
    monkeypatch.setattr(thread_parallel, "MIN_FLOPS", 0)
    torch.set_num_threads(1)
    assert not any(recipe.is_thread_parallel for recipe in recipes)


class CustomFeedForward(Relu):
    pass


def test_custom_part_disables_thread_parallelism():
    config = small.compose_config(*small.RUN)
    config["ffn"]["_target_"] = f"{__name__}.CustomFeedForward"
    assert not Recipe(config).is_thread_parallel


def test_small_model_uses_serial_step_and_fused_kernel(monkeypatch):
    monkeypatch.undo()
    for size, is_parallel, kernel in ("tiny", False, "sdpa"), ("base", True, "tiled"):
        recipe = Recipe(
            compose(["data=reverse", *small.RUN[1:3], *small.RUN[-3:-1], f"size={size}"])
        )
        assert (
            recipe.is_thread_parallel,
            recipe.build_design(thread_parallel=recipe.is_thread_parallel).kernel.name,
        ) == (is_parallel, kernel)


def test_thread_parallel_run_resumes_bitwise_and_matches_single_thread(tmp_path, stop, monkeypatch):
    monkeypatch.setattr("archlab.training.optimizer_step.is_builtin_optimizer", lambda _: True)
    batch_overrides = "batch.examples=16", "batch.accumulate=2"
    stop(faults.make_job(tmp_path / "broken", *batch_overrides), 7)
    results = [
        run_job(faults.make_job(tmp_path / name, *batch_overrides)) for name in ("broken", "whole")
    ]
    assert [(r["halves"], r["resumed_from_step"]) for r in results] == [(True, 7), (True, 0)]
    assert faults.read_outputs(tmp_path / "broken") == faults.read_outputs(tmp_path / "whole")
    run_job(faults.make_job(tmp_path / "two", *batch_overrides, "dropout=0.0"))
    torch.set_num_threads(1)
    assert not run_job(faults.make_job(tmp_path / "one", *batch_overrides, "dropout=0.0"))["halves"]
    faults.assert_runs_close(tmp_path / "two", tmp_path / "one", 3e-4)
