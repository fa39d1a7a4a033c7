"""Run a stack of 1-bit layers once for each distinct row of bits among the edges, and pool the kept results.

Bits that describe an offset within a small ball repeat often: three in four do in PointNet++'s first level. Wider rows
hardly ever do, and are left alone.
"""

import onnx_ir as ir

from poem_compile.ir.graph import attribute, channels_of, rows_of
from poem_compile.ir.rewriting import BITS, Tape, inputs_of, made_by, rewrite, used_once
from poem_kernels.products.repeats import KEPT_RESULTS

MOST_INPUTS = 64
# Looking an edge up costs about as much as 2,500 1-bit multiply-adds on AVX2.
LEAST_MULTIPLY_ADDS = 8192


def skip_repeated_edges(graph: ir.Graph) -> None:
    rewrite(graph, _memoise)


def _memoise(node: ir.Node, tape: Tape) -> ir.Value | None:
    counts = node.outputs[0]
    if node.op_type != "BitProduct" or len(rows_of(counts)) < 2 or int(rows_of(counts)[1]) > KEPT_RESULTS // 2:
        return None
    if counts.dtype == BITS or "distinct" in node.meta or any(user.op_type != "Pool" for user in counts.consumers()):
        return None
    stack: list[ir.Node] = []
    bits = counts
    while (product := made_by(bits, "BitProduct")) and len(product.inputs) == 1 and (bits is counts or used_once(bits)):
        stack.insert(0, product)
        bits = inputs_of(product)[0]
    if channels_of(bits) > MOST_INPUTS or sum(attribute(n, "positive").size for n in stack) < LEAST_MULTIPLY_ADDS:
        return None
    value = tape.apply("Distinct", bits, dtype=BITS)
    tape.nodes[0].name = stack[0].name
    for product in stack:
        value = tape.like(product, [value])
        tape.nodes[-1].meta["distinct"] = tape.nodes[0]
    value.meta["kept_by"] = tape.nodes[0]
    return value
