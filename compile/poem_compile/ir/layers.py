"""Counting a network's layers as it defines them, before any shortcut."""

import math
from collections import Counter

import numpy as np
import onnx_ir as ir

from poem_compile.ir.graph import constant_of, inputs_of, operand_types, operator_of, type_of
from poem_compile.ir.operators import Dense
from poem_compile.ir.types import BITS, Rows
from poem_runtime.format.records import Layer, Work


def name_layers(graph: ir.Graph) -> None:
    """Give each layer a name of its own, and every other node the name of the last layer that it follows from."""
    seen: Counter[str] = Counter()
    numbers: dict[str, int] = {}
    for node in graph:
        if operator_of(node).layer_kind:
            name = node.name or node.op_type
            seen[name] += 1
            node.name = name if seen[name] == 1 else f"{name} ({seen[name]})"
            numbers[node.name] = len(numbers)
    for node in graph:
        if not operator_of(node).layer_kind:
            before = [earlier.name or "" for earlier in node.predecessors()]
            node.name = max(before, key=lambda name: numbers.get(name, 0), default=next(iter(numbers), "network"))


def count_parameters(graph: ir.Graph) -> Counter[str]:
    """Per-channel constants by layer. A T-Net's identity matrix and plain numbers are not parameters."""
    counts: Counter[str] = Counter()
    for node in graph:
        for row in map(constant_of, inputs_of(node)):
            if row is not None and len(row) > 1 and not np.array_equal(row, np.eye(math.isqrt(len(row))).ravel()):
                counts[node.name or ""] += len(row)
    return counts


def count_layers(graph: ir.Graph, parameters: Counter[str]) -> tuple[Layer, ...]:
    return tuple(_layer(node, parameters[node.name or ""]) for node in graph if operator_of(node).layer_kind)


def _layer(node: ir.Node, parameters: int) -> Layer:
    operator, operands = operator_of(node), operand_types(node)
    extent = operator.extent(type_of(node.outputs[0]), operands)
    return Layer(
        node.name or "",
        operator.layer_kind,
        extent.inputs,
        extent.outputs,
        packed=operands[0].element == BITS,
        reason=operator.reason if isinstance(operator, Dense) else "",
        multiply_adds=_work(extent.work),
        weights=extent.inputs * extent.outputs if operator.layer_kind == "product" else 0,
        other_parameters=parameters + extent.parameters,
    )


def _work(factors: Rows) -> Work:
    """Cells count as points, which is the most that they can be."""
    sizes = [factor for factor in factors if isinstance(factor, int)]
    return Work(*(math.prod(sizes) * (len(factors) - len(sizes) == power) for power in range(3)))
