"""The denoising objectives, against their papers' definitions."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from archlab.data.corpus import prepare_corpus, prepare_split
from archlab.data.objectives.blank_infilling import BlankInfilling
from archlab.data.objectives.denoising import Denoising
from archlab.data.objectives.dice import Dice
from archlab.data.objectives.language_model import CausalLM, PrefixLM
from archlab.data.objectives.masked_lm import MaskedLM
from archlab.data.objectives.mixture import Mixture
from archlab.data.objectives.noise import Corrupted, Denoiser
from archlab.data.objectives.span_corruption import SpanCorruption
from archlab.data.samplers import StepBatchSampler
from archlab.data.sources import Text
from archlab.data.tokenizer import Bpe, Char, Word
from archlab.errors import InvalidInputError

OBJECTIVES = [SpanCorruption(), Denoising(), BlankInfilling(), Mixture(), MaskedLM()]
WORDS = ["the", "cat", "saw", "a", "dog", "run.", "Then", "<mask>", "⟦mask⟧", "it", "slept!\n"]
TEXT = " ".join(np.random.default_rng(0).choice(WORDS, 3000)) + "\n"
FIRST_TOKEN_ID = 1000  # synthetic windows start here, above every special token id

parametrize_objectives = pytest.mark.parametrize(
    "objective", OBJECTIVES, ids=lambda o: type(o).__name__
)


@pytest.fixture
def text(write):
    return Text(train=write("text.txt", TEXT), context=48, holdout=0.2)


def corrupt_windows(objective, length, count):
    tokenizer = Char().train(["a"], True).copy_with_marks(objective.marks(length))
    tokens = np.tile(np.arange(FIRST_TOKEN_ID, FIRST_TOKEN_ID + length), (count, 1))
    return objective.corrupt(tokens, Dice(np.arange(count)), tokenizer), tokenizer


def unpack_examples(batch):
    sides = (batch.source, batch.source_lengths), (batch.target, batch.target_lengths)
    sources, targets = ([row.tolist() for row in ids.split(n.tolist())] for ids, n in sides)
    return list(zip(sources, targets, strict=True))


def matches_distribution(counts, probabilities):
    """Return whether `counts` pass a chi-squared test of `probabilities`. Seeds are fixed."""
    return stats.chisquare(counts, np.array(probabilities) * sum(counts)).pvalue > 1e-3


def test_generator_matches_splitmix64():
    dice = Dice(np.zeros(1))
    dice.state = np.array([1234567], np.uint64)
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    actual = [*dice.sample_uniform(1)[0], *dice.sample_uniform(2)[0]]
    assert actual == [(x >> 11) / 2**53 for x in expected]


def test_span_corruption_lengths_match_t5():
    """T5 reads 568 tokens to get inputs of 512, their end token included, and targets of 114."""
    example, _ = corrupt_windows(SpanCorruption(), 568, 3)
    assert (example.source.shape[1] + 1, example.target.shape[1] + 1) == (512, 114)


def test_span_corruption_samples_t5_masks_uniformly():
    def is_valid_mask(mask):
        runs = [is_masked for is_masked, _ in itertools.groupby(mask)]
        return sum(mask) == 4 and runs == [0, 1, 0, 1]

    example, tokenizer = corrupt_windows(SpanCorruption(0.4, 2), 10, 3000)
    masks = [
        tuple(int(FIRST_TOKEN_ID + i not in row) for i in range(10))
        for row in example.source.tolist()
    ]
    counts = Counter(masks)
    assert set(counts) == set(filter(is_valid_mask, itertools.product((0, 1), repeat=10)))
    assert matches_distribution(list(counts.values()), [1 / 15] * 15)
    for mask, source, target in zip(masks[:50], example.source, example.target, strict=False):
        expected, sentinels = ([], []), iter(tokenizer.mark_series["extra_id"])
        for is_masked, run in itertools.groupby(range(10), mask.__getitem__):
            if is_masked:
                expected[0].append(next(sentinels))
                expected[1].append(expected[0][-1])
            expected[is_masked].extend(FIRST_TOKEN_ID + i for i in run)
        assert (source.tolist(), target.tolist()) == expected


def test_single_span_offset_is_random_unless_sequential():
    sequential, *_, extreme = (denoiser for denoiser, _ in Mixture().build_denoisers())
    for denoiser, start_count in ((SpanCorruption(), 18), (extreme, 11), (sequential, 1)):
        example, _ = corrupt_windows(denoiser, 20, 300)
        assert len(set(example.asked[:, 0])) == start_count


def test_text_infilling_masks_30_percent_in_poisson_spans():
    example, tokenizer = corrupt_windows(Denoising(permute=False), 1000, 30)
    assert (example.target == np.arange(FIRST_TOKEN_ID, FIRST_TOKEN_ID + 1000)).all()
    assert ((example.source >= FIRST_TOKEN_ID).sum(1) == 700).all()
    padded = np.pad(
        example.source,
        ((0, 0), (1, 1)),
        constant_values=(FIRST_TOKEN_ID - 1, FIRST_TOKEN_ID + 1000),
    )
    row, column = np.nonzero(padded == tokenizer.marks["mask"])
    lengths = padded[row, column + 1] - padded[row, column - 1] - 1
    assert lengths.sum() == 30 * 300
    expected = [*stats.poisson.pmf(range(7), 3), stats.poisson.sf(6, 3)]
    assert matches_distribution(np.bincount(lengths.clip(max=7)), expected)


@pytest.mark.parametrize("recipe", [Bpe(), Word(), Char()], ids=repr)
def test_sentence_permutation_is_uniform(recipe):
    sentences = [" It is so.", " Is it...", "猫。"]
    tokenizer = recipe.train(sentences * 9, True)
    tokens = np.array(tokenizer.encode(["".join(sentences)]) * 600)
    example = Denoising(rate=0).corrupt(tokens, Dice(np.arange(600)), tokenizer)
    counts = Counter(tokenizer.decode(example.source.tolist()))
    assert set(counts) == set(map("".join, itertools.permutations(sentences)))
    assert matches_distribution(list(counts.values()), [1 / 6] * 6)


@pytest.mark.parametrize("shuffle", [True, False])
def test_blank_infilling_numbers_blanks_in_target_order(shuffle):
    example, tokenizer = corrupt_windows(BlankInfilling(shuffle=shuffle), 60, 600)
    end, *blanks = tokenizer.infilling_ids
    orders = Counter()
    for source, target in zip(example.source.tolist(), example.target.tolist(), strict=True):
        spans = [
            list(run)
            for is_separator, run in itertools.groupby(target, end.__eq__)
            if not is_separator
        ]
        assert (len(spans), sum(map(len, spans))) == (3, 9)
        fills = dict(zip(blanks, spans, strict=False))
        restored = [
            token for source_token in source for token in fills.get(source_token, [source_token])
        ]
        assert restored == list(range(FIRST_TOKEN_ID, FIRST_TOKEN_ID + 60))
        orders[tuple(token for token in source if token in blanks)] += 1
    if shuffle:
        assert matches_distribution(list(orders.values()), [1 / 6] * 6)
    else:
        assert list(orders) == [tuple(blanks[:3])]


def test_masked_lm_matches_transformers_collator():
    transformers = pytest.importorskip("transformers")
    example, tokenizer = corrupt_windows(MaskedLM(), 200, 200)
    mask = tokenizer.marks["mask"]
    tokens = torch.arange(FIRST_TOKEN_ID, FIRST_TOKEN_ID + 200).repeat(200, 1)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend, mask_token=tokenizer.special_tokens[mask]
    )
    torch.manual_seed(0)
    reference, labels = transformers.DataCollatorForLanguageModeling(wrapped).torch_mask_tokens(
        tokens.clone(), torch.zeros_like(tokens)
    )

    def count_outcomes(source, selected):
        assert (source[~selected] >= FIRST_TOKEN_ID).all()
        selected_tokens = source[selected]
        kept = int((selected_tokens >= FIRST_TOKEN_ID).sum())
        masked = int((selected_tokens == mask).sum())
        return [masked, len(selected_tokens) - masked - kept, kept, int((~selected).sum())]

    selected = np.zeros(tokens.shape, bool)
    np.put_along_axis(selected, example.asked, True, 1)
    actual = count_outcomes(example.source, selected)
    assert stats.chi2_contingency([actual, count_outcomes(reference, labels != -100)]).pvalue > 1e-3
    assert matches_distribution(actual[:3], [0.8, 0.1, 0.1])
    assert (example.target == example.asked + FIRST_TOKEN_ID).all()
    assert not np.isin(example.source, [tokenizer.bos, tokenizer.eos]).any()


def test_mixture_has_u_palm_weights_and_ul2_denoisers(write):
    source = Text(train=write("long.txt", "abcdefg\n" * 2**15), context=512, holdout=0.002)
    train = prepare_corpus(source, Char(), Mixture()).train
    names = {i: name for name, i in train.tokenizer.marks.items()}
    actual = Counter()
    for source, target in unpack_examples(train.get_batch(np.arange(480))):
        span_count = sum(token in names for token in target)
        actual[names[source[0]], len(target) - span_count - 1, span_count] += 1
    expected = {("s2s", 16 + 32 * i, 1): 30 for i in range(8)}
    expected |= {("nlu", 77, 26): 60, ("nlu", 77, 10): 60}
    expected |= {("nlg", *counts): 30 for counts in [(256, 85), (256, 32), (77, 1), (256, 4)]}
    assert dict(actual) == pytest.approx(expected, abs=2)


@parametrize_objectives
def test_only_correct_output_restores_text(text, objective):
    test = prepare_corpus(text, Bpe(300), objective).test
    indices = np.arange(len(test))
    outputs = [
        target[: len(target) - test.append_eos]
        for _, target in unpack_examples(test.get_batch(indices))
    ]
    clean = [test.target[i : i + 1].flatten().tolist() for i in indices]
    assert test.decode_outputs(indices, outputs) == test.tokenizer.decode(clean)
    if isinstance(objective, Denoising):
        assert not test.compute_output_statistics(indices, outputs)
        assert test.target_bytes.sum() == len(test.text.references.values)
        return
    correct_stats = test.compute_output_statistics(indices, outputs)
    assert correct_stats["blanks"].min() >= 1
    assert (correct_stats["restored"] == correct_stats["blanks"]).all()
    incorrect_stats = test.compute_output_statistics(
        indices, [[*output[:-1], output[-1] ^ 1] for output in outputs]
    )
    assert (incorrect_stats["restored"] == correct_stats["blanks"] - 1).all()
    assert not test.compute_output_statistics(indices, [[] for _ in indices])["restored"].any()
    masked_bytes = sum(len(text.encode()) for text in test.tokenizer.decode(outputs))
    # Some split a character.
    assert test.target_bytes.sum() == pytest.approx(masked_bytes, rel=0.03)


@parametrize_objectives
def test_noise_varies_by_epoch_but_not_by_sharding_or_call_order(text, objective):
    train = prepare_corpus(replace(text, documents="file"), Char(), objective).train
    sampler = StepBatchSampler(train, 0, examples=len(train))
    first, second = (unpack_examples(sampler.get_batch(step)) for step in (0, 1))
    max_repeat_rate = 0.6 if objective == Mixture() else 0.05  # suffix masking is deterministic
    assert sum(example in first for example in second) < max_repeat_rate * len(first)
    assert unpack_examples(StepBatchSampler(train, 0, examples=len(train)).get_batch(1)) == second
    assert [
        row
        for shard_index in range(3)
        for row in unpack_examples(sampler.get_batch(1, shard_index, 3))
    ] == second
    assert sorted(
        unpack_examples(StepBatchSampler(train, 1, examples=len(train)).get_batch(1))
    ) != sorted(second)


@parametrize_objectives
@pytest.mark.parametrize("context", [2, 7, 700])
def test_precomputed_lengths_match_batch(text, objective, context):
    data = prepare_corpus(replace(text, context=context, holdout=0.02), Char(), objective)
    sampler = StepBatchSampler(data.train, 0, tokens=2000)
    batch = sampler.get_batch(5)
    assert [n.tolist() for n in sampler.get_lengths(5)] == [
        batch.source_lengths.tolist(),
        batch.target_lengths.tolist(),
    ]
    assert (batch.prediction_indices is not None) == isinstance(objective, MaskedLM)
    assert data.test.target_lengths.min() >= 1
    assert data.test.get_batch(np.zeros(0)).token_count == 0


@parametrize_objectives
def test_single_token_window_is_predicted(objective):
    tokenizer = Char().train(["a"], True).copy_with_marks(objective.marks(1))
    for denoiser, _ in objective.build_denoisers() if objective == Mixture() else [(objective, 1)]:
        example = denoiser.corrupt(np.array([[7], [8]]), Dice(np.arange(2)), tokenizer)
        assert example.target[:, -1].tolist() == [7, 8]


@parametrize_objectives
def test_test_split_noise_is_deterministic(text, objective):
    data = prepare_corpus(text, Char(), objective)
    reloaded = prepare_split(text, data.tokenizer, objective, "test")
    indices = np.arange(len(reloaded))
    assert unpack_examples(reloaded.get_batch(indices[::-1], shift=5))[::-1] == unpack_examples(
        data.test.get_batch(indices)
    )
    assert reloaded.hashes == data.test.hashes


def test_span_hashes_differ_across_objectives_and_settings(text):
    variants = CausalLM(), PrefixLM(), SpanCorruption(span=2), BlankInfilling(shuffle=False)
    variants += MaskedLM(masked=0.7), Denoising(permute=False), Mixture(shares=(1, 1, 1))
    hashes = [
        prepare_corpus(text, Char(), objective).hashes for objective in (*OBJECTIVES, *variants)
    ]
    for name in ("val_spans", "test_spans"):
        assert len({corpus_hashes[name] for corpus_hashes in hashes}) == len(hashes)
    # So fine-tuned runs compare by NLL.
    assert len({corpus_hashes["tokenizer"] for corpus_hashes in hashes}) == 1


def test_span_hashes_ignore_marks_of_earlier_stage(text):
    from_scratch, earlier_stage = (
        prepare_corpus(text, Char(), o) for o in (SpanCorruption(), MaskedLM())
    )
    assert (
        prepare_corpus(text, earlier_stage.tokenizer, SpanCorruption()).hashes
        == from_scratch.hashes
    )


def test_missing_special_token_raises_input_error(text):
    with pytest.raises(InvalidInputError, match="special token extra_id_0"):
        prepare_split(
            text, prepare_corpus(text, Char(), MaskedLM()).tokenizer, SpanCorruption(), "test"
        )


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        (SpanCorruption, "rate", 1.0),
        (SpanCorruption, "span", 0.5),
        (BlankInfilling, "rate", 0.0),
        (Denoising, "rate", 1),
        (MaskedLM, "replaced", 0.3),
        (Mixture, "shares", [0, 0, 0]),
        (Mixture, "shares", [1, math.inf, 1]),
        (Mixture, "shares", 1),
        (Mixture, "regular", [3, 0.15]),
        (Mixture, "extreme", [[3, 50]]),
        (Mixture, "suffix", 0.9),
    ],
)
def test_invalid_settings_raise_input_error(kind, key, value):
    with pytest.raises(InvalidInputError, match=f"objective.{key}"):
        kind(**{key: value})


def test_documented_custom_objective_runs(text):
    page = (Path(__file__).parents[2] / "docs" / "objectives.md").read_text(encoding="utf-8")
    namespace = {"np": np, "dataclass": dataclass, "Corrupted": Corrupted, "Denoiser": Denoiser}
    exec(page.split("```python")[1].split("```")[0], namespace)
    test = prepare_corpus(text, Char(), namespace["Deshuffling"]()).test
    [(source, target)] = unpack_examples(test.get_batch(np.zeros(1)))
    assert source != target[:-1]
    assert sorted(source) == sorted(target[:-1])
    assert test.target_bytes.sum() == len(test.text.references.values)
