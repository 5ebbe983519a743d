"""Commands replace only the files that they wrote, and write them with the default mode."""

import errno
import itertools
import os
import shutil
import stat
from pathlib import Path

import pytest
import small

from archlab.errors import InvalidInputError
from archlab.runs import outputs
from archlab.runs.outputs import OutputDirectory
from archlab.runs.storage import write_text
from archlab.studies.reports import documents
from archlab.studies.reports.reporting import check_report_directory, report

RELEASED = Path(__file__).parent / "released/0.3.1"
OLD_FILES = {"report.md": b"1", "figures/curves.pdf": b"1", "figures/stale.pdf": b"1"}
NEW_FILES = {"report.md": b"2", "figures/curves.pdf": b"2", "figures/new.pdf": b"2"}


def read_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_checked(path, files, kind="report"):
    directory = OutputDirectory(path, kind)
    directory.check_files(files)
    directory.write_files(files)


def replace_by_symlink(path):
    """The target has the content that archlab wrote, so only the link itself is a conflict."""
    path.symlink_to(path.rename(path.parents[1] / "target"))


def replace_by_file(path):
    shutil.rmtree(path)
    path.write_text("user")


CONFLICTS = {
    "report.md was modified": lambda out: (out / "report.md").write_text("user"),
    "new.pdf is not from archlab": lambda out: (out / "figures/new.pdf").write_text("user"),
    "report.md is a symlink": lambda out: replace_by_symlink(out / "report.md"),
    "new.pdf is a symlink": lambda out: (out / "figures/new.pdf").symlink_to(out / "missing"),
    "figures is a symlink": lambda out: replace_by_symlink(out / "figures"),
    "figures is not a directory": lambda out: replace_by_file(out / "figures"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    previous_umask = os.umask(0o027)
    try:
        small.train_run(directory, "trainer.max_steps=2")
    finally:
        os.umask(previous_umask)
    return directory


def test_rerun_replaces_own_files_and_removes_unmodified_stale_ones(tmp_path):
    write_checked(tmp_path, OLD_FILES | {"figures/edited.pdf": b"1"})
    write_checked(tmp_path, {"scores.json": b"1"}, "evaluation")
    (tmp_path / "figures/edited.pdf").write_bytes(b"user")
    write_checked(tmp_path, NEW_FILES)
    assert read_files(tmp_path) == NEW_FILES | {"figures/edited.pdf": b"user", "scores.json": b"1"}


@pytest.mark.parametrize("message", CONFLICTS)
def test_conflict_is_rejected_by_check_and_backed_up_by_write(tmp_path, message):
    write_checked(out := tmp_path / "out", OLD_FILES)
    CONFLICTS[message](out)
    before = read_files(tmp_path)
    with pytest.raises(InvalidInputError, match=message):
        write_checked(out, NEW_FILES)
    assert read_files(tmp_path) == before

    OutputDirectory(out, "report").write_files(NEW_FILES)
    after = read_files(tmp_path)
    assert NEW_FILES.items() <= read_files(out).items()
    assert all(after[name] == before[name] for name in before if name.startswith("target"))
    assert (b"user" in after.values()) == (b"user" in before.values())
    assert any((out / "report-backup-1").rglob(message.split()[0]))


def test_stale_file_behind_symlink_is_kept(tmp_path):
    write_checked(out := tmp_path / "out", OLD_FILES)
    replace_by_symlink(out / "figures")
    write_checked(out, {"report.md": b"2"})
    assert read_files(tmp_path / "target").keys() == {"curves.pdf", "stale.pdf"}


@pytest.mark.parametrize("legacy", [False, True])
def test_retry_succeeds_after_interruption_at_any_rename(tmp_path, monkeypatch, legacy):
    def interrupt_or_call(function):
        def wrapper(*arguments):
            if next(calls) == failing_call:
                raise KeyboardInterrupt
            return function(*arguments)

        return wrapper

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, interrupt_or_call(getattr(Path, name)))
    old = {"report.md": b"![curves](figures/curves.svg)", "report-runs.csv": b"old runs"}
    old |= {"figures/curves.pdf": b"old pdf", "figures/curves.svg": b"old svg"}
    for failing_call in range(len(NEW_FILES) + 2 + legacy * len(old)):
        out, calls = tmp_path / str(failing_call), itertools.repeat(None)
        write_checked(out, old)
        if legacy:
            OutputDirectory(out, "report").manifest_path.unlink()
        calls = itertools.count()
        with pytest.raises(KeyboardInterrupt):
            write_checked(out, NEW_FILES)
        write_checked(out, expected := dict.fromkeys(NEW_FILES, b"3"))
        actual = read_files(out)
        backups = {actual.pop(name) for name in [*actual] if name.startswith("report-backup")}
        assert actual == expected
        assert backups == (set(old.values()) if legacy else set())


@pytest.mark.parametrize("content", ["", "[]", '{"report.md": 1}'])
def test_corrupt_manifest_is_treated_as_empty(tmp_path, content):
    write_checked(tmp_path, OLD_FILES)
    OutputDirectory(tmp_path, "report").manifest_path.write_text(content)
    with pytest.raises(InvalidInputError, match="not from archlab"):
        write_checked(tmp_path, NEW_FILES)


def test_write_error_names_the_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*/report\.md'"):
        outputs.write_bytes(tmp_path / "report.md", b"")


def test_report_keeps_user_figure_and_edit(run, tmp_path, call):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/curves.pdf").write_text("user")
    code, _, errors = call("report", run, f"out={tmp_path}")
    assert code == 2 and "curves.pdf is not from archlab" in errors
    assert read_files(tmp_path) == {"figures/curves.pdf": b"user"}
    with pytest.raises(InvalidInputError, match=r"curves\.pdf"):
        check_report_directory(tmp_path)

    report([run], tmp_path, back_up_conflicts=True)
    files = read_files(tmp_path)
    assert files.pop("report-backup-1/figures/curves.pdf") == b"user"
    assert files.keys() <= set(documents.list_file_names())
    check_report_directory(tmp_path)

    (tmp_path / "report.md").write_text("edit")
    code, _, errors = call("report", run, f"out={tmp_path}")
    assert code == 2 and "report.md was modified" in errors
    assert (tmp_path / "report.md").read_text() == "edit"


def test_report_of_0_3_1_is_backed_up_once(run, tmp_path, capsys):
    shutil.copytree(RELEASED / "study", out := tmp_path / "out", ignore=lambda *_: ["runs"])
    (out / "study.json").unlink()
    (out / "report.md").write_text("rewritten, without links to the figures")
    old = read_files(out)
    (out / "figures/diagram.svg").write_text("user")
    check_report_directory(out)
    report([run], out)
    assert "report-backup-1" in capsys.readouterr().err
    write_checked(out, NEW_FILES)
    backups = {f"report-backup-1/{name}": content for name, content in old.items()}
    assert read_files(out) == backups | NEW_FILES | {"figures/diagram.svg": b"user"}


@pytest.mark.parametrize("name", ["test.parquet", "test.hyp", "scores.json"])
def test_evaluate_rejects_user_file_before_loading(tmp_path, call, name):
    (tmp_path / name).write_text("user")
    code, _, errors = call("evaluate", "run=missing", f"out={tmp_path}")
    assert code == 2 and f"{name} is not from archlab" in errors
    assert read_files(tmp_path) == {name: b"user"}


def test_evaluate_reruns_with_and_without_manifest(run, tmp_path, call):
    for split in ("val", "test"):
        assert call("evaluate", f"run={run}", f"out={tmp_path}", f"split={split}")[0] == 0
    files = read_files(tmp_path)
    assert files.keys() == {"scores.json", "test.hyp", "test.parquet"}
    OutputDirectory(tmp_path, "evaluation").manifest_path.unlink()  # as 0.3.1 left it
    (tmp_path / "test.hyp").write_text("edit")
    assert call("evaluate", f"run={run}", f"out={tmp_path}")[0] == 0
    assert (tmp_path / "evaluation-backup-1/test.hyp").read_text() == "edit"
    assert (tmp_path / "test.hyp").read_bytes() == files["test.hyp"]


def test_run_files_follow_umask(run):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in run.glob("[!.]*.*")}
    assert modes == dict.fromkeys([*modes, "model.safetensors"], 0o640)


def test_stale_temporary_symlink_is_not_followed(tmp_path):
    (tmp_path / "target").write_text("user")
    (tmp_path / ".file.partial").symlink_to("target")
    write_text(tmp_path / "file", "new")
    assert read_files(tmp_path) == {"target": b"user", "file": b"new"}
