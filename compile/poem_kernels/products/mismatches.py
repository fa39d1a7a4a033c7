"""The inner loop of every 1-bit product: Hamming distances between a few rows and a few vectors of byte lanes.

Each lane is a different channel (or point), so a count never has to be summed across lanes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from poem_kernels.builder import Builder, Pointer, Register
from poem_kernels.layouts import Panels, Table, packed_bytes
from poem_kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    filled,
    intrinsic,
    join,
    like,
    popcount,
    reinterpret,
    round_up,
    smaller,
    splat,
    vector,
)

STAGING_BYTES = 16
# 30 bytes can mismatch in at most 240 places, which a byte lane holds.
BYTES_PER_WIDENING = 30

Lanes = tuple[list[Pointer], int]  # where each vector's first input lies, and the stride between inputs
Tile = list[list[Expr]]  # [row][vector]


def lookup_tables() -> bytes:
    """The first constants of every program: table 16 b + a maps w to distance(a, w) + 16 distance(b, w)."""
    nibbles = np.arange(16, dtype=np.uint8)
    distance = np.unpackbits((nibbles[:, None] ^ nibbles)[..., None], axis=-1).sum(axis=-1)
    return (distance[None] + 16 * distance[:, None]).astype(np.uint8).tobytes()


class Product(NamedTuple):
    """Rows of bits, which come in parts, against `channels` lanes."""

    parts: Sequence[Table]
    rows: Expr
    most_rows: int
    lanes: Panels
    channels: Expr
    element: str  # of the counts


class Minima(NamedTuple):
    """Each channel's least count so far, which need not go below its floor."""

    weights: Table
    floors: Pointer
    length: Pointer  # int32: how many channels are unfinished
    unfinished: Pointer
    output: Table


@dataclass(frozen=True)
class Counter(ABC):
    rows: int
    vectors: int

    @abstractmethod
    def tiles(self, code: Builder, product: Product) -> Iterator[tuple[Expr, Expr, Tile]]:
        """A loop over register tiles: the first row, the first channel and the counts. The last row may repeat."""

    def strips(self, code: Builder, product: Product) -> Iterator[tuple[Expr, int]]:
        """A loop over the tiles' first channels, and their widths in vectors."""
        size = code.schedule.vector_bytes
        for first, vectors in code.chunks(ceil_div(product.channels, size), self.vectors):
            yield first * size, vectors


@dataclass(frozen=True)
class StagingCounter(Counter):
    """Rows are first *staged*: gathered, joined and put in the form that the loop reads."""

    def tiles(self, code: Builder, product: Product) -> Iterator[tuple[Expr, Expr, Tile]]:
        inputs = packed_bytes(product.parts)
        group_bytes = self.staged_bytes(inputs)
        staged = code.take_scratch(ceil_div(product.most_rows, self.rows) * group_bytes)
        groups = code.let(ceil_div(product.rows, self.rows))
        for group in code.range(groups):
            rows = [code.let(smaller(group * self.rows + row, product.rows - 1)) for row in range(self.rows)]
            self.stage(code, product.parts, rows, staged + group * group_bytes)
        for first, vectors in self.strips(code, product):
            lanes = self.prepare(code, product.lanes, first, vectors, inputs, product.element)
            for group in code.range(groups):
                yield (
                    group * self.rows,
                    first,
                    self.count(code, staged + group * group_bytes, lanes, inputs, product.element),
                )

    @abstractmethod
    def staged_bytes(self, inputs: int) -> int:
        """The size of a staged group of rows that have `inputs` bytes each."""

    @abstractmethod
    def _stage_bytes(self, code: Builder, rows: Sequence[Expr], staged: Pointer, position: Expr, inputs: int) -> None:
        """Stage a vector of each row."""

    @abstractmethod
    def prepare(self, code: Builder, panels: Panels, first: Expr, vectors: int, inputs: int, element: str) -> Lanes:
        """Do whatever work on the lanes from `first` on is the same for all rows."""

    @abstractmethod
    def _count_bytes(self, code: Builder, staged: Pointer, lanes: Lanes, first: Expr, length: int, inputs: int) -> Tile:
        """Count over some of the inputs, modulo 256."""

    def stage(self, code: Builder, parts: Sequence[Table], rows: Sequence[Expr], staged: Pointer) -> None:
        """Whole vectors are copied, so each part overwrites the excess of the one before."""
        position = 0
        for part in parts:
            starts = [part.row(code, row) for row in rows]
            length = ceil_div(part.channels, 8)
            for offset in code.range(length, STAGING_BYTES):
                loaded = [code.load(vector("uint8", STAGING_BYTES), start + offset) for start in starts]
                self._stage_bytes(code, loaded, staged, position + offset, staged_width(packed_bytes(parts)))
            position += length

    def count(self, code: Builder, staged: Pointer, lanes: Lanes, inputs: int, element: str) -> Tile:
        return self.count_steps(code, staged, lanes, inputs, staged_width(inputs), element)

    def count_steps(self, code: Builder, staged: Pointer, lanes: Lanes, steps: int, width: int, element: str) -> Tile:
        """A step adds at most 8 to a count."""
        if element == "uint8":
            return self._count_bytes(code, staged, lanes, 0, steps, width)
        sums = _zeros(code, self.rows, len(lanes[0]), element)
        for first, length in code.chunks(steps, ceil_div(steps, ceil_div(steps, BYTES_PER_WIDENING))):
            for totals, counts in zip(sums, self._count_bytes(code, staged, lanes, first, length, width), strict=True):
                for total, count in zip(totals, counts, strict=True):
                    total.add(cast(element, count))
        return _read(sums)


