"""Decode and resize a split's images once, and cache them as one memory-mapped array.

In a split's rows, the hash of an image's content replaces the source text. Data hashes, held-out
splits and the grouping of references therefore work as they do for text.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from archlab.batch import IMAGE_TOKEN_ID, ImageSpec, ImageTokens
from archlab.data import pixels, tables
from archlab.data.cache import compute_digest, get_or_build_entry
from archlab.data.ragged import RaggedArray, open_ragged_writer
from archlab.data.sources import Row, drop_blank_references

CHUNK_SIZE, MAX_THREADS = 32, 8  # images queued for decoding; decoder threads
HASH_DTYPE = "S32"


@dataclass(frozen=True)
class ImageRow:
    """One row of an image dataset."""

    location: str  # for error messages
    name: str  # for results
    image: Any  # a file, its bytes or a PIL image
    references: list[str]


def iterate_image_rows(
    fields: Iterable[tables.LocatedValues], columns: list[tables.Column], directory: Path
) -> Iterator[ImageRow]:
    """Convert table rows to image rows.

    The first column contains paths relative to `directory`, bytes, or a `datasets` record of
    either.
    """
    for location, (cell, *targets) in fields:
        name = cell
        if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
            name, cell = cell.get("path"), cell.get("bytes") or cell.get("path")
        name = name if name and isinstance(name, str) else location.rpartition(", ")[2]
        texts = [
            text for cell in tables.convert_cells(location, targets, columns[1:]) for text in cell
        ]
        yield ImageRow(
            location,
            name,
            pixels.resolve_image_path(cell or "", location, directory),
            drop_blank_references(texts),
        )


def compute_file_fingerprint(rows: Iterable[ImageRow], table_key: object) -> str:
    """Return a hash that changes whenever an image file in `rows` does.

    A table that references no files is read only once for each `table_key`.
    """
    files = (row.image.stat() for row in rows if isinstance(row.image, Path))
    file_stats = ((f.st_ino, f.st_size, f.st_mtime_ns, f.st_ctime_ns) for f in files)
    collected_stats: list[object] = []

    def build(directory: Path) -> None:
        collected_stats.extend(file_stats)
        (directory / ("files" if collected_stats else "embedded")).touch()

    if (get_or_build_entry("images", table_key, build) / "files").exists():
        collected_stats.extend(file_stats)
    return compute_digest(*collected_stats)


def store_images(rows: Iterator[ImageRow], image_spec: ImageSpec, directory: Path) -> Iterator[Row]:
    """Yield each row's image hash and references, writing distinct images to `directory`."""

    def decode_row(row: ImageRow) -> tuple[str, bytes]:
        image = pixels.load_image(row.image, row.location)
        return pixels.hash_image(image), pixels.resize_image(image, image_spec).tobytes()

    keys: dict[str, None] = {}
    with (
        ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS)) as executor,
        (directory / "pixels.bin").open("wb") as file,
        open_ragged_writer(directory / "names") as names,
    ):
        for chunk in batched(rows, CHUNK_SIZE):
            is_encoded = isinstance(chunk[0].image, Path | bytes)
            results = (executor.map if is_encoded else map)(decode_row, chunk)
            for row, (key, values) in zip(chunk, results, strict=True):
                if key not in keys:
                    keys[key] = None
                    file.write(values)
                    names.append(row.name.encode(errors="replace"))
                yield key, row.references
    np.save(directory / "keys.npy", np.array([*keys], HASH_DTYPE))


@dataclass(frozen=True, eq=False)
class ImageStore:
    """The cached images of a split. The image of example i is `pixels[rows[i]]`."""

    pixels: np.ndarray  # [M, C, H, W]
    names: RaggedArray  # [M]
    rows: np.ndarray  # [N]
    token_count: int

    @classmethod
    def load(cls, directory: Path, image_spec: ImageSpec, sources: RaggedArray) -> Self:
        """Load the images in `directory` whose hashes are `sources`."""
        keys = np.load(directory / "keys.npy")
        shape = len(keys), image_spec.channels, image_spec.height, image_spec.width
        values = np.asarray(np.memmap(directory / "pixels.bin", np.uint8, "r", shape=shape))
        order = keys.argsort()
        source_hashes = np.concatenate([c.flatten() for c in sources.iterate_chunks()])
        rows = order[np.searchsorted(keys, source_hashes.view(HASH_DTYPE), sorter=order)]
        return cls(
            values, RaggedArray.load(directory / "names", np.uint8), rows, image_spec.token_count
        )

    def get_pixels(self, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.pixels[self.rows[indices]])

    def get_image_tokens(self, indices: np.ndarray) -> list[ImageTokens]:
        return [ImageTokens(self.pixels[row], self.token_count) for row in self.rows[indices]]

    def get_names(self, indices: np.ndarray) -> list[str]:
        return self.names[self.rows[indices]].to_strings()


def build_placeholders(count: int, image_spec: ImageSpec) -> RaggedArray:
    """Return the placeholder source tokens for `count` images."""
    ids = np.full(image_spec.token_count, IMAGE_TOKEN_ID, np.int32)
    return RaggedArray(ids, np.zeros(count, np.int64), np.full(count, image_spec.token_count))
