"""Sorting rows into the cells of a grid, and listing each cell's neighbours.

Cells are numbered by x, then y, then z. A cell's key counts in that order through the box around the occupied cells,
which has a spare layer along y and z, so that a step to a neighbour adds a constant and never wraps round to a cell.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from poem_kernels.builder import CACHE_LINE, Builder, Pointer, Register, Size
from poem_kernels.layouts import Table
from poem_kernels.movement import exact_vectors
from poem_kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    fence,
    filled,
    intrinsic,
    join,
    lane_numbers,
    like,
    popcount,
    smaller,
    splat,
    vector,
)
from poem_runtime.preparation.voxels import COLUMNS, FARTHEST_CELL, STENCIL

_SPARE = 2 * CACHE_LINE  # after each array, for whole vectors
_DIGIT_BITS = 11  # the counters then fit the first cache, beside a line for each of those in use
_RUN_LANES = 8  # a scanner leaves about five points in a row in one cell
_WINDOW = 8  # keys compared at once: enough to pass a few cells and then find the three that a column can give
_LISTS_AT_ONCE = 32
_LIST_BYTES = 4 * 64
_LARGEST_KEY = (1 << 63) - 1

GRID_SIZE = Size(5 * _SPARE, 20)


class Grid(NamedTuple):
    """Its arrays are int32, but for the int64 keys and header."""

    cells: Pointer  # each row's cell
    members: Pointer  # the rows, cell by cell
    starts: Pointer  # each cell's first member, and then the number of rows
    keys: Pointer  # each cell's, and then the largest number
    header: Pointer  # the number of cells, and what a step along x and along y adds to a key

    @staticmethod
    def at(start: Pointer, capacity: Expr) -> "Grid":
        """In GRID_SIZE bytes, for an even `capacity` of rows."""
        before = (0, 4, 8, 12, 20)
        return Grid(*(start + (capacity * size + number * _SPARE) for number, size in enumerate(before)))

    def count(self, code: Builder) -> Expr:
        return code.let(cast(code.index, code.load("int64", self.header)))


class _Items(NamedTuple):
    """What is sorted: an int64 key and an int32 number for each run of rows."""

    keys: Pointer
    runs: Pointer


def rounded_down(code: Builder, x: Expr, fraction_bits: int) -> Expr:
    """ARMv7 has no instruction for this. Adding a number so large that no fraction is left rounds to nearest."""
    large = like(x, 1.5 * 2.0**fraction_bits)
    nearest = code.let(fence(x + large) - large)
    return code.let(tirx.Select(nearest > x, nearest - like(x, 1), nearest))


def sort_into_cells(code: Builder, xyz: Table, scales: tuple[float, ...], grid: Grid, rows: Expr) -> None:
    """A radix sort of the runs of consecutive rows that share a cell, on only as many bits as the box needs."""
    first, second = (_Items(code.take_scratch(_SPARE, 8), code.take_scratch(_SPARE, 4)) for _ in range(2))
    run_starts = code.take_scratch(_SPARE, 4)
    places = [second.keys, second.keys + (4 * code.capacity + CACHE_LINE), second.runs]
    key_bits = _write_keys(code, xyz, scales, places, first, grid, rows)
    runs = _merge_runs(code, first.keys, run_starts, rows)
    ordered, spare = _sorted(code, first, second, runs, key_bits)
    _write_cells(code, ordered, run_starts, spare.runs, grid, runs)


def _write_keys(
    code: Builder, xyz: Table, scales: tuple[float, ...], places: list[Pointer], items: _Items, grid: Grid, rows: Expr
) -> Expr:
    """Each row's key and number. Returns the bits that a key needs."""
    lanes = min(code.schedule.real_lanes, 8)
    whole = vector("int32", lanes)
    axes = [axis for axis, scale in enumerate(scales) if scale]
    lows, highs = ({a: code.register(filled(whole, way * FARTHEST_CELL)) for a in axes} for way in (1, -1))
    for top in code.range(rows, lanes):
        starts = [xyz.row(code, code.let(smaller(top + lane, rows - 1))) for lane in range(lanes)]
        for axis in axes:
            x = code.let(join([code.load("float32", start + 4 * axis) for start in starts]))
            x, limit = code.let(fence(x * like(x, scales[axis]))), like(x, FARTHEST_CELL)
            # Written so that NaN too becomes a cell.
            x = code.let(tirx.Select(x > like(x, -FARTHEST_CELL), x, like(x, -FARTHEST_CELL)))
            place = code.let(cast("int32", rounded_down(code, code.let(tirx.Select(x < limit, x, limit)), 23)))
            code.store(places[axis] + 4 * top, place)
            lows[axis].update(tirx.Min, place)
            highs[axis].update(tirx.Max, place)
    least = {axis: code.reduce_lanes(tirx.Min, lows[axis].get()) for axis in axes}
    strides = [filled("int64", 1)]
    for axis in (2, 1, 0):
        span = code.reduce_lanes(tirx.Max, highs[axis].get()) - least[axis] if axis in axes else 0
        strides.insert(0, code.let(strides[0] * cast("int64", span + 2)))
    code.store(grid.header + 8, strides[1])
    code.store(grid.header + 16, strides[2])
    for top in code.range(rows, lanes):
        key = filled(vector("int64", lanes), 0)
        for axis in axes:
            steps = cast("uint32", code.load(whole, places[axis] + 4 * top) - splat(least[axis], lanes))
            key = key + cast("int64", steps) * splat(strides[axis + 1], lanes)
        code.store(items.keys + 8 * top, key)
        code.store(items.runs + 4 * top, lane_numbers(top, lanes))
    return code.let(64 - cast(code.index, intrinsic("int64", "ctlz", strides[0], tirx.const(False, "bool"))))


