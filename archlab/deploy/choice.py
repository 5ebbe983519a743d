"""Parse `method=NAME method.KEY=VALUE` overrides into a validated compression method."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import yaml
from omegaconf import OmegaConf

from archlab.config.arguments import parse_override
from archlab.config.composition import CONF, Config, format_unknown_key
from archlab.config.instantiation import build_factory
from archlab.deploy.method import Method
from archlab.errors import InvalidInputError, suggest_match


@dataclass(frozen=True)
class MethodSpec:
    settings: Config  # the option's `name`, and its keys
    method: Method
    section: Config  # `{"method": ...}`, with its `_target_`
    explicit_keys: Sequence[str]  # the keys that the user set

    @classmethod
    def from_overrides(cls, overrides: Sequence[str], directories: Sequence[Path] = ()) -> Self:
        files = {f.stem: f for d in (CONF, *directories) for f in d.glob("method/*.yaml")}
        values = {}
        for override in map(parse_override, overrides):
            if override.is_sweep_override():
                raise InvalidInputError(
                    f"{override.input_line} lists several values. Give one at a time."
                )
            values[override.key_or_group] = override.value()
        if "method" not in values:
            raise InvalidInputError(f"Add method=NAME. {suggest_match('', files)}")
        if (name := str(values.pop("method"))) not in files:
            raise InvalidInputError(f"method={name} is not an option. {suggest_match(name, files)}")
        try:  # unlike PyYAML, OmegaConf parses 1e-3 as a float
            section = {str(k): v for k, v in dict(OmegaConf.load(files[name])).items()}
        except (yaml.YAMLError, ValueError, TypeError) as error:
            cause = " ".join(str(error).split())
            raise InvalidInputError(
                f"{files[name]} must be UTF-8 lines of key: value ({cause})."
            ) from error
        known_keys = [f"method.{key}" for key in section if key != "_target_"]
        for key, value in values.items():
            if key not in known_keys:
                raise InvalidInputError(
                    format_unknown_key(key, known_keys)
                    if known_keys
                    else f"method={name} has no key {key}."
                )
            section[key.removeprefix("method.")] = value
        is_shipped = files[name].is_relative_to(CONF)
        explicit_keys = [
            key.removeprefix("method.") for key in (values if is_shipped else known_keys)
        ]
        return cls.from_section(name, section, explicit_keys)

    @classmethod
    def from_section(cls, name: str, section: Config, explicit_keys: Sequence[str]) -> Self:
        config = {"method": section}
        method = build_factory(config, "method", Method)()
        keys = {key: value for key, value in section.items() if key != "_target_"}
        return cls({"name": name, **keys}, method, config, explicit_keys)

    @property
    def name(self) -> str:
        return self.settings["name"]
