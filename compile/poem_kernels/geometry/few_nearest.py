"""A few nearest neighbours in a small cloud, with a query in each lane and its best so far in registers.

Every point is offered to every list by the same branch-free insertion. That costs five instructions for each place in
the list, so it pays only while the points times the places are fewer than the selection in `nearest` costs to set up.
"""

from tvm import tirx

from poem_kernels.builder import Builder
from poem_kernels.geometry.columns import EXACT_DISTANCE_CHANNELS, Columns, load_point, sum_of_squares
from poem_kernels.layouts import BITS, Table
from poem_kernels.vectors import Expr, cast, filled, reinterpret, smaller, splat, vector

MOST_NEIGHBOURS = 12
MOST_INSERTIONS = 2048


def suits(element: str, channels: int, points: int, wanted: int) -> bool:
    exact = element != BITS and channels <= EXACT_DISTANCE_CHANNELS
    return exact and wanted <= min(points, MOST_NEIGHBOURS) and points * wanted <= MOST_INSERTIONS


def few_nearest(code: Builder, cloud: Columns, queries: Table, output: Table, rows: Expr) -> None:
    """A later point displaces only a strictly farther one, so ties go to the lowest index."""
    lanes, size, wanted = code.schedule.real_lanes, code.schedule.vector_bytes, output.channels
    integers = vector("int32", lanes)
    turned = code.take_scratch(max(wanted, cloud.channels) * size)
    for top in code.range(rows, lanes):
        for lane in code.range(lanes):
            for axis, value in enumerate(load_point(code, queries, smaller(top + lane, rows - 1))):
                code.store(turned + (axis * size + lane * 4), value)
        asked = [code.load(code.schedule.reals, turned + axis * size) for axis in range(cloud.channels)]
        # The bits of a square have its order, and unlike the square they are ordered when it is NaN.
        keys = [code.register(filled(integers, 2**31 - 1)) for _ in range(wanted)]
        found = [code.register(filled(integers, 0)) for _ in range(wanted)]
        for point in code.range(cloud.count):
            steps = [splat(value, lanes) - own for value, own in zip(cloud.point(code, point), asked, strict=True)]
            key = code.let(reinterpret(integers, sum_of_squares(code, steps)))
            number = code.let(splat(cast("int32", point), lanes))
            old_keys, old_found = [each.get() for each in keys], [each.get() for each in found]
            for place in reversed(range(wanted)):
                offered_key, offered = key, number
                if place:  # if the point goes in higher up, this place takes the entry above it
                    offered = tirx.Select(key < old_keys[place - 1], old_found[place - 1], number)
                    offered_key = tirx.Max(key, old_keys[place - 1])
                found[place].set(tirx.Select(key < old_keys[place], offered, old_found[place]))
                keys[place].set(tirx.Min(offered_key, old_keys[place]))
        for place, each in enumerate(found):
            code.store(turned + place * size, each.get())
        for lane in code.range(smaller(rows - top, lanes)):
            for place in range(wanted):
                code.store(
                    output.row(code, top + lane) + place * 4, code.load("int32", turned + (place * size + lane * 4))
                )
