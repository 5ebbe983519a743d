"""Read CSV and TSV files, detecting the dialect. Cells are never converted from strings."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from archlab.data import files
from archlab.errors import InvalidInputError, suggest_match

type Column = str | int
SAMPLE_ROW_COUNT = 50  # rows sampled to detect the header and the delimiter
_COMMON_COLUMN_NAMES = {
    "source",
    "target",
    "src",
    "tgt",
    "trg",
    "input",
    "output",
    "text",
    "summary",
}
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def find_column_index(column: str, names: list[str], location: str) -> int | None:
    """Return the index of `column` in `names`, or None if it is absent.

    An exact match takes precedence over one that ignores case, spaces and underscores.
    """
    for normalize in (str, lambda name: re.sub(r"[\s_]+", " ", name).strip().casefold()):
        matches = [i for i, name in enumerate(names) if normalize(name) == normalize(column)]
        if len(matches) > 1:
            raise InvalidInputError(
                f"{location}, has {len(matches)} columns named {column!r}. Rename the others."
            )
        if matches:
            return matches[0]
    return None


def build_missing_column_error(
    column: Column, names: list[str], location: str, remedy: str = ""
) -> InvalidInputError:
    hint = suggest_match(str(column), names)
    hint = hint if hint.startswith("Did") else remedy
    return InvalidInputError(
        f"{location}, has no column {column!r}. Found: {names!s:.300}. {hint}".strip()
    )


def read_rows(
    path: Path, columns: list[Column], encoding: str, delimiter: str | None, quoted: bool | None
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's location and its cells in `columns`.

    Column names imply a header, and column indices imply none.
    """
    samples = {}
    for candidate in delimiter or ",\t;|":
        samples[candidate] = sample = list[tuple[int, list[str]]]()
        with suppress(_QuotingError):  # this candidate delimiter may be wrong
            for row in islice(
                _parse_rows(path, encoding, candidate, quoted, strict=False), SAMPLE_ROW_COUNT
            ):
                sample.append(row)
    if all(isinstance(column, int) for column in columns):
        column_indices = [int(column) for column in columns]
        delimiter, column_count = _detect_layout(path, samples, max(column_indices))
        header_line, header = 0, list[str]()
        number, first_row = samples[delimiter][0]
        if len(_COMMON_COLUMN_NAMES & {cell.strip().lower() for cell in first_row}) > 1:
            raise InvalidInputError(
                f"{path}, line {number}, looks like a header: {first_row!s:.200}. "
                "Give data.source and data.target as names."
            )
    else:
        delimiter, header_line, header, column_indices = _find_header(path, samples, columns)
        column_count = max(number for number, cell in enumerate(header, 1) if cell.strip())
    if quoted is None:
        quoted = delimiter != "\t" or _is_quoted(path, encoding)
    skip_initial_space = delimiter in ",;" and {cell[:1] for cell in header[1:column_count]} == {
        " "
    }
    for number, cells in _parse_rows(
        path, encoding, delimiter, quoted, skip_initial_space=skip_initial_space
    ):
        if number <= header_line:
            continue
        if len(cells) < column_count or "".join(cells[column_count:]).strip():
            raise InvalidInputError(
                f"{path}, line {number}: expected {column_count} cells split at {delimiter!r}, "
                f"found {len(cells)}. A cell containing the delimiter or a newline needs "
                f"quotation marks{'' if quoted else ', and data.quoted=true'}."
            )
        if [cells[0].removeprefix("\ufeff"), *cells[1:]] == header:
            raise InvalidInputError(f"{path}, line {number}, repeats the header. Remove that line.")
        yield f"{path}, line {number}", [cells[index] for index in column_indices]


class _QuotingError(InvalidInputError):
    """The quoting of a row is invalid."""


