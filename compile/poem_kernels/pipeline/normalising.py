"""From the sampled rows to the network's input: strays, centring, scaling and the channels' scales."""

from collections.abc import Sequence

from tvm import tirx

from poem_kernels.builder import Builder, Register
from poem_kernels.pipeline.arrays import Array, double, double_lanes, magnitude, one_if, or_one, root, squared_length
from poem_kernels.pipeline.call import Call
from poem_kernels.pipeline.reading import read_sample
from poem_kernels.vectors import Expr, cast, filled, floor_div, like, rounded_product, smaller, splat, vector
from poem_runtime.preparation import rules

NO_POINT = -1.0  # the squared distance of padding


class Centred:
    """Points' offsets from their mean."""

    def __init__(self, call: Call) -> None:
        self.code = call.code
        *self.xyz, self.squares = call.take_columns(4)
        self.centre = [self.code.register(double(0)) for _ in range(3)]
        self.squared_radius = self.code.register(double(0))

    def measure(self, xyz: Sequence[Array], count: Expr) -> None:
        """Copies of the first point are written after the last, where they change neither a sum nor a maximum."""
        code, lanes = self.code, double_lanes(self.code)
        firsts = [column[0] for column in xyz]
        sums = [code.register(filled(vector("float64", rules.SUM_LANES), 0)) for _ in xyz]
        for column, first in zip(xyz, firsts, strict=True):
            column[count] = splat(first, rules.SUM_LANES)
        for slot in code.range(count, rules.SUM_LANES):
            for column, first, total in zip(xyz, firsts, sums, strict=True):
                total.add(column.vector(slot, rules.SUM_LANES) - splat(first, rules.SUM_LANES))
        means = [code.let(tirx.Div(code.reduce_lanes(tirx.Add, total.get()), double(count))) for total in sums]
        largest = code.register(filled(vector("float64", lanes), 0))
        for slot in code.range(count, lanes):
            offsets = [
                code.let(column.vector(slot, lanes) - splat(first, lanes) - splat(mean, lanes))
                for column, first, mean in zip(xyz, firsts, means, strict=True)
            ]
            for column, offset in zip(self.xyz, offsets, strict=True):
                column[slot] = offset
            self.squares[slot] = square = code.let(squared_length(offsets))
            largest.update(tirx.Max, square)
        self.squares[count] = filled(vector("float64", lanes), NO_POINT)
        self.squared_radius.set(code.reduce_lanes(tirx.Max, largest.get()))
        for centre, first, mean in zip(self.centre, firsts, means, strict=True):
            centre.set(first + mean)


def fill_inputs(call: Call, sampled: Expr, zeros: Expr) -> None:
    code, steps, width = call.code, call.plan.steps, call.plan.width
    read_sample(call, sampled)
    centred = Centred(call)
    count = _drop_strays(call, centred, sampled)
    call.result["points"] = count

    squared_radius = centred.squared_radius.get()
    squared_offset = code.let(squared_length([centre.get() for centre in centred.centre]))

    def origin_is_beyond(squared_radii: Expr) -> Expr:
        return code.let(tirx.And(squared_offset > squared_radii * squared_radius, squared_radius > double(0)))

    with code.when(origin_is_beyond(_squared_gap(code, count))):
        call.zeros_are_missing[0] = 1
    call.result["dropped"] += cast("int32", zeros) * call.zeros_are_missing[0]

    factor = code.let(tirx.Div(double(1), root(or_one(squared_radius))))
    is_far = origin_is_beyond(double(rules.FAR_RADII**2))
    divisors = _channel_divisors(call, count)
    for slot in code.range(count):
        for axis in range(3):
            value = centred.xyz[axis][slot]
            if steps.normalisation == "unit-sphere":
                value = value * factor
            elif steps.normalisation == "none":
                value = tirx.Select(is_far, value, call.xyz[axis][slot])
            call.inputs[slot * width + axis] = value
        for column in range(3, width):
            value = call.sample[column * call.pitch + slot]
            call.inputs[slot * width + column] = tirx.Div(value, divisors[column]) if column in divisors else value
    for position in code.range((steps.points - count) * width):
        call.inputs[count * width + position] = call.inputs[position]


def _squared_gap(code: Builder, count: Expr) -> Expr:
    gap = code.let(double(rules.STRAY_GAP) + tirx.Div(double(rules.STRAY_GAP_IF_FEW), double(count)))
    return code.let(rounded_product(gap, gap))


