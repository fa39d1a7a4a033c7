"""Make one operator of max_j (d, |d|^2, e_j) W, where d is a neighbour's offset from its centre and e its own channels.

Taken apart, each of those steps would go through every edge with a few channels in a whole vector, and `split_products`
would multiply every point of the cloud, where the patches touch only some.
"""

import onnx_ir as ir

from poem_compile.ir.graph import channels_of, inputs_of, rows_of
from poem_compile.ir.operators import Across, Dense, PatchProduct
from poem_compile.ir.rewriting import Tape, edge_group, made_by, rewrite, used_once
from poem_compile.ir.types import CLOUD
from poem_compile.passes.pool_early import is_real_max_pool


def fuse_patches(graph: ir.Graph) -> None:
    rewrite(graph, _fuse)


def _fuse(node: ir.Node, tape: Tape) -> ir.Value | None:
    product = made_by(inputs_of(node)[0], "Dense") if is_real_max_pool(node) else None
    if product is None or not used_once(product.outputs[0]) or not (concat := made_by(inputs_of(product)[0], "Concat")):
        return None
    if len(concat.inputs) > 3 or len(concat.inputs) < 2 or channels_of(concat.outputs[0]) > PatchProduct.MOST_INPUTS:
        return None
    offsets, lengths, *others = inputs_of(concat)
    difference = made_by(offsets, "Sub")
    if difference is None or channels_of(offsets) != 3 or not _is_squared_length(lengths, offsets):
        return None
    neighbours, centres = inputs_of(difference)
    groups = [inputs_of(group) for value in (neighbours, *others) if (group := edge_group(value))]
    if len(groups) <= len(others) or rows_of(centres) != rows_of(offsets)[:1] or channels_of(centres) != 3:
        return None
    (xyz, index), *extra = groups
    if channels_of(xyz) != 3 or any(rows_of(source) == CLOUD or chosen is not index for source, chosen in groups):
        return None
    fused = PatchProduct(Dense.of(product).weights, padded=made_by(index, "BallQuery", "Nearest") is not None)
    return tape.add(fused, xyz, centres, index, *(source for source, _ in extra), name=product.name)


def _is_squared_length(lengths: ir.Value, offsets: ir.Value) -> bool:
    total = made_by(lengths, "Across")
    squares = made_by(inputs_of(total)[0], "Mul") if total and Across.of(total).how == "sum" else None
    return squares is not None and all(factor is offsets for factor in inputs_of(squares))
