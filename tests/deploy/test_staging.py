"""Export staging after SIGKILL, during a concurrent export, and with the user's files."""

import itertools
import multiprocessing
import signal
import sys

import pytest

from archlab.deploy import staging
from archlab.deploy.staging import JOURNAL, SCRATCH, stage_files
from archlab.errors import InvalidInputError

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def stage_until(out, should_kill):
    """Stage three files in a child process, which calls `should_kill` before each line of
    `staging` and sends itself SIGKILL if so. Return whether it was killed."""

    def trace_line(frame, event, argument):
        if frame.f_code.co_filename == staging.__file__:
            if event == "line" and should_kill():
                signal.raise_signal(signal.SIGKILL)
            return trace_line

    def stage_old_files():
        sys.settrace(trace_line)
        with stage_files(out, "a") as scratch:
            for name in "abc":
                (scratch / name).write_text("old")

    process = multiprocessing.get_context("fork").Process(target=stage_old_files, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def stage_new_files(out):
    with stage_files(out, "a") as scratch:
        for name in "az":
            (scratch / name).write_text("new")


def read_tree(directory):
    paths = directory.rglob("*")
    return {str(p.relative_to(directory)): p.is_file() and p.read_text() for p in paths}


@pytest.mark.parametrize("out_exists", [False, True])
def test_retry_succeeds_after_sigkill_at_each_line(tmp_path, out_exists):
    moved_counts = set()
    for line_count in itertools.count():
        root = tmp_path / str(line_count)
        out = root / "parent" / "out"
        (out if out_exists else root).mkdir(parents=True)
        is_killed = stage_until(out, iter([False] * line_count + [True]).__next__)
        moved = {name for name in "abc" if (out / name).exists()}
        assert "a" not in moved or len(moved) == 3
        expected = dict.fromkeys("abc", "old")
        if len(moved) < 3 or (out / JOURNAL).exists():  # otherwise the export had finished
            moved_counts.add(len(moved))
            stage_new_files(out)
            expected = dict.fromkeys("az", "new")
        assert read_tree(out) == expected and len(read_tree(root)) == len(expected) + 2
        if not is_killed:
            break
    assert moved_counts == {0, 1, 2, 3}


@pytest.mark.parametrize("is_edit", [False, True])
def test_retry_preserves_user_files(tmp_path, is_edit):
    moved = tmp_path / "b"
    assert stage_until(tmp_path, moved.exists)
    user_file = moved if is_edit else tmp_path / "a"
    user_file.write_text("own")
    with pytest.raises(InvalidInputError, match=f"contains {user_file.name}"):
        stage_new_files(tmp_path)
    assert user_file.read_text() == "own" and moved.exists()
    user_file.unlink()
    stage_new_files(tmp_path)
    assert read_tree(tmp_path) == dict.fromkeys("az", "new")


def test_file_created_during_export_is_not_overwritten(tmp_path):
    with (
        pytest.raises(InvalidInputError, match="contains a"),
        stage_files(tmp_path, "a") as scratch,
    ):
        (scratch / "a").write_text("new")
        (tmp_path / "a").write_text("own")
    assert read_tree(tmp_path) == {"a": "own"}


def test_second_export_preserves_live_scratch_directory(tmp_path):
    with stage_files(tmp_path, "a") as scratch:
        (scratch / "a").write_text("first")
        with pytest.raises(InvalidInputError, match="Another export is writing"):
            stage_new_files(tmp_path)
        assert read_tree(tmp_path) == {JOURNAL: "", SCRATCH: False, f"{SCRATCH}/a": "first"}
    assert read_tree(tmp_path) == {"a": "first"}
