"""Take a 1-bit product's rise from a centre to its neighbours on the counts, which are a half or a quarter the size.

For products h = n - s d of counts d, max_j h_j - h_i = s (d_i - min_j d_j). Every term is a whole number, so this is
exact. So is moving s, a power of two, into the scale that follows.
"""

import numpy as np
import onnx_ir as ir

from poem_compile.ir.graph import constant_of, inputs_of
from poem_compile.ir.rewriting import Tape, edge_group, made_by, rewrite
from poem_compile.passes.chains import Chain, sole_variable
from poem_compile.passes.pool_early import is_real_max_pool


def subtract_counts(graph: ir.Graph) -> None:
    rewrite(graph, _subtract, _join_scales)


def _subtract(node: ir.Node, tape: Tape) -> ir.Value | None:
    pool = inputs_of(node)[0].producer() if node.op_type == "Sub" else None
    neighbours = edge_group(inputs_of(pool)[0]) if pool and is_real_max_pool(pool) else None
    if neighbours is None:
        return None
    (products, index), own = inputs_of(neighbours), inputs_of(node)[1]
    picked = None if own is products else made_by(own, "Group")
    if own is not products and (picked is None or inputs_of(picked)[0] is not products):
        return None
    chain = Chain.ending_at(products)
    table, real = chain.tabulate(), chain.source.producer()
    if table is None or real is None or (table != np.round(table)).any() or np.abs(table).max() >= 2**23:
        return None
    step = float(table[0, 0] - table[1, 0])
    if step <= 0 or (np.diff(table, axis=0) != -step).any():
        return None
    (counts,) = inputs_of(real)
    least = tape.pool(tape.group(counts, index), "min")
    centres = counts if picked is None else tape.group(counts, inputs_of(picked)[1])
    return tape.apply("Mul", tape.apply("Sub", tape.like(real, [centres]), tape.like(real, [least])), step)


def _join_scales(node: ir.Node, tape: Tape) -> ir.Value | None:
    rise = sole_variable(node) if node.op_type == "Mul" else None
    inner = made_by(rise, "Mul") if rise else None
    difference = made_by(inputs_of(inner)[0], "Sub") if inner else None
    if inner is None or difference is None or not all(made_by(term, "Real") for term in inputs_of(difference)):
        return None
    step, scale = constant_of(inputs_of(inner)[1]), next(c for c in map(constant_of, inputs_of(node)) if c is not None)
    if step is None or not np.isin(step, (1, 2)).all() or not np.isfinite(step * scale).all():
        return None
    return tape.apply("Mul", difference.outputs[0], step * scale)