def _merge_runs(code: Builder, keys: Pointer, starts: Pointer, rows: Expr) -> Expr:
    """Keep one key of each run, and note its first row. Returns the number of runs."""
    runs, previous = code.register(0), code.register(filled("int64", -1))
    for row in code.range(rows):
        key, run = code.load("int64", keys + 8 * row), runs.get()
        code.store(keys + 8 * run, key)
        code.store_index(starts, run, row)
        runs.add(cast(code.index, tirx.NE(key, previous.get())))
        previous.set(key)
    code.store_index(starts, runs.get(), rows)
    return runs.get()


def _sorted(code: Builder, first: _Items, second: _Items, count: Expr, key_bits: Expr) -> tuple[_Items, _Items]:
    """The items in order, and the other buffer."""
    lanes, counters = code.schedule.real_lanes, code.take_scratch(4 << _DIGIT_BITS)
    passes = code.let(ceil_div(key_bits, _DIGIT_BITS))
    digit_bits = code.let(ceil_div(key_bits, passes))
    digits, gap = code.let(code.expression(1) << digit_bits), code.let(second.keys.offset - first.keys.offset)

    def buffer(number: Expr) -> _Items:
        offset = code.let((number & 1) * gap)
        return _Items(first.keys + offset, first.runs + offset)

    for number in code.range(passes):
        source, target, shift = buffer(number), buffer(number + 1), code.let(cast("int64", number * digit_bits))

        def counted(source: _Items = source, shift: Expr = shift) -> Iterator[tuple[Expr, Expr, Expr]]:
            """A loop over the items, each with its key and with its digit's counter before that goes up."""
            for item in code.range(count):
                key = code.load("int64", source.keys + 8 * item)
                digit = code.let(cast(code.index, key >> shift) & (digits - 1))
                before = code.load_index(counters, digit)
                code.store_index(counters, digit, before + 1)
                yield item, key, before

        for digit in code.range(digits, lanes):
            code.store(counters + 4 * digit, filled(vector("int32", lanes), 0))
        for _ in counted():
            pass
        total = code.register(0)
        for digit in code.range(digits):
            found = code.load_index(counters, digit)
            code.store_index(counters, digit, total.get())
            total.add(found)
        for item, key, place in counted():
            code.store(target.keys + 8 * place, key)
            code.store(target.runs + 4 * place, code.load("int32", source.runs + 4 * item))
    return buffer(passes), buffer(passes + 1)


