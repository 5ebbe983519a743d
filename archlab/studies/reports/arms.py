"""Find the runs below some directories, and group them into named arms."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from archlab.config.composition import has_key_prefix, is_execution_key
from archlab.data.files import path_exists
from archlab.errors import InvalidInputError
from archlab.studies.reports.runs import Arm, RunRecord, group_by, parse_value, sanitize_text

MAX_NAME_LENGTH = 200
PRESET_SECTIONS = ("norm", "position", "ffn", "model", "objective")  # the sections that presets set
CONTENT_HASHES = {f"data.{name}": f"identity.data.{name}" for name in ("train", "val", "test")}
CONTENT_HASHES |= {
    "init": "identity.init",
    "distill.teacher": "identity.teacher",
    "tokenizer.name": "identity.data.tokenizer",
}

# The last set matches a run without result.json, which must raise an error and not be skipped.
MARKER_FILES = ({"study.json"}, {"result.json"}, {"config.yaml", "metrics.csv"})


@dataclass(frozen=True)
class StudyResults:
    """The arms to compare, with the study's metadata. A sweep has only `arms`."""

    arms: list[Arm]
    name: str | None = None
    question: str | None = None
    metric: str | None = None
    match: dict[str, str] = field(default_factory=dict)


def find(folders: Sequence[Path]) -> StudyResults:
    """Read all studies and runs in or below `folders`, and merge them into one study."""
    visited: set[Path] = set()
    for directory in folders:
        if not directory.is_dir():
            raise InvalidInputError(
                f"{directory} is not a directory. Name a run, a study or a directory of them."
            )
        if not any(_walk_directories(directory, set())):
            raise InvalidInputError(
                f"{directory} holds no run or study: no result.json or study.json below it."
            )
    argument_indices = {
        path: i
        for i, directory in enumerate(folders)
        for path in _walk_directories(directory, visited)
    }
    studies = [_read_study(path) for path in argument_indices if (path / "study.json").exists()]
    listed = {run.folder.resolve() for study in studies for arm in study.arms for run in arm.runs}
    standalone = [
        p for p in argument_indices if not (p / "study.json").exists() and p.resolve() not in listed
    ]
    arms = [
        replace(arm, name=f"{study.name}: {arm.name}") if len(studies) > 1 else arm
        for study in studies
        for arm in study.arms
    ]
    sweep_arms = _group_sweep([RunRecord.from_directory(path) for path in standalone])
    arms += sorted(
        sweep_arms,
        key=lambda arm: (argument_indices[arm.runs[0].folder], _get_natural_sort_key(arm.name)),
    )
    arms = _deduplicate_names([subset for arm in arms for subset in _split_replicates(arm)])
    _copy_source_times([run for arm in arms for run in arm.finished])
    if len(studies) == 1 and not standalone:
        return replace(studies[0], arms=arms)
    metrics = {study.metric for study in studies}
    return StudyResults(arms, metric=metrics.pop() if len(metrics) == 1 else None)


def format_label(settings: dict[str, str]) -> str:
    return " ".join(v if k in ("arch", "method") else f"{k}={v}" for k, v in settings.items())


def group_families(arms: Iterable[Arm], free_keys: Iterable[str]) -> list[tuple[str, list[Arm]]]:
    """Return labelled groups of the `arms` that differ only in `free_keys`."""

    def format_fixed_settings(arm: Arm) -> str:
        return format_label(
            {k: v for k, v in sorted(arm.settings.items()) if not has_key_prefix(k, free_keys)}
        )

    return [
        (format_fixed_settings(family[0]) or "all arms", family)
        for family in group_by(arms, format_fixed_settings)
    ]


def _copy_source_times(runs: list[RunRecord]) -> None:
    """Copy to each source run the serving times that were measured while compressing it.

    The source's own times are kept if they have the same benchmark settings, or more common ones.
    """
    timed = {run: run.get_setup() for run in runs if "serving.latency_ms" in run.result}
    setup_counts = Counter(timed.values())
    by_id = {run.id: run for run in runs}
    prefix = "serving.source."
    compressed = [
        run for run in timed if f"{prefix}latency_ms" in run.result and run.source_id in by_id
    ]
    for group in group_by(compressed, lambda run: run.source_id):
        source = by_id[group[0].source_id]
        group.sort(key=lambda run: run.get_number(f"{prefix}other_cores") or 0)
        best = max(
            group, key=lambda run: (setup_counts[run.get_setup(prefix)], run.get_setup(prefix))
        )
        if source not in timed or (
            best.get_setup(prefix) != timed[source]
            and setup_counts[best.get_setup(prefix)] >= setup_counts[timed[source]]
        ):
            times = {k: v for k, v in best.result.items() if k.startswith(prefix)}
            source.result.update({k.replace(prefix, "serving."): v for k, v in times.items()})


