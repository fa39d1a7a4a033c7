"""Handlers for elementwise operators. Each keeps the order of ONNX's float32 steps, on which thresholds depend."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.tensors import Operand, Tensor, Unsupported, reshaped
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


@handles("Div")
def divide(build: GraphWriter, call: OnnxCall) -> Operand:
    if call.tensor().kind != "real":
        raise Unsupported("it divides whole numbers; kernels compute in float32")
    return build.apply("Div", *call.tensors())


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


@handles("Pow")
def power(build: GraphWriter, call: OnnxCall) -> Operand:
    x, exponents = call.tensor(), np.unique(call.known(1, "exponent"))
    whole, fraction = divmod(abs(float(exponents[0])), 1)
    if exponents.size > 1 or fraction not in (0, 0.5) or not 0 < whole + fraction <= LARGEST_POWER:
        raise Unsupported(f"its exponent must be one multiple of 1/2 up to {LARGEST_POWER}, not {exponents.tolist()}")
    factors = [x] * int(whole) + ([build.apply("Sqrt", x)] if fraction else [])
    result = reduce(lambda left, right: build.apply("Mul", left, right), factors)
    return result if exponents[0] > 0 else build.apply("Div", 1.0, result)


@handles("Relu")
def relu(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("Max", call.tensor(), 0.0)


@handles("LeakyRelu")
def leaky_relu(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("PRelu", call.tensor(), call.attribute("alpha", 0.01))


def clipped(build: GraphWriter, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else build.apply("Max", x, low)
    return x if high is None else build.apply("Min", x, high)


@handles("Clip")
def clip(build: GraphWriter, call: OnnxCall) -> Operand:
    return clipped(build, call.tensor(), call.given(1), call.given(2))


def polynomial(build: GraphWriter, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule, with the highest power's coefficient first."""
    result = build.apply("Add", build.apply("Mul", x, coefficients[0]), coefficients[1])
    for coefficient in coefficients[2:]:
        result = build.apply("Add", build.apply("Mul", result, x), coefficient)
    return result


@handles("HardSigmoid", "HardSwish")
def hard_sigmoid(build: GraphWriter, call: OnnxCall) -> Operand:
    x, swish = call.tensor(), call.node.op_type == "HardSwish"
    line = polynomial(build, x, [call.attribute("alpha", 1 / 6 if swish else 0.2), call.attribute("beta", 0.5)])
    gate = clipped(build, line, 0.0, 1.0)
    return build.apply("Mul", x, gate) if swish else gate


def _decay(build: GraphWriter, x: Tensor, rate: float) -> Tensor:
    """exp(-rate * |x|), which cannot overflow."""
    return build.apply("Exp", build.apply("Mul", build.apply("Abs", x), -rate))


@handles("Sigmoid")
def sigmoid(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    decay = _decay(build, x, 1.0)
    return build.apply("Div", build.apply("Where", build.apply("Greater", x, 0.0), 1.0, decay), _plus_one(build, decay))


def _plus_one(build: GraphWriter, x: Tensor) -> Tensor:
    return build.apply("Add", x, 1.0)


def _odd_function(build: GraphWriter, x: Tensor, magnitude: Tensor, series: Sequence[float]) -> Tensor:
    """An odd function from its magnitude. That cancels badly near 0, where x times a series in x squared serves."""
    far = build.apply("Where", build.apply("Greater", x, 0.0), magnitude, negated(build, magnitude))
    small = clipped(build, x, -0.25, 0.25)
    near = build.apply("Mul", small, polynomial(build, build.apply("Mul", small, small), series))
    return build.apply("Where", build.apply("Equal", small, x), near, far)


def _tanh(build: GraphWriter, x: Tensor) -> Tensor:
    decay = _decay(build, x, 2.0)
    magnitude = build.apply("Div", build.apply("Sub", 1.0, decay), _plus_one(build, decay))
    return _odd_function(build, x, magnitude, [62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0])


def _erf(build: GraphWriter, x: Tensor) -> Tensor:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = build.apply("Div", 1.0, polynomial(build, build.apply("Abs", x), [0.3275911, 1.0]))
    tail = polynomial(build, t, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0])
    magnitude = build.apply("Sub", 1.0, build.apply("Mul", tail, _decay(build, build.apply("Mul", x, x), 1.0)))
    series = [term * 2 / math.sqrt(math.pi) for term in (1 / 216, -1 / 42, 1 / 10, -1 / 3, 1)]
    return _odd_function(build, x, magnitude, series)


