"""A scaled-down training run that detects whether two code versions compute the same values.

The probe runs on one CPU thread in float32 with seed 0, so it is the same for every seed, machine
and execution key. Changing what it measures under an existing name invalidates stored runs.
"""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from archlab import build
from archlab.batch import Batch
from archlab.config.composition import select_result_keys
from archlab.data.cache import compute_digest
from archlab.data.objectives.contrastive import RankingSplit
from archlab.data.split import Split
from archlab.decoding.search import DecodingRequest, Search
from archlab.errors import InvalidInputError
from archlab.evaluation import metrics, scoring
from archlab.inference.predictor import Predictor, Task
from archlab.inference.verification import (
    FORWARD_TOLERANCE,
    SavedModel,
    measure_outputs,
    measure_tensor,
    run_probe,
)
from archlab.model.kernels.auto import Auto
from archlab.model.kernels.kernel import Kernel
from archlab.model.transformer import Transformer
from archlab.model.weights import get_inference_weights
from archlab.pretrained import WeightSource
from archlab.runs import sources, syntax
from archlab.runs.behaviour import Behaviour, Measurement, Probe, is_package_module
from archlab.runs.settings import hash_json
from archlab.runtime import hardware
from archlab.runtime.snapshot import PACKAGE_SOURCES, compute_once
from archlab.training.criteria.criterion import Criterion, iterate_micro_batches
from archlab.training.optimizer_step import OptimizerStep
from archlab.training.recipe import BatchConfig, Recipe

STEP_COUNT, LEARNING_RATE = 3, 0.01
STEP_TOLERANCE = 1e-3  # rounding may flip a ReLU, or the sign of a small gradient
STEP_TOKENS, OUTPUT_LENGTH = 512, 6
MAX_WIDTH, HEAD_WIDTH = 128, 8  # a wider model is probed with heads this narrow
# What determines a result and lies outside the probe. An edit within one version is a change.
UNPROBED_MODULES = (
    *("archlab.training.run", "archlab.training.callback", "archlab.training.averaging"),
    *(
        "archlab.training.module",
        "archlab.training.strategies",
        "archlab.training.acceleration.thread_parallel",
    ),
    *("archlab.evaluation.retrieval", "archlab.evaluation.linear_probe"),
)
# The same, where a user's class prevents any probe.
COMPUTING_PACKAGES = (
    "archlab.model",
    "archlab.data",
    "archlab.training",
    "archlab.decoding",
    "archlab.evaluation",
)
GPU_KERNELS = {name: f"archlab.model.kernels.{name}" for name in ("flash", "flex")}


def get_behaviour(recipe: Recipe) -> Behaviour:
    """Probe `recipe` once per snapshot. Raise if another process measured a different behaviour."""
    models = [m.digest for m in (recipe.teacher, get_pretrained_origin(recipe)) if m]
    models.append(
        recipe.origin.tokenizer.digest if recipe.origin and recipe.origin.tokenizer else ""
    )
    config = {key: recipe.config[key] for key in recipe.config.keys() - {"seed", "init"}}
    key = "behaviour", hash_json(select_result_keys(config), models)
    hashes, environment = recipe.corpus.hashes, sources.hash_environment(recipe.config)
    # Processes with equal code share one measurement.
    actual = compute_once((*key, environment or os.getpid()), lambda: measure_behaviour(recipe))
    expected, expected_hashes = compute_once(key, lambda: (actual, hashes))
    change = "the data" if hashes != expected_hashes else expected.describe_change(actual)
    if change:
        raise InvalidInputError(
            f"This job's process differs from the command that launched it in {change}. "
            "Run the command again, in a new process."
        )
    return actual


def get_pretrained_origin(recipe: Recipe) -> WeightSource | None:
    """Return the origin if its weights are converted from another library's."""
    return recipe.origin if str(recipe.config["init"]).startswith("hf:") else None


def measure_behaviour(recipe: Recipe) -> Behaviour:
    has_user_code = bool(sources.list_user_packages(recipe.config))
    probe: Probe = {}
    with hardware.use_threads(1), torch.enable_grad(), ExitStack() as stack:
        lines = stack.enter_context(syntax.trace_lines()) if has_user_code else set()
        for is_narrow in dict.fromkeys([recipe.meta_model.design.size.width > MAX_WIDTH, False]):
            # A user's class may need the real width.
            probe = probe or run_probe(recipe.config, partial(measure_training, recipe, is_narrow))
    user_sources = sources.read_user_sources(recipe.config)
    unprobed = syntax.hash_unprobed_code(user_sources, lines)
    kernel = recipe.meta_model.design.kernel
    is_replaced = type(kernel) is not type(select_cpu_kernel(recipe, thread_count=1))
    has_unprobed_kernel = is_replaced and not is_package_module(type(kernel).__module__)
    hashed = {name: PACKAGE_SOURCES[name] for name in (*UNPROBED_MODULES, *GPU_KERNELS.values())}
    if not probe:
        hashed |= {n: s for n, s in PACKAGE_SOURCES.items() if n.startswith(COMPUTING_PACKAGES)}
    if has_unprobed_kernel or not probe:
        hashed |= user_sources
    for name, source in hashed.items():
        unprobed |= syntax.hash_definitions(name, source.content)
    return Behaviour(probe, sources.hash_modules(recipe.config), unprobed)


