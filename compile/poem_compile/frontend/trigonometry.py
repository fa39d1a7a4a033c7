"""Handlers for the circular and hyperbolic functions and their inverses, as series that hold to float32's rounding."""

import math

from poem_compile.frontend.arithmetic import clipped, odd_function, polynomial, with_sign_of
from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.rounding import rounded_small
from poem_compile.frontend.tensors import Operand, Tensor
from poem_compile.frontend.writer import GraphWriter

# Pi as a sum. The first three parts have 8 bits, so their multiples are exact for angles up to 100,000.
PI_PARTS = (201 / 2**6, 253 / 2**18, 170 / 2**26, math.pi - 201 / 2**6 - 253 / 2**18 - 170 / 2**26)
SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6, -1, -1)]  # within 1e-9 up to pi / 2
ARCTANGENT_SERIES = [(-1) ** n / (2 * n + 1) for n in range(8, -1, -1)]  # within 3e-9 up to tan(pi / 8)


def _odd_series(build: GraphWriter, x: Tensor, series: list[float]) -> Tensor:
    return build.apply("Mul", x, polynomial(build, build.apply("Mul", x, x), series))


def _sine(build: GraphWriter, x: Tensor, phase: float = 0.0) -> Tensor:
    """sin(x + phase * pi) = (-1)^k sin(x - (k - phase) pi), with the whole k that leaves at most a right angle."""
    k = rounded_small(build, polynomial(build, x, [1 / math.pi, phase]))
    turns, angle = build.apply("Sub", k, phase) if phase else k, x
    for part in PI_PARTS:
        angle = build.apply("Sub", angle, build.apply("Mul", turns, part))
    half = build.apply("Mul", k, 0.5)
    parity = polynomial(build, build.apply("Abs", build.apply("Sub", half, rounded_small(build, half))), [-4.0, 1.0])
    return build.apply("Mul", _odd_series(build, clipped(build, angle, -2.0, 2.0), SINE_SERIES), parity)


@handles("Sin", "Cos")
def sine(build: GraphWriter, call: OnnxCall) -> Operand:
    return _sine(build, call.tensor(), 0.5 if call.node.op_type == "Cos" else 0.0)


@handles("Tan")
def tangent(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("Div", _sine(build, call.tensor()), _sine(build, call.tensor(), 0.5))


def _arctangent(build: GraphWriter, x: Tensor) -> Tensor:
    """By atan(x) = pi / 2 - atan(1 / x) above 1, and atan(t) = 2 atan(t / (1 + sqrt(1 + t^2)))."""
    size = build.apply("Abs", x)
    t = build.apply("Min", size, build.apply("Div", 1.0, size))
    halved = build.apply("Div", t, build.apply("Add", _hypotenuse(build, t), 1.0))
    angle = build.apply("Mul", _odd_series(build, halved, ARCTANGENT_SERIES), 2.0)
    steep = build.apply("Greater", size, 1.0)
    return with_sign_of(build, x, build.apply("Where", steep, build.apply("Sub", math.pi / 2, angle), angle))


def _hypotenuse(build: GraphWriter, x: Tensor) -> Tensor:
    return build.apply("Sqrt", build.apply("Add", build.apply("Mul", x, x), 1.0))


@handles("Atan", "Asin", "Acos")
def inverse(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    if call.node.op_type == "Atan":
        return _arctangent(build, x)
    below, above = build.apply("Sub", 1.0, x), build.apply("Add", x, 1.0)
    if call.node.op_type == "Asin":
        return _arctangent(build, build.apply("Div", x, build.apply("Sqrt", build.apply("Mul", below, above))))
    return build.apply("Mul", _arctangent(build, build.apply("Sqrt", build.apply("Div", below, above))), 2.0)


@handles("Sinh", "Cosh")
def hyperbolic(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    growth = build.apply("Exp", build.apply("Abs", x))
    halves = build.apply("Mul", growth, 0.5), build.apply("Div", 0.5, growth)
    if call.node.op_type == "Cosh":
        return build.apply("Add", *halves)
    return odd_function(build, x, build.apply("Sub", *halves), [1 / 5040, 1 / 120, 1 / 6, 1.0])


@handles("Asinh", "Acosh", "Atanh")
def inverse_hyperbolic(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    if call.node.op_type == "Acosh":
        roots = [build.apply("Sqrt", build.apply(op, x, 1.0)) for op in ("Sub", "Add")]
        return build.apply("Log", build.apply("Add", x, build.apply("Mul", *roots)))
    size = build.apply("Abs", x)
    if call.node.op_type == "Asinh":
        # The square of a large x would overflow, and there the hypotenuse is x itself.
        root = build.apply("Max", _hypotenuse(build, build.apply("Min", size, 1e9)), size)
        magnitude = build.apply("Log", build.apply("Add", size, root))
        return odd_function(build, x, magnitude, [35 / 1152, -5 / 112, 3 / 40, -1 / 6, 1.0])
    ratio = build.apply("Div", build.apply("Add", size, 1.0), build.apply("Sub", 1.0, size))
    magnitude = build.apply("Mul", build.apply("Log", ratio), 0.5)
    return odd_function(build, x, magnitude, [1 / odd for odd in range(11, 0, -2)])
