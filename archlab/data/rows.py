"""Cache the text of each split, and hold out missing splits from the training data."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from archlab.data.cache import compute_code_digest, get_or_build_entry
from archlab.data.ragged import RaggedArray, open_ragged_writer
from archlab.data.sources import Row, Source, drop_blank_references
from archlab.errors import InvalidInputError
from archlab.runtime.snapshot import compute_once

# If data.holdout is unset, each held-out split takes this fraction of the data, up to these limits.
HOLDOUT_FRACTION, MAX_HOLDOUT_SOURCES, MAX_HOLDOUT_BYTES = 0.05, 2000, 1_000_000


@dataclass(frozen=True, eq=False)
class TextExamples:
    """Example i has `sources[i]`, and `references[bounds[i] : bounds[i + 1]]`."""

    sources: RaggedArray
    references: RaggedArray
    bounds: np.ndarray  # [N + 1]

    @classmethod
    def from_pairs(cls, sources: RaggedArray, references: RaggedArray) -> Self:
        return cls(sources, references, np.arange(len(sources) + 1))

    @classmethod
    def load(cls, stem: Path) -> Self:
        sources, references = (
            RaggedArray.load(Path(f"{stem}-{s}"), np.uint8) for s in ("in", "out")
        )
        return cls(sources, references, np.asarray(np.load(f"{stem}-bounds.npy", "r")))

    @property
    def targets(self) -> RaggedArray:
        """The first reference of each example."""
        single = len(self.references) == len(self.sources)
        return self.references if single else self.references[self.bounds[:-1]]

    def select_examples(self, selection: np.ndarray) -> Self:
        """Return the examples in `selection`, each with only its first reference."""
        return self.from_pairs(self.sources[selection], self.targets[selection])

    def compute_digest(self) -> str:
        hasher = hashlib.sha256(np.ascontiguousarray(self.bounds).data)
        for sequences in (self.sources, self.references):
            hasher.update(np.ascontiguousarray(sequences.lengths).data)
            for chunk in sequences.iterate_chunks():
                hasher.update(chunk.flatten().data)
        return hasher.hexdigest()[:32]


@dataclass(frozen=True)
class CachedSplit:
    """One split's text in the cache."""

    rows: TextExamples
    directory: Path
    digest: str
    skipped: dict[str, int]
    notes: list[str]


def load_split(source: Source, split: str) -> CachedSplit:
    input_split = split if source.has(split) else "train"
    if not source.has(input_split):
        keys = "data.train" if split == "train" else f"data.{split}, or data.train to cut it from"
        raise InvalidInputError(f"No {split} data is given. Set {keys}.")
    holdout_splits = [
        name for name in ("test", "val") if input_split == "train" and not source.has(name)
    ]
    fingerprint = compute_once(
        get_source_key(source, input_split), lambda: describe_content(source, input_split)
    )

    def build(directory: Path) -> None:
        skipped: Counter[str] = Counter()
        notes: list[str] = []
        source_rows = _iterate_source_rows(source, input_split, directory)
        if input_split == "train":
            _write_training_split(source, source_rows, holdout_splits, directory, skipped)
        else:
            _write_evaluation_split(source, source_rows, directory / input_split, notes)
        if describe_content(source, input_split) != fingerprint:
            raise InvalidInputError(
                f"data.{input_split} changed after this command first read it. Run the command "
                "again once it is complete. A Source must yield the same rows on every call."
            )
        metadata = {}
        for name in (input_split, *holdout_splits):
            stored = TextExamples.load(directory / name)
            if not (
                stored.references.lengths.any() and (source.running or stored.sources.lengths.any())
            ):
                expected = "text" if source.running else "example with both a source and a target"
                raise InvalidInputError(f"data.{name} holds no {expected}.")
            metadata[name] = [stored.compute_digest(), skipped if name == "train" else {}, notes]
        (directory / "facts.json").write_text(json.dumps(metadata))

    key = (
        type(source).__name__,
        source.get_cache_options(),
        compute_code_digest(source),
        fingerprint,
    )
    directory = get_or_build_entry("text", (key, input_split, holdout_splits), build)
    metadata = json.loads((directory / "facts.json").read_text())
    return CachedSplit(TextExamples.load(directory / split), directory, *metadata[split])


def get_source_key(source: Source, *labels: str) -> tuple[str, ...]:
    """Return the key under which a snapshot stores a value computed from `source`."""
    return type(source).__module__, repr(source), *labels


def describe_content(source: Source, split: str) -> object:
    """Return a value that changes whenever the split's rows do.

    A user's class may read any file, so its rows themselves are hashed.
    """
    if type(source).__module__.startswith("archlab."):
        return source.compute_fingerprint(split)
    rows: Iterable[object] = (
        source.rows(split) if source.canvas is None else hash_images(source, split)
    )
    hasher = hashlib.sha256()
    for row in rows:
        hasher.update(repr(row).encode())
    return hasher.hexdigest()


def hash_images(source: Source, split: str) -> Iterator[Row]:
    from archlab.data import pixels

    for row in source.iterate_images(split):
        yield pixels.hash_image(pixels.load_image(row.image, row.location)), row.references


def _iterate_source_rows(source: Source, split: str, directory: Path) -> Iterator[Row]:
    if source.canvas is None:
        return source.rows(split)
    from archlab.data.images import store_images

    return store_images(source.iterate_images(split), source.canvas, directory)


