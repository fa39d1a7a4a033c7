"""From a sensor's records to upright columns of doubles."""

from collections.abc import Iterator, Sequence

import numpy as np
from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.pipeline.arrays import PADDING, Array, double, double_lanes
from poem_kernels.pipeline.call import Call
from poem_kernels.vectors import Expr, cast, fold, like, reinterpret, round_up, smaller, splat
from poem_runtime.preparation.rules import FIELD_TYPES, LARGEST_VALUE

BLOCK_ROWS = 256
UNROLLED_ROWS = 8

# Doubles are tested as integers, whose order is the same and which NaN cannot escape.
_LARGEST_BITS = int(np.float64(LARGEST_VALUE).view(np.int64))
_MAGNITUDE_BITS = 2**63 - 1


def blocks(call: Call, width: int) -> Iterator[tuple[Expr, Expr, list[Array]]]:
    """A loop over the scan: each block's first row, its row count, and its first `width` columns."""
    code, pitch = call.code, BLOCK_ROWS + PADDING
    offsets, columns = Array.take(code, code.index, BLOCK_ROWS), Array.take(code, "float64", width * pitch)
    for block in code.range(tirx.truncdiv(call.count - 1, BLOCK_ROWS) + 1):
        first = code.let(block * BLOCK_ROWS)
        rows = code.let(smaller(call.count - first, BLOCK_ROWS))
        with code.when(tirx.Or(tirx.EQ(first, like(first, 0)), rows < BLOCK_ROWS)):
            for row in code.range(round_up(rows, UNROLLED_ROWS)):
                offsets[row] = smaller(row, rows - 1) * call.stride
        _read(call, call.points + first * call.stride, offsets, rows, columns, pitch, width)
        yield first, rows, [columns + column * pitch for column in range(width)]


def read_sample(call: Call, count: Expr) -> None:
    code = call.code
    offsets = Array.take(code, code.index, call.pitch)
    for slot in code.range(round_up(count, UNROLLED_ROWS)):
        offsets[slot] = call.rows.index(smaller(slot, count - 1)) * call.stride
    _read(call, call.points, offsets, count, call.sample, call.pitch, call.plan.width)


def extent(bits: Sequence[Expr]) -> Expr:
    """The bits of the largest magnitude among some doubles."""
    return fold(tirx.Max, [value & like(value, _MAGNITUDE_BITS) for value in bits])


def is_finite(size: Expr) -> Expr:
    """For an `extent`."""
    return size <= like(size, _LARGEST_BITS)


def is_within(size: Expr, limit: float) -> Expr:
    """For an `extent`: above 0, and up to the limit."""
    return tirx.And(size > like(size, 0), size <= like(size, int(np.float64(limit).view(np.int64))))


def is_zero(size: Expr) -> Expr:
    return tirx.EQ(size, like(size, 0))


def _read(call: Call, records: Pointer, offsets: Array, rows: Expr, columns: Array, pitch: int, width: int) -> None:
    code = call.code
    turn = call.tables["turns"] + call.up * (2 * call.plan.width)
    for column in code.range(width):
        # A field is an offset of the machine's word size, and a type padded to that.
        field, target = call.fields + turn.index(2 * column) * 2, (columns + column * pitch).start
        source, kind, negated = records + field[0], (field + 1).viewed_as("int32")[0], turn[2 * column + 1]
        code.call(read_column, source, kind, negated, cast("int32", column), offsets.start, rows, target)


def read_column(
    code: Builder, source: Pointer, kind: Expr, negated: Expr, column: Expr, starts: Pointer, rows: Expr, start: Pointer
) -> None:
    """Rows are rounded up to a multiple of UNROLLED_ROWS. The values are those of `pipeline.upright_values`."""
    offsets, target = Array(code, starts, code.index), Array(code, start, "float64")
    with code.when(kind < 0):
        for row in code.range(round_up(rows, UNROLLED_ROWS)):
            target[row] = 0.0
    for number, element in enumerate(FIELD_TYPES, 1):
        step = UNROLLED_ROWS if element.startswith("float") else 1
        with code.when(tirx.EQ(kind, like(kind, number))):
            for first in code.range(round_up(rows, UNROLLED_ROWS), step):
                for row in range(step):
                    # Unsigned loads assume no alignment, and packed records have none.
                    bits = code.load(f"uint{8 * np.dtype(element).itemsize}", source + offsets[first + row])
                    target[first + row] = double(reinterpret(element, bits))

    lanes, words = double_lanes(code), target.viewed_as("int64")
    sign = code.let(splat(cast("int64", negated) << 63, lanes))
    is_channel = code.let(column >= 3)
    limit = code.let(
        splat(tirx.Select(is_channel, cast("int64", _LARGEST_BITS), cast("int64", _MAGNITUDE_BITS)), lanes)
    )
    with code.when(is_channel):
        for row in code.range(rows, lanes):
            target[row] = cast("float32", target.vector(row, lanes))
    for row in code.range(rows, lanes):
        bits = words.vector(row, lanes)
        size = code.let(extent([bits]))
        words[row] = tirx.Select(tirx.Or(is_zero(size), size > limit), like(bits, 0), bits ^ sign)
