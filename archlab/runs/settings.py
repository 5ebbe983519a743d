"""The config values that determine a run's result, in a form that compares by value."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from archlab.config.composition import Config, select_result_keys

DATA_LOCATIONS = "data.train", "data.val", "data.test"
# What these keys point to is compared by content, so it may be moved or spelled differently.
LOCATIONS = *DATA_LOCATIONS, "init", "distill.teacher", "tokenizer.name", "tokenizer.revision"


def normalize_value(value: Any) -> Any:
    """Convert whole floats to integers, so that equal numbers serialise equally."""
    if isinstance(value, list | tuple):
        return [normalize_value(item) for item in value]
    if isinstance(value, Mapping):
        return {key: normalize_value(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def get_settings(config: Config) -> dict[str, Any]:
    """Return the flat, normalised keys of `config`, without execution keys and `LOCATIONS`."""
    return normalize_value(
        {k: v for k, v in select_result_keys(config).items() if k not in LOCATIONS}
    )


def hash_json(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def list_changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """List the keys whose values differ. A missing key equals null."""
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe each changed flat key. A group with another option is named once, not by key."""
    keys = list_changed_keys(old, new)
    groups = [key.removeprefix("choices.") for key in keys if key.startswith("choices.")]
    return [
        f"{key.removeprefix('choices.')} was {old.get(key)}, is now {new.get(key)}"
        for key in keys
        if key.partition(".")[0] not in groups
    ]
