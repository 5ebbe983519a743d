import pytest
import small
import torch
from small import compute_gradients, compute_relative_error, make_examples

from archlab.batch import Batch
from archlab.decoding.decoder import Decoder
from archlab.decoding.search import Greedy
from archlab.errors import InvalidInputError
from archlab.model.auxiliary import Ledger, collect_auxiliary_outputs
from archlab.model.experts import Experts
from archlab.model.sublayer import View, find_parts
from archlab.model.transformer import pad_batch
from archlab.model.weights import count_parameters
from archlab.training.optim import Muon

BATCH = Batch.from_examples(make_examples())
LENGTHS = [7, 1, 12]
X = torch.randn(sum(LENGTHS), 32, generator=torch.Generator().manual_seed(0))
EMPTY_VIEW = View(None, None)


def build_experts(*overrides):
    return small.build_model("ffn=moe", *overrides).decoder.blocks[-1].sublayers[-1]


def run_with_ledger(experts):
    """Return the output on `X`, the auxiliary loss per predicted token, and the statistics."""
    batch = Batch.from_examples([([], [2] * n) for n in LENGTHS])
    with collect_auxiliary_outputs(batch) as outputs:
        ledger = Ledger(outputs, torch.repeat_interleave(batch.target_lengths))
        y = experts(X, View(None, None, ledger=ledger))
    return y, outputs.add_losses_to(0) / len(X), experts.statistics(outputs.sums[experts])


@pytest.mark.parametrize("top", [1, 2, 4])
def test_sparse_routing_matches_dense_formula(top):
    experts = build_experts(f"ffn.top={top}", "model.bias=true")
    p = (X @ experts.router.weight.T).softmax(-1)
    gates = p * (p >= p.sort(descending=True).values[:, top - 1, None])
    gates = gates / gates.sum(-1, keepdim=True) if top > 1 else gates
    expected = sum(
        gates[:, [i]] * expert(X, EMPTY_VIEW) for i, expert in enumerate(experts.experts)
    )
    actual, weights = experts(X, EMPTY_VIEW), list(experts.parameters())
    assert compute_relative_error(actual, expected) < 1e-5
    weight_gradients = (torch.autograd.grad(y.square().sum(), weights) for y in (actual, expected))
    assert all(compute_relative_error(a, b) < 1e-4 for a, b in zip(*weight_gradients, strict=True))


@torch.no_grad()
def test_top_2_matches_mixtral():
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    experts = build_experts("ffn.top=2", "ffn.expert=swiglu", "size.ffn=24")
    config = mixtral.MixtralConfig(hidden_size=32, intermediate_size=24, num_local_experts=4)
    reference = mixtral.MixtralSparseMoeBlock(config).eval()
    reference.gate.weight.copy_(experts.router.weight)
    reference.experts.gate_up_proj.copy_(torch.stack([e.up.weight for e in experts.experts]))
    reference.experts.down_proj.copy_(torch.stack([e.down.weight for e in experts.experts]))
    assert compute_relative_error(experts(X, EMPTY_VIEW), reference(X[None])[0]) < 1e-5


@pytest.mark.parametrize("over", ["example", "batch"])
def test_balancing_loss_matches_switch(over):
    switch = pytest.importorskip(
        "transformers.models.switch_transformers.modeling_switch_transformers"
    )
    experts = build_experts(f"ffn.balance_over={over}", "ffn.balance=0.5")
    p = (X @ experts.router.weight.T).softmax(-1)
    groups = p.split(LENGTHS if over == "example" else len(X))
    losses = (len(g) * switch.load_balancing_loss_func(g[None], g.argmax(-1)[None]) for g in groups)
    expected, (_, loss, statistics) = sum(losses) / len(X), run_with_ledger(experts)
    assert compute_relative_error(loss, 0.5 * expected) < 1e-5
    router_gradients = (
        torch.autograd.grad(y, experts.router.weight)[0] for y in (loss, 0.5 * expected)
    )
    assert compute_relative_error(*router_gradients) < 1e-5
    load = p.argmax(-1).bincount(minlength=4)
    assert statistics == pytest.approx(
        {
            "router_balance": expected.item(),
            "router_entropy": -(p * p.log()).sum(-1).mean().item(),
            "router_busiest": load.max().item() / len(X),
            "router_idle": (load == 0).sum().item(),
        },
        rel=1e-5,
    )


