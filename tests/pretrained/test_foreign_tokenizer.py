import tokenizers
from tokenizers import models, pre_tokenizers

from archlab.data.pretrained import Pretrained


def test_unigram_tokenizer_encodes_literal_eos_as_text(tmp_path):
    special = ["<pad>", "</s>", "<unk>"]
    pieces = [(piece, 0.0) for piece in special] + [(piece, -5.0) for piece in "▁a</s>"]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, 2))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens(special)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Pretrained(str(tmp_path)).train([], running=False)
    [ids] = tokenizer.encode(["a</s>a"])
    assert (tokenizer.eos, [*map(backend.id_to_token, ids)]) == (1, [*"▁a</s>a"])
