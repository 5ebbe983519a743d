"""Apply a compression method to a finished run, and write a new, re-evaluated run directory."""

import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from archlab import build
from archlab.config.composition import flatten_config
from archlab.config.instantiation import check_trusted_targets
from archlab.data.split import Split
from archlab.deploy import serving
from archlab.deploy.choice import MethodSpec
from archlab.deploy.identity import (
    build_initial_result,
    read_compressed_result,
    record_verification,
    write_provenance,
)
from archlab.deploy.method import Compressed, SourceRun
from archlab.errors import ExecutionError, InvalidInputError
from archlab.evaluation import scoring
from archlab.inference.loading import load
from archlab.inference.predictor import wrap_directory_errors
from archlab.model.weights import count_parameters
from archlab.pretrained.run import COST_KEYS
from archlab.runs.sources import get_versions
from archlab.runs.storage import (
    SERVING_FILE,
    TRAINED_CONFIG_FILE,
    WEIGHTS_FILE,
    read_result,
    read_trained_config,
    write_config,
    write_result,
    write_text,
)
from archlab.runtime import hardware
from archlab.runtime.snapshot import use_snapshot
from archlab.training.failures import translate_error
from archlab.training.job import check_no_changes, lock_run_directory
from archlab.training.signals import SignalHandler

WORK_DIRECTORY = ".work"  # hidden, so that reports do not search it for runs
# Keys copied unchanged from the source's result. They describe its data and training history.
INHERITED_KEYS = "train_examples", "longest_trained", "init", "teacher", "task", "skipped"


@use_snapshot()
def compress(
    original: SourceRun, method_spec: MethodSpec, out: Path, timed: bool = True
) -> dict[str, Any]:
    """Compress `original` into `out`, and return the finished result.

    A failure or interruption is recorded in `out`, unless invalid input left nothing to resume.
    """
    if out.resolve().is_relative_to(original.directory.resolve()):
        raise InvalidInputError(
            f"out={out} would change the run in {original.directory}. Choose a directory outside "
            "it."
        )
    if (result := read_existing_result(original, method_spec, out)).get("status") == "finished":
        record_verification(original, method_spec, out, result)
    else:
        result = apply_method(original, method_spec, out)
    shutil.rmtree(out / WORK_DIRECTORY, ignore_errors=True)
    if timed and not (out / SERVING_FILE).exists():
        benchmark_with_source(original, out, result)
    return result


def read_existing_result(original: SourceRun, method_spec: MethodSpec, out: Path) -> dict[str, Any]:
    """Return the result so far in `out`. Raise `InvalidInputError` if it holds anything else."""
    result, changes = read_compressed_result(original, method_spec, out)
    check_no_changes(out, changes, "compress")
    return result


def apply_method(original: SourceRun, method_spec: MethodSpec, out: Path) -> dict[str, Any]:
    result = build_initial_result(original, method_spec)
    splits = validate_and_load_splits(original, method_spec)
    with SignalHandler() as signals, lock_run_directory(out):
        existing = read_existing_result(original, method_spec, out)
        if existing.get("status") == "finished":
            return existing  # by another process
        write_result(out, result)
        try:
            for name in (TRAINED_CONFIG_FILE, "config.yaml"):
                write_config(out, read_trained_config(original.directory), name)
            (work_directory := out / WORK_DIRECTORY / "method").mkdir(parents=True, exist_ok=True)
            compressed = method_spec.method(original, work_directory)
            result = finalise_run(original, compressed, splits, out, result)
            files = [file.name for file in compressed.files]
            files += [WEIGHTS_FILE] * bool(compressed.weights)
            write_provenance(original, method_spec, out, result, files)
            signals.deferred = True
            write_result(out, result)
        except Exception as error:
            signals.deferred, known_error = True, translate_error(error)
            failure = {
                "status": getattr(known_error, "status", "failed"),
                "message": str(known_error or repr(error)),
            }
            with suppress(OSError):  # a full disk must not hide the cause
                write_result(out, result | failure)
                if (
                    isinstance(known_error, InvalidInputError)
                    and not existing
                    and not any((out / WORK_DIRECTORY).glob("*/*"))
                ):
                    delete_partial_output(out)
            if known_error is None:
                raise
            raise known_error from None
    return result


