"""Finding the directory that holds a run, or naming a new one."""

import glob
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from archlab.errors import InvalidInputError
from archlab.runs.settings import hash_json
from archlab.runtime.snapshot import compute_once
from archlab.training.identity import (
    describe_code_change,
    describe_input_changes,
    has_progress,
    read_flat_config,
    read_started_result,
    report_once,
)
from archlab.training.recipe import Recipe


def format_labels(labels: Iterable[str]) -> str:
    words = re.sub(r"[^\w.+-]+", "-", "_".join(labels)).strip("-.")
    return words.encode()[:200].decode(errors="ignore")


def locate_directory(
    stem: Path, prefix: str, key: object, is_match: Callable[[Path], bool] | None
) -> Path:
    """Return the directory that satisfies `is_match`, or an unused path from `stem` and `key`.

    A match may have any name that starts with `prefix`, since names depend on the release, on the
    defaults and on how paths are spelled. Without `is_match`, return the first candidate path.
    """
    names = (stem.with_name(f"{stem.name}_{hash_json(key, n)}") for n in itertools.count())
    if is_match is None:
        return next(names)
    checked = set()
    while (directory := next(names)).exists():
        try:
            if is_match(directory):
                return directory
        except InvalidInputError:  # it is corrupt, which training will report
            return directory
        checked.add(directory)
    for other in sorted(set(stem.parent.glob(f"{glob.escape(prefix)}_*")) - checked):
        with suppress(InvalidInputError):
            if (other / "config.yaml").exists() and is_match(other):
                return other
    return directory


def is_matching_run(directory: Path, recipe: Recipe, execution: Mapping[str, Any]) -> bool:
    """Return whether `directory` is empty, or holds the run of `recipe` with these flat keys."""
    if (directory / "config.yaml").exists():
        config, settings = read_flat_config(directory)
        if any(value != settings.get(key) for key, value in recipe.settings.items()):
            return False
        config = config | {"init": Path(str(config["init"])).name}
        if any(config.get(key) != value for key, value in execution.items()):
            return False
    if not (result := read_started_result(directory)):
        return True
    if describe_input_changes(directory, result, recipe):
        return False
    if has_progress(directory, result) and (
        change := describe_code_change(directory, result, recipe)
    ):
        compute_once(
            ("change", change),
            lambda: report_once(f"{directory} is not reused. What differs: {change}."),
        )
        return False
    return True
