import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from archlab.data.corpus import prepare_corpus
from archlab.data.objectives.seq2seq import Seq2Seq
from archlab.data.pretrained import Pretrained
from archlab.data.sources import Table
from archlab.data.tokenizer import Bpe, Char, Tokenizer, Word
from archlab.errors import InvalidInputError

TEXTS = ["the cat saw the dog", "the dog, <s> </s> I_TURN_LEFT", "猫 and 狗 saw 42"] * 3


@pytest.fixture(scope="module", params=[Bpe(), Word(), Char()], ids=repr)
def recipe(request):
    return request.param


@pytest.fixture(scope="module", params=[False, True], ids=["pairs", "running"])
def tokenizer(recipe, request, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    recipe.train(TEXTS, running=request.param).save(path)
    return Tokenizer.load(path)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.characters(codec="utf-8")))
@example("")
@example(" ")
@example("  a \n b\t\r\n ")
@example("<s></s> </s> <unk>Ġ▁")
@example("x" * 200 + " " * 200)
def test_text_round_trips_without_special_tokens(tokenizer, text):
    [ids] = tokenizer.encode([text])
    assert tokenizer.decode([ids]) == [text]
    assert not {tokenizer.bos, tokenizer.eos} & set(ids)
    assert all(token < tokenizer.size for token in ids)


def test_saved_tokenizer_preserves_special_tokens(tokenizer, tmp_path):
    assert (tokenizer.bos, tokenizer.eos, tokenizer.unk) == (0, 1, None)
    assert tokenizer.suppressed_ids == [0]
    tokenizer.save(path := tmp_path / "tokenizer.json")
    assert Tokenizer.load(path).digest == tokenizer.digest
    backend = tokenizers.Tokenizer.from_file(str(path))
    assert backend.encode("the 猫").ids == [0, *tokenizer.encode(["the 猫"])[0], 1]


def test_training_is_deterministic_and_respects_vocab_size(recipe):
    small_trainer = type(recipe)(259)
    assert small_trainer.train(TEXTS, False).size == 259
    assert len({recipe.train(TEXTS, False).digest for _ in range(3)}) == 1


@pytest.mark.parametrize("recipe", [Bpe(), Word()], ids=repr)
def test_first_word_encodes_like_later_words(recipe):
    [[a, b, c, d]] = recipe.train(TEXTS, False).encode(["dog I_TURN_LEFT dog I_TURN_LEFT"])
    assert (a, b) == (c, d)


def test_char_tokenizer_falls_back_to_bytes():
    assert list(map(len, Char().train(TEXTS, False).encode(["猫 cat", "鸟"]))) == [5, 3]


@pytest.fixture
def lossy(tmp_path):
    """Return a BERT-style tokenizer with an unknown token, truncation and padding."""
    vocab = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(vocab)[:4])
    backend.enable_truncation(2)
    backend.enable_padding()
    backend.save(str(tmp_path / "tokenizer.json"))
    return Pretrained(str(tmp_path))


def test_pretrained_tokenizer_keeps_ids_and_disables_truncation(lossy):
    tokenizer = lossy.train([], False)
    assert (tokenizer.unk, tokenizer.bos, tokenizer.eos, tokenizer.size) == (1, 2, 3, 6)
    assert tokenizer.suppressed_ids == [0, 1, 2]
    assert tokenizer.encode(["a b a c", "a"]) == [[4, 5, 4, 1], [4]]


def test_lossy_tokenizer_adds_note(lossy, write):
    clean, unknown = write("a.tsv", "a\tb\n"), write("b.tsv", "a\ta b\nb\tc\n")
    source = Table(train=clean, val=clean, test=unknown, source=0, target=1)
    [note] = prepare_corpus(source, lossy, Seq2Seq()).notes
    assert "1 of the 2 test targets" in note


def test_invalid_tokenizer_file_raises_input_error(write):
    path = write("tokenizer.json", "{}")
    with pytest.raises(InvalidInputError, match=r"tokenizer\.json is not a tokenizer"):
        Tokenizer.load(path)
    with pytest.raises(InvalidInputError, match=r"Cannot load tokenizer\.name"):
        Pretrained(path).train([], False)
