import pytest
import small
import torch
import torch.nn.functional as F
from small import compute_relative_error, make_examples
from torch.utils.flop_counter import FlopCounterMode

from archlab import build
from archlab.batch import Batch
from archlab.decoding.beam import Beam
from archlab.decoding.search import DecodingRequest
from archlab.decoding.segments import SegmentedDecoder, SegmentSteps
from archlab.errors import InvalidInputError
from archlab.model.memory import knn
from archlab.model.memory.knn import KnnAttention
from archlab.model.memory.state import MemoryState, forward_segment
from archlab.model.memory.xl import Recurrent
from archlab.model.sublayer import View

SEGMENT_LENGTH = 4
XL = "memory=xl", "memory.length=6"
KNN = "memory=knn", "memory.size=9", "memory.neighbours=3", "memory.layer=1"
VARIANTS = [
    XL,
    (*XL, "position=relative", "norm=post", "size.kv_heads=1"),
    (*XL, "position=alibi", "ffn=moe", "gradient_checkpointing=1"),
    KNN,
    (*KNN, "position=relative", "size.heads=4", "size.kv_heads=2", "gradient_checkpointing=1"),
    (*KNN, "memory.length=2", "model.bias=true"),
]
DOCUMENTS = [target for _, target in make_examples([(0, 22), (0, 3), (0, 13)])]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
parametrize_variants = pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)


def build_memory_model(*overrides, **options):
    return small.build_model("arch=decoder-only", "size.depth=3", *overrides, **options)


