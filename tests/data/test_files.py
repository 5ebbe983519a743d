import bz2
import gzip
import io
import lzma
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest

from archlab.data import files
from archlab.data.sources import Parallel, Text
from archlab.errors import InvalidInputError

TEXT = "eins\n\n zwei\u2028\u2029\x85\x0c\r drei\t\n四\n"
LINES = TEXT.split("\n")[:-1]


def create_zip(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, TEXT)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", TEXT, "utf-8"),
        ("a.txt", TEXT[:-1], "utf-8"),
        ("a.txt", "\ufeff" + TEXT.replace("\n", "\r\n"), "utf-8"),
        ("a.txt", TEXT.replace("\n", "\r\r\n"), "utf-8"),
        ("a.txt", TEXT.encode("utf-16"), "utf-16"),
        ("a.txt", TEXT.encode("gb18030"), "gb18030"),
        ("a.GZ", gzip.compress(TEXT.encode()), "utf-8"),
        ("a.bz2", bz2.compress(TEXT.encode()), "utf-8"),
        ("a.xz", lzma.compress(TEXT.encode()), "utf-8"),
        ("a.zst", pa.compress(TEXT.encode(), "zstd", asbytes=True), "utf-8"),
        ("a.zip", create_zip("a.txt", "__MACOSX/._a.txt"), "utf-8"),
        ("数据 a,b=[c].txt", TEXT, "utf-8"),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_encodings_and_compressions_yield_same_lines(write, name, content, encoding):
    [path] = files.find_files(write(name, content), "key")
    assert list(files.read_lines(path, encoding)) == LINES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ok\ncafé\n".encode("cp1252"), r"a.txt, line 2, is not utf-8.*set the.key"),
        ("a.txt", TEXT.encode("utf-16-le"), "line 1, is not utf-8"),
        ("a.txt", bytes(range(256)), "line 1, is not utf-8"),
        ("a.txt", "a\rb\rc\r", "ends its lines with CR"),
        (
            "a.txt",
            "a\n" + "b" * (files.MAX_LINE_LENGTH + 1),
            "line 2, is over the limit of 1,000,000",
        ),
        ("a.gz", gzip.compress(TEXT.encode())[:-12], "Cannot read .*a.gz"),
        ("a.zst", pa.compress(TEXT.encode(), "zstd", asbytes=True)[:-5], "Cannot read .*a.zst"),
        *((f"a{ending}", TEXT, "Cannot read") for ending in files.COMPRESSED_SUFFIXES),
        ("a.zip", create_zip("x.txt", "y.txt"), "Name one file.*x.txt.*y.txt"),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_invalid_text_file_raises_input_error(write, name, content, message):
    with pytest.raises(InvalidInputError, match=message):
        list(files.read_lines(Path(write(name, content)), key="the.key"))


@pytest.mark.parametrize("encoding", ["utf-9", "hex", 8])
def test_unknown_encoding_raises_input_error(write, encoding):
    with pytest.raises(InvalidInputError, match=r"data\.encoding is"):
        list(files.read_lines(Path(write("a", "a")), encoding))


def test_archive_member_matches_full_path_or_suffix(write):
    archive = Path(write("a.zip", create_zip("set/x.txt", "set/y.txt")))
    assert (
        list(files.read_lines(archive / "set/x.txt"))
        == list(files.read_lines(archive / "y.txt"))
        == LINES
    )


def test_oversized_line_raises_with_bounded_memory(write):
    path = Path(write("a.gz", gzip.compress(b"a" * 10**6) * 1000))
    tracemalloc.start()
    with pytest.raises(InvalidInputError, match="over the limit"):
        list(files.read_lines(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


def test_standard_input_is_read_lazily_and_left_open(monkeypatch):
    stream = io.BytesIO(("\ufeff" + TEXT * 10_000).encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    lines = files.read_lines(None)
    assert [next(lines) for _ in LINES] == LINES
    lines.close()
    assert stream.tell() < 20_000


def read_parallel_rows(train):
    return list(Parallel(train=train, source="en", target="de").rows("train"))


def test_parallel_lines_stay_aligned(write, tmp_path):
    write("a.en", "a\u2028a\n\n\nd\x85\n\n\n")
    write("a.de.gz", gzip.compress("A\nB\u2029B\n\nD".encode()))
    expected = [("a\u2028a", ["A"]), ("", ["B\u2029B"]), ("", [""]), ("d\x85", ["D"])]
    assert read_parallel_rows(f"{tmp_path}/a") == expected


def test_unequal_parallel_files_raise_input_error(write, tmp_path):
    write("a.en", "x\n" * 100), write("a.de", "x\n" * 99)
    with pytest.raises(InvalidInputError, match=r"a\.en has 100 lines and .*a\.de has 99"):
        read_parallel_rows(f"{tmp_path}/a")


def test_shards_are_paired_by_name_and_deduplicated_across_compressions(write, tmp_path):
    for name in ("s1.en", "s1.de", "s2.de"):
        write(name, name)
    for name in ("s1.de", "s2.en"):
        write(f"{name}.gz", gzip.compress(name.encode()))
    assert read_parallel_rows(f"{tmp_path}/s*") == [("s1.en", ["s1.de"]), ("s2.en", ["s2.de"])]
    assert read_parallel_rows([f"{tmp_path}/s2"] * 2) == [("s2.en", ["s2.de"])] * 2
    write("s3.de", "x")
    with pytest.raises(InvalidInputError, match=r"s3\.de is unpaired"):
        read_parallel_rows(f"{tmp_path}/s*")
    with pytest.raises(InvalidInputError, match=r"data\.train: there is no file .*t\.en"):
        read_parallel_rows(f"{tmp_path}/t")


def test_running_text_chunks_preserve_content(write):
    text = TEXT + "word " * files.MAX_LINE_LENGTH + "x" * 2500 + "\n"
    chunks = [chunk for _, [chunk] in Text(train=write("a", text)).rows("train")]
    assert "".join(chunks) == text
    assert max(map(len, chunks)) <= 1000


def test_running_text_has_separate_line_limit(write, monkeypatch):
    monkeypatch.setattr(files, "MAX_DOCUMENT_LINE_LENGTH", 1000)
    with pytest.raises(InvalidInputError, match="line 1, is over the limit of 1,000 "):
        list(Text(train=write("a", "word " * 201)).rows("train"))


def test_zstd_frames_are_concatenated(write):
    path = Path(write("a.zst", pa.compress(TEXT.encode(), "zstd", asbytes=True) * 2))
    assert list(files.read_lines(path)) == LINES * 2


def test_corrupt_zstd_zip_member_raises_input_error(write):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("a.txt", TEXT)
    assert list(files.read_lines(Path(write("a.zip", buffer.getvalue())))) == LINES
    corrupt = buffer.getvalue().replace(b"\x28\xb5\x2f\xfd", b"\0\0\0\0")  # the frame's magic
    with pytest.raises(InvalidInputError, match=r"Cannot read .*a\.zip"):
        list(files.read_lines(Path(write("a.zip", corrupt))))
