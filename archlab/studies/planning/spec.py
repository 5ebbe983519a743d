"""Parse and validate a study's YAML file and its command-line overrides."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from archlab.config.composition import CONF, has_key_prefix
from archlab.data.files import path_exists
from archlab.errors import InvalidInputError, suggest_match
from archlab.evaluation.metrics import METRIC_COLUMNS
from archlab.studies.planning import stages
from archlab.studies.planning.nodes import (
    build_error,
    parse_choice,
    parse_document,
    parse_integer,
    parse_list,
    parse_mapping,
    parse_number,
    parse_scalar,
    parse_section,
)
from archlab.studies.planning.overrides import (
    Overrides,
    format_node,
    get_override_key,
    iterate_leaves,
    parse_overrides,
)
from archlab.studies.reports.arms import format_label

MAX_FILE_BYTES, MAX_ARMS, MAX_RUNS = 100_000, 100, 2000
KEYS = (
    *("name", "question", "metric", "base", "arms", "cross"),
    *("match", "tune", "seeds", "compress", "timed"),
)
# The values of `match.solve` for each `match.by`. The first is the default.
SOLVABLE = {
    "parameters": ("width", "depth"),
    "active_parameters": ("width", "depth"),
    "flops": ("steps", "width", "depth", "pretraining"),
    "time": ("steps", "width", "depth", "pretraining"),
}
# Choosing one of these groups' options on the command line drops the file's keys for the group.
REPLACED_GROUPS = ("data", "pretrain.data", "size", "launcher", "logger")


@dataclass(frozen=True)
class MatchSpec:
    by: str
    solve: str
    to: str | float | None  # an arm's name, or a budget; None is the first arm
    per: tuple[str, ...]  # arms are matched among those that agree on these keys


@dataclass(frozen=True)
class TuneSpec:
    lr: tuple[float, ...]
    widen: int  # maximum number of trials per arm beyond the grid


@dataclass(frozen=True)
class CompressSpec:
    overrides: Overrides  # of `method` and its keys
    after: str | None  # the entry whose runs it compresses further


@dataclass(frozen=True)
class StudySpec:
    name: str
    question: str | None
    metric: str | None
    base: Overrides
    arms: dict[str, Overrides]
    match: MatchSpec | None
    tune: TuneSpec | None
    seeds: tuple[int, ...]
    compress: dict[str, CompressSpec]
    timed: dict[str, int | str] | None  # serving benchmark options; None disables it


def locate_study(study: str | None, directories: Sequence[Path] = ()) -> Path:
    """Resolve `study`, a path or the name of a file in study/ of a config directory."""
    paths_by_name = {
        file.stem: file for d in (CONF, *directories) for file in d.glob("study/*.yaml")
    }
    if not study:
        raise InvalidInputError(
            f"Add study=FILE, or study=NAME. {suggest_match('', paths_by_name)}"
        )
    path = paths_by_name.get(study, Path(study).expanduser())
    if not path_exists(path) or not path.is_file():
        raise InvalidInputError(
            f"study={study} is neither a file nor a study. {suggest_match(study, paths_by_name)}"
        )
    return path


def read(
    path: Path, overrides: Sequence[str] = (), seeds: str | None = None, timed: str | None = None
) -> StudySpec:
    """Read the study at `path`, and apply `overrides` to every arm.

    `seeds` and `timed` are YAML text, and replace the file's values.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidInputError(
            f"{path} is over {MAX_FILE_BYTES:,} bytes, the limit for a study file."
        )
    try:
        sections = parse_section(parse_document(path.read_bytes(), str(path)), "a study", KEYS)
        base = parse_overrides(sections["base"]) if "base" in sections else {}
        arms = _parse_arms(sections, path)
        compress = _parse_compress(sections["compress"]) if "compress" in sections else {}
    except RecursionError as error:
        raise InvalidInputError(
            f"{path} is nested too deeply, or contains an alias of itself."
        ) from error
    for key, yaml_text in (("seeds", seeds), ("timed", timed)):
        if yaml_text is not None:
            sections[key] = parse_document(yaml_text.encode(), f"{key}=")
    cli_overrides = {get_override_key(override): override for override in overrides}
    replaced = [
        group
        for group in REPLACED_GROUPS
        if cli_overrides.get(group) not in (None, base.get(group))
    ]
    spec = StudySpec(
        name=parse_scalar(sections["name"]) if "name" in sections else path.stem,
        question=parse_scalar(sections["question"]) if "question" in sections else None,
        metric=parse_choice(sections["metric"], "metric", list(METRIC_COLUMNS))
        if "metric" in sections
        else None,
        base={key: o for key, o in base.items() if not has_key_prefix(key, replaced)}
        | cli_overrides,
        arms=arms,
        match=_parse_match(sections["match"], arms) if "match" in sections else None,
        tune=_parse_tune(sections["tune"]) if "tune" in sections else None,
        seeds=_parse_seeds(sections["seeds"]) if "seeds" in sections else (0, 1, 2),
        compress=compress,
        timed=_parse_timed(sections["timed"]) if "timed" in sections else {} if compress else None,
    )
    _check_spec(spec, cli_overrides, path)
    return spec


