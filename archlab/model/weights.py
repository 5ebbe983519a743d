"""Read, count and load a model's weights by name."""

from collections.abc import Mapping

from torch import Tensor, nn

from archlab.errors import InvalidInputError
from archlab.model.sublayer import find_parts
from archlab.model.transformer import Transformer

TRAINING_ONLY_PREFIX = "scaffold."  # weights with this prefix are used only in training


def get_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict with each tied or shared tensor once, under its first name."""
    state = module.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in reversed(state.items())}
    return {name: tensor.detach() for name, tensor in state.items() if names[id(tensor)] == name}


def get_inference_weights(model: Transformer) -> dict[str, Tensor]:
    return {
        name: w
        for name, w in get_weights(model).items()
        if not name.startswith(TRAINING_ONLY_PREFIX)
    }


def count_parameters(model: Transformer) -> dict[str, int]:
    sizes = {
        n: p.numel() for n, p in model.named_parameters() if not n.startswith(TRAINING_ONLY_PREFIX)
    }
    embedding_count = sum(size for name, size in sizes.items() if name.endswith("embedding.weight"))
    total, idle = sum(sizes.values()), sum(part.idle_parameters for part in find_parts(model))
    return {
        "parameters": total,
        "active_parameters": total - idle,
        "embedding_parameters": embedding_count,
    }


def check_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    expected = get_weights(module)
    for name in sorted(expected.keys() | weights.keys()):
        if (
            name not in expected
            or name not in weights
            or expected[name].shape != weights[name].shape
        ):
            raise InvalidInputError(
                f"The weights do not fit the config and tokenizer. First mismatch: {name}."
            )


def set_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    check_weights(module, weights)
    for name, tensor in get_weights(module).items():
        tensor.copy_(weights[name])
