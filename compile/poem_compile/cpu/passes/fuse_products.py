"""Fuse a 1-bit product with the threshold or the pool that is its only use, so that its counts are never stored."""

import numpy as np
import onnx_ir as ir

from poem_compile.cpu.operators import (
    LeastMismatches,
    Merge,
)
from poem_compile.ir.graph import (
    inputs_of,
    rows_of,
)
from poem_compile.ir.operators import (
    BitProduct,
    CountThreshold,
    Pool,
)
from poem_compile.ir.rewriting import Tape, made_by, rewrite, used_once
from poem_compile.ir.types import BITS, POINTS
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
    return tape.like(product, inputs_of(product), threshold=CountThreshold.of(node))


def _fuse_pool(node: ir.Node, tape: Tape) -> ir.Value | None:
    if node.op_type != "Pool" or Pool.of(node).how != "min" or not (product := _private_product(node)):
        return None
    parts, positive, pooled = inputs_of(product), BitProduct.of(product).positive, node.outputs[0]
    if any(part.dtype != BITS or rows_of(part) != (POINTS,) for part in parts) or positive.shape[1] > MOST_INPUTS:
        return None
    floors = [CountThreshold.of(user).floors for user in pooled.consumers() if user.op_type == "CountThreshold"]
    if len(floors) < len(pooled.consumers()):
        floors.append(np.zeros(len(positive), np.int64))
    tape.name = product.name or ""
    least = LeastMismatches(positive, np.min(floors, axis=0), BitProduct.of(product).counts)
    return tape.add(Merge("min"), tape.add(least, *parts))
