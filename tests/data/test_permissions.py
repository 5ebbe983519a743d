"""An unreadable path is an error. It never counts as missing, and never starts a download."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from archlab.data import files, hub, named, pixels, pretrained, tables
from archlab.errors import InvalidInputError
from archlab.pretrained.run import RunSource

NOBODY_UID = 65534


@contextmanager
def drop_privileges():
    """Root ignores permissions, so run as another user. The saved uid stays 0."""
    if os.geteuid() != 0:
        yield
        return
    os.setresuid(NOBODY_UID, NOBODY_UID, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@pytest.fixture(autouse=True)
def locked_directory(tmp_path, write, monkeypatch):
    """Tests use relative paths, because only the owner can traverse the parents of `tmp_path`."""
    for name in ("shards/open/a.txt", "shards/locked/a.txt", "shards/locked/scan/a/b.txt"):
        write(name, "text")
    for path in (tmp_path, tmp_path / "shards", tmp_path / "shards/open"):
        path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ARCHLAB_DATA", "shards/locked")
    monkeypatch.setattr(hub, "is_hub_reachable", lambda: pytest.fail("contacted the Hub"))
    directory = tmp_path / "shards/locked"
    directory.chmod(0)
    yield directory
    directory.chmod(0o755)


READERS = {
    "file": lambda: files.find_files("shards/locked/a.txt", "key"),
    "zip member": lambda: files.find_files("shards/locked/a.zip/a.txt", "key"),
    "glob": lambda: files.find_files("shards/*/a.txt", "key"),
    "recursive glob": lambda: files.find_files("shards/**/*.txt", "key"),
    "trailing recursive glob": lambda: files.find_files("shards/**", "key"),
    "named set": lambda: named.resolve_dataset_file("scan/a/b.txt"),
    "saved dataset": lambda: tables.read_table(Path("shards/locked"), ["a"], "utf-8", None, None),
    "image": lambda: pixels.resolve_image_path("a.png", "line 1", Path("shards/locked")),
    "hub dataset": lambda: next(
        hub.Hub(name="shards/locked/a", train="train", source="a", target="b").iterate_tables(
            "train", []
        )
    ),
    "model directory": lambda: pretrained.find_model_file("shards/locked/model", "config.json"),
    "model file": lambda: pretrained.find_model_file("shards/locked", "config.json"),
    "tokenizer": lambda: pretrained.Pretrained(name="shards/locked/model").read_json(),
    "run": lambda: RunSource("shards/locked"),
}


@pytest.mark.parametrize("reader", READERS)
def test_unreadable_path_raises_permission_denied(reader):
    with (
        drop_privileges(),
        pytest.raises(InvalidInputError, match=r"shards/locked.*: Permission denied"),
    ):
        READERS[reader]()


def test_glob_needs_read_permission_only_where_it_lists(locked_directory):
    locked_directory.chmod(0o111)
    with drop_privileges():
        assert len(files.find_files("shards/*/a.txt", "key")) == 2
        with pytest.raises(InvalidInputError, match=re.escape("Cannot search shards/locked/")):
            files.find_files("shards/*/*.txt", "key")


def test_glob_ignores_unreadable_directory_that_it_does_not_match():
    with drop_privileges():
        assert files.find_files("shards/o*/*.txt", "key") == [Path("shards/open/a.txt")]


@pytest.mark.parametrize("name", ["missing", "shards/open/a.txt/child", "a" * 5000, "a\0"], ids=len)
def test_impossible_path_does_not_exist(name):
    assert not files.path_exists(Path(name))
