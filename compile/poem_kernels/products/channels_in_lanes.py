"""A pooled product that needs no minimum across lanes, for machines that can close up the gaps in a vector of bytes.

Each unfinished channel is a column of bytes: its weights, its floor, its least count so far, and its number.
"""

from dataclasses import replace

from tvm import tirx

from poem_kernels.builder import CACHE_LINE, Builder, Pointer
from poem_kernels.layouts import LANE_GRANULE, Panels, Table
from poem_kernels.movement import transpose_bytes
from poem_kernels.products.counters import counter_of
from poem_kernels.products.mismatches import Minima, Product
from poem_kernels.vectors import (
    Expr,
    cast,
    compress,
    fold,
    lane_numbers,
    like,
    popcount,
    round_up,
    smaller,
    splat,
)

FLOOR, LEAST, NUMBER_LOW, NUMBER_HIGH, WEIGHTS = range(5)


def suits(code: Builder, output: Table) -> bool:
    return code.schedule.compresses_bytes and output.element == "uint8" and output.channels <= 1 << 16


def state_bytes(inputs: int, channels: int) -> int:
    return (WEIGHTS + inputs) * _line_bytes(channels)


def _line_bytes(channels: int) -> int:
    return round_up(channels, LANE_GRANULE) + CACHE_LINE


def _line(minima: Minima, number: Expr) -> Pointer:
    return minima.unfinished + number * _line_bytes(minima.output.channels)


def _weights(minima: Minima, first: Expr = 0) -> Panels:
    return Panels(_line(minima, WEIGHTS) + first, _line_bytes(minima.output.channels), CACHE_LINE)


def begin(code: Builder, minima: Minima) -> None:
    size, channels = code.schedule.vector_bytes, minima.output.channels
    transpose_bytes(code, minima.weights, channels, _weights(minima), channels)
    for first in code.range(channels, size):
        floors, numbers = code.load(code.schedule.bytes, minima.floors + first), code.let(lane_numbers(first, size))
        code.store(minima.output.start + first, floors)
        lines = floors, like(floors, 255), cast("uint8", numbers), cast("uint8", numbers >> like(numbers, 8))
        for number, line in enumerate(lines):
            code.store(_line(minima, number) + first, line)


def take_rows(code: Builder, minima: Minima, waiting: Table, count: Expr, earlier: Expr, later: Expr) -> Expr:
    """Take all of the waiting rows or none, and return how many. The output is whole once the slice has ended."""
    tiling = code.schedule.tiling
    taken = code.let(tirx.Select(tirx.Or(later == 0, count >= tiling.least_rows), count, like(count, 0)))
    done = code.register(0)
    with code.repeat_while(done.live() < taken):
        first = done.get()
        rows = code.let(smaller(taken - first, smaller(tirx.max(earlier + first, tiling.first_rows), tiling.rows)))
        code.call(lower_minima, minima, waiting.from_row(first), rows)
        code.call(drop_finished, minima)
        done.add(rows)
    with code.when(later == 0):
        for column in code.range(code.load_index(minima.length)):
            least, low, high = (code.load("uint8", _line(minima, n) + column) for n in (LEAST, NUMBER_LOW, NUMBER_HIGH))
            code.store(minima.output.start + (cast(code.index, high) * 256 + cast(code.index, low)), least)
    return taken


def lower_minima(code: Builder, minima: Minima, points: Table, rows: Expr) -> None:
    """Whole strips of lanes come first, and then single vectors."""
    schedule, strip = code.schedule, code.schedule.tiling.strip_vectors
    columns = code.let(round_up(code.load_index(minima.length), schedule.vector_bytes))
    rest = code.let(tirx.truncmod(columns, strip * schedule.vector_bytes))
    in_strips = code.let(columns - rest)
    for vectors, start, width in ((strip, 0, in_strips), (1, in_strips, rest)):
        with code.when(width > 0):
            product = Product([points], rows, schedule.tiling.rows, _weights(minima, start), width, "uint8")
            for _, first, tile in counter_of(replace(schedule.bit_tile, vectors=vectors)).tiles(code, product):
                for number, counts in enumerate(zip(*tile, strict=True)):
                    least = _line(minima, LEAST) + (start + first + number * schedule.vector_bytes)
                    code.store(least, tirx.Min(fold(tirx.Min, counts), code.load(schedule.bytes, least)))


def drop_finished(code: Builder, minima: Minima) -> None:
    size, dtype = code.schedule.vector_bytes, code.schedule.bytes
    count, kept = code.load_index(minima.length), code.register(0)
    for first in code.range(count, size):
        floors, least = (code.load(dtype, _line(minima, number) + first) for number in (FLOOR, LEAST))
        left = splat(cast("uint8", smaller(count - first, size)), size)
        stays = code.schedule.pack(code, [tirx.And(least > floors, cast("uint8", lane_numbers(0, size)) < left)])
        target = kept.get()
        for line in (_line(minima, number) for number in range(WEIGHTS + minima.weights.channels // 8)):
            code.store(line + target, compress(code.load(dtype, line + first), stays))
        kept.add(cast(code.index, popcount(stays)))
    code.store_index(minima.length, 0, kept.get())
