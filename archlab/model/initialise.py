"""Weight initialisation schemes for linear layers and embeddings."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archlab.model.sublayer import OutputProjection


def initialise_normal(layer: nn.Linear | nn.Embedding) -> None:
    """Draw from N(0, 0.02 ** 2), as in GPT and BERT."""
    nn.init.normal_(layer.weight, std=0.02)


def initialise_xavier(layer: nn.Linear | nn.Embedding) -> None:
    """Apply Glorot and Bengio 2010. Embeddings have unit variance once scaled by sqrt(d)."""
    if isinstance(layer, nn.Linear):
        nn.init.xavier_uniform_(layer.weight)
    else:
        nn.init.normal_(layer.weight, std=layer.embedding_dim**-0.5)


def initialise_lecun(layer: nn.Linear | nn.Embedding) -> None:
    """Draw with variance 1 / in_features, and embeddings with unit variance, as in T5."""
    nn.init.normal_(layer.weight, std=getattr(layer, "in_features", 1) ** -0.5)


def initialise_zero_output(layer: nn.Linear | nn.Embedding) -> None:
    """Apply Xavier, but zero the residual output projections, so blocks start as the identity."""
    if isinstance(layer, OutputProjection):
        nn.init.zeros_(layer.weight)
    else:
        initialise_xavier(layer)


SCHEMES = {
    "normal": initialise_normal,
    "xavier": initialise_xavier,
    "lecun": initialise_lecun,
    "zero": initialise_zero_output,
}


class SkipInitialisation(TorchFunctionMode):
    """Skips `nn.init` calls on parameters, for weights that will be loaded or never read."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A buffer need not be among the stored weights, so it is always initialised.
        is_init = getattr(func, "__module__", None) == "torch.nn.init"
        if is_init and isinstance(kwargs["tensor"], nn.Parameter):
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


type ParameterKey = tuple[nn.Module, str]  # a layer, and the name of one of its own parameters


def iterate_layers(model: nn.Module) -> Iterator[nn.Linear | nn.Embedding]:
    return (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Embedding))


def compute_checksum(tensor: Tensor) -> int:
    return 0 if tensor.is_meta else zlib.crc32(tensor.float().contiguous().numpy(force=True).data)


def compute_checksums(layer: nn.Module) -> dict[str, int]:
    return {name: compute_checksum(p) for name, p in layer.named_parameters(recurse=False)}


def reset_and_record(layer: nn.Module, reset_parameters: Callable[[nn.Module], None]) -> None:
    reset_parameters(layer)
    vars(layer)["default_checksums"] = compute_checksums(layer)  # a deep copy inherits them


def construct_module[M: nn.Module](constructor: Callable[[], M]) -> tuple[M, list[ParameterKey]]:
    """Call `constructor`. Also return the layers' parameters that it initialised itself.

    Those are the ones whose values differ from what torch's `reset_parameters` left. Values are
    compared because a write through `.data` or NumPy does not advance a tensor's version counter.
    """
    with ExitStack() as stack:
        for layer_class in (nn.Linear, nn.Embedding):
            original = layer_class.reset_parameters
            stack.callback(setattr, layer_class, "reset_parameters", original)
            layer_class.reset_parameters = partialmethod(reset_and_record, original)  # type: ignore[assignment,method-assign]
        model = constructor()
    checksums: dict[ParameterKey, int] = {}
    unchanged: set[Tensor] = set()  # a tied parameter is unchanged if it is so in any layer
    for layer in iterate_layers(model):
        defaults = vars(layer).pop("default_checksums", {})
        for name, checksum in compute_checksums(layer).items():
            checksums[layer, name] = checksum
            if checksum == defaults.get(name):
                unchanged.add(getattr(layer, name))
    # By checksum, so that a parameter that was copied into another stays equal to its copy.
    custom = {checksum for key, checksum in checksums.items() if getattr(*key) not in unchanged}
    return model, [key for key, checksum in checksums.items() if checksum in custom]


@torch.no_grad()
def initialise_weights(model: nn.Module, scheme: str, custom: Iterable[ParameterKey] = ()) -> None:
    """Apply `scheme` to all linear layers and embeddings, except for the `custom` parameters.

    Those are drawn too and then restored, so that they do not shift the others' random numbers.
    """
    custom_values = {getattr(*key): getattr(*key).clone() for key in custom}
    for layer in iterate_layers(model):
        SCHEMES[scheme](layer)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)
        if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
            nn.init.zeros_(layer.weight[layer.padding_idx])
    for parameter, values in custom_values.items():
        parameter.copy_(values)
