"""provenance.json: the evidence by which later code decides whether a run is still its own."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from archlab.config.composition import Config
from archlab.errors import InvalidInputError
from archlab.runs.behaviour import Behaviour, Measurement, Probe, list_edited_modules
from archlab.runs.sources import hash_environment, hash_modules
from archlab.runs.storage import FORMAT_VERSION, WEIGHTS_FILE, write_text

PROVENANCE = "provenance.json"


@dataclass(frozen=True)
class Provenance:
    identity: dict[str, Any]  # a copy of that in result.json, which may be damaged
    behaviour: Behaviour  # with the modules under which it was last reproduced
    environment: str | None  # their `hash_environment`; an equal one needs no probe
    versions: dict[str, str]  # when the run began
    explicit_keys: list[str] | None = None  # the config keys that the user set, if known
    outputs: Probe = field(default_factory=dict)  # of the final weights
    checksums: dict[str, str] = field(default_factory=dict)  # SHA-256 of the weights' files

    def is_current(self, config: Config) -> bool:
        """Return whether the code of `config` is certainly the code that was last verified."""
        return self.environment is not None and self.environment == hash_environment(config)

    def is_up_to_date(self, config: Config) -> bool:
        """Return whether verifying the code of `config` would add nothing to this record."""
        edited = list_edited_modules(self.behaviour.modules, hash_modules(config))
        return self.environment == hash_environment(config) and not edited

    def write(self, directory: Path) -> None:
        write_text(
            directory / PROVENANCE, json.dumps({"format": FORMAT_VERSION, **asdict(self)}) + "\n"
        )


def parse_probe(content: dict[str, Any]) -> Probe:
    return {
        name: Measurement(
            entry["values"] if isinstance(entry["values"], str) else [*map(float, entry["values"])],
            float(entry["tolerance"]),
        )
        for name, entry in content.items()
    }


def read_provenance(directory: Path) -> Provenance | None:
    """Return None if the file is missing or damaged. The run's other records then serve."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        content = json.loads((directory / PROVENANCE).read_bytes())
        behaviour, explicit_keys = content["behaviour"], content["explicit_keys"]
        return Provenance(
            dict(content["identity"]),
            Behaviour(
                parse_probe(behaviour["probe"]),
                dict(behaviour["modules"]),
                dict(behaviour["unprobed"]),
                behaviour["version"],
            ),
            content["environment"],
            dict(content["versions"]),
            None if explicit_keys is None else [*map(str, explicit_keys)],
            parse_probe(content["outputs"]),
            dict(content["checksums"]),
        )
    return None


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_checksums(directory: Path, names: Iterable[str] = (WEIGHTS_FILE,)) -> dict[str, str]:
    return {name: hash_file(directory / name) for name in names}


def check_checksums(directory: Path, checksums: Mapping[str, str] | None = None) -> None:
    """Refuse model files that have changed since they were written. A missing file passes.

    `checksums` defaults to those in the run's provenance.
    """
    if checksums is None:
        provenance = read_provenance(directory)
        checksums = provenance.checksums if provenance else {}
    for name, expected in checksums.items():
        if (path := directory / Path(name).name).is_file() and hash_file(path) != expected:
            raise InvalidInputError(
                f"{path} is damaged: its checksum is not the one recorded when it was written. "
                "Restore it, or delete the directory and repeat its command."
            )
