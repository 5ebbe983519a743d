import pytest
import small
import torch
from small import compute_logits, compute_relative_error

from archlab.batch import Batch
from archlab.decoding.steps import create_model_steps
from archlab.errors import InvalidInputError
from archlab.model.two_dimensional import POSITION_STRIDE

END, FIRST, NEXT, LAST = 19, 20, 21, 22  # the blanks of `small.model`
# Figure 2 of the paper: x3 and x5 x6 are blanked out, and the later span is generated first.
PAPER_EXAMPLE = [11, 12, NEXT, 14, FIRST], [15, 16, END, 13, 1]
SCHEMES = ["position=learned-2d", "position=rope-2d"]


def build_decoder_input(arch, *examples):
    route = small.build_model(f"arch={arch}", SCHEMES[0]).plan_teacher_forcing(
        Batch.from_examples(examples)
    )[-1]
    return [
        x.tolist()
        for x in (route.ids, route.position % POSITION_STRIDE, route.position // POSITION_STRIDE)
    ]


def test_positions_match_paper_figure():
    ids, first, second = build_decoder_input("prefix", PAPER_EXAMPLE)
    assert ids == [11, 12, FIRST, 14, FIRST, FIRST, 15, 16, FIRST, 13]
    assert [n + 1 for n in first] == [1, 2, 3, 4, 5, 5, 5, 5, 3, 3]
    assert second == [0, 0, 0, 0, 0, 1, 2, 3, 1, 2]


def test_pair_has_implicit_blank_after_source():
    _, first, second = build_decoder_input("prefix", ([5, 6], [7, 8, 1]))
    assert (first, second) == ([0, 1, 2, 2, 2], [0, 0, 1, 2, 3])


def test_encoder_decoder_span_starts_with_blank_id():
    assert build_decoder_input("enc-dec", PAPER_EXAMPLE)[0] == [FIRST, 15, 16, NEXT, 13]


@pytest.mark.parametrize("position", SCHEMES)
@torch.no_grad()
def test_logits_depend_on_current_blank_but_not_on_next(position):
    model = small.build_model("arch=prefix", position)
    blank_orders = (FIRST, NEXT, LAST), (FIRST, LAST, NEXT)
    baseline, permuted = compute_logits(
        model, [([a, 5, b, 6, c], [7, 8, END, 9, 1]) for a, b, c in blank_orders]
    )
    assert compute_relative_error(baseline[:3], permuted[:3]) < 1e-5
    assert compute_relative_error(baseline[3], permuted[3]) > 1e-2


@pytest.mark.parametrize("position", SCHEMES)
def test_custom_start_tokens_raise_input_error(position):
    with pytest.raises(InvalidInputError, match=r"tokens\.start=null"):
        small.build_model("arch=decoder-only", position, "tokens.start=[]")


def test_source_labels_match_model_input():
    inputs = small.build_model("arch=decoder-only", SCHEMES[1]).prepare_inputs(
        Batch.from_examples([PAPER_EXAMPLE]), on_source=True
    )
    assert inputs.labels[:4].tolist() == [12, FIRST, 14, FIRST]


def test_rotary_scores_depend_on_coordinate_differences():
    scheme = small.build_model(SCHEMES[1]).decoder.position
    x = torch.randn(2, 1, 16, generator=torch.Generator().manual_seed(0))

    def compute_score(*coordinates):
        q, k = scheme.rotation(torch.tensor([a + b * POSITION_STRIDE for a, b in coordinates]))(x)
        return float((q * k).sum())

    assert compute_score((9, 7), (3, 2)) == pytest.approx(compute_score((16, 5), (10, 0)), abs=1e-4)
    for shifted in ((10, 7), (9, 8)):
        assert compute_score(shifted, (3, 2)) != pytest.approx(
            compute_score((9, 7), (3, 2)), abs=1e-2
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("position", SCHEMES)
@pytest.mark.parametrize("arch", small.ARCHS)
@torch.no_grad()
def test_cached_decoding_tracks_blanks_per_beam(arch, position, device):
    model = small.build_model(f"arch={arch}", position, device=device).eval()
    sources = [[5, LAST, 6, FIRST, NEXT], [5, 6], PAPER_EXAMPLE[0]]
    steps = create_model_steps(
        model, Batch.from_examples([(source, []) for source in sources]), 2, 8
    )
    generator, input_ids = torch.Generator().manual_seed(0), torch.zeros(3, 2, 1, dtype=torch.long)
    for step in range(8):
        rows = zip(sources, input_ids.tolist(), strict=True)
        recomputed = compute_logits(
            model, [(s, [*beam[1:], 0]) for s, beams in rows for beam in beams]
        )
        cached = steps(input_ids[..., -1].to(device))
        assert (
            compute_relative_error(cached.flatten(0, 1), torch.stack([x[-1] for x in recomputed]))
            < 1e-4
        )
        parents = torch.randint(2, input_ids.shape[:2], generator=generator)
        tokens = torch.randint(END - 2, END + 1, (len(input_ids), 2, 1), generator=generator)
        input_ids = torch.cat([input_ids.take_along_dim(parents[..., None], 1), tokens], 2)
        steps.reorder(parents.to(device))
        if step == 3:
            steps.keep(torch.tensor([2, 0], device=device))
            sources, input_ids = [sources[2], sources[0]], input_ids[[2, 0]]
