"""The nearest of some points to any place, found among slabs across their longest axis."""

from collections.abc import Iterator, Sequence

from tvm import tirx

from poem_kernels.pipeline.arrays import PADDING, Array, double, double_lanes, magnitude, or_one, root, squared_length
from poem_kernels.pipeline.call import Call
from poem_kernels.vectors import Expr, cast, filled, smaller, splat, vector

POINTS_A_SLAB = 8
FIRST_LOOK = 32  # the points around a place's slab that give the first bound
FAR = 1e300
SLACK = 1 + 1e-9  # covers the rounding of a distance


class Slabs:
    """The points are sorted by slab, so the slabs within any distance of a place are one run of memory."""

    def __init__(self, call: Call, xyz: Sequence[Array], count: Expr) -> None:
        """Places are measured from the first point, which keeps the detail of map coordinates."""
        code = self.code = call.code
        self.count, self.slabs = count, max(call.plan.steps.points // POINTS_A_SLAB, 1)
        self.origin = [column[0] for column in xyz]
        *self.xyz, self.slots = call.take_columns(4)
        self.starts = Array.take(code, "int32", self.slabs + 2)

        def point(slot: Expr) -> list[Expr]:
            return self._from_origin([column[slot] for column in xyz])

        lows, highs = ([code.register(double(0)) for _ in xyz] for _ in range(2))
        for slot in code.range(count):
            for low, high, value in zip(lows, highs, point(slot), strict=True):
                low.update(tirx.Min, value)
                high.update(tirx.Max, value)
        sides = [code.let(high.get() - low.get()) for low, high in zip(lows, highs, strict=True)]
        self.longest = code.let(sides[0] >= tirx.Max(sides[1], sides[2])), code.let(sides[1] >= sides[2])
        self.low = self._along([low.get() for low in lows])
        self.scale = code.let(tirx.Div(double(self.slabs), tirx.Max(or_one(self._along(sides)), double(1 / FAR))))

        # A counting sort. Slab s is counted at s + 2, and filling it moves its start from s + 1 to where it ends.
        for slab in code.range(self.slabs + 2):
            self.starts[slab] = 0
        for slot in code.range(count):
            self.starts[self._slab(self._along(point(slot))) + 2] += 1
        for slab in code.range(self.slabs):
            self.starts[slab + 2] += self.starts[slab + 1]
        for slot in code.range(count):
            values = point(slot)
            slab = self._slab(self._along(values))
            position = self.starts[slab + 1]
            self.starts[slab + 1] = position + 1
            for column, value in zip((*self.xyz, self.slots), (*values, double(slot)), strict=True):
                column[position] = value
        for column in (*self.xyz, self.slots):
            column[count] = splat(column[0], PADDING // 2)

    def nearest(self, place: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The nearest point's slot, of equals the lowest, and its squared distance."""
        code, lanes = self.code, double_lanes(self.code)
        place = self._from_origin(place)
        along, far = self._along(place), filled(vector("float64", lanes), FAR)
        least, slots = code.register(far), code.register(far)
        first = tirx.max(smaller(self.starts.index(self._slab(along)), self.count - 1) - FIRST_LOOK // 2, 0)
        for _, squares in self._distances(place, first, smaller(first + FIRST_LOOK, self.count)):
            least.update(tirx.Min, squares)
        reach = code.let((root(code.reduce_lanes(tirx.Min, least.get())) + magnitude(along)) * double(SLACK))
        reach = code.let(reach - magnitude(along))
        first, end = self.starts.index(self._slab(along - reach)), self.starts.index(self._slab(along + reach) + 1)
        least.set(far)
        for position, squares in self._distances(place, first, end):
            own, best = self.slots.vector(position, lanes), slots.get()
            if_equal = tirx.Select(squares > least.get(), best, tirx.Min(own, best))
            slots.set(tirx.Select(squares < least.get(), own, if_equal))
            least.update(tirx.Min, squares)
        square = code.reduce_lanes(tirx.Min, least.get())
        slot = code.reduce_lanes(tirx.Min, tirx.Select(least.get() > splat(square, lanes), far, slots.get()))
        return cast("int32", slot), square

    def _distances(self, place: Sequence[Expr], first: Expr, end: Expr) -> Iterator[tuple[Expr, Expr]]:
        code, lanes = self.code, double_lanes(self.code)
        first = code.let(first)
        for step in code.range(end - first, lanes):
            pairs = zip(place, self.xyz, strict=True)
            offsets = [code.let(splat(value, lanes) - column.vector(first + step, lanes)) for value, column in pairs]
            yield first + step, code.let(squared_length(offsets))

    def _from_origin(self, place: Sequence[Expr]) -> list[Expr]:
        return [self.code.let(value - start) for value, start in zip(place, self.origin, strict=True)]

    def _along(self, values: Sequence[Expr]) -> Expr:
        is_x, is_y = self.longest
        return self.code.let(tirx.Select(is_x, values[0], tirx.Select(is_y, values[1], values[2])))

    def _slab(self, along: Expr) -> Expr:
        place = tirx.Min(tirx.Max((along - self.low) * self.scale, double(0)), double(self.slabs - 1))
        return self.code.let(cast("int32", place))
