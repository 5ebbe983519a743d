import weakref
from functools import partial

import pytest
import small
import torch
from small import compute_gradients, compute_relative_error, make_examples
from torch.utils.flop_counter import FlopCounterMode

from archlab import build
from archlab.batch import Batch
from archlab.errors import InvalidInputError
from archlab.model.architectures import DecoderOnly
from archlab.model.cuda_graphs import can_capture_graph
from archlab.model.reversible import Reversible
from archlab.model.stack import Stack

BATCH = Batch.from_examples(make_examples())
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build_universal_model(*overrides, bias=0.5):
    model = small.build_model("stack=universal", *overrides)
    for name, parameter in model.named_parameters():
        if "halt_" in name:
            parameter.data = parameter.data - 1 + bias * (len(parameter) == 1)
    return model


def compute_dense_halting(stack, x, route, encoder_states):
    """Evaluate Graves's equations 6 to 10 with masks.

    Every token passes through every step, and the output of a halted token is copied.
    """
    view, output = stack.build_views(route, encoder_states)[0], 0
    total, steps, remainder = torch.zeros(3, len(x), 1)
    running = torch.ones(len(x), 1, dtype=torch.bool)
    for n in range(stack.depth):
        x = torch.where(running, stack.blocks[0](x + running * stack.timing.weight[n], view), x)
        p = (stack.final(x) @ stack.halt_weight + stack.halt_bias).sigmoid()[:, None]
        halts = running & ((total + p >= 1 - stack.epsilon) | (n == stack.depth - 1))
        steps, remainder = steps + running, remainder + halts * (1 - total)
        running = running & ~halts
        output = output + (running * p + halts * (1 - total)) * x
        total, x = total + running * p, torch.where(running, x, output)
    return stack.final(output), steps[:, 0], remainder[:, 0]


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("arch", small.ARCHS)
def test_halting_and_ponder_cost_match_dense_formula(arch, norm):
    model = build_universal_model(
        f"arch={arch}", f"norm={norm}", "size.depth=8", "stack.ponder_cost=0.7"
    )
    routes, hidden, cost, step_counts = model.plan_teacher_forcing(BATCH), None, 0, set()
    stacks = [model.encoder, model.decoder] if model.cross_attends else [model.decoder]
    for stack, route in zip(stacks, routes, strict=True):
        hidden, steps, remainder = compute_dense_halting(
            stack, model.embedding(route.ids), route, hidden
        )
        step_counts |= set(steps.tolist())
        for example in route.segment.unique():
            mean = (steps + remainder)[route.segment == example].mean()
            cost = cost + 0.7 * mean * BATCH.target_lengths[example]
    logits = model.compute_logits(hidden[routes[-1].first_output :])
    expected = torch.nn.functional.cross_entropy(logits, BATCH.target, reduction="sum") + cost
    expected_gradients = torch.cat(
        [g.flatten() for g in torch.autograd.grad(expected, [*model.parameters()])]
    )
    assert len(step_counts) > 1
    assert compute_relative_error(model(BATCH)[0], expected) < 1e-5
    assert compute_relative_error(compute_gradients(model, BATCH), expected_gradients) < 1e-4
    statistics = model.decoder.statistics(model.auxiliary_outputs.sums[model.decoder])
    assert statistics["ponder_steps"] == pytest.approx(steps.mean().item())
    assert statistics["ponder_cost"] == pytest.approx((steps + remainder).mean().item())


def test_source_halting_receives_gradient_through_attention():
    model = build_universal_model("arch=prefix", "stack.ponder_cost=0", "size.depth=8", bias=2)
    states = []
    model.decoder.final.register_forward_hook(lambda _, __, y: states.append(y))
    loss = model(BATCH)[0]
    (first_step,) = torch.autograd.grad(loss, states[0])  # only the halting unit uses this state
    assert first_step[: len(BATCH.source)].any()


def test_halting_reports_saved_flops():
    batch, fractions = Batch.from_examples(make_examples([(10, 10)])), []
    for bias in (-20, 3, 20):  # no token halts early, some do, all halt at the first step
        model = build_universal_model(
            "arch=prefix", "size.depth=8", "attention=reference", bias=bias
        )
        with FlopCounterMode(display=False) as counter:
            compute_gradients(model, batch)
        max_flops = model.count_training_flops(batch.source_lengths, batch.target_lengths)
        assert counter.get_total_flops() == max_flops + 3 * model.auxiliary_outputs.flops
        fractions.append(counter.get_total_flops() / max_flops)
    assert fractions[0] == 1 > fractions[1] > fractions[2] < 0.3


@pytest.mark.parametrize("arch", small.ARCHS)
def test_universal_without_halting_matches_tied_plain_stack(arch):
    tied = small.build_model(f"arch={arch}", "stack=universal", "stack.halting=false")
    plain = small.build_model(f"arch={arch}")
    plain.embedding = plain.unembedding = tied.embedding
    for name, stack in tied.named_children():
        if isinstance(stack, Stack):
            stack.timing.weight.data.zero_()
            plain_stack = getattr(plain, name)
            plain_stack.blocks = torch.nn.ModuleList([*stack.blocks] * stack.depth)
            plain_stack.final = stack.final
    assert (
        compute_relative_error(
            tied.compute_hidden_states(BATCH), plain.compute_hidden_states(BATCH)
        )
        < 1e-6
    )
    lengths = BATCH.source_lengths, BATCH.target_lengths
    assert tied.count_training_flops(*lengths) == plain.count_training_flops(*lengths)


