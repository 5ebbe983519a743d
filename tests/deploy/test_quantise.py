"""Integer kernels match the dequantised weights, and the quantisation error is small."""

import functools

import numpy as np
import pytest
import small
import torch

from archlab.batch import Batch
from archlab.decoding.graphs import GraphSteps
from archlab.decoding.runtimes import OnnxGraphs
from archlab.deploy import exportable
from archlab.deploy.onnx_files import save_graphs
from archlab.deploy.onnx_tracing import trace_onnx_graphs
from archlab.deploy.quantise import Int4, Int8

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.integration

OVERRIDE_SETS = [
    ("arch=enc-dec",),
    ("arch=decoder-only", "ffn=swiglu", "size.ffn=41", "model.tie_embeddings=false"),
    ("arch=prefix", "position=learned", "model.bias=true", "model.head=dense", "size.width=40"),
]


def build_model(overrides):
    return small.build_model("size.depth=2", *overrides).eval().requires_grad_(False)


@functools.cache
def trace_graphs(overrides):
    return trace_onnx_graphs(build_model(overrides))


def load_quantised_graphs(method, overrides, directory):
    save_graphs([method.rewrite_graph(graph) for graph in trace_graphs(overrides)], directory)
    return OnnxGraphs(directory)


def quantise_and_dequantise(method, matrix):
    values, scales = method.quantise_matrix(matrix)
    if isinstance(method, Int8):
        return values * scales[:, None]
    codes = np.stack([values & 15, values >> 4], -1).reshape(*scales.shape, -1)
    return ((codes - np.float32(8)) * scales[..., None]).reshape(len(matrix), -1)[
        :, : matrix.shape[1]
    ]


@pytest.mark.parametrize("mix", OVERRIDE_SETS)
@pytest.mark.parametrize("method", [Int8(), Int4(block=16), Int4()])
def test_graphs_match_model_with_dequantised_weights(method, mix, tmp_path):
    """The remaining error comes from quantising each matmul's input to 8 bits."""
    reference = build_model(mix)
    for name, weight in reference.named_parameters():
        if weight.ndim == 2 and "position" not in name:
            weight.copy_(torch.from_numpy(quantise_and_dequantise(method, weight.numpy())))
    assert (
        0
        < exportable.compute_logit_error(reference, load_quantised_graphs(method, mix, tmp_path))
        < 0.06
    )
    step = onnx.load(tmp_path / "step.onnx").graph
    float_matrices = [
        x.name for x in step.initializer if len(x.dims) == 2 and x.data_type == x.FLOAT
    ]
    assert all("position" in name or name.endswith(".scales") for name in float_matrices)
    assert {"LayerNormalization", "Softmax"} <= {node.op_type for node in step.node}


@pytest.mark.parametrize("mix", OVERRIDE_SETS)
@pytest.mark.parametrize("method", [Int8(), Int4()])
def test_weight_matmuls_use_integer_kernels(method, mix):
    """A matmul that the quantiser misses would still be correct, on dequantised weights."""
    float_count = 0
    for graph in trace_graphs(mix):
        rewritten = method.rewrite_graph(graph).simplify_nodes()
        constants = set(rewritten.weights)
        for node in rewritten.nodes:
            if constants.issuperset(node.input):
                constants.update(node.output)
            if node.op_type in ("MatMul", "Gemm"):
                float_count += not constants.isdisjoint(node.input)
    assert float_count == ("model.head=dense" in mix)  # that head appends its bias to the matrix


@pytest.mark.parametrize(("method", "most"), [(Int8(), 0.015), (Int4(), 0.1), (Int4(16), 0.08)])
def test_relative_quantisation_error_is_small_at_any_scale(method, most):
    matrix = np.random.default_rng(0).standard_normal((30, 200), np.float32)
    matrix *= 10 ** np.linspace(-6, 6, 30, dtype=np.float32)[:, None]
    errors = np.linalg.norm(quantise_and_dequantise(method, matrix) - matrix, axis=1)
    assert np.mean(errors / np.linalg.norm(matrix, axis=1)) < most
    assert np.abs(quantise_and_dequantise(method, 0 * matrix)).max() < 1e-20


def test_int8_weights_cannot_saturate_a_16_bit_sum():
    values, _ = Int8().quantise_matrix(np.array([[3, 3, -3, -3]], np.float32))
    assert 2 * 255 * int(np.abs(values).max()) < 2**15


@pytest.mark.parametrize("method", [Int8(), Int4()])
def test_quantised_output_is_independent_of_batch(method, tmp_path):
    graphs = load_quantised_graphs(method, OVERRIDE_SETS[0], tmp_path)
    pairs = small.make_examples([(6, 0)] * 5)

    def compute_first_logits(pairs):
        steps = GraphSteps(graphs, Batch.from_examples(pairs), torch.full((len(pairs),), 9))
        return steps(torch.tensor([source[:1] for source, _ in pairs]))[0]

    assert (
        small.compute_relative_error(compute_first_logits(pairs), compute_first_logits(pairs[:1]))
        < 1e-6
    )
