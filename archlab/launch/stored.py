"""Configs that come from stored runs: `resume=DIR`, and defaults that have changed since."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from archlab.config.arguments import parse_override
from archlab.config.composition import (
    Config,
    compose_with_hydra,
    flatten_config,
    has_key_prefix,
    is_execution_key,
    list_group_options,
)
from archlab.config.instantiation import check_trusted_targets
from archlab.errors import InvalidInputError
from archlab.inference.predictor import wrap_directory_errors
from archlab.launch.launcher import print_on_rank_zero
from archlab.runs.defaults import StoredDefaults, StoredRun, list_explicit_keys, set_key
from archlab.runs.provenance import read_provenance
from archlab.runs.settings import LOCATIONS, get_settings
from archlab.runs.storage import read_config
from archlab.training.identity import read_flat_config
from archlab.version import __version__

# Options that neither use the network nor run a command, and so are safe in a stored config.
LOCAL_OPTIONS = {"logger": ("csv", "tensorboard"), "launcher": ("local",)}


def read_stored_runs(directories: Iterable[Path], other_releases: bool = False) -> list[StoredRun]:
    """Read the runs that recorded their explicit keys; optionally only those of other releases."""
    runs = []
    for directory in sorted(directories):
        provenance = read_provenance(directory)
        if provenance is None or provenance.explicit_keys is None:
            continue
        if not other_releases or provenance.versions.get("archlab") != __version__:
            with suppress(InvalidInputError):
                settings = read_flat_config(directory)[1]
                runs.append(StoredRun(settings, frozenset(provenance.explicit_keys)))
    return runs


def keep_stored_defaults(
    configs: Sequence[Config],
    overrides: Sequence[Sequence[str]],
    directories: Sequence[Path],
    is_sweep: bool,
) -> list[tuple[Config, list[str]]]:
    """Return each job's config under the defaults of its `out` directory, and its explicit keys.

    Without `out`, an edit of conf/ selects another run, and only an upgrade keeps the defaults.
    """
    output_directories = {
        Path(str(config["out"])).expanduser() for config in configs if config["out"] is not None
    }
    children = [child for out in output_directories for child in out.glob("*/")] if is_sweep else []
    runs = read_stored_runs(
        [*output_directories, *children] or Path("runs").glob("*/"),
        other_releases=not output_directories,
    )
    defaults, jobs = StoredDefaults(runs), []
    for config, job_overrides in zip(configs, overrides, strict=True):
        keys = [parse_override(override).key_or_group for override in job_overrides]
        jobs.append((config, list_explicit_keys(config, keys, directories)))
        defaults.restore_config(*jobs[-1])
    report_kept_defaults(defaults, "The sweep" if is_sweep else "The run")
    return [(defaults.restore_config(config, keys), keys) for config, keys in jobs]


def report_kept_defaults(defaults: StoredDefaults, subject: str) -> None:
    if defaults.changes:
        print_on_rank_zero(
            f"{subject} keeps the stored defaults that it was created under: "
            f"{defaults.describe_changes()}. For the present defaults, choose another out=."
        )


def read_resumed_config(
    directory: Path, overrides: Sequence[str], config_directories: Sequence[Path], trust: bool
) -> Config:
    """Return the stored config of the run in `directory`, with execution keys and paths changed."""
    config, options = read_config(directory), list_group_options(config_directories)
    with wrap_directory_errors(directory):
        settings = get_settings(config)
        config["distill"]["trust"] = trust
        if not trust:
            check_stored_config(config, {parse_override(text).key_or_group for text in overrides})
        for override in sorted(
            map(parse_override, overrides), key=lambda o: o.key_or_group not in options
        ):
            key = override.key_or_group
            if override.is_sweep_override():
                raise InvalidInputError(f"{override.input_line} lists several values. Give one.")
            if key in options and is_execution_key(key):
                composed = compose_with_hydra([str(override.input_line)], config_directories)
                retained = {
                    k: v for k, v in config[key].items() if not is_execution_key(f"{key}.{k}")
                }
                config[key], config["choices"][key] = (
                    composed[key] | retained,
                    composed["choices"][key],
                )
            elif key == "out":
                raise InvalidInputError(
                    "resume= continues a run in its own directory. Remove out=."
                )
            elif is_execution_key(key) or key in LOCATIONS:
                set_key(config, key, override.value())
            elif override.value() != settings.get(f"choices.{key}", settings.get(key, override)):
                raise InvalidInputError(
                    f"{override.input_line} would change the run. With resume=, set only "
                    "execution keys such as trainer.devices, and paths such as data.train."
                )
    return config | {"out": str(directory)}


def check_stored_config(config: Config, overridden: set[str]) -> None:
    """Raise if `config` would import code, send data or run commands without user consent."""
    sections = {
        key.partition(".")[0] for key in flatten_config(config) if key.endswith("._target_")
    }
    check_trusted_targets(
        config,
        sorted(s for s in sections if not has_key_prefix(s, overridden & {*LOCAL_OPTIONS})),
        "trust=true",
    )
    for group, names in LOCAL_OPTIONS.items():
        targets = [compose_with_hydra([f"{group}={name}"])[group]["_target_"] for name in names]
        if group not in overridden and config[group]["_target_"] not in targets:
            raise InvalidInputError(
                f"It has {group}={config['choices'][group]}, which uses another machine. Add "
                f"trust=true to use its stored keys, or choose again, as in {group}={names[0]}."
            )
