"""Dependency pins, installation hints, and the scripts that set up the virtual environment."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from archlab import errors

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def test_constraints_pin_every_direct_dependency_within_its_range():
    lines = (line.partition("#")[0] for line in (ROOT / "constraints.txt").read_text().splitlines())
    pins = dict(line.strip().split("==") for line in lines if line)
    requirements = map(Requirement, chain(PROJECT["dependencies"], *EXTRAS.values()))
    ranges = [(canonicalize_name(r.name), r.specifier) for r in requirements if r.name != "archlab"]
    assert {name for name, _ in ranges} == set(pins)
    assert [name for name, specifier in ranges if pins[name] not in specifier] == []


@pytest.mark.parametrize("extra", errors.EXTRA_REQUIREMENTS)
def test_install_hint_lists_requirements_of_extra(extra, monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 14, 0))
    with pytest.raises(errors.InvalidInputError, match="missing_module is not installed") as raised:
        errors.import_optional("missing_module", extra)
    requirements = [requirement.partition(";")[0] for requirement in EXTRAS[extra]]
    command = shlex.split(str(raised.value).partition("run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", *requirements]


def test_install_hint_uses_uv_without_pip(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert "run: uv pip install --python " in errors.format_install_hint("slurm")


def test_deploy_hint_on_python_3_15_names_python_3_14(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(errors.InvalidInputError, match=r"deploy extra needs Python 3\.14"):
        errors.import_optional("missing_module", "deploy")


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def run_script(tmp_path):
    """Run a script in a checkout whose only Python on PATH is a pyenv shim that fails."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    write_script(tmp_path / "bin/python3.99", "exit 127")
    for tool in ("sed", "cat"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))

    def run_script(name, *arguments, **variables):
        variables = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)} | variables
        command = [f"scripts/{name}.sh", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run_script


@pytest.fixture
def interpreter(tmp_path):
    """The running Python, installed under pyenv but not on PATH."""
    path = tmp_path / ".pyenv/versions/any/bin/python3"
    path.parent.mkdir(parents=True)
    path.symlink_to(os.path.realpath(sys.executable))
    return path


def test_find_python_reports_missing_interpreter(run_script):
    result = run_script("find-python")
    assert result.returncode == 1 and "Install Python 3.99" in result.stderr


def test_find_python_skips_failing_shim(run_script, interpreter):
    assert run_script("find-python").stdout == f"{interpreter}\n"
    assert run_script("find-python", VERSION).stdout == f"{interpreter}\n"
    assert "found no Python 3.99" in run_script("find-python", "3.99").stderr


def test_find_python_prefers_python_version_file(run_script, interpreter, tmp_path):
    write_script(tmp_path / "bin/python3.99", '[ "$4" = 3.99 ] && echo preferred')
    write_script(tmp_path / "bin/python3", '[ "$4" != 3.99 ] && echo default')
    assert run_script("find-python").stdout == "preferred\n"


def test_find_python_rejects_unsupported_version(run_script, interpreter, tmp_path):
    (tmp_path / "pyproject.toml").write_text('requires-python = ">=3.99"\n')
    assert "found no Python 3.99 or later" in run_script("find-python").stderr


def test_python_variable_overrides_search(run_script, interpreter):
    assert run_script("find-python", PYTHON=sys.executable).stdout == f"{sys.executable}\n"
    result = run_script("find-python", PYTHON="python3.99")
    assert result.returncode == 1 and "PYTHON=python3.99 is not a working" in result.stderr


def test_ensure_venv_replaces_broken_environment_once(run_script, interpreter, tmp_path):
    venv = tmp_path / ".venv"
    write_script(venv / "bin/python", "exit 1")
    (venv / "pyvenv.cfg").touch()
    (venv / ".installed").touch()
    assert "Replacing .venv" in run_script("ensure-venv", ".venv").stdout
    assert (venv / "bin/pip").exists() and not (venv / ".installed").exists()
    result = run_script("ensure-venv", ".venv")
    assert (result.returncode, result.stdout) == (0, "")
