"""The inner loop that a schedule chooses for a 1-bit product."""

from collections.abc import Sequence

from poem_kernels.layouts import Table
from poem_kernels.products.four_russians import MOST_INPUTS, TableCounter
from poem_kernels.products.mismatches import Counter, LookupCounter, PopcountCounter
from poem_kernels.products.pairs import PairCounter
from poem_kernels.schedules import Schedule
from poem_kernels.schedules.tiling import BitTile

# With one row, preparing the lanes would cost more than it saves.
SINGLE_ROW = BitTile("popcount", rows=1, vectors=4)


def counter_for(schedule: Schedule, parts: Sequence[Table], rows: int) -> Counter:
    tables = schedule.tabulation
    if tables and rows >= tables.least_rows and sum(part.channels for part in parts) <= MOST_INPUTS:
        return TableCounter(1, tables.vectors, tables.words, tables.key_bits)
    return counter_of(SINGLE_ROW if rows == 1 else schedule.bit_tile)


def counter_of(tile: BitTile) -> Counter:
    if tile.method == "lookup":
        return LookupCounter(tile.rows, tile.vectors, tile.instruction)
    return (PairCounter if tile.method == "pairs" else PopcountCounter)(tile.rows, tile.vectors)
