"""Where in a stage a kernel is called, and how its operands are found from there."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.cpu import operators
from poem_compile.cpu.constants import Constants
from poem_compile.cpu.memory import element_of, stride_of, width_of
from poem_compile.cpu.operators import SLICES, keeper_of
from poem_compile.cpu.stages import EdgeLoop, is_edges
from poem_compile.ir.graph import (
    constant_of,
    inputs_of,
    rows_of,
)
from poem_compile.ir.rewriting import made_by
from poem_compile.ir.types import CLOUD, POINTS
from poem_kernels.builder import Builder, Pointer
from poem_kernels.geometry.columns import Columns
from poem_kernels.layouts import Table
from poem_kernels.movement import EdgeLists
from poem_kernels.products.repeats import Cache, Memo
from poem_kernels.vectors import Expr, smaller
from poem_kernels.voxels.grid import Grid


@dataclass(frozen=True)
class Call:
    """The arguments of a stage, and the memory that follows from them."""

    code: Builder
    constants: Constants
    points: Pointer
    output: Pointer
    count: Expr
    category: Expr
    shared: dict[Hashable, Pointer]
    private: dict[Hashable, Pointer]
    slices_of: Callable[[ir.Value], tuple[Expr, Expr]]  # for a partial pool: its slices in use, and the rows in all
    grids: dict[str, Grid]  # by the name of their cells

    def row_count(self, rows: int | str) -> Expr:
        if isinstance(rows, int):
            return rows
        return self.count if rows == POINTS else self.grids[rows].count(self.code)


@dataclass(frozen=True)
class Site:
    """A tile of a stage's rows, or a run of that tile's edges."""

    call: Call
    slice: Expr
    earlier: Expr  # the slice's rows before and after the tile
    later: Expr
    first: Expr  # the tile's first row
    rows: Expr  # rows in the tile, or edges in the run
    most_rows: int
    loop: EdgeLoop | None = None
    lists: dict[ir.Value, EdgeLists] = field(default_factory=dict)
    first_centre: Expr = 0  # within the tile
    centres: Expr = 0

    @property
    def code(self) -> Builder:
        return self.call.code

    @property
    def edges(self) -> EdgeLists:
        return next(iter(self.lists.values()))

    def constant(self, node: ir.Node, name: Hashable, contents: Callable[[], NDArray]) -> Pointer:
        return self.code.constants + self.call.constants.offset(node, name, contents)

    def constant_row(self, node: ir.Node, name: Hashable, row: NDArray[np.float32], spare: float = 1) -> Table:
        """Spare lanes hold a harmless number."""
        start = self.constant(node, name, lambda: np.pad(row, (0, -len(row) % 16), constant_values=spare))
        return Table(start, 0, "float32", len(row))

    def operands(self, node: ir.Node) -> tuple[Table, ...]:
        return tuple(self._operand(node, value) for value in inputs_of(node))

    def _operand(self, node: ir.Node, value: ir.Value) -> Table:
        if group := made_by(value, "Group"):
            source, index = inputs_of(group)
            if source.const_value is not None or rows_of(source) == CLOUD:
                return self._operand(node, source)
            return self.whole(source)._replace(
                chosen=self.lists[index].neighbours if is_edges(value) else self.tile(index).start
            )
        if (row := constant_of(value)) is not None:
            return self.constant_row(node, value, row)
        table = self.tile(value)
        if rows_of(value) == CLOUD:
            return table._replace(stride=0)
        return table._replace(chosen=self.edges.centres) if self.loop and not is_edges(value) else table

    def whole(self, value: ir.Value) -> Table:
        if value.is_graph_input():  # the caller's points, whose rows are not padded
            return Table(self.call.points, 4 * width_of(value), "float32", width_of(value))
        return _table(self.call.shared[value], value)

    def tile(self, value: ir.Value) -> Table:
        """The value's memory, from this site's first row."""
        if distinct := keeper_of(value):
            return _table(self.call.private[value.producer(), 0], value)._replace(chosen=self.memo(distinct).numbers)
        if value not in self.call.shared and not value.is_graph_input():
            return _table(self.call.private[(self.loop, value) if is_edges(value) else value], value)
        if rows_of(value) == SLICES:
            return self.whole(value).from_row(self.slice)
        return self.whole(value).from_row(0 if rows_of(value)[:1] == CLOUD else self.first)

    def output(self, value: ir.Value) -> Table:
        """Where the value's kernel writes. The results for new rows go after those that are kept."""
        if made_by(value, "Store"):
            return Table(self.call.output, 4 * width_of(value), "float32", width_of(value)).from_row(self.first)
        if distinct := keeper_of(value):
            return self.tile(value)._replace(chosen=None).from_row(self.code.load_index(self.memo(distinct).counts, 0))
        return self.tile(value)

    def memo(self, distinct: ir.Node) -> Memo:
        counts, numbers, slots, *cache = (self.call.private[distinct, number] for number in range(5))
        return Memo(counts, numbers, slots, Cache(*cache))

    def among_new_rows(self, distinct: ir.Node) -> "Site":
        """The run of edges, narrowed to those that a Distinct let through."""
        memo = self.memo(distinct)
        lists = {index: edges._replace(slots=memo.slots) for index, edges in self.lists.items()}
        return replace(self, rows=self.code.load_index(memo.counts, 1), lists=lists)

    def columns(self, value: ir.Value) -> Columns:
        count, writer = self.call.row_count(rows_of(value)[0]), value.producer()
        if writer and (among := operators.Columns.of(writer).among):
            count = smaller(count, among)
        return Columns(self.call.shared[value], element_of(value), width_of(value), self.code.expression(count))


def _table(start: Pointer, value: ir.Value) -> Table:
    return Table(start, stride_of(value), element_of(value), width_of(value))
