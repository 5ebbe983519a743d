"""Quantise weight matrices to 8-bit or 4-bit integers, for ONNX Runtime's CPU kernels.

Only the embeddings and matrix multiplications with weights change. Norms, softmax, the cache and
the residual stream stay in float32. Activations are quantised with per-token scales, so an
example's output does not depend on the rest of its batch.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from archlab.config.composition import Config
from archlab.decoding.runtimes import EXPORT_FILES, OnnxGraphs, import_onnxruntime
from archlab.deploy import exportable
from archlab.deploy.method import Compressed, Method, SourceRun
from archlab.deploy.onnx_files import OnnxGraph, save_graphs
from archlab.deploy.onnx_tracing import trace_onnx_graphs
from archlab.errors import import_optional
from archlab.inference.loading import load

CONTRIB_DOMAIN = "com.microsoft"  # the domain of ONNX Runtime's own operators
MIN_SCALE = np.float32(1e-30)  # the scale of a row of zeros


class GraphBuilder:
    """Adds operators to a graph. An input is the name of a value, or an array."""

    def __init__(self) -> None:
        self.nodes, self.weights = list[Any](), dict[str, np.ndarray]()
        self.producers: dict[str, Any] = {}  # the node that outputs each value of the float graph

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.add_constant(np.asarray(x)) for x in inputs]
        output = f"quantised.{len(self.nodes)}"
        make_node = import_optional("onnx", "deploy").helper.make_node
        self.nodes.append(make_node(operator, names, [output], **attributes))
        return output

    def add_constant(self, array: np.ndarray) -> str:
        """Add `array` and return its name. A small one is named by value, so duplicates merge."""
        name = f"{array.dtype}{array.tolist() if array.size < 4 else f'.{len(self.weights)}'}"
        self.weights[name] = array
        return name

    def get_producer(self, value: str, operator: str) -> Any:
        """Return the node that outputs `value` if its type is `operator`, otherwise None."""
        node = self.producers.get(value)
        return node if node is not None and node.op_type == operator else None


@dataclass(frozen=True)
class QuantisedMatrix:
    """A quantised [N, K] matrix: the names of its integer tensor and of its scales."""

    values: str
    scales: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Graphed(Method):
    """Convert to float32 ONNX graphs, to measure the runtime's speed-up without quantisation."""

    quantises: ClassVar[bool] = True
    precision: ClassVar[str] = "32-true"

    def check_config(self, config: Config) -> None:
        exportable.check_exportable(config)
        import_optional("onnxscript", "deploy")
        import_onnxruntime()

    def __call__(self, original: SourceRun, work: Path) -> Compressed:
        run = load(
            original.directory, exportable.FLOAT32_OVERRIDE, device="cpu", trust=original.trust
        )
        graphs = trace_onnx_graphs(run.model)
        work.mkdir(parents=True, exist_ok=True)
        save_graphs(graphs, work)
        exportable.verify_graphs(run.model, OnnxGraphs(work), "onnx")
        save_graphs([self.rewrite_graph(graph) for graph in graphs], work)
        config = original.config | {"decode": run.config["decode"]}
        result_fields = {"kernel": "onnxruntime", "precision": self.precision}
        return Compressed(
            config,
            files=[work / name for name in EXPORT_FILES["onnx"]],
            result_fields=result_fields,
        )

    def rewrite_graph(self, graph: OnnxGraph) -> OnnxGraph:
        return graph


