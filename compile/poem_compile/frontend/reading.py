"""Read an ONNX file, and strip it to the nodes that one of its outputs needs."""

import ast
import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from poem_compile.frontend import geometry
from poem_compile.frontend.outputs import chosen_output
from poem_compile.frontend.tensors import Unsupported

OLDEST_OPSET = 11
LARGEST_FILE = 2**31  # of any protocol buffer


def read_model(source: str | os.PathLike[str] | onnx.ModelProto, output: str | None = None) -> ir.Model:
    proto = source if isinstance(source, onnx.ModelProto) else _read_file(Path(source))
    if not proto.graph.node or not proto.graph.output:
        raise Unsupported("not an ONNX model: it holds no graph")
    try:
        model = ir.serde.deserialize_model(proto)
        common.InlinePass(lambda function: function.domain != geometry.DOMAIN)(model)
        common.TopologicalSortPass()(model)
        model.graph.outputs[:] = [chosen_output(model.graph, output)]
        common.RemoveUnusedNodesPass()(model)
    except (ir.serde.SerdeError, ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
        raise Unsupported(f"not a well-formed ONNX model: {error}") from error
    if (opset := model.opset_imports.get("", OLDEST_OPSET)) < OLDEST_OPSET:
        raise Unsupported(f"it uses opset {opset}; export it with opset 13 or later")
    return model


def _read_file(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size >= LARGEST_FILE:
            raise Unsupported("not an ONNX model: no ONNX file is as large as 2 GiB")
        proto = onnx.load_model(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise Unsupported(f"cannot read it: {error.strerror or error}") from error
    except DecodeError as error:
        raise Unsupported("not an ONNX model, or cut short") from error
    try:
        onnx.load_external_data_for_model(proto, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise Unsupported(f"cannot read its external data: {error}") from error
    return proto


def layer_name(node: ir.Node) -> str:
    """The path of the PyTorch module that made the node, as either exporter records it, or else the node's name."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        try:
            *_, module, step = ["", *map(str, ast.literal_eval(scopes))]
        except (ValueError, SyntaxError, TypeError):
            module, step = "", node.name or node.op_type
        # A convolution merged with its batch norm is given the batch norm's scope, but its weights keep their name.
        if node.op_type == "Conv" and (weights := node.inputs[1]) and (weights.name or "").endswith(".weight"):
            module = str(weights.name).removesuffix(".weight")
    elif node.name and node.name.startswith("/"):
        *path, step = node.name[1:].split("/")
        # Each level of a Sequential repeats the name of the level above: "/mlp/mlp.0/Conv".
        module = ".".join(
            part for part, deeper in zip(path, [*path[1:], ""], strict=False) if not deeper.startswith(f"{part}.")
        )
    else:
        return node.name or f"{node.op_type}_{node.outputs[0].name}"
    if node.domain == geometry.DOMAIN:
        return f"{module}.{node.op_type}".lstrip(".")
    return module or step
