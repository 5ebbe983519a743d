"""The data options in conf/: generated tasks, named datasets and the Hub."""

import gzip
import io
import json
import os
import socket
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import yaml
from hydra.utils import get_class

from archlab.data import named, rows
from archlab.data.generated import Addition, Copy, Reverse, Scan, ScanFiles
from archlab.data.sources import SPLITS
from archlab.data.tokenizer import Bpe
from archlab.errors import InvalidInputError

CONF = Path(__file__).parents[2] / "conf"


def instantiate_option(name, /, **overrides):
    config = yaml.safe_load((CONF / f"{name}.yaml").read_text(encoding="utf-8"))
    keys = config.get("data", config) | overrides
    return get_class(keys.pop("_target_"))(**keys)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("data/scan", {"split": "lenght"}),
        ("data/scan", {"holdout": 0.5}),
        ("data/scan", {"max_length": 10**6}),
        ("data/scan", {"bleu_tokenize": "13b"}),
        ("data/copy", {"train_lengths": [5, 2]}),
        ("data/copy", {"test_lengths": "long"}),
        ("data/copy", {"train_examples": 0}),
        ("data/multi30k", {"target": "en"}),
        ("data/multi30k", {"train": []}),
        ("data/e2e", {"source": -1}),
        ("data/e2e", {"delimiter": "::"}),
        ("data/e2e", {"quoted": "no"}),
        ("data/text", {"context": 1}),
        ("tokenizer/bpe", {"vocab_size": 100}),
        ("objective/prefix-lm", {"prefix": 1}),
    ],
    ids=str,
)
def test_invalid_value_error_names_key(name, keys):
    with pytest.raises(InvalidInputError, match=rf"{name.split('/')[0]}\.{next(iter(keys))}"):
        instantiate_option(name, **keys)


def count_pairs(source, split):
    return Counter((text, target) for text, [target] in source.rows(split))


@pytest.mark.parametrize(
    ("split", "pattern"),
    [("length", "length_split/*{}*"), ("add-jump", "add_prim_split/*{}_addprim_jump.txt")],
)
def test_generated_scan_matches_published_files(public, split, pattern):
    for split_name in ("train", "test"):
        published = ScanFiles(**{split_name: str(public("scan") / pattern.format(split_name))})
        assert count_pairs(Scan(split=split), split_name) == count_pairs(published, split_name)


def test_scan_simple_split_has_published_sizes():
    train, test = (count_pairs(Scan(), split) for split in ("train", "test"))
    assert (len(train), len(test), len(train + test)) == (16_728, 4182, 20_910)
    assert ("jump twice after turn left", "I_TURN_LEFT I_JUMP I_JUMP") in train + test


@pytest.mark.parametrize(
    ("task", "solve"),
    [
        (Copy, lambda words: words),
        (Reverse, lambda words: words[::-1]),
        (Addition, lambda words: list(str(sum(map(int, "".join(words).split("+")))))),
    ],
)
def test_generated_tasks_are_correct_and_disjoint(task, solve):
    source = task(train_lengths=[1, 3], test_lengths=[1, 5], train_examples=500, test_examples=300)
    train, test = (count_pairs(source, split) for split in ("train", "test"))
    assert (train.total(), test.total()) == (500, 300)
    assert train == count_pairs(source, "train")
    assert not train & test
    assert all(target.split() == solve(text.split()) for text, target in train + test)
    for pairs, max_length in ((train, 3), (test, 5)):
        assert {len(text.split("+")[0].split()) for text, _ in pairs} == {*range(1, max_length + 1)}


@pytest.mark.parametrize(
    ("name", "folder", "examples", "references"),
    [
        ("multi30k", "multi30k", [29_000, 1014, 1000], 31_014),
        ("multi30k-tok", "multi30k", [29_000, 1014, 1000], 31_014),
        ("scan-files", "scan", [15_892, 836, 4182], 20_910),
        ("tatoeba", "tatoeba", [19_883, 1036, 1036], 22_075),
        ("scitldr", "scitldr", [1992, 619, 618], None),
        ("e2e", "e2e", [42_061, 547, 630], 42_061 + 4672 + 4693),
        ("tinyshakespeare", "tinyshakespeare", None, 40_000),
    ],
)
def test_named_datasets_have_expected_counts(public, name, folder, examples, references):
    public(folder)
    cached_splits = [rows.load_split(instantiate_option(f"data/{name}"), split) for split in SPLITS]
    assert not cached_splits[0].skipped
    assert examples in (None, [len(cached_split.rows.sources) for cached_split in cached_splits])
    assert references in (
        None,
        sum(len(cached_split.rows.references) for cached_split in cached_splits),
    )


def test_wikitext_bytes_are_preserved(public):
    expected = (public("wikitext2") / "test.txt").read_bytes()
    assert (
        rows.load_split(instantiate_option("data/wikitext2"), "test")
        .rows.references.flatten()
        .tobytes()
        == expected
    )