def compute_dense_attention(layer, x, stack):
    """Evaluate the papers' equations on a full document, with masks instead of state."""
    length = layer.length if isinstance(layer, Recurrent) else 0
    knn_layer = layer if isinstance(layer, KnnAttention) else None
    position, size = torch.arange(len(x)), layer.size
    rotate, outputs = stack.position.rotation(position), []
    for start in range(0, len(x), SEGMENT_LENGTH):
        segment = slice(start, start + SEGMENT_LENGTH)
        states = torch.cat([x[:start].detach(), x[start:]])
        q, k, v = layer.split_heads(layer.qkv(states)).split(layer.split, 1)
        k, v = (y.repeat_interleave(size.heads // size.kv_head_count, 1) for y in (k, v))
        if knn_layer:
            q, k = (F.normalize(y, dim=-1) * size.head_dim**0.5 for y in (q, k))
            q = q * knn_layer.scale[:, None]
        scores = torch.einsum("qhd,khd->hqk", rotate(q)[segment], rotate(k)) / size.head_dim**0.5
        if stack.position.has_bias:
            head = torch.arange(size.heads)[:, None, None]
            scores = scores + stack.position.bias(head, position[segment, None], position)
        mask = (position <= position[segment, None]) & (position >= start - length)
        y = torch.einsum("hqk,khd->qhd", scores.where(mask, -torch.inf).softmax(-1), v)
        if knn_layer:
            gate, earlier = knn_layer.gate.sigmoid()[:, None], slice(None, start)
            k, v = (z[earlier][-knn_layer.capacity :].detach() for z in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q[segment], k) / size.head_dim**0.5
            is_neighbour = scores.argsort(descending=True).argsort() < knn_layer.neighbours
            retrieved = torch.einsum(
                "hqk,khd->qhd", scores.where(is_neighbour, -torch.inf).softmax(-1), v
            )
            y = gate * retrieved + (1 - gate) * y
        outputs.append(layer.out(y.flatten(1)))
    return torch.cat(outputs)


def compute_dense_logits(model, input_ids):
    stack, x = model.decoder, model.embedding(torch.tensor(input_ids))
    for block in stack.blocks:
        (attention, ffn), (attention_placement, ffn_placement) = block.sublayers, block.placements
        x = attention_placement(
            x, lambda y, layer=attention: compute_dense_attention(layer, y, stack)
        )
        x = ffn_placement(x, lambda y, layer=ffn: layer(y, View(None, None)))
    return model.compute_logits(stack.final(x))


def compute_dense_nll(model, document):
    logits = compute_dense_logits(model, [0, *document[:-1]])
    return F.cross_entropy(logits, torch.tensor(document), reduction="none")


def train_on_streams(model, *streams):
    """Train on `streams` of documents. Return the NLLs, stream by stream, and the gradient."""
    starts = [
        [(d, n) for d in stream for n in range(0, len(d), SEGMENT_LENGTH)] for stream in streams
    ]
    state, step_nlls = MemoryState.create_empty(len(streams)), []
    model.zero_grad()
    for step in zip(*starts, strict=True):
        batch = Batch.from_examples(
            [([], document[n : n + SEGMENT_LENGTH]) for document, n in step]
        )
        loss, nll, state = forward_segment(
            model, batch, state.reset_new_documents(torch.tensor([n > 0 for _, n in step]))
        )
        loss.backward()
        step_nlls.append(nll.cpu().split(batch.target_lengths.tolist()))
    gradient = torch.cat([p.grad.flatten() for p in model.parameters()]).cpu()
    return torch.cat([torch.cat(stream) for stream in zip(*step_nlls, strict=True)]), gradient


STREAMS = [DOCUMENTS[0]], [DOCUMENTS[1], DOCUMENTS[2], DOCUMENTS[1]]


@pytest.mark.parametrize("device", DEVICES)
@parametrize_variants
def test_segmented_training_matches_dense_formula(variant, device, monkeypatch):
    monkeypatch.setitem(knn.MAX_CHUNK_SCORES, device, 100)
    no_balancing = ("ffn.balance=0",) * ("ffn=moe" in variant)
    model = build_memory_model(*variant, *no_balancing)
    expected = torch.cat(
        [compute_dense_nll(model, document) for stream in STREAMS for document in stream]
    )
    expected_gradients = torch.autograd.grad(expected.sum(), [*model.parameters()])
    nll, gradient = train_on_streams(
        build_memory_model(*variant, *no_balancing, device=device), *STREAMS
    )
    assert compute_relative_error(nll, expected) < 1e-4
    assert (
        compute_relative_error(gradient, torch.cat([g.flatten() for g in expected_gradients]))
        < 1e-4
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("memory", [XL, (*KNN, "memory.neighbours=9")], ids=["xl", "knn"])
def test_bf16_with_padding_matches_float32(memory, device):
    streams = [*STREAMS] * 9
    expected = train_on_streams(build_memory_model(*memory), *streams)
    with torch.autocast(device, torch.bfloat16):
        nll, gradient = train_on_streams(
            build_memory_model(*memory, device=device, half=True), *streams
        )
    assert compute_relative_error(nll, expected[0]) < 0.05
    assert F.cosine_similarity(gradient, expected[1], 0) > 0.99


@pytest.mark.parametrize("memory", [XL, KNN], ids=["xl", "knn"])
def test_reversible_backward_reads_same_memory(memory):
    model = build_memory_model(*memory, "stack=reversible")
    assert (
        compute_relative_error(
            train_on_streams(model, *STREAMS)[1], train_on_streams(model.eval(), *STREAMS)[1]
        )
        < 1e-4
    )


@parametrize_variants
@torch.no_grad()
def test_scoring_documents_and_consecutive_windows_matches_dense_formula(variant):
    model = build_memory_model(*variant)
    expected = torch.cat([compute_dense_nll(model, document) for document in DOCUMENTS])
    decoder = SegmentedDecoder(model, Beam(), None, segment=SEGMENT_LENGTH)
    document_nlls = decoder.compute_nll(
        Batch.from_examples([([], document) for document in [[], *DOCUMENTS]])
    )
    assert compute_relative_error(torch.cat(document_nlls), expected) < 1e-4
    windows = [
        (d[n : n + SEGMENT_LENGTH], n > 0)
        for d in DOCUMENTS
        for n in range(0, len(d), SEGMENT_LENGTH)
    ]
    continues, window_nlls = torch.tensor([is_continuation for _, is_continuation in windows]), {}
    for group in decoder.iterate_scoring_batches(
        [len(window) for window, _ in windows], continues.numpy()
    ):
        batch = vars(Batch.from_examples([([], windows[i][0]) for i in group])) | {
            "continues": continues[group]
        }
        window_nlls |= zip(group, decoder.compute_nll(Batch(**batch)), strict=True)
    assert (
        compute_relative_error(torch.cat([window_nlls[i] for i in range(len(windows))]), expected)
        < 1e-4
    )


@pytest.mark.parametrize("device", DEVICES)
@parametrize_variants
@torch.no_grad()
def test_beam_search_across_segments_matches_dense_formula(variant, device):
    model, errors = build_memory_model(*variant).eval(), []

    class Checked(SegmentSteps):
        history = torch.zeros(4, 0, dtype=torch.long)

        def __call__(self, tokens):
            self.history = torch.cat([self.history, tokens.reshape(-1, 1).cpu()], 1)
            expected = torch.stack(
                [compute_dense_logits(model, input_ids)[-1] for input_ids in self.history.tolist()]
            )
            logits = super().__call__(tokens)
            errors.append(compute_relative_error(logits.flatten(0, 1).cpu(), expected))
            return logits

        def select_hypotheses(self, hypotheses):
            self.history = self.history[hypotheses.flatten().cpu()]
            super().select_hypotheses(hypotheses)

    limits, prompts = torch.tensor([6, 14]), torch.tensor([[5, 6], [7, -1]])
    request = DecodingRequest(
        0, None, *(x.to(device) for x in (limits[:0], limits, prompts)), [(0, 0)] * 2
    )
    Beam(beams=2)(
        Checked(build_memory_model(*variant, device=device).eval(), 2, 2, SEGMENT_LENGTH), request
    )
    assert len(errors) == 14
    assert max(errors) < 1e-4


@pytest.mark.parametrize("memory", [XL, KNN], ids=["xl", "knn"])
def test_memory_flops_match_torch_counter(memory):
    """Torch's counter omits the three sparse multiplications with each query's neighbours."""
    model, state = build_memory_model(*memory, "attention=reference"), MemoryState.create_empty(1)
    batch = Batch.from_examples([([], [2, 3, 4, 5])])
    for _ in range(4):
        memory_flops = model.design.memory.count_flops(
            model.decoder, state.consumed_tokens, batch.target_lengths
        )
        sparse_flops = 3 * 2 * 4 * 32 * min(int(state.consumed_tokens), 3) * (memory == KNN)
        with FlopCounterMode(display=False) as counter:
            loss, _, state = forward_segment(model, batch, state)
            loss.backward()
        counted = (
            model.count_training_flops(batch.source_lengths, batch.target_lengths)
            + 3 * memory_flops
        )
        assert model.auxiliary_outputs.flops == memory_flops
        assert counted == pytest.approx(counter.get_total_flops() + sparse_flops, abs=3)
    assert memory_flops


@pytest.mark.parametrize("memory", ["memory=xl", "memory=knn"])
@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("arch=enc-dec", "arch=decoder-only"),
        ("arch=prefix", "arch=decoder-only"),
        ("position=sinusoidal", "position=rope"),
        ("position=learned", "position=rope"),
        ("position=rope-2d", "position=rope"),
        ("pattern=window", "pattern=full"),
        ("stack=universal", "stack=plain"),
        ("tokens.after=[1]", "tokens.after"),
    ],
)
def test_unsupported_setting_raises_with_remedy(memory, setting, remedy):
    with pytest.raises(InvalidInputError, match=remedy):
        build.build_meta_model(small.compose_config("arch=decoder-only", memory, setting), 10)
