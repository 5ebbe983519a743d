import importlib.util
import subprocess
import sys

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_command_exits_without_leak_warnings():
    """Triton's bindings print them if the last garbage collection does not free their objects."""
    code = "from archlab.cli import command; command(lambda: __import__('triton'))()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
