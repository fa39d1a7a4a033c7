"""The row graph: the form of onnx-ir graph that the importer writes and the passes rewrite.

The graph describes one cloud. Every value is a table with its channels last, in one of three shapes:

    (1, C)        one row for the cloud; constants have this shape too
    (R, C)        a row for each point (R is POINTS), each cell (R is the grid's name), or each of R centres
    (R, k, C)     a row for each of the k neighbours of each of those: an edge

Operands broadcast: a cloud's row to any rows, a centre's row to its edges, and one channel to all channels. Imported
values are float32, with 1 and 0 for true and false. An index is int32, and has the shape of the rows it selects and one
channel. The graph's inputs are the points, and optionally the category's number as a (1, 1) float. It has one output.

A node has one result, and carries the record of its operator (see `operators`). Its name is the layer's name as its
author would know it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from poem_compile.ir import operators
from poem_compile.ir.elementwise import ELEMENTWISE
from poem_compile.ir.operators.base import RECORD, Operator
from poem_compile.ir.types import CLOUD, REAL, Rows, Type, widest
from poem_compile.ir.types import INDEX as INDEX
from poem_compile.ir.types import POINTS as POINTS

DOMAIN = "poem.rows"


def rows_of(value: ir.Value) -> Rows:
    assert value.shape is not None
    return tuple(size if isinstance(size, int) else str(size) for size in value.shape.dims[:-1])


def channels_of(value: ir.Value) -> int:
    assert value.shape is not None
    channels = value.shape[-1]
    assert isinstance(channels, int)
    return channels


def type_of(value: ir.Value) -> Type:
    assert value.dtype is not None
    return Type(value.dtype, rows_of(value), channels_of(value))


def widest_rows(values: Sequence[ir.Value]) -> Rows:
    """The rows that the values broadcast to."""
    return widest(map(rows_of, values))


def table(name: str | None, rows: Rows, channels: int, dtype: ir.DataType = REAL) -> ir.Value:
    return ir.Value(name=name, shape=ir.Shape([*rows, channels]), type=ir.TensorType(dtype))


def constant(channel_values: ArrayLike) -> ir.Value:
    """A free-standing constant row: one value for all channels, or one for each."""
    row = np.asarray(channel_values, np.float32).reshape(1, -1)
    value = table(None, CLOUD, row.size)
    value.const_value = ir.tensor(row)
    return value


def constant_of(value: ir.Value) -> NDArray[np.float32] | None:
    return None if value.const_value is None else value.const_value.numpy().reshape(-1)


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def operand_types(node: ir.Node) -> list[Type]:
    return [type_of(value) for value in inputs_of(node)]


def node_of(operator: Operator, inputs: Sequence[ir.Value], name: str, stated: Type | None = None) -> ir.Node:
    """A node that is not yet in a graph. Its type follows from the operator's rule, unless it is stated."""
    result = stated or operator.type_rule(*map(type_of, inputs))
    output = table(None, result.rows, result.channels, result.element)
    return ir.Node(DOMAIN, operator.name, inputs, [_record(operator)], outputs=[output], name=name)


def make(
    op: str, inputs: Sequence[ir.Value], rows: Rows, width: int, name: str, dtype: ir.DataType = REAL, **given: Any
) -> ir.Node:
    """`node_of` for an operator given by its name and attributes. The checker tests the stated type."""
    operator = operators.Elementwise(op, **given) if op in ELEMENTWISE else getattr(operators, op)(**given)
    return node_of(operator, inputs, name, Type(dtype, rows, width))


def operator_of(node: ir.Node) -> Operator:
    return node.attributes[RECORD].value


def attribute(node: ir.Node, name: str) -> Any:
    """For code that takes several operators alike. `Dense.of(node).weights` has a type."""
    return getattr(operator_of(node), name)


def source_of(value: ir.Value) -> str:
    """The ONNX tensor that a sign or an index stands for, if there is one."""
    node = value.producer()
    return getattr(operator_of(node), "source", "") if node else ""


def annotate(node: ir.Node, **changed: Any) -> None:
    """Change attributes on which the node's type does not depend."""
    node.attributes.add(_record(replace(operator_of(node), **changed)))


def _record(operator: Operator) -> ir.Attr:
    return ir.Attr(RECORD, ir.AttributeType.UNDEFINED, operator)
