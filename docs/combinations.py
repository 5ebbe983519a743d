"""Write combinations.md by running the start-up checks on every pair of options in conf/.

python docs/combinations.py
"""

import copy
import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from archlab import build
from archlab.config.composition import Config, compose, list_group_options
from archlab.errors import InvalidInputError
from archlab.training.recipe import Recipe

PAGE = Path(__file__).with_suffix(".md")
GROUPS = "arch", "objective", "position", "pattern", "attention", "ffn", "norm", "stack", "memory"
OPTIONS = {group: names for group, names in list_group_options().items() if group in GROUPS}

Option = tuple[str, str]  # a group, and a name in it

PAGE_TEMPLATE = """\
# What combines with what

`python docs/combinations.py` writes this page by putting every pair of options to the checks that
a run makes at start-up. A test fails when the page is out of date.

Two options combine if they start together under some architecture and objective, with all their
own keys at the defaults. Each row shows the architectures that an option runs with, and the
other options that it cannot be joined to; it combines with all the rest. A number is the reason
that the refusal gives. Kernels are asked about a CUDA GPU in bf16, but `tiled` about a CPU, and
`causal-lm` is given `batch.consecutive=true`.

{table}

## Reasons

{reasons}

## Training on a CPU

These are refused as well:

{cpu}
"""


@cache
def compose_cached(*overrides: str) -> Config:
    return compose(overrides)


@cache
def get_section(group: str, name: str) -> Config:
    """Return the section of `group=name`. For speed, all groups' nth options compose together."""
    n = OPTIONS[group].index(name)
    return compose_cached(*(f"{g}={names[n]}" for g, names in OPTIONS.items() if n < len(names)))[
        group
    ]


@cache
def get_startup_error(options: frozenset[Option], device: str = "cuda") -> str | None:
    config = copy.deepcopy(compose_cached("size.depth=2"))
    for group, name in options:
        config[group], config["choices"][group] = get_section(group, name), name
    if build.build_objective(config).running:
        config["data"], config["choices"]["data"] = compose_cached("data=text")["data"], "text"
    config["batch"]["consecutive"] = ("objective", "causal-lm") in options
    if ("objective", "simcse") in options:
        config["dropout"] = compose_cached("objective=simcse")["dropout"]
    if ("attention", "tiled") in options:
        device = "cpu"
    try:
        build.select_training_kernel(
            Recipe(config).meta_model.design, device, half=device == "cuda"
        )
    except InvalidInputError as error:
        return str(error)
    return None


def iterate_base_options(*options: Option) -> Iterator[frozenset[Option]]:
    """Yield each pair of architecture and objective, keeping those that `options` specifies."""
    fixed, base_groups = dict(options), ("arch", "objective")
    for names in itertools.product(
        *([fixed[g]] if g in fixed else OPTIONS[g] for g in base_groups)
    ):
        yield frozenset(zip(base_groups, names, strict=True))


@cache
def find_conflict(*pair: Option) -> str | None:
    """Return the error that `pair` causes, or None if some architecture and objective accept it.

    The error is taken from the base options under which most of `pair` is valid separately.
    """
    valid_counts = {}
    for base_options in iterate_base_options(*pair):
        valid_counts[base_options] = (
            0
            if get_startup_error(base_options)
            else 1 + sum(not get_startup_error(base_options | {o}) for o in pair)
        )
        if valid_counts[base_options] == 3 and not get_startup_error(base_options | {*pair}):
            return None
    return get_startup_error(max(valid_counts, key=valid_counts.__getitem__) | {*pair})


def render_page() -> str:
    reasons: dict[str, int] = {}

    def cite_conflict(first: Option, second: Option) -> str | None:
        reason = find_conflict(*sorted((first, second)))
        return reason and f"({reasons.setdefault(reason, len(reasons) + 1)})"

    def iterate_conflicts(option: Option) -> Iterator[str]:
        for group in (group for group in GROUPS[1:] if group != option[0]):
            citations = {name: cite_conflict(option, (group, name)) for name in OPTIONS[group]}
            if conflicts := [f"`{name}` {number}" for name, number in citations.items() if number]:
                yield f"**{group}**: {', '.join(conflicts)}"

    archs = OPTIONS["arch"]
    rows = [["Option", *(f"`{arch}`" for arch in archs), "Not with"]]
    rows.append(["---", *[":-:"] * len(archs), "---"])
    for option in ((group, name) for group in GROUPS[1:] for name in OPTIONS[group]):
        cells = [cite_conflict(option, ("arch", arch)) or "yes" for arch in archs]
        rows.append([f"`{'='.join(option)}`", *cells, "; ".join(iterate_conflicts(option))])
    kernels = [("attention", name) for name in OPTIONS["attention"]]
    cpu_errors = filter(None, (get_startup_error(frozenset([kernel]), "cpu") for kernel in kernels))
    return PAGE_TEMPLATE.format(
        table="\n".join(f"| {' | '.join(row)} |" for row in rows),
        reasons="\n".join(f"{number}. {reason}" for reason, number in reasons.items()),
        cpu="\n".join(f"- {reason}" for reason in cpu_errors),
    )


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
