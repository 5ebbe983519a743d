"""Write a command's outputs into a directory that may also contain the user's files.

A hidden manifest lists the SHA-256 of each file that archlab wrote. Only a regular file that still
has a listed hash is replaced or deleted, and no symlink below the directory is followed.
"""

import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from archlab.errors import InvalidInputError
from archlab.runs.migrations import find_legacy_outputs
from archlab.runs.storage import write_atomically

type OutputKind = Literal["report", "evaluation"]
type Manifest = dict[str, list[str]]  # a relative path, and the hashes that archlab wrote there


@dataclass(frozen=True)
class OutputDirectory:
    """The outputs of one `kind` in `path`. File names are relative POSIX paths."""

    path: Path
    kind: OutputKind

    @property
    def manifest_path(self) -> Path:
        return self.path / f".archlab-{self.kind}.json"

    def check_files(self, names: Iterable[str]) -> None:
        """Raise `InvalidInputError` if writing one of `names` would replace a user's file."""
        existing = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise InvalidInputError(
                f"Cannot write into {self.path}: {existing} is not a directory."
            )
        conflicts, legacy = self.find_conflicts(names), self.find_legacy_files()
        lines = [
            f"{self.path / name} {reason}."
            for name, reason in conflicts.items()
            if name not in legacy
        ]
        if lines:
            remedy = f"Move {'it' if len(lines) == 1 else 'them'}, or choose another out=."
            raise InvalidInputError(" ".join([*lines, remedy]))

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Replace the previous outputs by `files`. Conflicting files go to a backup directory."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.back_up_files(
            [*dict.fromkeys([*self.find_legacy_files(), *self.find_conflicts(files)])]
        )
        old_manifest = self.read_manifest()
        new_manifest = {
            name: [hashlib.sha256(content).hexdigest()] for name, content in files.items()
        }
        # Until the last file is written, both versions count as archlab's, so a retry succeeds.
        self.write_manifest(
            old_manifest
            | {name: [*old_manifest.get(name, []), *new_manifest[name]] for name in new_manifest}
        )
        for name, content in files.items():
            write_bytes(self.path / name, content)
        for name in old_manifest.keys() - new_manifest.keys():
            if not self.find_conflict(name, old_manifest):
                (self.path / name).unlink(missing_ok=True)
        self.write_manifest(new_manifest)

    def find_conflicts(self, names: Iterable[str]) -> dict[str, str]:
        """Map each file or subdirectory that prevents writing `names` to the reason."""
        manifest = self.read_manifest()
        return dict(filter(None, (self.find_conflict(name, manifest) for name in names)))

    def find_conflict(self, name: str, manifest: Manifest) -> tuple[str, str] | None:
        for component in [*reversed(Path(name).parents[:-1]), Path(name)]:
            path = self.path / component
            if path.is_symlink():
                return component.as_posix(), "is a symlink"
            if not path.exists():
                return None
            if component != Path(name) and not path.is_dir():
                return component.as_posix(), "is not a directory"
        if name not in manifest or not path.is_file():
            return name, "is not from archlab"
        if hashlib.sha256(path.read_bytes()).hexdigest() not in manifest[name]:
            return name, "was modified after archlab wrote it"
        return None

    def find_legacy_files(self) -> list[str]:
        return [] if self.read_manifest() else find_legacy_outputs(self.path, self.kind)

    def back_up_files(self, names: list[str]) -> None:
        """Move `names`, in order, to a new subdirectory."""
        if not names:
            return
        candidates = (self.path / f"{self.kind}-backup-{number}" for number in itertools.count(1))
        backup = next(path for path in candidates if not os.path.lexists(path))
        for name in names:
            (backup / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(backup / name)
        print(
            f"Moved {', '.join(names)} to {backup}, since they may hold your changes.",
            file=sys.stderr,
        )

    def read_manifest(self) -> Manifest:
        """Return the manifest, which is empty if it is missing or corrupt."""
        try:
            manifest = json.loads(self.manifest_path.read_bytes())
            return {
                name: list(hashes)
                for name, hashes in manifest.items()
                if Path(name).parts and not Path(name).is_absolute() and ".." not in name
            }
        except (FileNotFoundError, ValueError, AttributeError, TypeError):
            return {}

    def write_manifest(self, manifest: Manifest) -> None:
        write_bytes(self.manifest_path, f"{json.dumps(manifest, indent=2)}\n".encode())


def write_bytes(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    except OSError as error:  # it names the temporary file, or none if the disk is full
        raise OSError(error.errno, error.strerror, str(path)) from error
