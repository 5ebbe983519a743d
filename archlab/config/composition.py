"""Compose configs from overrides, as plain dictionaries. No other module composes with Hydra."""

import copy
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from archlab.config.arguments import parse_override
from archlab.errors import InvalidInputError, suggest_match

Config = dict[str, Any]

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
CONF = (
    PACKAGE_DIRECTORY / "conf"
    if (PACKAGE_DIRECTORY / "conf").is_dir()
    else PACKAGE_DIRECTORY.parent / "conf"
)
COMMAND_GROUPS = "study", "method", "format"  # groups in conf/ outside a run's config

# Keys that affect only how a run executes, not its result. They may change on resume.
EXECUTION_KEYS = (
    *(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "strategy")),
    *(f"choices.{group}" for group in ("trainer", "logger", "launcher")),
    *("trainer.enable_progress_bar", "batch.accumulate", "gradient_checkpointing"),
    *("checkpoint", "compile", "decode.batch", "logger", "launcher", "out", "distill.trust"),
)

# Lightning keys, and archlab's replacements, which behave the same for any device count.
LIGHTNING_KEY_REPLACEMENTS = {
    "trainer.accumulate_grad_batches": "batch.accumulate",
    "trainer.gradient_clip_val": "optim.clip",
    "trainer.max_epochs": "trainer.max_steps",
    "trainer.val_check_interval": "validation.every_steps",
    "trainer.default_root_dir": "out",
}

DECODING_KEYS = "decode", "attention", "seed"  # overridable when a finished run is loaded

# The groups that describe a model. Their files contain no interpolations.
MODEL_SECTIONS = "arch", "norm", "position", "ffn", "size", "pattern", "stack", "memory", "vision"

# Keys that keep a run's value when their group's option changes, as in `evaluate decode=beam`.
PRESERVED_KEY_PATTERN = re.compile(r"decode\.(?!_target_)\w+|data\.context")

