"""Validate a run before training it: its data, masks, leaks, learning and cost.

    python -m archlab.check data=multi30k arch=prefix size=small
    python -m archlab.check --config-dir conf position=mine

Takes the overrides of archlab.train, and writes nothing. Exits with 1 if the model leaks,
cannot overfit one batch, or miscounts its FLOPs.

  --config-dir DIR  look for further options in DIR/GROUP/OPTION.yaml

Groups and their options:
{groups}
"""

import sys

from archlab.cli import command
from archlab.config.arguments import split_config_directories
from archlab.config.composition import compose


@command
def main() -> None:
    directories, overrides = split_config_directories(sys.argv[1:])
    config = compose(overrides, directories)

    from archlab.studies.checks.preflight import run_checks

    run_checks(config)


if __name__ == "__main__":
    main()
