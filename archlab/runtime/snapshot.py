"""A snapshot of the code and data at the start of a command, shared with its workers.

Files may be edited while a command runs. So imports are served from source that was read earlier,
and each property of a data file is computed once for each `Snapshot`.
"""

import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class ModuleSource:
    path: Path
    content: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:12]

    def is_current(self) -> bool:
        """Return whether the file at `path` still holds `content`."""
        with suppress(OSError):
            return self.path.read_bytes() == self.content
        return False


def read_package_sources() -> dict[str, ModuleSource]:
    """Read every module of archlab, keyed by its dotted name."""
    sources = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        with suppress(FileNotFoundError):  # an editor's lock file is a dangling link
            sources[name.removesuffix(".__init__")] = ModuleSource(path, path.read_bytes())
    return sources


PACKAGE_SOURCES = read_package_sources()  # as of this process's `import archlab`


@dataclass
class Snapshot:
    """Picklable state that a launcher passes to each worker."""

    user_sources: dict[str, ModuleSource] = field(default_factory=dict)
    values: dict[Hashable, Any] = field(default_factory=dict)


ACTIVE_SNAPSHOTS: list[Snapshot] = []


def get_snapshot() -> Snapshot:
    """Return the active snapshot, or an empty one that nothing retains."""
    return ACTIVE_SNAPSHOTS[-1] if ACTIVE_SNAPSHOTS else Snapshot()


@contextmanager
def use_snapshot(snapshot: Snapshot | None = None) -> Iterator[Snapshot]:
    """Activate `snapshot`. By default, keep the active one or start a new one."""
    ACTIVE_SNAPSHOTS.append(snapshot or get_snapshot())
    try:
        yield ACTIVE_SNAPSHOTS[-1]
    finally:
        ACTIVE_SNAPSHOTS.pop()


def compute_once[T](key: Hashable, compute: Callable[[], T]) -> T:
    """Return the active snapshot's value for `key`, calling `compute` if it has none."""
    values = get_snapshot().values
    if key not in values:
        values[key] = compute()
    return values[key]


class SnapshotLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, source: ModuleSource) -> None:
        super().__init__(name, str(source.path))
        self.content = source.content

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.content, self.path)


class SnapshotFinder(importlib.abc.MetaPathFinder):
    """Imports the recorded source of a module whose file has changed. A reload reads the file."""

    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        source = PACKAGE_SOURCES.get(fullname) or get_snapshot().user_sources.get(fullname)
        if source is None or target is not None or source.is_current():
            return None
        loader = SnapshotLoader(fullname, source)
        return importlib.util.spec_from_file_location(fullname, source.path, loader=loader)


sys.meta_path.insert(0, SnapshotFinder())
