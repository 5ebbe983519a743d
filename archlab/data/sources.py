"""The interface of data sources, and the sources that read a user's files."""

import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from archlab.batch import ImageSpec
from archlab.data import files, named, tables
from archlab.data.cache import compute_file_digest
from archlab.data.keys import check_choice, check_fraction, check_integer, check_value
from archlab.errors import InvalidInputError

if TYPE_CHECKING:
    from archlab.data.images import ImageRow

Row = tuple[str, list[str]]  # a source and its references
DOCUMENT_START = "\x1c"  # running text: the source of a document's first row; empty otherwise
SPLITS = ("train", "val", "test")


def ensure_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def drop_blank_references(references: list[str]) -> list[str]:
    """Return the non-blank `references`, or a single blank one if there are none."""
    return [text for text in references if text.strip()] or references[:1] or [""]


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """Yields text rows for each split. A missing val or test split is held out from train."""

    holdout: float | None = None
    max_length: int = 1024
    subset: int | None = None  # number of training pairs to keep
    bleu_tokenize: str | None = None
    canvas: ImageSpec | None = None  # not a config key: set by `bind_image_spec`

    running: ClassVar[bool] = False  # whether the rows are chunks of one text, with no sources

    def __post_init__(self) -> None:
        check_integer("data.max_length", self.max_length, 2)
        if self.holdout is not None:
            check_fraction("data.holdout", self.holdout, upper_bound=0.5)
        if self.subset is not None:
            check_value("data.subset", self.subset, not self.running, "null for running text")
            check_integer("data.subset", self.subset, 1, 2**62)
        if self.bleu_tokenize is not None:
            choices = ("13a", "intl", "zh", "char", "none")
            check_choice("data.bleu_tokenize", self.bleu_tokenize, choices)

    def bind_image_spec(self, image_spec: ImageSpec | None) -> "Source":
        """Return this source configured for images in `image_spec`, or for text if it is None."""
        if image_spec and type(self).iterate_images is Source.iterate_images:
            raise InvalidInputError(
                "This data holds no images. Use vision=none, or data=table, data=hub or "
                "data=digit-strips."
            )
        return self if image_spec == self.canvas else replace(self, canvas=image_spec)

    def iterate_images(self, split: str) -> Iterator["ImageRow"]:
        """Yield the image rows of `split`. Replaces `rows` for models with image inputs."""
        raise NotImplementedError

    @abstractmethod
    def has(self, split: str) -> bool: ...

    @abstractmethod
    def rows(self, split: str) -> Iterator[Row]: ...

    def compute_fingerprint(self, split: str) -> object:
        """Return what the rows of `split` depend on besides the options, for the cache key."""
        return None

    def get_cache_options(self) -> dict[str, object]:
        """Return the fields that affect the rows, for the cache key."""
        excluded = ("max_length", "subset", "bleu_tokenize", "context", *SPLITS)
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in excluded}


@dataclass(frozen=True, kw_only=True)
class ImageSource(Source):
    """A source that yields only images, through `iterate_images`."""

    def bind_image_spec(self, image_spec: ImageSpec | None) -> Source:
        if image_spec is None:
            raise InvalidInputError(
                "This data holds images. Use vision=vit or vision=swin, not vision=none."
            )
        return super().bind_image_spec(image_spec)

    def rows(self, split: str) -> Iterator[Row]:
        raise InvalidInputError("This data holds images, but text is required.")


@dataclass(frozen=True, kw_only=True)
class FileSource(Source):
    """A source whose splits are each a path, a glob, a `named:` file or a list of these."""

    train: str | list[str] | None = None
    val: str | list[str] | None = None
    test: str | list[str] | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        super().__post_init__()
        for split in filter(self.has, SPLITS):
            paths = ensure_list(getattr(self, split))
            valid = bool(paths) and all(type(p) in (str, int) and p != "" for p in paths)
            check_value(f"data.{split}", getattr(self, split), valid, "a path or a list of paths")

    def has(self, split: str) -> bool:
        return getattr(self, split) is not None

    def find_paths(self, split: str) -> list[Path]:
        return [
            path
            for name in ensure_list(getattr(self, split))
            for path in _resolve_paths(str(name), split)
        ]

    def compute_fingerprint(self, split: str) -> object:
        return [_fingerprint_path(path) for path in self.find_paths(split)]

    def check_split_overlap(self) -> None:
        """Raise if a training path is also in val or test, as a glob or directory can cause.

        Identical sets of files are allowed, since they are intentional.
        """
        paths_by_split = {
            s: {p.resolve() for p in self.find_paths(s)} for s in filter(self.has, SPLITS)
        }
        train_paths = paths_by_split.pop("train", set())
        for split, paths in paths_by_split.items():
            for path in sorted(paths & train_paths):
                if paths != train_paths or path.is_dir():
                    raise InvalidInputError(
                        f"{path} is in both data.train and data.{split}. Keep it out of one, "
                        f"or leave data.{split} unset to cut that split from the training data."
                    )


