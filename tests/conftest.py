import importlib.util
import io
import os
import signal
import sys

import pytest
import torch

from archlab.errors import format_install_hint

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARCHLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def call(monkeypatch, capsys):
    """Call a command's `main` in this process, and return its exit code, stdout and stderr."""

    def call(name, *arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        code = 0
        try:
            importlib.import_module(f"archlab.{name}").main()
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    return call


def pytest_configure(config):
    """Test models are too small to gain from threads, and workers would compete for cores."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # Background jobs and nohup inherit these signals as ignored, and archlab would keep that.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter):
    if not importlib.util.find_spec("onnxruntime"):
        hint = format_install_hint("deploy")
        terminalreporter.write_line(f"Tests that need onnxruntime are skipped. {hint}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
