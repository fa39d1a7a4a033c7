"""Counting mismatches by the method of the Four Russians, which pays when many rows meet the same lanes.

Five bits of a row can take 32 values. A table holds every lane's distance from each of them, with two lanes in a byte,
so one load and add covers five inputs of twice a vector's lanes. Three entries add up without a carry: 3 x 5 < 16.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from poem_kernels.builder import CACHE_LINE, Builder, Pointer
from poem_kernels.layouts import ELEMENT_BYTES, Table
from poem_kernels.products.mismatches import Counter, NibbleSums, Product, Tile
from poem_kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    floor_div,
    intrinsic,
    like,
    reinterpret,
    smaller,
    splat,
    vector,
)

NIBBLE_LIMIT = 15
# Each word of a row has its own code.
MOST_INPUTS = 512


class Word(NamedTuple):
    """Up to 64 bits of a row."""

    part: Table
    byte: int  # in the part
    joined_byte: int  # in the lanes' inputs, where the parts follow each other
    bits: int

    def key_widths(self, key_bits: int) -> list[int]:
        return [min(key_bits, self.bits - first) for first in range(0, self.bits, key_bits)]


@dataclass(frozen=True)
class TableCounter(Counter):
    """Its tile is one row. All rows pass over the tables of a few words, and then over those of the next few."""

    words: int  # in a pass
    key_bits: int

    def tiles(self, code: Builder, product: Product) -> Iterator[tuple[Expr, Expr, Tile]]:
        size, words = code.schedule.vector_bytes, _words(product.parts)
        passes = [words[first : first + self.words] for first in range(0, len(words), self.words)]
        word_bytes = CACHE_LINE + (ceil_div(64, self.key_bits) * _entry_bytes(code, self.vectors) << self.key_bits)
        memory = code.take_scratch(len(passes[0]) * word_bytes)
        tables = [memory + number * word_bytes for number in range(len(passes[0]))]
        step = size * ELEMENT_BYTES[product.element]
        earlier = code.take_scratch(product.most_rows * self.vectors * step * (len(passes) > 1))
        stride = product.lanes.input_stride
        for first, vectors in self.strips(code, product):
            lanes = [product.lanes.at(first, number * size) for number in range(vectors)]
            for number, some in enumerate(passes):
                for word, table in zip(some, tables, strict=False):
                    starts = tuple(start + word.joined_byte * stride for start in lanes)
                    code.call(fill_tables, starts, stride, word.bits, self.key_bits, table)
                mask = code.load("uint64", memory)
                for row, keys in _fetched_rows(code, some, product.rows):
                    found = _look_up(code, some, keys, tables, mask, vectors, self.key_bits)
                    counts = [cast(product.element, count) for count in found]
                    slots = [earlier + (row * self.vectors + n) * step for n in range(vectors)]
                    if number:
                        kept = [code.load(vector(product.element, size), slot) for slot in slots]
                        counts = [code.let(count + more) for count, more in zip(counts, kept, strict=True)]
                    if number == len(passes) - 1:
                        yield row, first, [counts]
                    else:
                        for slot, count in zip(slots, counts, strict=True):
                            code.store(slot, count)


def _words(parts: Sequence[Table]) -> list[Word]:
    words, position = [], 0
    for part in parts:
        words += [
            Word(part, bit // 8, position + bit // 8, min(64, part.channels - bit))
            for bit in range(0, part.channels, 64)
        ]
        position += ceil_div(part.channels, 8)
    return words


def _fetched_rows(code: Builder, words: Sequence[Word], rows: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
    """A loop over the rows and their words. Each is fetched one trip early, since all of its loads wait for it."""

    def fetch(row: Expr) -> list[Expr]:
        return [code.load("uint64", word.part.row(code, row) + word.byte) for word in words]

    ahead = [code.register(bits) for bits in fetch(0)]
    for row in code.range(rows):
        fetched = [register.get() for register in ahead]
        for register, bits in zip(ahead, fetch(smaller(row + 1, rows - 1)), strict=True):
            register.set(bits)
        yield row, fetched


def _entry_bytes(code: Builder, vectors: int) -> int:
    """A power of two, so that a key becomes an offset by a shift."""
    return code.schedule.vector_bytes << (ceil_div(vectors, 2) - 1).bit_length()


def fill_tables(
    code: Builder, lanes: tuple[Pointer, ...], stride: int, bits: int, key_bits: int, memory: Pointer
) -> None:
    """Write the mask of an entry's offset and, a cache line on, a table for each key of a word.

    A known mask would let LLVM turn the caller's rotations into shifts, which take one more instruction each.
    """
    size, dtype, entry_bytes = code.schedule.vector_bytes, code.schedule.bytes, _entry_bytes(code, len(lanes))
    code.store(memory, cast("uint64", (entry_bytes << key_bits) - entry_bytes))

    def plane(start: Pointer, bit: Expr) -> Expr:
        byte = floor_div(bit, 8)
        pairs = reinterpret(vector("uint16", size // 2), code.load(dtype, start + byte * stride))
        return (pairs >> splat(cast("uint16", bit - 8 * byte), size // 2)) & like(pairs, 0x0101)

    def distances(planes: Sequence[Expr], key: int) -> Expr:
        terms = [both ^ like(both, 0x11 * (key >> bit & 1)) for bit, both in enumerate(planes)]
        return sum(terms[1:], terms[0])

    for first, width in code.chunks(bits, key_bits):
        table = memory + (CACHE_LINE + (floor_div(first, key_bits) * entry_bytes << key_bits))
        for pair in range(ceil_div(len(lanes), 2)):
            low, high = lanes[2 * pair], lanes[min(2 * pair + 1, len(lanes) - 1)]
            halves = [(plane(low, first + bit), plane(high, first + bit)) for bit in range(width)]
            planes = [code.let(reinterpret(dtype, a | b << like(b, 4))) for a, b in halves]
            lower = [code.let(distances(planes[:2], key)) for key in range(min(4, 1 << width))]
            for upper in range(max(1, 1 << width >> 2)):
                common = code.let(distances(planes[2:], upper) if width > 2 else like(lower[0], 0))
                for key, own in enumerate(lower, 4 * upper):
                    code.store(table + (key * entry_bytes + pair * size), own + common)


def _look_up(
    code: Builder,
    words: Sequence[Word],
    keys: Sequence[Expr],
    tables: Sequence[Pointer],
    mask: Expr,
    vectors: int,
    key_bits: int,
) -> list[Expr]:
    size, entry_bytes = code.schedule.vector_bytes, _entry_bytes(code, vectors)
    sums = [NibbleSums(code) for _ in range(ceil_div(vectors, 2))]
    held: list[Expr] = []
    room = NIBBLE_LIMIT

    def flush() -> None:
        for total, both in zip(sums, held, strict=True):
            total.add(both)

    for word, bits, table in zip(words, keys, tables, strict=False):
        for number, width in enumerate(word.key_widths(key_bits)):
            if width > room:
                flush()
                held, room = [], NIBBLE_LIMIT
            turn = like(bits, (number * key_bits - (entry_bytes.bit_length() - 1)) % 64)
            own_mask = mask if width == key_bits else like(mask, (entry_bytes << width) - entry_bytes)
            offset = code.let(cast(code.index, intrinsic("uint64", "fshr", bits, bits, turn) & own_mask))
            entry = table + (offset + (CACHE_LINE + (number * entry_bytes << key_bits)))
            found = [code.load(code.schedule.bytes, entry + pair * size) for pair in range(len(sums))]
            held = [code.let(a + b) for a, b in zip(held, found, strict=True)] if held else found
            room -= width
    flush()
    return [count for total in sums for count in total.apart()][:vectors]
