"""Check whether a directory holds a given compression: the same source, method and computation."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from archlab.config.composition import flatten_config
from archlab.decoding.runtimes import EXPORT_FILES
from archlab.deploy import serving
from archlab.deploy.choice import MethodSpec
from archlab.deploy.exportable import FLOAT32_OVERRIDE
from archlab.deploy.method import SourceRun
from archlab.errors import InvalidInputError
from archlab.inference.loading import load
from archlab.inference.predictor import Task, wrap_directory_errors
from archlab.inference.verification import SavedModel, measure_outputs
from archlab.pretrained.run import get_file_version, hash_weights_file, load_tensors
from archlab.runs import migrations, sources
from archlab.runs.behaviour import (
    Behaviour,
    describe_mismatch,
    describe_modules,
    list_edited_modules,
)
from archlab.runs.provenance import Provenance, compute_checksums, read_provenance
from archlab.runs.settings import list_changed_keys
from archlab.runs.storage import WEIGHTS_FILE, compute_run_id, read_config
from archlab.runtime.snapshot import compute_once
from archlab.training.job import read_directory_result
from archlab.training.replay import describe_test_mismatch


def build_initial_result(original: SourceRun, method_spec: MethodSpec) -> dict[str, Any]:
    """Build the result that marks a directory as this compression's."""
    source, result = original.directory, original.result
    if result["status"] != "finished":
        raise InvalidInputError(
            f"{source} is {result['status']}, not finished, so it has no model. "
            "Rerun its command to resume it."
        )
    with wrap_directory_errors(source):
        previous = result.get("compression", {})
        if previous.get("quantised"):
            raise InvalidInputError(
                f"It was made by method={previous['methods'][-1]['name']}, which comes last. "
                f"Compress the run that it was made from: {previous['source']['name']}."
            )
        identity = result["identity"] | {"source": hash_weights_file(source / WEIGHTS_FILE)}
        compression = {
            "source": {"name": str(source), "id": compute_run_id(source)},
            "methods": [*previous.get("methods", []), method_spec.settings],
            "quantised": method_spec.method.quantises,
        }
    return {"status": "running", "identity": identity, "compression": compression}


def read_compressed_result(
    original: SourceRun, method_spec: MethodSpec, directory: Path
) -> tuple[dict[str, Any], list[str]]:
    """Return the result so far in `directory`, and how it differs from this compression."""
    expected = build_initial_result(original, method_spec)
    if not (result := read_directory_result(directory)):
        return {}, []
    if "compression" not in result:
        raise InvalidInputError(
            f"{directory} holds a run that is not compressed. Choose another out=."
        )
    with wrap_directory_errors(directory):
        changes = describe_input_changes(result, expected)
    if changes or result["status"] != "finished":
        return result, changes
    key = "compression", directory.resolve(), get_file_version(directory / "result.json")
    change = compute_once(
        key, lambda: describe_code_change(original, method_spec, directory, result)
    )
    return result, [change] if change else []


def describe_input_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    old_source, new_source = (
        (r["identity"]["source"], r["compression"]["source"]["id"]) for r in (old, new)
    )
    if old_source != new_source:
        return [f"it was made from another run, then in {old['compression']['source']['name']}"]
    old_method, new_method = (
        flatten_config(result["compression"]["methods"][-1]) for result in (old, new)
    )
    if old_method["name"] != new_method["name"]:
        return [f"method was {old_method['name']}, is now {new_method['name']}"]
    return [
        f"method.{key} was {old_method.get(key)}, is now {new_method.get(key)}"
        for key in list_changed_keys(old_method, new_method)
    ]


def describe_code_change(
    original: SourceRun, method_spec: MethodSpec, directory: Path, result: dict[str, Any]
) -> str | None:
    """Apply the method again, without its recovery, and compare with the finished run."""
    config, stored = original.config | method_spec.section, read_provenance(directory)
    if stored and stored.is_current(config):
        return None
    if stored:
        edited = list_edited_modules(stored.behaviour.modules, sources.hash_modules(config))
    else:
        recorded = migrations.get_module_syntax_hashes(result)
        edited = list_edited_modules(recorded, sources.hash_user_syntax(config))
    cause = describe_modules(edited) if edited or stored else "the code"
    method = method_spec.method.disable_recovery()
    if method.steps:  # repeating it would cost as much as the run did
        return cause if edited else None
    load(original.directory, device="cpu", trust=original.trust)  # raises if the source has changed
    actual = load(directory, FLOAT32_OVERRIDE, device="cpu", trust=original.trust)
    split = serving.load_holdout_split(
        directory, actual, "test", original.trust, original.data_overrides
    )
    # Rounded activations magnify the differences between processors.
    is_rounded = result["compression"]["quantised"]
    mismatch = describe_test_mismatch(directory, read_config(directory), actual, split, is_rounded)
    with tempfile.TemporaryDirectory() as scratch:
        (work_directory := Path(scratch, "method")).mkdir()
        compressed = method(original, work_directory)
        if compressed.config["model"] != actual.config["model"]:
            mismatch = "other units are kept"
        elif not method_spec.method.steps and not mismatch:
            staged = original.stage_model(Path(scratch, "model"), compressed, result["compression"])
            repeated = load(staged, FLOAT32_OVERRIDE, device="cpu", trust=original.trust)
            mismatch = describe_mismatch(measure_outputs(actual), measure_outputs(repeated))
    return mismatch and f"{cause} ({mismatch})"


def write_provenance(
    original: SourceRun,
    method_spec: MethodSpec,
    directory: Path,
    result: dict[str, Any],
    files: Sequence[str],
) -> None:
    """Record the current code, the source's training probe and checksums of the model's `files`."""
    config, source = original.config | method_spec.section, read_provenance(original.directory)
    method_module = type(method_spec.method).__module__
    modules = sources.hash_modules(config)
    # No probe of one run covers the method, so reports pool by its module's hash.
    unprobed = {name: value for name, value in modules.items() if name == method_module}
    behaviour = Behaviour({}, modules, unprobed)
    if source:
        behaviour = replace(
            behaviour, probe=source.behaviour.probe, unprobed=source.behaviour.unprobed | unprobed
        )
    outputs = {}
    if WEIGHTS_FILE in files:
        weights, task = load_tensors(directory / WEIGHTS_FILE), Task.from_result(result)
        outputs = SavedModel(
            read_config(directory), original.tokenizer, weights, task
        ).probe_outputs()
    environment, versions = sources.hash_environment(config), result["versions"]
    checksums = compute_checksums(directory, files)
    Provenance(
        result["identity"], behaviour, environment, versions, None, outputs, checksums
    ).write(directory)


def record_verification(
    original: SourceRun, method_spec: MethodSpec, directory: Path, result: dict[str, Any]
) -> None:
    """Record in a finished run's provenance that the current code has reproduced it."""
    config, stored = original.config | method_spec.section, read_provenance(directory)
    if not (stored and stored.is_up_to_date(config)):
        names = stored.checksums if stored else (WEIGHTS_FILE, *EXPORT_FILES["onnx"])
        with suppress(OSError):  # in a read-only directory, the next command verifies it again
            write_provenance(
                original,
                method_spec,
                directory,
                result,
                [n for n in names if (directory / n).exists()],
            )
