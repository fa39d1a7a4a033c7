"""For each operator, how its constants are packed and which kernel is called."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from poem_compile.cpu import voxel_calls
from poem_compile.cpu.memory import ELEMENTS, StateSizes, stride_of
from poem_compile.cpu.operators import Columns, Formula, LeastMismatches, keeper_of
from poem_compile.cpu.site import Site
from poem_compile.cpu.stages import EdgeLoop, is_edges
from poem_compile.ir.graph import (
    attribute,
    channels_of,
    inputs_of,
    rows_of,
)
from poem_compile.ir.operators import (
    Across,
    BallQuery,
    BitProduct,
    CountThreshold,
    Dense,
    DistanceField,
    FarthestPoints,
    Nearest,
    PatchProduct,
    Pool,
    Take,
)
from poem_compile.ir.rewriting import made_by
from poem_compile.ir.types import CLOUD
from poem_kernels import movement, pooling
from poem_kernels.builder import CACHE_LINE
from poem_kernels.formulas import Cuts, formula, threshold_around_centres
from poem_kernels.geometry import few_nearest, sampling
from poem_kernels.geometry.columns import write_columns
from poem_kernels.geometry.nearest import nearest
from poem_kernels.geometry.patches import patch_product
from poem_kernels.layouts import BITS, Panels, Table, into_panels, pack_rows, packed_bytes
from poem_kernels.products.bit_product import Window, bit_product, count_threshold
from poem_kernels.products.least_mismatches import State, least_mismatches, state_sizes
from poem_kernels.products.real_product import real_product
from poem_kernels.products.repeats import Cache, distinct_rows
from poem_kernels.schedules.tiling import ROW_GRANULE, Tiling
from poem_kernels.vectors import cast, smaller, splat

# Repeating a product this narrow costs less than storing its result, and keeps memory independent of the cloud's size.
CHEAP_INPUTS = 16


def _load_category(site: Site, node: ir.Node, output: Table) -> None:
    site.code.store(output.start, splat(cast("float32", site.call.category), site.code.schedule.real_lanes))


def _copy(site: Site, node: ir.Node, output: Table) -> None:
    site.code.call(movement.concatenate, site.operands(node), output, site.rows, node.op_type != "Store")


def _take(site: Site, node: ir.Node, output: Table) -> None:
    (source,), channels = site.operands(node), Take.of(node).channels.astype(np.int32)
    if (np.diff(channels) == 1).all():
        run = source._replace(start=source.start + 4 * int(channels[0]), channels=len(channels))
        site.code.call(movement.concatenate, (run,), output, site.rows, True)
    else:
        site.code.call(
            movement.take_channels, source, site.constant(node, "channels", lambda: channels), output, site.rows
        )


def _formula(site: Site, node: ir.Node, output: Table) -> None:
    cuts, threshold = None, Formula.of(node).threshold
    if threshold:
        low, high, flips = threshold.low, threshold.high, threshold.flips

        def bound(name: str, row: np.ndarray) -> Table:
            # Read as a whole vector even if there is one channel, so that the spare bits come out 0.
            return site.constant_row(node, name, row, np.inf)._replace(channels=max(len(row), 2))

        cuts = Cuts(
            bound("low", low),
            bound("high", high) if np.isfinite(high).any() else None,
            site.constant(node, "flips", lambda: np.packbits(flips, bitorder="little")) if flips.any() else None,
            tuple(np.flatnonzero(np.isfinite(high)).tolist()),
        )
    operands, steps = site.operands(node), Formula.of(node).steps
    if cuts and _offsets_edges_by_centres(node):
        edges, centres = operands[0], site.tile(inputs_of(node)[1]).from_row(site.first_centre)
        arguments = edges, steps[0].function, centres, cuts, site.edges.starts, output, site.centres
        site.code.call(threshold_around_centres, *arguments)
    else:
        site.code.call(formula, operands, steps, cuts, output, site.rows)


def _offsets_edges_by_centres(node: ir.Node) -> bool:
    value = node.outputs[0]
    if Formula.of(node).steps not in ((("Add", (0, 1)),), (("Sub", (0, 1)),)) or not is_edges(value):
        return False
    edges, centres = inputs_of(node)
    return is_edges(edges) and rows_of(centres) == rows_of(value)[:1] != CLOUD and not made_by(centres, "Group")


def _dense(site: Site, node: ir.Node, output: Table) -> None:
    (source,) = site.operands(node)
    weights = site.constant(node, "weights", lambda: into_panels(Dense.of(node).weights.astype(np.float32).T))
    site.code.call(real_product, source, Panels.of(weights, source.channels), output, site.rows)


def _transform(site: Site, node: ir.Node, output: Table) -> None:
    source, matrix = site.operands(node)
    site.code.call(real_product, source, Panels(matrix.start, 4 * output.channels, CACHE_LINE), output, site.rows)


def _window(site: Site, node: ir.Node, threshold: CountThreshold, element: str) -> Window:
    signed = element.removeprefix("u")

    def padded(row: np.ndarray, dtype: str, spare: int) -> Callable[[], np.ndarray]:
        return lambda: np.pad(row, (0, -len(row) % 64), constant_values=spare).astype(dtype)

    # Nothing exceeds the spare channels' limit, so their bits are 0.
    offsets, limits = padded(threshold.offsets, element, 0), padded(threshold.limits, signed, np.iinfo(signed).max)
    return Window(site.constant(node, "offsets", offsets), site.constant(node, "limits", limits), element)


def _packed_weights(node: ir.Node, parts: tuple[Table, ...]) -> np.ndarray:
    return pack_rows(attribute(node, "positive"), [part.channels for part in parts])


def _bit_product(site: Site, node: ir.Node, output: Table) -> None:
    operands, product = site.operands(node), BitProduct.of(node)
    parts, addends = operands[: product.parts], operands[product.parts :]
    weights = Panels.of(
        site.constant(node, "weights", lambda: into_panels(_packed_weights(node, parts))), packed_bytes(parts)
    )
    window = _window(site, node, product.threshold, ELEMENTS[product.counts]) if product.threshold else None
    site.code.call(bit_product, parts, addends, weights, window, output, site.rows, site.most_rows)


def _kept_counts(node: ir.Node, loop: EdgeLoop | None, tiling: Tiling) -> list[int]:
    counts = node.outputs[0]
    return [(tiling.kept_results + ROW_GRANULE) * stride_of(counts)] if keeper_of(counts) else []


def _count_threshold(site: Site, node: ir.Node, output: Table) -> None:
    (counts,) = site.operands(node)
    site.code.call(
        count_threshold, counts, _window(site, node, CountThreshold.of(node), counts.element), output, site.rows
    )


def _least_mismatches(site: Site, node: ir.Node, output: Table) -> None:
    parts = site.operands(node)
    inputs = packed_bytes(parts)
    weights = Table(site.constant(node, "weights", lambda: _packed_weights(node, parts)), inputs, BITS, 8 * inputs)
    floors = site.constant(node, "floors", lambda: LeastMismatches.of(node).floors.astype(output.element))
    counts, unfinished, waiting, *cache = (site.call.private[node, number] for number in range(5))
    state = State(counts, unfinished, waiting, Cache(*cache))
    site.code.call(least_mismatches, parts, weights, floors, state, output, site.rows, site.earlier, site.later)


def _minima_state(node: ir.Node, loop: EdgeLoop | None, tiling: Tiling) -> list[int]:
    return state_sizes([channels_of(part) for part in inputs_of(node)], channels_of(node.outputs[0]), tiling)


def _distinct(site: Site, node: ir.Node, output: Table) -> None:
    (bits,), earlier = site.operands(node), site.code.expression(site.earlier + site.first_centre)
    site.code.call(distinct_rows, bits, site.edges.slots, site.memo(node), output, site.rows, earlier)


def _memo_state(node: ir.Node, loop: EdgeLoop | None, tiling: Tiling) -> list[int]:
    assert loop is not None
    return [8, loop.list_bytes, loop.list_bytes, *Cache.sizes(stride_of(node.outputs[0]))]


def _pool(site: Site, node: ir.Node, output: Table) -> None:
    (source,), target = site.operands(node), output.from_row(site.first_centre)
    site.code.call(pooling.pool_neighbours, source, Pool.of(node).how, site.edges.starts, target, site.centres)


def _partial(site: Site, node: ir.Node, output: Table) -> None:
    (source,) = site.operands(node)
    site.code.call(pooling.pool_rows, source, Pool.of(node).how, output.start, site.rows, site.earlier)


def _merge(site: Site, node: ir.Node, output: Table) -> None:
    (partial,) = inputs_of(node)
    slices, total = site.call.slices_of(partial)
    site.code.call(pooling.merge_rows, site.whole(partial), Pool.of(node).how, output.start, slices, total)


def _across(site: Site, node: ir.Node, output: Table) -> None:
    site.code.call(pooling.across_channels, *site.operands(node), Across.of(node).how, output, site.rows)


def _columns(site: Site, node: ir.Node, output: Table) -> None:
    columns = site.columns(node.outputs[0])
    if not Columns.of(node).among:
        site.code.call(write_columns, *site.operands(node), columns, site.first, site.rows)
        return
    with site.code.when(site.first < columns.count):
        rows = smaller(site.rows, columns.count - site.first)
        site.code.call(write_columns, *site.operands(node), columns, site.first, rows)


def _farthest_points(site: Site, node: ir.Node, output: Table) -> None:
    sample, (cloud,) = FarthestPoints.of(node), inputs_of(node)
    points = sample.searched(rows_of(cloud)[0])
    kernel = sampling.sampler_for(points if isinstance(points, int) else None)
    if sample.in_order:
        site.code.call(sampling.leading_points, kernel, site.columns(cloud), output.start, sample.count)
    else:
        site.code.call(kernel, site.columns(cloud), output.start, sample.count)


def _ball_query(site: Site, node: ir.Node, output: Table) -> None:
    cloud, limit = site.columns(inputs_of(node)[0]), sampling.squared_radius(BallQuery.of(node).radius)
    site.code.call(sampling.ball_query, cloud, site.operands(node)[1], limit, output, site.rows)


def _nearest(site: Site, node: ir.Node, output: Table) -> None:
    cloud, (points,) = site.columns(inputs_of(node)[0]), rows_of(inputs_of(node)[0])
    few = isinstance(points, int) and few_nearest.suits(cloud.element, cloud.channels, points, Nearest.of(node).count)
    site.code.call(few_nearest.few_nearest if few else nearest, cloud, site.operands(node)[1], output, site.rows)


def _patch_product(site: Site, node: ir.Node, output: Table) -> None:
    (xyz, _, index, *extra), patches = inputs_of(node), PatchProduct.of(node)
    start = site.constant(node, "weights", lambda: into_panels(patches.weights.astype(np.float32).T))
    operands = site.columns(xyz), site.operands(node)[1], site.tile(index), site.whole(*extra) if extra else None
    site.code.call(patch_product, *operands, Panels.of(start, len(patches.weights)), patches.padded, output, site.rows)


def _distance_field(site: Site, node: ir.Node, output: Table) -> None:
    cloud, offsets = site.columns(inputs_of(node)[0]), DistanceField.of(node).offsets.astype(np.float32)
    panels = Panels.of(site.constant(node, "offsets", lambda: into_panels(offsets)), cloud.channels)
    reach = sampling.squared_reach(offsets)
    site.code.call(sampling.distance_field, cloud, site.operands(node)[1], panels, reach, output, site.rows)


def _always(node: ir.Node) -> bool:
    return True


def _is_narrow(node: ir.Node) -> bool:
    return channels_of(inputs_of(node)[0]) <= CHEAP_INPUTS


class Binding(NamedTuple):
    """All that the CPU knows about an operator, besides its record."""

    name: str  # in reports
    write: Callable[[Site, ir.Node, Table], None]  # the call of its kernel on a site's rows
    is_cheap: Callable[[ir.Node], bool] = lambda _: False  # to run again for each stage, in place of storing its result
    state_sizes: StateSizes = lambda *_: []  # array n is `site.call.private[node, n]`


KERNELS = {
    "Load": Binding("load", _copy, _always),
    "LoadCategory": Binding("load", _load_category),
    "Store": Binding("store", _copy),
    "Copy": Binding("concatenate", _copy, _always),
    "Concat": Binding("concatenate", _copy, _always),
    "Take": Binding("take_channels", _take, _always),
    "Formula": Binding("formula", _formula, _always),
    "Dense": Binding("real_product", _dense, _is_narrow),
    "Transform": Binding("real_product", _transform, _is_narrow),
    "BitProduct": Binding("bit_product", _bit_product, state_sizes=_kept_counts),
    "CountThreshold": Binding("count", _count_threshold),
    "LeastMismatches": Binding("bit_product_pool", _least_mismatches, state_sizes=_minima_state),
    "Distinct": Binding("distinct_rows", _distinct, state_sizes=_memo_state),
    "Pool": Binding("pool_neighbours", _pool),
    "Partial": Binding("pool_rows", _partial),
    "Merge": Binding("merge_slices", _merge),
    "Across": Binding("across_channels", _across),
    "Columns": Binding("columns", _columns),
    "FarthestPoints": Binding("farthest_points", _farthest_points),
    "BallQuery": Binding("ball_query", _ball_query),
    "Nearest": Binding("nearest", _nearest),
    "PatchProduct": Binding("patch_product", _patch_product),
    "DistanceField": Binding("distance_field", _distance_field),
    "Cells": Binding("sort_into_cells", voxel_calls.sort_into_cells),
    "GridNeighbours": Binding("grid_neighbours", voxel_calls.grid_neighbours),
    "CellPool": Binding("pool_cells", voxel_calls.pool_cells),
    "LocalShape": Binding("local_shape", voxel_calls.local_shape),
}
