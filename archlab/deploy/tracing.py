"""Capture prefill and step with `torch.export`. Every format is converted from that capture."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache, partial
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_map_only

from archlab.deploy.modules import DecodingStages, Tensors
from archlab.errors import InvalidInputError
from archlab.model.transformer import Transformer

BATCH_SIZE, BEAM_COUNT, SOURCE_LENGTH, SLOT_COUNT = 3, 2, 5, 7  # tracing specialises sizes 0 and 1
ExampleInputs = tuple[tuple[Any, ...], tuple[Any, ...]]  # arguments and their dynamic axes


def get_dynamic_axes(name: str, slot_axis_name: str = "slots") -> dict[int, str]:
    """Return the name of each dynamic axis of the state tensor `name`, by axis index."""
    if name == "seen":
        return {0: "batch", 1: "beams", 2: slot_axis_name}
    return {0: "batch", 2: "source" if name.startswith("source_") else slot_axis_name}


def build_example_inputs(stages: DecodingStages) -> tuple[ExampleInputs, ExampleInputs]:
    """Return the example inputs of prefill and of step."""
    ids = torch.zeros(BATCH_SIZE, SOURCE_LENGTH, dtype=torch.long)
    lengths = torch.full((BATCH_SIZE,), SOURCE_LENGTH)
    sizes = {"batch": BATCH_SIZE, "beams": BEAM_COUNT, "source": SOURCE_LENGTH, "slots": SLOT_COUNT}
    state = {}
    for name, x in stages.prefill(ids, lengths).items():
        dynamic_sizes = {axis: sizes[label] for axis, label in get_dynamic_axes(name).items()}
        state[name] = x.new_ones([dynamic_sizes.get(axis, n) for axis, n in enumerate(x.shape)])
    tokens, batch_axis = ids[:, :BEAM_COUNT].clone(), {0: "batch"}
    return (
        ((ids, lengths), (batch_axis | {1: "source"}, batch_axis)),
        (
            (tokens, lengths, state),
            (batch_axis | {1: "beams"}, batch_axis, {n: get_dynamic_axes(n) for n in state}),
        ),
    )


def export_programs(model: Transformer, weights: Tensors) -> list[ExportedProgram]:
    """Export prefill and step with `weights` as first argument, so that neither stores a copy."""
    stages = DecodingStages(model).eval()

    class Unweighted(nn.Module):
        def forward(self, tensors: list[Tensor], *inputs: Any) -> Tensors:
            named_weights = {f"model.{name}": x for name, x in zip(weights, tensors, strict=True)}
            return torch.func.functional_call(stages, named_weights, inputs, tie_weights=False)

    dimension = cache(partial(Dim, min=1))
    programs = [
        torch.export.export(
            Unweighted(),
            ([*weights.values()], *arguments),
            dynamic_shapes=([None] * len(weights), tree_map_only(str, dimension, axes)),
            strict=False,
        )
        for arguments, axes in build_example_inputs(stages)
    ]
    for program in programs:
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it contains local paths
    return programs


@contextmanager
def guard_tracing(format: str) -> Iterator[None]:
    """Silence the tracer's output, and convert its exceptions to `InvalidInputError`.

    A trace that succeeds but is wrong is caught later, by the comparison of logits.
    """
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()), torch.no_grad():
            yield
    except InvalidInputError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # the ONNX exporter wraps the cause in generic advice
            cause = cause.__cause__
        raise InvalidInputError(
            f"format={format} cannot trace this model: {' '.join(str(cause).split()):.400} "
            "A variant's forward must not branch on values, and must write x.shape[0] for len(x)."
        ) from error
    finally:
        logging.disable(level)
