"""The `prompt` config section. A template has two placeholders, and is never evaluated."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import yaml

from archlab.errors import InvalidInputError, check_range

ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}


@dataclass(frozen=True)
class Prompt:
    template: str = "{source}\n{target}"
    instruction: str = ""  # once, before the shots
    separator: str = "\n\n"
    shots: int = 0
    stop: str = "\n"  # ends a generated answer
    choices: tuple[str, ...] = ()  # the same for every row
    columns: tuple[str, ...] = ()  # the columns with per-row choices
    labels: tuple[str, ...] = ()  # the target value of each choice; by default, its text

    def __post_init__(self) -> None:
        placeholders = re.findall("{source}|{target}", self.template)
        if placeholders != ["{source}", "{target}"] or not self.template.endswith("{target}"):
            raise InvalidInputError(
                f"prompt.template={self.template!r} must contain {{source}} once and end with "
                '{target}, as in prompt.template="Q: {source}\\nA: {target}".'
            )
        check_range("prompt.shots", self.shots, minimum=0, maximum=1000)
        if self.choices and self.columns:
            raise InvalidInputError("Set one of prompt.choices and prompt.columns.")
        for key in ("choices", "labels"):
            values = getattr(self, key)
            if len(values) == 1 or len({v.strip() for v in values} - {""}) != len(values):
                raise InvalidInputError(
                    f"prompt.{key} must list two or more distinct strings, as in [no,yes]."
                )
        if self.labels and not self.columns and len(self.labels) != len(self.choices):
            raise InvalidInputError(
                "prompt.labels needs prompt.columns, or as many prompt.choices."
            )

    @classmethod
    def list_keys(cls) -> list[str]:
        return [f"prompt.{field.name}" for field in fields(cls)]

    @classmethod
    def from_overrides(cls, overrides: Mapping[str, str]) -> Self:
        """Parse `overrides`, which maps each `prompt.KEY` to its command-line string."""
        values: dict[str, Any] = {}
        for key, text in overrides.items():
            name = key.removeprefix("prompt.")
            if isinstance(default := getattr(cls, name), tuple):
                values[name] = parse_list(key, text)
            elif isinstance(default, str):
                values[name] = re.sub(r"\\[nt\\]", lambda escape: ESCAPES[escape[0]], text)
            elif text.isdecimal():
                values[name] = int(text)
            else:
                raise InvalidInputError(f"{key}={text} must be a non-negative integer.")
        return cls(**values)

    @property
    def has_choices(self) -> bool:
        return bool(self.choices or self.columns)

    def format_context(self, source: str, shots: Iterable[tuple[str, str]] = ()) -> str:
        """Return the text before the answer: the instruction, `shots` and `source`."""
        before, after = self.template.removesuffix("{target}").split("{source}")
        blocks = [before + question + after + answer for question, answer in [*shots, (source, "")]]
        return self.separator.join([self.instruction] * bool(self.instruction) + blocks)


def parse_list(key: str, text: str) -> tuple[str, ...]:
    """Parse `text` as a list of strings, with no type conversion of items such as `no` or `007`."""
    try:
        items = yaml.load(text if text.startswith("[") else f"[{text}]", yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        items = None
    if not isinstance(items, list) or not items or not all(isinstance(i, str) for i in items):
        raise InvalidInputError(
            f"""{key}={text} must be a list, as in [no,yes] or "['a, b','c: d']"."""
        )
    return tuple(items)
