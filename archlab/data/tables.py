"""Read selected columns from a table in any supported file format."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from archlab.data import delimited, files
from archlab.data.delimited import Column, find_column_index
from archlab.errors import InvalidInputError

type Cell = list[str]  # one text, or the items of a list
type LocatedValues = tuple[
    str, list[Any]
]  # a row's location, for error messages, and its raw values


def read_table(
    path: Path,
    columns: list[Column],
    encoding: str,
    delimiter: str | None,
    quoted: bool | None,
    has_images: bool = False,
) -> Iterator[LocatedValues]:
    suffix = files.strip_compression_suffix(path).suffix.lower()
    if path.is_dir():
        return select_columns(_read_saved_dataset(path, has_images), columns)
    if suffix == ".parquet":
        return select_columns(_read_parquet(path, has_images), columns)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return select_columns(_read_json(path, encoding), columns)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InvalidInputError(f"{path} is a workbook. Save the sheet as CSV UTF-8.")
    return delimited.read_rows(path, columns, encoding, delimiter, quoted)


def select_columns(
    records: Iterable[tuple[str, Any]], columns: list[Column]
) -> Iterator[LocatedValues]:
    """Yield the location and the values in `columns` of each (location, record) pair."""
    for location, record in records:
        yield location, [_get_field(record, column, location) for column in columns]


def convert_cells(location: str, values: list[Any], columns: list[Column]) -> list[Cell]:
    """Convert each of `values` to a list of strings."""
    return [
        _convert_cell(value, column, location)
        for value, column in zip(values, columns, strict=True)
    ]


def _get_field(record: Any, column: Column, location: str) -> Any:
    if isinstance(record, list):
        record = dict(enumerate(record))
    if not isinstance(record, dict):
        raise InvalidInputError(
            f"{location}, contains {record!r:.40}, but must be an object with named fields."
        )
    if column in record:
        return record[column]
    flat_record: dict[Any, Any] = dict(_flatten_record(record))
    for name in (column, f"translation.{column}"):
        if name in flat_record:
            return flat_record[name]
    names = list(flat_record)
    if (index := find_column_index(str(column), names, location)) is not None:
        return flat_record[names[index]]
    raise delimited.build_missing_column_error(column, names, location)


def _flatten_record(record: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _convert_cell(value: Any, column: Column, location: str) -> Cell:
    texts = []
    if isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value):
        raise InvalidInputError(
            f"{location}: {column} contains bytes, but must be text. "
            "For a data.source of images, add vision=vit."
        )
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict | list | tuple | bytes):
            raise InvalidInputError(
                f"{location}: {column} contains {item!r:.60}, but must be text or a list of texts. "
                "A nested field is named with a dot, as in translation.en."
            )
        text = "" if item is None else json.dumps(item) if isinstance(item, bool) else str(item)
        if len(text) > files.MAX_LINE_LENGTH:
            raise InvalidInputError(
                f"{location}: {column} is over the limit of {files.MAX_LINE_LENGTH:,} characters."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(
                f"{location}: {column} contains an unpaired surrogate."
            ) from error
        texts.append(text)
    return texts


def _read_json(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """Read JSON Lines, or one array of objects, which must fit in memory."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)  # keeps 1.10
    # json.dump writes a single line.
    is_json_file = files.strip_compression_suffix(path).suffix.lower() == ".json"
    lines = files.read_lines(
        path,
        encoding,
        max_length=files.MAX_DOCUMENT_LINE_LENGTH if is_json_file else files.MAX_LINE_LENGTH,
    )
    for line_number, line in enumerate(lines, 1):
        try:
            if line_number == 1 and re.match(r"\s*\[\s*(\{|$)", line):
                yield from attach_row_locations(path, decoder.decode("\n".join([line, *lines])))
            elif line.strip():
                yield f"{path}, line {line_number}", decoder.decode(line)
        except json.JSONDecodeError as error:
            raise InvalidInputError(
                f"{path}, line {line_number + error.lineno - 1}, is not JSON ({error.msg}). "
                "JSON Lines requires one complete object per line."
            ) from error
        except RecursionError as error:
            raise InvalidInputError(f"{path}, line {line_number}, is nested too deeply.") from error


def _read_parquet(path: Path, has_images: bool) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with files.open_decompressed(path) as stream:
        try:
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield from _iterate_arrow_records(
                path, file.iter_batches, file.schema_arrow, has_images
            )
        except (pa.ArrowException, UnicodeError) as error:
            raise InvalidInputError(f"Cannot read {path} as Parquet: {error}") from error


def _read_saved_dataset(path: Path, has_images: bool) -> Iterator[tuple[str, Any]]:
    if not files.path_exists(path / "state.json"):
        splits = [str(state.parent) for state in sorted(path.glob("*/state.json"))]
        remedy = f"one of its splits: {', '.join(splits)}" if splits else f"files, as {path}/*.csv"
        raise InvalidInputError(
            f"{path} is a directory, but not one saved `datasets` split. Name {remedy}."
        )
    import datasets

    try:
        dataset = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise InvalidInputError(f"Cannot read the saved data set {path}: {error}") from error
    return iterate_dataset_records(path, dataset, has_images)


def iterate_dataset_records(
    name: object, dataset: Any, has_images: bool
) -> Iterator[tuple[str, Any]]:
    return _iterate_arrow_records(
        name, dataset.with_format("arrow").iter, dataset.features.arrow_schema, has_images
    )


def _iterate_arrow_records(
    name: object, iterate_batches: Callable[[int], Any], schema: Any, has_images: bool
) -> Iterator[tuple[str, Any]]:
    """Yield each record with its location.

    With `has_images`, read small batches, since rows are large, and convert class labels to names.
    """
    if not has_images:
        return attach_row_locations(
            name, (row for batch in iterate_batches(1024) for row in batch.to_pylist())
        )
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    rows = (row for batch in iterate_batches(8) for row in batch.to_pylist())
    return attach_row_locations(name, (_resolve_class_labels(row, features) for row in rows))


def _resolve_class_labels(value: Any, feature: Any) -> Any:
    """Replace label ids in `value` with the names in its `datasets` `feature`, and -1 with None."""
    if not isinstance(feature, dict):
        return value
    if isinstance(value, dict):
        return {key: _resolve_class_labels(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_class_labels(item, feature.get("feature")) for item in value]
    if isinstance(value, int) and (names := feature.get("names")) and value < len(names):
        return names[value] if value >= 0 else None
    return value


def attach_row_locations(name: object, records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {row_number}", record) for row_number, record in enumerate(records, 1))
