"""Export a model to a directory, whose files appear only once all are written and verified."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from archlab.decoding import runtimes
from archlab.deploy import exportable
from archlab.deploy.formats import WRITERS, find_compiler
from archlab.deploy.staging import stage_files
from archlab.errors import InvalidInputError, suggest_match
from archlab.inference.loading import EXPORT_FILE, is_quantised, load, read_metadata
from archlab.inference.predictor import Predictor
from archlab.runs.provenance import compute_checksums
from archlab.runs.storage import FORMAT_VERSION, write_config, write_text


def describe_special_tokens(run: Predictor) -> dict[str, Any]:
    """Return the special tokens and length limits that a client needs to decode without archlab."""
    design, frame, eos = run.model.design, run.task.frame, run.decoder.eos
    template, limit = design.markers, run.model.decoder.position.max_positions
    return {
        "text_is_source": run.has_source,
        "before": [*template.before, *frame.before],
        "after": [*frame.after, *template.after],
        "start": [*((design.bos,) if template.start is None else template.start), *frame.lead],
        "end": [*frame.writes, *([] if eos is None else [eos])],
        "banned": list(run.decoder.banned),
        "max_length": run.decoder.search.max_length or run.task.compute_output_limit(0),
        "positions": limit if isinstance(limit, int) else None,
    }


def export_model(
    source: str, format: str, out: Path, provider: str = "cpu", trust: bool = False
) -> dict[str, Any]:
    """Export `source`, a run directory or `hf:NAME`, to `out`. Return the data of `export.json`."""
    runtimes.reject_torchscript(format)
    if format not in WRITERS:
        raise InvalidInputError(
            f"format={format} is not an option. {suggest_match(format, WRITERS)}"
        )
    if format == "onnx":
        runtimes.resolve_providers(provider)
    elif provider != "cpu":
        raise InvalidInputError(f"provider={provider} needs ONNX Runtime. Use format=onnx.")
    if format == "aoti":
        find_compiler()
    run_directory = None if source.startswith("hf:") else Path(source).expanduser()
    if run_directory and out.resolve().is_relative_to(run_directory.resolve()):
        raise InvalidInputError(
            f"out={out} is in the run's directory, which is read-only. Choose another."
        )
    result = (
        read_metadata(run_directory)
        if run_directory
        else {"identity": {"data": {"val": None, "test": None}}}
    )
    if "export" in result:
        raise InvalidInputError(
            f"{run_directory} is an export already. Set run= to its source run."
        )
    if is_quantised(result) and (format, provider) != ("onnx", "cpu"):
        raise InvalidInputError(
            f"{run_directory} was compressed to ONNX graphs, so it takes format=onnx provider=cpu. "
            "For another format or provider, set run= to its source run."
        )
    with stage_files(out, EXPORT_FILE) as staging_directory:
        run = load(source, exportable.FLOAT32_OVERRIDE, device="cpu", trust=trust)
        exportable.check_exportable(run.config)
        if run_directory and is_quantised(result):  # verified before quantisation
            for name in runtimes.EXPORT_FILES[format]:
                shutil.copyfile(run_directory / name, staging_directory / name)
            error = None
        else:
            WRITERS[format](run.model, staging_directory)
            error = exportable.verify_graphs(
                run.model, runtimes.load_graphs(staging_directory, format, provider), format
            )
        manifest = {
            "format": FORMAT_VERSION,
            "export": format,
            "provider": provider,
            "source": run_directory.resolve().name if run_directory else source,
            "error": error,
            "checksums": compute_checksums(staging_directory, runtimes.EXPORT_FILES[format]),
            "tokens": describe_special_tokens(run),
            "task": asdict(run.task),
            **{key: result[key] for key in ("identity", "compression") if key in result},
        }
        run.tokenizer.save(staging_directory / "tokenizer.json")
        write_config(staging_directory, run.config)
        write_text(staging_directory / EXPORT_FILE, json.dumps(manifest, indent=2) + "\n")
    return manifest
