import importlib
import sys
from pathlib import Path

import pytest

from archlab.errors import ExecutionError, InvalidInputError
from archlab.launch.local import Local
from archlab.training.run import run_job


class Lab:
    """A user's working directory. Each command imports its modules anew, as a process would."""

    def __init__(self, call):
        self.call_main, self.trained = call, []

    def write(self, name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    def edit(self, name, old, new):
        assert old in Path(name).read_text()
        self.write(name, Path(name).read_text().replace(old, new))

    def unload_modules(self):
        for name in [name for name in sys.modules if name.startswith("lab_")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def call(self, *arguments, code=0, **options):
        """Run a command, check its exit code, and return its output and errors as one text."""
        self.unload_modules()
        self.trained.clear()
        actual, output, errors = self.call_main(*arguments, **options)
        assert actual == code, errors
        return output + errors

    def launch(self, jobs):
        failures = {}
        for job in jobs:
            self.trained.append(job)
            try:
                run_job(job)
            except (InvalidInputError, ExecutionError) as error:
                failures[job.directory] = str(error)
        return failures


@pytest.fixture
def lab(tmp_path, monkeypatch, call):
    """Jobs run in this process, and `lab.trained` lists those of the last command."""
    lab = Lab(call)

    def launch_one(_, job):
        lab.trained.append(job)
        run_job(job)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(Local, "launch_jobs", lambda _, jobs: lab.launch(jobs))
    monkeypatch.setattr(Local, "launch_job", launch_one)
    monkeypatch.setattr("archlab.studies.reports.figures.KINDS", {})
    yield lab
    lab.unload_modules()
