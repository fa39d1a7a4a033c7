"""Recognising rows of bits that came before, in a direct-mapped cache. A collision only costs a repeat."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.layouts import Table
from poem_kernels.vectors import Expr, cast, ceil_div, filled, fold, like, vector

SLOT_BITS = 12
# Odd, with well-mixed bits (the golden ratio's), so that a product's high bits depend on every bit below.
HASH_FACTOR = 0x1E3779B97F4A7C15


class Cache(NamedTuple):
    numbers: Pointer  # int32 for each slot: how many new rows came before its row, or -1
    words: Pointer

    @staticmethod
    def sizes(row_bytes: int) -> list[int]:
        return [4 << SLOT_BITS, row_bytes << SLOT_BITS]

    def clear(self, code: Builder) -> None:
        lanes = code.schedule.real_lanes
        for slot in code.range(1 << SLOT_BITS, lanes):
            code.store(self.numbers + slot * 4, filled(vector("int32", lanes), -1))

    def enter(self, code: Builder, words: Sequence[Expr], next_number: Expr) -> tuple[Expr, Expr]:
        """Look a row up and store it, without a branch. Return 1 if it is new or else 0, and its number."""
        mixed = words[0] * like(words[0], HASH_FACTOR)
        for word in words[1:]:
            mixed = (mixed ^ word) * like(word, HASH_FACTOR)
        slot = code.let(cast(code.index, mixed >> like(mixed, 64 - SLOT_BITS)))
        entry, number = self.words + slot * (8 * len(words)), code.load("int32", self.numbers + slot * 4)
        changes = [word ^ code.load("uint64", entry + 8 * position) for position, word in enumerate(words)]
        difference = fold(tirx.BitwiseOr, [*changes, cast("uint64", number < 0)])
        is_new = code.let(cast("int32", tirx.NE(difference, filled("uint64", 0))))
        number = code.let(number + ((cast("int32", next_number) - number) & -is_new))
        for position, word in enumerate(words):
            code.store(entry + 8 * position, word)
        code.store(self.numbers + slot * 4, number)
        return cast(code.index, is_new), number


class Memo(NamedTuple):
    """What an edge loop keeps in order to compute each distinct row of bits once."""

    counts: Pointer  # int32: results kept before this run of edges, and new rows in it
    numbers: Pointer  # int32 for each edge of the run: which result is its own
    slots: Pointer  # int32 for each new row: its row in the whole tensor of edges
    cache: Cache


def copy_words(code: Builder, parts: Sequence[Table], row: Expr, target: Pointer) -> list[Expr]:
    """Join a row's parts at `target`, and return its words with the bytes past each part cleared."""
    words = []
    for part in parts:
        start, length = part.row(code, row), ceil_div(part.channels, 8)
        for byte in range(0, length, 8):
            word = code.load("uint64", start + byte)
            if length - byte < 8:
                word = code.let(word & like(word, (1 << 8 * (length - byte)) - 1))
            code.store(target + byte, word)
            words.append(word)
        target += length
    return words


def distinct_rows(
    code: Builder, bits: Table, slots: Pointer, memo: Memo, output: Table, rows: Expr, earlier: Expr
) -> None:
    """Copy the rows that have no result yet. With no `earlier` rows, the memo holds nothing."""
    kept = code.register(code.load_index(memo.counts, 0) + code.load_index(memo.counts, 1))
    with code.when(tirx.Or(earlier == 0, kept.get() + rows > code.schedule.tiling.kept_results)):
        memo.cache.clear(code)
        kept.set(0)
    count = code.register(0)
    for row in code.range(rows):
        words = copy_words(code, [bits], row, output.row(code, count.get()))
        is_new, number = memo.cache.enter(code, words, kept.get() + count.get())
        code.store_index(memo.numbers, row, number)
        code.store_index(memo.slots, count.get(), code.load("int32", slots + row * 4))
        count.add(is_new)
    code.store_index(memo.counts, 0, kept.get())
    code.store_index(memo.counts, 1, count.get())
