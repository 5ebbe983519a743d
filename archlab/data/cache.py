"""A cache of directories, each built once, atomically, and named by the hash of its inputs."""

import hashlib
import json
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from archlab.errors import InvalidInputError
from archlab.runtime.snapshot import PACKAGE_SOURCES, compute_once

CHECKSUMS_FILE = ".checksums.json"


def get_cache_directory() -> Path:
    return Path(os.environ.get("ARCHLAB_CACHE") or "~/.cache/archlab").expanduser()


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from error


def compute_code_digest(component: object) -> str:
    """Hash the source code of this package and of the module that defines `component`."""
    module_name = type(component).__module__
    modules = {
        n: s.digest
        for n, s in PACKAGE_SOURCES.items()
        if n.startswith(__package__) or n == module_name
    }
    path = getattr(sys.modules.get(module_name), "__file__", None)  # a notebook has none
    if path and module_name not in modules:
        modules[module_name] = compute_once(
            ("module", path), lambda: compute_file_digest(Path(path))
        )
    return compute_digest(modules)


def compute_checksums(directory: Path) -> dict[str, int]:
    """Compute the CRC-32 of each file of a cache entry."""
    checksums = {}
    for path in set(directory.iterdir()) - {directory / CHECKSUMS_FILE}:
        checksums[path.name] = 0
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                checksums[path.name] = zlib.crc32(chunk, checksums[path.name])
    return checksums


def is_intact(directory: Path) -> bool:
    """Return whether a cache entry exists, with the files that it was built with."""
    with suppress(FileNotFoundError, ValueError):
        expected = json.loads((directory / CHECKSUMS_FILE).read_bytes())
        change_times = sorted((p.name, p.stat().st_ctime_ns) for p in directory.iterdir())
        key = "checksums", directory, *change_times
        return expected == compute_once(key, lambda: compute_checksums(directory))
    return False


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(
            f"Cannot write the data cache in {get_cache_directory()}: {error.strerror or error}. "
            "Set ARCHLAB_CACHE to a writable directory with enough space."
        ) from error


def get_or_build_entry(category: str, key: object, build: Callable[[Path], object]) -> Path:
    """Return the cache directory for `key`, calling `build` if it is missing or corrupt.

    One process builds it while the others wait on a lock.
    """
    directory = get_cache_directory() / category / compute_digest(key)
    with _translate_write_errors():
        if is_intact(directory):
            return directory
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not is_intact(directory):
                staging_directory = directory.with_suffix(".draft")
                # Left by a process that was killed.
                shutil.rmtree(staging_directory, ignore_errors=True)
                staging_directory.mkdir()
                try:
                    build(staging_directory)
                    (staging_directory / CHECKSUMS_FILE).write_text(
                        json.dumps(compute_checksums(staging_directory))
                    )
                    for path in staging_directory.iterdir():
                        with path.open("r+b") as file:
                            os.fsync(file)
                    shutil.rmtree(directory, ignore_errors=True)
                    staging_directory.rename(directory)
                finally:
                    shutil.rmtree(staging_directory, ignore_errors=True)
    return directory
