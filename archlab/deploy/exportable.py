"""Check that a config is exportable, and that exported graphs reproduce the model's logits."""

import torch

from archlab import build
from archlab.batch import Batch
from archlab.config.composition import Config
from archlab.decoding.graphs import Graphs, GraphSteps
from archlab.decoding.steps import CachedSteps, Steps
from archlab.errors import ExecutionError, InvalidInputError
from archlab.model.patterns.pattern import Pattern
from archlab.model.position import Position
from archlab.model.stack import Stack
from archlab.model.transformer import Transformer

FLOAT32_OVERRIDE = "decode.precision=32-true"  # tracing ignores the run's own precision
# Relative to the largest logit, keyed by `on_cpu`. GPUs default to TF32, with 10 mantissa bits.
TOLERANCE = {True: 2e-4, False: 1e-2}
TEST_CASES = (  # (source lengths, beam count), all different from the traced sizes
    ([1], 1),
    ([17, 0, 3, 9], 3),
    ([2, 150], 1),
    ([0], 4),
)
STEP_COUNT = 7  # enough for a cache to grow twice


def check_exportable(config: Config) -> None:
    """Raise `InvalidInputError` for the first option in `config` that graphs cannot express."""
    model, choices = build.build_meta_model(config, 8), config["choices"]
    design, overrides = model.design, {group: f"{group}={name}" for group, name in choices.items()}

    def has_discrete_module(in_stacks: bool) -> bool:
        modules = (m for m in model.modules() if isinstance(m, Stack) is in_stacks)
        return any(getattr(module, "discrete", False) for module in modules)

    is_two_dimensional = type(model.decoder.position).create_tracker is not Position.create_tracker
    for is_unsupported, option, reason in (
        (not model.generates, overrides["arch"], "it does not generate text"),
        (design.vision.image_spec, overrides["vision"], "graphs read tokens, not images"),
        (design.memory.stateful, overrides["memory"], "graphs carry no state between segments"),
        (type(design.pattern) is not Pattern, overrides["pattern"], "graphs attend to all tokens"),
        (is_two_dimensional, overrides["position"], "its positions depend on the tokens"),
        (has_discrete_module(False), overrides["ffn"], "its routing depends on the tokens"),
        (
            has_discrete_module(True),
            f"{overrides['stack']} with halting",
            "its depth depends on the tokens",
        ),
    ):
        if is_unsupported:
            raise InvalidInputError(
                f"{option} cannot be exported or quantised: {reason}. "
                "The run itself decodes and scores as before."
            )


def run_random_search(
    steps: Steps, row_count: int, beam_count: int, vocabulary_size: int
) -> torch.Tensor:
    """Return all logits of a seeded random search that reorders beams and drops one row."""
    generator, logits = torch.Generator().manual_seed(0), []
    for step in range(STEP_COUNT):
        logits.append(
            steps(
                torch.randint(vocabulary_size, (row_count, beam_count), generator=generator)
            ).flatten()
        )
        steps.reorder(torch.randint(beam_count, (row_count, beam_count), generator=generator))
        if step == STEP_COUNT // 2 and row_count > 1:
            row_count -= 1
            steps.keep(torch.arange(row_count, 0, -1))
    return torch.cat(logits)


@torch.inference_mode()
def compute_logit_error(model: Transformer, graphs: Graphs) -> float:
    """Return the maximum logit error of `graphs` against `model`, relative to the largest logit."""
    generator, vocabulary_size = torch.Generator().manual_seed(0), model.design.vocabulary
    max_length, errors = int(min(model.decoder.position.max_positions, 2**31)) - STEP_COUNT, []
    for lengths, beam_count in TEST_CASES:
        sources = [
            torch.randint(vocabulary_size, (min(n, max_length),), generator=generator)
            for n in lengths
        ]
        batch = Batch.from_examples([(source.tolist(), []) for source in sources])
        expected, actual = (
            run_random_search(steps, len(batch), beam_count, vocabulary_size)
            for steps in (
                CachedSteps(model, batch, beam_count, STEP_COUNT),
                GraphSteps(graphs, batch, model.compute_target_limits(batch.source_lengths)),
            )
        )
        errors.append((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    return float(torch.stack(errors).max())


def verify_graphs(model: Transformer, graphs: Graphs, format: str) -> float:
    """Return the logit error of `graphs`. Raise `ExecutionError` if it exceeds `TOLERANCE`."""
    try:
        error, tolerance = compute_logit_error(model, graphs), TOLERANCE[graphs.on_cpu]
        if error <= tolerance:
            return error
        reason = f"they differ by {error:.2g} of the largest logit; the tolerance is {tolerance:g}."
    except InvalidInputError as failure:
        reason = str(failure)
    raise ExecutionError(
        f"format={format} does not give PyTorch's logits, so nothing was written: {reason} "
        "A custom variant may depend on a size or a value that tracing treated as a constant."
    )