def _check_spec(spec: StudySpec, cli_overrides: Overrides, path: Path) -> None:
    varied = {key for arm_overrides in spec.arms.values() for key in arm_overrides}
    keys = {*spec.base, *varied}
    reserved = {"seed": "set seeds", "out": "give out= on the command line"}
    if any(has_key_prefix(key, ["method"]) for key in keys):
        raise InvalidInputError(
            f"{path}: method is not a training key. Use `compress: [int8, prune]`."
        )
    reserved |= {"optim.lr": "change tune.lr, or remove tune"} if spec.tune else {}
    for key in reserved.keys() & keys:
        raise InvalidInputError(
            f"{path}: the study sets {key} for each run. Instead, {reserved[key]}."
        )
    for key in keys:
        if key != stages.strip_prefix(key) and has_key_prefix(
            stages.strip_prefix(key), ("out", "launcher", "logger")
        ):
            raise InvalidInputError(f"{path}: {key} cannot be set for one stage. Remove it.")
    for key in varied:
        if key in cli_overrides:
            raise InvalidInputError(
                f"{cli_overrides[key]} would override the arms' {key}. Edit {path} instead."
            )
        if has_key_prefix(key, ("launcher", "logger")):
            raise InvalidInputError(
                f"{path}: {key} serves the whole study. Move it from the arms to base."
            )
    tuning_count = len(spec.tune.lr) + spec.tune.widen - 1 if spec.tune else 0
    pretraining_count = max((key.count(stages.PREFIX) for key in keys), default=0)
    stage_count = pretraining_count + 1 + len(spec.compress)
    if (run_count := len(spec.arms) * (stage_count * len(spec.seeds) + tuning_count)) > MAX_RUNS:
        raise InvalidInputError(
            f"{path} needs up to {run_count:,} runs; the limit is {MAX_RUNS:,}. Split it."
        )


def _parse_arms(sections: dict[str, Node], path: Path) -> dict[str, Overrides]:
    """Return the overrides of each listed arm with each combination of the `cross` values."""
    listed: list[tuple[str | None, Overrides]] = [(None, {})]
    if isinstance(sections.get("arms"), MappingNode):
        listed = [
            (name, parse_overrides(node))
            for name, node in parse_mapping(sections["arms"], "arms").items()
        ]
    elif "arms" in sections:
        listed = [(None, parse_overrides(node)) for node in parse_list(sections["arms"])]
    axes = [
        [f"{key}={format_node(value)}" for value in parse_list(node)]
        for key, node in (iterate_leaves(sections["cross"], "cross") if "cross" in sections else ())
    ]
    count = len(listed) * math.prod(map(len, axes)) * bool(axes or "arms" in sections)
    if not 0 < count <= MAX_ARMS:
        raise InvalidInputError(
            f"{path} has {count:,} arms; a study has from 1 to {MAX_ARMS}. "
            "List them under arms, or cross values under cross."
        )
    arms = {}
    for (name, arm_overrides), crossed in itertools.product(listed, itertools.product(*axes)):
        cross_overrides = {get_override_key(override): override for override in crossed}
        for key in arm_overrides.keys() & cross_overrides.keys():
            raise build_error(
                sections["cross"], f"{key} is both crossed and set by an arm. Keep one."
            )
        name = (
            f"{name or _format_name(arm_overrides)} {_format_name(cross_overrides)}".strip()
            or "base"
        )
        if name in arms:
            raise InvalidInputError(f"{path} has two arms called {name}. Remove or rename one.")
        arms[name] = arm_overrides | cross_overrides
    return arms


