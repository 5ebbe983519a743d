import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from archlab.data.objectives.mixture import Mixture
from archlab.data.pretrained import Pretrained
from archlab.data.tokenizer import Bpe, Char, Tokenizer, Word
from archlab.errors import InvalidInputError

MARK_NAMES = ["mask", *Mixture().marks(512)]
TEXT = "a <extra_id_0><extra_id_1> \uff1cextra_id_0\uff1e [MASK] <mask> ⟦mask⟧ ⟦s2s⟧ </s> b"


@pytest.mark.parametrize("recipe", [Bpe(), Word(), Char()], ids=repr)
def test_marks_are_appended_and_preserve_text_encoding(recipe, tmp_path):
    recipe.train([TEXT] * 9, True).save(path := tmp_path / "tokenizer.json")
    original = Tokenizer.load(path)
    original.copy_with_marks(MARK_NAMES).save(path)
    extended = Tokenizer.load(path)
    assert sorted({extended.marks[name] for name in MARK_NAMES}) == [
        *range(original.size, original.size + 104)
    ]
    assert extended.size == original.size + 104
    assert extended.encode([TEXT]) == original.encode([TEXT])
    assert extended.digest == original.digest
    assert extended.copy_with_marks(MARK_NAMES).backend.to_str() == extended.backend.to_str()
    assert extended.marks["mask"] in extended.suppressed_ids


def test_literal_sentinel_text_does_not_encode_to_sentinel_id():
    special = ["<unk>", "<s>", "</s>", "<extra_id_1>", "<extra_id_0>"]
    pieces = [(piece, 0.0) for piece in special] + [(piece, -5.0) for piece in "▁abxtr_"]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, 0))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    backend.add_special_tokens(special)
    original = Tokenizer.from_backend(backend, "<s>", "</s>")
    extended = original.copy_with_marks(MARK_NAMES)
    assert extended.mark_series["extra_id"][:3] == (4, 3, original.size + 1)
    assert {2, 3, 4} <= set(original.encode([TEXT])[0])
    assert not set(extended.encode([TEXT])[0]) & extended.special_tokens.keys() - {extended.unk}
    assert extended.encode(["a bat"]) == original.encode(["a bat"])
    assert extended.copy_with_marks(MARK_NAMES).digest == extended.digest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "names", "ids"),
    [
        ("google-t5/t5-small", ["extra_id_0", "extra_id_99"], [32099, 32000]),
        ("google-bert/bert-base-uncased", ["mask"], [103]),
        ("facebook/bart-large-cnn", ["mask"], [50264]),
    ],
)
def test_pretrained_tokenizers_reuse_existing_marks(model, names, ids):
    try:
        original = Pretrained(model).train([], True)
    except InvalidInputError:
        pytest.skip(f"needs the tokenizer of {model}")
    extended = original.copy_with_marks(names)
    assert [extended.marks[name] for name in names] == ids
    assert extended.size == original.size
    assert not set(extended.encode([TEXT])[0]) & extended.special_tokens.keys() - {extended.unk}
