"""A finished run as a source of initial weights."""

from functools import cache, cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from archlab.config.composition import flatten_config
from archlab.data.cache import compute_file_digest
from archlab.data.files import path_exists
from archlab.data.tokenizer import Tokenizer
from archlab.errors import InvalidInputError
from archlab.pretrained.defaults import INHERITED_SECTIONS
from archlab.pretrained.weight_source import WeightSource
from archlab.runs.provenance import check_checksums
from archlab.runs.storage import WEIGHTS_FILE, read_config, read_result

COST_KEYS = "steps", "train_tokens", "train_flops", "train_seconds"


class RunSource(WeightSource):
    def __init__(self, name: str, key: str = "init") -> None:
        self.directory = Path(name).expanduser()
        if not path_exists(self.directory / "result.json", f"{key}: "):
            problem = "is not a run's directory" if self.directory.exists() else "does not exist"
            remedy = f"For a Hugging Face model, write {key}=hf:{name}."
            raise InvalidInputError(f"{key}={name} {problem}. {remedy}")
        self.result = read_result(self.directory)
        if self.result["status"] != "finished":
            raise InvalidInputError(
                f"{key}={name} is {self.result['status']}, not finished, so it has no weights. "
                "Repeat its command to resume it."
            )
        if (compression := self.result.get("compression", {})).get("quantised"):
            raise InvalidInputError(
                f"{key}={name} is quantised, so training cannot use it. Name the run that it was "
                f"made from: {compression['source']['name']}."
            )
        config = read_config(self.directory)
        has_all_sections = all(
            isinstance(config.get(section), dict)
            for section in (*INHERITED_SECTIONS, "optim", "data")
        )
        if not has_all_sections or type(flatten_config(config).get("optim.lr")) not in (int, float):
            raise InvalidInputError(
                f"{self.directory / 'config.yaml'} is corrupt. Restore it, or train again."
            )
        super().__init__(name, config, Tokenizer.load(self.directory / "tokenizer.json"))

    def load_weights(self) -> dict[str, Tensor]:
        check_checksums(self.directory)
        return load_tensors(self.directory / WEIGHTS_FILE)

    @cached_property
    def digest(self) -> str:
        """The hash of the weights, cached because the directory may be deleted during training."""
        return hash_weights_file(self.directory / WEIGHTS_FILE)

    def get_held_out_hashes(self) -> set[str] | None:
        hashes = self.result.get("identity", {}).get("data", {})
        return {hashes.get("val"), hashes.get("test")} if self.result.get("steps") else None

    def get_training_hashes(self) -> set[str]:
        identity = self.result.get("identity", {})
        return {identity.get("data", {}).get("train"), *identity.get("files", [])}

    def get_metadata(self) -> dict[str, Any]:
        """Return the metadata, with the cumulative training cost of this run and its ancestors."""
        parent_metadata = self.result.get("init", {})
        costs = {key: self.result.get(key, 0) + parent_metadata.get(key, 0) for key in COST_KEYS}
        if teacher := self.result.get("teacher"):
            parent_metadata = parent_metadata | {"uncounted": f"a student of {teacher.get('name')}"}
        return parent_metadata | super().get_metadata() | costs


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidInputError(f"Cannot read {path} ({error}). Restore it.") from error


def hash_weights_file(path: Path) -> str:
    return hash_file_version(path, get_file_version(path))


def get_file_version(path: Path) -> object:
    """Return the inode, size and ctime of `path`, which change whenever the file does."""
    stat_result = path.stat() if path.exists() else None
    return stat_result and (stat_result.st_ino, stat_result.st_size, stat_result.st_ctime_ns)


@cache
def hash_file_version(path: Path, file_version: object) -> str:
    """Hash `path` once per `file_version`: each arm of a sweep needs it, and it takes seconds."""
    return compute_file_digest(path)
