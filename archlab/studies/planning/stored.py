"""Read an existing study directory: its settings, its defaults and its finished arms."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from archlab.config.arguments import parse_override
from archlab.data.files import path_exists
from archlab.deploy.choice import MethodSpec
from archlab.errors import InvalidInputError
from archlab.launch.stored import read_stored_runs
from archlab.runs import migrations, storage
from archlab.runs.defaults import StoredDefaults, StoredRun, list_explicit_keys
from archlab.runs.provenance import read_provenance
from archlab.runs.settings import LOCATIONS, get_settings, list_changed_keys
from archlab.studies.planning import stages
from archlab.studies.planning.overrides import Overrides, get_override_key

RUN_PARENTS = "runs", "pretraining"


def read_study(directory: Path) -> dict[str, Any] | None:
    """Return study.json, or None for a new study. Raise if `directory` contains other output."""
    if path_exists(directory / "study.json"):
        return storage.read_run_file(
            directory, "study.json", {"name": str, "base": dict, "arms": list}
        )
    patterns = "result.json", "*/result.json", "report.*"
    if directory.is_file() or any(any(directory.glob(pattern)) for pattern in patterns):
        raise InvalidInputError(
            f"{directory} contains other output and no study.json. Choose another out=."
        )
    return None


def list_run_directories(directory: Path) -> list[Path]:
    return [run for parent in RUN_PARENTS for run in directory.glob(f"{parent}/*/")]


def has_weights_or_checkpoints(directory: Path) -> bool:
    patterns = itertools.product(RUN_PARENTS, (storage.WEIGHTS_FILE, "*.ckpt"))
    return any(any(directory.glob(f"{parent}/*/{file}")) for parent, file in patterns)


def check_same_study(directory: Path, name: str, base: Overrides, data_is_known: bool) -> None:
    """Raise `InvalidInputError` if `name` or `base` differs from the study in `directory`.

    Arms, seeds, rates and matching may change. Values are compared after parsing. Paths may change
    if `data_is_known`.
    """
    stored = read_study(directory)
    if stored is None or not has_weights_or_checkpoints(directory):
        return
    if stored["name"] != name:
        raise InvalidInputError(
            f"{directory} holds the study {stored['name']}, not {name}. Choose another out=, "
            f"or add `name: {stored['name']}` to the file to resume that study."
        )
    old, new = (
        {key: parse_override(str(text)).value() for key, text in overrides.items()}
        for overrides in (stored["base"], base)
    )
    keys = [
        k
        for k in list_changed_keys(old, new)
        if not (data_is_known and stages.strip_prefix(k) in LOCATIONS)
    ]
    if keys:
        differences = (
            f"{stored['base'].get(key, f'no {key}')} is now {base.get(key, 'not set')}"
            for key in keys
        )
        raise InvalidInputError(
            f"{directory} holds this study with other settings: {'; '.join(differences)}.\n"
            "Choose another out=, or set them as they were."
        )


def has_data(directory: Path, hashes: Sequence[Mapping[str, str]]) -> bool:
    """Return whether some run of the study was trained on data with one of these `hashes`."""
    for run in list_run_directories(directory):
        with suppress(InvalidInputError, KeyError, TypeError):
            if storage.read_result(run)["identity"]["data"] in hashes:
                return True
    return False


def read_study_runs(directory: Path, config_directories: Sequence[Path]) -> list[StoredRun]:
    """Read the settings and explicit keys of the study's runs, for keeping their defaults."""
    runs = read_stored_runs(list_run_directories(directory))
    with suppress(KeyError, TypeError, AttributeError):  # study.json is about to be rewritten
        for path, texts, stage in migrations.list_study_overrides(read_study(directory) or {}):
            provenance = read_provenance(directory / path)
            if provenance is None or provenance.explicit_keys is None:
                overrides = {get_override_key(text): text for text in texts}
                for _ in range(stage):
                    overrides = stages.select_pretraining(overrides)
                with suppress(InvalidInputError):
                    config = storage.read_config(directory / path)
                    keys = list_explicit_keys(
                        config, stages.select_last_stage(overrides), config_directories
                    )
                    runs.append(StoredRun(get_settings(config), frozenset(keys)))
    return runs


def restore_method(
    choice: MethodSpec, stored: Mapping[str, Any], defaults: StoredDefaults
) -> MethodSpec:
    """Return `choice` with the default keys that the study's `stored` entry for it had."""
    with suppress(KeyError, TypeError):
        method, explicit = stored["method"], {*stored["explicit_keys"], *choice.explicit_keys}
        if method["name"] == choice.name:
            keys = [k for k in list_changed_keys(method, choice.settings) if k not in explicit]
            kept = {key: method[key] for key in keys if key in method and key in choice.settings}
            defaults.changes |= {f"method.{k}": (choice.settings[k], v) for k, v in kept.items()}
            return MethodSpec.from_section(
                choice.name, choice.section["method"] | kept, choice.explicit_keys
            )
    return choice


def keep_finished_arms(
    arms: list[dict[str, Any]], stored: Mapping[str, Any] | None
) -> list[dict[str, Any]]:
    """Return `arms`, with the `stored` entry for each that has no runs while it is being tuned."""
    with suppress(KeyError, TypeError):
        stored_arms = {
            tuple(sorted(arm["overrides"])): arm for arm in (stored or {})["arms"] if arm["runs"]
        }
        return [
            arm
            if arm["runs"]
            else stored_arms.get(tuple(sorted(arm["overrides"])), arm) | {"name": arm["name"]}
            for arm in arms
        ]
    return arms
