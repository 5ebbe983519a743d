import numpy as np
import pytest
import torch

from archlab.data.objectives.language_model import PrefixLM
from archlab.data.ragged import RaggedArray
from archlab.data.rows import TextExamples
from archlab.data.samplers import StepBatchSampler
from archlab.data.split import Encoded, Split
from archlab.errors import InvalidInputError

EXAMPLE_COUNT = 50
BATCH_SIZES = [(7, None), (1, None), (120, None), (None, 40), (None, 333)]


@pytest.fixture
def split():
    """Example i has the one source token i, and 1 to 30 target tokens."""
    indices = np.arange(EXAMPLE_COUNT)
    source = RaggedArray(indices, indices, np.ones(EXAMPLE_COUNT, int))
    target = RaggedArray(indices, indices * 0, indices % 30 + 1)
    return Split(None, source, target, text=object(), append_eos=False, generates=True)


def collect_example_ids(sampler, step_count):
    return [i for step in range(step_count) for i in sampler.get_batch(step).source.tolist()]


@pytest.mark.parametrize("size", BATCH_SIZES)
def test_epochs_are_reshuffled_independently_of_batch_size(split, size):
    example_ids = collect_example_ids(StepBatchSampler(split, 0, *size), 150)[: 3 * EXAMPLE_COUNT]
    epochs = np.reshape(example_ids, (3, EXAMPLE_COUNT))
    assert (np.sort(epochs) == np.arange(EXAMPLE_COUNT)).all()
    assert len(np.unique(epochs, axis=0)) == 3
    assert (
        example_ids
        == collect_example_ids(StepBatchSampler(split, 0, EXAMPLE_COUNT, None), 3)
        != collect_example_ids(StepBatchSampler(split, 1, EXAMPLE_COUNT, None), 3)
    )


@pytest.mark.parametrize("size", BATCH_SIZES)
def test_steps_support_random_access(split, size):
    used_sampler = StepBatchSampler(split, 0, *size)
    collect_example_ids(used_sampler, 40)
    assert torch.equal(
        used_sampler.get_batch(40).source, StepBatchSampler(split, 0, *size).get_batch(40).source
    )
    assert len(used_sampler.get_batch(10**12)) > 0


@pytest.mark.parametrize("size", BATCH_SIZES)
@pytest.mark.parametrize("parts", [2, 3, 16])
def test_shards_partition_step_evenly(split, size, parts):
    sampler = StepBatchSampler(split, 0, *size)
    for step in range(10):
        full_batch = sampler.get_batch(step)
        shards = [sampler.get_batch(step, p, parts) for p in range(parts)]
        assert torch.equal(torch.cat([shard.source for shard in shards]), full_batch.source)
        assert torch.equal(torch.cat([shard.target for shard in shards]), full_batch.target)
        assert (
            max(abs(shard.token_count - full_batch.token_count / parts) for shard in shards) <= 31
        )
        assert sampler.get_lengths(step)[1].tolist() == full_batch.target_lengths.tolist()


def test_steps_have_requested_batch_size(split):
    assert {len(StepBatchSampler(split, 0, 7, None).get_batch(step)) for step in range(30)} == {7}
    cumulative_tokens = np.cumsum(
        [StepBatchSampler(split, 0, None, 100).get_batch(step).token_count for step in range(30)]
    )
    assert set(cumulative_tokens - 100 * np.arange(1, 31)) <= set(range(31))


@pytest.mark.parametrize("size", [(None, None), (4, 400), (0, None), (2.5, None), (None, 30)])
def test_invalid_batch_size_raises_input_error(split, size):
    with pytest.raises(InvalidInputError, match=r"batch\."):
        StepBatchSampler(split, 0, *size)


def test_training_windows_shift_between_epochs():
    text = RaggedArray(np.arange(1003), np.array([0]), np.array([1003]))
    rows = TextExamples.from_pairs(RaggedArray(text.values, np.array([0]), np.array([0])), text)
    windows = PrefixLM().examples(Encoded(None, text, text, rows, True, 100, None))
    sampler, window_starts = StepBatchSampler(windows, 0, len(windows), None), set()
    for epoch in range(5):
        batch = sampler.get_batch(epoch)
        rows = torch.cat([batch.source.view(10, 50), batch.target.view(10, 50)], 1)
        assert (rows.diff() % 1003 == 1).all()
        assert len(rows.unique()) == 1000
        window_starts.add(frozenset(rows[:, 0].tolist()))
    assert len(window_starts) == 5
