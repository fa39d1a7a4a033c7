"""Sorting a cloud into blocks of nearby points, so that a search can rule out a block by its bounding box."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from poem_kernels.builder import CACHE_LINE, Builder, Pointer
from poem_kernels.geometry.columns import Columns, column_bytes_per_point, sum_of_squares
from poem_kernels.vectors import Expr, cast, ceil_div, filled, fold, intrinsic, like, smaller, splat, vector

BLOCK_POINTS = 32
# Blocks are examined this many at a time.
BLOCK_GROUP = 32
AXIS_BITS = 5
CELL_BITS = 3 * AXIS_BITS


class Blocks(NamedTuple):
    """The last block is filled up with copies of its last point."""

    points: Columns
    origins: Pointer  # int32: each point's index in the cloud
    lows: tuple[Pointer, ...]  # for each axis, a real for each block
    highs: tuple[Pointer, ...]

    @staticmethod
    def in_scratch(code: Builder, cloud: Columns) -> "Blocks":
        size = column_bytes_per_point(cloud.element, cloud.channels)
        points = cloud._replace(start=code.take_scratch(BLOCK_POINTS * size, per_point=size))
        lows, highs = (tuple(block_scratch(code) for _ in range(cloud.channels)) for _ in range(2))
        return Blocks(points, point_scratch(code), lows, highs)

    def least_squared_distances(self, code: Builder, first: Expr, centre: Sequence[Expr]) -> list[Expr]:
        """Bounds for a group of blocks. Rounding keeps order, so no point's rounded distance is below its bound."""
        schedule = code.schedule
        bounds = []
        for extra in range(0, BLOCK_GROUP, schedule.real_lanes):
            gaps = []
            for low, high, coordinate in zip(self.lows, self.highs, centre, strict=True):
                lowest, highest = (code.load(schedule.reals, side + (first + extra) * 4) for side in (low, high))
                here = splat(coordinate, schedule.real_lanes)
                gaps.append(schedule.minimum(schedule.maximum(here, lowest), highest) - here)
            bounds.append(sum_of_squares(code, gaps))
        return bounds


def point_scratch(code: Builder) -> Pointer:
    """Room for 32 bits a point."""
    return code.take_scratch(4 * CACHE_LINE, per_point=4)


def block_scratch(code: Builder) -> Pointer:
    """Room for 32 bits a block."""
    return code.take_scratch(4 * BLOCK_GROUP, per_point=1)


def sort_into_blocks(code: Builder, cloud: Columns, blocks: Blocks) -> None:
    """A counting sort along a Morton curve, with about as many cells as points."""
    schedule = code.schedule
    lanes = schedule.real_lanes
    cells, ends = point_scratch(code), code.take_scratch(4 << CELL_BITS)
    leading_zeros = intrinsic("int32", "ctlz", cast("int32", cloud.count), tirx.const(False, "bool"))
    dropped_bits = code.let(tirx.max(leading_zeros - (31 - CELL_BITS), 0))
    cell_count = code.let(cast(code.index, tirx.const(1 << CELL_BITS, "int32") >> dropped_bits))
    _write_cells(code, cloud, dropped_bits, cells)

    for cell in code.range(cell_count, lanes):
        code.store(ends + cell * 4, filled(vector("int32", lanes), 0))
    for point in code.range(cloud.count):
        cell = code.load_index(cells, point)
        code.store_index(ends, cell, code.load_index(ends, cell) + 1)
    total = code.register(0)
    for cell in code.range(cell_count):
        total.add(code.load_index(ends, cell))
        code.store_index(ends, cell, total.get())
    for point in code.range(cloud.count):
        cell = code.load_index(cells, point)
        place = code.let(code.load_index(ends, cell) - 1)
        code.store_index(ends, cell, place)
        code.store_index(blocks.origins, place, point)

    for block in code.range(ceil_div(cloud.count, BLOCK_POINTS)):
        first = block * BLOCK_POINTS
        for offset in code.range(BLOCK_POINTS):
            origin = code.load_index(blocks.origins, smaller(first + offset, cloud.count - 1))
            code.store_index(blocks.origins, first + offset, origin)
            for axis, coordinate in enumerate(cloud.point(code, origin)):
                code.store(blocks.points.panels.at((first + offset) * 4) + axis * CACHE_LINE, coordinate)
        for axis in range(cloud.channels):
            values = [blocks.points.channel(code, first, extra, axis) for extra in range(0, BLOCK_POINTS, lanes)]
            for sides, extreme in ((blocks.lows, schedule.minimum), (blocks.highs, schedule.maximum)):
                code.store(sides[axis] + block * 4, code.reduce_lanes(extreme, fold(extreme, values)))


def _write_cells(code: Builder, cloud: Columns, dropped_bits: Expr, cells: Pointer) -> None:
    schedule = code.schedule
    lanes, axes = schedule.real_lanes, range(min(cloud.channels, 3))
    least, most = ([code.register(filled(schedule.reals, end)) for _ in axes] for end in (math.inf, -math.inf))
    for first in code.range(cloud.count, lanes):
        for axis in axes:
            values = cloud.channel(code, first, 0, axis)
            least[axis].update(schedule.minimum, values)
            most[axis].update(schedule.maximum, values)
    lows = [code.reduce_lanes(schedule.minimum, register.get()) for register in least]
    extents = [code.reduce_lanes(schedule.maximum, most[axis].get()) - lows[axis] for axis in axes]
    scale = code.let(tirx.Div(filled("float32", 1 << AXIS_BITS), fold(schedule.maximum, extents)))

    for first in code.range(cloud.count, lanes):
        cell = filled(vector("int32", lanes), 0)
        for axis in axes:
            position = code.let((cloud.channel(code, first, 0, axis) - splat(lows[axis], lanes)) * splat(scale, lanes))
            # A cloud with no extent gives NaN, which fails the comparison.
            last = like(position, (1 << AXIS_BITS) - 1)
            bits = code.let(cast("int32", tirx.Select(position < last, position, last)))
            for shift, mask in ((8, 0x100F), (4, 0x10C3), (2, 0x1249)):  # bit b moves to bit 3 b
                bits = code.let((bits | (bits << like(bits, shift))) & like(bits, mask))
            cell = cell | (bits << like(bits, axis))
        code.store(cells + first * 4, cell >> splat(dropped_bits, lanes))
