"""The interface of a compression method, with its input and output types."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
from torch import Tensor

from archlab import build
from archlab.config.composition import Config, apply_overrides
from archlab.data.corpus import Corpus, prepare_corpus
from archlab.data.tokenizer import Tokenizer
from archlab.pretrained.run import load_tensors
from archlab.runs.provenance import check_checksums
from archlab.runs.storage import (
    WEIGHTS_FILE,
    read_config,
    read_result,
    write_atomically,
    write_config,
    write_result,
)


@dataclass(frozen=True)
class SourceRun:
    """The finished run to compress. Its directory is never modified."""

    directory: Path
    device: str = "auto"  # for ranking and recovery: auto, cpu or gpu
    trust: bool = False
    data_overrides: Sequence[str] = ()  # the current paths of data that has moved

    @cached_property
    def result(self) -> dict[str, Any]:
        return read_result(self.directory)

    @cached_property
    def config(self) -> Config:
        return apply_overrides(read_config(self.directory), self.data_overrides, ["data"])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.directory / "tokenizer.json")

    @cached_property
    def corpus(self) -> Corpus:
        return prepare_corpus(
            build.build_source(self.config), self.tokenizer, build.build_objective(self.config)
        )

    def weights(self) -> dict[str, Tensor]:
        check_checksums(self.directory)
        return load_tensors(self.directory / WEIGHTS_FILE)

    def write_variant(self, directory: Path, config: Config, weights: dict[str, Tensor]) -> Path:
        """Write a scratch run with `config`, `weights` and no scores, for `load` and `init=`."""
        directory.mkdir(parents=True, exist_ok=True)
        write_config(directory, config)
        if weights:
            with write_atomically(directory / WEIGHTS_FILE) as path:
                safetensors.torch.save_file(weights, path)
        with write_atomically(directory / "tokenizer.json") as path:
            shutil.copyfile(self.directory / "tokenizer.json", path)
        result = {key: value for key, value in self.result.items() if key not in ("val", "test")}
        write_result(directory, result | {"identity": result["identity"] | {"code": {}}})
        return directory

    def stage_model(
        self, directory: Path, compressed: "Compressed", compression: dict[str, Any]
    ) -> Path:
        """Write `compressed` to the scratch `directory`, in the layout that `load` reads."""
        self.write_variant(directory, compressed.config, compressed.weights)
        for file in compressed.files:
            file.replace(directory / file.name)
        write_result(directory, read_result(directory) | {"compression": compression})
        return directory


@dataclass(frozen=True)
class Compressed:
    """`archlab.load` must be able to build the model from `config`, and `weights` or `files`."""

    config: Config
    weights: dict[str, Tensor] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)  # under `work`; moved to the run directory
    recovery: Path | None = None  # the directory of the recovery training run
    flops: int = 0  # spent outside recovery training, such as on gradient importance scores
    result_fields: dict[str, Any] = field(default_factory=dict)  # for result.json
    notes: list[str] = field(default_factory=list)  # caveats for reports


class Method:
    """Base class of the `method=` options. Config keys are passed as keyword arguments."""

    quantises: ClassVar[bool] = False  # to ONNX, which cannot be trained or compressed again

    @property
    def steps(self) -> int:
        """The number of recovery training steps."""
        return 0

    @property
    def reads_training_data(self) -> bool:
        return self.steps > 0

    def disable_recovery(self) -> Self:
        """Return a copy with no recovery steps, or `self` if the method has no such form."""
        return self

    def check_config(self, config: Config) -> None:
        """Raise `InvalidInputError` if `config` is unsupported. Called before any training."""

    def __call__(self, original: SourceRun, work: Path) -> Compressed:
        """Compress `original`, with intermediate files in the directory `work`.

        `work` survives an interruption, and is deleted on success.
        """
        raise NotImplementedError
