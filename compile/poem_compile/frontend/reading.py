"""Read an ONNX file, and bring it to one form: float32, one cloud, and only the nodes that one output needs."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from poem_compile.frontend import geometry
from poem_compile.frontend.naming import described
from poem_compile.frontend.outputs import chosen_output, sources_of
from poem_compile.frontend.tensors import Unsupported

OLDEST_OPSET = 9
LARGEST_FILE = 2**31  # of any protocol buffer


def read_model(source: str | os.PathLike[str] | onnx.ModelProto, output: str | None = None) -> ir.Model:
    proto = source if isinstance(source, onnx.ModelProto) else _read_file(Path(source))
    if not proto.graph.node or not proto.graph.output:
        raise Unsupported("not an ONNX model: it holds no graph")
    try:
        model = ir.serde.deserialize_model(proto)
        for opsets in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
            if "ai.onnx" in opsets:  # the long name of the standard domain
                opsets[""] = opsets.pop("ai.onnx")
        common.InlinePass(lambda function: function.domain != geometry.DOMAIN)(model)
        common.TopologicalSortPass()(model)
        model.graph.outputs[:] = [chosen_output(model.graph, output)]
        _refuse_training_mode(model.graph)
        common.RemoveUnusedNodesPass()(model)
        _widen_half_precision(model.graph)
        _fill_batch_vector(model.graph)
    except (ir.serde.SerdeError, ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
        raise Unsupported(f"not a well-formed ONNX model: {error}") from error
    if "" not in model.opset_imports and any(node.domain == "" for node in model.graph):
        raise Unsupported("not a well-formed ONNX model: it declares no opset")
    if (opset := model.opset_imports.setdefault("", OLDEST_OPSET)) < OLDEST_OPSET:
        raise Unsupported(f"it uses opset {opset}; export it with opset {OLDEST_OPSET} or later")
    return model


def _refuse_training_mode(graph: ir.Graph) -> None:
    """Before opset 14 only a batch norm's extra outputs show the mode, and removing unused nodes removes those too."""
    needed = sources_of(graph.outputs[0])
    for node in graph.all_nodes():
        training = node.attributes.get_int("training_mode", 0) or len(node.outputs) > 1
        if node.op_type == "BatchNormalization" and training and not needed.isdisjoint(node.outputs):
            raise Unsupported("it is in training mode; export the network in eval mode").at(described(node))


def _widen_half_precision(graph: ir.Graph) -> None:
    """Float16 weights keep their values, and all arithmetic is in float32, as it is in ONNX Runtime on a CPU."""
    half, single = ir.DataType.FLOAT16, ir.DataType.FLOAT

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name) if tensor.dtype == half else tensor

    values = [value for part in (graph, *graph.subgraphs()) for value in (*part.inputs, *part.initializers.values())]
    for node in graph.all_nodes():
        values += node.outputs
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, widened(attribute.as_tensor()))
        if node.op_type == "Cast" and node.attributes.get_int("to") == half:
            node.attributes["to"] = ir.AttrInt64("to", int(single))
    for value in values:
        if value.const_value is not None:
            value.const_value = widened(value.const_value)
        if value.dtype == half:
            value.dtype = single


def _fill_batch_vector(graph: ir.Graph) -> None:
    """PyTorch Geometric takes one table of points, and each point's cloud in a vector that its pools scatter by.

    An artifact takes its clouds one by one, so there the vector is all zeros and no input.
    """
    inputs = [value for value in graph.inputs if value.const_value is None]
    if [len(value.shape or ()) for value in inputs] != [2, 1]:
        return
    points, vector = inputs
    places = (node.inputs[1] for node in graph.all_nodes() if node.op_type.startswith("Scatter"))
    if vector.dtype is None or not any(place is not None and vector in sources_of(place) for place in places):
        return
    first = ir.node("Constant", [], {"value": ir.tensor(np.zeros(1, np.int64))})
    shape = ir.node("Shape", [points])
    count = ir.node("Gather", [*shape.outputs, *first.outputs])
    zeros = ir.node("ConstantOfShape", count.outputs, {"value": ir.tensor(np.zeros(1, vector.dtype.numpy()))})
    for node in (first, shape, count, zeros):
        node.outputs[0].name = f"{vector.name}/{node.op_type}"
    graph.insert_before(graph[0], [first, shape, count, zeros])
    ir.convenience.replace_all_uses_with(vector, zeros.outputs[0])
    graph.inputs.remove(vector)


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
