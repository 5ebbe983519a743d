import itertools
import math

import pytest
import small
import torch

from archlab.batch import Batch
from archlab.decoding.beam import Beam
from archlab.decoding.decoder import Decoder
from archlab.decoding.search import DecodingRequest, Greedy, Sample, select_top_k

EOS = 1
SOURCES = [s for s, _ in small.make_examples([(n, 0) for n in (2, 50, 0, 7, 1, 13, 7, 30)])]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class MarkovSteps:
    """Steps of a Markov chain: row i of `table` gives the probabilities after token i."""

    def __init__(self, table):
        self.logits = torch.as_tensor(table).log()

    def __call__(self, tokens):
        return self.logits[tokens]

    def reorder(self, parents):
        pass

    keep = reorder


def create_request(example_count=1, limit=4, eos=EOS):
    empty = torch.zeros(example_count, 0, dtype=torch.long)
    seeds = [(0, i) for i in range(example_count)]
    return DecodingRequest(
        0, eos, empty.flatten(), torch.full((example_count,), limit), empty, seeds
    )


def generate_outputs(model, search, sources=SOURCES, prompts=None, seed=0):
    examples = list(zip(sources, prompts or [[]] * len(sources), strict=True))
    limits = [5 + len(source) % 7 for source in sources]
    return Decoder(model, search, EOS, [0], seed).generate(examples, limits, range(len(sources)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize("search", [Greedy, Sample, Beam])
def test_outputs_are_independent_of_batch_size_and_device(arch, search, device):
    options = f"arch={arch}", "model.tie_embeddings=false"
    unbatched = generate_outputs(small.build_model(*options), search(batch=1))
    assert unbatched == generate_outputs(
        small.build_model(*options, device=device), search(batch=40)
    )
    assert len({tuple(output) for output in unbatched}) > 3
    assert not any(0 in output or EOS in output[:-1] for output in unbatched)


@pytest.mark.parametrize("search", [Sample(top_k=1), Sample(top_p=1e-6), Sample(temperature=1e-5)])
def test_degenerate_sampling_matches_greedy(search):
    model = small.build_model("model.tie_embeddings=false")
    assert generate_outputs(model, search) == generate_outputs(model, Greedy())


def test_seed_determines_samples():
    model = small.build_model()
    assert generate_outputs(model, Sample(), seed=1) == generate_outputs(model, Sample(), seed=1)
    assert generate_outputs(model, Sample(), seed=1) != generate_outputs(model, Sample(), seed=2)


@pytest.mark.parametrize(
    ("search", "weights"),
    [
        (Sample(), [0, 1, 4, 3, 2]),
        (Sample(temperature=0.5), [0, 1, 16, 9, 4]),
        (Sample(top_k=2), [0, 0, 4, 3, 0]),
        (Sample(top_p=0.75), [0, 0, 4, 3, 2]),
    ],
)
def test_samples_match_expected_distribution(search, weights):
    outputs = search(MarkovSteps([[0, 0.1, 0.4, 0.3, 0.2]]), create_request(5000, limit=1))
    frequencies = torch.tensor(outputs).flatten().bincount(minlength=5) / 5000
    assert frequencies.tolist() == pytest.approx([w / sum(weights) for w in weights], abs=0.02)
    assert [frequency == 0 for frequency in frequencies] == [w == 0 for w in weights]


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("arch", small.ARCHS)
def test_wide_beam_matches_exhaustive_search(arch, penalty):
    """Length normalisation counts only generated tokens, for sources of 2 and 50 tokens."""
    model = small.build_model(f"arch={arch}", "model.tie_embeddings=false")
    banned = [0, *range(4, small.VOCABULARY)]
    decoder = Decoder(model, Beam(beams=40, length_penalty=penalty), EOS, banned)
    candidates = [[*body, EOS] for n in range(3) for body in itertools.product([2, 3], repeat=n)]
    candidates += [[*body] for body in itertools.product([2, 3], repeat=3)]
    actual = decoder.generate([(source, []) for source in SOURCES[:2]], [3, 3], [0, 1])
    for source, output in zip(SOURCES[:2], actual, strict=True):
        nlls = decoder.compute_nll(Batch.from_examples([(source, o) for o in candidates]))
        costs = [float(nll.sum()) / len(nll) ** penalty for nll in nlls]
        assert output == candidates[costs.index(min(costs))]


def test_beam_finds_likelier_sequence_than_greedy():
    chain = MarkovSteps([[0, 0, 0.6, 0.4], [0, 1, 0, 0], [0, 0.4, 0.3, 0.3], [0, 0.9, 0.05, 0.05]])
    assert Greedy()(chain, create_request()) == [[2, EOS]]
    assert Beam(beams=2)(chain, create_request()) == [[3, EOS]]


@pytest.mark.parametrize("search", [Greedy, Beam])
def test_repetition_penalty_avoids_generated_tokens(search):
    chain = MarkovSteps([[0, 0, 0.4, 0.35, 0.25], [0, 0, 1, 0, 0], *[[0, 0, 0.4, 0.3, 0.3]] * 3])
    assert search()(chain, create_request(limit=3)) == [[2, 2, 2]]
    assert sorted(search(repetition_penalty=3.0)(chain, create_request(limit=3))[0]) == [2, 3, 4]


@pytest.mark.parametrize("arch", small.ARCHS)
def test_prompted_output_matches_unprompted_output(arch):
    model = small.build_model(f"arch={arch}", "model.tie_embeddings=false")
    unprompted = generate_outputs(model, Greedy())
    prompts = [output[: min(i % 3, len(output) - 1)] for i, output in enumerate(unprompted)]
    continuations = generate_outputs(model, Greedy(), prompts=prompts)
    assert any(prompts)
    assert [
        (p + r)[: len(f)] for p, r, f in zip(prompts, continuations, unprompted, strict=True)
    ] == unprompted


@pytest.mark.parametrize("search", [Greedy(), Beam()])
def test_decoding_stops_at_position_limit(search):
    model = small.build_model("arch=prefix", "position=learned", "position.max_length=16")
    outputs = Decoder(model, search, None).generate([([2] * 13, []), ([2], [])], [99, 99], [0, 1])
    assert [len(output) for output in outputs] == [3, 15]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-true"])
def test_half_precision_approximates_float32_outputs(precision, device):
    expected = generate_outputs(small.build_model("position=alibi"), Greedy())
    actual = generate_outputs(
        small.build_model("position=alibi", device=device), Greedy(precision=precision)
    )
    assert sum(a == b for a, b in zip(expected, actual, strict=True)) >= 6


@pytest.mark.parametrize("width", [10, 4000, 4096])
def test_select_top_k_matches_torch_topk(width):
    scores = torch.randn(50, width, generator=torch.Generator().manual_seed(0))
    scores[0, -1] = scores[1, 0] = math.inf
    assert all(map(torch.equal, select_top_k(scores, 6), scores.topk(6)))


@pytest.mark.parametrize(("arch", "slots"), [("prefix", 4 * (10 + 30)), ("enc-dec", 2 * (10 + 30))])
def test_cache_size_counts_source_once_for_all_beams(arch, slots):
    decoder = Decoder(small.build_model(f"arch={arch}", "size.kv_heads=1"), Beam(beams=5), EOS)
    assert decoder.compute_cache_bytes(source_length=10, target_length=6) == slots * 2 * 16 * 4