def _parse_rows(
    path: Path,
    encoding: str,
    delimiter: str,
    quoted: bool | None,
    strict: bool = True,
    skip_initial_space: bool = False,
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each non-empty row."""
    lines = files.read_lines(path, encoding)
    if quoted is None and delimiter == "\t":  # sampling, before the quoting is detected
        split_lines = (
            [c[1:-1] if _QUOTED_CELL.fullmatch(c) else c for c in s.split("\t")] for s in lines
        )
        yield from ((n, cells) for n, cells in enumerate(split_lines, 1) if "".join(cells).strip())
        return
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE_LENGTH))
    terminated_lines = (line + "\n" for line in lines)
    reader = csv.reader(
        terminated_lines, delimiter=delimiter, strict=strict, skipinitialspace=skip_initial_space
    )
    line_number = 1
    try:
        for cells in (line.split(delimiter) for line in lines) if quoted is False else reader:
            # Excel writes this first line.
            is_separator_hint = line_number == 1 and re.fullmatch("sep=.", delimiter.join(cells))
            if "".join(cells).strip() and not is_separator_hint:
                yield line_number, cells
            line_number = max(line_number, reader.line_num) + 1
    except csv.Error as error:
        raise _QuotingError(
            f"{path}, line {line_number}, has broken quoting ({error}). "
            "If quotation marks are plain text in this file, set data.quoted=false."
        ) from error


type RowSamples = dict[str, list[tuple[int, list[str]]]]  # first rows, by candidate delimiter


def _find_header(
    path: Path, samples: RowSamples, columns: list[Column]
) -> tuple[str, int, list[str], list[int]]:
    """Return the delimiter, line number, cells and column indices of the header.

    The header is the first row that contains all of `columns`.
    """
    candidates = []
    for delimiter, sample in samples.items():
        for line_number, cells in sample:
            location = f"{path}, line {line_number}"
            matches = [find_column_index(str(column), cells, location) for column in columns]
            column_indices = [i for i in matches if i is not None]
            if len(column_indices) == len(columns):
                return delimiter, line_number, cells, column_indices
            column_counts = [len(other) for _, other in sample]
            width_frequency = len(cells) > 1 and column_counts.count(len(cells))
            rank = (len(column_indices), width_frequency, -line_number)
            candidates.append((rank, columns[matches.index(None)], cells, location))
    if not candidates:
        raise InvalidInputError(f"{path} is empty.")
    _, column, cells, location = max(candidates, key=lambda candidate: candidate[0])
    raise build_missing_column_error(
        column, cells, location, "If there is no header, number the columns from 0."
    )


def _detect_layout(path: Path, samples: RowSamples, max_index: int) -> tuple[str, int]:
    """Return the delimiter and column count of a file without a header."""
    if not any(samples.values()):
        raise InvalidInputError(f"{path} is empty.")
    widths = {
        candidate: [len(cells) for _, cells in sample]
        for candidate, sample in samples.items()
        if sample
    }
    split_fractions = {
        candidate: sum(n > 1 for n in counts) / len(counts) for candidate, counts in widths.items()
    }
    consistent = [
        candidate for candidate, counts in widths.items() if min(counts) == max(counts) > max_index
    ]
    if split_fractions.get("\t", 0) > 0.5:  # prose has commas, but seldom tabs
        delimiter = "\t"
    elif len(consistent) > 1:
        raise InvalidInputError(
            f"{path} could be split at {consistent[0]!r} or {consistent[1]!r}. Set data.delimiter."
        )
    else:  # if none is consistent, use the most likely, so that the error names the invalid line
        delimiter = (
            consistent[0] if consistent else max(split_fractions, key=split_fractions.__getitem__)
        )
    column_count = max(widths[delimiter], key=widths[delimiter].count)
    if column_count <= max_index:
        raise InvalidInputError(
            f"{path} has no column {max_index}: it has {column_count}, numbered from 0."
        )
    return delimiter, column_count


def _is_quoted(path: Path, encoding: str) -> bool:
    """Return whether quotation marks in a TSV file delimit cells, rather than being text."""
    first_quoted_line, has_escapes, all_lines_quoted, all_have_commas = None, False, True, True
    for line_number, line in enumerate(files.read_lines(path, encoding), 1):
        quoted_cells = [cell for cell in line.split("\t") if '"' in cell] if '"' in line else []
        if not all(_QUOTED_CELL.fullmatch(cell) for cell in quoted_cells):
            return False  # a CSV writer quotes every cell that contains a quotation mark
        first_quoted_line = first_quoted_line or (line_number if quoted_cells else None)
        has_escapes |= any('""' in cell[1:-1] or "\r" in cell for cell in quoted_cells)
        all_lines_quoted &= bool(quoted_cells) or not line.strip()
        all_have_commas &= all("," in cell for cell in quoted_cells)
    if first_quoted_line and all_have_commas and not (has_escapes or all_lines_quoted):
        raise InvalidInputError(
            f"{path}, line {first_quoted_line}: quotation marks around a cell may be text or "
            "CSV quoting. Set data.quoted=false to keep them, or true to remove them."
        )
    return bool(first_quoted_line) and (has_escapes or all_lines_quoted)
