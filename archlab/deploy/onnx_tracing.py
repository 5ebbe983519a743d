"""Convert the exported programs of prefill and step to ONNX graphs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from archlab.deploy.modules import DecodingStages, Tensors
from archlab.deploy.onnx_files import OPSET, OnnxGraph
from archlab.deploy.tracing import (
    build_example_inputs,
    export_programs,
    get_dynamic_axes,
    guard_tracing,
)
from archlab.errors import import_optional
from archlab.model.position import Rotary, compute_angles
from archlab.model.transformer import Transformer
from archlab.model.weights import get_weights

Ports = dict[str, tuple[Tensor, dict[int, str]]]  # name -> (example, dynamic axes)


def build_fused_rotation(self: Rotary, position: Tensor) -> Callable[[Tensor], Tensor]:
    """Return RoPE on [N, H, 1, D] as one ONNX operator, instead of seven strided ones."""
    angle = compute_angles(position, self.head_dim, self.base)[:, None]
    cos, sin, rotate = angle.cos(), angle.sin(), torch.onnx.ops.rotary_embedding
    return lambda x: rotate(x[:, :, None], cos, sin, interleaved=True).squeeze(2)


def translate_linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """Emit MatMul(x, Transpose(weight)) for any rank and bias, the pattern that is quantised."""
    op = getattr(import_optional("onnxscript", "deploy"), f"opset{OPSET}")
    y = op.MatMul(x, op.Transpose(weight, perm=[1, 0]))
    return y if bias is None else op.Add(y, bias)


@contextmanager
def fuse_rotations(model: Transformer) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Rotary) and type(module).rotation is Rotary.rotation:
                vars(module)["rotation"] = partial(build_fused_rotation, module)
                stack.callback(vars(module).pop, "rotation")
        yield


def trace_onnx_graphs(model: Transformer) -> list[OnnxGraph]:
    """Return the ONNX graphs of prefill and step."""
    import_optional("onnxscript", "deploy")
    stages, weights = DecodingStages(model).eval(), get_weights(model)
    with guard_tracing("onnx"):
        (source, source_axes), ((*ids, state), (*id_axes, _)) = build_example_inputs(stages)
        initial_state = {n: (x, get_dynamic_axes(n)) for n, x in stages(*source).items()}
        step_outputs = stages(*ids, state)
        del initial_state["seen"][1][1]  # prefill has one beam, so this axis is static
        prefill_inputs = zip(
            ("source", "lengths"), zip(source, source_axes, strict=True), strict=True
        )
        step_inputs = zip(("tokens", "lengths"), zip(ids, id_axes, strict=True), strict=True)
        with fuse_rotations(model):
            programs = export_programs(model, weights)
        return [
            convert_program(programs[0], weights, dict(prefill_inputs), initial_state),
            convert_program(
                programs[1],
                weights,
                dict(step_inputs)
                | {name: (x, get_dynamic_axes(name)) for name, x in state.items()},
                {"logits": (step_outputs.pop("logits"), id_axes[0])}
                | {
                    f"new.{name}": (x, get_dynamic_axes(name, "beams"))
                    for name, x in step_outputs.items()
                },
            ),
        ]


def describe_ports(ports: Ports) -> list[Any]:
    """Return a ValueInfoProto for each port, with names for its dynamic axes."""
    helper = import_optional("onnx", "deploy").helper
    return [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.numpy().dtype),
            [dynamic_axes.get(axis, size) for axis, size in enumerate(x.shape)],
        )
        for name, (x, dynamic_axes) in ports.items()
    ]


def convert_program(
    program: ExportedProgram, weights: Tensors, inputs: Ports, outputs: Ports
) -> OnnxGraph:
    """Convert `program`, whose arguments are `weights` and then `inputs`.

    As arguments, the weights are not constant-folded, so each keeps its name and layout.
    """
    converted = torch.onnx.export(
        program,
        input_names=[*weights, *inputs],
        output_names=list(outputs),
        opset_version=OPSET,
        custom_translation_table={torch.ops.aten.linear.default: translate_linear},
        verbose=False,
    )
    assert converted is not None
    graph = converted.model_proto.graph
    to_array = import_optional("onnx", "deploy").numpy_helper.to_array
    for node in graph.node:
        node.ClearField("metadata_props")  # they contain local paths
    arrays = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    arrays |= {name: tensor.numpy() for name, tensor in weights.items()}
    return OnnxGraph(list(graph.node), arrays, describe_ports(inputs), describe_ports(outputs))
