"""The inner loop of every 1-bit product: Hamming distances between a few rows and a few vectors of byte lanes.

Each lane is a different channel (or point), so a count never has to be summed across lanes. Rows are first *staged*:
gathered, joined and put in the form that the loop reads.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from poem_compile.kernels.builder import Builder, Pointer, Register
from poem_compile.kernels.tables import Panels, Table, packed_bytes
from poem_compile.kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    filled,
    intrinsic,
    join,
    like,
    reinterpret,
    round_up,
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


@dataclass(frozen=True)
class Counter(ABC):
    rows: int
    vectors: int

    @abstractmethod
    def staged_bytes(self, inputs: int) -> int:
        """The size of a staged group of rows that have `inputs` bytes each."""

    @abstractmethod
    def _stage_bytes(self, code: Builder, rows: Sequence[Expr], staged: Pointer, position: Expr, inputs: int) -> None:
        """Stage a vector of each row."""

    @abstractmethod
    def prepare(self, code: Builder, panels: Panels, first: Expr, vectors: int, inputs: int) -> Lanes:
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
                self._stage_bytes(code, loaded, staged, position + offset, _staged_width(packed_bytes(parts)))
            position += length

    def count(self, code: Builder, staged: Pointer, lanes: Lanes, inputs: int, element: str) -> Tile:
        width = _staged_width(inputs)
        if element == "uint8":
            return self._count_bytes(code, staged, lanes, 0, inputs, width)
        sums = _zeros(code, self.rows, len(lanes[0]), element)
        for first, length in code.chunks(inputs, ceil_div(inputs, ceil_div(inputs, BYTES_PER_WIDENING))):
            for totals, counts in zip(sums, self._count_bytes(code, staged, lanes, first, length, width), strict=True):
                for total, count in zip(totals, counts, strict=True):
                    total.add(cast(element, count))
        return _read(sums)


@dataclass(frozen=True)
class PopcountCounter(Counter):
    """Broadcast a byte of the row, xor it with the lanes, and count the set bits."""

    def staged_bytes(self, inputs: int) -> int:
        return self.rows * _staged_width(inputs)

    def _stage_bytes(self, code: Builder, rows: Sequence[Expr], staged: Pointer, position: Expr, inputs: int) -> None:
        for number, row in enumerate(rows):
            code.store(staged + (number * inputs + position), row)

    def prepare(self, code: Builder, panels: Panels, first: Expr, vectors: int, inputs: int) -> Lanes:
        return [panels.at(first, number * code.schedule.vector_bytes) for number in range(vectors)], panels.input_stride

    def _count_bytes(self, code: Builder, staged: Pointer, lanes: Lanes, first: Expr, length: int, inputs: int) -> Tile:
        starts, stride = lanes
        dtype = code.schedule.bytes

        def mismatches(byte: Expr) -> Tile:
            columns = [code.load(dtype, start + byte * stride) for start in starts]
            rows = [code.load("uint8", staged + (row * inputs + byte)) for row in range(self.rows)]
            return [
                [intrinsic(dtype, "ctpop", column ^ splat(row, code.schedule.vector_bytes)) for column in columns]
                for row in rows
            ]

        sums = [[code.register(count) for count in counts] for counts in mismatches(first)]
        for byte in code.range(length - 1):
            for totals, counts in zip(sums, mismatches(first + 1 + byte), strict=True):
                for total, count in zip(totals, counts, strict=True):
                    total.add(count)
        return _read(sums)


@dataclass(frozen=True)
class LookupCounter(Counter):
    """One byte shuffle looks up the distances from a nibble in each lane to the nibbles of two rows at once.

    A staged pair of rows is a list of offsets into `lookup_tables`. A result holds the first row's distance A in its
    low half and the second's B in its high half. Three results add up without a carry (3 x 4 < 16); that sum x goes
    into `low += x` and `high += x >> 4`, and A = low - 16 high modulo 256 at the end.
    """

    instruction: str
    shifts_bytes: bool  # if not, x >> 4 is a 16-bit shift, which drags the next lane's A into `high`

    def staged_bytes(self, inputs: int) -> int:
        return self.rows * 2 * _staged_width(inputs)

    def _stage_bytes(self, code: Builder, rows: Sequence[Expr], staged: Pointer, position: Expr, inputs: int) -> None:
        for pair, (a, b) in enumerate(zip(rows[::2], rows[1::2], strict=True)):
            low = (a & like(a, 15)) | (b << like(a, 4))
            high = (a >> like(a, 4)) | (b & like(a, 240))
            for half, tables in enumerate((low, high)):
                offsets = cast("uint16", tables)
                code.store(staged + ((2 * pair + half) * inputs + position) * 2, offsets << like(offsets, 4))

    def prepare(self, code: Builder, panels: Panels, first: Expr, vectors: int, inputs: int) -> Lanes:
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

        lows, highs = (_zeros(code, pairs, len(starts), "uint8") for _ in range(2))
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
                        both = code.let(sum(found[1:], found[0]))
                        lows[pair][number].add(both)
                        highs[pair][number].add(self._shift_down(code, both))
        tile: Tile = []
        for low_row, high_row in zip(_read(lows), _read(highs), strict=True):
            tile.append([code.let(low - (high << like(high, 4))) for low, high in zip(low_row, high_row, strict=True)])
            tile.append([self._second_row(code, low, high) for low, high in zip(low_row, high_row, strict=True)])
        return tile

    def _shift_down(self, code: Builder, value: Expr, keep: int = 0xFFFF) -> Expr:
        if self.shifts_bytes:
            return value >> like(value, 4)
        words = reinterpret(vector("uint16", code.schedule.vector_bytes // 2), value)
        return reinterpret(code.schedule.bytes, (words >> like(words, 4)) & like(words, keep))

    def _second_row(self, code: Builder, low: Expr, high: Expr) -> Expr:
        # What a 16-bit shift dragged into an even lane is 16 A of the odd lane, which equals 16 low modulo 256.
        return high if self.shifts_bytes else code.let(high - self._shift_down(code, low, keep=0x00F0))


# With one row, preparing the lanes would cost more than it saves.
SINGLE_ROW = PopcountCounter(rows=1, vectors=4)


def _staged_width(inputs: int) -> int:
    return round_up(inputs + STAGING_BYTES - 1, STAGING_BYTES)


def _zeros(code: Builder, rows: int, vectors: int, element: str) -> list[list[Register]]:
    zero = filled(vector(element, code.schedule.vector_bytes), 0)
    return [[code.register(zero) for _ in range(vectors)] for _ in range(rows)]


def _read(registers: list[list[Register]]) -> Tile:
    return [[register.get() for register in row] for row in registers]
