"""One rank's training run: lock the directory, train, test the best weights, write the result."""

import sys
import warnings
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from archlab.errors import ExecutionError
from archlab.evaluation import scoring
from archlab.model.weights import count_parameters, set_weights
from archlab.runs.provenance import read_provenance
from archlab.runs.sources import get_versions
from archlab.runs.storage import WEIGHTS_FILE, write_atomically, write_config, write_result
from archlab.runtime import distributed, hardware
from archlab.runtime.snapshot import use_snapshot
from archlab.training import checkpoints, strategies
from archlab.training.acceleration.selection import accelerate_model
from archlab.training.callback import TrainingCallback
from archlab.training.failures import RANK_LOST_MESSAGE, translate_error
from archlab.training.identity import read_existing_result
from archlab.training.job import Job, lock_run_directory
from archlab.training.module import DataModule, TrainingModule
from archlab.training.provenance import (
    build_identity,
    build_provenance,
    get_checkpoint_fingerprint,
    record_verification,
)
from archlab.training.recipe import Recipe
from archlab.training.signals import SignalHandler, build_interrupt_error


@use_snapshot()
def run_job(job: Job, signals: SignalHandler | None = None) -> dict[str, Any]:
    """Train `job` and return its finished result. Record any failure in result.json and raise it.

    With several ranks, the process group must be initialised and every rank must call this.
    """
    recipe = Recipe(job.config)
    hardware.keep_freed_memory()
    with ExitStack() as stack:
        signals = signals or stack.enter_context(SignalHandler())
        distributed.run_on_rank_zero(lambda: stack.enter_context(lock_run_directory(job.directory)))
        existing = distributed.run_on_rank_zero(lambda: read_existing_result(job, recipe))
        if existing and existing["status"] == "finished":
            record_verification(job, recipe, existing)
            return existing
        if existing and existing["status"] == "diverged":  # it would diverge again
            raise ExecutionError(existing["message"], "diverged")
        if recipe.origin:
            recipe.origin.load_weights()  # reject unreadable weights before writing any file
        if recipe.teacher:
            recipe.teacher.load_model(recipe.config, torch.device("cpu"), "32-true")  # likewise
        result = distributed.run_on_rank_zero(lambda: start_run(job, recipe, existing))
        try:
            finished = (
                result
                | train_and_evaluate(job, recipe, signals, result["identity"]["fingerprint"])
                | {"status": "finished"}
            )
            distributed.run_on_rank_zero(lambda: finalize_run(job, recipe, finished))
            result = finished
        except Exception as error:
            signals.deferred = True
            translated = translate_error(error)
            # Another rank handled the signal first.
            if signals.received and str(translated) == RANK_LOST_MESSAGE:
                translated = build_interrupt_error(signals.received)
            result["status"] = getattr(translated, "status", "failed")
            result["message"] = str(translated or repr(error))
            if distributed.get_rank() == 0:
                with suppress(OSError):  # a full disk must not hide the cause
                    write_result(job.directory, result)
            if translated is None:
                raise
            raise translated from None
        finally:
            if distributed.get_rank() == 0:
                recipe.logger.finish(result)
    return result


def start_run(job: Job, recipe: Recipe, existing: dict[str, Any] | None) -> dict[str, Any]:
    """Write the files of a run that starts or resumes, and return its result so far."""
    identity = build_identity(recipe)
    if existing:  # it keeps the fingerprint that its checkpoints have
        fingerprint = get_checkpoint_fingerprint(job.directory, existing["identity"])
        if (
            path := checkpoints.find_latest_valid_checkpoint(job.directory, fingerprint)
            if not fingerprint
            else None
        ):
            fingerprint = checkpoints.load_checkpoint(path).run
        identity["fingerprint"] = fingerprint or identity["fingerprint"]
    result = {"status": "running", "identity": identity}
    # Written first: it marks a run directory, or stores a fingerprint derived from the old config.
    write_result(job.directory, result if existing else {"status": "running"})
    write_config(job.directory, job.config)
    with write_atomically(job.directory / "tokenizer.json") as path:
        recipe.corpus.tokenizer.save(path)
    kernel_name = recipe.build_design().kernel.name
    build_provenance(job, recipe, result | {"kernel": kernel_name}).write(job.directory)
    write_result(job.directory, result)
    return result


def finalize_run(job: Job, recipe: Recipe, result: dict[str, Any]) -> None:
    build_provenance(job, recipe, result).write(job.directory)
    write_result(job.directory, result)
    for path in checkpoints.list_checkpoints(job.directory):
        path.unlink()