@pytest.fixture
def origin(server, monkeypatch):
    monkeypatch.delenv("ARCHLAB_DATA", raising=False)
    monkeypatch.setattr(named, "HOST", server.url)
    return server


def test_named_dataset_download_is_cached(origin):
    requested_paths = []

    def handle_request(path):
        requested_paths.append(path.rpartition("/task1/")[2])
        return gzip.compress(path[-5:-3].encode())

    origin.answer = handle_request
    for _ in range(2):
        assert list(instantiate_option("data/multi30k").rows("test")) == [("en", ["de"])]
    assert requested_paths == ["raw/test_2016_flickr.en.gz", "raw/test_2016_flickr.de.gz"]


@pytest.mark.parametrize(
    ("name", "member", "text"),
    [("tatoeba", "cmn.txt", "b\ta\tcredit"), ("e2e", "e2e-dataset/trainset.csv", "mr,ref\na,b")],
)
def test_downloaded_archive_is_read_without_extraction(origin, name, member, text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member, text), archive.writestr("README", "")
    origin.answer = lambda path: buffer.getvalue() if path.endswith(".zip") else None
    assert list(instantiate_option(f"data/{name}").rows("train")) == [("a", ["b"])]


@pytest.mark.parametrize("reply", [None, (b"cut", {"Content-Length": 99})], ids=["404", "short"])
def test_failed_download_names_local_path_and_is_not_cached(origin, reply):
    origin.answer = lambda path: reply
    with pytest.raises(
        InvalidInputError, match=r"Put the file at \$ARCHLAB_DATA/tinyshakespeare/input.txt"
    ):
        named.resolve_dataset_file("tinyshakespeare/input.txt")
    origin.answer = lambda path: b"whole"
    assert named.resolve_dataset_file("tinyshakespeare/input.txt").read_text() == "whole"


def test_download_timeout_raises_input_error(monkeypatch):
    from huggingface_hub import constants

    with socket.create_server(("127.0.0.1", 0)) as unresponsive_socket:
        url = f"http://127.0.0.1:{unresponsive_socket.getsockname()[1]}"
        monkeypatch.delenv("ARCHLAB_DATA", raising=False)
        monkeypatch.setattr(named, "HOST", url)
        monkeypatch.setattr(named, "TIMEOUT", 0.05)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(InvalidInputError, match=r"timed out.*ARCHLAB_DATA"):
            rows.load_split(instantiate_option("data/scitldr"), "train")
        with pytest.raises(InvalidInputError, match=r"Cannot reach.*data=table"):
            rows.load_split(
                instantiate_option("data/hub", name="a/b", source="en", target="de"), "train"
            )


HUB_CLIENT_SCRIPT = """
from archlab.data.hub import Hub
from archlab.data.pretrained import Pretrained

source = Hub(name="a/b", source="en", target="de", train="train[1:]", val="validation")
print(list(source.rows("train")), Pretrained("a/model").train([], False).size)
try:
    list(source.rows("val"))
except ValueError as error:
    print(error)
"""


def test_hub_dataset_and_tokenizer_load(server, tmp_path):
    records = [{"translation": {"en": f"e{n}", "de": f"d{n}"}} for n in range(3)]
    hub_files = {
        "README.md": b"A set.",
        "train.jsonl": "\n".join(map(json.dumps, records)).encode(),
        "tokenizer.json": Bpe().train([], False).backend.to_str().encode(),
    }
    commit = "0" * 40
    entry = {
        "type": "file",
        "path": "train.jsonl",
        "size": len(hub_files["train.jsonl"]),
        "oid": "1",
    }

    def handle_request(path):
        name = path.partition("?")[0].rpartition("/")[2]
        if "/resolve/" in path:
            headers = {"X-Repo-Commit": commit, "ETag": f'"{len(name)}"'}
            return hub_files.get(name), headers | {"X-Error-Code": "EntryNotFound"}
        if "/tree/" in path and name != commit:
            return None, {"X-Error-Code": "EntryNotFound"}
        is_listing = "/tree/" in path or "/paths-info/" in path
        return json.dumps([entry] if is_listing else {"id": "a/b", "sha": commit}).encode()

    server.answer = handle_request
    settings = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | settings
    process = subprocess.run(
        [sys.executable, "-c", HUB_CLIENT_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert process.stdout.startswith("[('e1', ['d1']), ('e2', ['d2'])] 258\n"), process.stderr
    assert "data.val=null cuts it from train" in process.stdout


def test_data_modules_do_not_import_slow_libraries():
    code = "import sys, archlab.data.corpus, archlab.data.hub; print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"datasets", "pyarrow", "hydra", "lightning"} & set(process.stdout.split())
