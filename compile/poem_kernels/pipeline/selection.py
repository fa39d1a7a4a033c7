"""Choosing the distinct points with the lowest keys, in order, in time proportional to the scan.

Keys are uniform, so a key's size says where it belongs. The range of keys is spread over three slots for each row of
the scan, and only the first few thousand slots exist. Collisions shift along in order, so the table ends up sorted and
free of repeats. If repeats or missing returns leave it short of points, the scan is read again with a narrower spread.
"""

from collections.abc import Sequence
from math import isqrt

from tvm import tirx

from poem_kernels.builder import Builder, Register
from poem_kernels.pipeline.arrays import PADDING, Array, double, double_lanes, one_if
from poem_kernels.pipeline.call import Call
from poem_kernels.pipeline.reading import BLOCK_ROWS, blocks, extent, is_finite, is_zero
from poem_kernels.vectors import (
    Expr,
    cast,
    dtype_of,
    filled,
    intrinsic,
    lane_numbers,
    lanes_of,
    like,
    smaller,
    splat,
    vector,
)
from poem_runtime.preparation import rules

SLOTS_A_KEY = 3
MOST_SPREAD_ROWS = 1 << 29  # keeps the spread within 31 bits
EMPTY = 2**64 - 1


class OrderedTable:
    def __init__(self, code: Builder, wanted: int) -> None:
        self.code = code
        self.expected = wanted + 4 * isqrt(wanted) + 8  # four standard deviations to spare
        self.slots = SLOTS_A_KEY * self.expected
        # A key that is pushed off the end has `wanted` lower ones before it.
        self.end = self.slots + wanted
        self.keys, self.rows = Array.take(code, "uint64", self.end + 1), Array.take(code, "int32", self.end + 1)

    def clear(self) -> None:
        lanes = double_lanes(self.code)
        for slot in self.code.range(self.end + 1, lanes):
            self.keys[slot] = filled(vector("uint64", lanes), EMPTY)

    def insert(self, slot: Expr, key: Expr, row: Expr) -> None:
        code = self.code
        at, held = code.register(slot), code.register(self.keys[slot])
        with code.repeat_while(held.live() < key):
            at.add(1)
            held.set(self.keys[at.get()])
        with code.when(tirx.NE(held.get(), key)):
            moving, moving_row = code.register(key), code.register(cast("int32", row))
            with code.repeat_while(tirx.And(tirx.NE(moving.live(), like(key, EMPTY)), at.live() < self.end)):
                for array, value in ((self.keys, moving), (self.rows, moving_row)):
                    displaced = array[at.get()]
                    array[at.get()] = value.get()
                    value.set(displaced)
                at.add(1)

    def close_gaps(self) -> Expr:
        """Move the rows to the front, and count them."""
        found = self.code.register(0)
        for first in self.code.range(self.end // 4 * 4 + 4, 4):
            for slot in range(4):
                key = self.keys[smaller(first + slot, self.end)] if slot else self.keys[first]
                self.rows[found.get()] = self.rows[first + slot]
                found.add(one_if(tirx.NE(key, like(key, EMPTY)), self.code.index))
        return found.get()


def select_rows(call: Call) -> tuple[Expr, Expr]:
    """Fill `call.rows` and count the missing returns. Return the number of rows, and of points at (0, 0, 0)."""
    code, wanted = call.code, call.plan.steps.points
    table = OrderedTable(code, wanted)
    spread = code.register(tirx.max(smaller(call.count, MOST_SPREAD_ROWS) * SLOTS_A_KEY, table.slots))
    found, finite, zeros, again, zeros_are_missing = (code.register(value) for value in (0, 0, 0, 1, 1))
    with code.repeat_while(again.live() > 0):
        table.clear()
        _insert_scan(call, table, spread.get(), zeros_are_missing.get(), finite, zeros)
        found.set(table.close_gaps())
        many = tirx.And(zeros.get() > 1, double(zeros.get()) * rules.ZEROS_ONE_IN > double(finite.get()))
        missing = code.let(one_if(tirx.Or(many, tirx.NE(call.organised, like(call.organised, 0))), code.index))
        wrongly_left_out = tirx.And(zeros.get() > 0, zeros_are_missing.get() > missing)
        short = code.let(tirx.And(found.get() < wanted, spread.get() > table.slots))
        again.set(one_if(tirx.Or(wrongly_left_out, short), code.index))
        zeros_are_missing.set(missing)
        with code.when(short):
            share = tirx.min(double(found.get() + 4) / (1.25 * table.expected), double(0.8))
            spread.set(tirx.max(cast(code.index, cast("int32", double(spread.get()) * share)), table.slots))
    count = code.let(smaller(found.get(), wanted))
    for slot in code.range(count, PADDING):
        call.rows[slot] = table.rows.vector(slot, PADDING)
    call.zeros_are_missing[0] = zeros_are_missing.get()
    call.result["dropped"] = call.count - finite.get()
    return count, zeros.get()


def _insert_scan(
    call: Call, table: OrderedTable, spread: Expr, zeros_are_missing: Expr, finite: Register, zeros: Register
) -> None:
    code = call.code
    lanes = double_lanes(code)
    keys, slots, chosen = (Array.take(code, kind, BLOCK_ROWS) for kind in ("uint64", "int32", "int32"))
    finite_lanes, zero_lanes = (code.register(filled(vector("int64", lanes), 0)) for _ in range(2))
    least_size = code.let(splat(cast("int64", zeros_are_missing), lanes))
    for first, rows, columns in blocks(call, call.plan.width):
        for row in code.range(rows, lanes):
            bits = [column.viewed_as("int64").vector(row, lanes) for column in columns]
            size = code.let(extent(bits[:3]))
            counts = tirx.And(is_finite(size), lane_numbers(row, lanes) < splat(cast("int32", rows), lanes))
            finite_lanes.add(one_if(counts, "int64"))
            zero_lanes.add(one_if(tirx.And(counts, is_zero(size)), "int64"))
            keys[row] = key = _key(code, bits)
            slot = (key >> like(key, 32)) * splat(cast("uint64", cast("uint32", spread)), lanes) >> like(key, 32)
            slots[row] = tirx.Select(tirx.And(counts, size >= least_size), slot, like(slot, table.slots))
        # Listing the rows that fall in the table takes no branch, which would be mispredicted at random.
        listed = code.register(0)
        for start in code.range(rows, lanes):
            for row in range(lanes):
                chosen[listed.get()] = start + row
                listed.add(one_if(slots[start + row] < table.slots, code.index))
        for position in code.range(listed.get()):
            row = chosen.index(position)
            table.insert(slots.index(row), keys[row], first + row)
    for total, by_lane in ((finite, finite_lanes), (zeros, zero_lanes)):
        total.set(cast(code.index, code.reduce_lanes(tirx.Add, by_lane.get())))


def _key(code: Builder, columns: Sequence[Expr]) -> Expr:
    key = filled(vector("uint64", lanes_of(columns[0])), rules.KEY_START)
    for bits in columns:
        key = code.let(_wrapping_product(key ^ cast("uint64", bits), rules.KEY_MIX))
        # TVM writes a variable out at each use, which would double with every column. A register hides it.
        key = code.register(key ^ key >> like(key, 32)).get()
    return code.let(_wrapping_product(key, rules.KEY_FINISH))


def _wrapping_product(keys: Expr, factor: int) -> Expr:
    """TVM tells LLVM that its own products never overflow. The predicated intrinsic makes no such promise."""
    lanes = lanes_of(keys)
    every_lane = filled(vector("bool", lanes), True)
    return intrinsic(dtype_of(keys), "vp.mul", keys, like(keys, factor), every_lane, cast("int32", lanes))
