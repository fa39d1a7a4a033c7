"""Counting the mismatches of two bytes with one popcount, after Winograd's way to halve an inner product.

For a lane's bits x, y and a row's bits v, w, let p = x xor y and q = v xor w. Then

    (x xor v) + (y xor w) = 2 f + p - q,  where f = (not p) if x xor w else q.

The sums of p and of q are made once for each lane and each row. That leaves xor, select, popcount and add for two
bytes, where counting each takes six instructions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from poem_kernels.builder import Builder, Pointer
from poem_kernels.layouts import Panels, Table, packed_bytes
from poem_kernels.products.mismatches import STAGING_BYTES, Lanes, PopcountCounter, Tile, staged_width
from poem_kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    filled,
    join,
    like,
    pick,
    popcount,
    reinterpret,
    round_up,
    splat,
    vector,
)

STAGED_PAIRS = STAGING_BYTES // 2


@dataclass(frozen=True)
class PairCounter(PopcountCounter):
    """Staged rows are minus each row's sum of q, then q and w by pair and by row. Lanes begin with the sum of p."""

    def staged_bytes(self, inputs: int) -> int:
        return self.rows * (STAGING_BYTES + round_up(inputs, STAGING_BYTES))

    def stage(self, code: Builder, parts: Sequence[Table], rows: Sequence[Expr], staged: Pointer) -> None:
        inputs, lanes = packed_bytes(parts), self.rows * STAGED_PAIRS
        if len(parts) == 1:
            starts = [parts[0].row(code, row) for row in rows]
        else:
            joined = code.take_scratch(super().staged_bytes(inputs))
            super().stage(code, parts, rows, joined)
            starts = [joined + row * staged_width(inputs) for row in range(self.rows)]
        words = vector("int64", 2 * self.rows)
        halves = code.register(filled(words, 0))
        for first, length in code.chunks(inputs, STAGING_BYTES):
            present = join([cast("uint8", 255 * (byte < length)) for byte in range(STAGING_BYTES)])
            loaded = join([code.load(vector("uint8", STAGING_BYTES), start + first) & present for start in starts])
            pairs = code.let(reinterpret(vector("uint16", lanes), loaded))
            pairs = code.let(pairs ^ pairs >> like(pairs, 8))
            halves.add(popcount(reinterpret(words, pairs & like(pairs, 255))))
            by_pair = pick([pairs], [lane % self.rows * STAGED_PAIRS + lane // self.rows for lane in range(lanes)])
            code.store(staged + (STAGING_BYTES + first) * self.rows, by_pair)
        sums = halves.get()
        code.store(staged, like(sums, 0) - sums - pick([sums], [lane ^ 1 for lane in range(2 * self.rows)]))

    def prepare(self, code: Builder, panels: Panels, first: Expr, vectors: int, inputs: int, element: str) -> Lanes:
        size, dtype = code.schedule.vector_bytes, code.schedule.bytes
        stride = 2 * size * vectors
        memory = code.take_scratch(stride * (1 + ceil_div(inputs, 2)))
        starts = [memory + 2 * size * number for number in range(vectors)]
        totals = [code.register(filled(vector(element, size), 0)) for _ in starts]
        for byte, length in code.chunks(inputs, 2):
            for number, (start, total) in enumerate(zip(starts, totals, strict=True)):
                source = panels.at(first, number * size) + byte * panels.input_stride
                x = code.load(dtype, source)
                p = code.let(x ^ code.load(dtype, source + panels.input_stride)) if length == 2 else x
                code.store(start + (stride + byte * (stride // 2)), x)
                code.store(start + (stride + size + byte * (stride // 2)), ~p)
                total.add(cast(element, popcount(p)))
        for start, total in zip(starts, totals, strict=True):
            code.store(start, total.get())
        return starts, stride

    def count(self, code: Builder, staged: Pointer, lanes: Lanes, inputs: int, element: str) -> Tile:
        size = code.schedule.vector_bytes
        halves = self.count_steps(code, staged + self.rows * STAGING_BYTES, lanes, ceil_div(inputs, 2), 0, element)
        of_lanes = [code.load(vector(element, size), start) for start in lanes[0]]
        tile = []
        for row, counts in enumerate(halves):
            of_row = code.let(splat(code.load(element, staged + row * STAGING_BYTES), size))
            tile.append([code.let(half + half + own + of_row) for half, own in zip(counts, of_lanes, strict=True)])
        return tile

    def counted_bits(self, code: Builder, staged: Pointer, lanes: Lanes, step: Expr, width: int) -> Tile:
        (starts, stride), size = lanes, code.schedule.vector_bytes
        columns = [
            [code.load(code.schedule.bytes, start + ((1 + step) * stride + half)) for half in (0, size)]
            for start in starts
        ]
        pairs = [staged + 2 * (step * self.rows + row) for row in range(self.rows)]
        rows = [[code.let(splat(code.load("uint8", pair + half), size)) for half in range(2)] for pair in pairs]
        return [[_select(code.let(x ^ w), not_p, q) for x, not_p in columns] for q, w in rows]


def _select(mask: Expr, where_set: Expr, where_clear: Expr) -> Expr:
    """One vpternlog, or one bsl."""
    return mask & where_set | ~mask & where_clear
