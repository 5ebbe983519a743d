"""Datasets on the Hugging Face Hub."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from archlab.data import files, named, tables
from archlab.data.keys import check_value
from archlab.data.sources import ColumnSource, ensure_list
from archlab.errors import InvalidInputError


def is_hub_reachable() -> bool:
    """Return whether the Hub client will respond promptly.

    Without a network, it retries for minutes.
    """
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return True  # the client reads its local cache
    try:
        urlopen(Request(constants.ENDPOINT, method="HEAD"), timeout=named.TIMEOUT).close()
    except OSError as error:
        return isinstance(error, HTTPError)
    return True


@dataclass(frozen=True, kw_only=True)
class Hub(ColumnSource):
    """A Hub dataset. `train`, `val` and `test` name its splits, or slices like `train[:10%]`."""

    name: str
    config: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = isinstance(self.name, str) and bool(self.name)
        check_value("data.name", self.name, valid, "a data set's name, such as wmt/wmt14")

    def find_paths(self, split: str) -> list[Path]:
        return []

    def compute_fingerprint(self, split: str) -> object:
        return getattr(self, split)

    def iterate_tables(
        self, split: str, columns: list[tables.Column]
    ) -> Iterator[tuple[Path, Iterator[tables.LocatedValues]]]:
        # `datasets` would read a local path, and turn the cell 007 into 7.
        if files.path_exists(Path(self.name), "data.name: "):
            raise InvalidInputError(
                f"data.name={self.name} is a path on this machine. Use data=table."
            )
        if not is_hub_reachable():
            raise InvalidInputError(
                f"Cannot reach the Hugging Face Hub for {self.name}. Copy its files to any "
                "directory and use data=table, or set HF_HUB_OFFLINE=1 if `datasets` has it in "
                "its cache."
            )
        import datasets

        # Each of these would call a server besides the Hub.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
        config, revision = (None if v is None else str(v) for v in (self.config, self.revision))
        for hub_split in ensure_list(getattr(self, split)):
            try:
                dataset = datasets.load_dataset(
                    self.name, config, split=hub_split, revision=revision
                )
            except Exception as error:  # three libraries raise many exception types
                cause = " ".join(str(error).split())
                if "Unknown split" in cause and split != "train":
                    cause += f" data.{split}=null cuts it from train."
                raise InvalidInputError(
                    f"Cannot load data.name={self.name} with data.{split}={hub_split}: {cause:.400}"
                ) from error
            name, has_images = f"{self.name}, split {hub_split}", bool(self.canvas)
            yield (
                Path(),
                tables.select_columns(
                    tables.iterate_dataset_records(name, dataset, has_images), columns
                ),
            )
