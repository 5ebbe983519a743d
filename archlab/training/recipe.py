"""A run's config as validated objects. Construction rejects every statically detectable error."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from torch import nn

from archlab import build
from archlab.config.composition import Config, format_unknown_key
from archlab.config.instantiation import bind_arguments, build_factory, matches_type
from archlab.data.corpus import Corpus, prepare_corpus
from archlab.data.samplers import StepBatchSampler, StreamBatchSampler
from archlab.errors import InvalidInputError, check_range
from archlab.evaluation import metrics
from archlab.model.design import Design
from archlab.model.embedder import Embedder
from archlab.model.kernels.kernel import Kernel
from archlab.model.sublayer import find_parts
from archlab.model.transformer import Transformer
from archlab.pretrained import WeightSource, open_weight_source
from archlab.runs.settings import get_settings
from archlab.runtime import hardware
from archlab.training import averaging, streams
from archlab.training.acceleration import thread_parallel
from archlab.training.criteria.contrastive import build_base_criterion
from archlab.training.criteria.criterion import Criterion
from archlab.training.criteria.distillation import DistillationCriterion
from archlab.training.criteria.teacher import DistillConfig, Teacher
from archlab.training.logger import Logger
from archlab.training.optim import AdamW

CODE_GROUPS = (*build.MODEL_GROUPS, "data", "tokenizer", "objective", "optim", "decode")
NUMERIC_KEYS = {"dropout": float, "seed": int, "gradient_checkpointing": int}
TOP_LEVEL_KEYS = {
    *(*CODE_GROUPS, *NUMERIC_KEYS, "size", "model", "loss", "batch", "validation", "checkpoint"),
    *("trainer", "logger", "launcher", "compile", "out", "choices", "init", "tokens", "distill"),
}


@dataclass(frozen=True)
class LossConfig:
    label_smoothing: float = 0.0
    on_source: bool = False

    def __post_init__(self) -> None:
        check_range("loss.label_smoothing", self.label_smoothing, minimum=0, below=1)


@dataclass(frozen=True)
class BatchConfig:
    examples: int | None
    tokens: int | None
    accumulate: int
    consecutive: bool = False

    def __post_init__(self) -> None:
        check_range("batch.accumulate", self.accumulate, minimum=1)


@dataclass(frozen=True)
class ValidationConfig:
    every_steps: int | None
    average: int | None = None

    def __post_init__(self) -> None:
        check_range("validation.every_steps", self.every_steps, minimum=1)
        check_range("validation.average", self.average, minimum=1)


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None
    every_seconds: float | None

    def __post_init__(self) -> None:
        check_range("checkpoint.every_steps", self.every_steps, minimum=1)
        check_range("checkpoint.every_seconds", self.every_seconds, above=0)


@dataclass(frozen=True)
class TrainerConfig:
    """The subset of Lightning's `Trainer` arguments that preserve the step, data order and loss."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: int | Literal["auto"]
    num_nodes: int
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true", "fsdp"]
    precision: Literal["auto", "32-true", 32, "bf16-mixed"]
    max_steps: int
    enable_progress_bar: bool

    def __post_init__(self) -> None:
        check_range("trainer.devices", None if self.devices == "auto" else self.devices, minimum=1)
        check_range("trainer.num_nodes", self.num_nodes, minimum=1)
        check_range("trainer.max_steps", self.max_steps, minimum=0)

    @property
    def device(self) -> str:
        return hardware.resolve_device_type(self.accelerator)

    def count_processes(self, gpu_count: int) -> int:
        """Return the number of processes on a node with `gpu_count` GPUs."""
        return (gpu_count or 2) if self.devices == "auto" else self.devices

    @property
    def uses_bf16(self) -> bool:
        if self.precision == "auto":
            return hardware.has_bf16(self.device)
        return self.precision == "bf16-mixed"

    @property
    def resolved_precision(self) -> Literal["bf16-mixed", "32-true"]:
        return "bf16-mixed" if self.uses_bf16 else "32-true"


