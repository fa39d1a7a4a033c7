"""Farthest point sampling, ball query and the local distance field."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.geometry.columns import SCAN_POINTS, Columns, list_points_within, load_point, true_lanes
from poem_kernels.geometry.spatial_order import (
    BLOCK_GROUP,
    BLOCK_POINTS,
    Blocks,
    block_scratch,
    point_scratch,
    sort_into_blocks,
)
from poem_kernels.layouts import Panels, Table
from poem_kernels.movement import exact_vectors
from poem_kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    filled,
    fold,
    intrinsic,
    lane_numbers,
    like,
    lowest_set_bit,
    multiply_add,
    round_up,
    smaller,
    splat,
    vector,
)

INFINITY = float("inf")
# Vectors of points for each trip of a loop that keeps a running extreme; enough to cover its latency.
SWEEP_VECTORS = 4
FEW_POINTS = 512

Sampler = Callable[[Builder, Columns, Pointer, int], None]


def squared_radius(radius: float) -> float:
    return float(np.float32(radius) * np.float32(radius))


def squared_reach(offsets: NDArray[np.float32]) -> float:
    """(2 r)^2 for the longest offset r, with a margin for rounding."""
    return float(4.001 * np.square(offsets).sum(axis=1).max())


def farthest_points(code: Builder, cloud: Columns, output: Pointer, count: int) -> None:
    """Start at the point farthest from the origin, then keep taking the point farthest from all those taken.

    A new point changes no distance in a block that lies farther from it than the block's largest distance so far.
    """
    schedule = code.schedule
    lanes, integers = schedule.real_lanes, vector("int32", schedule.real_lanes)
    blocks, distances, largest = Blocks.in_scratch(code, cloud), point_scratch(code), block_scratch(code)
    block_count = code.let(ceil_div(cloud.count, BLOCK_POINTS))
    origin = [filled("float32", 0)] * cloud.channels
    taken = code.register(_first_extreme(code, cloud, origin, distances, schedule.maximum))
    code.store_index(output, 0, taken.get())
    code.call(sort_into_blocks, cloud, blocks)
    for first in code.range(block_count * BLOCK_POINTS, lanes):
        code.store(distances + first * 4, filled(schedule.reals, INFINITY))
    for block in code.range(round_up(block_count, BLOCK_GROUP)):
        code.store(
            largest + block * 4, tirx.Select(block < block_count, filled("float32", INFINITY), filled("float32", -1))
        )

    def vectors(dtype: str, array: Pointer, first: Expr, length: int) -> list[Expr]:
        return [code.load(dtype, array + (first + extra) * 4) for extra in range(0, length, lanes)]

    for position in code.range(count - 1):
        centre = cloud.point(code, taken.get())
        for group in code.range(block_count, BLOCK_GROUP):
            bounds = zip(
                blocks.least_squared_distances(code, group, centre),
                vectors(schedule.reals, largest, group, BLOCK_GROUP),
                strict=True,
            )
            for block in true_lanes(code, [bound < most for bound, most in bounds], group):
                first = block * BLOCK_POINTS
                fresh = blocks.points.squared_distances(code, first, BLOCK_POINTS, centre)
                kept = [
                    code.let(value)
                    for value in map(schedule.minimum, fresh, vectors(schedule.reals, distances, first, BLOCK_POINTS))
                ]
                for number, value in enumerate(kept):
                    code.store(distances + (first + number * lanes) * 4, value)
                code.store(largest + block * 4, code.reduce_lanes(schedule.maximum, fold(schedule.maximum, kept)))

        best = code.register(filled(schedule.reals, 0))
        for group in code.range(block_count, BLOCK_GROUP):
            best.update(schedule.maximum, fold(schedule.maximum, vectors(schedule.reals, largest, group, BLOCK_GROUP)))
        target = splat(code.reduce_lanes(schedule.maximum, best.get()), lanes)
        last = code.let(splat(cast("int32", cloud.count - 1), lanes))
        lowest = code.register(last)
        for group in code.range(block_count, BLOCK_GROUP):
            ties = [tirx.EQ(most, target) for most in vectors(schedule.reals, largest, group, BLOCK_GROUP)]
            for block in true_lanes(code, ties, group):
                values = vectors(schedule.reals, distances, block * BLOCK_POINTS, BLOCK_POINTS)
                origins = vectors(integers, blocks.origins, block * BLOCK_POINTS, BLOCK_POINTS)
                found = [tirx.Select(tirx.EQ(v, target), index, last) for v, index in zip(values, origins, strict=True)]
                lowest.update(tirx.Min, fold(tirx.Min, found))
        taken.set(cast(code.index, code.reduce_lanes(tirx.Min, lowest.get())))
        code.store_index(output, position + 1, taken.get())


def farthest_of_few(code: Builder, cloud: Columns, output: Pointer, count: int) -> None:
    """The same sample by measuring every point for each pick, which in a small cloud is quicker than sorting it."""
    distances, maximum = point_scratch(code), code.schedule.maximum
    taken = code.register(_first_extreme(code, cloud, [filled("float32", 0)] * cloud.channels, distances, maximum))
    code.store_index(output, 0, taken.get())
    for first in code.range(round_up(cloud.count, SWEEP_VECTORS * code.schedule.real_lanes), code.schedule.real_lanes):
        code.store(distances + first * 4, filled(code.schedule.reals, INFINITY))
    for position in code.range(count - 1):
        taken.set(_first_extreme(code, cloud, cloud.point(code, taken.get()), distances, maximum, keep_least=True))
        code.store_index(output, position + 1, taken.get())


def sampler_for(points: int | None) -> Sampler:
    """The kernel for clouds of at most so many points, or of any size."""
    return farthest_of_few if points is not None and points <= FEW_POINTS else farthest_points


def leading_points(code: Builder, sampler: Sampler, cloud: Columns, output: Pointer, count: int) -> None:
    """Farthest point sampling of a cloud that it has already put in order, and so gives the first points again.

    That fails only if the first sampling ran out of distinct points, and then the last one wanted repeats another.
    """
    hits = code.take_scratch(SCAN_POINTS * 4)
    list_points_within(code, cloud, cloud.point(code, count - 1), 0.0, hits, 1)
    for position in code.range(count):
        code.store_index(output, position, position)
    with code.when(code.load_index(hits) < count - 1):
        code.call(sampler, cloud, output, count)


def ball_query(code: Builder, cloud: Columns, centres: Table, radius_squared: float, output: Table, rows: Expr) -> None:
    """The first points within the radius, padded with the first of them. An empty ball takes the nearest point."""
    wanted = output.channels
    hits = code.take_scratch((wanted + SCAN_POINTS) * 4)
    distances = point_scratch(code)
    for row in code.range(rows):
        centre = load_point(code, centres, row)
        found = list_points_within(code, cloud, centre, radius_squared, hits, wanted)
        with code.when(found == 0):
            code.store_index(hits, 0, _first_extreme(code, cloud, centre, distances, code.schedule.minimum))
        write_padded(code, hits, found, output.row(code, row), wanted)


def write_padded(code: Builder, indices: Pointer, found: Expr, target: Pointer, wanted: int) -> None:
    """Write `wanted` indices: those that were found, then copies of the first."""
    first = code.load("int32", indices)
    for position, lanes in exact_vectors(code, wanted):
        is_found = lane_numbers(position, lanes) < splat(cast("int32", found), lanes)
        listed = code.load(vector("int32", lanes), indices + position * 4)
        code.store(target + position * 4, tirx.Select(is_found, listed, splat(first, lanes)))


def distance_field(
    code: Builder, cloud: Columns, points: Table, offsets: Panels, reach_squared: float, output: Table, rows: Expr
) -> None:
    """The distance to the cloud from each point plus each offset.

    The point itself is never farther than the longest offset r, so only points within the reach 2 r of it can matter.
    """
    schedule = code.schedule
    lanes, size = schedule.real_lanes, schedule.vector_bytes
    stride = 4 * cloud.channels
    hits, near = (
        point_scratch(code),
        code.take_scratch(SCAN_POINTS * stride, per_point=stride),
    )
    for row in code.range(rows):
        centre = load_point(code, points, row)
        found = list_points_within(code, cloud, centre, reach_squared, hits, cloud.count)
        for hit in code.range(found):
            for axis, coordinate in enumerate(cloud.point(code, code.load_index(hits, hit))):
                code.store(near + (hit * stride + axis * 4), coordinate - centre[axis])
        for first, vectors in code.chunks(ceil_div(output.channels, lanes), schedule.real_vectors):
            starts = [offsets.at(first * size, number * size) for number in range(vectors)]
            samples = [
                [code.load(schedule.reals, start + axis * offsets.input_stride) for axis in range(cloud.channels)]
                for start in starts
            ]
            least = [code.register(filled(schedule.reals, INFINITY)) for _ in samples]
            for position in code.range(found):
                point = load_point(code, Table(near, stride, "float32", cloud.channels), position)
                for nearest, sample in zip(least, samples, strict=True):
                    steps = [code.let(axis - splat(c, lanes)) for axis, c in zip(sample, point, strict=True)]
                    square = steps[0] * steps[0]
                    for step in steps[1:]:
                        square = multiply_add(step, step, square)
                    nearest.update(schedule.minimum, square)
            for number, nearest in enumerate(least):
                root = intrinsic(schedule.reals, "sqrt", nearest.get())
                code.store(output.row(code, row) + (first + number) * size, root)


def _first_extreme(
    code: Builder,
    cloud: Columns,
    centre: Sequence[Expr],
    distances: Pointer,
    extreme: Callable[[Expr, Expr], Expr],
    keep_least: bool = False,
) -> Expr:
    """Store each point's distance from the centre, or keep a smaller stored one. Return the first at the extreme."""
    schedule = code.schedule
    lanes = schedule.real_lanes
    sweep = SWEEP_VECTORS * lanes
    best = code.register(filled(schedule.reals, -INFINITY if extreme == schedule.maximum else INFINITY))
    for first in code.range(cloud.count, sweep):
        values = cloud.squared_distances(code, first, sweep, centre)
        for number, value in enumerate(values):
            place = distances + (first + number * lanes) * 4
            if keep_least:
                values[number] = code.let(schedule.minimum(value, code.load(schedule.reals, place)))
            code.store(place, values[number])
        best.update(extreme, fold(extreme, values))
    target = splat(code.reduce_lanes(extreme, best.get()), lanes)

    position, searching = code.register(0), code.register(tirx.const(True, "bool"))
    with code.repeat_while(tirx.And(searching.live(), position.live() < cloud.count)):
        first = position.get()
        stored = [code.load(schedule.reals, distances + (first + extra) * 4) for extra in range(0, sweep, lanes)]
        word = schedule.pack(code, [tirx.EQ(value, target) for value in stored])
        position.set(first + sweep)
        with code.when(word != like(word, 0)):
            position.set(first + cast(code.index, lowest_set_bit(word)))
            searching.set(tirx.const(False, "bool"))
    # Overflow can make every distance NaN, which equals nothing. The index must still lie in the cloud.
    return code.let(smaller(position.get(), cloud.count - 1))
