"""A row graph as text, with a line for each node: its result's number and type, its operator, and its layer."""

from dataclasses import fields
from typing import Any

import numpy as np
import onnx_ir as ir

from poem_compile.ir.graph import constant_of, inputs_of, operator_of, type_of
from poem_compile.ir.operators import Operator, Origin
from poem_compile.ir.types import ELEMENT_NAMES

MOST_SHOWN = 4  # entries of an array; of a larger one only the shape is shown


def value_names(graph: ir.Graph) -> dict[ir.Value, str]:
    return {value: f"%{number}" for number, value in enumerate([*graph.inputs, *(node.outputs[0] for node in graph)])}


def printed(graph: ir.Graph) -> str:
    names = value_names(graph)

    def operand(value: ir.Value) -> str:
        row = constant_of(value)
        return names.get(value, "%?") if row is None else _shown(row[0] if len(row) == 1 else row)

    rows = [(names[value], str(type_of(value)), f"input {value.name}") for value in graph.inputs]
    layer = None
    for node in graph:
        call = _call(operator_of(node), [operand(value) for value in inputs_of(node)])
        note, layer = f"  # {node.name}" if node.name and node.name != layer else "", node.name
        rows.append((names[node.outputs[0]], str(type_of(node.outputs[0])), call + note))
    name_width, type_width = (max(len(row[column]) for row in rows) for column in range(2))
    lines = [f"{name:{name_width}} {type_:{type_width}} = {call}" for name, type_, call in rows]
    return "\n".join([*lines, f"return {operand(graph.outputs[0])}", ""])


def _call(operator: Operator, operands: list[str]) -> str:
    """Attributes that have their default are left out."""
    given = ((field, getattr(operator, field.name)) for field in fields(operator) if field.repr)
    attributes = [
        f"{field.name}={_shown(value)}"
        for field, value in given
        if isinstance(value, np.ndarray) or value != field.default
    ]
    return f"{operator.name}({', '.join(operands + attributes)})"


def _shown(value: Any) -> str:
    match value:
        case Operator():
            return _call(value, [])
        case Origin():
            index, first = value.index, value.first_channel
            return value.tensor + f"[{index}]" * bool(index) + f"+{first}" * bool(first)
        case ir.DataType():
            return ELEMENT_NAMES[value]
        case np.ndarray() if value.ndim > 1 or value.size > MOST_SHOWN:
            return f"<{'x'.join(map(str, value.shape))}>"
        case np.ndarray() | tuple() if not hasattr(value, "_fields"):
            return f"[{' '.join(map(_shown, value))}]"
        case float() | np.floating():
            return f"{value:.4g}"
        case np.bool_():
            return str(int(value))
    return str(value)
