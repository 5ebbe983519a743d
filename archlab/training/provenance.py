"""Recording a run's provenance: the `identity` in its result, and provenance.json."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from archlab.runs import migrations, sources
from archlab.runs.provenance import Provenance, compute_checksums, read_provenance
from archlab.runs.settings import hash_json
from archlab.runs.storage import WEIGHTS_FILE, read_run_file
from archlab.runtime import distributed
from archlab.runtime.snapshot import PACKAGE_SOURCES
from archlab.training import replay
from archlab.training.criteria.teacher import hash_files
from archlab.training.identity import hash_inputs, hash_models, read_saved_model, report_once
from archlab.training.job import Job
from archlab.training.probe import GPU_KERNELS, get_behaviour
from archlab.training.recipe import Recipe


def build_identity(recipe: Recipe) -> dict[str, Any]:
    """Build the `identity` of a new run's result. Its `fingerprint` marks the checkpoints."""
    return {
        "code": {"archlab": hash_json(sources.hash_sources(PACKAGE_SOURCES))},
        "data": recipe.corpus.hashes,
        **hash_models(recipe),
        "files": hash_files(recipe.data[0], "train"),  # for a student's data-leakage check
        "fingerprint": hash_json(hash_inputs(recipe), str(get_behaviour(recipe).probe)),
    }


def build_provenance(job: Job, recipe: Recipe, result: Mapping[str, Any]) -> Provenance:
    """Build the provenance of the run in `job.directory` from the current code and `result`."""
    directory, behaviour = job.directory, get_behaviour(recipe)
    unused = {module for name, module in GPU_KERNELS.items() if name != result.get("kernel")}
    unprobed = {
        name: value
        for name, value in behaviour.unprobed.items()
        if name.partition(":")[0] not in unused
    }
    stored = read_provenance(directory)
    if stored and stored.identity.get("fingerprint") != result["identity"].get("fingerprint"):
        stored = None  # of an earlier attempt, which had made no progress
    explicit_keys = job.explicit_keys
    if explicit_keys is None and stored:
        explicit_keys = stored.explicit_keys
    provenance = Provenance(
        result["identity"],
        replace(behaviour, unprobed=unprobed),
        sources.hash_environment(recipe.config),
        stored.versions if stored else result.get("versions", sources.get_versions()),
        None if explicit_keys is None else list(explicit_keys),
    )
    if result["status"] != "finished":
        return provenance
    probe = behaviour.probe and behaviour.probe | replay.measure_schedule(
        replay.read_metric(directory, "lr")
    )
    provenance = replace(provenance, behaviour=replace(provenance.behaviour, probe=probe))
    if stored and stored.checksums:  # an earlier verification; a run that restarts drops them
        return replace(provenance, outputs=stored.outputs, checksums=stored.checksums)
    if not (directory / WEIGHTS_FILE).exists():
        return provenance
    outputs = read_saved_model(directory, result, recipe).probe_outputs()
    return replace(provenance, outputs=outputs, checksums=compute_checksums(directory))


def record_verification(job: Job, recipe: Recipe, result: Mapping[str, Any]) -> None:
    """Record that the current code reproduces the finished `result` from `read_existing_result`."""
    stored = read_provenance(job.directory)
    if (
        distributed.get_rank()
        or result["status"] != "finished"
        or (stored and stored.is_up_to_date(recipe.config))
    ):
        return
    with suppress(OSError):  # in a read-only directory, the next command verifies it again
        build_provenance(job, recipe, result).write(job.directory)
    report_once(
        "The code has changed since some runs were trained. It passes their checks: they are kept."
    )


def get_checkpoint_fingerprint(directory: Path, identity: Mapping[str, Any]) -> str | None:
    """Return the fingerprint of the checkpoints in `directory`, or None if it was lost."""
    if "fingerprint" in identity or not identity:
        return identity.get("fingerprint")
    return migrations.compute_checkpoint_fingerprint(
        read_run_file(directory, "config.yaml", {}), identity
    )