@dataclass(frozen=True)
class PopcountCounter(StagingCounter):
    """Broadcast a byte of the row, xor it with the lanes, and count the set bits."""

    def staged_bytes(self, inputs: int) -> int:
        return self.rows * staged_width(inputs)

    def _stage_bytes(self, code: Builder, rows: Sequence[Expr], staged: Pointer, position: Expr, inputs: int) -> None:
        for number, row in enumerate(rows):
            code.store(staged + (number * inputs + position), row)

    def prepare(self, code: Builder, panels: Panels, first: Expr, vectors: int, inputs: int, element: str) -> Lanes:
        return [panels.at(first, number * code.schedule.vector_bytes) for number in range(vectors)], panels.input_stride

    def counted_bits(self, code: Builder, staged: Pointer, lanes: Lanes, step: Expr, width: int) -> Tile:
        starts, stride = lanes
        columns = [code.load(code.schedule.bytes, start + step * stride) for start in starts]
        rows = [code.load("uint8", staged + (row * width + step)) for row in range(self.rows)]
        return [[column ^ splat(row, code.schedule.vector_bytes) for column in columns] for row in rows]

    def _count_bytes(self, code: Builder, staged: Pointer, lanes: Lanes, first: Expr, length: int, inputs: int) -> Tile:
        def mismatches(step: Expr) -> Tile:
            tile = self.counted_bits(code, staged, lanes, step, inputs)
            return [[popcount(bits) for bits in row] for row in tile]

        sums = [[code.register(count) for count in counts] for counts in mismatches(first)]
        for byte in code.range(length - 1):
            for totals, counts in zip(sums, mismatches(first + 1 + byte), strict=True):
                for total, count in zip(totals, counts, strict=True):
                    total.add(count)
        return _read(sums)


