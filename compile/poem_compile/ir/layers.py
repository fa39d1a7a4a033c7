"""Counting a network's layers as it defines them, before any shortcut."""

import math
from collections import Counter

import numpy as np
import onnx_ir as ir

from poem_compile.ir.graph import POINTS, SEARCHES, Rows, attribute, channels_of, constant_of, rows_of
from poem_compile.ir.rewriting import inputs_of
from poem_runtime.format.records import Layer, Work

KINDS = {
    **dict.fromkeys(("Dense", "BitProduct"), "product"),
    "Transform": "transform",
    **dict.fromkeys(SEARCHES, "geometry"),
}


def name_layers(graph: ir.Graph) -> None:
    """Give each layer a name of its own, and every other node the name of the last layer that it follows from."""
    seen: Counter[str] = Counter()
    numbers: dict[str, int] = {}
    for node in graph:
        if node.op_type in KINDS:
            name = node.name or node.op_type
            seen[name] += 1
            node.name = name if seen[name] == 1 else f"{name} ({seen[name]})"
            numbers[node.name] = len(numbers)
    for node in graph:
        if node.op_type not in KINDS:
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
    return tuple(_layer(node, parameters[node.name or ""]) for node in graph if node.op_type in KINDS)


def _layer(node: ir.Node, parameters: int) -> Layer:
    source, output, kind = inputs_of(node)[0], node.outputs[0], KINDS[node.op_type]
    inputs, outputs = node.meta.get("inputs", channels_of(source)), channels_of(output)
    if kind == "geometry":
        # A search is defined by the distance from every query to every point.
        work = _work((rows_of(output)[0], *rows_of(source), inputs, outputs))
        outputs = outputs if len(rows_of(output)) == 1 else int(rows_of(output)[1])
    else:
        work = _work((*rows_of(output), inputs, outputs))
    weights = inputs * outputs if kind == "product" else 0
    if node.op_type == "DistanceField":
        parameters += attribute(node, "offsets").size
    packed = source.dtype == ir.DataType.BOOL
    return Layer(node.name or "", kind, inputs, outputs, packed, node.meta.get("reason", ""), work, weights, parameters)


def _work(factors: Rows) -> Work:
    count = math.prod(factor for factor in factors if isinstance(factor, int))
    return Work(*(count * (factors.count(POINTS) == power) for power in range(3)))
