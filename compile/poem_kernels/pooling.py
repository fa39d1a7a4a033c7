"""Reductions over rows, over neighbours and over channels."""

import math
import operator
from collections.abc import Callable, Iterator

from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.layouts import ELEMENT_BYTES, Table
from poem_kernels.vectors import Expr, cast, ceil_div, dtype_of, filled, lane_numbers, like, splat, vector

POOL_VECTORS = 8


def pool_rows(code: Builder, source: Table, how: str, output: Pointer, rows: Expr, earlier: Expr) -> None:
    """Pool a tile of rows. If `earlier` rows came before it, the output holds their pool, and takes this one in."""
    for offset, value in _pooled(code, source, how, 0, rows):
        combined = _combiner(code, how)(code.load(dtype_of(value), output + offset), value)
        code.store(output + offset, tirx.Select(earlier > 0, combined, value))


def merge_rows(code: Builder, source: Table, how: str, output: Pointer, rows: Expr, total: Expr) -> None:
    """Finish a pool over `total` points from the pools of its slices."""
    for offset, value in _pooled(code, source, how, 0, rows):
        code.store(output + offset, _finished(value, how, total))


def pool_neighbours(code: Builder, source: Table, how: str, starts: Pointer, output: Table, centres: Expr) -> None:
    """Centre c has the edges from starts[c] up to starts[c + 1]."""
    for centre in code.range(centres):
        first = code.load_index(starts, centre)
        count = code.let(code.load_index(starts, centre + 1) - first)
        for offset, value in _pooled(code, source, how, first, count):
            code.store(output.row(code, centre) + offset, _finished(value, how, count))


def across_channels(code: Builder, source: Table, how: str, output: Table, rows: Expr) -> None:
    schedule = code.schedule
    lanes, combine = schedule.real_lanes, _combiner(code, how)
    neutral = filled(schedule.reals, 0 if how == "sum" else -math.inf)
    for row in code.range(rows):
        start, total = source.row(code, row), code.register(neutral)
        for channel, length in code.chunks(source.channels, lanes):
            value = code.load(schedule.reals, start + channel * 4)
            numbers = lane_numbers(0, lanes)
            total.update(
                combine, value if length == lanes else tirx.Select(numbers < like(numbers, length), value, neutral)
            )
        code.store(output.row(code, row), splat(code.reduce_lanes(combine, total.get()), lanes))


def _combiner(code: Builder, how: str) -> Callable[[Expr, Expr], Expr]:
    return {"max": code.schedule.maximum, "min": code.schedule.minimum}.get(how, operator.add)


def _finished(value: Expr, how: str, count: Expr) -> Expr:
    if how != "mean":
        return value
    return tirx.Div(value, like(value, 1) * cast("float32", cast("int32", count)))


def _pooled(code: Builder, source: Table, how: str, first: Expr, count: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Each vector of the pool of at least one row, with its offset in a row."""
    size = code.schedule.vector_bytes
    lanes = size // ELEMENT_BYTES[source.element]
    dtype = vector(source.element, lanes)
    for start, vectors in code.chunks(ceil_div(source.channels, lanes), POOL_VECTORS):
        offsets = [(start + number) * size for number in range(vectors)]
        top = source.row(code, first)
        pools = [code.register(code.load(dtype, top + offset)) for offset in offsets]
        for row in code.range(count - 1):
            following = source.row(code, first + 1 + row)
            for pool, offset in zip(pools, offsets, strict=True):
                pool.update(_combiner(code, how), code.load(dtype, following + offset))
        yield from zip(offsets, [pool.get() for pool in pools], strict=True)
