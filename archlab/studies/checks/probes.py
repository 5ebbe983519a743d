"""Test an untrained model for information leaks, its FLOP count, and overfitting one batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from archlab import build
from archlab.batch import Batch, Example, ImageTokens
from archlab.data.objectives.views import ContrastiveBatch
from archlab.data.split import Split
from archlab.model.embedder import Embedder
from archlab.model.flops import TOLERANCE, UncountedOperatorError, count_flops
from archlab.model.kernels.reference import Reference
from archlab.model.kernels.sdpa import Sdpa
from archlab.model.patterns.pattern import Pattern
from archlab.model.stack import Stack
from archlab.model.sublayer import find_parts
from archlab.model.transformer import Transformer
from archlab.studies.checks.cost import MinimalTrainer
from archlab.training.recipe import Recipe

OVERFIT_EXAMPLES, OVERFIT_STEPS, OVERFIT_LOSS_RATIO = 4, 300, 0.1
FLOP_TEST_TOKENS = 128  # maximum source length and target length
# Relative to the largest logit. Equal shapes give almost equal rounding errors.
SAME_SHAPE_TOLERANCE, RESHAPED_TOLERANCE = 1e-4, {False: 1e-3, True: 0.1}  # keyed by use of bf16


@dataclass(frozen=True)
class ProbeResult:
    passed: bool
    message: str


def get_example(split: Split, index: int) -> Example:
    indices = np.array([index])
    return split.get_inputs(indices)[0], split.get_batch(indices).target.tolist()


def has_discrete_choices(model: nn.Module) -> bool:
    """Return whether `model` makes discrete choices from activations, which rounding can flip."""
    return any(getattr(module, "discrete", False) for module in model.modules())


def disable_dropout(recipe: Recipe) -> Recipe:
    overrides = {"dropout": 0.0, "model": recipe.config["model"] | {"attention_dropout": 0.0}}
    copied = Recipe(recipe.config | overrides, recipe.origin)
    copied.corpus = recipe.corpus
    return copied


@torch.no_grad()
def perturb_parameters(model: nn.Module) -> None:
    """Add noise to the parameters, since a block initialised to the identity would hide a leak."""
    for p in model.parameters():
        p.add_(torch.randn_like(p), alpha=p.shape[-1] ** -0.5 if p.ndim > 1 else 0.1)


@torch.no_grad()
def probe_embedding_leaks(recipe: Recipe) -> ProbeResult:
    """Test that embeddings do not depend on the batch, which could reveal the positive pair."""
    model, train = cast(Embedder, MinimalTrainer(recipe).model), recipe.corpus.train
    model.double().eval().design = replace(model.design, kernel=Sdpa())
    perturb_parameters(model)
    sample = np.random.default_rng(recipe.seed).permutation(len(train))[:OVERFIT_EXAMPLES]

    def embed_examples(indices: np.ndarray) -> Tensor:
        return torch.cat(
            [
                *map(
                    model.compute_embeddings,
                    cast(ContrastiveBatch, train.get_batch(indices)).view_batches,
                    (0, 1),
                )
            ],
            1,
        )

    max_change = float(
        (embed_examples(sample) - torch.cat([*map(embed_examples, sample[:, None])])).abs().max()
    )
    if not max_change <= SAME_SHAPE_TOLERANCE:
        return ProbeResult(
            False, f"A vector uses other examples of the batch: it changes by {max_change:.2g}."
        )
    return ProbeResult(True, f"{len(sample)} examples have the same vectors alone and together.")


def leaks(recipe: Recipe) -> ProbeResult:
    """Test that logits do not depend on later tokens or on other examples of the batch.

    The test uses the kernel and precision of training, unless the model needs exact arithmetic.
    """
    # Discrete choices reorder tokens, which changes their dropout masks and rounding errors.
    needs_exact = has_discrete_choices(recipe.meta_model) or not all(
        part.steady for part in find_parts(recipe.meta_model)
    )
    trainer = MinimalTrainer(disable_dropout(recipe) if needs_exact else recipe)
    train = recipe.corpus.train
    model, vocabulary_size = trainer.model, recipe.corpus.tokenizer.size
    use_bf16 = recipe.trainer.uses_bf16 and not needs_exact
    if needs_exact:
        model.double().design = replace(model.design, kernel=Sdpa())
    perturb_parameters(model)
    indices = np.array([train.source_lengths.argmax(), train.target_lengths.argmax()])
    other, (source, target) = (get_example(train, index) for index in indices)
    on_source = recipe.loss.on_source

    @torch.no_grad()
    def compute_logits(probed: Example, neighbour: Example | None = other) -> Tensor:
        """Return the source (if `on_source`) and target logits of `probed` between neighbours."""
        batch = Batch.from_examples([neighbour, probed, neighbour] if neighbour else [probed])
        batch = replace(
            batch,
            prediction_indices=train.get_batch(
                indices[[0, 1, 0] if neighbour else [1]]
            ).prediction_indices,
        )
        torch.manual_seed(0)  # the same dropout
        with torch.autocast(trainer.device.type, torch.bfloat16, use_bf16):
            hidden = model.compute_hidden_states(batch, on_source)
            lengths = [batch.source_lengths] * on_source + [batch.target_lengths]
            rows = hidden.split(torch.cat(lengths).tolist())[len(batch) // 2 :: len(batch)]
            return model.compute_logits(torch.cat(rows)).float()

    def perturb_tokens(tokens: Sequence[int], start: int = 0) -> list[int]:
        if isinstance(tokens, ImageTokens):
            return ImageTokens(255 - tokens.pixels, len(tokens))
        return [*tokens[:start], *((token + 1) % vocabulary_size for token in tokens[start:])]

    def iterate_trials(training: bool) -> Iterator[tuple[str, Tensor, float]]:
        """Yield what was perturbed, the logits that must be unchanged, and the tolerance."""
        source_count = len(source) * on_source
        for i in select_positions(len(target)):
            perturbed = compute_logits((source, perturb_tokens(target, i)))[: source_count + i + 1]
            yield (
                f"target token {i + 1} or a later one, in predicting it",
                perturbed,
                SAME_SHAPE_TOLERANCE,
            )
        for i in select_positions(source_count)[1:]:
            perturbed = compute_logits((perturb_tokens(source, i), target))[:i]
            yield (
                f"source token {i + 1} or a later one, in predicting it",
                perturbed,
                SAME_SHAPE_TOLERANCE,
            )
        neighbour = perturb_tokens(other[0]), perturb_tokens(other[1])
        yield (
            "another example of the batch",
            compute_logits((source, target), neighbour),
            SAME_SHAPE_TOLERANCE,
        )
        if not training:  # dropout would differ
            alone = compute_logits((source, target), None)
            yield "the example's index in the batch", alone, RESHAPED_TOLERANCE[use_bf16]

    trial_count = 0
    for mode in ("training", "evaluation"):
        model.train(mode == "training")
        baseline = compute_logits((source, target))
        if not baseline.isfinite().all():
            return ProbeResult(False, f"In {mode}, the logits are not finite.")
        for cause, perturbed, tolerance in iterate_trials(model.training):
            trial_count += 1
            change = float(
                (perturbed - baseline[: len(perturbed)]).abs().max() / baseline.abs().max()
            )
            if not change <= tolerance:
                return ProbeResult(
                    False, f"In {mode}, the model uses {cause}: logits change by {change:.2%}."
                )
    return ProbeResult(
        True, f"No logit saw a later token or another example, in {trial_count} trials."
    )


def select_positions(length: int) -> list[int]:
    """Return the first positions, as a leak may affect only alternate ones, and a spaced sample."""
    return sorted({*range(min(length, 6)), *range(0, length, max(length // 6, 1))})


def compare_flops(recipe: Recipe) -> ProbeResult:
    """Compare the model's FLOP count with what torch measures in a forward and backward pass.

    The example has random tokens and the median lengths of the training split. It runs with the
    reference kernel, which computes all scores, so a sparse pattern is counted as a full one.
    """
    train, tokenizer = recipe.corpus.train, recipe.corpus.tokenizer
    torch.manual_seed(recipe.seed)
    design = build.design(recipe.config, tokenizer.size, tokenizer.bos, tokenizer.infilling_ids)
    model = build.model(recipe.config, replace(design, kernel=Reference()))
    model.to(recipe.trainer.device).eval()
    source, target = (
        torch.randint(tokenizer.size, [min(int(np.median(lengths)), FLOP_TEST_TOKENS)]).tolist()
        for lengths in (train.source_lengths, train.target_lengths)
    )
    batch = Batch.from_examples([(source, target)])
    if not model.generates:
        batch = replace(batch, prediction_indices=torch.arange(len(target)) % len(source))
    try:
        with count_flops() as counter:
            if isinstance(model, Embedder):
                model.compute_embeddings(batch).sum().backward()
            else:
                model(batch, on_source=recipe.loss.on_source)[0].backward()
    except UncountedOperatorError as error:
        return ProbeResult(True, f"The count is not verified: {error}.")
    for module in model.modules():
        if isinstance(module, Transformer | Stack) and module.design.pattern.mask != "rule":
            module.design = replace(module.design, pattern=Pattern())
    if isinstance(model, Embedder):
        counted = model.count_embedding_flops(batch.source_lengths, images=False)
    else:
        counted = model.count_training_flops(
            batch.source_lengths, batch.target_lengths, recipe.loss.on_source
        )
        counted += 3 * int(model.auxiliary_outputs.flops)
        # The batch has no image.
        counted -= model.vision.count_training_flops(1) if model.vision else 0
    measured = counter.get_total_flops()
    message = f"On one example, the model counts {counted:,} FLOPs and torch measures {measured:,}."
    if abs(counted - measured) <= TOLERANCE * measured:
        return ProbeResult(True, message)
    remedy = "Define or correct `flops` on your class: matching and train_flops depend on it."
    return ProbeResult(False, f"{message} {remedy}")


def overfits(recipe: Recipe) -> ProbeResult:
    """Test that the run's optimiser and learning rate can overfit a few examples."""
    no_dropout, corpus = disable_dropout(recipe), recipe.corpus
    indices = np.random.default_rng(recipe.seed).permutation(len(corpus.train))[:OVERFIT_EXAMPLES]
    trainer, batch, losses = MinimalTrainer(no_dropout), corpus.train.get_batch(indices), []
    for step in range(1, OVERFIT_STEPS + 1):
        losses.append(trainer.run_step([batch], recipe.optim.lr * min(step / 10, 1))["train/nll"])
        if not losses[-1] > OVERFIT_LOSS_RATIO * losses[0]:  # or is not a number
            break
    passed = losses[-1] <= OVERFIT_LOSS_RATIO * losses[0]
    message = (
        f"On {len(batch)} examples, NLL went from {losses[0]:.2f} to {losses[-1]:.2f} "
        f"in {step} steps."
    )
    remedy = f" It should fall to a tenth. Try another optim.lr than {recipe.optim.lr:g}, or look "
    return ProbeResult(passed, message if passed else f"{message}{remedy}for a bug in the model.")
