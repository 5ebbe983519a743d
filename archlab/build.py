"""Build models, searches and data sources from a config."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from archlab.config.composition import Config
from archlab.config.instantiation import bind_arguments, build_factory
from archlab.data.sources import Source
from archlab.data.split import Split
from archlab.data.tokenizer import Tokenizer
from archlab.decoding.decoder import get_half_dtype
from archlab.decoding.search import Search
from archlab.errors import InvalidInputError
from archlab.model.architectures import Encoder
from archlab.model.design import Design, ModelOptions, Size
from archlab.model.embedder import Embedder, adapt_weights
from archlab.model.flops import calibrate_flops
from archlab.model.initialise import SkipInitialisation, construct_module, initialise_weights
from archlab.model.kernels.auto import Auto
from archlab.model.kernels.kernel import Kernel, KernelRequirements
from archlab.model.memory.memory import Memory
from archlab.model.norm import Placement
from archlab.model.patterns.pattern import Pattern
from archlab.model.position import Position
from archlab.model.pruned import apply_pruned_shapes
from archlab.model.special_tokens import SpecialTokenTemplate
from archlab.model.stack import Stack
from archlab.model.sublayer import Sublayer
from archlab.model.transformer import Transformer
from archlab.model.vision.vision import Vision
from archlab.model.weights import check_weights, set_weights

MODEL_GROUPS = (
    *("arch", "norm", "position", "ffn", "attention"),
    *("pattern", "stack", "memory", "vision"),
)


def design(config: Config, vocabulary: int, bos: int, blanks: tuple[int, ...] = ()) -> Design:
    """Build the `Design` of `config`. Its kernel is not yet resolved for a device."""
    token_template = bind_arguments(SpecialTokenTemplate, "tokens.", config["tokens"])()
    return Design(
        vocabulary=max(vocabulary, token_template.vocabulary or 0),
        bos=bos,
        blanks=blanks,
        markers=token_template,
        size=bind_arguments(Size, "size.", config["size"])(),
        norm=build_factory(config, "norm", Placement),
        position=build_factory(config, "position", Position),
        ffn=build_factory(config, "ffn", Sublayer),
        stack=build_factory(config, "stack", Stack),
        memory=build_factory(config, "memory", Memory)(),
        vision=build_factory(config, "vision", Vision)(),
        kernel=build_factory(config, "attention", Kernel)(),
        pattern=build_factory(config, "pattern", Pattern)(),
        dropout=config["dropout"],
        gradient_checkpointing=config["gradient_checkpointing"],
        **vars(bind_arguments(ModelOptions, "model.", config["model"])()),
    )


def get_kernel_requirements(
    design: Design, device: str, half: bool, training: bool
) -> KernelRequirements:
    with torch.device("meta"), SkipInitialisation():
        has_bias = design.position(design, True).has_bias
    has_dropout = training and design.attention_dropout > 0
    requirements = KernelRequirements(
        device, half, training, has_bias, has_dropout, design.size.head_dim, design.pattern.mask
    )
    return design.vision.extend_requirements(requirements)


def select_training_kernel(design: Design, device: str, half: bool, halves: bool = False) -> Design:
    """Return `design` with its kernel resolved for training on `device`."""
    thread_count = torch.get_num_threads() // (1 + halves)
    requirements = dataclasses.replace(
        get_kernel_requirements(design, device, half, training=True), threads=thread_count
    )
    kernel = design.kernel.resolve_kernel(requirements)
    if reason := kernel.lacks(requirements):
        raise InvalidInputError(
            f"attention={kernel.name} {reason}. Use attention=auto or attention=sdpa."
        )
    return dataclasses.replace(design, kernel=kernel)


def get_embedder_options(config: Config) -> dict[str, Any]:
    """Return the objective's keys that configure an `Embedder`, without importing the objective."""
    options = config["objective"] if "pooling" in config["objective"] else {}
    return {key: options[key] for key in Embedder.CONFIG_KEYS if key in options}


def construct_architecture(config: Config, design: Design) -> Transformer:
    factory = build_factory(config, "arch", Transformer)
    if factory.func is Encoder and (options := get_embedder_options(config)):
        factory = bind_arguments(Embedder, "objective.", options)
    return factory(design)


def finalize_architecture(module: Transformer, design: Design) -> Transformer:
    """Validate `module`, apply `model.pruned` and measure the FLOPs of user modules, in place."""
    design.pattern.check_model(module)
    design.vision.check_model(module)
    if design.pruned:
        apply_pruned_shapes(module, design.pruned)
    calibrate_flops(module)
    return module