def _get_natural_sort_key(name: str) -> list[str | float]:
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", name)
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def _walk_directories(directory: Path, visited: set[Path]) -> Iterator[Path]:
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    try:
        children = {child.name: child for child in directory.iterdir()}
    except OSError as error:
        raise InvalidInputError(f"{directory} cannot be read: {error.strerror}.") from error
    if any(children.keys() >= markers for markers in MARKER_FILES):
        yield directory
        return
    for name in sorted(children):
        if not name.startswith(".") and path_exists(children[name]) and children[name].is_dir():
            yield from _walk_directories(children[name], visited)


def _read_study(directory: Path) -> StudyResults:
    def read_run(path: str, seed: object = None, **earlier_stages: Sequence[str]) -> RunRecord:
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise ValueError(f"the run {path!r} lies outside the study")
        if any(path_exists(directory / path / file) for file in ("result.json", "test.parquet")):
            return RunRecord.from_directory(directory / path)
        for stage, parent in (
            (k, read_run(p)) for k, paths in earlier_stages.items() for p in paths
        ):
            if parent.status in ("failed", "diverged"):
                message = f"In {stage}: {parent.result.get('message')}"
                return RunRecord(
                    parent.folder, sanitize_text(seed), parent.status, result={"message": message}
                )
        return RunRecord(directory / path, sanitize_text(seed), "missing")

    try:
        manifest = json.loads((directory / "study.json").read_bytes())
        if manifest["format"] != 1:
            raise ValueError(
                f"it has format {manifest['format']!r}, and this archlab reads format 1"
            )
        overrides = [
            dict(sanitize_text(text).lstrip("+").partition("=")[::2] for text in arm["overrides"])
            for arm in manifest["arms"]
        ]
        varied = _list_varied_keys(overrides)
        arms = [
            Arm(
                name=sanitize_text(arm["name"]),
                runs=[read_run(entry.pop("run"), **entry) for entry in arm["runs"]],
                settings={key: arm_overrides[key] for key in varied if key in arm_overrides},
                notes=[sanitize_text(note) for note in arm["notes"]],
                lr=None if arm["lr"] is None else float(arm["lr"]),
                tuning=[(float(entry["lr"]), read_run(entry["run"])) for entry in arm["tuning"]],
            )
            for arm, arm_overrides in zip(manifest["arms"], overrides, strict=True)
        ]
        match = {key: sanitize_text(value) for key, value in manifest["match"].items() if value}
        question, metric = (
            sanitize_text(manifest[key] or "") or None for key in ("question", "metric")
        )
        return StudyResults(arms, sanitize_text(manifest["name"]), question, metric, match)
    except InvalidInputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InvalidInputError(
            f"{directory / 'study.json'} is damaged or not archlab's: {cause}. "
            "Run the study again to rewrite it."
        ) from error


