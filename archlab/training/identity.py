"""Checking whether a directory contains a recipe's run: the same config, data and computation."""

import functools
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from archlab.config.composition import flatten_config
from archlab.errors import InvalidInputError
from archlab.inference.predictor import Task, wrap_directory_errors
from archlab.inference.verification import SavedModel, describe_output_change
from archlab.pretrained.run import get_file_version, load_tensors
from archlab.runs import migrations, sources, syntax
from archlab.runs.behaviour import Behaviour, describe_modules, list_edited_modules
from archlab.runs.provenance import Provenance, check_checksums, read_provenance
from archlab.runs.settings import describe_changes, get_settings, hash_json, list_changed_keys
from archlab.runs.storage import WEIGHTS_FILE, read_config, read_run_file
from archlab.runtime import distributed
from archlab.runtime.snapshot import compute_once
from archlab.training import checkpoints, replay
from archlab.training.job import Job, check_no_changes, read_directory_result
from archlab.training.probe import get_behaviour
from archlab.training.recipe import Recipe

MODEL_DESCRIPTIONS = {"init": "the weights of init", "teacher": "the teacher"}


def hash_models(recipe: Recipe) -> dict[str, str]:
    """Hash the trained models that the run depends on."""
    models = {"init": recipe.origin, "teacher": recipe.teacher}
    return {key: model.digest for key, model in models.items() if model}


def hash_inputs(recipe: Recipe) -> str:
    """Hash the config, the data and the trained models: all of the identity but the code."""
    return hash_json(recipe.settings, recipe.corpus.hashes, hash_models(recipe))


def read_saved_model(directory: Path, result: Mapping[str, Any], recipe: Recipe) -> SavedModel:
    weights = load_tensors(directory / WEIGHTS_FILE)
    return SavedModel(recipe.config, recipe.corpus.tokenizer, weights, Task.from_result(result))


def report_once(message: str) -> None:
    compute_once(
        ("message", message), lambda: distributed.get_rank() or print(message, file=sys.stderr)
    )


def read_existing_result(job: Job, recipe: Recipe) -> dict[str, Any] | None:
    """Return the current result in `job.directory`, or None. Raise if it contains anything else."""
    directory = job.directory
    for role, name in (
        ("init starts from", job.config["init"]),
        ("distill.teacher names", recipe.distill.teacher),
    ):
        if name is not None and Path(str(name)).expanduser().resolve() == directory.resolve():
            raise InvalidInputError(f"out={directory} is the run that {role}. Choose another out=.")
    if not (result := read_started_result(directory)):
        return None
    can_resume = result["status"] not in ("finished", "diverged")
    hint = f" To continue it with its own config: resume={directory}" * can_resume
    check_no_changes(directory, describe_input_changes(directory, result, recipe), "train", hint)
    if not has_progress(directory, result):
        return result | {"identity": {}}
    change = describe_code_change(directory, result, recipe)
    check_no_changes(directory, [change] if change else [], "train")
    return result


def has_progress(directory: Path, result: Mapping[str, Any]) -> bool:
    """Return False for a run that stopped before a checkpoint, which any code may restart."""
    return result["status"] not in ("failed", "interrupted") or bool(
        checkpoints.list_checkpoints(directory)
    )


def read_started_result(directory: Path) -> dict[str, Any] | None:
    """Return the result of the training run in `directory`, or None if none has started."""
    try:
        result = read_directory_result(directory)
    except InvalidInputError:
        if not is_result_lost(directory):
            raise
        provenance = read_provenance(directory)
        return {"status": "running", "identity": provenance.identity if provenance else {}}
    if not result or ("identity" not in result and result["status"] == "running"):
        return None
    if "identity" not in result or "compression" in result:
        raise InvalidInputError(
            f"{directory} holds a result that training did not write. Choose another out=."
        )
    return result