OmegaConf.register_new_resolver("unless", lambda other, value: value if other is None else None)


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_nested = isinstance(value, Mapping)
        flat |= flatten_config(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def has_key_prefix(key: str, prefixes: Iterable[str]) -> bool:
    """Return whether the dotted `key` equals one of `prefixes` or is nested below one."""
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def is_execution_key(key: str) -> bool:
    """Return whether the key or group `key` affects only how a run executes."""
    return has_key_prefix(key, EXECUTION_KEYS) or f"choices.{key}" in EXECUTION_KEYS


def select_result_keys(config: Config) -> dict[str, Any]:
    """Return the flattened entries of `config` that determine a run's result."""
    return {
        key: value
        for key, value in flatten_config(config).items()
        if not has_key_prefix(key, EXECUTION_KEYS)
    }


@functools.cache
def read_builtin_yaml(name: str) -> Config:
    """Return the uncomposed content of conf/`name`.yaml, or {} if there is no such file."""
    paths = (path for path in CONF.rglob("*.yaml") if path == CONF / f"{name}.yaml")
    return next((yaml.load(path.read_bytes(), yaml.CSafeLoader) for path in paths), {})


def list_group_options(directories: Iterable[Path] = ()) -> dict[str, list[str]]:
    """Return each config group's options, from archlab's conf/ and from `directories`."""
    options: dict[str, set[str]] = {}
    for directory in (CONF, *directories):
        for file in directory.glob("*/[!_]*.yaml"):
            options.setdefault(file.parent.name, set()).add(file.stem)
    return {
        group: sorted(options[group]) for group in sorted(options) if group not in COMMAND_GROUPS
    }


def compose(overrides: Sequence[str], directories: Sequence[Path] = ()) -> Config:
    """Return one job's resolved config. With `init`, the trained model's config gives defaults."""
    overrides_by_key = {o.key_or_group: o for o in map(parse_override, overrides)}
    # Compose it alone: other overrides may need the options it selects.
    if "init" in overrides_by_key:
        config = compose_with_hydra([str(overrides_by_key["init"].input_line)], directories)
    if "init" not in overrides_by_key or config["init"] is None:
        config = compose_with_hydra(overrides, directories)
    if config["init"] is not None:
        from archlab.pretrained import compose_with_init

        return compose_with_init(config["init"], overrides, directories)
    overrides_tokenizer = any(key.partition(".")[0] == "tokenizer" for key in overrides_by_key)
    if flatten_config(config).get("distill.teacher") is not None and not overrides_tokenizer:
        from archlab.pretrained import inherit_teacher_tokenizer

        return inherit_teacher_tokenizer(config, directories)
    return config


def compose_with_hydra(overrides: Sequence[str], directories: Sequence[Path] = ()) -> Config:
    """Compose and resolve `overrides` with Hydra. `choices` records each group's option."""
    parsed, options = [parse_override(text) for text in overrides], list_group_options(directories)
    for override in parsed:
        if override.is_sweep_override():
            key, _, value = str(override.input_line).partition("=")
            raise InvalidInputError(
                f"{key}={value} lists several values. Add -m to sweep over them, "
                f"or quote one that contains commas: \"{key}='{value}'\""
            )
        if override.key_or_group in options and not isinstance(override.value(), str):
            option_names = ", ".join(options[override.key_or_group])
            raise InvalidInputError(
                f"{override.input_line} is not an option. Choose from: {option_names}."
            )
        if override.key_or_group.startswith("hydra") and "searchpath" not in override.key_or_group:
            raise InvalidInputError(
                f"{override.key_or_group} has no effect: out= sets the directory, and launcher= "
                "selects where jobs run."
            )
    lines = [str(override.input_line) for override in parsed]
    if directories:
        paths = (QuotedString(f"file://{d}", Quote.single).with_quotes() for d in directories)
        lines.append(f"hydra.searchpath=[{','.join(paths)}]")
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            composed = hydra.compose("config", lines, return_hydra_config=True)
        OmegaConf.set_struct(composed, False)
        choices = composed.pop("hydra").runtime.choices
        config: Any = OmegaConf.to_container(composed, resolve=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InvalidInputError(
            format_compose_error(error, parsed, options, directories)
        ) from error
    config["choices"] = {group: choices[group] for group in options if group in choices}
    return config


def format_compose_error(
    error: Exception,
    parsed: list[Override],
    options: dict[str, list[str]],
    directories: Sequence[Path],
) -> str:
    selections = [o for o in parsed if o.key_or_group in options]
    for override in selections if isinstance(error, MissingConfigException) else []:
        group, value = override.key_or_group, str(override.value())
        if value not in options[group]:
            return f"{group}={value} is not an option. {suggest_match(value, options[group])}"
    if match := re.match(r"Could not override '([^']+)'", str(error)):
        known_keys = flatten_config(
            compose_with_hydra([str(o.input_line) for o in selections], directories)
        )
        return format_option_hint(match[1], options) or format_unknown_key(
            match[1], [*known_keys, *options]
        )
    return " ".join(str(error).splitlines()[:2])


def format_option_hint(key: str, options: dict[str, list[str]]) -> str | None:
    """Return a message that names the options that define `key`, or None if none does."""
    group, _, leaf = key.partition(".")
    owners = [
        f"{group}={name}" for name in options.get(group, []) if leaf in get_option_keys(group, name)
    ]
    return f"{key} goes with {' or '.join(owners)}." if owners else None


def get_option_keys(group: str, option: str) -> Iterable[str]:
    content = read_builtin_yaml(f"{group}/{option}")
    return content.get(group, content)


def format_unknown_key(key: str, known_keys: Iterable[str]) -> str:
    """Return the error message for `key`, suggesting one of `known_keys`, in its section if any."""
    known_keys = [
        k for k in known_keys if not k.endswith("_target_") and not k.startswith("choices.")
    ]
    section, _, leaf = key.rpartition(".")
    if key in LIGHTNING_KEY_REPLACEMENTS:
        hint = f"Use {LIGHTNING_KEY_REPLACEMENTS[key]}."
    elif siblings := [
        k.rpartition(".")[2] for k in known_keys if section and k.startswith(f"{section}.")
    ]:
        hint = suggest_match(leaf, siblings).replace("mean ", f"mean {section}.")
    elif suffix_matches := [k for k in known_keys if k.endswith(f".{leaf}")]:
        hint = f"Did you mean {' or '.join(suffix_matches)}?"
    elif not (hint := suggest_match(key, known_keys)).endswith("?"):
        hint = "`python -m archlab.train --cfg job` lists them all."
    return f"{key} is not a key with these options. {hint}"


def apply_overrides(config: Config, overrides: Sequence[str], sections: Sequence[str]) -> Config:
    """Return a copy of a stored `config` with `overrides`, which may set only `sections`.

    Stored values are never interpolated.
    """
    config, parsed = copy.deepcopy(config), [parse_override(text) for text in overrides]
    for override in sorted(parsed, key=lambda o: o.key_or_group not in config["choices"]):
        key = override.key_or_group
        section, _, leaf = key.partition(".")
        if section not in sections:
            raise InvalidInputError(f"{key} cannot be set here. {suggest_match(section, sections)}")
        if key in config["choices"] or override.is_sweep_override():
            composed = compose_with_hydra([str(override.input_line)])
            common_keys = composed[key].keys() & config[key].keys()
            preserved = {
                name: config[key][name]
                for name in common_keys
                if PRESERVED_KEY_PATTERN.fullmatch(f"{key}.{name}")
            }
            config[key], config["choices"][key] = (
                composed[key] | preserved,
                composed["choices"][key],
            )
        elif not leaf:
            config[key] = override.value()
        elif key in flatten_config(config) and leaf != "_target_":
            config[section][leaf] = override.value()
        else:
            raise InvalidInputError(
                format_option_hint(key, list_group_options())
                or format_unknown_key(key, flatten_config(config))
            )
    return config