def build_architecture(config: Config, design: Design) -> Transformer:
    return finalize_architecture(construct_architecture(config, design), design)


def model(config: Config, design: Design) -> Transformer:
    module, custom_parameters = construct_module(partial(construct_architecture, config, design))
    initialise_weights(
        finalize_architecture(module, design), design.initialisation, custom_parameters
    )
    return module


def build_from_weights(
    config: Config, design: Design, weights: Mapping[str, Tensor]
) -> Transformer:
    """Build a model from trained `weights`.

    Rows for added tokens are sampled with the mean and standard deviation of the existing rows.
    """
    with SkipInitialisation():
        module = build_architecture(config, design)
    resized = {}
    for name in sorted(weights.keys() & {"embedding.weight", "unembedding.weight", "head.bias"}):
        old_rows = weights[name]
        if (added_count := design.vocabulary - len(old_rows)) > 0:
            new_rows = old_rows.mean(0) + old_rows.std(0) * torch.randn(
                added_count, *old_rows.shape[1:]
            )
            resized[name] = torch.cat([old_rows, new_rows])
    set_weights(module, adapt_weights(module, {**weights, **resized}))
    return module


def build_meta_model(config: Config, vocabulary_size: int) -> Transformer:
    """Build the model on the meta device, for counting its parameters and FLOPs."""
    with torch.device("meta"), SkipInitialisation():
        return build_architecture(config, design(config, vocabulary_size, 0))


def build_inference_model(
    config: Config, tokenizer: Tokenizer, weights: Mapping[str, Tensor], device: torch.device
) -> Transformer:
    """Build the model for decoding and scoring. An unsupported kernel falls back to `auto`."""
    model_config = design(config, tokenizer.size, tokenizer.bos, tokenizer.infilling_ids)
    model_config.markers.check_ids(model_config.vocabulary)
    requirements = get_kernel_requirements(
        model_config, device.type, get_half_dtype(build_search(config).precision) is not None, False
    )
    kernel = (
        Auto() if model_config.kernel.lacks(requirements) else model_config.kernel
    ).resolve_kernel(requirements)
    factory = partial(build_architecture, config, dataclasses.replace(model_config, kernel=kernel))
    with torch.device("meta"), SkipInitialisation():  # a wrong config may not fit in memory
        check_weights(factory(), weights)
    with device, SkipInitialisation():
        module = factory()
    set_weights(module, weights)
    return module


def check_lengths(model: Transformer, split: Split, split_name: str) -> None:
    """Raise `InvalidInputError` if an example of `split` is too long for `model`."""
    source_lengths = torch.tensor(split.source_lengths)
    target_lengths = torch.tensor(split.target_lengths)
    model.design.pattern.check_source_lengths(
        model.design.markers.compute_lengths(source_lengths, target_lengths)[0]
    )
    if not model.can_fit_lengths(source_lengths.long(), target_lengths).all():
        raise InvalidInputError(
            f"An example of data.{split_name} is longer than the model's "
            f"{model.decoder.position.max_positions} positions. Train with "
            f"position.max_length={int((source_lengths + target_lengths).max())}, "
            "or with position=rope."
        )


def check_objective(config: Config, model: Transformer) -> None:
    """Raise `InvalidInputError` if the objective of `config` is incompatible with `model`."""
    in_place = getattr(build_objective(config), "in_place", False)
    arch = config["choices"]["arch"]
    if isinstance(model, Embedder) != bool(get_embedder_options(config)):
        name = config["choices"]["objective"]
        raise InvalidInputError(
            f"This model outputs embeddings, which objective={name} cannot score."
            if isinstance(model, Embedder)
            else f"objective={name} needs arch=encoder, trained to give vectors. Set arch=encoder."
        )
    if isinstance(model, Embedder):
        return
    if in_place and model.generates:
        raise InvalidInputError(
            "objective=masked-lm needs arch=encoder: it predicts each hidden token at its "
            f"place in the source. For {arch}, use objective=span-corruption."
        )
    if not in_place and not model.generates:
        raise InvalidInputError(
            f"arch={arch} has no decoder to write a target with. Use objective=masked-lm, "
            "or arch=prefix."
        )


def build_search(config: Config) -> Search:
    return build_factory(config, "decode", Search)()


def build_source(config: Config) -> Source:
    image_spec = build_factory(config, "vision", Vision)().image_spec
    return build_factory(config, "data", Source)().bind_image_spec(image_spec)  # type: ignore[type-abstract]


def build_objective(config: Config) -> Any:
    return build_factory(config, "objective", object)()


def build_tokenizer_trainer(config: Config) -> Any:
    return build_factory(config, "tokenizer", object)()
