"""The `distill` config section, and the teacher model that it names."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch

from archlab import build
from archlab.config.composition import Config, read_builtin_yaml
from archlab.config.instantiation import check_trusted_targets
from archlab.data.cache import compute_digest
from archlab.data.corpus import Corpus
from archlab.data.hub import Hub
from archlab.data.rows import get_source_key
from archlab.data.sources import FileSource, Source
from archlab.errors import InvalidInputError, check_range
from archlab.inference.predictor import Task
from archlab.inference.verification import SavedModel, verify_model
from archlab.model.embedder import Embedder
from archlab.model.transformer import Transformer
from archlab.model.weights import count_parameters
from archlab.pretrained import open_weight_source
from archlab.pretrained.run import RunSource
from archlab.pretrained.weight_source import MUTABLE_SECTIONS
from archlab.runtime.snapshot import compute_once

TEACHER_KEY = "distill.teacher"


@dataclass(frozen=True)
class DistillConfig:
    teacher: str | int | None = None
    soft: float = 0.5
    temperature: float = 1.0
    hidden: float = 0.0
    trust: bool = False

    def __post_init__(self) -> None:
        check_range("distill.soft", self.soft, minimum=0, maximum=1)
        check_range("distill.temperature", self.temperature, minimum=0.01, maximum=100)
        check_range("distill.hidden", self.hidden, minimum=0)
        if self.teacher is not None and not (self.soft or self.hidden):
            raise InvalidInputError(
                f"{TEACHER_KEY} has no effect with distill.soft=0 and distill.hidden=0."
            )


class Teacher:
    def __init__(self, options: DistillConfig) -> None:
        origin = open_weight_source(options.teacher, TEACHER_KEY)
        assert origin is not None
        if origin.tokenizer is None:
            raise InvalidInputError(
                f"{TEACHER_KEY}={origin.name} writes no text. Fine-tune it first, with init=."
            )
        self.options, self.origin, self.tokenizer = options, origin, origin.tokenizer
        self.config = origin.config | {"attention": read_builtin_yaml("attention/auto")}
        with self.prefix_errors():
            if not options.trust:
                check_trusted_targets(self.config, build.MODEL_GROUPS, "distill.trust=true")
            self.meta_model = build.build_meta_model(self.config, self.tokenizer.size)

    @contextmanager
    def prefix_errors(self) -> Iterator[None]:
        """Re-raise errors in the body as InvalidInputError, prefixed with the teacher's name."""
        try:
            yield
        except InvalidInputError as error:
            raise InvalidInputError(f"{TEACHER_KEY}={self.origin.name}: {error}") from error
        except (KeyError, TypeError, AttributeError) as error:
            raise InvalidInputError(
                f"{TEACHER_KEY}={self.origin.name} is damaged ({error!r})."
            ) from error

    def check_student(self, student: Transformer, on_source: bool) -> None:
        """Raise if the teacher does not predict the same tokens as `student`."""
        teacher, problem = self.meta_model, None
        if isinstance(teacher, Embedder) or isinstance(student, Embedder):
            problem = "An embedding model predicts no tokens, so it cannot be a teacher or student."
        elif teacher.generates != student.generates:
            problem = "Either both the teacher and the student have arch=encoder, or neither."
        elif teacher.design.vision.image_spec != student.design.vision.image_spec:
            problem = "Its image format differs from the student's. Give both the same vision keys."
        elif teacher.design.memory.stateful:
            problem = "A teacher cannot have a recurrent memory. Use one with memory=none."
        elif on_source and not (teacher.causal_source and teacher.design.markers.is_identity):
            problem = "It cannot predict the source. Use loss.on_source=false."
        if problem:
            raise InvalidInputError(f"{TEACHER_KEY}={self.origin.name}: {problem}")

    def check_data(self, config: Config, source: Source, corpus: Corpus) -> None:
        """Raise if `corpus` is incompatible with the teacher, or a held-out split leaks."""
        student_tokenizer, teacher_tokenizer = corpus.tokenizer, self.tokenizer
        with self.prefix_errors():
            if student_tokenizer.digest != teacher_tokenizer.digest:
                raise InvalidInputError(
                    "It has another tokenizer than the student. Set no tokenizer key, and the "
                    "student takes the teacher's; with init=, both runs must share one."
                )
            if missing := sorted(student_tokenizer.marks.items() - teacher_tokenizer.marks.items()):
                raise InvalidInputError(
                    f"It lacks the student's special token {missing[0][0]}. Use a teacher that "
                    "was trained with the student's objective and data.context."
                )
            for name in ("val", "test"):
                if self.has_possible_overlap(config, source, name, corpus.hashes[name]):
                    raise InvalidInputError(
                        f"Its training data overlaps this run's {name} split, which would leak "
                        "to the student. Keep its data keys, or use data it was not trained on."
                    )
            # Older runs hash no files.
            self.origin.check_data_leakage(config, source, corpus.hashes)
            build.check_lengths(self.meta_model, corpus.train, "train")

    def has_possible_overlap(
        self, config: Config, source: Source, split: str, rows_hash: str
    ) -> bool:
        """Return whether the teacher may have been trained on `split`.

        Only `rows_hash` and file hashes are compared, so the teacher's data need not be available.
        """
        train_hashes = self.origin.get_training_hashes()
        held_out_hashes = self.origin.get_held_out_hashes()
        if held_out_hashes is None or rows_hash in held_out_hashes - train_hashes:
            return False
        if "train" not in config["data"]:  # a generated task, whose splits depend on its keys
            return config["data"]["_target_"] == self.config["data"].get("_target_")
        split_hashes = hash_files(source, split if source.has(split) else "train")
        return not train_hashes.isdisjoint([rows_hash, *split_hashes])

    def get_projection_widths(self, student: Transformer) -> tuple[int, int] | None:
        """Return the student and teacher widths if hidden-state matching needs a projection."""
        student_width, teacher_width = student.design.size.width, self.meta_model.design.size.width
        return (
            (student_width, teacher_width)
            if self.options.hidden and student_width != teacher_width
            else None
        )

    def load_model(self, config: Config, device: torch.device, precision: str) -> Transformer:
        """Load the frozen teacher on `device`, with a kernel for the student's `precision`."""
        settings = self.config | {"decode": config["decode"] | {"precision": precision}}
        with self.prefix_errors():
            weights = self.origin.load_weights()
            model = build.build_inference_model(settings, self.tokenizer, weights, device)
            if isinstance(run := self.origin, RunSource):
                saved = SavedModel(settings, self.tokenizer, weights, Task.from_result(run.result))
                verify_model(run.directory, run.result, saved)
        return model.eval().requires_grad_(False)

    @cached_property
    def digest(self) -> str:
        """A hash of the weights and of the config sections that affect what they compute."""
        sections = [self.config[name] for name in ("arch", "tokens", *MUTABLE_SECTIONS)]
        return compute_digest(self.origin.digest, json.dumps(sections, sort_keys=True))

    def describe_model(self) -> dict[str, Any]:
        """Return the teacher's description and training cost, for the student's result."""
        counts = count_parameters(self.meta_model)
        return self.origin.get_metadata() | {"parameters": counts["parameters"]}


def hash_files(source: Source, split: str) -> list[str]:
    """Return one location-independent hash per file of `split`; for the Hub, one of its names."""
    if isinstance(source, Hub):
        return [compute_digest(source.name, source.config, source.compute_fingerprint(split))]
    if not isinstance(source, FileSource):
        return []
    files = compute_once(
        get_source_key(source, split, "files"),
        lambda: FileSource.compute_fingerprint(source, split),
    )
    return [*map(compute_digest, cast(list[object], files))]
