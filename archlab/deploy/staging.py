"""Stage an export inside its output directory, so that a retry can undo a killed export.

A journal file is created first and deleted last. It is locked while the export runs, and lists each
file before that file is moved out of the scratch directory.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from archlab.errors import InvalidInputError

SCRATCH, JOURNAL = ".archlab-export", ".archlab-export.journal"


@contextmanager
def create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its missing parents. On exit, delete those that are still empty."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def lock_journal(out: Path) -> Iterator[TextIO]:
    """Open and lock the journal of `out`. The kernel releases the lock if the process dies."""
    with (out / JOURNAL).open("a+", encoding="utf-8") as journal:
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous owner may have deleted the file between `open` and `flock`.
            is_locked = os.path.samestat(os.fstat(journal.fileno()), (out / JOURNAL).stat())
        except (BlockingIOError, FileNotFoundError):
            is_locked = False
        if not is_locked:
            raise InvalidInputError(
                f"Another export is writing to out={out}. Choose another directory."
            )
        yield journal


def format_entry(path: Path) -> str:
    """Return the journal line for `path`, which a rename preserves and an edit changes."""
    status = path.lstat()
    return f"{path.name} {status.st_size} {status.st_mtime_ns}\n"


def check_contents(out: Path, entries: list[str]) -> list[Path]:
    """Return the files in `out` that the journal's `entries` list. Any other file is an error."""
    paths = sorted(path for path in out.iterdir() if path.name not in (SCRATCH, JOURNAL))
    for path in paths:
        if format_entry(path) not in entries:
            raise InvalidInputError(
                f"out={out} exists, and is not an empty directory: it contains {path.name}. "
                "Choose another."
            )
    return paths


@contextmanager
def stage_files(out: Path, last_name: str) -> Iterator[Path]:
    """Yield a scratch directory, then move its files into `out`, ending with `last_name`.

    `out` is never replaced, since it may be a mount point or a shell's working directory.
    """
    out = out.resolve()
    if out.exists() and not out.is_dir():
        raise InvalidInputError(f"out={out} exists, and is not an empty directory. Choose another.")
    if out.exists() and not (out / JOURNAL).exists():
        check_contents(out, [])  # before writing anything to the user's directory
    scratch = out / SCRATCH
    with create_directory(out), lock_journal(out) as journal:
        try:
            journal.seek(0)
            for path in check_contents(out, journal.readlines()):
                path.unlink()
            journal.truncate(0)
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            yield scratch
            check_contents(out, [])  # a move would overwrite a file created in the meantime
            paths = sorted(scratch.iterdir(), key=lambda path: path.name == last_name)
            journal.writelines(map(format_entry, paths))
            journal.flush()
            for path in paths:
                path.replace(out / path.name)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            if not (out / JOURNAL).stat().st_size:  # otherwise the retry needs its entries
                (out / JOURNAL).unlink()
            raise
        scratch.rmdir()
        (out / JOURNAL).unlink()