def _format_name(overrides: Overrides) -> str:
    return format_label({key: override.partition("=")[2] for key, override in overrides.items()})


def _parse_match(node: Node, arms: dict[str, Overrides]) -> MatchSpec:
    is_scalar = isinstance(node, ScalarNode)
    keys = {"by": node} if is_scalar else parse_section(node, "match", ("by", "solve", "to", "per"))
    if "by" not in keys:
        raise build_error(node, f"match needs by. {suggest_match('', SOLVABLE)}")
    by = parse_choice(keys["by"], "match.by", list(SOLVABLE))
    solve = parse_choice(keys["solve"], "match.solve", SOLVABLE[by]) if "solve" in keys else None
    varied = sorted({key for overrides in arms.values() for key in overrides})
    per = (
        [parse_choice(key, "match.per", varied) for key in parse_list(keys["per"])]
        if "per" in keys
        else []
    )
    to: str | float | None = None
    if "to" in keys:
        if per:
            raise build_error(
                node, "match takes to or per, not both: under per, first arms set the budget."
            )
        is_number = parse_scalar(keys["to"]) not in arms and parse_scalar(keys["to"])[:1].isdigit()
        to = (
            parse_number(keys["to"], "match.to")
            if is_number
            else parse_choice(keys["to"], "match.to", [*arms])
        )
    return MatchSpec(by, solve or SOLVABLE[by][0], to, tuple(per))


def _parse_tune(node: Node) -> TuneSpec:
    keys = parse_section(node, "tune", ("lr", "widen"))
    grid = (
        sorted({parse_number(lr, "tune.lr") for lr in parse_list(keys["lr"])})
        if "lr" in keys
        else []
    )
    if len(grid) < 2:
        raise build_error(node, "tune.lr needs two rates or more, as in [0.003, 0.01, 0.03].")
    return TuneSpec(
        tuple(grid), parse_integer(keys["widen"], "tune.widen") if "widen" in keys else 3
    )


def _parse_compress(node: Node) -> dict[str, CompressSpec]:
    """Parse a list of method names, or overrides by name. `method` defaults to the name."""
    if isinstance(node, MappingNode):
        overrides_by_name = {
            name: parse_overrides(overrides)
            for name, overrides in parse_mapping(node, "compress").items()
        }
    else:
        overrides_by_name = {parse_scalar(item): {} for item in parse_list(node)}
    specs: dict[str, CompressSpec] = {}
    for name, overrides in overrides_by_name.items():
        after = overrides.pop("after", "").partition("=")[2].strip("'") or None
        if after and after not in specs:
            raise build_error(node, f"{name} comes after {after}, which must be listed before it.")
        if name != "none" or overrides:  # uncompressed arms are always reported
            specs[name] = CompressSpec({"method": f"method={name}"} | overrides, after)
    return specs


def _parse_timed(node: Node) -> dict[str, int | str] | None:
    if not isinstance(node, MappingNode):
        return {} if parse_choice(node, "timed", ("true", "false")) == "true" else None
    keys = parse_section(node, "timed", ("device", "threads", "examples", "batch"))
    return {
        k: parse_scalar(v) if k == "device" else parse_integer(v, f"timed.{k}")
        for k, v in keys.items()
    }


def _parse_seeds(node: Node) -> tuple[int, ...]:
    """Parse a seed count or a list of seeds."""
    is_list = isinstance(node, SequenceNode)
    count = len(node.value) if is_list else parse_integer(node, "seeds")
    if not 0 < count <= MAX_RUNS:
        raise build_error(node, f"There are {count:,} seeds; a study has from 1 to {MAX_RUNS:,}.")
    seeds = [parse_integer(seed, "seeds") for seed in node.value] if is_list else range(count)
    if len(set(seeds)) < count:
        raise build_error(node, "A seed is listed twice, which would count one run as two.")
    return tuple(sorted(seeds))