def copy_for_cpu(recipe: Recipe, **attributes: object) -> Recipe:
    """Return a shallow copy of `recipe` that trains on the CPU in float32, with `attributes`."""
    copied = copy.copy(recipe)
    trainer = replace(recipe.trainer, accelerator="cpu", precision="32-true", strategy="auto")
    vars(copied).pop("order", None)
    vars(copied).update(attributes, trainer=trainer)
    return copied


def select_cpu_kernel(recipe: Recipe, thread_count: int) -> Kernel:
    """Return the recipe's kernel for `thread_count` CPU threads, or `auto`'s if it needs a GPU."""
    design = recipe.meta_model.design
    requirements = replace(
        build.get_kernel_requirements(design, "cpu", half=False, training=True),
        threads=thread_count,
    )
    kernel = design.kernel.resolve_kernel(requirements)
    return Auto().resolve_kernel(requirements) if kernel.lacks(requirements) else kernel


def run_steps(criterion: Criterion, rates: Sequence[float]) -> Iterator[Tensor]:
    """Take one optimiser step at each of `rates`. Yield its loss, then its gradient norms."""
    recipe, model = criterion.recipe, criterion.model
    criterion.initialize_state({})
    optimizer_step = OptimizerStep(model, recipe.optim.optimizer(model), recipe.optim.clip)
    micro_batches = iterate_micro_batches(recipe, 0)
    for rate in rates:
        losses = []
        for micro_batch in islice(micro_batches, recipe.batch.accumulate):
            loss, columns = criterion(micro_batch)
            if loss.requires_grad:  # otherwise the criterion has computed the gradients
                loss.backward()
            losses.append(columns[0])
        norms = optimizer_step(rate)
        criterion.finish_step()
        yield torch.cat([torch.stack(losses).sum()[None], norms])


