import pytest
import small
import torch
import torch.nn.functional as F
from small import compute_gradients, compute_relative_error, make_examples

from archlab.batch import Batch
from archlab.model import loss
from archlab.model.dropout import dropout
from archlab.model.transformer import pad_batch


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("scale", [1, 100], ids=["mild", "underflowing"])
def test_chunked_loss_matches_torch(monkeypatch, smoothing, scale):
    monkeypatch.setitem(loss.MAX_CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    inputs = (scale * torch.randn(600, 8)).requires_grad_(), torch.randn(50, 8, requires_grad=True)
    labels, logits = torch.randint(-1, 50, (600,)), inputs[0] @ inputs[1].T
    total, nll = loss.cross_entropy(*inputs, labels, smoothing)
    options = {"ignore_index": loss.IGNORE_INDEX, "label_smoothing": smoothing}
    expected = F.cross_entropy(logits, labels, reduction="sum", **options)
    assert compute_relative_error(total, expected) < 1e-5
    assert (
        compute_relative_error(
            nll, F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
        )
        < 1e-5
    )
    pairs = zip(*(torch.autograd.grad(3 * x, inputs) for x in (total, expected)), strict=True)
    assert max(compute_relative_error(*pair) for pair in pairs) < 1e-4


def test_label_smoothing_and_source_loss_preserve_nll():
    model, batch = small.build_model("arch=decoder-only"), Batch.from_examples(make_examples())
    baseline_loss, nll = model(batch)
    assert compute_relative_error(baseline_loss, nll.sum()) < 1e-6
    for options in ({"smoothing": 0.1}, {"on_source": True}):
        other_loss, other_nll = model(batch, **options)
        assert compute_relative_error(other_nll, nll) < 1e-5
        assert compute_relative_error(other_loss, baseline_loss) > 1e-4


def test_source_loss_predicts_next_source_token():
    model = small.build_model("arch=decoder-only")
    batch = Batch.from_examples([([2, 3, 4], [5]), ([6, 7], [8])])
    total, nll = model(batch, on_source=True)
    logits = model.compute_logits(model.compute_hidden_states(batch, on_source=True))[[0, 1, 3]]
    expected = F.cross_entropy(logits, torch.tensor([3, 4, 7]), reduction="sum")
    assert compute_relative_error(total - nll.sum(), expected) < 1e-5


@pytest.mark.parametrize(
    ("arch", "on_source"), [*((arch, False) for arch in small.ARCHS), ("decoder-only", True)]
)
def test_padding_preserves_loss_and_gradients(monkeypatch, arch, on_source):
    model = small.build_model(f"arch={arch}")
    batch = Batch.from_examples(make_examples([(37, 41), (150, 70), (3, 2)]))
    assert len(pad_batch(batch).source) > len(batch.source)
    assert len(pad_batch(batch).target) > len(batch.target)
    expected = compute_gradients(model, batch, on_source=on_source), model(batch)[1]
    with torch.autocast("cpu", torch.bfloat16):
        inputs = model.prepare_inputs(batch, on_source)
        assert compute_relative_error(model(batch, on_source=on_source)[1], expected[1]) < 0.03
    monkeypatch.setattr(model, "prepare_inputs", lambda *_: inputs)  # padded, but in float32
    assert compute_relative_error(compute_gradients(model, batch), expected[0]) < 1e-5
    assert compute_relative_error(model(batch)[1], expected[1]) < 1e-5


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_zeroes_fraction_p_and_preserves_mean(p):
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(999, 333), p) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(p, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.006)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(p * p, abs=0.003)


@pytest.mark.parametrize("key", ["dropout", "model.attention_dropout"])
@pytest.mark.parametrize("kernel", ["reference", "sdpa", "chunked"])
def test_dropout_applies_only_in_training(key, kernel):
    model = small.build_model(f"{key}=0.5", f"attention={kernel}")
    batch = Batch.from_examples(make_examples())
    assert not torch.equal(model(batch)[1], model(batch)[1])
    model.eval()
    assert torch.equal(model(batch)[1], model(batch)[1])
