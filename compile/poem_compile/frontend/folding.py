"""Evaluate nodes whose inputs are known: constants, and arithmetic on shapes with symbolic batch and point counts."""

import operator
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import sympy
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from poem_compile.frontend.calls import OnnxCall
from poem_compile.frontend.tensors import Size, Tensor, Unsupported, numbered, simplified

RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
MOVES = ("Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")
TO_THE_END = 2**31 - 1  # exporters write an open end of a slice as this or more
# ONNX's reference gives these the newest opset's meaning, so their handlers serve.
HANDLED_BEFORE_13 = ("Softmax", "LogSoftmax", "Hardmax")
SIZE_COMPARISONS = {
    "Equal": sympy.Eq,
    "Less": sympy.Lt,
    "LessOrEqual": sympy.Le,
    "Greater": sympy.Gt,
    "GreaterOrEqual": sympy.Ge,
}
SIZE_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Abs": abs,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Mod": operator.mod,
    "Max": sympy.Max,
    "Min": sympy.Min,
    "Neg": operator.neg,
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
    if op.startswith("ReduceLogSum") and call.result_type.is_integer():
        raise Unsupported("it takes logarithms of whole numbers, which runtimes round in different ways")
    if op == "Constant" and (tensor := ir.convenience.get_const_tensor(call.node.outputs[0])) is not None:
        return [tensor.numpy()]
    if op == "ConstantOfShape" or (op in HANDLED_BEFORE_13 and call.opset < 13):
        return None
    if all(array.dtype != object for array in known):
        return _by_definition(call)
    if op in MOVES and (op == "Concat" or all(array.dtype != object for array in known[1:])):
        return _moved(call, known if op == "Concat" else known[:1])
    if op == "ReduceProd" and known[0].ndim == 1:
        return [sizes_array(known[0].prod(keepdims=bool(call.attribute("keepdims", 1))))]
    if op in ("Div", "Mod") and not all(sympy.sympify(size).is_nonnegative for array in known for size in array.flat):
        raise Unsupported("it divides sizes that may be negative")
    if (function := SIZE_ARITHMETIC.get(op) or SIZE_COMPARISONS.get(op)) is None:
        return None
    result = np.asarray(np.frompyfunc(function, len(known), 1)(*(array.astype(object) for array in known)), object)
    if op in SIZE_ARITHMETIC:
        return [sizes_array(result)]
    if open_questions := [truth for truth in result.flat if truth not in (sympy.true, sympy.false)]:
        raise Unsupported(
            f"it tests {open_questions[0]}, which holds only for some inputs; export with that size fixed"
        )
    return [result.astype(bool)]


def slices(call: OnnxCall) -> list[tuple[int, Size, Size, int]]:
    """A Slice node's axis, start, end and step, for each axis that it cuts."""
    starts, ends = call.sizes(1, "starts"), call.sizes(2, "ends")
    axes, steps = call.sizes(3, "axes") or range(len(starts)), call.sizes(4, "steps") or [1] * len(starts)
    return list(zip(axes, starts, ends, steps, strict=True))


def keeps_all(size: Size, start: Size, end: Size, step: int) -> bool:
    covers = end == size or (isinstance(end, int) and end >= (size if isinstance(size, int) else TO_THE_END))
    return start == 0 and step == 1 and covers


def clamped(size: int, start: Size, end: Size, step: int) -> NDArray[np.intp]:
    """The positions that a Slice takes. Going backwards, ONNX Runtime differs from Python in two ways: a start before
    the first entry is that entry, and the largest int32 or int64 is an open end.
    """
    if not isinstance(start, Integral) or not isinstance(end, Integral):
        raise Unsupported(f"it slices the channels from {start} to {end}, which depends on the input's size")
    if step < 0:
        start, end = max(int(start), -size), None if end in (TO_THE_END, 2**63 - 1) else end
    return np.arange(size)[start:end:step]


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
    if call.node.op_type == "Slice":
        array = call.known(0, "input")
        for axis, start, end, step in slices(call):
            array = array.take(clamped(array.shape[axis], start, end, step), axis)
        return [array]
    proto = ir.serde.serialize_node(call.node)
    feeds = {name: array for name, array in zip(proto.input, call.inputs, strict=True) if name}
    # The evaluator heeds the opset of a graph, but not of a bare node.
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names if name] for names in (feeds, proto.output))
    graph = onnx.helper.make_graph([proto], "node", inputs, outputs)
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(array) for array in ReferenceEvaluator(graph, opsets={"": call.opset}).run(None, feeds)]
    except RuntimeError as error:
        raise Unsupported(f"ONNX cannot evaluate it on its constant inputs: {error}") from error
