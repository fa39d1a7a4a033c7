"""A pooled real product of each neighbour's offset from its centre. No edge's product is ever stored."""

from math import inf

from tvm import tirx

from poem_kernels.builder import CACHE_LINE, Builder
from poem_kernels.geometry.columns import Columns, load_point, sum_of_squares
from poem_kernels.layouts import Panels, Table
from poem_kernels.vectors import Expr, ceil_div, filled, multiply_add, pick, round_up, splat

# Centres whose edges are listed together. A strip of weights then stays in registers for all of them.
CENTRES = 8


def patch_product(
    code: Builder,
    cloud: Columns,
    centres: Table,
    index: Table,
    extra: Table | None,
    weights: Panels,
    padded: bool,
    output: Table,
    rows: Expr,
) -> None:
    """For each centre, the maximum over its neighbours of (offset, |offset|^2, the neighbour's extra) @ weights.

    A `padded` index ends a short list with repeats of its first entry, which cannot change a maximum.
    """
    schedule = code.schedule
    lanes, size = schedule.real_lanes, schedule.vector_bytes
    inputs = cloud.channels + 1 + (extra.channels if extra else 0)
    stride = 4 * round_up(inputs, 4)
    edges = code.take_scratch(CENTRES * (index.channels + 1) * stride + CACHE_LINE)
    ends = code.take_scratch(4 * CENTRES)
    for top in code.range(rows, CENTRES):
        height = code.let(tirx.min(code.expression(rows - top), CENTRES))
        end = code.register(0)
        for row in code.range(height):
            centre, listed = load_point(code, centres, top + row), index.row(code, top + row)
            leader, place = code.load_index(listed), code.register(0)
            going = code.register(tirx.const(True, "bool"))
            with code.repeat_while(going.live()):
                neighbour = code.load_index(listed, place.get())
                steps = [code.let(a - b) for a, b in zip(cloud.point(code, neighbour), centre, strict=True)]
                values = [*steps, sum_of_squares(code, steps), *(load_point(code, extra, neighbour) if extra else [])]
                for number, value in enumerate(values):
                    code.store(edges + (end.get() + 4 * number), value)
                end.add(stride)
                place.add(1)
                is_new = code.load_index(listed, place.get()) != leader if padded else True
                going.set(tirx.And(place.get() < index.channels, is_new))
            # Edges go two at a time, so an odd list takes its last again.
            for offset in range(0, stride, 16):
                code.store(edges + (end.get() + offset), code.load("float32x4", edges + (end.get() - stride + offset)))
            end.add((place.get() & 1) * stride)
            code.store_index(ends, row, end.get())

        vectors_in_strip = max(1, schedule.real_vectors * 4 // round_up(inputs, 4))
        for first, vectors in code.chunks(ceil_div(output.channels, lanes), vectors_in_strip):
            starts = [weights.at(first * size, number * size) for number in range(vectors)]
            columns = [
                [code.load(schedule.reals, start + number * weights.input_stride) for number in range(inputs)]
                for start in starts
            ]
            position = code.register(0)
            for row in code.range(height):
                most, last = [code.register(filled(schedule.reals, -inf)) for _ in columns], code.load_index(ends, row)
                with code.repeat_while(position.live() < last):
                    for edge in range(2):
                        start = edges + (position.get() + edge * stride)
                        factors = _spread(code, Table(start, stride, "float32", inputs))
                        for greatest, column in zip(most, columns, strict=True):
                            greatest.update(schedule.maximum, _product(factors, column))
                    position.add(2 * stride)
                for number, greatest in enumerate(most):
                    code.store(output.row(code, top + row) + (first + number) * size, greatest.get())


def _product(factors: list[Expr], weights: list[Expr]) -> Expr:
    total = factors[0] * weights[0]
    for factor, weight in zip(factors[1:], weights[1:], strict=True):
        total = multiply_add(weight, factor, total)
    return total


def _spread(code: Builder, edge: Table) -> list[Expr]:
    """Each of an edge's inputs in every lane."""
    lanes = code.schedule.real_lanes
    if not code.schedule.multiplies_by_lane:
        return [code.let(splat(value, lanes)) for value in load_point(code, edge, 0)]
    runs = [code.load(code.schedule.reals, edge.start + 4 * first) for first in range(0, edge.channels, lanes)]
    return [code.let(pick([runs[number // lanes]], [number % lanes] * lanes)) for number in range(edge.channels)]
