import os
import shutil
import subprocess
import sys
from pathlib import Path

import small

from archlab.runs.storage import read_result


def test_installed_wheel_trains_outside_checkout(tmp_path):
    site = tmp_path / "site"
    install = "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target"
    subprocess.run([sys.executable, *install, site, Path(__file__).parents[1]], check=True)
    shutil.copy(site / "archlab/conf/size/tiny.yaml", site / "archlab/conf/size/shipped.yaml")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    process = small.run_command("train", "size=shipped", *small.RUN, **options)
    assert process.returncode == 0, process.stderr
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert read_result(run_directory)["status"] == "finished"
    assert str(run_directory.relative_to(tmp_path)) in process.stdout