class Recipe:
    def __init__(self, config: Config, origin: WeightSource | None = None) -> None:
        """Validate `config`. `origin` overrides its `init`, e.g. with a run not yet trained."""
        if unknown_keys := sorted(config.keys() - TOP_LEVEL_KEYS):
            raise InvalidInputError(format_unknown_key(unknown_keys[0], TOP_LEVEL_KEYS))
        for key, number_type in NUMERIC_KEYS.items():
            if not matches_type(config[key], number_type):
                raise InvalidInputError(
                    f"{key}={config[key]} must be a {'whole ' * (number_type is int)}number."
                )
            check_range(key, config[key], minimum=0, below=1 if number_type is float else 2**63)
        if config["compile"] not in ("auto", True, False):
            raise InvalidInputError(f"compile={config['compile']} must be auto, true or false.")
        self.config, self.seed = config, config["seed"]
        self.loss = bind_arguments(LossConfig, "loss.", config["loss"])()
        self.distill = bind_arguments(DistillConfig, "distill.", config["distill"])()
        self.batch = bind_arguments(BatchConfig, "batch.", config["batch"])()
        self.validation = bind_arguments(ValidationConfig, "validation.", config["validation"])()
        self.checkpoint = bind_arguments(CheckpointConfig, "checkpoint.", config["checkpoint"])()
        self.trainer = bind_arguments(TrainerConfig, "trainer.", config["trainer"])()
        step_count = self.trainer.max_steps
        self.validation_interval = self.validation.every_steps or max(-(-step_count // 10), 1)
        self.averaged_steps = averaging.list_averaged_steps(
            self.validation.average, self.validation_interval, step_count
        )
        self.optim = build_factory(config, "optim", AdamW)()
        self.logger = build_factory(config, "logger", Logger)()
        build.build_search(config)
        self.data = (
            build.build_source(config),
            build.build_tokenizer_trainer(config),
            build.build_objective(config),
        )
        self.meta_model = build.build_meta_model(config, vocabulary_size=1)
        self.check_compatibility()
        streams.check_memory_config(config, self.meta_model, self.data[2], self.batch.consecutive)
        self.origin = origin or open_weight_source(config["init"])
        if self.origin:
            self.origin.check_compatibility(config, self.meta_model)
        elif not step_count and not isinstance(self.meta_model, Embedder):
            raise InvalidInputError(
                "trainer.max_steps=0 must be at least 1, unless init= gives weights."
            )
        self.teacher = None if self.distill.teacher is None else Teacher(self.distill)
        if self.teacher:
            self.teacher.check_student(self.meta_model, self.loss.on_source)

    def check_compatibility(self) -> None:
        """Raise if the architecture is incompatible with the loss or the objective."""
        model, arch = self.meta_model, self.config["choices"]["arch"]
        if self.loss.on_source and model.design.vision.image_spec:
            raise InvalidInputError(
                "loss.on_source=true predicts source tokens, and an image has none."
            )
        if self.loss.on_source and not model.causal_source:
            raise InvalidInputError(
                f"loss.on_source=true needs arch=decoder-only: in {arch} "
                "the source attends to the tokens that it would predict."
            )
        if self.loss.on_source and not model.design.markers.is_identity:
            raise InvalidInputError("loss.on_source=true needs tokens.before=[] tokens.start=null.")
        build.check_objective(self.config, model)
        build_base_criterion(model, self)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return get_settings(self.config)

    @cached_property
    def corpus(self) -> Corpus:
        source, tokenizer, objective = self.data
        if self.teacher and self.config["tokenizer"] == self.teacher.config["tokenizer"]:
            tokenizer = self.teacher.tokenizer
        corpus = prepare_corpus(
            source, (self.origin and self.origin.tokenizer) or tokenizer, objective
        )
        if self.origin:
            self.origin.check_data_leakage(self.config, source, corpus.hashes)
        if self.teacher:
            self.teacher.check_data(self.config, source, corpus)
        design = self.meta_model.design
        design.markers.check_ids(max(design.vocabulary, corpus.tokenizer.size))
        for name in ("train", "val", "test"):
            build.check_lengths(self.meta_model, getattr(corpus, name), name)
        metrics.get_signatures([], corpus.bleu_tokenize)
        return corpus

    @cached_property
    def order(self) -> StepBatchSampler:
        return self.build_sampler(self.seed)

    def build_sampler(self, seed: int) -> StepBatchSampler:
        sampler_class = StreamBatchSampler if self.batch.consecutive else StepBatchSampler
        return sampler_class(self.corpus.train, seed, self.batch.examples, self.batch.tokens)

    @property
    def is_thread_parallel(self) -> bool:
        """Whether training uses `ThreadParallelStep`, given the current thread count."""
        is_cross_entropy = not (self.teacher or isinstance(self.meta_model, Embedder))
        return is_cross_entropy and thread_parallel.should_use_thread_parallel(self)

    def build_design(
        self, vocabulary: int = 1, bos: int = 0, thread_parallel: bool = False
    ) -> Design:
        """Build the model design, with the kernel that trains on this machine."""
        design = build.design(self.config, vocabulary, bos)
        return build.select_training_kernel(
            design, self.trainer.device, self.trainer.uses_bf16, thread_parallel
        )

    def build_model(self, kernel: Kernel | None = None) -> Transformer:
        """Build the model with its initial weights. `kernel` defaults to this machine's."""
        tokenizer = self.corpus.tokenizer
        design = build.design(self.config, tokenizer.size, tokenizer.bos, tokenizer.infilling_ids)
        design = replace(
            design,
            kernel=kernel or self.build_design(thread_parallel=self.is_thread_parallel).kernel,
        )
        if self.origin:
            model = self.origin.build_initial_model(self.config, design)
        else:
            model = build.model(self.config, design)
        if self.teacher and (widths := self.teacher.get_projection_widths(model)):
            model.scaffold = nn.Linear(*widths, bias=False)
        return model

    def build_criterion(self, model: Transformer, allow_thread_parallel: bool = True) -> Criterion:
        if allow_thread_parallel and self.is_thread_parallel:
            return thread_parallel.ThreadParallelStep(model, self)
        return (
            DistillationCriterion(model, self)
            if self.teacher
            else build_base_criterion(model, self)
        )

    def is_validation_step(self, step: int) -> bool:
        return step == self.trainer.max_steps or step % self.validation_interval == 0

    @property
    def notes(self) -> list[str]:
        # Image tokens have separate learned position embeddings.
        caveat = None if self.meta_model.vision else self.meta_model.decoder.position.caveat
        is_bidirectional = not self.meta_model.causal_source and self.corpus.train.generates
        notes = sorted({part.breaks for part in find_parts(self.meta_model) if part.breaks})
        notes += self.build_criterion(self.meta_model).notes
        if self.batch.consecutive:
            notes += streams.list_memory_notes(self.meta_model, self.order, self.trainer.max_steps)
        return ([caveat] if caveat and is_bidirectional else []) + notes + self.corpus.notes
