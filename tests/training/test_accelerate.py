import pytest
import small
import torch
from torch._dynamo.utils import counters

from archlab.batch import Batch
from archlab.errors import InvalidInputError
from archlab.model.cuda_graphs import CudaGraphRunner


def make_batches(count):
    """Return `count` batches with different sequence lengths."""
    return [
        Batch.from_examples(small.make_examples([(9 + 3 * n, 20 + n), (4, 6), (0, 2 + n % 5)], n))
        for n in range(count)
    ]


def compile_blocks(model):
    torch.compiler.reset()
    for stack in model.children():
        if hasattr(stack, "compile_blocks"):
            stack.compile_blocks()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_graphs_are_reused_across_lengths_and_match_eager(backend):
    eager, compiled = (
        small.build_model("arch=prefix", "size.depth=2", "dropout=0.1") for _ in range(2)
    )
    compile_blocks(compiled)
    counters.clear()
    graph_counts = []
    with torch.compiler.set_stance(force_backend=backend):
        for batch in make_batches(20):
            gradients = []
            for model in (compiled, eager):
                torch.manual_seed(0)
                gradients.append(small.compute_gradients(model, batch))
            assert small.compute_relative_error(*gradients) < 1e-5
            graph_counts.append(counters["stats"]["unique_graphs"])
    assert 0 < graph_counts[4] == graph_counts[-1]
    assert not any("recompile_limit" in reason for reason in counters["unimplemented"])


def test_compiler_is_required_only_with_compile_true(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert small.train_run(tmp_path / "auto")["compiled"] is False
    with pytest.raises(Exception, match="compile=auto") as error:
        small.train_run(tmp_path / "forced", "compile=true")
    assert isinstance(error.value, InvalidInputError) or error.value.status == "failed"


def compute_bf16_gradient(model, *micro_batches):
    model.zero_grad()
    for batch in micro_batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss, nll = model(batch, smoothing=0.1)
        (0.5 * loss).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()]), nll


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("arch", small.ARCHS)
def test_cuda_graph_steps_match_eager_steps(arch, compiled):
    eager, replayed = (
        small.build_model(f"arch={arch}", device="cuda", half=True) for _ in range(2)
    )
    replayed.execute_step = CudaGraphRunner(replayed)
    if compiled:
        compile_blocks(replayed)
    steps = make_batches(20)
    for pair in zip(steps, steps[::-1], strict=True):  # repeat shapes, and accumulate
        (actual, nll), (expected, expected_nll) = (
            compute_bf16_gradient(replayed, *pair),
            compute_bf16_gradient(eager, *pair),
        )
        assert (actual - expected).norm() / expected.norm() < (0.08 if compiled else 0.002)
        assert small.compute_relative_error(nll, expected_nll) < (0.03 if compiled else 1e-5)
        for model in (eager, replayed):  # a graph must read the current weights
            model.embedding.weight.data *= 1.02
    assert 1 < len(replayed.execute_step.captured_graphs) <= 20


@pytest.mark.gpu
def test_cuda_graph_dropout_is_seeded_and_does_not_synchronize():
    model, (batch,) = small.build_model("dropout=0.3", device="cuda", half=True), make_batches(1)
    model.execute_step = CudaGraphRunner(model)
    compute_bf16_gradient(model, batch, batch)  # eager warm-up passes
    losses = []
    for seed in (0, 1, 0):
        torch.cuda.manual_seed(seed)
        torch.cuda.set_sync_debug_mode("error" if losses else "default")
        try:
            losses.append(compute_bf16_gradient(model, batch)[1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(model.execute_step.captured_graphs) == 1
    assert torch.equal(losses[0], losses[2])
    assert not torch.equal(losses[0], losses[1])


@pytest.mark.gpu
def test_no_cuda_graph_is_captured_when_memory_is_low(monkeypatch):
    monkeypatch.setattr("archlab.model.cuda_graphs.MAX_MEMORY_FRACTION", 0)
    model = small.build_model(device="cuda", half=True)
    model.execute_step = CudaGraphRunner(model)
    assert compute_bf16_gradient(model, *make_batches(5))[0].any()
    assert not model.execute_step.captured_graphs
