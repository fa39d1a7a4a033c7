"""A 1-bit product fused with its max-pool over the cloud: the least mismatch count of each channel.

Two exact shortcuts skip most of the work. A minimum ignores repeats, so a row whose bits were seen before is dropped.
And a channel whose count has reached its *floor*, below which nothing downstream changes, needs no more rows. To make
dropping a channel free, the operands swap roles here: points lie in the lanes and the weights are the rows.
"""

from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from poem_compile.kernels.builder import CACHE_LINE, Builder, Pointer
from poem_compile.kernels.mismatches import Product
from poem_compile.kernels.repeats import Cache, copy_words
from poem_compile.kernels.tables import BITS, ELEMENT_BYTES, Panels, Table, packed_bytes, row_bytes
from poem_compile.kernels.vectors import (
    Expr,
    cast,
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
    counter = schedule.counter_for([weights], output.channels)
    vectors = min(counter.vectors, MOST_BLOCK_POINTS // schedule.vector_bytes)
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
    element = output.element
    inputs, points = waiting.channels // 8, vectors * code.schedule.vector_bytes
    block = Panels.of(code.take_scratch(inputs * round_up(points, CACHE_LINE)), inputs)
    for point in code.range(points, 16):
        for first, length in code.chunks(inputs, 16):
            square = [
                code.load("uint8x16", waiting.row(code, smaller(point + n, count - 1)) + first) for n in range(16)
            ]
            for byte, lanes in enumerate(code.transposed(square)[:length]):
                code.store(block.at(point) + (first + byte) * CACHE_LINE, lanes)

    unfinished, kept = code.load_index(state.counts, 0), code.register(0)
    rows = [weights._replace(chosen=state.unfinished)]
    counter = replace(code.schedule.counter_for(rows, output.channels), vectors=vectors)
    for top, _, tile in counter.tiles(code, Product(rows, unfinished, output.channels, block, points, element)):
        # The last tile is filled up with the last channel, which is counted again, but not kept again.
        places = [top, *(smaller(top + row, unfinished - 1) for row in range(1, len(tile)))]
        channels = [code.load_index(state.unfinished, place) for place in places]
        for row, (channel, counts) in enumerate(zip(channels, tile, strict=True)):
            offset = channel * ELEMENT_BYTES[element]
            floor, so_far = code.load(element, floors + offset), code.load(element, output.start + offset)
            least = code.let(intrinsic(element, "vector.reduce.umin", fold(tirx.Min, counts)))
            code.store(output.start + offset, tirx.Max(tirx.Min(least, so_far), floor))
            code.store_index(state.unfinished, kept.get(), channel)
            kept.add(cast(code.index, tirx.And(least > floor, top + row < unfinished) if row else least > floor))
    code.store_index(state.counts, 0, kept.get())
