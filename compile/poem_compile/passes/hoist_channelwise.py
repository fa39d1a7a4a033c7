"""Do work on the parts of a concatenation and before a grouping, where there are fewer rows.

f(a + b) = f(a) + f(b), with + for concatenation, and f(x[index]) = f(x)[index] hold for any f that treats each
channel and row alone. Afterwards, what depends on one point is computed once for that point, and what depends on the
whole cloud once for the cloud.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from poem_compile.ir.graph import (
    channels_of,
    constant,
    constant_of,
    inputs_of,
    rows_of,
    source_of,
)
from poem_compile.ir.operators import (
    Bits,
    Origin,
    Pool,
    Take,
)
from poem_compile.ir.rewriting import Tape, edge_group, made_by, rewrite
from poem_compile.passes.chains import sole_variable


def hoist_channelwise(graph: ir.Graph) -> None:
    rewrite(graph, _flatten, _step_before_concat, _step_before_group, _rows_before_concat, _take_early)


def _variable(node: ir.Node) -> ir.Value | None:
    if node.op_type != "Bits":
        return sole_variable(node)
    # A search reads its bits as one table.
    return None if any(user.op_type == "Nearest" for user in node.successors()) else inputs_of(node)[0]


def _origin(node: ir.Node) -> Origin | None:
    return Bits.of(node).origin if node.op_type == "Bits" else None


def _flatten(node: ir.Node, tape: Tape) -> ir.Value | None:
    if node.op_type not in ("Concat", "BitProduct") or not any(made_by(part, "Concat") for part in inputs_of(node)):
        return None
    parts = []
    for part in inputs_of(node):
        inner = made_by(part, "Concat")
        parts += inputs_of(inner) if inner else [part]
    return tape.like(node, parts, parts=len(parts)) if node.op_type == "BitProduct" else tape.concat(parts)


def _step_before_concat(node: ir.Node, tape: Tape) -> ir.Value | None:
    variable = _variable(node)
    if variable is None or not (concat := made_by(variable, "Concat")):
        return None
    results, first, origin = [], 0, _origin(node)
    for part in inputs_of(concat):
        width = channels_of(part)
        inputs = [part if value is variable else _channels(value, first, width) for value in inputs_of(node)]
        moved = {"origin": replace(origin, first_channel=origin.first_channel + first)} if origin else {}
        results.append(tape.like(node, inputs, **moved))
        first += width
    return tape.concat(results)


def _channels(value: ir.Value, first: int, width: int) -> ir.Value:
    row = constant_of(value)
    return value if row is None or len(row) == 1 else constant(row[first : first + width])


def _step_before_group(node: ir.Node, tape: Tape) -> ir.Value | None:
    variable = _variable(node)
    if variable is None or not (group := edge_group(variable)):
        return None
    source, index = inputs_of(group)
    origin, selection = _origin(node), source_of(index)
    moved = {"origin": replace(origin, index=selection) if selection else None} if origin else {}
    result = tape.like(node, [source if value is variable else value for value in inputs_of(node)], **moved)
    return tape.group(result, index)


def _rows_before_concat(node: ir.Node, tape: Tape) -> ir.Value | None:
    """Group and pool each part alone. A part that only broadcasts is its own selection, maximum and mean."""
    if node.op_type not in ("Group", "Pool") or not (concat := made_by(inputs_of(node)[0], "Concat")):
        return None
    if node.op_type == "Group" and made_by(inputs_of(node)[1], "Cells"):  # cells are fewer than their rows
        return None
    whole = [rows_of(part) == rows_of(concat.outputs[0]) for part in inputs_of(concat)]
    if not all(whole) and node.op_type == "Pool" and Pool.of(node).how == "sum":
        return None
    parts = [
        tape.like(node, [part, *inputs_of(node)[1:]]) if is_whole else part
        for part, is_whole in zip(inputs_of(concat), whole, strict=True)
    ]
    return tape.concat(parts)


def _take_early(node: ir.Node, tape: Tape) -> ir.Value | None:
    if node.op_type != "Take":
        return None
    (source,), channels = inputs_of(node), Take.of(node).channels
    if np.array_equal(channels, np.arange(channels_of(source))):
        return source
    if group := edge_group(source):
        points, index = inputs_of(group)
        return tape.group(tape.like(node, [points]), index)
    first = 0
    for part in inputs_of(concat) if (concat := made_by(source, "Concat")) else []:
        if first <= channels.min() and channels.max() < first + channels_of(part) and rows_of(part) == rows_of(source):
            return tape.like(node, [part], channels=channels - first)
        first += channels_of(part)
    return None
