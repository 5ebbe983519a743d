"""Declarative rules that convert Hugging Face configs and state dicts to archlab's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from archlab.errors import InvalidInputError
from archlab.model.design import Size
from archlab.model.transformer import Transformer

ConfigRule = str | Callable[[Mapping[str, Any]], Any]  # a config.json key, or a function
WeightRule = str | Callable[["TensorReader"], Tensor]  # a module name, or a function for its tensor


@dataclass(frozen=True, kw_only=True)
class StateDictAdapter:
    """The conversion rules for one Hugging Face model type.

    In `weights`, a block's modules are keyed by sublayer: `self`, `cross` or `ffn`. Names may
    contain {stack} (encoder, decoder or a stage index), the block index {n} and the sublayer index
    {i}.
    """

    preset: str
    defaults: dict[str, Any]  # `transformers`' defaults for keys that a config omits
    required_values: dict[str, Any]  # keys with only one supported value
    ffn: tuple[str, dict[str, str]]  # the key, and the option for each of its values
    settings: dict[str, ConfigRule]
    weights: dict[str, WeightRule]
    prefix: str = ""  # of tensor names, in files that were saved with the head
    provided_pattern: str = ".*"  # the archlab parameters that the checkpoint provides
    unused_pattern: str = "(?!)"  # tensors that do not affect the logits
    zero_tensor: str = ""  # a tensor that is ignored if it is all zeros
    derived_values: dict[str, ConfigRule] = field(default_factory=dict)  # must match other keys


@dataclass(frozen=True)
class TensorReader:
    """Reads checkpoint tensors for one model parameter, and records their names in `used`."""

    tensors: Mapping[str, Callable[[], Tensor]]
    size: Size
    used: set[str]
    placeholders: Mapping[str, object] = field(default_factory=dict)
    leaf: str = "weight"

    def __call__(self, rule: WeightRule) -> Tensor:
        if not isinstance(rule, str):
            return rule(self)
        if (name := self.format_name(rule)) not in self.tensors:
            raise InvalidInputError(f"It has no tensor {name}.")
        self.used.add(name)
        if not (tensor := self.tensors[name]()).is_floating_point():
            raise InvalidInputError(
                f"Its tensor {name} is {tensor.dtype}. Give a model that is not quantised."
            )
        return tensor.float()

    def format_name(self, module: str) -> str:
        return f"{module.format_map(self.placeholders)}.{self.leaf}"


def evaluate_config_rule(rule: ConfigRule, config: Mapping[str, Any]) -> Any:
    return config[rule] if isinstance(rule, str) else rule(config)


def concatenate_rules(*rules: WeightRule) -> WeightRule:
    return lambda read: torch.cat([read(rule) for rule in rules])


def read_with_fallback(preferred: str, fallback: WeightRule) -> WeightRule:
    return lambda read: read(preferred if read.format_name(preferred) in read.tensors else fallback)


def read_tied(*aliases: str) -> WeightRule:
    """Return a rule for one tensor that a file may store under any of `aliases`."""

    def rule(read: TensorReader) -> Tensor:
        first, *others = [
            name for name in aliases if read.format_name(name) in read.tensors
        ] or aliases[:1]
        tensor = read(first)
        if differing := [name for name in others if not torch.equal(read(name), tensor)]:
            raise InvalidInputError(
                f"Its {first} and {differing[0]} differ, but archlab ties them."
            )
        return tensor

    return rule


def read_transposed(rule: WeightRule) -> WeightRule:
    return lambda read: read(rule).t()


def read_interleaved(rule: WeightRule) -> WeightRule:
    """Permute for RoPE: `transformers` pairs features i and i + D/2, archlab adjacent features."""
    return lambda read: (
        read(rule).unflatten(0, (-1, 2, read.size.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    )


def read_unscaled(rule: WeightRule) -> WeightRule:
    """Multiply queries by sqrt(D), for a model that does not scale its attention scores."""
    return lambda read: read(rule) * read.size.head_dim**0.5


def convert_state_dict(
    adapter: StateDictAdapter, tensors: Mapping[str, Callable[[], Tensor]], model: Transformer
) -> dict[str, Tensor]:
    """Convert `tensors` to the weights of `model`, which may be on the meta device.

    Raise `InvalidInputError` if a tensor is missing, has the wrong shape or is unexpected.
    """
    reader, weights = TensorReader(tensors, model.design.size, set()), {}
    for name, parameter in model.named_parameters():
        if not re.fullmatch(adapter.provided_pattern, name):
            continue
        module, _, leaf = name.rpartition(".")
        key, placeholders = parse_module_name(model, module)
        weights[name] = replace(reader, placeholders=placeholders, leaf=leaf)(adapter.weights[key])
        if weights[name].shape != parameter.shape:
            actual, expected = list(weights[name].shape), list(parameter.shape)
            raise InvalidInputError(
                f"Parameter {name} has shape {actual}; the config expects {expected}."
            )
    if adapter.zero_tensor in tensors and not tensors[adapter.zero_tensor]().any():
        reader.used.add(adapter.zero_tensor)
    if unexpected := [
        n for n in tensors.keys() - reader.used if not re.fullmatch(adapter.unused_pattern, n)
    ]:
        raise InvalidInputError(
            f"Its tensor {min(unexpected)} is unexpected for preset={adapter.preset}."
        )
    return weights


def parse_module_name(model: Transformer, module: str) -> tuple[str, dict[str, object]]:
    """Return the key in `weights` and the placeholder values for `module`.

    `decoder.blocks.3.placements.1.norm` gives `cross.norm`, with n = 3 and i = 1.
    """
    match module.split("."):
        case [*outer, stack, "blocks", n, _, i, name]:
            sublayers = ".".join([*outer, stack, "blocks", n, "sublayers"])
            last_index = len(model.get_submodule(sublayers)) - 1  # type: ignore[arg-type]
            role = {0: "self", last_index: "ffn"}.get(int(i), "cross")
            return f"{role}.{name}", {"stack": stack, "n": n, "i": i}
        case ["encoder" | "decoder" as stack, name, *_]:
            return name, {"stack": stack}
        case ["vision", "stages", stack, "biases", n]:
            return "bias", {"stack": stack, "n": n}
        case ["vision", "stages", stack, *names]:
            return ".".join(names), {"stack": stack}
    return module, {}
