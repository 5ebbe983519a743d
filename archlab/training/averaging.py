"""Checkpoint averaging (Vaswani et al. 2017) as a running mean, with one copy of the weights."""

from collections.abc import Mapping

from torch import Tensor

from archlab.errors import InvalidInputError


def list_averaged_steps(count: int | None, interval: int, step_count: int) -> list[int]:
    """Return the steps of the last `count` validations, which always include the final step."""
    if count is None:
        return []
    earlier = range(interval, step_count, interval)
    if count > len(earlier) + 1:
        raise InvalidInputError(
            f"validation.average={count} is more than the run's {len(earlier) + 1} validations. "
            "Lower it, or lower validation.every_steps."
        )
    return [*earlier[len(earlier) + 1 - count :], step_count]


def update_running_mean(mean: dict[str, Tensor], weights: Mapping[str, Tensor], count: int) -> None:
    """Update the host-memory `mean` in place with `weights`, the `count`-th state dict.

    A tensor that is not floating point, such as a counter, takes its latest value.
    """
    for name, tensor in weights.items():
        if count > 1 and tensor.is_floating_point():
            mean[name].lerp_(tensor.cpu(), 1 / count)
        else:
            mean[name] = tensor.to("cpu", copy=True)
