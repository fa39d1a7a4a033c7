"""Rewrites of the row graph, in the order they run.

Besides the importer's operators (see `ir.graph`), the passes bring in these. Bits have type BOOL, and counts
of mismatches UINT8 or UINT16.

    Bits(x; zero_is_positive)                        the sign of x, packed
    BitProduct(bits..., counts...; positive, parts)  mismatches with the (channels, inputs) weights, plus the counts
    Real(counts; most)                               counts, none above `most`, as reals
    Threshold(x; low, high, flips)                   bits: (x > low) xor (x > high) xor flips
    CountThreshold(counts; offsets, limits, floors)  bits: count + offset, wrapped to a signed number, > limit
    LeastMismatches(bits...; positive, floors)       a BitProduct's minimum over each slice of the points
    Distinct(bits)                                   the edges whose bits are new; the products after it keep results
    Partial(x; how), Merge(partial; how)             a pool over points: over each slice of them, then over the slices
    Columns(x)                                       x with a point in each lane, for searching
    Formula(x...)                                    fused elementwise steps, which may end in a threshold
    Load(input), Store(x)                            the caller's arrays
"""

from collections.abc import Callable

import onnx_ir as ir

from poem_compile.passes.fold_thresholds import fold_thresholds
from poem_compile.passes.fuse_formulas import fuse_formulas
from poem_compile.passes.fuse_products import fuse_pools, fuse_thresholds
from poem_compile.passes.hoist_channelwise import hoist_channelwise
from poem_compile.passes.note_sampled_order import note_sampled_order
from poem_compile.passes.pool_early import pool_early
from poem_compile.passes.prepare_kernels import prepare_kernels
from poem_compile.passes.skip_repeated_edges import skip_repeated_edges
from poem_compile.passes.split_products import split_products

# These follow `recognise_bit_products`, after which the layers are counted as the network defines them.
OPTIMISATIONS: list[Callable[[ir.Graph], None]] = [
    hoist_channelwise,
    pool_early,
    split_products,
    fold_thresholds,
    fuse_pools,
    fuse_thresholds,
    skip_repeated_edges,
    note_sampled_order,
    prepare_kernels,
    fuse_formulas,
]
# The passes that make the time depend on the data. Without them every product runs the dense kernel.
SHORTCUTS = (fuse_pools, skip_repeated_edges)
