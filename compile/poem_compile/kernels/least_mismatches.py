"""A 1-bit product fused with its max-pool over the cloud: the least mismatch count of each channel.

Two exact shortcuts skip most of the work. A minimum ignores repeats, so a row whose bits were seen before is dropped.
And a channel whose count has reached its *floor*, below which nothing downstream changes, needs no more rows. To make
dropping a channel free, the operands swap roles here: points lie in the lanes and the weights are the rows.
"""

from typing import NamedTuple

from tvm import tirx

from poem_compile.kernels.builder import CACHE_LINE, Builder, Pointer
from poem_compile.kernels.repeats import Cache, copy_words
from poem_compile.kernels.tables import BITS, ELEMENT_BYTES, TILE_ROWS, Panels, Table, packed_bytes, row_bytes
from poem_compile.kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    filled,
    fold,
    intrinsic,
    lane_numbers,
    round_up,
    smaller,
)

# The words of a row are unrolled, and rows wider than this hardly ever repeat.
MOST_INPUTS = 1024
# A channel finishes only at the end of a block, so a wider block does more work that is not needed.
MOST_BLOCK_POINTS = 128


class State(NamedTuple):
    """What one slice of the cloud carries from tile to tile."""

    counts: Pointer  # int32: unfinished channels, waiting rows
    unfinished: Pointer
    waiting: Pointer
    cache: Cache


def _joined_row_bytes(widths: list[int]) -> int:
    return sum(row_bytes(BITS, width) for width in widths)


def state_sizes(widths: list[int], channels: int) -> list[int]:
    row = _joined_row_bytes(widths)
    return [8, 4 * channels + CACHE_LINE, row * (MOST_BLOCK_POINTS + 1), *Cache.sizes(row)]


def least_mismatches(
    code: Builder,
    parts: tuple[Table, ...],
    weights: Table,
    floors: Pointer,
    state: State,
    output: Table,
    rows: Expr,
    earlier: Expr,
    later: Expr,
) -> None:
    """Take in a tile of a slice that has `earlier` rows before it and `later` after. Counts stop at their floors."""
    schedule = code.schedule
    vectors = min(schedule.counter.vectors, MOST_BLOCK_POINTS // schedule.vector_bytes)
    block = vectors * schedule.vector_bytes
    stride = _joined_row_bytes([part.channels for part in parts])
    waiting = Table(state.waiting, stride, weights.element, 8 * packed_bytes(parts))
    with code.when(earlier == 0):
        _reset(code, state, output)

    count = code.register(code.load_index(state.counts, 1))
    for row in code.range(rows):
        words = copy_words(code, parts, row, waiting.row(code, count.get()))
        count.add(state.cache.enter(code, words, 0)[0])
        with code.when(count.get() == block):
            code.call(compare_block, waiting, count.get(), vectors, weights, floors, state, output)
            count.set(0)
    code.store_index(state.counts, 1, count.get())

    for width, above in ((vectors, block // 2), (vectors // 2, 0)):
        with code.when(tirx.all(later == 0, count.get() > above, count.get() <= width * schedule.vector_bytes)):
            code.call(compare_block, waiting, count.get(), width, weights, floors, state, output)


def _reset(code: Builder, state: State, output: Table) -> None:
    schedule = code.schedule
    code.store_index(state.counts, 0, output.channels)
    code.store_index(state.counts, 1, 0)
    for channel in code.range(output.channels, schedule.real_lanes):
        code.store(state.unfinished + channel * 4, lane_numbers(channel, schedule.real_lanes))
    for byte in code.range(output.channels * ELEMENT_BYTES[output.element], schedule.vector_bytes):
        code.store(output.start + byte, filled(schedule.bytes, 255))
    state.cache.clear(code)


def compare_block(
    code: Builder,
    waiting: Table,
    count: Expr,
    vectors: int,
    weights: Table,
    floors: Pointer,
    state: State,
    output: Table,
) -> None:
    """Compare the waiting rows with every unfinished channel, and strike off the channels that finish."""
    counter, element = code.schedule.counter, output.element
    inputs, points = waiting.channels // 8, vectors * code.schedule.vector_bytes
    block = Panels.of(code.take_scratch(inputs * round_up(points, CACHE_LINE)), inputs)
    for point in code.range(points):
        source, target = waiting.row(code, smaller(point, count - 1)), block.at(point)
        for first, length in code.chunks(inputs, 16):
            for byte in range(length):
                code.store(target + (first + byte) * CACHE_LINE, code.load("uint8", source + (first + byte)))
    lanes = counter.prepare(code, block, 0, vectors, inputs)

    group_bytes = counter.staged_bytes(inputs)
    staged = code.take_scratch(TILE_ROWS // counter.rows * group_bytes)
    unfinished, kept = code.load_index(state.counts, 0), code.register(0)
    # The last group is filled up with the last channel. Its extra entries are counted again, but not kept.
    last = code.load("int32", state.unfinished + tirx.max(unfinished - 1, 0) * 4)
    for extra in range(counter.rows):
        code.store_index(state.unfinished, unfinished + extra, last)
    for top in code.range(unfinished, TILE_ROWS):
        groups = code.let(ceil_div(smaller(unfinished - top, TILE_ROWS), counter.rows))
        for group in code.range(groups):
            places = [top + group * counter.rows + row for row in range(counter.rows)]
            counter.stage(code, [weights._replace(chosen=state.unfinished)], places, staged + group * group_bytes)
        for group in code.range(groups):
            for row, counts in enumerate(counter.count(code, staged + group * group_bytes, lanes, inputs, element)):
                place = top + group * counter.rows + row
                channel = code.load_index(state.unfinished, place)
                offset = channel * ELEMENT_BYTES[element]
                floor = code.load(element, floors + offset)
                least = code.let(intrinsic(element, "vector.reduce.umin", fold(tirx.Min, counts)))
                so_far = code.load(element, output.start + offset)
                code.store(output.start + offset, tirx.Max(tirx.Min(least, so_far), floor))
                code.store_index(state.unfinished, kept.get(), channel)
                kept.add(cast(code.index, tirx.And(least > floor, place < unfinished)))
    code.store_index(state.counts, 0, kept.get())