def is_result_lost(directory: Path) -> bool:
    """Return whether result.json is unreadable in a training run that can resume without it."""
    with suppress(InvalidInputError):
        read_run_file(directory, "result.json", {})
        return False
    provenance = read_provenance(directory)
    is_training_run = provenance and "source" not in provenance.identity
    return (directory / "config.yaml").exists() and bool(
        is_training_run or checkpoints.list_checkpoints(directory)
    )


@functools.lru_cache(4096)
def read_cached_config(
    directory: Path, file_version: object
) -> tuple[dict[str, Any], dict[str, Any]]:
    config = read_config(directory)
    return flatten_config(config), get_settings(config)


def read_flat_config(directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a run's flat config and its settings. A study compares each with many recipes."""
    return read_cached_config(directory, get_file_version(directory / "config.yaml"))


def describe_input_changes(directory: Path, result: Mapping[str, Any], recipe: Recipe) -> list[str]:
    if changes := describe_changes(read_flat_config(directory)[1], recipe.settings):
        return changes
    if not (identity := result["identity"]):  # it was lost; replaying the steps checks the data
        return []
    models = hash_models(recipe)
    with wrap_directory_errors(directory):
        return [
            text for key, text in MODEL_DESCRIPTIONS.items() if identity.get(key) != models.get(key)
        ] or [
            f"the {name} data" for name in list_changed_keys(identity["data"], recipe.corpus.hashes)
        ]


def describe_code_change(directory: Path, result: dict[str, Any], recipe: Recipe) -> str | None:
    """Describe how the current code's computation differs from the stored run's, or return None."""
    stored = read_provenance(directory)
    if stored and stored.is_current(recipe.config):
        return None
    behaviour = get_behaviour(recipe)
    if stored and (change := stored.behaviour.describe_change(behaviour)):
        return change
    key = "replay", directory.resolve(), get_file_version(directory / "result.json")
    return compute_once(key, lambda: replay_records(directory, result, recipe, stored, behaviour))


def replay_records(
    directory: Path,
    result: dict[str, Any],
    recipe: Recipe,
    stored: Provenance | None,
    behaviour: Behaviour,
) -> str | None:
    """Check what the probe omits: the learning-rate schedule and the full-size model.

    A run without provenance has no stored probe, so its first steps are replayed instead.
    """
    if stored:
        edited = list_edited_modules(stored.behaviour.modules, behaviour.modules)
    else:
        recorded = migrations.get_module_syntax_hashes(result)
        edited = list_edited_modules(recorded, sources.hash_user_syntax(recipe.config))
    cause = describe_modules(edited) if edited or stored else "the code"
    if not stored and any(behaviour.unprobed[name] != syntax.EMPTY_HASH for name in edited):
        return f"{cause} (which has lines that the probe does not execute)"
    if not behaviour.probe:
        return cause if edited and not stored else None
    mismatch = replay.describe_schedule_mismatch(directory, recipe)
    if stored and not mismatch and not edited and stored.versions == sources.get_versions():
        return None
    if not mismatch and not stored:
        mismatch = replay.describe_step_mismatch(directory, read_config(directory), result, recipe)
    if not mismatch and result["status"] == "finished" and has_intact_weights(directory):
        with wrap_directory_errors(directory):
            saved = read_saved_model(directory, result, recipe)
        if stored and sources.list_user_packages(recipe.config):  # its scores may be random
            return describe_output_change(stored, saved)
        try:
            predictor = saved.build_predictor()
        except InvalidInputError as error:  # the model's parameters have changed
            return f"{cause} ({str(error).rstrip('.')})"
        mismatch = replay.describe_test_mismatch(
            directory, recipe.config, predictor, recipe.corpus.test
        )
    return f"{cause} ({mismatch})" if mismatch else None


def has_intact_weights(directory: Path) -> bool:
    """Return whether the weights exist and match their checksums. Scores stay valid if not."""
    with suppress(InvalidInputError):
        check_checksums(directory)
        return (directory / WEIGHTS_FILE).exists()
    return False
