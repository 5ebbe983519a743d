"""`archlab.export`, and the use of its output by `load`, `generate` and `evaluate`."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import pytest
import small
import torch
import torch._inductor.config
import torch.nn.functional as F
import yaml
from torch._inductor.runtime.runtime_utils import cache_dir

import archlab
from archlab.decoding import runtimes
from archlab.deploy.choice import MethodSpec
from archlab.deploy.compression import compress
from archlab.deploy.exporting import export_model
from archlab.deploy.method import SourceRun
from archlab.errors import ExecutionError, InvalidInputError
from archlab.model.ffn import Relu
from archlab.runs.storage import read_result

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
TEXTS = ["a b c", "", "d d f a b e c </s> g", "h c f e"]


class LengthDependentRelu(Relu):
    def activate(self, h):
        return h.relu() * (2 if len(h) > 40 else 1)


class NormalisedSquaredRelu(Relu):
    def activate(self, h):
        halves = h.relu().square().view(h.shape[0], 2, h.shape[1] // 2)
        return F.rms_norm(halves, [64]).reshape(h.shape[0], 128)


class StaticLengthView(Relu):
    def activate(self, h):
        return h.view(len(h), 128)


class WrongWhenExported(Relu):
    def activate(self, h):
        return h.relu() * (2 if torch.compiler.is_exporting() else 1)


class OutOfRangeWhenExported(Relu):
    def activate(self, h):
        return h[torch.arange(h.shape[0]) + int(torch.compiler.is_exporting())]


class CumulativeMax(Relu):
    def activate(self, h):
        return h.cummax(-1).values


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "a run, 模型"
    steps = "trainer.max_steps=120", "validation.every_steps=120", "batch.examples=16"
    small.train_run(directory, "size.width=32", "data.train_lengths=[3,4]", *steps)
    return directory


@pytest.fixture(scope="module")
def exported(run):
    export_model(str(run), "onnx", run.with_name("an export, 模型"))
    return run.with_name("an export, 模型")


def copy_run_with_ffn(run, directory, cls):
    """Copy `run` with another class, and without the records that would reveal the change."""
    shutil.copytree(
        run, directory, ignore=shutil.ignore_patterns("provenance.json", "test.parquet")
    )
    config = yaml.safe_load((directory / "config.yaml").read_text())
    config["ffn"]["_target_"] = f"{__name__}.{cls.__name__}"
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return str(directory)


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def read_contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def count_tensor_bytes(path):
    if not zipfile.is_zipfile(path):
        return path.stat().st_size * (path.suffix != ".onnx")
    with zipfile.ZipFile(path) as archive:
        return sum(
            x.file_size
            for x in archive.infolist()
            if "/data/" in x.filename and "/aotinductor/" not in x.filename  # native code
        )


def run_torch_example(directory, format):
    """Run the PyTorch example for `format` in docs/export.md, and return its logits."""
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    code = code[{"pt2": 1, "aoti": 2}[format]].replace("EXPORT", str(directory))
    inputs = {"source": [[5, 9]], "lengths": [2], "tokens": [[0]]}
    namespace = {name: torch.tensor(x) for name, x in inputs.items()}
    exec(f"import safetensors.torch, torch\n{code}", namespace)
    return namespace["logits"]


def run_onnx_example(directory, text):
    """Run the ONNX example in docs/export.md, in a process that cannot import archlab or torch."""
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1]
    guard = "import sys; sys.modules.update(archlab=None, torch=None, onnx=None)\n"
    command = [sys.executable, "-c", guard + code, directory, text]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode()[:-1]


@pytest.mark.parametrize("format", ["onnx", "pt2", pytest.param("aoti", marks=pytest.mark.slow)])
def test_export_matches_run_outputs_and_scores(run, format, call, tmp_path):
    before = {path: path.read_bytes() for path in run.iterdir()}
    out = tmp_path / "new" / "out"
    code, stdout, stderr = call("export", f"run={run}", f"format={format}", f"out={out}")
    assert (code, stderr) == (0, "") and "PyTorch's to within" in stdout
    assert before == {path: path.read_bytes() for path in run.iterdir()}
    names = {*runtimes.EXPORT_FILES[format], "config.yaml", "tokenizer.json", "export.json"}
    assert list_names(out) == names and list_names(tmp_path) == {"new"}
    if format != "onnx":
        with pytest.raises(InvalidInputError, match="trust=true"):
            archlab.load(out)
    reference, loaded_export = archlab.load(run), archlab.load(out, trust=format != "onnx")
    for search in ("greedy", "sample", "beam"):
        assert loaded_export.generate(TEXTS, decode=search) == reference.generate(
            TEXTS, decode=search
        )
    assert loaded_export.score(TEXTS, TEXTS[::-1]) == pytest.approx(
        reference.score(TEXTS, TEXTS[::-1]), abs=1e-3
    )
    weight_bytes = (run / "model.safetensors").stat().st_size
    assert len({(out / name).stat().st_mode for name in names}) == 1
    if format != "onnx":
        assert torch.allclose(
            run_torch_example(out, format),
            small.compute_logits(reference.model, [([5, 9], [1])])[0],
            atol=1e-4,
        )
    for path in (ROOT, Path(torch.__file__).parent, Path(cache_dir())):
        assert not any(
            bytes(path) in read_contents(out / name) for name in runtimes.EXPORT_FILES[format]
        )
    stored_bytes = sum(count_tensor_bytes(out / name) for name in runtimes.EXPORT_FILES[format])
    assert stored_bytes == pytest.approx(weight_bytes, rel=0.05)


def test_retry_succeeds_after_sigkill(call, tmp_path):
    """The command is killed with graphs in its scratch directory. See also `test_staging`."""
    program = (
        "import signal, archlab.export, archlab.deploy.exporting as exporting\n"
        "exporting.write_config = lambda *_: signal.raise_signal(signal.SIGKILL)\n"
        "archlab.export.main()"
    )
    source = ROOT / "tests/released/0.3.1/int8"  # its graphs are copied, which is quick
    arguments = f"run={source}", f"out={tmp_path}"
    killed = subprocess.run([sys.executable, "-c", program, *arguments], timeout=300)
    assert killed.returncode == -signal.SIGKILL and list(tmp_path.rglob("weights.bin"))
    assert call("export", *arguments)[0] == 0
    names = {*runtimes.EXPORT_FILES["onnx"], "config.yaml", "tokenizer.json", "export.json"}
    assert list_names(tmp_path) == names
    assert archlab.load(tmp_path).score(TEXTS, TEXTS) == archlab.load(source).score(TEXTS, TEXTS)


def test_generate_and_evaluate_accept_export(run, exported, call, tmp_path):
    (tmp_path / "in").write_text("\n".join(TEXTS) + "\n")
    files = f"input={tmp_path}/in", f"output={tmp_path}/out"
    assert call("generate", f"run={exported}", *files, "provider=cpu")[0] == 0
    assert (tmp_path / "out").read_text().split("\n")[:-1] == archlab.load(run).generate(TEXTS)
    scores, expected = json.loads(call("evaluate", f"run={exported}")[1]), read_result(run)["test"]
    assert scores["nll"] == pytest.approx(expected["nll"], abs=1e-5)
    assert scores["chrf"] == expected["chrf"] > 0


def test_documented_example_matches_generate(run, exported):
    expected = archlab.load(run).generate(TEXTS[:3])
    assert [run_onnx_example(exported, text) for text in TEXTS[:3]] == expected and len(
        set(expected)
    ) == 3


@pytest.mark.parametrize(
    "options", ["arch=prefix", "arch=decoder-only data=text objective=causal-lm data.context=16"]
)
def test_documented_example_supports_single_stack_models(options, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("a b c d e f g h i j k " * 200)
    options = options.replace("data=text", f"data=text data.train={tmp_path}/text").split()
    base_overrides = [
        o for o in small.RUN if "data=text" not in options or not o.startswith("data")
    ]
    monkeypatch.setattr(small, "RUN", base_overrides)
    small.train_run(tmp_path / "run", *options, "tokenizer=char")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    export_model(str(tmp_path / "run"), "onnx", Path())
    assert (
        run_onnx_example(".", "a b c")
        == archlab.load(tmp_path / "run").generate(["a b c"])[0]
        != ""
    )


def test_run_loading_ignores_export_file_names(run, exported, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    for name in ("model.pt", "step.onnx", "weights.bin", "export.json"):
        (directory / name).write_text("something else")
    assert archlab.load(directory).score(TEXTS, TEXTS) == archlab.load(run).score(TEXTS, TEXTS)


def test_graphs_are_standard_onnx(exported):
    for name in ("prefill.onnx", "step.onnx"):
        onnx.checker.check_model(exported / name, full_check=True)
        assert [x.domain for x in onnx.load(exported / name).opset_import] == [""]


@pytest.mark.parametrize(
    "kind", ["bart", "gpt2", *(pytest.param(k, marks=pytest.mark.slow) for k in ("t5", "llama"))]
)
def test_pretrained_model_export_matches_model(kind, tmp_path, call):
    import hub

    hub.save_model(kind, tmp_path / "hf")
    export_model(name := f"hf:{tmp_path}/hf", "onnx", tmp_path / "out")
    reference, loaded_export = (
        archlab.load(x, "decode.max_length=9") for x in (name, tmp_path / "out")
    )
    assert loaded_export.generate(hub.TEXTS) == reference.generate(hub.TEXTS)
    if kind == "bart":
        assert "has no data of its own" in call("evaluate", f"run={tmp_path}/out")[2]
    manifest = json.loads((path := tmp_path / "out/export.json").read_text())
    path.write_text(json.dumps(manifest | {"tokens": manifest["tokens"] | {"max_length": 9}}))
    assert run_onnx_example(tmp_path / "out", hub.TEXTS[0]) == reference.generate(hub.TEXTS[:1])[0]
    assert loaded_export.score(hub.TEXTS, hub.TEXTS) == pytest.approx(
        reference.score(hub.TEXTS, hub.TEXTS), 1e-4
    )


def test_quantised_run_exports_unchanged(run, tmp_path):
    compress(
        SourceRun(run), MethodSpec.from_overrides(["method=int8"]), tmp_path / "int8", timed=False
    )
    export_model(str(tmp_path / "int8"), "onnx", tmp_path / "out")
    expected = archlab.load(tmp_path / "int8").score(TEXTS, TEXTS)
    assert archlab.load(tmp_path / "out").score(TEXTS, TEXTS) == expected
    assert expected == pytest.approx(archlab.load(run).score(TEXTS, TEXTS), rel=0.1)
    with pytest.raises(InvalidInputError, match="compressed to ONNX"):
        export_model(str(tmp_path / "int8"), "pt2", tmp_path / "other")
    with pytest.raises(InvalidInputError, match="compressed for CPUs"):
        archlab.load(tmp_path / "out", device="gpu")


def test_custom_variant_export_requires_trust(run, tmp_path):
    source = copy_run_with_ffn(run, tmp_path / "run", NormalisedSquaredRelu)
    with pytest.raises(InvalidInputError, match="trust=true"):
        export_model(source, "onnx", tmp_path / "out")
    assert export_model(source, "onnx", tmp_path / "out", trust=True)["error"] < 1e-5


@pytest.mark.parametrize(
    ("ffn", "format", "error", "message"),
    [
        (WrongWhenExported, "onnx", ExecutionError, "does not give PyTorch's logits.*they differ"),
        pytest.param(
            *(
                OutOfRangeWhenExported,
                "onnx",
                ExecutionError,
                r"logits.*\.onnx failed.*as a constant",
            ),
            marks=pytest.mark.slow,
        ),
        (LengthDependentRelu, "onnx", InvalidInputError, "format=onnx cannot trace"),
        (
            StaticLengthView,
            "aoti",
            InvalidInputError,
            r"format=aoti cannot trace.*x.shape\[0\] for len",
        ),
        (CumulativeMax, "onnx", InvalidInputError, "cannot trace.*cummax"),
    ],
)
def test_failed_export_leaves_no_files(run, tmp_path, capfd, ffn, format, error, message):
    source = copy_run_with_ffn(run, tmp_path / "run", ffn)
    with pytest.raises(error, match=message):
        export_model(source, format, tmp_path / "deep" / "out", trust=True)
    assert list_names(tmp_path) == {"run"} and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("format=onxx", "Did you mean onnx?"),
        ("format=torchscript", "Export the original run with format=aoti"),
        ("provider=openvino", "Choose from: cpu, cuda, tensorrt"),
        ("format=pt2 provider=tensorrt", "Use format=onnx"),
        ("decode=beam", "decode cannot be set here"),
        ("out={run}/inside", "in the run's directory"),
        ("out={exported}", "not an empty directory"),
        ("out={exported}/weights.bin", "not an empty directory"),
        ("run={exported}", "is an export already"),
        ("run={run}/nowhere", "does not exist"),
    ],
)
def test_invalid_arguments_are_rejected(run, exported, call, tmp_path, arguments, message):
    overrides = [word.format(run=run, exported=exported) for word in arguments.split()]
    code, _, stderr = call("export", f"run={run}", f"out={tmp_path}/out", *overrides)
    assert code == 2 and message in stderr and not list_names(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "keys", "message"),
    [
        (["decode.precision=bf16-true"], {}, "32-true"),
        (["attention=sdpa"], {}, "attention cannot be set"),
        ([], {"device": "cpu", "provider": "cuda"}, "contradicts"),
        ([], {"device": "tpu"}, "must be auto, cpu or gpu"),
    ],
)
def test_unsupported_load_options_are_rejected(exported, overrides, keys, message):
    with pytest.raises(InvalidInputError, match=message):
        archlab.load(exported, *overrides, **keys)


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_unavailable_provider_does_not_fall_back_to_cpu(
    run, exported, provider, monkeypatch, tmp_path
):
    library = runtimes.import_onnxruntime()
    with pytest.raises(InvalidInputError, match="has none"):
        archlab.load(run, provider=provider)
    monkeypatch.setattr(library, "get_available_providers", lambda: runtimes.PROVIDERS["cpu"])
    with pytest.raises(InvalidInputError, match="this ONNX Runtime lacks"):
        export_model(str(run), "onnx", tmp_path / "out", provider)
    with pytest.raises(InvalidInputError, match="this ONNX Runtime lacks"):
        archlab.load(exported, device="gpu")
    # A provider whose libraries are missing is still listed, but sessions silently omit it.
    session = types.SimpleNamespace(get_providers=lambda: runtimes.PROVIDERS["cpu"])
    monkeypatch.setattr(library, "get_available_providers", lambda: runtimes.PROVIDERS["tensorrt"])
    monkeypatch.setattr(library, "InferenceSession", lambda *_, **__: session)
    with pytest.raises(InvalidInputError, match="did not start"):
        archlab.load(exported, provider=provider)
    assert not list_names(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_gpu_provider_error_is_within_tolerance(run, provider, tmp_path):
    if (
        runtimes.PROVIDERS[provider][0]
        not in runtimes.import_onnxruntime().get_available_providers()
    ):
        pytest.skip("needs onnxruntime-gpu")
    assert export_model(str(run), "onnx", tmp_path / "out", provider)["error"] < 1e-2


@pytest.mark.parametrize("name", [*runtimes.EXPORT_FILES["onnx"], "export.json"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 300)])
def test_corrupt_export_is_rejected(exported, tmp_path, name, harm):
    harm(shutil.copytree(exported, tmp_path / "copy") / name)
    with pytest.raises(InvalidInputError, match=re.escape(str(tmp_path))):
        archlab.load(tmp_path / "copy")


@pytest.mark.parametrize("location", ["../weights.bin", "{outside}", "link"])
def test_external_data_outside_export_directory_is_rejected(exported, tmp_path, location):
    directory = shutil.copytree(exported, tmp_path / "copy")
    outside = shutil.copy(directory / "weights.bin", tmp_path)
    (directory / "link").symlink_to(outside)
    graph = onnx.load(directory / "step.onnx", load_external_data=False)
    entries = [entry for tensor in graph.graph.initializer for entry in tensor.external_data]
    entries[0].value = location.format(outside=outside)
    (directory / "step.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(InvalidInputError, match=r"step\.onnx is damaged: its checksum"):
        archlab.load(directory)
    manifest = json.loads((directory / "export.json").read_text())
    (directory / "export.json").write_text(json.dumps(manifest | {"checksums": {}}))
    with pytest.raises(InvalidInputError, match=r"step\.onnx does not load"):
        archlab.load(directory)


def test_torchscript_export_error_names_aoti(tmp_path):
    manifest = json.loads((ROOT / "tests/released/0.3.1/onnx/export.json").read_text())
    (tmp_path / "export.json").write_text(json.dumps(manifest | {"export": "torchscript"}))
    with pytest.raises(InvalidInputError, match="format=aoti"):
        archlab.load(tmp_path)


def test_missing_compiler_is_reported_before_loading(call, tmp_path):
    with torch._inductor.config.patch({"cpp.cxx": (None, str(tmp_path / "g++"))}):
        code, _, stderr = call("export", f"run={tmp_path}/a", "format=aoti", f"out={tmp_path}/b")
    assert code == 2 and "needs a C++ compiler" in stderr and not list_names(tmp_path)


def test_telemetry_is_disabled(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    values_at_import, library = [], types.SimpleNamespace(disable_telemetry_events=lambda: None)
    monkeypatch.setattr(
        runtimes,
        "import_optional",
        lambda *_: values_at_import.append(os.environ["ORT_DISABLE_TELEMETRY"]) or library,
    )
    runtimes.import_onnxruntime()
    assert values_at_import == ["1"]