def _write_rows(rows: Iterable[Row], stem: Path) -> TextExamples:
    bounds = array("q", [0])
    with (
        open_ragged_writer(Path(f"{stem}-in")) as sources,
        open_ragged_writer(Path(f"{stem}-out")) as references,
    ):
        for source, texts in rows:
            sources.append(source.encode())
            for text in texts:
                references.append(text.encode())
            bounds.append(bounds[-1] + len(texts))
    np.save(f"{stem}-bounds.npy", bounds)
    return TextExamples.load(stem)


def _group_by_source(rows: list[Row]) -> list[Row]:
    """Merge rows with the same source into one example, if any source has distinct targets.

    Otherwise, or if any row already has several references, return `rows` unchanged.
    """
    groups: dict[str | int, Row] = {}
    for index, (source, texts) in enumerate(rows):
        groups.setdefault(source if source.strip() else index, (source, []))[1].extend(texts)
    has_multiple_references = any(len(texts) > 1 for _, texts in rows)
    if has_multiple_references or all(len(set(texts)) == 1 for _, texts in groups.values()):
        return rows
    return [(source, drop_blank_references(texts)) for source, texts in groups.values()]


def _write_evaluation_split(
    source: Source, source_rows: Iterator[Row], stem: Path, notes: list[str]
) -> None:
    """Write a val or test split without dropping any row."""
    if source.running:
        _write_rows(source_rows, stem)
        return
    input_rows, split = list(source_rows), stem.name
    rows = _group_by_source(input_rows) if getattr(source, "group", False) else input_rows
    if len(rows) < len(input_rows):
        notes.append(
            f"The {len(input_rows):,} {split} rows are {len(rows):,} examples: rows with the same "
            "source are scored as several references (data.group)."
        )
    if blank_count := sum(not (text.strip() and texts[0].strip()) for text, texts in rows):
        notes.append(
            f"{split.title()} examples with a blank side, kept and scored: {blank_count:,}."
        )
    _write_rows(rows, stem)


def _write_training_split(
    source: Source,
    source_rows: Iterator[Row],
    holdout_splits: list[str],
    directory: Path,
    skipped: Counter[str],
) -> None:
    """Write the training split, and hold out `holdout_splits` from it."""

    def iterate_pairs() -> Iterator[Row]:
        for text, references in source_rows:
            for target in references:
                if source.running or (text.strip() and target.strip()):
                    yield text, [target]
                else:
                    skipped["training pairs with a blank side"] += 1

    rows = _write_rows(iterate_pairs(), directory / "train")
    if not holdout_splits or not len(rows.sources):
        return
    split_indices = (_assign_text_splits if source.running else _assign_pair_splits)(
        rows, len(holdout_splits), source.holdout
    )
    if len(np.unique(split_indices)) <= len(holdout_splits):
        raise InvalidInputError(
            f"data.train is too small to cut {' and '.join(holdout_splits)} from. "
            f"Add data, or set {' and '.join(f'data.{name}' for name in holdout_splits)}."
        )
    for split_index, name in enumerate(holdout_splits):
        holdout = rows.select_examples(split_indices == split_index)
        texts = zip(holdout.sources.to_strings(), holdout.targets.to_strings(), strict=True)
        _write_rows(
            _group_by_source([(text, [target]) for text, target in texts]), directory / name
        )
    training = rows.select_examples(split_indices == len(holdout_splits))
    training.sources.save_index(directory / "train-in")
    training.references.save_index(directory / "train-out")
    np.save(directory / "train-bounds.npy", training.bounds)


def _assign_text_splits(
    rows: TextExamples, holdout_count: int, fraction: float | None
) -> np.ndarray:
    """Return each row's split index: 0 for the end of the text, `holdout_count` for training."""
    lengths = rows.references.lengths
    holdout_bytes = (
        lengths.sum() * fraction
        if fraction
        else min(lengths.sum() * HOLDOUT_FRACTION, MAX_HOLDOUT_BYTES)
    )
    remaining_bytes = lengths.sum() - np.cumsum(lengths)
    # A long row must not leave a split empty.
    _, split_indices = np.unique(remaining_bytes // holdout_bytes, return_inverse=True)
    return np.minimum(split_indices, holdout_count).astype(np.int8)


def _assign_pair_splits(
    rows: TextExamples, holdout_count: int, fraction: float | None
) -> np.ndarray:
    """Return each row's split index, where `holdout_count` means training.

    It depends on the hash of the source, so equal sources share a split, for any seed.
    """
    texts = rows.sources.iterate_strings()
    hashes = (hashlib.blake2b(text.strip().encode(), digest_size=8).digest() for text in texts)
    keys = np.fromiter(map(int.from_bytes, hashes), np.uint64, len(rows.sources))
    distinct, counts = np.unique(keys, return_counts=True)
    holdout_size = max(
        1,
        round(
            len(counts) * fraction
            if fraction
            else min(len(counts) * HOLDOUT_FRACTION, MAX_HOLDOUT_SOURCES)
        ),
    )
    eligible = distinct[counts <= 10 * np.median(counts)]  # frequent sources stay in training
    split_indices = np.full(len(keys), holdout_count, np.int8)
    for split_index in range(holdout_count):
        split_indices[
            np.isin(keys, eligible[split_index * holdout_size : (split_index + 1) * holdout_size])
        ] = split_index
    return split_indices
