"""A pooled product in which the weights are the rows, so that dropping a channel is dropping an entry of a list."""

from dataclasses import replace

from tvm import tirx

from poem_kernels.builder import CACHE_LINE, Builder
from poem_kernels.layouts import ELEMENT_BYTES, Panels, Table
from poem_kernels.movement import transpose_bytes
from poem_kernels.products.counters import counter_for
from poem_kernels.products.mismatches import Minima, Product
from poem_kernels.vectors import Expr, cast, filled, fold, intrinsic, lane_numbers, round_up, smaller


def state_bytes(channels: int) -> int:
    return 4 * channels + CACHE_LINE


def begin(code: Builder, minima: Minima) -> None:
    schedule, output = code.schedule, minima.output
    for channel in code.range(output.channels, schedule.real_lanes):
        code.store(minima.unfinished + channel * 4, lane_numbers(channel, schedule.real_lanes))
    for byte in code.range(output.channels * ELEMENT_BYTES[output.element], schedule.vector_bytes):
        code.store(output.start + byte, filled(schedule.bytes, 255))


def take_rows(code: Builder, minima: Minima, waiting: Table, count: Expr, earlier: Expr, later: Expr) -> Expr:
    """Take whole blocks of the waiting rows, or all of them at the end of the slice. Return how many."""
    size = code.schedule.vector_bytes
    counter = counter_for(code.schedule, [minima.weights], minima.output.channels)
    vectors = min(counter.vectors, code.schedule.tiling.block_points // size)
    block = vectors * size
    taken = code.let(tirx.Select(later == 0, count, count - tirx.truncmod(count, block)))
    for first in code.range(taken, block):
        rows = code.let(smaller(taken - first, block))
        for width, suits in ((vectors, rows > block // 2), (vectors // 2, rows <= block // 2)):
            with code.when(suits):
                code.call(compare_block, minima, waiting.from_row(first), rows, width)
    return taken


def compare_block(code: Builder, minima: Minima, waiting: Table, count: Expr, vectors: int) -> None:
    """Compare some rows with every unfinished channel, and strike off the channels that finish."""
    output, element = minima.output, minima.output.element
    inputs, points = waiting.channels // 8, vectors * code.schedule.vector_bytes
    block = Panels.of(code.take_scratch(inputs * round_up(points, CACHE_LINE)), inputs)
    transpose_bytes(code, waiting, count, block, points)

    unfinished, kept = code.load_index(minima.length), code.register(0)
    rows = [minima.weights._replace(chosen=minima.unfinished)]
    counter = replace(counter_for(code.schedule, rows, output.channels), vectors=vectors)
    for top, _, tile in counter.tiles(code, Product(rows, unfinished, output.channels, block, points, element)):
        # The last tile is filled up with the last channel, which is counted again, but not kept again.
        places = [top, *(smaller(top + row, unfinished - 1) for row in range(1, len(tile)))]
        channels = [code.load_index(minima.unfinished, place) for place in places]
        for row, (channel, counts) in enumerate(zip(channels, tile, strict=True)):
            offset = channel * ELEMENT_BYTES[element]
            floor, so_far = code.load(element, minima.floors + offset), code.load(element, output.start + offset)
            least = code.let(intrinsic(element, "vector.reduce.umin", fold(tirx.Min, counts)))
            code.store(output.start + offset, tirx.Max(tirx.Min(least, so_far), floor))
            code.store_index(minima.unfinished, kept.get(), channel)
            kept.add(cast(code.index, tirx.And(least > floor, top + row < unfinished) if row else least > floor))
    code.store_index(minima.length, 0, kept.get())
