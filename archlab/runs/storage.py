"""Read and write the files of a run directory. Nothing read from one is ever executed."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from archlab.errors import InvalidInputError
from archlab.runs.migrations import migrate_config, migrate_result

FORMAT_VERSION = 1
WEIGHTS_FILE = "model.safetensors"
SERVING_FILE = "serving.json"
TRAINED_CONFIG_FILE = "trained.yaml"  # in a compressed run, the config before compression


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once it is written and synced.

    The file gets the mode of any new file in its directory, whichever mode the writer chose.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        temporary_path.unlink(missing_ok=True)  # a stale file may have another mode or be a symlink
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        yield temporary_path
        if temporary_path.stat().st_mode != default_mode:  # safetensors uses mode 600
            temporary_path.chmod(default_mode)
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_result(directory: Path, result: dict[str, Any]) -> None:
    write_text(
        directory / "result.json", json.dumps({"format": FORMAT_VERSION, **result}, indent=2) + "\n"
    )


def write_config(directory: Path, config: dict[str, Any], name: str = "config.yaml") -> None:
    write_text(directory / name, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def read_run_file(directory: Path, name: str, required_types: dict[str, type]) -> dict[str, Any]:
    """Parse the JSON or YAML file `name`, and validate its keys against `required_types`."""
    try:
        data = (directory / name).read_bytes()
        content = json.loads(data) if name.endswith(".json") else yaml.load(data, yaml.CSafeLoader)
    except (FileNotFoundError, NotADirectoryError) as error:
        problem = f"it has no {name}" if directory.exists() else "it does not exist"
        raise InvalidInputError(f"{directory} is not a run directory: {problem}.") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        reason = str(error).splitlines()[0]
        raise InvalidInputError(
            f"{directory / name} is corrupt ({reason}). Restore it, or train again."
        ) from error
    for key, expected_type in required_types.items():
        if not isinstance(content, dict) or not isinstance(content.get(key), expected_type):
            raise InvalidInputError(
                f"{directory} is not an archlab run directory: its {name} has no valid {key}."
            )
    return content


def read_result(directory: Path) -> dict[str, Any]:
    result = read_run_file(directory, "result.json", {"format": int, "status": str})
    if result["format"] != FORMAT_VERSION:
        raise InvalidInputError(
            f"{directory} has format {result['format']}, and this archlab reads {FORMAT_VERSION}. "
            "Upgrade archlab."
        )
    return migrate_result(result)


def read_config(directory: Path, name: str = "config.yaml") -> dict[str, Any]:
    return migrate_config(read_run_file(directory, name, {"choices": dict}))


def read_trained_config(directory: Path) -> dict[str, Any]:
    """Return the run's config from before any compression."""
    return read_config(
        directory,
        TRAINED_CONFIG_FILE if (directory / TRAINED_CONFIG_FILE).exists() else "config.yaml",
    )


def compute_run_id(directory: Path) -> str:
    """Return a hash of result.json, which identifies a finished run independently of its path."""
    return hashlib.sha256((directory / "result.json").read_bytes()).hexdigest()[:16]


def replace_line_breaks(text: str) -> str:
    """Join the lines of `text` with spaces, splitting at every Unicode line boundary."""
    return " ".join(text.splitlines())
