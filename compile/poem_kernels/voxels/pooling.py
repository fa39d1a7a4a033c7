"""Pooling the rows of each cell."""

import operator
from collections.abc import Iterator

from tvm import tirx

from poem_kernels.builder import Builder
from poem_kernels.layouts import Table
from poem_kernels.movement import clear_spare_lanes
from poem_kernels.vectors import Expr, cast, filled, like, splat, vector
from poem_kernels.voxels.grid import Grid, rounded_down

_VECTORS = 8


def strips(code: Builder, channels: int, most: int = _VECTORS) -> Iterator[tuple[list[int], int]]:
    """Groups of vectors that cover a row and no more, by their byte offsets, and their lanes. The last steps back."""
    lanes = min(code.schedule.real_lanes, 1 << (channels.bit_length() - 1))
    offsets = [4 * min(channel, channels - lanes) for channel in range(0, channels, lanes)]
    for first in range(0, len(offsets), most):
        yield offsets[first : first + most], lanes


def members_of(code: Builder, grid: Grid, cell: Expr) -> tuple[Expr, Expr]:
    """Where a cell's members start in their list, and how many they are."""
    start = code.load_index(grid.starts, cell)
    return start, code.let(code.load_index(grid.starts, cell + 1) - start)


def pool_cells(
    code: Builder, source: Table, how: str, step: float, grid: Grid, output: Table, first: Expr, rows: Expr
) -> None:
    """A mean is summed in double precision, so that the rows' order has no say, and rounded down to any `step`."""
    combine = {"max": code.schedule.maximum, "min": code.schedule.minimum}.get(how, operator.add)
    element = "float64" if how == "mean" else "float32"
    neutral = {"max": -float("inf"), "min": float("inf")}.get(how, 0)
    for row in code.range(rows):
        target, (start, count) = output.row(code, row), members_of(code, grid, first + row)
        if output.stride > 4 * output.channels:
            clear_spare_lanes(code, target, output.channels)
        for offsets, lanes in strips(code, source.channels, _VECTORS // 2 if how == "mean" else _VECTORS):
            pools = [code.register(filled(vector(element, lanes), neutral)) for _ in offsets]
            for member in code.range(count):
                found = source.row(code, code.load_index(grid.members, start + member))
                for pool, offset in zip(pools, offsets, strict=True):
                    pool.update(combine, cast(element, code.load(vector("float32", lanes), found + offset)))
            for pool, offset in zip(pools, offsets, strict=True):
                value = pool.get()
                if how == "mean":
                    value = code.let(tirx.Div(value, splat(cast(element, cast("int32", count)), lanes)))
                if step:
                    value = rounded_down(code, code.let(tirx.Div(value, like(value, step))), 52) * like(value, step)
                code.store(target + offset, cast("float32", value))
