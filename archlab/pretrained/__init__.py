"""Sources of pretrained weights, as named by `init=`."""

from collections.abc import Sequence
from pathlib import Path

from archlab.config.composition import Config, compose_with_hydra, list_group_options
from archlab.errors import InvalidInputError
from archlab.pretrained.defaults import compose_with_defaults
from archlab.pretrained.run import RunSource
from archlab.pretrained.weight_source import WeightSource

__all__ = ["WeightSource", "compose_with_init", "inherit_teacher_tokenizer", "open_weight_source"]


def open_weight_source(init: object, key: str = "init") -> WeightSource | None:
    """Open the run directory or `hf:NAME` in `init`. `key` is the config key to name in errors."""
    if init is None:
        return None
    if type(init) not in (str, int) or init == "":
        raise InvalidInputError(f"{key}={init} must be a run's directory, or hf:NAME.")
    if (name := str(init)).startswith("hf:"):
        from archlab.pretrained.hub import open_hugging_face_source

        return open_hugging_face_source(name)
    return RunSource(name, key)


def compose_with_init(
    init: object, overrides: Sequence[str], directories: Sequence[Path]
) -> Config:
    """Compose `overrides` with the config of the model in `init` as the defaults."""
    source = open_weight_source(init)
    assert source is not None
    return compose_with_defaults(source.config, overrides, directories)


def inherit_teacher_tokenizer(config: Config, directories: Sequence[Path]) -> Config:
    """Return `config` with the tokenizer of `distill.teacher`.

    As with `init`, a `_target_` in the teacher's config is never imported.
    """
    teacher = open_weight_source(config["distill"]["teacher"], "distill.teacher")
    assert teacher is not None
    option = teacher.config["choices"].get("tokenizer")
    section = teacher.config.get("tokenizer", {})
    if option not in list_group_options(directories)["tokenizer"]:
        return config
    local_section = compose_with_hydra([f"tokenizer={option}"], directories)["tokenizer"]
    if local_section["_target_"] != section.get("_target_"):
        return config
    return config | {"tokenizer": {**section}, "choices": config["choices"] | {"tokenizer": option}}