def benchmark_with_source(original: SourceRun, out: Path, result: dict[str, Any]) -> None:
    """Benchmark both runs, and store both timings in `out`, since the source is read-only."""
    print("Timing it and its source, which timed=false skips.", file=sys.stderr)
    on_cpu = (
        result["compression"]["quantised"] or hardware.resolve_device_type(original.device) == "cpu"
    )
    benchmark = serving.ServingBenchmark("cpu" if on_cpu else "gpu")
    try:
        source_timings = benchmark.measure_run(
            original.directory, original.trust, original.data_overrides
        )
        serving.write_timings(
            out, benchmark.measure_run(out, original.trust) | {"source": source_timings}
        )
    except InvalidInputError as error:
        raise ExecutionError(f"The run in {out} is finished, but not timed. {error}") from error


def delete_partial_output(out: Path) -> None:
    """Delete only the files written here, since `out` may have held hidden files before."""
    shutil.rmtree(out / WORK_DIRECTORY, ignore_errors=True)
    for name in (TRAINED_CONFIG_FILE, "config.yaml", "result.json", ".lock"):
        (out / name).unlink(missing_ok=True)
    out.rmdir()


def validate_and_load_splits(original: SourceRun, method_spec: MethodSpec) -> list[Split]:
    """Validate the source, device, method and data. Return the validation and test splits."""
    run = load(original.directory, device="cpu", trust=original.trust)
    hardware.resolve_device_type(original.device)
    method_spec.method.check_config(original.config)
    splits = [
        serving.load_holdout_split(
            original.directory, run, split_name, original.trust, original.data_overrides
        )
        for split_name in ("val", "test")
    ]
    with wrap_directory_errors(original.directory):
        # Training instantiates every `_target_`.
        if method_spec.method.steps and not original.trust:
            key_parts = (key.partition(".") for key in flatten_config(original.config))
            check_trusted_targets(
                original.config, [group for group, _, k in key_parts if k == "_target_"]
            )
        if method_spec.method.reads_training_data:
            serving.check_data_hashes(original.result, original.corpus.hashes)
    return splits


def finalise_run(
    original: SourceRun,
    compressed: Compressed,
    splits: list[Split],
    out: Path,
    result: dict[str, Any],
) -> dict[str, Any]:
    """Evaluate the model from its staged files, move those into `out`, and return the result."""
    shutil.rmtree(staging_directory := out / WORK_DIRECTORY / "model", ignore_errors=True)
    original.stage_model(
        staging_directory,
        replace(compressed, config=compressed.config | {"out": str(out)}),
        result["compression"],
    )
    files = [staging_directory / file.name for file in compressed.files]
    file_bytes = sum(
        file.stat().st_size
        for file in files + [staging_directory / WEIGHTS_FILE] * bool(compressed.weights)
    )
    device_name = "cpu" if result["compression"]["quantised"] else original.device
    run = load(staging_directory, device=device_name, trust=original.trust)
    val, test = scoring.evaluate_likelihood(run, splits[0]).scores, scoring.evaluate(run, splits[1])
    test.save(staging_directory)
    device = run.decoder.device

    source = original.result
    recovery = read_result(compressed.recovery) if compressed.recovery else {}
    added_costs = {key: recovery.get(key, 0) for key in COST_KEYS}
    added_costs["train_flops"] += compressed.flops
    total_costs = {key: source[key] + added_costs[key] for key in COST_KEYS}
    row = dict(zip(("step", "tokens", "flops", "seconds"), total_costs.values(), strict=True))
    row |= {f"val/{name}": value for name, value in val.items()}
    write_text(
        staging_directory / "metrics.csv", f"{','.join(row)}\n{','.join(map(str, row.values()))}\n"
    )
    if compressed.recovery:
        shutil.copyfile(compressed.recovery / "metrics.csv", staging_directory / "recovery.csv")
    for file in staging_directory.iterdir():
        if file.name != "result.json":
            file.replace(out / file.name)
    previous_compression = source.get("compression", {})
    added_costs = {
        key: previous_compression.get(key, 0) + amount for key, amount in added_costs.items()
    }
    return result | {
        "status": "finished",
        "compression": result["compression"] | added_costs | compressed.result_fields,
        **total_costs,
        **count_parameters(build.build_meta_model(compressed.config, original.tokenizer.size)),
        "file_bytes": file_bytes,
        **{key: source[key] for key in INHERITED_KEYS if key in source},
        "val": val,
        "test": test.scores,
        **({"decode": test.decode} if test.decode else {}),
        "notes": [*source.get("notes", []), *compressed.notes],
        "hardware": {
            "device": hardware.get_device_name(device),
            "devices": 1,
            "threads": torch.get_num_threads(),
        },
        "versions": get_versions(),
    }
