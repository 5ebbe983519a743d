"""The runtime of each export format."""

import copy
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch

from archlab.decoding.graphs import Arrays
from archlab.errors import InvalidInputError, import_optional, suggest_match

EXPORT_FILES = {
    "onnx": ("prefill.onnx", "step.onnx", "weights.bin"),
    "pt2": ("prefill.pt2", "step.pt2", "weights.safetensors"),
    "aoti": ("prefill.aoti.pt2", "step.aoti.pt2", "weights.safetensors"),
}
PROVIDERS = {  # TensorRT falls back to CUDA for unsupported operators
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
}


def reject_torchscript(format: str) -> None:
    if format == "torchscript":
        raise InvalidInputError(
            "format=torchscript is not supported, since PyTorch has removed TorchScript. "
            "Export the original run with format=aoti."
        )


def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime with telemetry disabled.

    Only `ORT_DISABLE_TELEMETRY` suppresses the event that it sends at start-up.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = import_optional("onnxruntime", "deploy")
    library.disable_telemetry_events()
    return library


def resolve_providers(name: str) -> list[str]:
    if name not in PROVIDERS:
        raise InvalidInputError(
            f"provider={name} is not an option. {suggest_match(name, PROVIDERS)}"
        )
    if missing := [
        p for p in PROVIDERS[name] if p not in import_onnxruntime().get_available_providers()
    ]:
        raise InvalidInputError(
            f"provider={name} needs {missing[0]}, which this ONNX Runtime lacks. Install "
            "onnxruntime-gpu in place of onnxruntime, or use provider=cpu."
        )
    return PROVIDERS[name]


@contextmanager
def translate_errors(prefix: str) -> Iterator[None]:
    """Re-raise any exception as an `InvalidInputError` whose message starts with `prefix`."""
    try:
        yield
    except InvalidInputError:
        raise
    except Exception as error:  # the runtimes' errors have no narrower base
        raise InvalidInputError(f"{prefix}: {' '.join(str(error).split()):.400}") from error


class OnnxSession:
    def __init__(self, path: Path, provider: str, threads: int) -> None:
        expected, library = resolve_providers(provider), import_onnxruntime()
        options = library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.enable_mem_pattern = False  # it would cache an allocation plan for every shape
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with translate_errors(f"{path.name} does not load with provider={provider}"):
            self.session = library.InferenceSession(path, options, expected, enable_fallback=False)
        if inactive := [name for name in expected if name not in self.session.get_providers()]:
            raise InvalidInputError(
                f"provider={provider}: {inactive[0]} is installed, but did not start. Check that a "
                "GPU and its libraries can be found, or use provider=cpu."
            )
        self.name, self.output_names = path.name, [x.name for x in self.session.get_outputs()]

    def __call__(self, inputs: Arrays) -> Arrays:
        with translate_errors(f"{self.name} failed"):
            results = self.session.run(self.output_names, inputs)
        return {n.removeprefix("new."): x for n, x in zip(self.output_names, results, strict=True)}


class OnnxGraphs:
    """ONNX graphs. ONNX Runtime executes no code from `directory` and reads no file outside it."""

    def __init__(self, directory: Path, provider: str = "cpu") -> None:
        self.on_cpu, threads = provider == "cpu", torch.get_num_threads()
        self.sessions = {  # a session has a fixed thread count and its own packed weights
            thread_count: [
                OnnxSession(directory / name, provider, thread_count)
                for name in EXPORT_FILES["onnx"][:2]
            ]
            for thread_count in {1 if self.on_cpu else threads, threads}
        }
        self.stages = self.sessions[threads]

    def get_single_threaded(self) -> Self:
        single_threaded = copy.copy(self)
        single_threaded.stages = self.sessions[1]
        return single_threaded

    def run_prefill(self, source: np.ndarray, lengths: np.ndarray) -> Arrays:
        return self.stages[0]({"source": source, "lengths": lengths})

    def run_step(self, tokens: np.ndarray, lengths: np.ndarray, state: Arrays) -> Arrays:
        return self.stages[1]({"tokens": tokens, "lengths": lengths, **state})


def get_cpu_target() -> str:
    """Return the platform and vector extension that an AOTInductor package is compiled for."""
    return f"{platform.system()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def format_shapes(weights: dict[str, torch.Tensor]) -> str:
    return " ".join(f"{name}:{x.dtype}{list(x.shape)}" for name, x in weights.items())


def load_pt2(path: Path, weights: dict[str, torch.Tensor]) -> Callable[..., Any]:
    return partial(torch.export.load(path).module(), [*weights.values()])


def load_aoti(path: Path, weights: dict[str, torch.Tensor]) -> Callable[..., Any]:
    """Load a package for `weights`. Its native code checks neither the CPU nor any shape.

    Unlike `aoti_load_package`, this does not run the C++ compiler to detect the CPU.
    """
    from torch.export.pt2_archive._package import AOTICompiledModel

    loader: Any = torch._C._aoti.AOTIModelPackageLoader
    metadata, actual = loader.load_metadata_from_package(str(path), "model"), get_cpu_target()
    if (expected := metadata["cpu_target"]) not in (actual, actual.replace("AVX512", "AVX2")):
        raise InvalidInputError(
            f"{path.name} is compiled for {expected}, and this machine is {actual}. "
            "Export the original run again on this machine."
        )
    if metadata["weight_shapes"] != format_shapes(weights):
        raise InvalidInputError(
            f"{EXPORT_FILES['aoti'][-1]} does not have the tensors that {path.name} is compiled "
            "for. Export the original run again."
        )
    runner_count = torch.get_num_threads()  # one for each batch that is decoded concurrently
    program = AOTICompiledModel(loader(str(path), "model", False, runner_count, -1))
    return partial(program, [*weights.values()])


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Return a contiguous tensor: compiled code ignores the strides of its inputs."""
    return torch.from_numpy(array).contiguous()


class TorchGraphs:
    """Prefill and step as PyTorch callables. Loading them can run any code."""

    on_cpu = True

    def __init__(self, prefill: Callable[..., Any], step: Callable[..., Any]) -> None:
        self.stages = prefill, step

    @classmethod
    def from_directory(cls, directory: Path, format: str) -> Self:
        *paths, weights_path = (directory / name for name in EXPORT_FILES[format])
        load_program = {"pt2": load_pt2, "aoti": load_aoti}[format]
        with translate_errors(f"Its programs do not load in torch {torch.__version__}"):
            weights = dict(sorted(safetensors.torch.load_file(weights_path).items()))
            return cls(*(load_program(path, weights) for path in paths))

    def get_single_threaded(self) -> Self:
        return self

    @translate_errors("The program failed")
    @torch.no_grad()
    def run_prefill(self, source: np.ndarray, lengths: np.ndarray) -> Arrays:
        state = self.stages[0](to_tensor(source), to_tensor(lengths))
        return {name: tensor.numpy().copy() for name, tensor in state.items()}

    @translate_errors("The program failed")
    @torch.no_grad()
    def run_step(self, tokens: np.ndarray, lengths: np.ndarray, state: Arrays) -> Arrays:
        tensors = {name: to_tensor(array) for name, array in state.items()}
        outputs = self.stages[1](to_tensor(tokens), to_tensor(lengths), tensors)
        return {name: tensor.numpy() for name, tensor in outputs.items()}


def load_graphs(directory: Path, format: str, provider: str = "cpu") -> OnnxGraphs | TorchGraphs:
    return (
        OnnxGraphs(directory, provider)
        if format == "onnx"
        else TorchGraphs.from_directory(directory, format)
    )
