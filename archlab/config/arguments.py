"""Parse command lines in Hydra's grammar: overrides, sweeps and config directories."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException

from archlab.errors import InvalidInputError

MAX_SWEEP_JOBS = 10_000

# Keys whose value is a string even if it parses as a number: out=1e3, data.train=2024_01.
STRING_KEY_PATTERN = re.compile(
    r"out|init|distill\.teacher|data\.(train|val|test|source|target|separator)"
    r"|\w+\.(name|config|revision)"
)


def split_config_directories(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Return the directories given with Hydra's `--config-dir`, and the other arguments."""
    directories, remaining = [], []
    iterator = iter(arguments)
    for argument in iterator:
        name, _, value = argument.partition("=")
        if name not in ("--config-dir", "-cd"):
            remaining.append(argument)
            continue
        directories.append(Path(value or next(iterator, "")).resolve())
        if not directories[-1].is_dir():
            raise InvalidInputError(f"--config-dir {directories[-1]} is not a directory.")
    return directories, remaining


def parse_override(text: str) -> Override:
    """Parse the `key=value` override in `text`.

    The value is quoted as one string if Hydra's grammar rejects it, as it does many paths, or if
    parsing would alter the value of a key in `STRING_KEY_PATTERN`.
    """
    key, equals, value = text.partition("=")
    if not key or not equals or key.startswith("~"):
        raise InvalidInputError(f"{text} is not of the form key=value. See --help.")
    parser = OverridesParser.create()
    try:
        parsed = parser.parse_overrides([text])[0]
        if not (
            STRING_KEY_PATTERN.fullmatch(parsed.key_or_group)
            and is_altered_by_parsing(value, parsed.value())
        ):
            return parsed
    except OverrideParseException as error:
        if value[:1] in "[{'\"" or not re.fullmatch(r"\+*[\w./@-]+", key, re.ASCII):
            raise InvalidInputError(
                f"Cannot parse {text}: {str(error).splitlines()[0]}."
            ) from error
    return parser.parse_overrides([f"{key}={QuotedString(value, Quote.single).with_quotes()}"])[0]


def is_altered_by_parsing(raw_value: str, value: object) -> bool:
    if isinstance(value, str):
        return raw_value != value == raw_value.strip()
    return isinstance(value, bool | float) or (isinstance(value, int) and str(value) != raw_value)


def expand_sweep(overrides: Sequence[str]) -> list[tuple[list[str], list[str]]]:
    """Return, for each job of a sweep, all of its overrides and those that vary between jobs."""
    axes = []
    for override in map(parse_override, overrides):
        if not override.is_sweep_override():
            axes.append([str(override.input_line)])
        elif override.is_discrete_sweep():
            values = itertools.islice(override.sweep_string_iterator(), MAX_SWEEP_JOBS + 1)
            axes.append([f"{override.get_key_element()}={value}" for value in values])
        else:
            raise InvalidInputError(
                f"{override.input_line}: list the values, or use range(start, stop)."
            )
    jobs = list(itertools.islice(itertools.product(*axes), MAX_SWEEP_JOBS + 1))
    if not 0 < len(jobs) <= MAX_SWEEP_JOBS:
        raise InvalidInputError(
            f"A sweep has from 1 to {MAX_SWEEP_JOBS:,} jobs; change its lists of values."
        )
    return [(list(job), [o for o, a in zip(job, axes, strict=True) if len(a) > 1]) for job in jobs]
