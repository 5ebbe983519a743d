"""Score a finished run, on its own data or on other data. Prints the scores as JSON.

  python -m archlab.evaluate run=DIR decode=beam
  python -m archlab.evaluate run=DIR data=parallel data.test=news data.source=en data.target=de
  python -m archlab.evaluate run=hf:distilbert/distilgpt2 data=multi30k prompt.shots=5

run=DIR           a finished run's directory, which is not modified, an export's, or hf:NAME
split=NAME        test (the default) or val
out=DIR           also write scores.json, test.hyp and test.parquet there
data=, objective=, decode=, attention=, seed=   and their keys, as for training
device=NAME       auto, cpu or gpu
provider=NAME     for ONNX graphs: cpu, cuda or tensorrt
trust=true        let the run's config name code outside archlab

Any of these turns each row into a prompt:
prompt.template="Q: {source}\\nA: {target}"   with prompt.instruction= and prompt.separator=
prompt.shots=N    solved examples before the question, drawn from data.train by seed= (0)
prompt.stop=TEXT  where a generated answer ends; a line break by default
prompt.choices=[no,yes]   rank these instead of generating; or prompt.columns=[a,b], per row
prompt.labels=[0,1]       the target label of each choice, if it differs from the choice's text
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from archlab.cli import check_argument_keys, command, extract_options, parse_flag
from archlab.config.composition import DECODING_KEYS, apply_overrides, format_unknown_key
from archlab.errors import InvalidInputError
from archlab.evaluation.prompting.prompt import Prompt
from archlab.runs.outputs import OutputDirectory

KEYS = "run", "split", "out", "device", "provider", "trust"
DATA_SECTIONS = "data", "objective"
OUTPUT_FILES = "test.parquet", "test.hyp", "scores.json"


@command
def main() -> None:
    options, overrides = extract_options(sys.argv[1:], *KEYS)
    prompt_options, overrides = extract_options(overrides, *Prompt.list_keys())
    if unknown_overrides := [override for override in overrides if override.startswith("prompt")]:
        raise InvalidInputError(
            format_unknown_key(unknown_overrides[0].partition("=")[0], Prompt.list_keys())
        )
    check_argument_keys(overrides, *KEYS, *DATA_SECTIONS, *DECODING_KEYS)
    split_name, trust = options.get("split", "test"), parse_flag(options, "trust")
    prompt = Prompt.from_overrides(prompt_options) if prompt_options else None
    if prompt and extract_options((o.lstrip("+") for o in overrides), "data.subset")[0]:
        raise InvalidInputError("data.subset would be ignored: shots come from all of data.train.")
    if "run" not in options:
        raise InvalidInputError("Name the run's directory: run=DIR. See --help.")
    if split_name not in ("val", "test"):
        raise InvalidInputError(f"split={split_name} must be val or test.")
    split_paths = extract_options((o.lstrip("+") for o in overrides), "data.val", "data.test")[0]
    if split_paths and f"data.{split_name}" not in split_paths:
        raise InvalidInputError(
            f"{min(split_paths)} would be ignored: only the {split_name} split is scored. "
            f"Set data.{split_name}, or split={min(split_paths).removeprefix('data.')}."
        )
    data_overrides = [
        override for override in overrides if override.lstrip("+").startswith(DATA_SECTIONS)
    ]
    run_directory = None if options["run"].startswith("hf:") else Path(options["run"]).expanduser()
    if run_directory is None and not extract_options(data_overrides, "data")[0]:
        raise InvalidInputError(f"{options['run']} has no data of its own. Add data=OPTION.")
    output_directory = Path(options["out"]).expanduser() if "out" in options else None
    if output_directory and (output_directory / "result.json").exists():
        raise InvalidInputError(
            f"out={output_directory} is a run's directory. "
            "Choose another, so that its scores are not overwritten."
        )
    if output_directory:
        OutputDirectory(output_directory, "evaluation").check_files(OUTPUT_FILES)
    from archlab import load
    from archlab.config.instantiation import check_trusted_targets
    from archlab.evaluation.rescoring import (
        check_evaluation_data,
        evaluate_with_prompt,
        evaluate_without_prompt,
        prepare_evaluation_split,
    )
    from archlab.inference.predictor import wrap_directory_errors
    from archlab.runtime import hardware

    hardware.keep_freed_memory()
    load_overrides = [override for override in overrides if override not in data_overrides]
    load_overrides = ["seed=0"] * bool(prompt) + load_overrides  # all runs get the same shots
    device = options.get("device", "auto")
    predictor = load(
        options["run"],
        *load_overrides,
        device=device,
        trust=trust,
        provider=options.get("provider"),
    )
    if run_directory and not trust:
        with wrap_directory_errors(run_directory):
            check_trusted_targets(predictor.config, DATA_SECTIONS)
    config = apply_overrides(
        predictor.config, data_overrides + ["objective=seq2seq"] * bool(prompt), DATA_SECTIONS
    )
    split = prepare_evaluation_split(predictor, config, split_name, prompt is not None)
    if run_directory:
        check_evaluation_data(
            run_directory, predictor.config, config, split, split_name, bool(data_overrides)
        )
    if run_directory and getattr(split, "score", None) == "probe":  # fitted on train, tuned on val
        overrides_data = any(override.lstrip("+").startswith("data") for override in data_overrides)
        for other_name in sorted({"train", "val"} - {split_name}):
            other_split = prepare_evaluation_split(predictor, config, other_name, False)
            check_evaluation_data(
                run_directory, predictor.config, config, other_split, other_name, overrides_data
            )
    evaluation = (
        evaluate_with_prompt(predictor, config, split, split_name, prompt)
        if prompt
        else evaluate_without_prompt(predictor, config, split, split_name)
    )
    metadata: dict[str, Any] = {
        "examples": len(evaluation),
        "skipped": split.skipped,
        "notes": split.notes,
    }
    if prompt:  # the split's notes concern references, which ranking does not use
        metadata["notes"] = [] if prompt.has_choices else split.notes
        metadata["prompt"] = asdict(prompt) | {"seed": config["seed"]}
    text = json.dumps(evaluation.scores | metadata | {"decode": evaluation.decode}, indent=2) + "\n"
    if output_directory:
        files = evaluation.serialize() | {"scores.json": text.encode()}
        OutputDirectory(output_directory, "evaluation").write_files(files)
    print(text, end="")


if __name__ == "__main__":
    main()