@torch.no_grad()
def test_capacity_drops_overflow_tokens_only_in_training():
    experts, uncapped_output = build_experts("ffn.capacity=0.6"), build_experts()(X, EMPTY_VIEW)
    choices = (X @ experts.router.weight.T).argmax(-1).tolist()
    kept = torch.tensor([choices[:n].count(c) < 3 for n, c in enumerate(choices)])  # 0.6 * 20 / 4
    y, _, statistics = run_with_ledger(experts)
    assert compute_relative_error(y, uncapped_output * kept[:, None]) < 1e-5
    assert 0 < statistics["router_dropped"] == pytest.approx(1 - kept.float().mean().item())
    assert compute_relative_error(run_with_ledger(experts.eval())[0], uncapped_output) < 1e-5


@pytest.mark.parametrize("setting", ["ffn.top=2", "ffn.balance_over=batch", "ffn.capacity=1"])
def test_breaks_is_set_only_for_accumulation_dependent_settings(setting):
    model, pairs = small.build_model("ffn=moe", "ffn.balance=1", setting), make_examples()
    accumulated = compute_gradients(
        model, Batch.from_examples(pairs[:3]), Batch.from_examples(pairs[3:])
    )
    differs = compute_relative_error(accumulated, compute_gradients(model, BATCH)) > 1e-4
    assert differs == any(part.breaks for part in find_parts(model)) == (setting != "ffn.top=2")


@pytest.mark.parametrize("arch", small.ARCHS)
@pytest.mark.parametrize(
    "variant",
    [(), ("ffn.balance_over=batch", "ffn.capacity=0.9"), ("stack=universal",)],
    ids=" ".join,
)
def test_padding_and_recomputation_preserve_auxiliary_outputs(arch, variant):
    batch = Batch.from_examples(make_examples([(41, 30), (0, 3), (90, 95)]))
    assert pad_batch(batch).token_count > batch.token_count

    def collect_outputs(input_batch, *overrides):
        model = small.build_model(f"arch={arch}", "ffn=moe", "ffn.balance=1", *variant, *overrides)
        with collect_auxiliary_outputs(batch) as outputs:
            model.read(model.plan_teacher_forcing(input_batch))
        (loss := outputs.add_losses_to(0)).backward()
        return torch.cat([loss.detach()[None], *outputs.sums.values()]), outputs.flops

    expected, flops = collect_outputs(batch)
    for actual in (
        collect_outputs(pad_batch(batch)),
        collect_outputs(batch, "gradient_checkpointing=1"),
    ):
        torch.testing.assert_close(actual[0], expected)
        assert actual[1] == flops


def test_muon_orthogonalises_each_expert_and_skips_idle_expert():
    experts = build_experts()
    experts.router.weight.data[3] = experts.router.weight.data[:3].mean(0)  # never the highest
    before = [expert.up.weight.clone() for expert in experts.experts]
    experts(torch.randn(3000, 32), EMPTY_VIEW).square().sum().backward()
    Muon(lr=1.0).optimizer(experts).step()
    *active_updates, idle_update = (
        old - e.up.weight for old, e in zip(before, experts.experts, strict=True)
    )
    assert not idle_update.any()
    for update in active_updates:
        singular_values = torch.linalg.svdvals(update.detach()) / (0.2 * max(update.shape) ** 0.5)
        assert 0.6 < singular_values.min() < singular_values.max() < 1.25


def test_router_stays_float32_in_bf16_decoding():
    model = small.build_model("ffn=moe")
    Decoder(model, Greedy(precision="bf16-mixed"), None).compute_nll(BATCH)
    experts = model.decoder.blocks[-1].sublayers[-1]
    assert experts.router.weight.dtype == torch.float32 != experts.first_expert.up.weight.dtype


def test_expert_interval_and_active_parameter_count():
    dense = count_parameters(small.build_model("arch=prefix"))
    model = small.build_model("arch=prefix", "ffn=moe", "ffn.every=2", "ffn.top=2")
    routed = [m.router is not None for m in model.modules() if isinstance(m, Experts)]
    assert routed == [False, True, False, True]
    counts, expert_size, router_size = count_parameters(model), 2 * 32 * 128, 32 * 4
    assert counts["parameters"] == dense["parameters"] + 2 * (3 * expert_size + router_size)
    assert counts["active_parameters"] == dense["parameters"] + 2 * (expert_size + router_size)
    assert dense["active_parameters"] == dense["parameters"]


@pytest.mark.parametrize("setting", ["ffn.top=5", "ffn.experts=1", "ffn.capacity=0", "ffn.every=0"])
def test_invalid_setting_error_names_key(setting):
    with pytest.raises(InvalidInputError, match=setting):
        build_experts(setting)
