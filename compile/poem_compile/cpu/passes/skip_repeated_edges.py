"""Run a stack of 1-bit layers once for each distinct row of bits among the edges, and pool the kept results.

Bits that describe an offset within a small ball repeat often: three in four do in PointNet++'s first level. Wider rows
hardly ever do, and are left alone.
"""

import onnx_ir as ir

from poem_compile.cpu.operators import (
    Distinct,
    distinct_before,
)
from poem_compile.ir.graph import (
    channels_of,
    inputs_of,
    rows_of,
)
from poem_compile.ir.operators import (
    BitProduct,
)
from poem_compile.ir.rewriting import Tape, made_by, rewrite, used_once
from poem_compile.ir.types import BITS
from poem_kernels.schedules.tiling import Tiling

MOST_INPUTS = 64


def skip_repeated_edges(graph: ir.Graph, tiling: Tiling) -> None:
    def memoise(node: ir.Node, tape: Tape) -> ir.Value | None:
        return _memoise(node, tape, tiling)

    rewrite(graph, memoise)


def _memoise(node: ir.Node, tape: Tape, tiling: Tiling) -> ir.Value | None:
    counts = node.outputs[0]
    if node.op_type != "BitProduct" or len(rows_of(counts)) < 2 or int(rows_of(counts)[1]) > tiling.kept_results // 2:
        return None
    if counts.dtype == BITS or distinct_before(node) or any(user.op_type != "Pool" for user in counts.consumers()):
        return None
    stack: list[ir.Node] = []
    bits = counts
    while (product := made_by(bits, "BitProduct")) and len(product.inputs) == 1 and (bits is counts or used_once(bits)):
        stack.insert(0, product)
        bits = inputs_of(product)[0]
    work = sum(BitProduct.of(product).positive.size for product in stack)
    if channels_of(bits) > MOST_INPUTS or work < tiling.least_kept_work:
        return None
    value = tape.add(Distinct(), bits, name=stack[0].name)
    for product in stack:
        value = tape.like(product, [value])
    return value
