"""Turning a cloud on its side, so that a search has a different point in each lane."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from tvm import tirx

from poem_kernels.builder import CACHE_LINE, Builder, Pointer, Register
from poem_kernels.layouts import BITS, LANE_GRANULE, Panels, Table
from poem_kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    compress,
    filled,
    floor_div,
    lane_numbers,
    like,
    lowest_set_bit,
    multiply_add,
    pick,
    popcount,
    round_up,
    rounded_product,
    smaller,
    splat,
)

# Up to this many channels, distances are sums of squared differences, exactly as the PyTorch operators define them.
EXACT_DISTANCE_CHANNELS = 4
# Points for each word of a search's mask.
SCAN_POINTS = 64
APPEND_BATCH = 4


class Columns(NamedTuple):
    """Panels whose lanes are points, filled up with copies of the last. Wide reals end with their squared length."""

    start: Pointer
    element: str
    channels: int
    count: Expr

    @property
    def panels(self) -> Panels:
        return Panels.of(self.start, column_inputs(self.element, self.channels))

    def channel(self, code: Builder, first: Expr, extra: int, channel: int) -> Expr:
        """A vector of one real channel, from point `first + extra`."""
        return code.load(code.schedule.reals, self.panels.at(first * 4, extra * 4) + channel * CACHE_LINE)

    def point(self, code: Builder, index: Expr) -> list[Expr]:
        return [code.load("float32", self.panels.at(index * 4) + axis * CACHE_LINE) for axis in range(self.channels)]

    def squared_distances(self, code: Builder, first: Expr, points: int, centre: Sequence[Expr]) -> list[Expr]:
        """Vectors of distances from the centre to `points` points, rounded after every step."""
        lanes = code.schedule.real_lanes
        return [
            sum_of_squares(code, [self.channel(code, first, extra, a) - splat(c, lanes) for a, c in enumerate(centre)])
            for extra in range(0, points, lanes)
        ]


def sum_of_squares(code: Builder, offsets: Sequence[Expr]) -> Expr:
    squares = [rounded_product(offset, offset) for offset in map(code.let, offsets)]
    return code.let(sum(squares[1:], squares[0]))


def column_inputs(element: str, channels: int) -> int:
    if element == BITS:
        return ceil_div(channels, 8)
    return channels + (channels > EXACT_DISTANCE_CHANNELS)


def column_bytes_per_point(element: str, channels: int) -> int:
    return column_inputs(element, channels) * (1 if element == BITS else 4)


def write_columns(code: Builder, source: Table, columns: Columns, first: Expr, rows: Expr) -> None:
    """Write rows as the points from `first` on. Whoever writes the last point also fills up the panels."""
    length = code.register(rows)
    with code.when(code.expression(first + rows) == code.expression(columns.count)):
        length.set(round_up(columns.count, LANE_GRANULE) - first)
    done = _transpose_dense(code, source, columns, first, rows) if _is_dense_and_narrow(source) else 0
    for later in code.range(length.get() - done):
        row = code.let(done + later)
        start = source.row(code, smaller(row, rows - 1))
        if source.element == BITS:
            target = columns.panels.at(first + row)
            for byte in code.range(ceil_div(source.channels, 8)):
                code.store(target + byte * CACHE_LINE, code.load("uint8", start + byte))
            continue
        target = columns.panels.at((first + row) * 4)
        square = code.register(filled("float32", 0))
        for channel in code.range(source.channels):
            value = code.load("float32", start + channel * 4)
            code.store(target + channel * CACHE_LINE, value)
            square.set(multiply_add(value, value, square.live()))
        if source.channels > EXACT_DISTANCE_CHANNELS:
            code.store(target + source.channels * CACHE_LINE, square.get())


def _is_dense_and_narrow(source: Table) -> bool:
    narrow = source.element != BITS and source.channels <= EXACT_DISTANCE_CHANNELS
    return narrow and source.chosen is None and source.stride == 4 * source.channels


def _transpose_dense(code: Builder, source: Table, columns: Columns, first: Expr, rows: Expr) -> Expr:
    """Write whole vectors of rows, if the first starts one, and return how many rows that was."""
    lanes, channels = code.schedule.real_lanes, source.channels
    aligned = code.expression(first - floor_div(first, lanes) * lanes) == 0
    whole = code.let(tirx.Select(aligned, code.expression(floor_div(rows, lanes) * lanes), code.expression(0)))
    for row in code.range(whole, lanes):
        start = source.row(code, row)
        loaded = [code.load(code.schedule.reals, start + 4 * lanes * number) for number in range(channels)]
        for axis in range(channels):
            line = pick(loaded, range(axis, channels * lanes, channels))
            code.store(columns.panels.at((first + row) * 4) + axis * CACHE_LINE, line)
    return whole


def load_point(code: Builder, table: Table, row: Expr) -> list[Expr]:
    start = table.row(code, row)
    return [code.load("float32", start + axis * 4) for axis in range(table.channels)]


def true_lanes(code: Builder, masks: Sequence[Expr], first: Expr) -> Iterator[Expr]:
    """A loop over `first` plus the number of each true lane."""
    word = code.register(code.schedule.pack(code, masks))
    with code.repeat_while(word.live() != like(word.live(), 0)):
        yield _take_lowest(code, word, first)


def _take_lowest(code: Builder, word: Register, first: Expr) -> Expr:
    bits = word.get()
    word.set(bits & (bits - like(bits, 1)))
    return code.let(first + cast(code.index, lowest_set_bit(bits)))


def list_points_within(
    code: Builder, cloud: Columns, centre: Sequence[Expr], squared_radius: float, hits: Pointer, enough: Expr
) -> Expr:
    """List the points in a ball, in order, and count them. The scan may stop once it has `enough`."""
    limit = filled(code.schedule.reals, squared_radius)
    found, block = code.register(0), code.register(0)
    with code.repeat_while(tirx.And(found.live() < enough, block.live() * SCAN_POINTS < cloud.count)):
        first = block.get() * SCAN_POINTS
        inside = [distance <= limit for distance in cloud.squared_distances(code, first, SCAN_POINTS, centre)]
        append_true_lanes(code, inside, first, cloud.count, hits, found)
        block.add(1)
    return found.get()


def append_true_lanes(
    code: Builder, masks: Sequence[Expr], first: Expr, count: Expr, points: Pointer, length: Register
) -> None:
    """Append to an int32 list `first` plus the number of each true lane, in order, if that is below `count`.

    Entries are written in batches whether they exist or not, since a branch for each would be mispredicted.
    The list needs room for SCAN_POINTS more.
    """
    word = code.schedule.pack(code, masks)
    spare = cast("uint64", SCAN_POINTS - code.expression(smaller(count - first, SCAN_POINTS)))
    chosen = code.let((word << spare) >> spare)
    found, target = code.let(cast(code.index, popcount(chosen))), points + length.get() * 4
    length.add(found)
    if code.schedule.compresses_bytes:
        numbers = code.let(compress(cast("uint8", lane_numbers(0, SCAN_POINTS)), chosen))
        size = code.schedule.real_lanes
        for at in range(0, SCAN_POINTS, size):
            with code.when(found > at) if at else nullcontext():
                own = cast("int32", pick([numbers], range(at, at + size)))
                code.store(target + at * 4, own + splat(cast("int32", first), size))
        return
    left, end = code.register(chosen), code.register(target.offset)

    def write_batch() -> None:
        for entry in range(APPEND_BATCH):
            code.store_index(Pointer(points.base, end.get()), entry, _take_lowest(code, left, first))
        end.add(4 * APPEND_BATCH)

    write_batch()
    with code.repeat_while(left.live() != filled("uint64", 0)):
        write_batch()
