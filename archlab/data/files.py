"""Find files and read their lines. All decoding of files to text happens here."""

import bz2
import errno
import glob
import gzip
import io
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from archlab.errors import InvalidInputError

MAX_LINE_LENGTH = 1_000_000  # characters
MAX_DOCUMENT_LINE_LENGTH = (
    100_000_000  # where lines are not examples: running text, and a .json file
)

_READ_ERRORS = [OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError]
with suppress(ImportError):  # GPU hosts have Python 3.12, without compression.zstd
    from compression.zstd import ZstdError

    _READ_ERRORS.append(ZstdError)


def _open_zstd(stream: IO[bytes]) -> Any:
    from compression import zstd

    return zstd.open(stream)


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
COMPRESSED_SUFFIXES = (*DECOMPRESSORS, ".zip")
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")  # surrogates represent undecodable bytes


def path_exists(path: Path, prefix: str = "") -> bool:
    """Like `Path.exists`, but raise if the answer is unknown, as under an unreadable directory.

    `prefix` starts the error message.
    """
    try:
        path.stat()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return False
        raise InvalidInputError(f"{prefix}Cannot read {path}: {error.strerror}.") from error
    except ValueError:  # a null byte
        return False
    return True


def get_disk_path(path: Path) -> Path:
    """Return the archive for a path such as `sets.zip/train.csv`, and otherwise `path`."""
    return next((p for p in path.parents if p.suffix.lower() == ".zip" and p.is_file()), path)


def strip_compression_suffix(path: Path) -> Path:
    """Return `train.csv` for `train.csv.gz`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path


def find_files(pattern: str, key: str) -> list[Path]:
    """Return the file named `pattern`, a compressed copy of it, or the shards that it matches."""
    names = [str(Path(pattern).expanduser()) + suffix for suffix in ("", *COMPRESSED_SUFFIXES)]
    for name in names:
        if path_exists(get_disk_path(Path(name)), f"{key}: "):
            return [Path(name)]
    _check_glob_permissions(Path(names[0]), key)
    matches = [Path(p) for name in names for p in glob.glob(name, recursive=True)]  # noqa: PTH207
    # One copy of each.
    shards = {strip_compression_suffix(path): path for path in sorted(matches, reverse=True)}
    if not shards:
        raise InvalidInputError(f"{key}: there is no file {Path(names[0]).absolute()}.")
    return [shards[name] for name in sorted(shards)]


def _check_glob_permissions(pattern: Path, key: str) -> None:
    """`glob` skips directories that it cannot read, which would silently drop their shards."""
    for prefix in (pattern, *pattern.parents):
        mode = os.X_OK if glob.escape(prefix.name) == prefix.name else os.X_OK | os.R_OK
        parent = prefix if prefix.name == "**" else prefix.parent
        for directory in glob.glob(f"{parent}/", recursive=True):  # noqa: PTH207
            if not os.access(directory, mode):
                raise InvalidInputError(
                    f"{key}: Cannot search {directory} for {pattern}: Permission denied. "
                    "Make the directory readable, or exclude it from the pattern."
                )


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` as a decompressed byte stream. Read errors become InvalidInputError."""
    try:
        with ExitStack() as stack:
            disk_path = get_disk_path(path)
            stream: IO[bytes] = stack.enter_context(disk_path.open("rb"))
            if disk_path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(
                    archive.open(_find_archive_member(archive, disk_path, path))
                )
            if decompress := DECOMPRESSORS.get(path.suffix.lower()):
                stream = stack.enter_context(decompress(stream))
            yield stream
    except tuple(_READ_ERRORS) as error:
        raise InvalidInputError(
            f"Cannot read {path}: {getattr(error, 'strerror', '') or error}."
        ) from error


def _find_archive_member(archive: zipfile.ZipFile, archive_path: Path, path: Path) -> str:
    names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
    member_name = path.relative_to(archive_path).as_posix()
    matches = [n for n in names if n == member_name] or [
        n for n in names if path == archive_path or n.endswith(f"/{member_name}")
    ]
    if len(matches) != 1:
        raise InvalidInputError(
            f"Name one file of the archive, as {archive_path}/NAME. It contains {names[:20]}."
        )
    return matches[0]


def read_lines(
    path: Path | None,
    encoding: str = "utf-8",
    key: str = "data.encoding",
    max_length: int = MAX_LINE_LENGTH,
) -> Iterator[str]:
    """Yield the lines of `path`, or of standard input if it is None.

    Only LF and CRLF end a line. `key` is the encoding setting that error messages name, and
    `max_length` is the maximum line length in characters.
    """
    name = path or "standard input"
    remedy = f"If it is text, set {key} to its encoding (such as utf-16, cp1252 or gb18030)."
    with ExitStack() as stack:
        stream = stack.enter_context(open_decompressed(path)) if path else sys.stdin.buffer
        try:
            text = io.TextIOWrapper(stream, str(encoding), "surrogateescape", newline="\n")
        except LookupError as error:
            raise InvalidInputError(
                f"{key} is {encoding!r}, which is not a text encoding."
            ) from error
        stack.callback(text.detach)  # leaves standard input open
        try:
            for line_number, raw in enumerate(iter(lambda: text.readline(max_length + 3), ""), 1):
                line = raw.rstrip("\r\n")
                if _INVALID_CHARACTER.search(line):
                    raise InvalidInputError(
                        f"{name}, line {line_number}, is not {encoding} text. {remedy}"
                    )
                if line_number == 1:
                    line = line.removeprefix("\ufeff")
                    if "\r" in line and not raw.endswith("\n"):
                        raise InvalidInputError(
                            f"{name} ends its lines with CR. Save it with LF or CRLF."
                        )
                if len(line) > max_length or (len(raw) > max_length + 2 and raw[-1] != "\n"):
                    raise InvalidInputError(
                        f"{name}, line {line_number}, is over the limit of {max_length:,} "
                        "characters. Break it into shorter lines."
                    )
                if raw != "\ufeff":
                    yield line
        except UnicodeError as error:
            raise InvalidInputError(f"{name} is not {encoding} text. {remedy}") from error