def list_upgrade_notes(directory: Path, resumed_step: int) -> list[str]:
    """Return a caveat if the run's earlier steps were timed under another version of torch."""
    provenance, current = read_provenance(directory), get_versions()["torch"]
    earlier = provenance.versions.get("torch") if provenance and resumed_step else current
    note = f"Begun under torch {earlier} and finished under {current}, so its times mix the two."
    return [note] if earlier != current else []


def train_and_evaluate(
    job: Job, recipe: Recipe, signals: SignalHandler, fingerprint: str
) -> dict[str, Any]:
    signals.raise_if_received()
    corpus, device = recipe.corpus, distributed.select_device(recipe.trainer.device)
    torch.manual_seed(recipe.seed)
    model = recipe.build_model()
    checkpoint = checkpoints.Checkpoint(fingerprint)
    if path := distributed.run_on_rank_zero(
        lambda: checkpoints.find_latest_valid_checkpoint(job.directory, checkpoint.run)
    ):
        checkpoint = checkpoints.load_checkpoint(path)
        set_weights(model, checkpoint.weights)
    progress, start_step = checkpoint.progress, checkpoint.progress.step
    model_sizes, speedups = count_parameters(model), accelerate_model(model, recipe)
    precision = recipe.trainer.resolved_precision
    if distributed.get_rank() == 0:
        summary = [f"{model_sizes['parameters']:,} parameters", f"{len(corpus.train):,} examples"]
        summary += [f"{count:,} {reason}" for reason, count in corpus.skipped.items()]
        summary += [
            f"{model.design.kernel.name} in {precision} on {distributed.get_world_size()} "
            f"{device.type}"
        ]
        summary += [f"resuming after step {start_step}"] * (start_step > 0)
        print(f"{job.name}: {', '.join(summary)}; in {job.directory}", file=sys.stderr)
        for note in recipe.notes:
            print(f"{job.name}: {note}", file=sys.stderr)
        recipe.logger.start(job, start_step)

    module = TrainingModule(model, recipe)
    callback = TrainingCallback(job, module, checkpoint, signals)
    with callback.progress_bar.bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # its advice is already handled
        if remaining_steps := recipe.trainer.max_steps - start_step:
            trainer = strategies.build_trainer(recipe, device, remaining_steps, callback)
            trainer.fit(module, datamodule=DataModule(recipe, start_step))
        elif not start_step:
            module.to(device)
            callback.validate_untrained()
    signals.raise_if_received()

    predictor = callback.build_predictor(checkpoint.best, device)
    test = scoring.evaluate(predictor, corpus.test, corpus)

    signals.deferred = True  # finishing is faster than repeating the evaluation

    def save_outputs() -> None:
        with write_atomically(job.directory / WEIGHTS_FILE) as path:
            safetensors.torch.save_file(checkpoint.best, path)
        test.save(job.directory)

    distributed.run_on_rank_zero(save_outputs)
    return {
        "steps": progress.step,
        "best_step": progress.best_step,
        **({"averaged_steps": recipe.averaged_steps} if recipe.averaged_steps else {}),
        **model_sizes,
        "train_examples": len(corpus.train),
        "longest_trained": {
            "source": int(corpus.train.source_lengths.max()),
            "target": int(corpus.train.target_lengths.max()),
        },
        "train_tokens": progress.tokens,
        "train_flops": progress.flops,
        "train_seconds": progress.seconds,
        "tokens_per_second": (progress.warm_tokens or progress.tokens)
        / (progress.warm_seconds or progress.seconds or 1),
        "resumed_from_step": start_step,
        **({"init": recipe.origin.get_metadata()} if recipe.origin else {}),
        **({"teacher": recipe.teacher.describe_model()} if recipe.teacher else {}),
        "val": progress.best,
        "test": test.scores,
        **({"decode": test.decode} if test.decode else {}),
        "task": asdict(predictor.task),
        "skipped": corpus.skipped,
        "notes": recipe.notes + list_upgrade_notes(job.directory, start_step),
        "kernel": model.design.kernel.name,
        "precision": precision,
        **speedups,
        "peak_memory_bytes": progress.peak_memory_bytes,
        "hardware": {
            "device": hardware.get_device_name(device),
            "devices": distributed.get_world_size(),
            "threads": torch.get_num_threads(),
        },
        "versions": get_versions(),
    }