@torch.no_grad()
def test_reversible_blocks_match_paper_equations():
    model = small.build_model("arch=decoder-only", "stack=reversible")
    (route,), stack = model.plan_teacher_forcing(BATCH, on_source=True), model.decoder
    view, x1 = stack.build_views(route, None)[0], model.embedding(route.ids)
    x2 = x1
    for block in stack.blocks:
        (attention, ffn), (attention_placement, ffn_placement) = block.sublayers, block.placements
        x1 = x1 + attention(attention_placement.norm(x2), view)
        x2 = x2 + ffn(ffn_placement.norm(x1), view)
    assert (
        compute_relative_error(
            model.compute_hidden_states(BATCH), stack.final((x1 + x2) / 2)[len(BATCH.source) :]
        )
        < 1e-5
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "variant",
    [
        ("arch=enc-dec", "position=relative"),
        ("arch=enc-dec", "arch.shared=true", "ffn=moe", "ffn.balance=1"),
        ("arch=prefix", "position=relative", "ffn=moe", "ffn.top=2", "ffn.balance=1"),
        ("arch=decoder-only", "pattern=reformer"),
    ],
    ids=" ".join,
)
def test_reversible_gradients_match_autograd_under_dropout(variant, device, monkeypatch):
    dropout_overrides, results = ("dropout=0.3", "model.attention_dropout=0.2"), []
    model = small.build_model("stack=reversible", *variant, *dropout_overrides, device=device)
    for through in (Reversible.through, Reversible.forward_with_autograd):
        monkeypatch.setattr(Reversible, "through", through)
        torch.manual_seed(0)
        results.append(
            (
                compute_gradients(model, BATCH),
                torch.rand(3, device=device),
                model.auxiliary_outputs.sums,
            )
        )
    assert compute_relative_error(results[0][0], results[1][0]) < 1e-4
    assert torch.equal(results[0][1], results[1][1])  # backward restores the RNG state
    torch.testing.assert_close([*results[0][2].values()], [*results[1][2].values()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("half", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("variant", [(), ("position=relative", "ffn=moe")], ids=" ".join)
def test_reversible_backward_reconstructs_inputs_bitwise(variant, half, device):
    overrides = "arch=prefix", "stack=reversible", "size.depth=12"
    model, inputs = small.build_model(*overrides, *variant, device=device, half=half), []
    for block in model.decoder.blocks:
        block.placements[0].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    with torch.autocast(device, torch.bfloat16, enabled=half):
        compute_gradients(model, BATCH)
    assert len(inputs) == 24
    assert torch.equal(torch.stack(inputs[:12]), torch.stack(inputs[:11:-1]))


def test_reversible_activation_memory_is_independent_of_depth():
    class Saved:
        def __init__(self, x):
            self.x = x.detach()
            live_tensors.add(self)

    def measure_saved_bytes(stack, depth):
        model = small.build_model(f"stack={stack}", f"size.depth={depth}")
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.x):
            loss = model(BATCH)[0]
        sizes = {saved.x.data_ptr(): saved.x.nbytes for saved in live_tensors}
        loss.backward()
        return sum(sizes.values())

    live_tensors = weakref.WeakSet()
    assert (
        measure_saved_bytes("reversible", 2)
        == measure_saved_bytes("reversible", 12)
        < measure_saved_bytes("plain", 2)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [("ffn=moe",), ("stack=universal",), ("stack=reversible",), ("memory=knn", "memory.length=4")],
    ids=" ".join,
)
def test_dynamic_variant_compiles_correctly_and_disables_cuda_graphs(variant, monkeypatch):
    model = small.build_model("arch=decoder-only", "size.depth=2", *variant)
    assert not can_capture_graph(model)
    expected, expected_outputs = compute_gradients(model, BATCH), model.auxiliary_outputs
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    model.decoder.compile_blocks()
    assert compute_relative_error(compute_gradients(model, BATCH), expected) < 1e-5
    torch.testing.assert_close(
        [*model.auxiliary_outputs.sums.values()], [*expected_outputs.sums.values()]
    )


@pytest.mark.parametrize(
    ("variant", "remedy"),
    [
        (("stack=reversible", "norm=post"), "norm=pre"),
        (("stack=universal", "pattern=reformer"), "stack.halting=false"),
        (("stack=universal", "stack.epsilon=1"), "stack.epsilon=1"),
    ],
)
def test_unsupported_setting_raises_with_remedy(variant, remedy):
    with pytest.raises(InvalidInputError, match=remedy):
        build.build_meta_model(small.compose_config(*variant), 10)


def test_architecture_ignoring_configured_stack_raises_input_error():
    class Own(DecoderOnly):
        def __init__(self, design):
            super().__init__(design)
            self.decoder = Stack(design, 2, causal=True)

    with pytest.raises(InvalidInputError, match="stack=plain"):
        Own(small.build_model("stack=reversible").design)