@dataclass(frozen=True)
class LookupCounter(StagingCounter):
    """One byte shuffle looks up the distances from a nibble in each lane to the nibbles of two rows at once.

    A staged pair of rows is a list of offsets into `lookup_tables`. A result holds the first row's distance in its low
    half and the second's in its high half. Three results add up without a carry, since 3 x 4 < 16.
    """

    instruction: str

    def staged_bytes(self, inputs: int) -> int:
        return self.rows * 2 * staged_width(inputs)

    def _stage_bytes(self, code: Builder, rows: Sequence[Expr], staged: Pointer, position: Expr, inputs: int) -> None:
        for pair, (a, b) in enumerate(zip(rows[::2], rows[1::2], strict=True)):
            low = (a & like(a, 15)) | (b << like(a, 4))
            high = (a >> like(a, 4)) | (b & like(a, 240))
            for half, tables in enumerate((low, high)):
                offsets = cast("uint16", tables)
                code.store(staged + ((2 * pair + half) * inputs + position) * 2, offsets << like(offsets, 4))

    def prepare(self, code: Builder, panels: Panels, first: Expr, vectors: int, inputs: int, element: str) -> Lanes:
        size = code.schedule.vector_bytes
        stride = 2 * size * vectors
        nibbles = code.take_scratch(stride * inputs)
        starts = [nibbles + 2 * size * number for number in range(vectors)]
        for byte in code.range(inputs):
            for number, start in enumerate(starts):
                packed = code.load(code.schedule.bytes, panels.at(first, number * size) + byte * panels.input_stride)
                code.store(start + byte * stride, packed & like(packed, 15))
                code.store(start + (byte * stride + size), packed >> like(packed, 4))
        return starts, stride

    def _count_bytes(self, code: Builder, staged: Pointer, lanes: Lanes, first: Expr, length: int, inputs: int) -> Tile:
        starts, stride = lanes
        size, dtype = code.schedule.vector_bytes, code.schedule.bytes
        pairs = self.rows // 2

        def table(pair: int, byte: Expr, half: int) -> Expr:
            offset = code.load("uint16", staged + ((2 * pair + half) * inputs + byte) * 2)
            entries = code.load("uint8x16", code.constants + cast(code.index, offset))
            return code.let(join([entries] * (size // 16)))

        sums = [[NibbleSums(code) for _ in starts] for _ in range(pairs)]
        for start, count in code.chunks(length, 3):
            nibbles = [(first + start + byte, half) for byte in range(count) for half in range(2)]
            for group in (nibbles[at : at + 3] for at in range(0, len(nibbles), 3)):
                tables = [[table(pair, byte, half) for byte, half in group] for pair in range(pairs)]
                for number, column in enumerate(starts):
                    keys = [code.load(dtype, column + (byte * stride + half * size)) for byte, half in group]
                    for pair in range(pairs):
                        found = [
                            intrinsic(dtype, self.instruction, *use) for use in zip(tables[pair], keys, strict=True)
                        ]
                        sums[pair][number].add(sum(found[1:], found[0]))
        return [list(row) for pair in sums for row in zip(*(both.apart() for both in pair), strict=True)]


class NibbleSums:
    """Running sums of the low halves A and the high halves B of bytes, in three steps for each vector x.

    With `low += x` and `high += x >> 4`, the sum of A is low - 16 high modulo 256. Where the machine cannot shift
    bytes, a 16-bit shift drags the next lane's A into `high`, and that is taken out at the end.
    """

    def __init__(self, code: Builder) -> None:
        self._code = code
        self._low, self._high = (code.register(filled(code.schedule.bytes, 0)) for _ in range(2))

    def add(self, both: Expr) -> None:
        both = self._code.let(both)
        self._low.add(both)
        self._high.add(self._shift_down(both))

    def apart(self) -> tuple[Expr, Expr]:
        code, low, high = self._code, self._low.get(), self._high.get()
        # What was dragged into an even lane is 16 A of the odd lane, which equals 16 low modulo 256.
        second = high if code.schedule.shifts_bytes else code.let(high - self._shift_down(low, keep=0x00F0))
        return code.let(low - (high << like(high, 4))), second

    def _shift_down(self, value: Expr, keep: int = 0xFFFF) -> Expr:
        schedule = self._code.schedule
        if schedule.shifts_bytes:
            return value >> like(value, 4)
        words = reinterpret(vector("uint16", schedule.vector_bytes // 2), value)
        return reinterpret(schedule.bytes, (words >> like(words, 4)) & like(words, keep))


def staged_width(inputs: int) -> int:
    return round_up(inputs + STAGING_BYTES - 1, STAGING_BYTES)


def _zeros(code: Builder, rows: int, vectors: int, element: str) -> list[list[Register]]:
    zero = filled(vector(element, code.schedule.vector_bytes), 0)
    return [[code.register(zero) for _ in range(vectors)] for _ in range(rows)]


def _read(registers: list[list[Register]]) -> Tile:
    return [[register.get() for register in row] for row in registers]
