"""Building the jobs of a command line, each with its own run directory."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from archlab.config.arguments import parse_override
from archlab.config.composition import (
    Config,
    compose,
    flatten_config,
    is_execution_key,
    select_result_keys,
)
from archlab.errors import InvalidInputError
from archlab.launch.stored import keep_stored_defaults
from archlab.runs.settings import hash_json, normalize_value
from archlab.training.directories import format_labels, is_matching_run, locate_directory
from archlab.training.identity import hash_inputs, read_existing_result
from archlab.training.job import Job
from archlab.training.recipe import Recipe


def build_single_job(config: Config, overrides: Sequence[str], directories: Sequence[Path]) -> Job:
    [(config, explicit_keys)] = keep_stored_defaults([config], [overrides], directories, False)
    if config["out"] is None:
        run_directory = locate_run(Path("runs"), config, overrides, directories, {})
    else:
        run_directory = Path(str(config["out"])).expanduser()
    return Job(config, run_directory, config["choices"]["arch"], explicit_keys=explicit_keys)


def build_sweep_jobs(
    configs: Sequence[Config],
    overrides: Sequence[tuple[list[str], list[str]]],
    directories: Sequence[Path],
) -> tuple[list[Job], dict[str, str]]:
    """Return the sweep's jobs, and the error message of each rejected arm by name.

    An arm gets the same directory as it would outside a sweep, unless arms differ in execution
    keys. `out` is the parent directory, or each arm's run directory if it is distinct for every
    arm.
    """
    if any(config["launcher"] != configs[0]["launcher"] for config in configs):
        raise InvalidInputError("A sweep has one launcher, so launcher keys cannot be swept.")
    flat_configs = [flatten_config(config) for config in configs]
    varying_keys = {
        k
        for flat_config in flat_configs
        for k in {*flat_config, *flat_configs[0]}
        if flat_config.get(k) != flat_configs[0].get(k)
    }
    has_distinct_outputs = len({str(config["out"]) for config in configs}) == len(configs) > 1
    group = f"sweep-{hash_json(str(flat_configs))}"
    jobs, rejected = {}, {}
    restored = keep_stored_defaults(
        configs, [job_overrides for job_overrides, _ in overrides], directories, True
    )
    for (config, explicit_keys), flat_config, (job_overrides, swept_overrides) in zip(
        restored, flat_configs, overrides, strict=True
    ):
        name = " ".join(swept_overrides) or config["choices"]["arch"]
        execution = {
            key: value
            for key, value in flat_config.items()
            if key in varying_keys - {"out"} and is_execution_key(key)
        }
        run_directory = Path("runs" if config["out"] is None else str(config["out"])).expanduser()
        try:
            if has_distinct_outputs:
                Recipe(config)
            else:
                run_directory = locate_run(
                    run_directory, config, job_overrides, directories, execution
                )
        except InvalidInputError as error:
            rejected[name] = str(error)
            continue
        jobs[run_directory] = Job(config, run_directory, name, group, explicit_keys)
    return list(jobs.values()), rejected


def is_unfinished(job: Job) -> bool:
    """Return whether `job` started but did not finish; False if its directory has another run."""
    with suppress(InvalidInputError):
        result = read_existing_result(job, Recipe(job.config))
        return result is not None and result["status"] != "finished"
    return False


def locate_run(
    parent: Path,
    config: Config,
    overrides: Sequence[str],
    directories: Sequence[Path],
    execution: dict[str, Any],
) -> Path:
    """Return the directory in `parent` that contains this run, or else a new one.

    A new name lists every non-default setting, as in `prefix_scan_seed-0_lr-0.005_HASH`. The flat
    keys in `execution` distinguish it from arms that differ in nothing else.
    """
    recipe, choices = Recipe(config), config["choices"]
    base_keys = *choices, "init", "hydra.searchpath"  # each sets defaults for other keys
    options = [o for o in overrides if parse_override(o).key_or_group in base_keys]
    defaults = compose_cached(tuple(options), tuple(directories))
    base_config = compose_cached(
        tuple(o for o in options if o.startswith(("init=", "preset="))), tuple(directories)
    )
    defaults = flatten_config(defaults | {"init": None, "choices": base_config["choices"]})
    defaults["choices.preset"] = choices["preset"] if config["init"] else None
    settings = normalize_value(select_result_keys(config)) | execution
    keys = {key for key, value in settings.items() if key not in defaults or value != defaults[key]}
    keys -= {"choices.arch", "choices.data", "seed"}
    labels = [
        f"{key.rpartition('.')[2]}-{str(settings[key]).rstrip('/').rpartition('/')[2]}"
        for key in ["seed", *sorted(keys, key=lambda k: (not k.startswith("choices."), k))]
    ]
    labels = [choices["arch"], choices["data"], *labels]
    return locate_directory(
        parent / format_labels(labels),
        format_labels(labels[:3]),
        [hash_inputs(recipe), execution],
        lambda directory: is_matching_run(directory, recipe, execution),
    )


compose_cached = functools.cache(compose)
