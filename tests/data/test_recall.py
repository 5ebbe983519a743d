import pytest

from archlab.data.recall import Recall
from archlab.errors import InvalidInputError


def test_target_lists_randomly_positioned_source_facts():
    rows = list(Recall(train_lengths=40, keys=3, values=2, train_examples=200).rows("train"))
    key_indices = set()
    for source, (target,) in rows:
        words = source.split()
        assert len(words) == 40
        assert sorted(word for word in words if word != ".") == target.split()
        key_indices |= {n for n, word in enumerate(words) if word[0] == "A"}
    assert len(key_indices) > 35
    assert len({target for _, (target,) in rows}) == 2**3


@pytest.mark.parametrize("keys", [{"train_lengths": 5}, {"keys": 27}, {"values": 1}])
def test_invalid_recall_options_raise_input_error(keys):
    with pytest.raises(InvalidInputError, match=f"data.{next(iter(keys))}"):
        Recall(**keys)
