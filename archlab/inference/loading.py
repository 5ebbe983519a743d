"""Load a `Predictor` from a run directory, an export or the name of a pretrained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from archlab import build
from archlab.config.composition import DECODING_KEYS, Config, apply_overrides
from archlab.config.instantiation import check_trusted_targets
from archlab.data.tokenizer import Tokenizer
from archlab.decoding import runtimes
from archlab.errors import InvalidInputError
from archlab.inference.predictor import Predictor, Task, wrap_directory_errors
from archlab.inference.verification import SavedModel, verify_model
from archlab.model.initialise import SkipInitialisation
from archlab.model.transformer import Transformer
from archlab.runs.provenance import check_checksums
from archlab.runs.storage import (
    FORMAT_VERSION,
    WEIGHTS_FILE,
    read_config,
    read_result,
    read_run_file,
)
from archlab.runtime import hardware

EXPORT_FILE = "export.json"  # not result.json, or reports would treat an export as a run
DEFAULT_MAX_LENGTH = 80  # assumed source and target tokens, for a model without data


def load_pretrained(name: str, overrides: Sequence[str], device: str) -> Predictor:
    from archlab.pretrained.hub import HuggingFaceSource

    torch_device = torch.device(hardware.resolve_device_type(device))
    source = HuggingFaceSource(name)
    config = apply_overrides(source.config, overrides, DECODING_KEYS)
    model = build.build_inference_model(
        config, source.tokenizer, source.load_weights(), torch_device
    )
    return Predictor(
        config, model, source.tokenizer, Task(True, True, DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
    )


def read_metadata(directory: Path) -> dict[str, Any]:
    """Return a run's result.json, or the subset of it in an export's export.json."""
    if (directory / "result.json").exists() or not (directory / EXPORT_FILE).exists():
        return read_result(directory)
    metadata = read_run_file(
        directory, EXPORT_FILE, {"format": int, "export": str, "provider": str}
    )
    runtimes.reject_torchscript(metadata["export"])
    if metadata["format"] != FORMAT_VERSION or metadata["export"] not in runtimes.EXPORT_FILES:
        raise InvalidInputError(f"{directory} has an unsupported export format. Upgrade archlab.")
    return metadata | {"status": "finished"}


def is_quantised(result: dict[str, Any]) -> bool:
    return isinstance(compression := result.get("compression"), dict) and bool(
        compression.get("quantised")
    )


def load_exported_model(
    directory: Path, format: str, provider: str, config: Config, tokenizer: Tokenizer
) -> Transformer:
    """Return a meta-device model whose `graphs` attribute holds the exported graphs."""
    with torch.device("meta"), SkipInitialisation():
        design = build.design(config, tokenizer.size, tokenizer.bos, tokenizer.infilling_ids)
        model = build.build_architecture(config, design)
    vars(model)["graphs"] = runtimes.load_graphs(directory, format, provider)
    return model


def select_provider(
    directory: Path, result: dict[str, Any], device: str, provider: str | None
) -> str:
    """Return `provider`, else the export's if it matches `device`, else that of `device`."""
    export_provider, is_gpu = result.get("provider", "cpu"), device in ("gpu", "cuda")
    if not is_gpu:
        hardware.resolve_device_type(device)
    if provider is None and device != "auto" and is_gpu == (export_provider == "cpu"):
        provider = "cuda" if is_gpu else "cpu"
    provider = provider or str(export_provider)
    if device != "auto" and is_gpu == (provider == "cpu"):
        raise InvalidInputError(f"device={device} contradicts provider={provider}. Set only one.")
    if provider != "cpu" and is_quantised(result):
        raise InvalidInputError(
            f"{directory} was compressed for CPUs. Use device=cpu, or export its source run."
        )
    runtimes.resolve_providers(provider)
    return provider


def load(
    folder: str | Path,
    *overrides: str,
    device: str = "auto",
    trust: bool = False,
    provider: str | None = None,
) -> Predictor:
    """Load a finished run, an export or `hf:NAME`.

    `overrides` may set `decode`, `attention` and `seed`. `provider` is the ONNX Runtime execution
    provider, for ONNX graphs.
    """
    if isinstance(folder, str) and folder.startswith("hf:"):
        if provider is not None:
            raise InvalidInputError(
                f"provider={provider} is for ONNX graphs. Export {folder} first."
            )
        return load_pretrained(folder, overrides, device)
    folder = Path(folder).expanduser()
    result, config = read_metadata(folder), read_config(folder)
    format = result.get("export") or ("onnx" if is_quantised(result) else None)
    if result["status"] != "finished":
        raise InvalidInputError(
            f"{folder} is {result['status']}, not finished, so it has no model. "
            "Repeat its command to resume it."
        )
    if format == "onnx":
        provider = select_provider(folder, result, device, provider)
    elif provider is not None:
        raise InvalidInputError(f"provider={provider} is for ONNX graphs, and {folder} has none.")
    elif format and not trust:
        raise InvalidInputError(
            f"{folder} contains a {format} program, and loading one can run any code. "
            "If you trust it, add trust=true (in Python, trust=True)."
        )
    elif format and device not in ("auto", "cpu"):
        raise InvalidInputError(f"archlab runs format={format} on the CPU only. Use device=cpu.")
    torch_device = torch.device("cpu" if format else hardware.resolve_device_type(device))
    tokenizer = Tokenizer.load(folder / "tokenizer.json")
    with wrap_directory_errors(folder):
        if not trust:
            check_trusted_targets(config, (*build.MODEL_GROUPS, "decode"))
        build.build_search(config)
    stored_config = config
    config = apply_overrides(config, overrides, ("decode", "seed") if format else DECODING_KEYS)
    build.build_search(config)
    with wrap_directory_errors(folder):
        check_checksums(folder, result.get("checksums"))  # an export has them in export.json
        task = Task.from_result(result)
        if format:
            model = load_exported_model(folder, format, provider or "cpu", config, tokenizer)
        else:
            weights = safetensors.torch.load_file(folder / WEIGHTS_FILE)
            model = build.build_inference_model(config, tokenizer, weights, torch_device)
            verify_model(folder, result, SavedModel(stored_config, tokenizer, weights, task))
    return Predictor(config, model, tokenizer, task)