def _drop_strays(call: Call, centred: Centred, sampled: Expr) -> Expr:
    code = call.code
    usual = tirx.max(floor_div(sampled, rules.STRAYS_ONE_IN), rules.STRAYS_ALLOWED)
    fewest = code.let(sampled - smaller(usual, floor_div(sampled, rules.STRAYS_NEVER_ONE_IN)))
    count, strays, cut = code.register(sampled), code.register(1), code.register(double(0))
    with code.repeat_while(strays.live() > 0):
        centred.measure(call.xyz, count.get())
        _find_gap(code, centred, count.get(), count.get() - fewest, strays, cut)
        with code.when(strays.get() > 0):
            kept = code.register(0)
            for slot in code.range(count.get()):
                call.rows[kept.get()] = call.rows[slot]
                for column in code.range(call.plan.width):
                    call.sample[column * call.pitch + kept.get()] = call.sample[column * call.pitch + slot]
                kept.add(one_if(centred.squares[slot] < cut.get(), code.index))
            count.set(kept.get())
    return count.get()


def _find_gap(code: Builder, centred: Centred, count: Expr, allowed: Expr, strays: Register, cut: Register) -> None:
    """The innermost gap with at most `allowed` points beyond it: how many, and the least squared distance of those.

    An edge moves inwards from the farthest point, each time to the nearest point that no gap parts from it. In a clean
    cloud the first step already passes too many points.
    """
    lanes = double_lanes(code)
    gap = splat(_squared_gap(code, count), lanes)
    edge, passed = code.register(centred.squared_radius.get()), code.register(0)
    strays.set(0)
    with code.repeat_while(passed.live() <= allowed):
        edges = code.let(splat(edge.get(), lanes))
        innermost, next_inside = code.register(edges), code.register(like(edges, NO_POINT))
        by_lane = code.register(filled(vector("int64", lanes), 0))
        for slot in code.range(count, lanes):
            squares = centred.squares.vector(slot, lanes)
            joined = gap * squares >= edges
            by_lane.add(one_if(joined, "int64"))
            innermost.update(tirx.Min, tirx.Select(joined, squares, edges))
            next_inside.update(tirx.Max, tirx.Select(joined, like(edges, NO_POINT), squares))
        passed.set(cast(code.index, code.reduce_lanes(tirx.Add, by_lane.get())))
        moved = code.reduce_lanes(tirx.Min, innermost.get())
        at_gap = code.let(tirx.And(moved >= edge.get(), passed.get() <= allowed))
        edge.set(moved)
        with code.when(at_gap):
            strays.set(passed.get())
            cut.set(moved)
            edge.set(code.reduce_lanes(tirx.Max, next_inside.get()))


def _channel_divisors(call: Call, count: Expr) -> dict[int, Expr]:
    code, steps = call.code, call.plan.steps
    divisors: dict[int, Expr] = {}
    for channel in steps.channels:
        columns, scale = [call.sample + column * call.pitch for column in steps.columns(channel)], steps.scale(channel)
        divisor = double(scale or 1)
        if channel == "colors":
            divisor = _color_unit(code, columns, count, scale or rules.COLOR_UNITS[1])
        elif channel == "intensity" and not scale:
            largest = code.register(double(0))
            for slot in code.range(count):
                largest.update(tirx.Max, magnitude(columns[0][slot]))
            divisor = or_one(largest.get())
        if not scale:
            divisor = tirx.Select(tirx.NE(call.raw, like(call.raw, 0)), divisor, double(1))
        divisors |= dict.fromkeys(steps.columns(channel), code.let(divisor))
    return divisors


def _color_unit(code: Builder, columns: Sequence[Array], count: Expr, usual: float) -> Expr:
    fraction, byte, _ = map(double, rules.COLOR_UNITS)
    votes = [code.register(0) for _ in rules.COLOR_UNITS]
    for slot in code.range(count):
        for value in (column[slot] for column in columns):
            ranges = (
                tirx.And(value > double(0), value < fraction),
                tirx.And(value > fraction, value <= byte),
                value > byte,
            )
            for total, inside in zip(votes, ranges, strict=True):
                total.add(one_if(inside, code.index))
    unit, most = double(usual), code.expression(0)
    for candidate, total in zip(rules.COLOR_UNITS, votes, strict=True):
        unit, most = tirx.Select(total.get() > most, double(candidate), unit), tirx.max(most, total.get())
    return unit
