"""Fair, fast comparisons of Transformer architectures."""

from typing import TYPE_CHECKING, Any

import archlab.runtime.snapshot  # noqa: F401  (records the package's source before any of it can change)
from archlab.version import __version__

if TYPE_CHECKING:
    from archlab.inference.loading import load

__all__ = ["__version__", "load"]


def __getattr__(name: str) -> Any:
    """Import `load` lazily: it imports PyTorch, which `--help` and reports do not need."""
    if name != "load":
        raise AttributeError(f"module 'archlab' has no attribute {name!r}")
    from archlab.inference.loading import load

    return load
