"""The interface of the `vision` config group, which converts an image to source tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from archlab.batch import ImageSpec
from archlab.model.kernels.kernel import KernelRequirements

if TYPE_CHECKING:
    from archlab.model.design import Design
    from archlab.model.transformer import Transformer
    from archlab.model.vision.tower import Tower


@dataclass(frozen=True, kw_only=True)
class Vision:
    """The base class, for text-only models. Its fields are the keys that a dataset may set."""

    size: int | tuple[int, int] = 64  # every image is resized to this square, or [height, width]
    channels: int = 3
    patch: int | tuple[int, int] = 8

    @property
    def image_spec(self) -> ImageSpec | None:
        return None

    def build_tower(self, design: "Design") -> "Tower | None":
        return None

    def extend_requirements(self, requirements: KernelRequirements) -> KernelRequirements:
        """Return the kernel `requirements` of the run, extended by those of the tower."""
        return requirements

    def check_model(self, model: "Transformer") -> None:
        """Raise `InvalidInputError` if `model` does not support image tokens."""