def _resolve_paths(name: str, split: str) -> list[Path]:
    if name.startswith("named:"):
        return [named.resolve_dataset_file(name.removeprefix("named:"))]
    return files.find_files(name, f"data.{split}")


def _fingerprint_path(path: Path) -> object:
    """Return the content hash of `path`, and the parts of its name that affect parsing."""
    if path.is_dir():
        is_saved_dataset = files.path_exists(path / "state.json")  # other directories raise later
        return [
            (p.name, compute_file_digest(p))
            for p in sorted(path.iterdir())
            if is_saved_dataset and p.is_file()
        ]
    disk_path = files.get_disk_path(path)
    if not disk_path.is_file():
        raise InvalidInputError(f"{path} is a pipe or a device. Save the data to a file first.")
    return compute_file_digest(disk_path), path.suffixes[-2:], str(path.relative_to(disk_path))


@dataclass(frozen=True, kw_only=True)
class Parallel(FileSource):
    """Line-aligned files: `train=DIR/train source=en target=de` reads DIR/train.{en,de}."""

    source: str
    target: str

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, extension in (("data.source", self.source), ("data.target", self.target)):
            check_value(
                key, extension, type(extension) in (str, int), "a file extension, such as en"
            )
        check_value(
            "data.target", self.target, self.source != self.target, "other than data.source"
        )

    def iterate_file_pairs(self, split: str) -> Iterator[tuple[Path, Path]]:
        suffixes = f".{self.source}", f".{self.target}"
        for name in map(str, ensure_list(getattr(self, split))):
            path_lists = [_resolve_paths(name + suffix, split) for suffix in suffixes]
            if not glob.has_magic(name):
                yield path_lists[0][0], path_lists[1][0]
                continue
            sources, targets = (
                {str(path).rpartition(suffix)[0]: path for path in paths}
                for paths, suffix in zip(path_lists, suffixes, strict=True)
            )
            if unpaired := sources.keys() ^ targets.keys():
                raise InvalidInputError(
                    f"data.{split}: {(sources | targets)[min(unpaired)]} is unpaired."
                )
            yield from ((sources[stem], targets[stem]) for stem in sources)

    def find_paths(self, split: str) -> list[Path]:
        return [path for pair in self.iterate_file_pairs(split) for path in pair]

    def rows(self, split: str) -> Iterator[Row]:
        for pair in self.iterate_file_pairs(split):
            blank_count = 0  # deferred, since trailing blank lines are not examples
            for source, target in zip_longest(*(files.read_lines(p, self.encoding) for p in pair)):
                if not source and not target:
                    blank_count += 1
                    continue
                if source is None or target is None:
                    source_count, target_count = (
                        sum(1 for _ in files.read_lines(p, self.encoding)) for p in pair
                    )
                    raise InvalidInputError(
                        f"{pair[0]} has {source_count:,} lines and {pair[1]} has {target_count:,}. "
                        "Parallel files need one line each for every example."
                    )
                for _ in range(blank_count):
                    yield "", [""]
                blank_count = 0
                yield source, [target]


