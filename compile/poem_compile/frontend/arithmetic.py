"""Handlers for arithmetic and logic. Each keeps the order of ONNX's float32 steps, on which thresholds depend."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.tensors import Operand, Tensor, reshaped
from poem_compile.frontend.writer import GraphWriter

QONNX = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
LARGEST_POWER = 8


@handles("Abs", "Sqrt", "Exp", "Log", "Sign", "PRelu", "Sub", "Greater", "GreaterOrEqual", "Equal", "Where")
def same_name(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply(call.node.op_type, *call.tensors())


@handles("Add", "Mul", "Max", "Min", "Sum", "Mean", "And", "Or")
def chain(build: GraphWriter, call: OnnxCall) -> Operand:
    op = {"Sum": "Add", "Mean": "Add", "And": "Min", "Or": "Max"}.get(call.node.op_type, call.node.op_type)
    result = reduce(lambda left, right: build.apply(op, left, right), call.tensors())
    return build.apply("Div", result, float(len(call.inputs))) if call.node.op_type == "Mean" else result


@handles("Less", "LessOrEqual")
def less(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply(call.node.op_type.replace("Less", "Greater"), call.tensor(1), call.tensor(0))


@handles("Not", "Xor")
def differs(build: GraphWriter, call: OnnxCall) -> Operand:
    if call.node.op_type == "Not":
        return build.apply("Equal", call.tensor(), 0.0)
    return build.apply("Equal", build.apply("Equal", *call.tensors()), 0.0)


def negated(build: GraphWriter, x: Tensor) -> Tensor:
    return replace(build.apply("Mul", x, -1.0), kind=x.kind)


@handles("Neg")
def negate(build: GraphWriter, call: OnnxCall) -> Operand:
    return negated(build, call.tensor())


@handles("Reciprocal")
def reciprocal(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("Div", 1.0, call.tensor())


@handles("IsNaN")
def is_nan(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("Equal", build.apply("Equal", call.tensor(), call.tensor()), 0.0)


@handles("IsInf")
def is_inf(build: GraphWriter, call: OnnxCall) -> Operand:
    # Nothing equals NaN, so it stands in for an end that is not looked for.
    ends = {"detect_positive": math.inf, "detect_negative": -math.inf}
    sought = [end if call.attribute(name, 1) else math.nan for name, end in ends.items()]
    return build.apply("Max", *(build.apply("Equal", call.tensor(), end) for end in sought))


@handles("Pow")
def power(build: GraphWriter, call: OnnxCall) -> Operand:
    x, exponent = call.tensors()
    low, high, _ = build.bounds(exponent.value)
    whole, fraction = divmod(abs(low), 1)
    if not exponent.is_constant or low != high or fraction not in (0, 0.5) or not 0 < abs(low) <= LARGEST_POWER:
        return _any_power(build, x, exponent)
    if np.broadcast_shapes(x.channels.shape, exponent.channels.shape) != x.channels.shape or any(exponent.outer):
        x = build.apply("Mul", x, build.apply("Equal", exponent, exponent))  # the exponent's shape widens the result
    factors = [x] * int(whole) + ([build.apply("Sqrt", x)] if fraction else [])
    result = reduce(lambda left, right: build.apply("Mul", left, right), factors)
    return result if low > 0 else build.apply("Div", 1.0, result)


def _any_power(build: GraphWriter, x: Tensor, exponent: Tensor) -> Tensor:
    """exp(y log |x|). A negative x has only whole powers, whose sign is 1 - 2 (y mod 2)."""
    size = build.apply("Exp", build.apply("Mul", exponent, build.apply("Log", build.apply("Abs", x))))
    half = build.apply("Mul", build.apply("Abs", exponent), 0.5)
    odd = build.apply("Abs", build.apply("Sub", half, build.apply("Sub", build.apply("Add", half, 2.0**23), 2.0**23)))
    sign = build.apply("Where", build.apply("Equal", odd, 0.5), -1.0, math.nan)
    sign = build.apply("Where", build.apply("Equal", odd, 0.0), 1.0, sign)
    signed = build.apply("Where", build.apply("Greater", 0.0, x), build.apply("Mul", size, sign), size)
    return build.apply("Where", build.apply("Equal", exponent, 0.0), 1.0, signed)


def with_sign_of(build: GraphWriter, x: Tensor, size: Tensor) -> Tensor:
    if build.bounds(x.value).low >= 0:
        return size
    return build.apply("Where", build.apply("Greater", 0.0, x), negated(build, size), size)


def clipped(build: GraphWriter, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else build.apply("Max", x, low)
    return x if high is None else build.apply("Min", x, high)


@handles("Clip")
def clip(build: GraphWriter, call: OnnxCall) -> Operand:
    if call.opset < 11:
        return clipped(build, call.tensor(), call.attribute("min", -math.inf), call.attribute("max", math.inf))
    return clipped(build, call.tensor(), call.given(1), call.given(2))


def polynomial(build: GraphWriter, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule, with the highest power's coefficient first."""
    result = build.apply("Add", build.apply("Mul", x, coefficients[0]), coefficients[1])
    for coefficient in coefficients[2:]:
        result = build.apply("Add", build.apply("Mul", result, x), coefficient)
    return result


def odd_function(build: GraphWriter, x: Tensor, magnitude: Tensor, series: Sequence[float]) -> Tensor:
    """An odd function from its magnitude. That cancels badly near 0, where x times a series in x squared serves."""
    far = build.apply("Where", build.apply("Greater", x, 0.0), magnitude, negated(build, magnitude))
    small = clipped(build, x, -0.25, 0.25)
    near = build.apply("Mul", small, polynomial(build, build.apply("Mul", small, small), series))
    return build.apply("Where", build.apply("Equal", small, x), near, far)


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A vector shaped to broadcast along axis 1 of x."""
    return reshaped(parameter, [*parameter.shape, *[1] * (x.ndim - 2)])


@handles("BatchNormalization")
def batch_normalization(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    scale, bias, mean, variance = (per_channel(parameter, x) for parameter in call.tensors()[1:])
    # ONNX Runtime's steps: one gain and one shift for each channel, then a multiplication and an addition.
    deviation = build.apply("Sqrt", build.apply("Add", variance, call.attribute("epsilon", 1e-5)))
    gain = build.apply("Mul", build.apply("Div", 1.0, deviation), scale)
    return build.apply("Add", build.apply("Mul", x, gain), build.apply("Sub", bias, build.apply("Mul", mean, gain)))
