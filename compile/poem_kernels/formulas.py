"""Fused elementwise arithmetic, written as reals or compared with thresholds and packed."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.layouts import ELEMENT_BYTES, Table
from poem_kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    dtype_of,
    floor_div,
    intrinsic,
    lanes_of,
    like,
    multiply_add,
    reinterpret,
    rounded_product,
    splat,
    vector,
)

# An operator and the numbers of its arguments: first come the operands, then each step's result.
Step = tuple[str, tuple[int, ...]]

REAL_VECTORS = 4
# More repeated vectors than this would only be spilled, so they are loaded where they are used.
HOISTED_VECTORS = 16
# Up to this width each word of a threshold gets its own code, which compares with a high cut only where there is one.
UNROLLED_CHANNELS = 256
# How often, roughly, an operator's expression holds its argument, and the most terms that TVM is let see at once.
USES_OF_ARGUMENT = {"PRelu": 3, "Exp": 30, "Log": 150}
MOST_TERMS = 100


class Cuts(NamedTuple):
    """A threshold on reals: the bit is (x > low) xor (x > high) xor flip."""

    low: Table
    high: Table | None
    flips: Pointer | None
    two_sided: tuple[int, ...]  # the channels whose high cut is finite

    def needs_high(self, channel: Expr, lanes: int) -> bool:
        """Whether the vector from `channel` may have such a channel. They are rare: each takes a negative slope."""
        if isinstance(channel, int):
            return any(channel <= other < channel + lanes for other in self.two_sided)
        return bool(self.two_sided)

    @property
    def tables(self) -> list[Table]:
        return [table for table in (self.low, self.high) if table]

    def words(self, code: Builder, channels: int) -> Iterator[list[Expr]]:
        """A loop over the words of a row, each as its vectors' first channels."""
        unrolled = bool(self.high) and channels <= UNROLLED_CHANNELS
        return _vector_groups(code, channels, 64 // code.schedule.real_lanes, unrolled)

    def mask(self, code: Builder, value: Expr, bounds: Sequence[Expr], channel: Expr) -> Expr:
        above = [value > bound for bound in bounds]
        return code.let(tirx.BitwiseXor(*above) if self.needs_high(channel, lanes_of(value)) else above[0])

    def store(self, code: Builder, row: Pointer, channel: Expr, masks: Sequence[Expr]) -> None:
        word, byte = code.schedule.pack(code, masks), floor_div(channel, 8)
        code.store(row + byte, word ^ code.load(dtype_of(word), self.flips + byte) if self.flips else word)


def _vector_groups(code: Builder, channels: int, width: int, unrolled: bool = False) -> Iterator[list[Expr]]:
    lanes = code.schedule.real_lanes
    for first, vectors in code.chunks(ceil_div(channels, lanes), width, unrolled):
        yield [(first + number) * lanes for number in range(vectors)]


def formula(
    code: Builder, operands: tuple[Table, ...], steps: tuple[Step, ...], cuts: Cuts | None, output: Table, rows: Expr
) -> None:
    tables = [*operands, *(cuts.tables if cuts else [])]
    for channels in cuts.words(code, output.channels) if cuts else _vector_groups(code, output.channels, REAL_VECTORS):
        repeated = [number for number, table in enumerate(tables) if table.repeats][: HOISTED_VECTORS // len(channels)]
        hoisted = {n: [_load(code, tables[n], tables[n].start, channel) for channel in channels] for n in repeated}
        for row in code.range(rows):
            starts = [table.row(code, row) for table in tables]
            target = output.row(code, row)
            masks = []
            for position, channel in enumerate(channels):
                loaded = [
                    hoisted[n][position] if n in hoisted else _load(code, table, starts[n], channel)
                    for n, table in enumerate(tables)
                ]
                values, bounds = loaded[: len(operands)], loaded[len(operands) :]
                for (op, arguments), keep in zip(steps, _keepers(code, len(operands), steps), strict=True):
                    values.append(keep(OPERATORS[op](code, *(values[number] for number in arguments))))
                if cuts:
                    masks.append(cuts.mask(code, values[-1], bounds, channel))
                else:
                    code.store(target + channel * 4, values[-1])
            if cuts:
                cuts.store(code, target, channels[0], masks)


def _keepers(code: Builder, operands: int, steps: Sequence[Step]) -> Iterator[Callable[[Expr], Expr]]:
    """How to hold each step's result.

    TVM's code generator analyses a variable by writing out its whole value at each use, which takes time and memory
    exponential in the length of a formula. It cannot see through a register, so a value that has grown large gets one.
    """
    terms = [1] * operands
    for op, arguments in steps:
        size = 1 + USES_OF_ARGUMENT.get(op, 1) * sum(terms[number] for number in arguments)
        terms.append(size if size <= MOST_TERMS else 1)
        yield code.let if size <= MOST_TERMS else lambda value: code.register(value).get()


def threshold_around_centres(
    code: Builder, edges: Table, op: str, centres: Table, cuts: Cuts, starts: Pointer, output: Table, count: Expr
) -> None:
    """The threshold of edge + centre, or of edge - centre. A centre moves into the cuts, once for all of its edges."""
    for channels in cuts.words(code, output.channels):
        for centre in code.range(count):
            bounds = []
            for channel in channels:
                own = _load(code, centres, centres.row(code, centre), channel)
                shift = own if op == "Sub" else code.let(own * like(own, -1))
                bounds.append(
                    [_sum_rounded_down(code, shift, _load(code, cut, cut.start, channel)) for cut in cuts.tables]
                )
            first = code.load_index(starts, centre)
            for edge in code.range(code.load_index(starts, centre + 1) - first):
                start = edges.row(code, first + edge)
                masks = [
                    cuts.mask(code, _load(code, edges, start, channel), moved, channel)
                    for channel, moved in zip(channels, bounds, strict=True)
                ]
                cuts.store(code, output.row(code, first + edge), channels[0], masks)


def _sum_rounded_down(code: Builder, centre: Expr, cut: Expr) -> Expr:
    """Rounded to nearest, a cut just below 0 would vanish into the centre, and the centre's own edge would fail it."""
    total = code.let(centre + cut)
    bits = code.let(reinterpret(vector("int32", lanes_of(total)), total))
    below = bits - (bits >> like(bits, 31) | like(bits, 1))
    return code.let(tirx.Select(total - centre > cut, reinterpret(dtype_of(total), below), total))


def _load(code: Builder, table: Table, row: Pointer, channel: Expr) -> Expr:
    lanes = code.schedule.real_lanes
    if table.channels == 1:
        value = splat(code.load(table.element, row), lanes)
    else:
        value = code.load(vector(table.element, lanes), row + channel * ELEMENT_BYTES[table.element])
    return value if table.element == "float32" else code.let(cast("float32", cast("int32", value)))


def _truth(mask: Expr, model: Expr) -> Expr:
    return tirx.Select(mask, like(model, 1), like(model, 0))


def _polynomial(x: Expr, coefficients: list[float]) -> Expr:
    value = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = multiply_add(value, x, like(x, coefficient))
    return value


def _exp(code: Builder, x: Expr) -> Expr:
    """e^x = 2^n e^r, where n is the nearest whole x / ln 2 and |r| < 0.35 suits a short Taylor series."""
    x = code.let(code.schedule.minimum(like(x, 89), code.schedule.maximum(like(x, -104), x)))
    # Adding 150.5 before truncating rounds to nearest without a rounding instruction, which ARMv7 lacks.
    whole = cast("int32", multiply_add(x, like(x, 1 / math.log(2)), like(x, 150.5)))
    n = code.let(whole - like(whole, 150))
    leading = 0.693359375  # ln 2 to 9 bits, so that n times it is exact
    r = multiply_add(cast("float32", n), like(x, -leading), x)
    r = code.let(multiply_add(cast("float32", n), like(x, leading - math.log(2)), r))
    value = _polynomial(r, [1 / math.factorial(power) for power in range(8)])
    # 2^n comes in two factors, since n may lie outside the range of exponents.
    half = code.let(n >> like(n, 1))
    for exponent in (half, n - half):
        value = value * reinterpret(dtype_of(x), (exponent + like(n, 127)) << like(n, 23))
    return value


def _log(code: Builder, x: Expr) -> Expr:
    """ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)) for x = 2^n m, with m between sqrt(1/2) and sqrt(2)."""
    tiny = code.let(x < like(x, 2.0**-126))
    bits = code.let(reinterpret(vector("int32", lanes_of(x)), tirx.Select(tiny, x * like(x, 2.0**24), x)))
    root_half = 0x3F3504F3
    n = code.let((bits - like(bits, root_half)) >> like(bits, 23))
    m = code.let(reinterpret(dtype_of(x), bits - (n << like(n, 23))))
    s = code.let((m - like(m, 1)) / (m + like(m, 1)))
    series = s * _polynomial(code.let(s * s), [2 / odd for odd in range(1, 11, 2)])
    exponent = cast("float32", n) - tirx.Select(tiny, like(x, 24), like(x, 0))
    value = multiply_add(exponent, like(x, math.log(2)), series)
    ordinary = tirx.And(x > like(x, 0), x < like(x, math.inf))
    # The square root is NaN below 0, and keeps infinity and NaN.
    special = tirx.Select(tirx.EQ(x, like(x, 0)), like(x, -math.inf), intrinsic(dtype_of(x), "sqrt", x))
    return tirx.Select(ordinary, value, special)


OPERATORS: dict[str, Callable[..., Expr]] = {
    "Real": lambda code, counts: counts,  # loading has converted them
    "Add": lambda code, a, b: a + b,
    "Sub": lambda code, a, b: a - b,
    "Mul": lambda code, a, b: rounded_product(a, b),
    "Div": lambda code, a, b: tirx.Div(a, b),
    "Max": lambda code, a, b: code.schedule.maximum(a, b),
    "Min": lambda code, a, b: code.schedule.minimum(a, b),
    "Abs": lambda code, x: intrinsic(dtype_of(x), "fabs", x),
    "Sqrt": lambda code, x: intrinsic(dtype_of(x), "sqrt", x),
    "Exp": _exp,
    "Log": _log,
    "PRelu": lambda code, x, slope: tirx.Select(x > like(x, 0), x, rounded_product(x, slope)),
    "Greater": lambda code, a, b: _truth(a > b, a),
    "GreaterOrEqual": lambda code, a, b: _truth(a >= b, a),
    "Equal": lambda code, a, b: _truth(tirx.EQ(a, b), a),
    "Where": lambda code, condition, a, b: tirx.Select(tirx.EQ(condition, like(condition, 0)), b, a),
}