class Quantise(Graphed):
    def quantise_matrix(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the integer values and scales that approximate `matrix` [N, K]."""
        raise NotImplementedError

    def emit_matmul(self, op: GraphBuilder, x: str, matrix: QuantisedMatrix) -> str:
        """Emit the nodes for `x @ matrix.T`, and return the name of their output."""
        raise NotImplementedError

    def emit_gather(self, op: GraphBuilder, ids: str | np.ndarray, matrix: QuantisedMatrix) -> str:
        """Emit the nodes that dequantise the rows `ids`, and return the name of their output."""
        raise NotImplementedError

    def rewrite_graph(self, graph: OnnxGraph) -> OnnxGraph:
        op, weights = GraphBuilder(), graph.weights
        op.producers = {value: node for node in graph.nodes for value in node.output}

        def get_weight_name(node: Any) -> str | None:
            transpose = node.op_type == "MatMul" and op.get_producer(node.input[1], "Transpose")
            return transpose.input[0] if transpose else None

        matmul_weights, matrices = set(map(get_weight_name, graph.nodes)), {}
        for name, array in weights.items():
            if array.ndim == 2 and (name in matmul_weights or name.endswith("embedding.weight")):
                matrix = matrices[name] = QuantisedMatrix(
                    f"{name}.values", f"{name}.scales", array.shape
                )
                op.weights[matrix.values], op.weights[matrix.scales] = self.quantise_matrix(array)
                # A dequantised copy for other uses, such as BERT's head. Dropped if unused.
                self.emit_gather(op, np.arange(len(array)), matrix)
                op.nodes[-1].output[0] = name
            else:
                op.weights[name] = array
        for node in graph.nodes:
            is_row_gather = node.op_type == "Gather" and not any(a.i for a in node.attribute)
            if (weight_name := get_weight_name(node)) in matrices:
                self.emit_matmul(op, node.input[0], matrices[weight_name])
            elif is_row_gather and node.input[0] in matrices:
                self.emit_gather(op, node.input[1], matrices[node.input[0]])
            else:
                op.nodes.append(node)
                continue
            op.nodes[-1].output[0] = node.output[0]
        return replace(graph, nodes=op.nodes, weights=op.weights)


@dataclass(frozen=True)
class Int8(Quantise):
    """Quantise to 8 bits, with one scale per row of weights and one per token.

    A CPU without VNNI adds two byte-by-weight products in 16 bits, with saturation. Weights are
    limited to -64..64, so that the sum never saturates: 2 * 255 * 64 < 2 ** 15.
    """

    precision: ClassVar[str] = "int8"

    def quantise_matrix(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales = np.maximum(np.abs(matrix).max(1) / 64, MIN_SCALE)
        return np.rint(matrix / scales[:, None]).astype(np.int8), scales

    def emit_matmul(self, op: GraphBuilder, x: str, matrix: QuantisedMatrix) -> str:
        if relu := op.get_producer(x, "Relu"):  # uint8 with zero point 0 applies the ReLU
            x, zero_point, step = relu.input[0], np.uint8(0), np.float32(1 / 255)
            row_max = op("Clip", op("ReduceMax", x, [-1]), MIN_SCALE)
            rows = op("Flatten", x, axis=-1)
            row_scales = op("Reshape", op("Mul", row_max, step), [-1])
            x = op("Reshape", op("QuantizeLinear", rows, row_scales, axis=0), op("Shape", x))
        else:  # a row of zeros quantises to arbitrary values, which its scale of 0 cancels
            zero_point, step = np.uint8(128), np.float32(1 / 127)
            row_max = op("ReduceMax", op("Abs", x), [-1])
            x = op("QuantizeLinear", op("Mul", x, op("Reciprocal", row_max)), step, zero_point)
        weight, scales = op("Transpose", matrix.values), op("Mul", matrix.scales, step)
        return op(
            "MatMulIntegerToFloat", x, weight, row_max, scales, zero_point, domain=CONTRIB_DOMAIN
        )

    def emit_gather(self, op: GraphBuilder, ids: str | np.ndarray, matrix: QuantisedMatrix) -> str:
        scales = op("Unsqueeze", op("Gather", matrix.scales, ids), [-1])
        return op("Mul", op("CastLike", op("Gather", matrix.values, ids), MIN_SCALE), scales)


@dataclass(frozen=True)
class Int4(Quantise):
    """Quantise to 4 bits, with one scale per `block` weights of a row.

    The kernel quantises its inputs to 8 bits in the same blocks.
    """

    block: Literal[16, 32, 64, 128, 256] = 64
    precision: ClassVar[str] = "int4"

    def quantise_matrix(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Quantise to -8..7, with the candidate scale of least squared error for each block.

        Each candidate may clip the block's largest weight.
        """
        padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % self.block)))
        blocks = padded.reshape(-1, self.block)
        extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
        extreme[extreme == 0] = MIN_SCALE

        def quantise_blocks(scales: np.ndarray) -> np.ndarray:
            return np.rint(blocks / scales).clip(-8, 7)

        candidate_scales = [extreme / -level for level in (7.5, 8, 8.5, 9, 9.5)]
        errors = [
            np.square(quantise_blocks(s) * s - blocks).sum(1, keepdims=True)
            for s in candidate_scales
        ]
        scales = np.choose(np.argmin(errors, 0), candidate_scales)
        codes = (quantise_blocks(scales) + 8).astype(np.uint8).reshape(len(matrix), -1)
        return codes[:, ::2] | codes[:, 1::2] << 4, scales.reshape(len(matrix), -1)

    def emit_matmul(self, op: GraphBuilder, x: str, matrix: QuantisedMatrix) -> str:
        (n, k), blocks = matrix.shape, op("Reshape", matrix.values, [0, -1, self.block // 2])
        attributes = {"N": n, "K": k, "bits": 4, "block_size": self.block, "accuracy_level": 4}
        return op("MatMulNBits", x, blocks, matrix.scales, domain=CONTRIB_DOMAIN, **attributes)

    def emit_gather(self, op: GraphBuilder, ids: str | np.ndarray, matrix: QuantisedMatrix) -> str:
        attributes = {"bits": 4, "block_size": self.block, "gather_axis": 0, "quantize_axis": 1}
        rows = op(
            "GatherBlockQuantized",
            matrix.values,
            ids,
            matrix.scales,
            domain=CONTRIB_DOMAIN,
            **attributes,
        )
        return op("Slice", rows, [0], [matrix.shape[1]], [-1])