def measure_training(original: Recipe, is_narrow: bool) -> Probe:
    corpus, config = original.corpus, copy.deepcopy(original.config)
    config |= {"seed": 0, "gradient_checkpointing": 0}
    config["decode"]["max_length"] = OUTPUT_LENGTH
    if is_narrow:
        head_width = config["size"]["head_width"] and HEAD_WIDTH
        config["size"] |= {"width": HEAD_WIDTH * config["size"]["heads"], "ffn": None}
        config["size"]["head_width"], config["model"]["pruned"] = head_width, None
    order = original.build_sampler(seed=0)
    example_count = np.clip(STEP_TOKENS // order.token_counts.mean(), 2, 8)
    batching = BatchConfig(
        int(min(example_count, len(corpus.train))), None, 1, original.batch.consecutive
    )
    recipe = copy_for_cpu(original, config=config, seed=0, batch=batching, origin=None)
    model = recipe.build_model(select_cpu_kernel(recipe, thread_count=1))
    probe = {"the initial weights' summary": measure_weights(get_inference_weights(model))}
    if origin := get_pretrained_origin(original):
        summary = measure_weights(origin.load_weights())
        probe[f"the summary of {origin.digest:.8}'s weights"] = summary

    step_count = original.trainer.max_steps
    batches = [order.get_batch(step) for step in (0, step_count // 2, max(step_count - 1, 0))]
    probe["the order of the training examples"] = measure_batches(batches)
    probe["the encoding of held-out examples"] = measure_batches(
        [split.get_batch(np.arange(min(len(split), 8))) for split in (corpus.val, corpus.test)]
    )
    flops = original.build_criterion(model, allow_thread_parallel=False).compute_flops(
        batches[0].source_lengths, batches[0].target_lengths
    )
    probe["the FLOP count"] = Measurement([flops], FORWARD_TOLERANCE)
    probe["the validation schedule"] = Measurement(
        [original.validation_interval, *original.averaged_steps]
    )

    perturb_parameters(model)
    task = Task.from_splits(corpus.train, corpus.val, corpus.test)
    predictor = SavedModel(
        config, corpus.tokenizer, get_inference_weights(model), task
    ).build_predictor()
    probe |= measure_outputs(predictor) | measure_scoring(predictor, corpus.test)
    initial_parameters = previous_update = copy_parameters(model)
    rates = [LEARNING_RATE] * min(STEP_COUNT, step_count)
    for step, values in enumerate(
        run_steps(recipe.build_criterion(model, allow_thread_parallel=False), rates), 1
    ):
        update = [
            new - old for new, old in zip(copy_parameters(model), initial_parameters, strict=True)
        ]
        # Each step starts from the same weights, so that rounding errors cannot compound.
        for parameter, old in zip(model.parameters(), initial_parameters, strict=True):
            parameter.detach().copy_(old)
        update_norm = torch.stack([x.norm() for x in update]).norm()
        # Weight decay is parallel to the weights, and momentum to the previous update.
        cosines = [
            compute_mean_cosine(update, other) for other in (initial_parameters, previous_update)
        ]
        probe |= {
            f"the loss of probe step {step}": measure_tensor(values[0], FORWARD_TOLERANCE),
            f"a gradient norm of probe step {step}": measure_tensor(values[1:], STEP_TOLERANCE),
            f"the update's size in probe step {step}": measure_tensor(update_norm, STEP_TOLERANCE),
            # The leading 1.0 makes the tolerance absolute.
            f"the update's direction in probe step {step}": Measurement(
                [1.0, *cosines], STEP_TOLERANCE
            ),
        }
        previous_update = update
        # `attention=auto` selects a different kernel with multiple threads.
        model.design = replace(model.design, kernel=select_cpu_kernel(recipe, 1 + step % 2))
    return probe


def copy_parameters(model: Transformer) -> list[Tensor]:
    return [parameter.detach().to(torch.float64, copy=True) for parameter in model.parameters()]


def compute_mean_cosine(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """Average the cosine similarity over the pairs of matrices."""
    pairs = [(a.flatten(), b.flatten()) for a, b in zip(first, second, strict=True) if a.ndim > 1]
    return float(torch.stack([F.cosine_similarity(a, b, dim=0) for a, b in pairs]).mean())


@torch.no_grad()
def perturb_parameters(model: Transformer) -> None:
    """Add noise to the weights, since an identity-initialised block would hide its computation."""
    generator = torch.Generator().manual_seed(0)
    for _, parameter in sorted(model.named_parameters()):
        scale = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=scale / 2)


def measure_weights(weights: Mapping[str, Tensor]) -> Measurement:
    """Sum each tensor's root mean square and mean, and its correlation with a fixed wave."""
    summary = torch.zeros(3, dtype=torch.float64)
    for tensor in weights.values():
        values = tensor.flatten()[:: tensor.numel() // 2**16 + 1].double()
        wave = torch.arange(len(values), dtype=torch.float64).square().sin()
        count = max(len(values), 1)
        summary += (
            torch.stack([values.norm(), values.sum() / count**0.5, values @ wave]) / count**0.5
        )
    return measure_tensor(summary, FORWARD_TOLERANCE / 10)


def measure_batches(batches: Sequence[Batch]) -> Measurement:
    names = "source", "source_lengths", "target", "target_lengths"
    return Measurement(
        compute_digest([getattr(b, n).numpy().tobytes() for b in batches for n in names])
    )


class SyntheticSteps:
    """Logits that depend on the last token alone, and often favour the end token, which is 0."""

    def __call__(self, tokens: Tensor) -> Tensor:
        phases = (tokens[..., None] + 2.0) * torch.arange(1, 12, dtype=torch.float64) ** 2
        return (2 * phases.sin() + (torch.arange(11) == 0) / 2).float()

    def reorder(self, parents: Tensor) -> None: ...

    def keep(self, rows: Tensor) -> None: ...


def measure_search(search: Search) -> Measurement:
    """Search on synthetic logits, under which hypotheses end at different lengths."""
    indices = torch.arange(16)
    prompts, seeds = indices.new_empty(16, 0), [(0, index) for index in range(16)]
    request = DecodingRequest(indices + 1, 0, torch.tensor([10]), 4 + indices, prompts, seeds)
    return Measurement(compute_digest(search(SyntheticSteps(), request)))


def measure_scoring(predictor: Predictor, split: Split) -> Probe:
    """Measure the evaluation of a few examples, the search, and metrics on altered references."""
    if isinstance(split, RankingSplit):
        return {}
    columns = scoring.evaluate(predictor, split, limit=4).columns
    probe = {
        f"the {name} statistics of a test example": measure_tensor(
            torch.tensor(column), FORWARD_TOLERANCE
        )
        for name, column in columns.items()
        if isinstance(column, np.ndarray)
    }
    if not (split.generates and predictor.model.generates):
        return probe
    references = split.get_references(np.arange(min(len(split), 8)))
    hypotheses = [
        f"{text[2:200]}, {text[:2].upper()}" if index else text[:200]
        for index, (text, *_) in enumerate(references)
    ]
    statistics = metrics.compute_text_statistics(hypotheses, references, split.bleu_tokenize)
    statistics |= {name: columns[name] for name in ("nll", "tokens", "bytes")}
    totals = {name: column.sum(0) for name, column in statistics.items()}
    for name, value in metrics.compute_corpus_scores(totals, len(references)).items():
        probe[f"the metric {name}"] = Measurement([value], FORWARD_TOLERANCE)
    return probe | {
        "the search's output": measure_search(predictor.decoder.search),
        "the output length limit": Measurement(
            [predictor.task.compute_output_limit(predictor.task.longest_source)]
        ),
    }