@dataclass(frozen=True, kw_only=True)
class ColumnSource(FileSource):
    """A source of records. Several source columns are joined; several targets are references."""

    source: tables.Column | list[tables.Column]
    target: tables.Column | list[tables.Column]
    separator: str = " | "
    group: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, value in (("data.source", self.source), ("data.target", self.target)):
            valid = [type(c) is str or (type(c) is int and c >= 0) for c in ensure_list(value)]
            expected = "a column's name, its number from 0, or a list of these"
            check_value(key, value, bool(valid) and all(valid), expected)
        is_disjoint = not set(ensure_list(self.source)) & set(ensure_list(self.target))
        check_value("data.target", self.target, is_disjoint, "other than data.source")
        check_value("data.separator", self.separator, isinstance(self.separator, str), "text")
        check_value("data.group", self.group, isinstance(self.group, bool), "true or false")
        is_valid_source = not self.canvas or len(ensure_list(self.source)) == 1
        check_value(
            "data.source", self.source, is_valid_source, "one column of images, or vision=none"
        )

    def iterate_tables(
        self, split: str, columns: list[tables.Column]
    ) -> Iterator[tuple[Path, Iterator[tables.LocatedValues]]]:
        """Yield each table of `split` as (base directory of its image paths, rows)."""
        raise NotImplementedError

    def iterate_cells(
        self, split: str, columns: list[tables.Column]
    ) -> Iterator[list[tables.Cell]]:
        for _, rows in self.iterate_tables(split, columns):
            yield from (
                tables.convert_cells(location, values, columns) for location, values in rows
            )

    def iterate_images(self, split: str) -> Iterator["ImageRow"]:
        from archlab.data.images import iterate_image_rows

        columns = ensure_list(self.source) + ensure_list(self.target)
        for directory, rows in self.iterate_tables(split, columns):
            yield from iterate_image_rows(rows, columns, directory)

    def rows(self, split: str) -> Iterator[Row]:
        source_columns = ensure_list(self.source)
        for cells in self.iterate_cells(split, source_columns + ensure_list(self.target)):
            source_texts = [" ".join(cell) for cell in cells[: len(source_columns)]]
            references = [text for cell in cells[len(source_columns) :] for text in cell]
            source = self.separator.join(source_texts) if any(source_texts) else ""
            yield source, drop_blank_references(references)


@dataclass(frozen=True, kw_only=True)
class Table(ColumnSource):
    """CSV, TSV, JSON Lines, Parquet or a saved `datasets` directory."""

    delimiter: str | None = None
    quoted: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = self.delimiter in (None, "tab") or (
            isinstance(self.delimiter, str) and bool(re.fullmatch(r'[^"\r\n]', self.delimiter))
        )
        check_value("data.delimiter", self.delimiter, valid, "one character, or tab")
        check_value(
            "data.quoted", self.quoted, isinstance(self.quoted, bool | None), "true or false"
        )

    def find_paths(self, split: str) -> list[Path]:
        """Return the paths of `split`, replacing a saved `DatasetDict` with its subdirectory."""
        names = ("validation", "val", "valid", "dev") if split == "val" else (split,)
        return [
            next(
                (path / name for name in names if files.path_exists(path / name / "state.json")),
                path,
            )
            for path in super().find_paths(split)
        ]

    def compute_fingerprint(self, split: str) -> object:
        if not self.canvas:
            return super().compute_fingerprint(split)
        from archlab.data.images import compute_file_fingerprint

        table_fingerprint = super().compute_fingerprint(split)
        return table_fingerprint, compute_file_fingerprint(
            self.iterate_images(split), (table_fingerprint, self.get_cache_options())
        )

    def iterate_tables(
        self, split: str, columns: list[tables.Column]
    ) -> Iterator[tuple[Path, Iterator[tables.LocatedValues]]]:
        dialect = self.encoding, "\t" if self.delimiter == "tab" else self.delimiter, self.quoted
        for path in self.find_paths(split):
            directory = files.get_disk_path(path).parent
            yield (
                directory,
                tables.read_table(path, columns, *dialect, has_images=bool(self.canvas)),
            )


@dataclass(frozen=True, kw_only=True)
class Text(FileSource):
    """Running text, which an objective divides into windows of `context` tokens."""

    context: int = 256
    documents: str | None = None  # "file", or a regex for the first line of a document

    running: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("data.context", self.context, 2)
        try:
            re.compile(self.documents or "")
        except re.error as error:
            check_value("data.documents", self.documents, False, f"file or a pattern: {error}")

    def rows(self, split: str) -> Iterator[Row]:
        pattern = re.compile(self.documents) if self.documents not in (None, "file") else None
        has_match = pattern is None or split != "train"
        for path in self.find_paths(split):
            starts_document = self.documents is not None
            for line in files.read_lines(
                path, self.encoding, max_length=files.MAX_DOCUMENT_LINE_LENGTH
            ):
                if pattern and pattern.search(line):
                    starts_document = has_match = True
                # Chunk long lines before a space, so that a split can end inside a line.
                for chunk in re.finditer(r"(?s).{1,1000}(?= |\Z)|.{1000}", line + "\n"):
                    yield DOCUMENT_START * starts_document, [chunk[0]]
                    starts_document = False
        expected = "null, file, or a pattern that matches some line of data.train"
        check_value("data.documents", self.documents, has_match, expected)
