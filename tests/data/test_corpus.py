import csv
import json
import multiprocessing
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from archlab.data import cache, corpus
from archlab.data.corpus import prepare_corpus, prepare_split
from archlab.data.objectives.language_model import CausalLM, PrefixLM
from archlab.data.objectives.seq2seq import Seq2Seq
from archlab.data.sources import Parallel, Table, Text
from archlab.data.tokenizer import Bpe, Char, Word
from archlab.errors import InvalidInputError

PAIRS = [(f"source {n}", f"target {n} é") for n in range(200)]
PROSE = "".join(f"Line {n} has 文字 and 🙂{' more' * (n % 7)}.\n\n" for n in range(200))


@pytest.fixture
def table(write):
    def table(**splits):
        paths = {
            name: write(f"{name}.jsonl", "\n".join(map(json.dumps, rows)))
            for name, rows in splits.items()
        }
        return Table(**paths, source=0, target=1)

    return table


def get_text_pairs(split):
    indices = np.arange(len(split))
    return list(zip(split.get_source_texts(indices), split.get_references(indices), strict=True))


def unpack_ids(batch):
    sources = batch.source.split(batch.source_lengths.tolist())
    targets = batch.target.split(batch.target_lengths.tolist())
    return [(s.tolist(), t.tolist()) for s, t in zip(sources, targets, strict=True)]


def test_batch_contains_source_ids_and_target_ids_with_eos(table):
    data = prepare_corpus(table(train=PAIRS, val=PAIRS[:2], test=PAIRS[:3]), Bpe(), Seq2Seq())
    encoded = [data.tokenizer.encode(list(PAIRS[i])) for i in (7, 150, 7)]
    batch = data.train.get_batch(np.array([7, 150, 7]))
    assert unpack_ids(batch) == [(s, [*t, data.tokenizer.eos]) for s, t in encoded]
    assert batch.target_lengths.tolist() == data.train.target_lengths[[7, 150, 7]].tolist()
    assert data.test.target_bytes.tolist() == [11] * 3
    assert data.train.get_batch(np.array([])).token_count == 0
    assert set(data.hashes) == {"train", "val", "test", "val_spans", "test_spans", "tokenizer"}


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "tsv", "parallel"])
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_pairs_round_trip_through_files_and_tokenizer(tmp_path, form, data):
    excluded = {"jsonl": "", "parquet": "", "csv": "\0\r"}.get(form, "\0\r\n\t\ufeff")
    characters = st.characters(codec="utf-8", exclude_characters=excluded) | st.sampled_from(
        [c for c in " \"',;|\\\t\n\r\x85\u2028" if c not in excluded]
    )
    text = st.text(characters, min_size=1).filter(str.strip)
    pairs = data.draw(st.lists(st.tuples(text, text), min_size=1, max_size=20))
    records = [{"src": s, "tgt": t} for s, t in pairs]
    path = tmp_path / f"data.{form}"
    source = Table(source="src", target="tgt", group=False, quoted=form == "csv")
    if form == "parallel":
        source = Parallel(source="src", target="tgt")
        for column in ("src", "tgt"):
            content = "".join(record[column] + "\n" for record in records)
            (tmp_path / f"{path.name}.{column}").write_bytes(content.encode())
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if form == "csv":
                csv.writer(file).writerows([("src", "tgt"), *pairs])
            elif form == "tsv":
                file.writelines(f"{s}\t{t}\n" for s, t in [("src", "tgt"), *pairs])
            else:
                file.writelines(json.dumps(r, ensure_ascii=False) + "\n" for r in records)
    source = replace(source, train=str(path), val=str(path), test=str(path), max_length=9999)
    prepared = prepare_corpus(source, Bpe(300), Seq2Seq())
    for split in (prepared.train, prepared.test):
        assert get_text_pairs(split) == [(s, [t]) for s, t in pairs]
        examples = unpack_ids(split.get_batch(np.arange(len(pairs))))
        assert [tuple(prepared.tokenizer.decode([s, t[:-1]])) for s, t in examples] == pairs


