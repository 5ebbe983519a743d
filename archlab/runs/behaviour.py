"""What some code computed on fixed inputs, and whether other code computes the same."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from archlab.version import __version__

MAX_NAMED_MODULES = 3


@dataclass(frozen=True)
class Measurement:
    """Numbers that may differ by `tolerance` times the largest of them, or an exact digest."""

    values: Sequence[float] | str
    tolerance: float = 0.0

    def describe_mismatch(self, actual: "Measurement") -> str | None:
        """Describe the largest difference from `actual`, or return None if it is tolerated."""
        old, new = self.values, actual.values
        if isinstance(old, str) or isinstance(new, str) or len(old) != len(new):
            return None if old == new else "changed"
        limit = self.tolerance * max((abs(x) for x in old if math.isfinite(x)), default=0)
        errors = [
            (abs(a - b) if math.isfinite(a - b) else math.inf, a, b)
            for a, b in zip(old, new, strict=True)
            if math.isfinite(a) or math.isfinite(b)
        ]
        error, expected, found = max(errors, default=(0, 0, 0))
        return f"was {expected:.6g}, is now {found:.6g}" if error > limit else None


Probe = dict[str, Measurement]  # keyed by a description, which appears in messages


def describe_mismatch(expected: Probe, actual: Probe) -> str | None:
    """Describe the first measurement that both probes have and that differs between them."""
    for name, measurement in expected.items():
        if name in actual and (mismatch := measurement.describe_mismatch(actual[name])):
            return f"{name} {mismatch}"
    return None


@dataclass(frozen=True)
class Behaviour:
    probe: Probe  # empty if the code does not run repeatably on a CPU
    modules: dict[str, str]  # a hash of each module's file
    # By `module` or `module:definition`, a hash of code that the probe does not execute.
    unprobed: dict[str, str] = field(default_factory=dict)
    version: str = __version__

    def describe_change(self, actual: "Behaviour", compare_probes: bool = True) -> str | None:
        """Describe why `actual` may compute something else, or return None if it does not.

        Without two comparable probes, any edited module counts as a change.
        """
        edited = list_edited_modules(self.modules, actual.modules)
        if not compare_probes or bool(self.probe) != bool(actual.probe):
            return describe_modules(edited) if edited else None
        if mismatch := describe_mismatch(self.probe, actual.probe):
            return f"{describe_modules(edited)} ({mismatch})"
        keys = list_edited_modules(self.unprobed, actual.unprobed)
        unverified = [
            name
            for name in edited
            if any(key.partition(":")[0] == name for key in keys)
            # A release has tested its own code against the runs of earlier ones.
            and (self.version == actual.version or not is_package_module(name))
        ]
        if unverified:
            return f"{describe_modules(unverified)} (in lines that the probe does not execute)"
        return None


def is_package_module(name: str) -> bool:
    return name.partition(".")[0] == "archlab"


def list_edited_modules(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """List the modules with two different hashes, the user's first."""
    return sorted((n for n in old if new.get(n, old[n]) != old[n]), key=is_package_module)


def describe_modules(names: Sequence[str]) -> str:
    if not names:
        return "a library, or a file that the code reads"
    remaining_count = len(names) - MAX_NAMED_MODULES
    suffix = f" and {remaining_count} more modules" if remaining_count > 0 else ""
    return f"the code of {', '.join(names[:MAX_NAMED_MODULES])}{suffix}"
