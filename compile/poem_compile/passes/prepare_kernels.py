"""Rewrite what is left into operators that have kernels, with operands in the form that each kernel reads."""

import onnx_ir as ir

from poem_compile.ir.graph import CLOUD, SEARCHES, SLICES, attribute, channels_of, rows_of
from poem_compile.ir.rewriting import Tape, edge_group, inputs_of, made_by, rewrite


def prepare_kernels(graph: ir.Graph) -> None:
    columns: dict[ir.Value, ir.Value] = {}

    def search_columns(node: ir.Node, tape: Tape) -> ir.Value | None:
        if node.op_type not in SEARCHES or made_by(inputs_of(node)[0], "Columns"):
            return None
        cloud, *queries = inputs_of(node)
        if cloud not in columns:
            columns[cloud] = tape.apply("Columns", cloud, dtype=cloud.dtype)
        return tape.like(node, [columns[cloud], *([cloud] if node.op_type == "DistanceField" else queries)])

    rewrite(graph, _real_sign, _pool_in_slices, _copy_centres)
    rewrite(graph, search_columns)


def _real_sign(node: ir.Node, tape: Tape) -> ir.Value | None:
    """A sign that something other than a packed product reads."""
    if node.op_type != "Sign":
        return None
    (x,) = inputs_of(node)
    below = tape.apply("Where", tape.apply("Greater", 0, x), -1, attribute(node, "zero"))
    return tape.apply("Where", tape.apply("Greater", x, 0), 1, below)


def _pool_in_slices(node: ir.Node, tape: Tape) -> ir.Value | None:
    """Threads pool their own slices of the rows; the slices are merged afterwards."""
    if node.op_type != "Pool" or len(rows_of(source := inputs_of(node)[0])) == 2:
        return None
    if rows_of(source) == CLOUD:
        return source
    how = attribute(node, "how")
    slices = tape.add("Partial", [source], SLICES, channels_of(source), source.dtype, how=how)
    return tape.add("Merge", [slices], CLOUD, channels_of(source), source.dtype, how=how)


def _copy_centres(node: ir.Node, tape: Tape) -> ir.Value | None:
    """A Group is only a view through an index. Edges read centres through another, and a kernel follows only one."""
    if node.op_type != "Group" or edge_group(node.outputs[0]) or node.meta.get("copied"):
        return None
    view = tape.like(node, inputs_of(node))
    tape.nodes[-1].meta["copied"] = True
    return tape.apply("Concat", view)