def test_blank_and_long_pairs_are_skipped_only_in_training(table):
    rows = [("a", "b"), ("", "c"), ("d", " "), ("e f g h i j", "k"), ("l", "m")]
    source = replace(table(train=rows, val=rows[:1], test=rows), max_length=4)
    data = prepare_corpus(source, Word(), Seq2Seq())
    assert get_text_pairs(data.train) == [("a", ["b"]), ("l", ["m"])]
    assert data.skipped == {
        "training pairs with a blank side": 2,
        "training pairs over data.max_length": 1,
    }
    assert get_text_pairs(data.test) == [(s, [t]) for s, t in rows]
    assert data.notes == ["Test examples with a blank side, kept and scored: 2."]


def test_references_are_grouped_for_test_and_expanded_for_training(table):
    rows = [("a", "x"), ("b", "y"), ("a", "zz"), ("b", "y")]
    source = table(train=[("a", ["x", "y"])], val=[("a", ["x", "y"]), ("a", "z")], test=rows)
    data = prepare_corpus(source, Char(), Seq2Seq())
    assert get_text_pairs(data.train) == [("a", ["x"]), ("a", ["y"])]
    assert get_text_pairs(data.val) == [("a", ["x", "y"]), ("a", ["z"])]
    assert get_text_pairs(data.test) == [("a", ["x", "zz"]), ("b", ["y", "y"])]
    assert data.test.target_lengths.tolist() == [2, 2]
    assert "4 test rows are 2 examples" in data.notes[0]
    assert len(prepare_corpus(replace(source, group=False), Char(), Seq2Seq()).test) == 4
    assert (
        len(prepare_corpus(table(train=PAIRS, test=[("b", "y")] * 3), Char(), Seq2Seq()).test) == 3
    )


def test_holdout_splits_are_disjoint_and_exclude_frequent_sources(table):
    rows = PAIRS + [(s, "other") for s, _ in PAIRS] + [(f"jump {n}", "J") for n in range(9)] * 50
    source = replace(table(train=rows), holdout=0.3)
    data = prepare_corpus(source, Bpe(), Seq2Seq())
    train, val, test = (
        {s for s, _ in get_text_pairs(split)} for split in (data.train, data.val, data.test)
    )
    assert len(val) == len(test) == round(0.3 * 209)
    assert len(train | val | test) == len(train) + len(val) + len(test) == 209
    assert {f"jump {n}" for n in range(9)} <= train
    assert {len(references) for _, references in get_text_pairs(data.test)} == {2}
    assert prepare_split(source, data.tokenizer, Seq2Seq(), "val").hashes == data.val.hashes


def test_overlapping_split_files_raise_input_error(write, tmp_path):
    for name in ("train.tsv", "test.tsv", "train.en", "train.de", "test.en", "test.de"):
        write(name, "a\tb\n")
    saved = str(Path(write("saved/state.json", "{}")).parent)
    for source in (
        Table(train=f"{tmp_path}/*.tsv", test=f"{tmp_path}/saved/../test.tsv", source=0, target=1),
        Table(train=saved, test=saved, source=0, target=1),
        Parallel(train=f"{tmp_path}/t*", test=f"{tmp_path}/test", source="en", target="de"),
    ):
        with pytest.raises(InvalidInputError, match=r"is in both data\.train and data\.test"):
            prepare_corpus(source, Char(), Seq2Seq())


def test_tokenizer_training_excludes_held_out_text(table):
    data = prepare_corpus(
        table(train=[(chr(0x4E00 + n), "x") for n in range(40)]), Char(), Seq2Seq()
    )
    assert set(data.train.source_lengths) == {1}
    assert set(data.val.source_lengths) == set(data.test.source_lengths) == {3}


