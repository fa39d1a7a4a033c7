"""Reals times packed signs: both gradients of a 1-bit product. No multiplication is needed.

Four reals have only 16 signed sums. With those in a table, one addition does the work of four multiply-adds (the method
of the Four Russians). A table's entries are vectors along the reals' other axis, so results come out transposed.
"""

from itertools import product

import torch
from torch import Tensor
from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.calling import pointer
from poem_kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    filled,
    floor_div,
    lane_numbers,
    like,
    round_up,
    smaller,
    splat,
    vector,
)
from poem_models.eager.calling import spread
from poem_models.eager.products import Bits
from poem_models.eager.support import WIDTH_GRANULE

_DEPTH = 32  # terms of a sum that are added in one pass: a word of signs, and eight tables that fill 16 KB
_STRIP_BYTES = 4 * WIDTH_GRANULE


def times_signs(reals: Tensor, scale: Tensor | None, signs: Bits) -> Tensor:
    """(reals * scale) @ signs."""
    return _signed_sums(reals, torch.ones(signs.rows) if scale is None else scale.contiguous(), signs, transposed=False)


def transposed_times_signs(reals: Tensor, signs: Bits) -> Tensor:
    """reals.T @ signs."""
    return _signed_sums(reals, reals, signs, transposed=True)


def _signed_sums(reals: Tensor, scale: Tensor, signs: Bits, transposed: bool) -> Tensor:
    words = torch.empty(ceil_div(signs.rows, _DEPTH), signs.channels, dtype=torch.int32)
    spread(_pack_columns, (signs.channels,), [signs.packed, words, signs.rows], len(words))
    results = reals.shape[transposed]
    output = torch.empty(round_up(results, WIDTH_GRANULE), signs.channels)
    settings = (transposed, reals.shape[1], signs.channels)
    spread(_strips, settings, [reals, scale, words, output, len(reals)], len(output) // WIDTH_GRANULE)
    return output if results == len(output) else output[:results]


def _pack_columns(code: Builder, channels: int, bits: Expr, words: Expr, rows: Expr, first: Expr, count: Expr) -> None:
    """Bit r of words[b, c] is the sign in row 32 b + r and channel c."""
    for job in code.range(count):
        top = code.let((first + job) * _DEPTH)
        for channel in code.range(channels, 32):
            columns = code.register(filled(vector("int32", 32), 0))
            for row in code.range(smaller(rows - top, _DEPTH)):
                word = splat(code.load("int32", pointer(bits) + floor_div((top + row) * channels + channel, 8)), 32)
                own = (word >> lane_numbers(0, 32)) & like(word, 1)
                columns.update(tirx.BitwiseOr, own << splat(cast("int32", row), 32))
            code.store(pointer(words) + ((first + job) * channels + channel) * 4, columns.get())


def _strips(code: Builder, transposed: bool, width: int, channels: int, *rest: Expr) -> None:
    """Each job makes a strip of 32 rows of the output."""
    *addresses, rows, first_strip, strips = rest
    reals, scale, words, output = map(pointer, addresses)
    size, dtype = code.schedule.vector_bytes, code.schedule.reals
    terms = code.take_scratch(_DEPTH * _STRIP_BYTES)
    tables = code.take_scratch(_DEPTH // 4 * 16 * _STRIP_BYTES)
    sums = code.take_scratch(channels * _STRIP_BYTES)
    for job in code.range(strips):
        strip = code.let((first_strip + job) * WIDTH_GRANULE)
        for position in code.range(channels * _STRIP_BYTES, size):
            code.store(sums + position, filled(dtype, 0))
        for first in code.range(rows if transposed else width, _DEPTH):
            if transposed:
                _copy_terms(code, reals + (first * width + strip) * 4, width, rows - first, terms)
            else:
                corner = reals + (strip * width + first) * 4
                _transpose(code, corner, 4 * width, rows - strip, terms, _STRIP_BYTES, scale + first * 4)
            _fill_tables(code, terms, tables)
            code.call(_add_entries, tables, words + floor_div(first, _DEPTH) * channels * 4, sums, channels)
        for channel in code.range(channels, WIDTH_GRANULE):
            corner = output + (strip * channels + channel) * 4
            _transpose(code, sums + channel * _STRIP_BYTES, _STRIP_BYTES, WIDTH_GRANULE, corner, 4 * channels)


def _copy_terms(code: Builder, source: Pointer, width: int, rows: Expr, terms: Pointer) -> None:
    """Past the last row, the terms are 0."""
    strip = vector("float32", WIDTH_GRANULE)
    for row in code.range(smaller(rows, _DEPTH)):
        code.store(terms + row * _STRIP_BYTES, code.load(strip, source + row * width * 4))
    for row in code.range(_DEPTH - rows):
        code.store(terms + (rows + row) * _STRIP_BYTES, filled(strip, 0))


def _transpose(
    code: Builder, source: Pointer, step: int, rows: Expr, target: Pointer, stride: int, scale: Pointer | None = None
) -> None:
    """A square of 32, whose rows are `step` bytes apart before and `stride` after. The last of `rows` repeats."""
    lanes, dtype = code.schedule.real_lanes, code.schedule.reals
    for top in code.range(WIDTH_GRANULE, lanes):
        for left in code.range(WIDTH_GRANULE, lanes):
            square = [code.load(dtype, source + smaller(top + row, rows - 1) * step + left * 4) for row in range(lanes)]
            if scale:
                factors = code.load(dtype, scale + left * 4)
                square = [code.let(row * factors) for row in square]
            for row, values in enumerate(code.transposed(square)):
                code.store(target + ((left + row) * stride + top * 4), values)


def _fill_tables(code: Builder, terms: Pointer, tables: Pointer) -> None:
    for table in code.range(_DEPTH // 4):
        for position in code.range(_STRIP_BYTES, code.schedule.vector_bytes):
            start = terms + (4 * table * _STRIP_BYTES + position)
            a, b, c, d = (code.load(code.schedule.reals, start + number * _STRIP_BYTES) for number in range(4))
            low, high = (
                [code.let(like(x, 0) - (x + y)), code.let(x - y), code.let(y - x), code.let(x + y)]
                for x, y in ((a, b), (c, d))
            )
            for entry, (upper, lower) in enumerate(product(high, low)):
                code.store(tables + ((16 * table + entry) * _STRIP_BYTES + position), upper + lower)


def _add_entries(code: Builder, tables: Pointer, words: Pointer, sums: Pointer, channels: int) -> None:
    dtype, positions = code.schedule.reals, range(0, _STRIP_BYTES, code.schedule.vector_bytes)
    for channel in code.range(channels):
        word = cast("uint64", code.load("uint32", words + channel * 4))
        slot = sums + channel * _STRIP_BYTES
        totals = [code.load(dtype, slot + position) for position in positions]
        for table in range(_DEPTH // 4):
            entry = code.let(cast(code.index, (word >> like(word, 4 * table)) & like(word, 15)) * _STRIP_BYTES)
            start = tables + (entry + 16 * table * _STRIP_BYTES)
            totals = [total + code.load(dtype, start + at) for total, at in zip(totals, positions, strict=True)]
        for position, total in zip(positions, totals, strict=True):
            code.store(slot + position, total)