@handles("Tanh", "Erf")
def saturating(build: GraphWriter, call: OnnxCall) -> Operand:
    return (_tanh if call.node.op_type == "Tanh" else _erf)(build, call.tensor())


@handles("Gelu")
def gelu(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    if call.attribute("approximate", "none") == "tanh":
        gain = math.sqrt(2 / math.pi)
        curve = _tanh(build, polynomial(build, x, [0.044715 * gain, 0.0, gain, 0.0]))
    else:
        curve = _erf(build, build.apply("Mul", x, math.sqrt(0.5)))
    return build.apply("Mul", build.apply("Mul", x, 0.5), _plus_one(build, curve))


@handles("Elu")
def elu(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    below = build.apply("Mul", build.apply("Sub", _decay(build, x, 1.0), 1.0), call.attribute("alpha", 1.0))
    return build.apply("Where", build.apply("Greater", x, 0.0), x, below)


@handles("Softplus")
def softplus(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    return build.apply("Add", build.apply("Max", x, 0.0), build.apply("Log", _plus_one(build, _decay(build, x, 1.0))))


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A vector shaped to broadcast along axis 1 of x."""
    return reshaped(parameter, [*parameter.shape, *[1] * (x.ndim - 2)])


@handles("BatchNormalization")
def batch_normalization(build: GraphWriter, call: OnnxCall) -> Operand:
    if call.attribute("training_mode", 0):
        raise Unsupported("it is in training mode; export the network in eval mode")
    x = call.tensor()
    scale, bias, mean, variance = (per_channel(parameter, x) for parameter in call.tensors()[1:])
    # ONNX Runtime's steps: one gain and one shift for each channel, then a multiplication and an addition.
    deviation = build.apply("Sqrt", build.apply("Add", variance, call.attribute("epsilon", 1e-5)))
    gain = build.apply("Mul", build.apply("Div", 1.0, deviation), scale)
    return build.apply("Add", build.apply("Mul", x, gain), build.apply("Sub", bias, build.apply("Mul", mean, gain)))


def _bipolar(build: GraphWriter, x: Tensor) -> Tensor:
    return build.apply("Where", build.apply("GreaterOrEqual", x, 0.0), 1.0, -1.0)


@handles("BipolarQuant", domains=QONNX)
def bipolar_quant(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("Mul", _bipolar(build, call.tensor(0)), call.tensor(1))


def _rounded(build: GraphWriter, x: Tensor) -> Tensor:
    """Round halves to even, for |x| <= 2**22: around 1.5 * 2**23 every float32 is a whole number."""
    return build.apply("Sub", build.apply("Add", x, 1.5 * 2**23), 1.5 * 2**23)


@handles("Quant", "IntQuant", domains=QONNX)
def quant(build: GraphWriter, call: OnnxCall) -> Operand:
    x, scale, zero_point = call.tensors()[:3]
    bits, signed, narrow = call.known(3, "bit width").item(), call.attribute("signed", 1), call.attribute("narrow", 0)
    if bits > 22 or call.attribute("rounding_mode", "ROUND").upper() not in ("ROUND", "HALF_EVEN"):
        raise Unsupported("only rounding to the nearest of up to 22 bits is supported")
    shifted = build.apply("Add", build.apply("Div", x, scale), zero_point)
    if bits == 1 and signed:
        levels = _bipolar(build, shifted)
    else:
        low, high = (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1 - narrow)
        levels = _rounded(build, clipped(build, shifted, float(low), float(high)))
    return build.apply("Mul", build.apply("Sub", levels, zero_point), scale)
