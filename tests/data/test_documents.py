import numpy as np
import pytest

from archlab.data.corpus import prepare_corpus
from archlab.data.objectives.language_model import CausalLM
from archlab.data.objectives.span_corruption import SpanCorruption
from archlab.data.sources import Text
from archlab.data.tokenizer import Bpe, Char
from archlab.errors import InvalidInputError

FILES = {"a.txt": "= A\nabcde\n= B\nf\n", "b.txt": "gh\n= C\n"}


@pytest.fixture
def text(write):
    paths = [write(name, content) for name, content in FILES.items()]
    return lambda **keys: Text(train=paths, val=paths, test=paths, **{"context": 4} | keys)


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        (None, "= A\n|abcd|e\n= |B\nf\n|gh\n=| C\n"),
        ("file", "= A\n|abcd|e\n= |B\nf\n#gh\n=| C\n"),
        ("^= ", "= A\n|abcd|e\n#= B\n|f\n#gh\n#= C\n"),
        ("^", "= A\n#abcd|e\n#= B\n#f\n#gh\n#= C\n"),
    ],
)
def test_windows_respect_document_boundaries_and_set_continues(text, documents, expected):
    data = prepare_corpus(text(documents=documents), Char(), CausalLM())
    for split in (data.test, data.train) if documents else (data.test,):
        batch = split.get_batch(np.arange(len(split)), shift=3)
        rows = [row.tolist() for row in batch.target.split(batch.target_lengths.tolist())]
        windows = zip(batch.continues.tolist(), data.tokenizer.decode(rows), strict=True)
        assert "".join("#|"[continues] + window for continues, window in windows) == "#" + expected


def test_long_line_is_one_document_and_holdout_starts_new_document(write):
    path = write("long.txt", ("word " * 500 + "\n") * 10)
    data = prepare_corpus(
        Text(train=path, documents="^", context=64, holdout=0.06), Char(), CausalLM()
    )
    assert (~data.train.continues).sum() == 9
    assert not data.val.continues[0]
    assert not data.test.continues[0]


def test_document_boundaries_do_not_affect_tokenizer(text):
    digests = {
        prepare_corpus(text(documents=d), Bpe(), CausalLM()).tokenizer.digest for d in (None, "^")
    }
    assert len(digests) == 1


def test_noise_changes_when_windows_do_not_shift(write):
    path = write("lines.txt", "abcdefghijklmnopqrstuvwxyz\n" * 50)
    train = prepare_corpus(Text(train=path, documents="^"), Char(), SpanCorruption(0.5)).train
    first, second = (train.get_batch(np.arange(9), shift) for shift in (1, 2))
    assert first.source.tolist() != second.source.tolist()
    assert set(first.source.view(9, -1)[:, 0].tolist()) == {*train.tokenizer.encode(["a"])[0]}


@pytest.mark.parametrize(("documents", "cause"), [("(", "missing"), ("^#", "matches some line")])
def test_invalid_or_unmatched_pattern_raises_input_error(text, documents, cause):
    with pytest.raises(InvalidInputError, match=f"data.documents.*{cause}"):
        prepare_corpus(text(documents=documents), Char(), CausalLM())
