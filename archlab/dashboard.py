"""Build a study's ablation dashboard in Weights & Biases.

  python -m archlab.dashboard study=DIR entity=NAME

study=DIR     the directory of a study that was run with logger=wandb
entity=NAME   the user or team that owns its runs
project=NAME  their project; by default archlab
dry_run=true  print the dashboard as JSON, and send nothing
"""

import sys
from pathlib import Path

from archlab.cli import command, extract_options, parse_flag
from archlab.errors import ExecutionError, InvalidInputError, suggest_match

OPTIONS = ("study", "entity", "project", "dry_run")


@command
def main() -> None:
    options, unknown_arguments = extract_options(sys.argv[1:], *OPTIONS)
    for argument in unknown_arguments:
        raise InvalidInputError(
            f"{argument} is not an option. {suggest_match(argument.partition('=')[0], OPTIONS)}"
        )
    if not options.get("study") or not options.get("entity"):
        raise InvalidInputError("Give study=DIR and entity=NAME. See --help.")

    from archlab.studies.workspace import build_workspace
    from archlab.training.wandb import is_logged_in

    view = build_workspace(
        Path(options["study"]).expanduser(), options["entity"], options.get("project", "archlab")
    )
    if parse_flag(options, "dry_run"):
        print(view._to_model().spec.model_dump_json(by_alias=True, exclude_none=True, indent=2))
        return
    if not is_logged_in():
        raise InvalidInputError(
            "W&B is offline or has no key. Run `wandb login`, or add dry_run=true."
        )
    try:
        print(view.save().url)
    except Exception as error:  # wandb has no more specific exception type
        raise ExecutionError(f"W&B did not save the dashboard: {error}") from error


if __name__ == "__main__":
    main()
