"""Numbering the squares that hold points, and sorting points by such numbers."""

from collections.abc import Iterator

from tvm import tirx

from poem_kernels.builder import Builder
from poem_kernels.pipeline.arrays import Array, double, one_if
from poem_kernels.vectors import Expr, cast, fence, like
from poem_runtime.preparation import rules

EMPTY = -1
NEXT_ROW = 1 << 32  # what a square's key gains from one row to the next


def rounded(value: Expr, steps: int = 1) -> Expr:
    """To the nearest of `steps` steps a unit, as `np.rint` does. A sum this large has no finer bits.

    ARMv7 has no instruction for it, and there is no C library to call.
    """
    large = like(value, 1.5 * 2**52 / steps)
    return fence(fence(value + large) - large)


def snapped(value: Expr) -> Expr:
    return rounded(value, rules.STEPS_A_METRE)


def cell_of(code: Builder, place: Expr, side: float) -> Expr:
    """As `scenes.cell_of`, but an int32."""
    limit = double(rules.FARTHEST_CELL)
    exact = code.let(tirx.Min(tirx.Max(tirx.Div(place, double(side)), -limit), limit))
    whole = code.let(cast("int32", exact))
    return code.let(whole - one_if(double(whole) > exact, "int32"))


def square_key(code: Builder, x: Expr, y: Expr, side: float) -> Expr:
    """Below 2**63. TVM tells LLVM that sums and products never wrap, so no key or hash here may."""
    column, row = (cast("uint64", cell_of(code, snapped(place), side) + 2**30) for place in (x, y))
    return code.let(row * like(row, NEXT_ROW) + column)


class Numbering:
    """Gives keys the numbers 0, 1, ... in the order that they first come, through a table at most half full."""

    def __init__(self, code: Builder, most: Expr) -> None:
        self.code = code
        self.keys, self._slots = Array.per_point(code, "uint64"), Array.per_point(code, "int32", 4)
        size = code.register(2)
        with code.repeat_while(size.live() < 2 * most):
            size.add(size.get())
        for slot in code.range(size.get()):
            self._slots[slot] = EMPTY
        self._mask, self.count = code.let(size.get() - 1), code.register(0)

    def find(self, key: Expr) -> Expr:
        """The key's number, or EMPTY."""
        return self._slots.index(self._slot(key))

    def number(self, key: Expr) -> Expr:
        slot = self._slot(key)
        with self.code.when(self._slots[slot] < 0):
            self._slots[slot], self.keys[self.count.get()] = self.count.get(), key
            self.count.add(1)
        return self._slots.index(slot)

    def _slot(self, key: Expr) -> Expr:
        code = self.code
        low, high = key & like(key, NEXT_ROW - 1), key >> like(key, 32)
        mixed = code.let(low * like(key, rules.KEY_MIX >> 32) ^ high * like(key, rules.KEY_FINISH >> 32))
        mixed = mixed ^ mixed >> like(key, 24)
        slot, searching = code.register(cast(code.index, mixed) & self._mask), code.register(1)
        with code.repeat_while(searching.live() > 0):
            held = self._slots.index(slot.get())
            searching.set(one_if(tirx.And(held >= 0, tirx.NE(self.keys[tirx.max(held, 0)], key)), code.index))
            slot.set(slot.get() + searching.get() & self._mask)
        return slot.get()


def zeroed(array: Array, count: Expr) -> Array:
    for position in array.code.range(count):
        array[position] = 0
    return array


def sorted_places(groups: Array, count: Expr, starts: Array, group_count: Expr) -> Iterator[tuple[Expr, Expr]]:
    """A counting sort, as a loop over each item whose group is not negative, and its place.

    Afterwards group g has the places from `starts[g]` to before `starts[g + 1]`.
    """
    code = groups.code
    # Group g is counted at g + 2, and filling it moves its start, at g + 1, to where it ends.
    zeroed(starts, group_count + 2)
    for item in code.range(count):
        with code.when(groups[item] >= 0):
            starts[groups[item] + 2] += 1
    for group in code.range(group_count):
        starts[group + 2] += starts[group + 1]
    for item in code.range(count):
        with code.when(groups[item] >= 0):
            place = starts.index(groups[item] + 1)
            starts[groups[item] + 1] = place + 1
            yield item, place
