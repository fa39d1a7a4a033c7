"""Rewrite what is left into operators that have kernels, with operands in the form that each kernel reads."""

import onnx_ir as ir

from poem_compile.cpu.operators import (
    Columns,
    Merge,
    Partial,
)
from poem_compile.ir.graph import (
    inputs_of,
    operator_of,
    rows_of,
)
from poem_compile.ir.operators import (
    Copy,
    FarthestPoints,
    Pool,
    Search,
    Sign,
    Take,
)
from poem_compile.ir.rewriting import Tape, edge_group, made_by, rewrite
from poem_compile.ir.types import CLOUD


def prepare_kernels(graph: ir.Graph) -> None:
    columns: dict[tuple[ir.Value, int], ir.Value] = {}

    def search_columns(node: ir.Node, tape: Tape) -> ir.Value | None:
        search = operator_of(node)
        if not isinstance(search, Search) or made_by(inputs_of(node)[0], "Columns"):
            return None
        cloud, *queries = inputs_of(node)
        among = search.among if isinstance(search, FarthestPoints) else 0
        if (cloud, among) not in columns:
            columns[cloud, among] = tape.add(Columns(among), cloud)
        return tape.like(node, [columns[cloud, among], *([cloud] if node.op_type == "DistanceField" else queries)])

    rewrite(graph, _real_sign, _pool_in_slices, _copy_centres)
    rewrite(graph, search_columns)
    rewrite(graph, _read_callers_points)


def _real_sign(node: ir.Node, tape: Tape) -> ir.Value | None:
    """A sign that something other than a packed product reads."""
    if node.op_type != "Sign":
        return None
    (x,) = inputs_of(node)
    below = tape.apply("Where", tape.apply("Greater", 0, x), -1, Sign.of(node).zero)
    return tape.apply("Where", tape.apply("Greater", x, 0), 1, below)


def _pool_in_slices(node: ir.Node, tape: Tape) -> ir.Value | None:
    """Threads pool their own slices of the rows; the slices are merged afterwards."""
    if node.op_type != "Pool" or len(rows_of(source := inputs_of(node)[0])) == 2:
        return None
    if rows_of(source) == CLOUD:
        return source
    how = Pool.of(node).how
    return tape.add(Merge(how), tape.add(Partial(how), source))


def _read_callers_points(node: ir.Node, tape: Tape) -> ir.Value | None:
    """These kernels read nothing past a row's end, so they need no padded copy of the points."""
    if node.op_type == "Columns" and (load := made_by(inputs_of(node)[0], "Load")):
        return tape.like(node, inputs_of(load))
    if node.op_type in ("Cells", "GridNeighbours", "CellPool", "LocalShape"):
        source, *others = inputs_of(node)
        take = made_by(source, "Take") if node.op_type != "CellPool" else None
        if take and Take.of(take).channels[:3].tolist() == [0, 1, 2]:
            return tape.like(node, [*inputs_of(take), *others])
        load = made_by(source, "Load") if node.op_type != "LocalShape" else None
        return tape.like(node, [*inputs_of(load), *others]) if load else None
    group = made_by(inputs_of(node)[0], "Group") if node.op_type == "Copy" else None
    if group and (load := made_by(inputs_of(group)[0], "Load")):
        return tape.like(node, [tape.like(group, [*inputs_of(load), inputs_of(group)[1]])])
    return None


def _goes_row_by_row(node: ir.Node, operand: ir.Value) -> bool:
    return not operator_of(node).reads_whole and rows_of(node.outputs[0]) == rows_of(operand)


def _copy_centres(node: ir.Node, tape: Tape) -> ir.Value | None:
    """A Group is only a view through an index. Edges read centres through another, and a kernel follows only one."""
    view = node.outputs[0]
    users = {user.op_type for user in view.consumers()}
    if node.op_type != "Group" or edge_group(view) or (users and users <= {"Copy", "Real"}):
        return None
    return tape.add(Copy(), tape.like(node, inputs_of(node)))
