"""Match arms to one budget, tune each, repeat them over seeds, and report.

    python -m archlab.study study=quickstart out=runs/quickstart
    python -m archlab.study study=mine.yaml launcher=slurm dry_run=true

The same command again resumes, and trains only the arms and seeds that are new.

  study=NAME|FILE   a YAML file, or a study that archlab ships
  out=DIR           the study's directory; by default runs/NAME
  seeds=N|[A,B]     how many seeds, or which, in place of the file's
  timed=true|false  whether to end by timing each run; by default, if the study compresses
  dry_run=true      print the plan and the estimated time, and stop
  --config-dir DIR  look for further options in DIR/GROUP/, and for studies in DIR/study/
  KEY=VALUE         any override of archlab.train, for every arm

Shipped studies: {studies}

Groups and their options:
{groups}
"""

import sys
from pathlib import Path

from archlab.cli import command, extract_options, parse_flag
from archlab.config.arguments import split_config_directories
from archlab.errors import InvalidInputError
from archlab.train import launcher_of


@command
def main() -> None:
    from archlab.studies.planning import spec
    from archlab.studies.planning.overrides import get_override_key

    directories, arguments = split_config_directories(sys.argv[1:])
    options, overrides = extract_options(arguments, "study", "out", "seeds", "timed", "dry_run")
    for argument in overrides:
        if argument.startswith("-") or get_override_key(argument).partition(".")[0] in spec.KEYS:
            raise InvalidInputError(f"{argument} is not an argument of this command. See --help.")
    dry_run = parse_flag(options, "dry_run")
    path = spec.locate_study(options.get("study"), directories)
    study_spec = spec.read(path, overrides, options.get("seeds"), options.get("timed"))

    from archlab.studies.planning.study import Study

    output_directory = Path(
        options.get("out") or Path("runs", Path(study_spec.name).name)
    ).expanduser()
    study = Study(study_spec, output_directory, directories, launcher_of)
    study.show_preview() if dry_run else study.run()


if __name__ == "__main__":
    main()
