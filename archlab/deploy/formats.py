"""Write prefill and step in each export format."""

import shlex
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import safetensors.torch
import torch
from torch.export import ExportedProgram

from archlab.decoding.runtimes import EXPORT_FILES, format_shapes, get_cpu_target
from archlab.deploy.modules import Tensors
from archlab.deploy.onnx_files import save_graphs
from archlab.deploy.onnx_tracing import trace_onnx_graphs
from archlab.deploy.tracing import export_programs, guard_tracing
from archlab.errors import InvalidInputError
from archlab.model.transformer import Transformer
from archlab.model.weights import get_weights


def write_onnx(model: Transformer, output_directory: Path) -> None:
    save_graphs(trace_onnx_graphs(model), output_directory)


def save_weights(model: Transformer, path: Path) -> Tensors:
    """Write the weights to `path`, and return them sorted by name."""
    weights = {name: x.contiguous() for name, x in sorted(get_weights(model).items())}
    path.write_bytes(safetensors.torch.save(weights))  # `save_file` would set mode 0600
    return weights


def write_pt2(model: Transformer, output_directory: Path) -> None:
    *paths, weights_path = (output_directory / name for name in EXPORT_FILES["pt2"])
    weights = save_weights(model, weights_path)
    with guard_tracing("pt2"):
        programs = export_programs(model, weights)
    for path, program in zip(paths, programs, strict=True):
        program.example_inputs = None
        torch.export.save(program, path)


def find_compiler() -> str:
    """Return the command of the C++ compiler that AOTInductor will use."""
    from torch._inductor import config, cpp_builder

    try:
        return cpp_builder.get_cpp_compiler()
    except (RuntimeError, OSError) as error:
        raise InvalidInputError(
            f"format=aoti needs a C++ compiler, and {config.cpp.cxx[-1]!r} does not run. "
            "Install g++ or clang++ and set CXX to it, or use format=onnx or format=pt2."
        ) from error


def compile_program(program: ExportedProgram, metadata: dict[str, str], path: Path) -> None:
    """Compile `program` to an AOTInductor package at `path`, with no local paths in it."""
    from torch._inductor import aoti_compile_and_package, exc
    from torch._inductor.runtime.runtime_utils import cache_dir

    prefixes = Path(torch.__file__).parent, cache_dir()
    flags = shlex.join(f"-ffile-prefix-map={prefix}=." for prefix in prefixes)
    options = {
        "cpp.cxx": (f"{find_compiler()} {flags}",),
        "cpp.march": "",  # only the vector extension of `get_cpu_target`, not -march=native
        "cpp.threads": 1,  # a failed bounds check in an OpenMP region would abort the process
        "aot_inductor.check_lowerbound": False,  # AOTI_RUNTIME_CHECK_INPUTS would reject size 1
        "aot_inductor.enable_line_tables": False,
        "aot_inductor.metadata": dict(metadata),
    }
    package = BytesIO()
    try:
        aoti_compile_and_package(program, package_path=package, inductor_configs=options)
    except (exc.CppCompileError, exc.InductorError) as error:
        cause = next((line for line in str(error).splitlines() if "error:" in line), str(error))
        raise InvalidInputError(f"format=aoti cannot compile this model: {cause:.400}") from error
    with ZipFile(package) as source, ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".cpp"):  # unused, and its comments contain local paths
                target.writestr(name, source.read(name))


def write_aoti(model: Transformer, output_directory: Path) -> None:
    *paths, weights_path = (output_directory / name for name in EXPORT_FILES["aoti"])
    weights = save_weights(model, weights_path)
    metadata = {"cpu_target": get_cpu_target(), "weight_shapes": format_shapes(weights)}
    with guard_tracing("aoti"):
        for path, program in zip(paths, export_programs(model, weights), strict=True):
            compile_program(program, metadata, path)


WRITERS = {"onnx": write_onnx, "pt2": write_pt2, "aoti": write_aoti}
