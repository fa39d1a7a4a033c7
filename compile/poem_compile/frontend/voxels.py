"""Handlers for the voxel operators of the ONNX domain "poem", which take one scan as (1, rows, channels)."""

import math

import numpy as np
import onnx_ir as ir
import sympy

from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.geometry import DOMAIN, searched_rows, table_at
from poem_compile.frontend.tensors import Factor, Operand, Outer, Tensor, Unsupported, numbered
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows
from poem_compile.ir.operators import CellPool, Cells, GridNeighbours, LocalShape, Operator
from poem_compile.ir.types import GraphError


def cell_count(cells: str) -> sympy.Symbol:
    return sympy.Symbol(cells, integer=True, positive=True)


def _each(cells: str) -> Outer:
    return (Factor("rows", cell_count(cells)),)


def _added(build: GraphWriter, operator: Operator, *inputs: ir.Value) -> ir.Value:
    try:
        return build.add(operator, inputs)
    except GraphError as error:
        raise Unsupported(str(error)) from error


def _sorted(build: GraphWriter, call: OnnxCall) -> tuple[Tensor, Cells]:
    """Each row's cell. The same grid over the same rows is made once."""
    xyz, scales = table_at(build, call, 0), tuple(map(float, call.attribute("scales")))
    if xyz.outer[0]:
        raise Unsupported("each scan has its own cells, so the batch must be fixed at 1")
    if not all(0 <= scale < math.inf for scale in scales):
        raise Unsupported(f"its scales are {scales}, and must be finite and not negative")
    if (xyz.value, scales) not in build.grids:
        build.begin_layer()
        build.grids[xyz.value, scales] = _added(build, Cells(scales, f"cells{len(build.grids)}"), xyz.value)
    index = Tensor(build.grids[xyz.value, scales], xyz.outer[:2], numbered((1, 1)), "whole")
    return index, Cells.of(_sorting(index))


def _sorting(index: Tensor) -> ir.Node:
    node = index.value.producer()
    if node is None or node.op_type != "Cells":
        raise Unsupported("its index must come straight from Cells")
    return node


@handles("Cells", domains=[DOMAIN])
def cells(build: GraphWriter, call: OnnxCall) -> list[Tensor]:
    """Only the other voxel operators read the keys, and their kernels find them through the index."""
    index, grid = _sorted(build, call)
    keys = build.deferred("the cells' keys", movable=False)
    keys.refusal = Unsupported("it computes with the keys of cells, which only the voxel operators may read")
    keys.readers = ("GridNeighbours", "CellMax", "CellMin", "CellMean")
    return [index, Tensor(keys, ((), _each(grid.cells)), numbered((1, 1)), "whole")]


@handles("CellCount", domains=[DOMAIN])
def count(build: GraphWriter, call: OnnxCall) -> Operand:
    return np.array(cell_count(_sorted(build, call)[1].cells), object)


@handles("GridNeighbours", domains=[DOMAIN])
def grid_neighbours(build: GraphWriter, call: OnnxCall) -> Operand:
    node, most = _sorting(call.tensor(0)), int(call.attribute("count"))
    search = GridNeighbours(Cells.of(node), most, build.source)
    index = _added(build, search, *rows.inputs_of(node), node.outputs[0])
    return Tensor(index, ((), _each(search.grid.cells), (Factor("neighbours", most),)), numbered((1, 1, 1)), "whole")


@handles("CellMax", "CellMin", "CellMean", domains=[DOMAIN])
def cell_pool(build: GraphWriter, call: OnnxCall) -> Operand:
    x, index, step = table_at(build, call, 0), call.tensor(1), float(call.attribute("step", 0))
    if not 0 <= step < math.inf:
        raise Unsupported(f"its step is {step}, and must be finite and not negative")
    name = Cells.of(_sorting(index)).cells
    pool = CellPool(call.node.op_type.removeprefix("Cell").lower(), name, step)  # type: ignore[arg-type]
    return Tensor(_added(build, pool, x.value, index.value), ((), _each(name), ()), x.channels)


@handles("LocalShape", domains=[DOMAIN])
def local_shape(build: GraphWriter, call: OnnxCall) -> Operand:
    xyz, index = table_at(build, call, 0), call.tensor(1)
    if searched_rows(index.value) != rows.rows_of(xyz.value):
        raise Unsupported("its points and its index belong to different sets of points")
    features = _added(build, LocalShape(float(call.attribute("scale"))), xyz.value, index.value)
    return Tensor(features, (*index.outer[:2], ()), numbered((1, 1, rows.channels_of(features))))