def _write_cells(code: Builder, items: _Items, run_starts: Pointer, run_cells: Pointer, grid: Grid, runs: Expr) -> None:
    """A run is written as whole vectors, and the next one overwrites what went too far."""

    def extent(run: Expr) -> tuple[Expr, Expr]:
        start = code.load_index(run_starts, run)
        return start, code.let(code.load_index(run_starts, run + 1) - start)

    cells, written, previous = code.register(0), code.register(0), code.register(filled("int64", -1))
    code.store_index(grid.starts, 0, 0)
    for item in code.range(runs):
        key, run = code.load("int64", items.keys + 8 * item), code.load_index(items.runs, item)
        cells.add(cast(code.index, tirx.NE(key, previous.get())))
        previous.set(key)
        cell, position, (start, length) = cells.get() - 1, written.get(), extent(run)
        code.store(grid.keys + 8 * cell, key)
        code.store_index(run_cells, run, cell)
        for done in code.range(length, _RUN_LANES):
            code.store(grid.members + 4 * (position + done), lane_numbers(start + done, _RUN_LANES))
        written.add(length)
        code.store_index(grid.starts, cell + 1, written.get())
    code.store(grid.header, cast("int64", cells.get()))
    code.store(grid.keys + 8 * cells.get(), filled(vector("int64", _WINDOW), _LARGEST_KEY))
    for run in code.range(runs):
        cell, (start, length) = splat(code.load("int32", run_cells + 4 * run), _RUN_LANES), extent(run)
        for done in code.range(length, _RUN_LANES):
            code.store(grid.cells + 4 * (start + done), cell)


def grid_neighbours(code: Builder, grid: Grid, output: Table, first: Expr, rows: Expr) -> None:
    """The occupied cells of STENCIL around each of some cells, padded with the cell itself.

    The keys of the cells beside a cell rise with its own, so a cursor for each column only ever moves forward.
    """
    lists, keys = code.take_scratch(_LISTS_AT_ONCE * _LIST_BYTES), vector("int64", _WINDOW)
    along_x, along_y = code.load("int64", grid.header + 8), code.load("int64", grid.header + 16)
    steps = [code.let(along_x * x + along_y * y) for x, y in COLUMNS[1:]]
    leading = code.load("int64", grid.keys + 8 * first)
    cursors = [code.register(_first_at_least(code, grid, code.let(leading + step - 1))) for step in steps]

    def advance(cursor: Register, lowest: Expr) -> tuple[Expr, Expr]:
        """Pass the window's keys below a column. Returns how many are below its end, and how many lie in it."""
        window = code.load(keys, grid.keys + 8 * cursor.get())
        masks = (code.schedule.pack(code, [window < splat(bound, _WINDOW)]) for bound in (lowest, lowest + 3))
        passed, reached = (code.let(cast(code.index, popcount(cast("uint32", mask)))) for mask in masks)
        cursor.add(passed)
        return reached, reached - passed

    for top in code.range(rows, _LISTS_AT_ONCE):
        length = code.let(smaller(rows - top, _LISTS_AT_ONCE))
        for row in code.range(length):
            cell, found = code.let(first + top + row), lists + row * _LIST_BYTES
            key, listed = code.load("int64", grid.keys + 8 * cell), code.expression(1)
            code.store_index(found, 0, cell)
            for other, step in ((tirx.max(cell - 1, 0), -1), (cell + 1, 1)):
                code.store_index(found, listed, other)
                is_there = tirx.EQ(code.load("int64", grid.keys + 8 * other), key + step)
                listed = code.let(listed + cast(code.index, is_there))
            for step, cursor in zip(steps, cursors, strict=True):
                lowest = code.let(key + step - 1)
                reached, inside = map(code.register, advance(cursor, lowest))
                with code.repeat_while(tirx.EQ(reached.live(), code.expression(_WINDOW))):
                    for register, value in zip((reached, inside), advance(cursor, lowest), strict=True):
                        register.set(value)
                code.store(found + 4 * listed, lane_numbers(cursor.get(), 4))
                listed = code.let(listed + inside.get())
            for place in range(0, min(output.channels, len(STENCIL)), _RUN_LANES):
                code.store(found + 4 * (listed + place), splat(cast("int32", cell), _RUN_LANES))
        # Copied later, since a load that spans several fresh stores has to wait for them.
        for row in code.range(length):
            for place, lanes in exact_vectors(code, output.channels):
                entries = code.load(vector("int32", lanes), lists + (row * _LIST_BYTES + 4 * place))
                code.store(output.row(code, top + row) + 4 * place, entries)


def _first_at_least(code: Builder, grid: Grid, key: Expr) -> Expr:
    low, length = code.register(0), code.register(grid.count(code) + 1)
    with code.repeat_while(length.live() > 1):
        half = code.let(length.get() >> 1)
        is_below = code.load("int64", grid.keys + 8 * (low.get() + half - 1)) < key
        low.add(half * cast(code.index, is_below))
        length.set(length.get() - half)
    return low.get()