def test_test_split_loads_without_training_data(table):
    source, tokenizer = table(test=PAIRS[:5]), Char().train([], False)
    assert len(prepare_split(source, tokenizer, Seq2Seq(), "test")) == 5
    with pytest.raises(InvalidInputError, match=r"Set data\.train"):
        prepare_corpus(source, tokenizer, Seq2Seq())


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": PAIRS[:2]}, "too small to cut test and val"),
        ({"train": [("a", "")]}, "data.train holds no example"),
        ({"train": PAIRS, "test": []}, "data.test holds no example"),
        ({"train": PAIRS, "test": [("", "a")]}, "data.test holds no example"),
        ({"train": PAIRS, "test": [("a", "b" * 70_000)]}, "Example 1 of data.test.*65,536"),
        ({"train": [(s * 300, t) for s, t in PAIRS[:9]]}, "longer than data.max_length=1024"),
    ],
)
def test_unusable_data_raises_input_error(table, splits, message):
    with pytest.raises(InvalidInputError, match=message):
        prepare_corpus(table(**splits), Char(), Seq2Seq())


def test_incompatible_objective_error_suggests_alternative(table):
    with pytest.raises(InvalidInputError, match="objective=seq2seq"):
        prepare_corpus(table(train=PAIRS), Bpe(), CausalLM())
    with pytest.raises(InvalidInputError, match="objective=prefix-lm"):
        prepare_corpus(Text(train="unread"), Bpe(), Seq2Seq())


@pytest.mark.parametrize(
    ("target", "chosen", "expected"),
    [
        ("A cat.", None, "13a"),
        ("一只猫。", None, "zh"),
        ("猫です。", None, "char"),
        ("猫", "none", "none"),
    ],
)
def test_bleu_tokenizer_matches_target_script(table, target, chosen, expected):
    source = replace(table(train=[(s, target) for s, _ in PAIRS]), bleu_tokenize=chosen)
    assert prepare_corpus(source, Char(), Seq2Seq()).bleu_tokenize == expected


@pytest.mark.parametrize("recipe", [Bpe(270), Word(), Char(258)], ids=repr)
@pytest.mark.parametrize("objective", [CausalLM(), PrefixLM(), PrefixLM(0.01)], ids=repr)
def test_windows_partition_text(write, recipe, objective):
    source = Text(train=write("a", PROSE), test=write("b", PROSE[:999] + "鸟\n"), context=13)
    data = prepare_corpus(source, recipe, objective)
    test = data.test
    assert "".join(s + t for s, [t] in get_text_pairs(test)) == PROSE[:999] + "鸟\n"
    tokens = [
        t for s, target in unpack_ids(test.get_batch(np.arange(len(test)))) for t in s + target
    ]
    assert data.tokenizer.decode([tokens]) == [PROSE[:999] + "鸟\n"]
    assert test.target_bytes.tolist() == [len(t.encode()) for _, [t] in get_text_pairs(test)]
    for (_, target), (_, [text]) in zip(
        unpack_ids(test.get_batch(np.arange(len(test)))), get_text_pairs(test), strict=True
    ):
        [decoded] = data.tokenizer.decode([target])
        assert decoded == text or "\ufffd" in decoded  # unless a cut falls inside a character
    assert set(data.train.source_lengths + data.train.target_lengths) == {13}
    assert test.target_lengths.min() > 0
    assert test.generates == data.train.source_lengths.all() == isinstance(objective, PrefixLM)
    assert not test.append_eos


def test_holdout_text_is_file_suffix(write):
    data = prepare_corpus(Text(train=write("a", PROSE), context=9999), Char(), CausalLM())
    split_texts = [
        "".join(t for _, [t] in get_text_pairs(s)) for s in (data.train, data.val, data.test)
    ]
    assert "".join(split_texts) == PROSE
    assert [
        round(len(text) / len(PROSE), 1)
        for text in (split_texts[0], split_texts[1] + split_texts[2])
    ] == [
        0.9,
        0.1,
    ]


