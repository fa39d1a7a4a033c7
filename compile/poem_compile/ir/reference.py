"""A row graph evaluated by NumPy alone, before or after any pass. It shares nothing with the kernels."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from poem_compile.ir.elementwise import Reals
from poem_compile.ir.graph import inputs_of, operator_of, type_of
from poem_compile.ir.operators.base import Array

# Given a value, its operands and what they come to, the array that later nodes are to read.
Steering = Callable[[ir.Value, Sequence[Array], Array], Array]


def evaluate(
    graph: ir.Graph, points: Reals, category: int = 0, error: float = 0, steer: Steering | None = None
) -> Reals:
    """The (rows, channels) output for one (points, channels) cloud.

    `error` imitates another order of summation: each real product moves by that share of the sum of its terms' sizes.
    """
    given = (np.asarray(points, np.float32), np.full((1, 1), category, np.float32))
    values: dict[ir.Value, Array] = dict(zip(graph.inputs, given, strict=False))
    last_use = {value: node for node in graph for value in node.inputs if value not in graph.outputs}

    def array(value: ir.Value) -> Array:
        return values[value] if value.const_value is None else value.const_value.numpy()

    with np.errstate(all="ignore"):
        for node in graph:
            operator, operands = operator_of(node), [array(value) for value in inputs_of(node)]
            result = operator.meaning(*operands)
            if error and np.ndim(moved := operator.rounding(operands)):
                result = result + error * moved
            if steer:
                result = steer(node.outputs[0], operands, result)
            values[node.outputs[0]] = result.astype(type_of(node.outputs[0]).element.numpy(), copy=False)
            for value in inputs_of(node):
                if last_use.get(value) is node:
                    values.pop(value, None)
    return array(graph.outputs[0])
