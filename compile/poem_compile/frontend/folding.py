"""Evaluate nodes whose inputs are known: constants, and arithmetic on shapes with symbolic batch and point counts."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from poem_compile.frontend.calls import OnnxCall
from poem_compile.frontend.tensors import Size, Tensor, Unsupported, numbered, simplified

RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
MOVES = ("Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")
SIZE_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Abs": abs,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Mod": operator.mod,
    "Max": sympy.Max,
    "Min": sympy.Min,
    "Equal": operator.eq,  # a symbol stands for any size, and so equals no particular one
    "Where": lambda condition, chosen, other: chosen if condition else other,
}


def fold(call: OnnxCall) -> list[NDArray[Any]] | None:
    """The node's outputs, or None if it needs a handler."""
    op = call.node.op_type
    known = [array for array in call.inputs if isinstance(array, np.ndarray)]
    if call.node.domain != "" or any(isinstance(operand, Tensor) for operand in call.inputs):
        return None
    if op in RANDOM:
        raise Unsupported("its output is random; export the network in eval mode")
    if op == "Constant" and (tensor := ir.convenience.get_const_tensor(call.node.outputs[0])) is not None:
        return [tensor.numpy()]
    if all(array.dtype != object for array in known):
        return None if op == "ConstantOfShape" else _by_definition(call)
    if op in MOVES and (op == "Concat" or all(array.dtype != object for array in known[1:])):
        return _moved(call, known if op == "Concat" else known[:1])
    if op == "ReduceProd" and known[0].ndim == 1:
        return [sizes_array(known[0].prod(keepdims=bool(call.attribute("keepdims", 1))))]
    if op in SIZE_ARITHMETIC:
        result = np.frompyfunc(SIZE_ARITHMETIC[op], len(known), 1)(*(array.astype(object) for array in known))
        return [np.asarray(result, bool) if op == "Equal" else sizes_array(result)]
    return None


def sizes_array(sizes: Any) -> NDArray[Any]:
    """An int64 array if every size is a number, otherwise an array of objects."""
    array = np.asarray(np.frompyfunc(simplified, 1, 1)(np.asarray(sizes, object)), object)
    return array.astype(np.int64) if all(isinstance(size, int) for size in array.flat) else array


def _moved(call: OnnxCall, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """ONNX's definitions cannot hold symbols, so they move the entries' positions instead."""
    entries = np.concatenate([array.astype(object).reshape(-1) for array in arrays])
    starts = np.cumsum([0, *(array.size for array in arrays)])
    positions = [numbered(array.shape) + start for array, start in zip(arrays, starts, strict=False)]
    inputs = [*map(np.asarray, positions), *call.inputs[len(arrays) :]]
    return [sizes_array(entries[moved]) for moved in _by_definition(replace(call, inputs=inputs))]


def _by_definition(call: OnnxCall) -> list[NDArray[Any]]:
    proto = ir.serde.serialize_node(call.node)
    feeds = {name: array for name, array in zip(proto.input, call.inputs, strict=True) if name}
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(array) for array in ReferenceEvaluator(proto, opsets={"": call.opset}).run(None, feeds)]
    except RuntimeError as error:
        raise Unsupported(f"ONNX cannot evaluate it on its constant inputs: {error}") from error