def test_single_line_text_supports_holdout(write):
    data = prepare_corpus(Text(train=write("a", "word " * 1000), context=9999), Char(), CausalLM())
    split_texts = [
        "".join(t for _, [t] in get_text_pairs(s)) for s in (data.train, data.val, data.test)
    ]
    assert "".join(split_texts) == "word " * 1000 + "\n"
    assert min(map(len, split_texts)) >= 250


def test_span_hashes_match_only_for_same_scored_text(write, table):
    def collect_span_hashes(source, objective):
        return {prepare_corpus(source, r, objective).hashes["test_spans"] for r in (Bpe(), Char())}

    text = Text(train=write("a", PROSE), context=16)
    causal, prefix = collect_span_hashes(text, CausalLM()), collect_span_hashes(text, PrefixLM())
    assert (len(causal), len(prefix), len(causal | prefix)) == (1, 2, 3)
    assert len(collect_span_hashes(table(train=PAIRS), Seq2Seq())) == 1


def test_cache_is_keyed_by_content_and_options(table, tmp_path, monkeypatch):
    source = table(train=PAIRS)
    original_hashes = prepare_corpus(source, Bpe(), Seq2Seq()).hashes
    with monkeypatch.context() as patch:
        for owner, name in ((Table, "rows"), (Bpe, "train"), (corpus, "_encode_texts")):
            patch.setattr(owner, name, None)
        moved = replace(source, train=shutil.copy(source.train, str(tmp_path / "moved.jsonl")))
        assert prepare_corpus(moved, Bpe(), Seq2Seq()).hashes == original_hashes
    assert (
        prepare_corpus(source, Bpe(260), Seq2Seq()).hashes["tokenizer"]
        != original_hashes["tokenizer"]
    )
    assert (
        prepare_corpus(replace(source, source=1, target=0), Bpe(), Seq2Seq()).hashes
        != original_hashes
    )
    original_stat = (tmp_path / "train.jsonl").stat()
    table(train=[(s, t.replace("target", "tangle")) for s, t in PAIRS])
    os.utime(source.train, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert prepare_corpus(source, Bpe(), Seq2Seq()).hashes["train"] != original_hashes["train"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_concurrent_processes_build_cache_entry_once(tmp_path):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)

    def build(directory):
        with (tmp_path / "builds").open("a") as log:
            log.write("x")
        (directory / "value").write_bytes(bytes(10**7))

    def run_worker():
        barrier.wait()
        assert (cache.get_or_build_entry("kind", "key", build) / "value").stat().st_size == 10**7

    processes = [context.Process(target=run_worker) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert (tmp_path / "builds").read_text() == "x"


def test_failed_or_killed_build_leaves_no_partial_files():
    def raise_disk_full(directory):
        (directory / "half").touch()
        raise OSError(28, "No space left on device")

    with pytest.raises(InvalidInputError, match=r"No space left.*ARCHLAB_CACHE"):
        cache.get_or_build_entry("kind", "key", raise_disk_full)
    (cache.get_cache_directory() / "kind" / f"{cache.compute_digest('key')}.draft" / "half").mkdir(
        parents=True
    )
    assert not list(cache.get_or_build_entry("kind", "key", lambda directory: None).glob("[!.]*"))


def test_subsets_are_nested_and_affect_only_training_split(write):
    path = write("pairs.tsv", "a\tb\n" + "".join(f"{i}\t{i}{i}\n" for i in range(100)))

    def prepare_subset(size):
        return prepare_corpus(
            Table(train=path, source="a", target="b", subset=size), Bpe(), Seq2Seq()
        )

    full, medium, small = map(prepare_subset, (None, 20, 5))
    pairs = [set(c.train.get_source_texts(np.arange(len(c.train)))) for c in (small, medium, full)]
    assert [*map(len, pairs)] == [5, 20, 90]
    assert pairs[0] < pairs[1] < pairs[2]
    assert [key for key in small.hashes if small.hashes[key] != full.hashes[key]] == ["train"]
    with pytest.raises(InvalidInputError, match="at most 90"):
        prepare_subset(91)