def _list_varied_keys(configs: Sequence[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({config.get(key) for config in configs}) > 1]


def _group_sweep(runs: list[RunRecord]) -> list[Arm]:
    """Group the `runs` that differ only in their seed into arms, named after the keys that vary."""
    _normalize_configs(runs)
    keys = [
        key for key in _list_varied_keys([run.config for run in runs]) if key not in ("seed", "out")
    ]
    # An execution key distinguishes arms only if otherwise identical runs differ in it.
    training_keys = [key for key in keys if not is_execution_key(key)]
    duplicates = group_by(runs, lambda run: (run.seed, *map(run.config.get, training_keys)))
    execution_keys = {
        key for group in duplicates for key in _list_varied_keys([run.config for run in group])
    }
    keys = [key for key in keys if key in training_keys or key in execution_keys]
    pools = group_by(runs, lambda run: tuple(map(run.config.get, keys)))
    configs = [pool[0].config for pool in pools]
    # A long list.
    name_keys = [key for key in _select_independent_keys(keys, configs) if key != "model.pruned"]
    settings = [{key: config[key] for key in name_keys if key in config} for config in configs]
    return [
        Arm(_format_name(arm_settings, pool[0].config), pool, arm_settings, lr=pool[0].lr)
        for pool, arm_settings in zip(pools, settings, strict=True)
    ]


def _normalize_configs(runs: list[RunRecord]) -> None:
    """Give equal values one text, and equal data or weights one path, in the configs of `runs`."""
    for key in _list_varied_keys([run.config for run in runs]):
        hash_key = CONTENT_HASHES.get(key)
        canonical: dict[object, str] = {}
        for run in (run for run in runs if key in run.config):
            value = run.result.get(hash_key) if hash_key and run.config[key] != "null" else None
            run.config[key] = canonical.setdefault(
                str(value or parse_value(run.config[key])), run.config[key]
            )


def _format_name(settings: dict[str, str], config: dict[str, str]) -> str:
    """Return an arm's name. A compressed arm has its source's name, followed by its method."""
    method = {"method": config["method"]} if "method" in config else {}
    method |= {key: value for key, value in settings.items() if has_key_prefix(key, ["method"])}
    training_settings = {key: value for key, value in settings.items() if key not in method}
    name = format_label(training_settings) or config.get("arch", "run")
    return f"{name} {format_label(method)}".strip()


def _select_independent_keys(keys: list[str], configs: list[dict[str, str]]) -> list[str]:
    """Return the `keys` whose values are not determined by a config group's option."""

    def is_determined_by(key: str, group: str) -> bool:
        options = group_by(configs, lambda config: config.get(group))
        return all(len({config.get(key) for config in option}) == 1 for option in options)

    selected: list[str] = []
    for key in sorted(
        keys, key=lambda key: (key != "data", key != "arch", key != "preset", "." in key)
    ):
        # A data set also sets keys of other groups, such as the training budget and tokenizer.
        parent_groups = {
            key.partition(".")[0],
            "data",
            *["preset"] * has_key_prefix(key, PRESET_SECTIONS),
        } & {*selected}
        if has_key_prefix(key, ["method"]):
            parent_groups -= {"data"}
        if key == "arch" or not any(
            is_determined_by(key, parent_group) for parent_group in parent_groups
        ):
            selected.append(key)
    return selected


def _split_replicates(arm: Arm) -> list[Arm]:
    """Split `arm` so that each part has only replicates of one experiment, with distinct seeds."""

    def describe_change(a: RunRecord, b: RunRecord) -> str | None:
        return "data" if a.get_hashes("data") != b.get_hashes("data") else a.describe_code_change(b)

    def are_replicates(a: RunRecord, b: RunRecord) -> bool:
        """Require distinct seeds, and equal weights wherever `a` and `b` name the same path."""
        return a.seed != b.seed and all(
            a.result.get(weights) == b.result.get(weights) or a.config.get(k) != b.config.get(k)
            for k, weights in (("init", "identity.init"), ("distill.teacher", "identity.teacher"))
        )

    pools: list[list[RunRecord]] = []
    for run in arm.finished:
        for pool in pools:
            is_replicate = all(are_replicates(run, other) for other in pool)
            if is_replicate and not describe_change(pool[0], run):
                pool.append(run)
                break
        else:
            pools.append([run])
    if len(pools) < 2:
        return [arm]
    pools[0] += [run for run in arm.runs if run.state != "finished"]
    parts = []
    for number, pool in enumerate(pools, 1):
        cause = "repeat a seed"
        if changes := [c for other in pools[1:] if (c := describe_change(pools[0][0], other[0]))]:
            cause = f"differ in {changes[0]}"
        elif len({p[0].result.get("identity.init") for p in pools}) > 1:
            cause = "start from different weights"
        elif len({p[0].result.get("identity.teacher") for p in pools}) > 1:
            cause = "have different teachers"
        note = f"Runs with this config {cause}, so they are not pooled. These are "
        note += ", ".join(sanitize_text(run.folder) for run in pool) + "."
        settings = {**arm.settings, "copy": str(number)}
        parts.append(replace(arm, runs=pool, settings=settings, notes=[*arm.notes, note]))
    return parts


def _deduplicate_names(arms: list[Arm]) -> list[Arm]:
    names = [arm.name[:MAX_NAME_LENGTH] for arm in arms]
    totals, occurrences = Counter(names), Counter[str]()
    renamed = []
    for arm, name in zip(arms, names, strict=True):
        occurrences[name] += 1
        renamed.append(
            replace(arm, name=f"{name} ({occurrences[name]})" if totals[name] > 1 else name)
        )
    return renamed
