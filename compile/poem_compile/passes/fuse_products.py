"""Fuse a 1-bit product with the threshold or the pool that is its only use, so that its counts are never stored."""

import numpy as np
import onnx_ir as ir

from poem_compile.ir.graph import CLOUD, POINTS, SLICES, attribute, channels_of, rows_of
from poem_compile.ir.rewriting import BITS, Tape, inputs_of, made_by, rewrite, used_once
from poem_kernels.products.least_mismatches import MOST_INPUTS


def fuse_pools(graph: ir.Graph) -> None:
    rewrite(graph, _fuse_pool)


def fuse_thresholds(graph: ir.Graph) -> None:
    rewrite(graph, _fuse_threshold)


def _private_product(node: ir.Node) -> ir.Node | None:
    return made_by(inputs_of(node)[0], "BitProduct") if used_once(inputs_of(node)[0]) else None


def _fuse_threshold(node: ir.Node, tape: Tape) -> ir.Value | None:
    if node.op_type != "CountThreshold" or not (product := _private_product(node)):
        return None
    window = {name: attribute(node, name) for name in ("offsets", "limits")}
    bits = tape.like(product, inputs_of(product), counted_as=int(product.outputs[0].dtype or 0), **window)
    bits.dtype = BITS
    bits.meta.update(node.outputs[0].meta)
    return bits


def _fuse_pool(node: ir.Node, tape: Tape) -> ir.Value | None:
    if node.op_type != "Pool" or attribute(node, "how") != "min" or not (product := _private_product(node)):
        return None
    parts, positive, pooled = inputs_of(product), attribute(product, "positive"), node.outputs[0]
    if any(part.dtype != BITS or rows_of(part) != (POINTS,) for part in parts) or positive.shape[1] > MOST_INPUTS:
        return None
    # A threshold's floor is the largest count that gives the same bit as every smaller count.
    floors = np.min(
        [
            attribute(user, "floors") if user.op_type == "CountThreshold" else np.zeros(len(positive), np.int64)
            for user in pooled.consumers()
        ],
        axis=0,
    )
    tape.name = product.name or ""
    slices = tape.add(
        "LeastMismatches", parts, SLICES, channels_of(pooled), pooled.dtype, positive=positive, floors=floors
    )
    return tape.add("Merge", [slices], CLOUD, channels_of(pooled), pooled.dtype, how="min")
