"""Verify that a run's stored weights are intact and still reproduce its recorded outputs."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from archlab import build
from archlab.batch import Batch, Example, ImageTokens
from archlab.config.composition import Config
from archlab.data.objectives.seq2seq import Seq2Seq
from archlab.data.tokenizer import Tokenizer
from archlab.decoding.decoder import get_half_dtype
from archlab.decoding.vectors import compute_embeddings
from archlab.errors import InvalidInputError
from archlab.inference.predictor import Predictor, Task
from archlab.model.embedder import Embedder
from archlab.runs import migrations, sources, syntax
from archlab.runs.behaviour import (
    Measurement,
    Probe,
    describe_mismatch,
    describe_modules,
    list_edited_modules,
)
from archlab.runs.provenance import Provenance, read_provenance
from archlab.runs.storage import WEIGHTS_FILE
from archlab.runtime import distributed

FORWARD_TOLERANCE = 1e-4  # relative, in float32; rounding gives about 1e-6
HALF_TOLERANCE = 3e-2  # against a value that was recorded in 16 bits
MAX_PROBE_LENGTH = 160  # tokens in a source or a target
DECODING_STEPS = 4
RESCORED_EXAMPLES = 8


@dataclass(frozen=True)
class SavedModel:
    config: Config
    tokenizer: Tokenizer
    weights: Mapping[str, Tensor]
    task: Task

    def build_predictor(self) -> Predictor:
        """Build the model on the CPU in float32, regardless of `decode.precision`."""
        config = self.config | {"decode": self.config["decode"] | {"precision": "32-true"}}
        model = build.build_inference_model(
            config, self.tokenizer, self.weights, torch.device("cpu")
        )
        return Predictor(config, model, self.tokenizer, self.task)

    def probe_outputs(self) -> Probe:
        return run_probe(self.config, lambda: measure_outputs(self.build_predictor()))


@contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed the global CPU generators of torch, NumPy and Python, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def run_probe(config: Config, measure: Callable[[], Probe]) -> Probe:
    """Call `measure` with fixed seeds and without the other ranks.

    Return an empty probe if a user's class raises, for example because it needs a GPU, or gives
    different values on a second call.
    """
    probes = []
    with suppress_user_errors(config), distributed.disable_collectives():
        for _ in range(2 if sources.list_user_packages(config) else 1):
            with seed_generators(0):
                probes.append(measure())
        return {} if describe_mismatch(probes[0], probes[-1]) else probes[0]
    return {}


def make_probe_examples(predictor: Predictor) -> list[Example]:
    """Make a long and a short example, without a random generator that a library could change."""
    model, task, tokenizer = predictor.model, predictor.task, predictor.tokenizer
    tokens = [token for token in range(tokenizer.size) if token not in tokenizer.special_tokens]
    image_spec = model.design.vision.image_spec
    lengths = torch.tensor([task.longest_source, task.longest_target]).clamp(max=MAX_PROBE_LENGTH)
    if model.design.memory.stateful:  # long enough to read from the memory
        lengths[1] *= 3
    while (
        not model.design.memory.stateful
        and lengths[1] > 1
        and not model.can_fit_lengths(*lengths[:, None])
    ):
        lengths = (lengths + 1) // 2

    def make_tokens(count: int, offset: int) -> list[int]:
        return [tokens[(offset + 7919 * index * index) % len(tokens)] for index in range(count)]

    examples: list[Example] = []
    for index, (source_length, target_length) in enumerate([lengths, lengths.clamp(max=3)]):
        source = make_tokens(int(source_length), 97 + index)
        if image_spec:
            shape = image_spec.channels, image_spec.height, image_spec.width
            pixels = (np.arange(np.prod(shape)) ** 2 + index) % 251
            source = ImageTokens(pixels.astype(np.uint8).reshape(shape), image_spec.token_count)
        examples.append((source, make_tokens(int(target_length), 11 + index)))
    return examples


@torch.inference_mode()
def measure_outputs(predictor: Predictor) -> Probe:
    """Measure the model on fixed inputs: teacher-forced, and through the decoding cache."""
    model, decoder, examples = predictor.model, predictor.decoder, make_probe_examples(predictor)
    batch, outputs = Batch.from_examples(examples), {}
    if isinstance(model, Embedder):
        outputs["a vector's component"] = compute_embeddings(
            decoder, [s for s, _ in examples], "source"
        )
        if model.reads_text:
            targets = [target for _, target in examples]
            outputs["a target vector's component"] = compute_embeddings(decoder, targets, "target")
    elif not model.generates:
        sizes = batch.source_lengths.tolist(), batch.target_lengths.tolist()
        indices = [torch.arange(count) % length for length, count in zip(*sizes, strict=True)]
        outputs["a token's NLL"] = torch.cat(
            decoder.compute_nll(replace(batch, prediction_indices=torch.cat(indices)))
        )
    else:
        outputs["a token's NLL"] = torch.cat(decoder.compute_nll(batch))
        templated_batch, start_tokens = model.design.markers(batch, model.design.bos)
        steps = decoder.create_steps(templated_batch, 1, DECODING_STEPS)
        inputs = [start_tokens, *batch.target[: DECODING_STEPS - 1, None].expand(-1, len(batch))]
        inputs = inputs[: int(model.compute_target_limits(templated_batch.source_lengths).min())]
        logits = torch.stack([steps(tokens[:, None]).log_softmax(-1) for tokens in inputs])
        outputs["a decoded log-probability"] = logits[..., batch.target[:8]]
    return {name: measure_tensor(x, FORWARD_TOLERANCE) for name, x in outputs.items()}


def measure_tensor(tensor: Tensor, tolerance: float) -> Measurement:
    """Keep at most 64 evenly spaced values, to 8 significant digits."""
    values = tensor.detach().flatten()[:: -(-tensor.numel() // 64) or 1].tolist()
    return Measurement([float(f"{value:.8g}") for value in values], tolerance)


def suppress_user_errors(config: Config) -> AbstractContextManager[None]:
    """Suppress exceptions if `config` names user classes, which may not support the CPU."""
    return suppress(Exception) if sources.list_user_packages(config) else nullcontext()


def describe_output_change(provenance: Provenance, saved: SavedModel) -> str | None:
    """Describe how the current code changes the outputs of `saved`, or return None."""
    if provenance.is_current(saved.config):
        return None
    actual = provenance.outputs and saved.probe_outputs()
    edited = list_edited_modules(provenance.behaviour.modules, sources.hash_modules(saved.config))
    if not actual:
        recorded = provenance.behaviour.unprobed
        user_sources = sources.read_user_sources(saved.config)
        edited = [
            name
            for name in edited
            if name in user_sources
            for hashes in [syntax.hash_definitions(name, user_sources[name].content)]
            if recorded.keys().isdisjoint(hashes) or list_edited_modules(recorded, hashes)
        ]
        return describe_modules(edited) if edited else None
    mismatch = describe_mismatch(provenance.outputs, actual)
    return mismatch and f"{describe_modules(edited)} ({mismatch})"


def read_test_rows(directory: Path) -> dict[str, list[Any]]:
    """Read the first examples of test.parquet, by column. Return {} if it is unreadable."""
    import pyarrow as pa
    import pyarrow.parquet

    with suppress(OSError, pa.ArrowException, StopIteration):
        file = pyarrow.parquet.ParquetFile(directory / "test.parquet")
        return next(file.iter_batches(RESCORED_EXAMPLES)).to_pydict()
    return {}


def is_float32_decoding(config: Config) -> bool:
    return get_half_dtype(config["decode"]["precision"]) is None


def describe_nll_mismatch(
    expected: list[float], actual: list[float], is_float32: bool
) -> str | None:
    """Compare the recorded NLLs of test examples with `actual`."""
    # The first value bounds the tolerance from below: a well-fitted model's NLLs are near zero.
    recorded = Measurement([10.0, *expected], FORWARD_TOLERANCE if is_float32 else HALF_TOLERANCE)
    mismatch = recorded.describe_mismatch(Measurement([10.0, *actual]))
    return mismatch and f"a test example's NLL {mismatch}"


def describe_score_change(
    directory: Path, result: Mapping[str, Any], saved: SavedModel
) -> str | None:
    """For a run without provenance: rescore the text pairs in test.parquet, or compare hashes."""
    config, recorded = saved.config, migrations.get_module_syntax_hashes(result)
    edited = list_edited_modules(recorded, sources.hash_user_syntax(config))
    has_pairs = config["objective"].get("_target_") == f"{Seq2Seq.__module__}.{Seq2Seq.__name__}"
    has_text = config["choices"]["vision"] == "none"
    rows = read_test_rows(directory) if has_pairs and has_text else {}
    if not {"source", "references", "nll"} <= rows.keys():
        return describe_modules(edited) if edited else None
    with suppress_user_errors(config):
        targets = [references[0] for references in rows["references"]]
        scores = saved.build_predictor().score(rows["source"], targets)
        mismatch = describe_nll_mismatch(
            rows["nll"], [-x for x in scores], is_float32_decoding(config)
        )
        cause = describe_modules(edited) if edited else f"the code, or {WEIGHTS_FILE}"
        return mismatch and f"{cause} ({mismatch})"
    return describe_modules(edited) if edited else None


def verify_model(directory: Path, result: Mapping[str, Any], saved: SavedModel) -> None:
    """Raise `InvalidInputError` if `saved` computes different outputs under the current code."""
    if provenance := read_provenance(directory):
        change = describe_output_change(provenance, saved)
    else:
        change = describe_score_change(directory, result, saved)
    if change:
        raise InvalidInputError(
            f"Its model no longer computes what it did after training. What differs: {change}. "
            "Restore that, or train a new run."
        )
