"""Handlers for the sampling and neighbour operators of the ONNX domain "poem", which are batch first, channels last."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.reductions import reduced
from poem_compile.frontend.tensors import (
    Factor,
    Operand,
    Tensor,
    Unsupported,
    along_channels,
    numbered,
    squeezed,
    unsqueezed,
)
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows
from poem_compile.ir.operators import Cells, GridNeighbours

DOMAIN = "poem"


def table_at(build: GraphWriter, call: OnnxCall, position: int) -> Tensor:
    x = call.tensor(position)
    roles = [[factor.role for factor in factors] for factors in x.outer]
    if x.ndim != 3 or roles[1] != ["rows"] or x.channels.shape[:2] != (1, 1):
        raise Unsupported(f"its input {position} has shape {x.shape}, and must be (batch, points, channels)")
    return build.in_order(along_channels(x, 2, "reads features"))


def _count(call: OnnxCall) -> int:
    count = call.attribute("count")
    if count < 1:
        raise Unsupported(f"its count is {count}, and must be at least 1")
    return int(count)


def searched(build: GraphWriter, op: str, reference: ir.Value, queries: ir.Value, count: int, **given: Any) -> ir.Value:
    """An index of so many of the reference's rows for each of the queries'."""
    build.begin_layer()
    return build.emit(op, [reference, queries], (*rows.rows_of(queries), count), 1, rows.INDEX, **given)


def searched_rows(index: ir.Value) -> rows.Rows | None:
    """The rows that an index selects from."""
    search = index.producer()
    if index.dtype != rows.INDEX or search is None or search.inputs[0] is None:
        return None
    operator = rows.operator_of(search)
    grid = operator.grid if isinstance(operator, GridNeighbours) else operator
    return (grid.cells,) if isinstance(grid, Cells) else rows.rows_of(search.inputs[0])


def _search(build: GraphWriter, op: str, reference: Tensor, queries: Tensor, count: int, **given: Any) -> Tensor:
    if reference.shape[2] != queries.shape[2]:
        raise Unsupported(f"it compares points of {reference.shape[2]} and of {queries.shape[2]} channels")
    index = searched(build, op, reference.value, queries.value, count, **given)
    return Tensor(index, (*queries.outer[:2], (Factor("neighbours", count),)), numbered((1, 1, 1)), "whole")


def _grouped(build: GraphWriter, features: Tensor, index: Tensor) -> Tensor:
    channels = features.shape[2]
    value = build.emit("Group", [features.value, index.value], rows.rows_of(index.value), channels)
    return Tensor(value, (*index.outer, ()), numbered((*index.channels.shape, channels)), features.kind)


@handles("FarthestPoints", "FarthestOfFirst", domains=[DOMAIN])
def farthest_points(build: GraphWriter, call: OnnxCall) -> Operand:
    xyz, count = table_at(build, call, 0), _count(call)
    given = {"among": int(call.attribute("among"))} if call.node.op_type == "FarthestOfFirst" else {}
    if given.get("among", 0) < 0:
        raise Unsupported(f"it samples among the first {given['among']} points")
    build.begin_layer()
    index = build.emit("FarthestPoints", [xyz.value], (count,), 1, rows.INDEX, **given)
    return Tensor(index, (xyz.outer[0], (Factor("rows", count),)), numbered((1, 1)), "whole")


@handles("BallQuery", "Nearest", domains=[DOMAIN])
def search(build: GraphWriter, call: OnnxCall) -> Operand:
    op = call.node.op_type
    given = {"radius": call.attribute("radius")} if op == "BallQuery" else {}
    return _search(build, op, table_at(build, call, 0), table_at(build, call, 1), _count(call), **given)


@handles("Group", domains=[DOMAIN])
def group(build: GraphWriter, call: OnnxCall) -> Operand:
    features, index = table_at(build, call, 0), call.tensor(1)
    if searched_rows(index.value) is None:
        raise Unsupported("its index must come straight from FarthestPoints, BallQuery, Nearest or a grid")
    if searched_rows(index.value) != rows.rows_of(features.value):
        raise Unsupported("its features and its index belong to different sets of points")
    return _grouped(build, features, index)


@handles("Interpolate", domains=[DOMAIN])
def interpolate(build: GraphWriter, call: OnnxCall) -> Operand:
    fine, coarse, features = (table_at(build, call, position) for position in range(3))
    build.source = ""  # no ONNX tensor holds the index
    index = _search(build, "Nearest", coarse, fine, 3)
    offsets = build.apply("Sub", _grouped(build, coarse, index), unsqueezed(fine, [2]))
    squared = reduced(build, build.apply("Mul", offsets, offsets), [3], "sum")
    weights = build.apply("Div", 1.0, build.apply("Add", squared, 1e-8))
    weights = build.apply("Div", weights, reduced(build, weights, [2], "sum"))
    return squeezed(reduced(build, build.apply("Mul", _grouped(build, features, index), weights), [2], "sum"), [2])


@handles("DistanceField", domains=[DOMAIN])
def distance_field(build: GraphWriter, call: OnnxCall) -> Operand:
    xyz, offsets = table_at(build, call, 0), np.ascontiguousarray(call.known(1, "offsets"), np.float32)
    if xyz.shape[2] != 3 or offsets.shape[1:] != (3,):
        raise Unsupported(f"its points and offsets must have 3 channels, but have shapes {xyz.shape}, {offsets.shape}")
    build.begin_layer()
    field = build.emit("DistanceField", [xyz.value], rows.rows_of(xyz.value), len(offsets), offsets=offsets)
    return replace(xyz, value=field, channels=numbered((1, 1, len(offsets))))
