"""The errors that commands print without a traceback."""

import difflib
import importlib.util
import operator
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType

# The requirements of the extras that `import_optional` names, as in pyproject.toml.
EXTRA_REQUIREMENTS = {
    "wandb": ["wandb>=0.32", "wandb-workspaces>=0.5"],
    "tensorboard": ["tensorboard>=2.22"],
    "slurm": ["submitit>=1.5"],
    "deploy": ["onnx>=1.24", "onnxruntime>=1.32", "onnxscript>=0.7"],
    "vision": ["pillow>=13.1", "scikit-learn>=1.10"],
}


class InvalidInputError(ValueError):
    """Input that archlab cannot accept. The message names the cause and the remedy."""

    exit_code = 2


class ExecutionError(Exception):
    """A job that started and did not finish. `status` is recorded in its run directory."""

    def __init__(self, message: str, status: str = "failed", exit_code: int = 1) -> None:
        super().__init__(message)
        self.status, self.exit_code = status, exit_code


def suggest_match(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `candidates` to `name`, or lists them all."""
    candidates = sorted(candidates)
    matches = difflib.get_close_matches(name, candidates, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from: {', '.join(candidates)}."


def check_range(key: str, value: float | None, **bounds: float) -> None:
    """Raise `InvalidInputError` if `value` violates `bounds`.

    The keywords are `minimum` and `maximum`, and the exclusive `above` and `below`.
    """
    comparisons = {
        "minimum": operator.ge,
        "above": operator.gt,
        "maximum": operator.le,
        "below": operator.lt,
    }
    if value is not None and not all(
        comparisons[name](value, bound) for name, bound in bounds.items()
    ):
        labels = {"minimum": "at least", "maximum": "at most"}
        expected = " and ".join(
            f"{labels.get(name, name)} {bound}" for name, bound in bounds.items()
        )
        raise InvalidInputError(f"{key}={value} must be {expected}.")


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise `InvalidInputError` with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InvalidInputError(
            f"{module} is not installed. {format_install_hint(extra)}"
        ) from error


def format_install_hint(extra: str) -> str:
    """Return instructions for installing `extra` into the running interpreter.

    The command names the requirements, not archlab, which is not on PyPI and may have come from a
    checkout, a wheel or a git URL.
    """
    if extra == "deploy" and sys.version_info >= (3, 15):
        return (
            "The deploy extra needs Python 3.14, because onnxruntime has no build for Python 3.15. "
            "Install archlab with that extra in a Python 3.14 environment."
        )
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # uv creates environments without pip
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return f"For the {extra} extra, run: {shlex.join(installer + EXTRA_REQUIREMENTS[extra])}"
