"""Save ONNX graphs with one shared, deduplicated file of external weights."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from archlab.decoding.runtimes import EXPORT_FILES
from archlab.errors import import_optional

OPSET, IR_VERSION = 23, 11  # the first with RMSNormalization and RotaryEmbedding
MAX_INLINE_BYTES = 256  # a smaller tensor may be a shape, which has to be in the graph itself
ALIGNMENT = 64


@dataclass(frozen=True)
class OnnxGraph:
    """An ONNX graph whose weights are NumPy arrays, since a protocol buffer holds only 2 GB."""

    nodes: list[Any]
    weights: dict[str, np.ndarray]
    inputs: list[Any]
    outputs: list[Any]

    def simplify_nodes(self) -> Self:
        """Return a copy without dead nodes or common subexpressions, and with short value names."""
        live_values, nodes = {x.name for x in self.outputs}, []
        for node in reversed(self.nodes):
            if live_values.intersection(node.output):
                live_values.update(node.input)
                nodes.append(type(node).FromString(node.SerializeToString()))
        new_names = dict[str, str]()
        outputs_by_node = dict[bytes, list[str]]()
        unique_nodes = list[Any]()
        graph_outputs = {x.name for x in self.outputs}
        for node in reversed(nodes):
            node_outputs, node.name = list(node.output), ""
            node.input[:], node.output[:] = (
                [new_names.get(x, x) for x in node.input],
                [""] * len(node_outputs),
            )
            if (
                key := node.SerializeToString()
            ) not in outputs_by_node or graph_outputs.intersection(node_outputs):
                outputs_by_node[key] = [
                    x if x in graph_outputs else f"{len(unique_nodes)}.{i}"
                    for i, x in enumerate(node_outputs)
                ]
                node.output[:] = outputs_by_node[key]
                unique_nodes.append(node)
            new_names |= dict(zip(node_outputs, outputs_by_node[key], strict=True))
        weights = {name: array for name, array in self.weights.items() if name in live_values}
        return replace(self, nodes=unique_nodes, weights=weights)


def save_graphs(graphs: Sequence[OnnxGraph], directory: Path) -> None:
    """Write `graphs` to `directory`. Equal tensors are stored once, across graphs and names."""
    onnx, offsets = import_optional("onnx", "deploy"), dict[bytes, int]()
    *names, location = EXPORT_FILES["onnx"]
    with (directory / location).open("wb") as file:

        def store_tensor(name: str, array: np.ndarray) -> Any:
            if array.nbytes <= MAX_INLINE_BYTES:
                return onnx.numpy_helper.from_array(array, name)
            data = array.tobytes()
            if (key := hashlib.sha256(data).digest()) not in offsets:
                file.write(bytes(-file.tell() % ALIGNMENT))
                offsets[key] = file.tell()
                file.write(data)
            external_data = {"location": location, "offset": offsets[key], "length": len(data)}
            return onnx.TensorProto(
                name=name,
                dims=array.shape,
                data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
                external_data=[{"key": k, "value": str(v)} for k, v in external_data.items()],
            )

        for name, graph in zip(names, map(OnnxGraph.simplify_nodes, graphs), strict=True):
            weights = [store_tensor(*item) for item in graph.weights.items()]
            body = onnx.helper.make_graph(graph.nodes, name, graph.inputs, graph.outputs, weights)
            domains = sorted({node.domain for node in graph.nodes})
            opsets = [onnx.helper.make_opsetid(d, 1 if d else OPSET) for d in domains]
            proto = onnx.helper.make_model(
                body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="archlab"
            )
            (directory / name).write_bytes(proto.SerializeToString())
