"""A 1-bit product fused with its max-pool over the cloud: the least mismatch count of each channel.

Two exact shortcuts skip most of the work. A minimum ignores repeats, so a row whose bits were seen before is dropped.
And a channel whose count has reached its *floor*, below which nothing downstream changes, needs no more rows. Which
operand lies in the lanes depends on how cheaply the machine can drop a lane.
"""

from typing import NamedTuple

from poem_kernels.builder import Builder, Pointer
from poem_kernels.layouts import BITS, Table, count_element, packed_bytes, row_bytes
from poem_kernels.products import channels_in_lanes, points_in_lanes
from poem_kernels.products.mismatches import Minima
from poem_kernels.products.repeats import Cache, copy_words
from poem_kernels.schedules.tiling import Tiling
from poem_kernels.vectors import Expr, ceil_div

# The words of a row are unrolled, and rows wider than this hardly ever repeat.
MOST_INPUTS = 1024


class State(NamedTuple):
    """What one slice of the cloud carries from tile to tile."""

    counts: Pointer  # int32: unfinished channels, waiting rows
    unfinished: Pointer
    waiting: Pointer
    cache: Cache


def _joined_row_bytes(widths: list[int]) -> int:
    return sum(row_bytes(BITS, width) for width in widths)


def state_sizes(widths: list[int], channels: int, tiling: Tiling) -> list[int]:
    row, inputs = _joined_row_bytes(widths), sum(ceil_div(width, 8) for width in widths)
    unfinished = points_in_lanes.state_bytes(channels)
    if count_element(sum(widths)) == "uint8":
        unfinished = max(unfinished, channels_in_lanes.state_bytes(inputs, channels))
    most_kept = max(tiling.block_points, tiling.least_rows)
    return [8, unfinished, row * (most_kept + tiling.rows + 1), *Cache.sizes(row)]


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
    way = channels_in_lanes if channels_in_lanes.suits(code, output) else points_in_lanes
    minima = Minima(weights, floors, state.counts, state.unfinished, output)
    waiting = Table(state.waiting, _joined_row_bytes([part.channels for part in parts]), BITS, 8 * packed_bytes(parts))
    with code.when(earlier == 0):
        code.store_index(state.counts, 0, output.channels)
        code.store_index(state.counts, 1, 0)
        state.cache.clear(code)
        way.begin(code, minima)

    code.call(append_new_rows, parts, state.cache, waiting, state.counts + 4, rows)
    count = code.load_index(state.counts, 1)
    taken = way.take_rows(code, minima, waiting, count, earlier, later)
    with code.when(taken > 0):
        for row in code.range(count - taken):
            copy_words(code, [waiting], taken + row, waiting.row(code, row))
    code.store_index(state.counts, 1, count - taken)


def append_new_rows(
    code: Builder, parts: tuple[Table, ...], cache: Cache, waiting: Table, length: Pointer, rows: Expr
) -> None:
    count = code.register(code.load_index(length))
    for row in code.range(rows):
        words = copy_words(code, parts, row, waiting.row(code, count.get()))
        count.add(cache.enter(code, words, 0)[0])
    code.store_index(length, 0, count.get())
