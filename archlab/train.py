"""Train a model, then decode and score the test split.

    python -m archlab.train arch=prefix data=multi30k optim.lr=0.005
    python -m archlab.train -m arch=enc-dec,decoder-only,prefix seed=0,1,2

The same command again resumes an unfinished run, and skips a finished one.

  -m, --multirun    sweep over every combination of the comma-separated values
  --cfg job         print the config, with every key, and stop
  --config-dir DIR  look for further options in DIR/GROUP/OPTION.yaml
  out=DIR           the run's directory, or the parent directory of a sweep's runs
  resume=DIR        continue a run with its stored config; add execution keys or moved data paths,
                    and trust=true if that config names your own code, Slurm or W&B

Groups and their options:
{groups}
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from archlab.cli import command, extract_options, parse_flag
from archlab.config.arguments import expand_sweep, split_config_directories
from archlab.config.composition import Config, compose
from archlab.errors import ExecutionError, InvalidInputError
from archlab.runtime.snapshot import use_snapshot

if TYPE_CHECKING:
    from archlab.launch.launcher import Launcher
    from archlab.training.job import Job

CONFIG_FLAGS = {"-c", "--cfg", "--cfg=job"}


@command
def main() -> None:
    directories, arguments = split_config_directories(sys.argv[1:])
    flags = {argument for argument in arguments if argument.startswith("-") or argument == "job"}
    if unknown_flags := flags - {
        "-m",
        "--multirun",
        "-c",
        "--cfg",
        "--cfg=job",
        "job",
        "--resolve",
    }:
        raise InvalidInputError(f"{unknown_flags.pop()} is not a flag of this command. See --help.")
    overrides = [argument for argument in arguments if argument not in flags]
    is_sweep = bool(flags & {"-m", "--multirun"})
    options, other_overrides = extract_options(overrides, "resume", "trust")
    if "resume" in options:
        if is_sweep:
            raise InvalidInputError(
                "resume= continues one run. To continue a sweep, repeat its command."
            )
        return resume_run(
            options, other_overrides, directories, print_only=bool(flags & CONFIG_FLAGS)
        )
    jobs = expand_sweep(overrides) if is_sweep else [(overrides, [])]
    configs = [compose(job, directories) for job, _ in jobs]
    if flags & CONFIG_FLAGS:
        print_configs(configs)
    elif is_sweep:
        train_sweep(configs, jobs, directories)
    else:
        train_one(configs[0], overrides, directories)


def print_configs(configs: list[Config]) -> None:
    print(yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True), end="")


def resume_run(
    options: dict[str, str], overrides: list[str], directories: list[Path], print_only: bool
) -> None:
    from archlab.launch.stored import read_resumed_config
    from archlab.training.job import Job

    if not options["resume"]:
        raise InvalidInputError("Name the run's directory: resume=DIR.")
    directory = Path(options["resume"]).expanduser()
    config = read_resumed_config(directory, overrides, directories, parse_flag(options, "trust"))
    if print_only:
        return print_configs([config])
    run_job(launcher_of(config), Job(config, directory, config["choices"]["arch"]))


def launcher_of(config: Config) -> "Launcher":
    """Return the launcher of `config`, or `ExternalLauncher` under `torchrun` or `srun`."""
    from archlab.config.instantiation import build_factory
    from archlab.launch.external import ExternalLauncher
    from archlab.launch.launcher import Launcher
    from archlab.runtime import distributed

    return (
        ExternalLauncher()
        if distributed.is_launched()
        else build_factory(config, "launcher", Launcher)()
    )


@use_snapshot()
def train_one(config: Config, overrides: list[str], directories: list[Path]) -> None:
    from archlab.launch import sweep

    run_job(launcher_of(config), sweep.build_single_job(config, overrides, directories))


def run_job(launcher: "Launcher", job: "Job") -> None:
    from archlab.runtime import distributed

    launcher.run_single_job(job)
    if distributed.get_rank() == 0:
        from archlab.studies.reports.reporting import print_table

        print_table([job.directory])
        print(f"The run is in {job.directory}")
    distributed.destroy_process_group()


def train_sweep(
    configs: list[Config], overrides: list[tuple[list[str], list[str]]], directories: list[Path]
) -> None:
    from archlab.launch import sweep
    from archlab.launch.launcher import print_on_rank_zero
    from archlab.runtime import distributed
    from archlab.studies.reports.reporting import print_table

    launcher = launcher_of(configs[0])
    jobs, failures = sweep.build_sweep_jobs(configs, overrides, directories)
    if not jobs:
        raise InvalidInputError(next(iter(failures.values())))
    arm_count = len(jobs) + len(failures)
    for name, message in failures.items():
        print_on_rank_zero(f"{name}: refused. {message}")
    failed = launcher(jobs)
    is_rank_zero = distributed.get_rank() == 0
    distributed.destroy_process_group()
    if not is_rank_zero:  # if this rank failed now, torchrun would kill rank 0 before it reports
        return
    failures |= {job.name: failed[job.directory] for job in jobs if job.directory in failed}
    if any(job.directory not in failed for job in jobs):
        print_table(
            [j.directory for j in jobs if j.directory not in failed or sweep.is_unfinished(j)]
        )
    if failures:
        lines = "".join(f"\n  {name}: {message}" for name, message in failures.items())
        raise ExecutionError(f"{len(failures)} of {arm_count} arms did not finish:{lines}")


if __name__ == "__main__":
    main()
