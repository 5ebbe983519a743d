"""Keeping the defaults that stored runs were created under, after those in conf/ have changed."""

import copy
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from archlab.config.composition import (
    CONF,
    Config,
    flatten_config,
    has_key_prefix,
    list_group_options,
)
from archlab.runs.behaviour import is_package_module
from archlab.runs.settings import get_settings, list_changed_keys

# What a run takes from the model that `init` names.
INHERITED_SECTIONS = (
    *("arch", "norm", "position", "ffn", "size", "pattern", "stack", "memory", "vision"),
    *("tokenizer", "model", "tokens", "preset"),
)
MISSING = "(not set)"
Changes = dict[str, tuple[Any, Any]]  # by flat key: the present default and the stored value


def list_explicit_keys(
    config: Config, keys: Iterable[str], directories: Sequence[Path], inherits: bool = False
) -> list[str]:
    """List the flat keys of `config` whose values come from the user, and not from conf/.

    `keys` are those of the overrides. The user's YAML files in `directories` count too, and so
    does what the run `inherits` from a trained model.
    """
    group_names, choices = list_group_options(directories), config["choices"]
    explicit = {f"choices.{key}" if key in group_names else key for key in keys}
    sections = set(INHERITED_SECTIONS if inherits or config["init"] is not None else ())
    sections |= {"objective"} if sections and "pooling" in config["objective"] else set()
    explicit |= (
        {"choices.optim", "optim.lr"} if config["init"] is not None and not inherits else set()
    )
    sections |= {"tokenizer"} if config["distill"]["teacher"] is not None else set()
    for group, option in choices.items():
        target = config[group].get("_target_") if isinstance(config.get(group), dict) else None
        is_shipped = (CONF / group / f"{option}.yaml").exists()
        if option is None or (is_shipped and is_package_module(target or "archlab")):
            continue
        sections.add(group)
        # The option's `defaults` list may include any of these files.
        for directory, pattern in itertools.product(directories, ("*.yaml", f"{group}/**/*.yaml")):
            for path in directory.glob(pattern):
                explicit |= list_global_keys(path, group_names)
    explicit |= sections | {f"choices.{section}" for section in sections}
    if "hydra.searchpath" in explicit:  # any value may come from a file that is not known here
        explicit |= config.keys()
    return [key for key in get_settings(config) if has_key_prefix(key, explicit)]


def list_global_keys(path: Path, group_names: Collection[str]) -> set[str]:
    """List the keys that a YAML file would set under `@package _global_`, and the groups in it."""
    try:
        content = dict(yaml.load(path.read_bytes(), yaml.CSafeLoader))
    except (yaml.YAMLError, TypeError, ValueError):  # then the config cannot have included it
        return set()
    selected = [group for group in group_names if f"/{group}'" in str(content.get("defaults"))]
    return {*flatten_config(content), *(f"choices.{group}" for group in selected)}


@dataclass(frozen=True)
class StoredRun:
    settings: dict[str, Any]
    explicit_keys: frozenset[str]


@dataclass
class StoredDefaults:
    """The defaults of the runs in one directory, for the runs that a command adds to them.

    An arm without a stored run gets the changes that `restore_config` has found for the others.
    So if `changes` is not empty after one pass over all arms, make a second pass.
    """

    runs: Sequence[StoredRun]
    varied_keys: Collection[str] = ()  # keys that differ between the runs of one arm
    changes: Changes = field(default_factory=dict)

    def restore_config(self, config: Config, explicit_keys: Collection[str]) -> Config:
        """Return `config` with the stored value of each default that has changed since."""
        settings, changes = get_settings(config), self.changes
        candidates = [
            (run, list_changed_keys(run.settings, settings))
            for run in self.runs
            if all(
                key in self.varied_keys or run.settings.get(key) == settings.get(key)
                for key in run.explicit_keys.union(explicit_keys)
            )
            and not has_foreign_target(run.settings, settings)
        ]
        if candidates:
            options = [
                (run, [k for k in keys if k not in run.explicit_keys and k not in explicit_keys])
                for run, keys in candidates
            ]
            run, keys = min(options, key=lambda option: len(option[1]))
            run_changes = {
                k: (settings.get(k, MISSING), run.settings.get(k, MISSING)) for k in keys
            }
            self.changes = self.changes | run_changes
            # The run says nothing about the default of a key that was set for it.
            changes = run_changes | {k: v for k, v in changes.items() if k in run.explicit_keys}
        return apply_changes(config, changes, explicit_keys)

    def describe_changes(self) -> str:
        """List the kept values. A group with another option is named once, not by key."""
        switched = [key.removeprefix("choices.") for key in self.changes]
        return ", ".join(
            f"{key.removeprefix('choices.')}={stored} (the default is now {present})"
            for key, (present, stored) in self.changes.items()
            if key.partition(".")[0] not in switched or "." not in key
        )


def has_foreign_target(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Return whether `stored` names a class that is neither in `settings` nor a shipped option."""
    return any(
        key.endswith("._target_") and name != settings.get(key) and name not in list_targets()
        for key, name in stored.items()
    )


@functools.cache
def list_targets() -> list[str]:
    return re.findall(r"_target_: (\S+)", "".join(p.read_text() for p in CONF.rglob("*.yaml")))


def apply_changes(config: Config, changes: Mapping[str, Any], explicit: Collection[str]) -> Config:
    """Set each stored value in a copy of `config`, where that has the present default."""
    config, settings = copy.deepcopy(config), get_settings(config)
    for key, (present, stored) in changes.items():
        choice = f"choices.{key.partition('.')[0]}"
        has_other_option = choice in changes and (
            choice in explicit or settings.get(choice) != changes[choice][0]
        )
        if key in explicit or has_other_option or settings.get(key, MISSING) != present:
            continue
        set_key(config, key, stored)
    return config


def set_key(config: Config, key: str, value: Any) -> None:
    """Set the dotted `key` in place, or delete it if `value` is `MISSING`."""
    *parents, leaf = key.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
    if value == MISSING:
        del config[leaf]
    else:
        config[leaf] = value
