"""Quantise or prune a finished run into a new run directory, scored on the same data.

  python -m archlab.compress run=DIR method=int8 out=DIR

The same command again resumes an unfinished directory, and skips a finished one.

run=DIR           a finished run's directory, which is not modified
method=OPTION     {methods}; and any method.KEY of its file in conf/method/
out=DIR           the new run's directory
timed=false       do not time the new model and its source; archlab.speed can do so later
data.test=PATH    where the run's data is, if it has moved; also data.val and data.train
device=NAME       auto, cpu or gpu
trust=true        let the run's config name code outside archlab
--config-dir DIR  look for further methods in DIR/method/
"""

import sys
from pathlib import Path

from archlab.cli import (
    check_argument_keys,
    command,
    extract_options,
    parse_flag,
    split_data_overrides,
)
from archlab.config.arguments import split_config_directories
from archlab.errors import InvalidInputError

KEYS = "run", "out", "timed", "device", "trust"


@command
def main() -> None:
    directories, arguments = split_config_directories(sys.argv[1:])
    options, overrides = extract_options(arguments, *KEYS)
    data_overrides, overrides = split_data_overrides(overrides)
    check_argument_keys(overrides, *KEYS, "method")
    if not options.get("run") or not options.get("out"):
        raise InvalidInputError("Give run=DIR, method=NAME and out=DIR. See --help.")
    source_directory, output_directory = (Path(options[key]).expanduser() for key in ("run", "out"))
    timed, trust = parse_flag({"timed": "true"} | options, "timed"), parse_flag(options, "trust")

    from archlab.deploy.choice import MethodSpec
    from archlab.deploy.compression import compress
    from archlab.deploy.method import SourceRun
    from archlab.runtime import hardware
    from archlab.studies.reports.reporting import print_serving_table

    hardware.keep_freed_memory()
    original = SourceRun(source_directory, options.get("device", "auto"), trust, data_overrides)
    compress(original, MethodSpec.from_overrides(overrides, directories), output_directory, timed)
    print_serving_table([source_directory, output_directory])
    print(f"The run is in {output_directory}")


if __name__ == "__main__":
    main()
