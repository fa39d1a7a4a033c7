"""Handlers for activations, written in the row graph's few elementwise operators."""

import math

from poem_compile.frontend.arithmetic import clipped, odd_function, polynomial
from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.tensors import Operand, Tensor
from poem_compile.frontend.writer import GraphWriter


@handles("Relu")
def relu(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("Max", call.tensor(), 0.0)


@handles("LeakyRelu")
def leaky_relu(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("PRelu", call.tensor(), call.attribute("alpha", 0.01))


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
    return _sigmoid(build, call.tensor())


@handles("Swish")
def swish(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    return build.apply("Mul", x, _sigmoid(build, build.apply("Mul", x, call.attribute("alpha", 1.0))))


def _sigmoid(build: GraphWriter, x: Tensor) -> Tensor:
    decay = _decay(build, x, 1.0)
    return build.apply("Div", build.apply("Where", build.apply("Greater", x, 0.0), 1.0, decay), _plus_one(build, decay))


def _plus_one(build: GraphWriter, x: Tensor) -> Tensor:
    return build.apply("Add", x, 1.0)


def _tanh(build: GraphWriter, x: Tensor) -> Tensor:
    decay = _decay(build, x, 2.0)
    magnitude = build.apply("Div", build.apply("Sub", 1.0, decay), _plus_one(build, decay))
    return odd_function(build, x, magnitude, [62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0])


def _erf(build: GraphWriter, x: Tensor) -> Tensor:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = build.apply("Div", 1.0, polynomial(build, build.apply("Abs", x), [0.3275911, 1.0]))
    tail = polynomial(build, t, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0])
    magnitude = build.apply("Sub", 1.0, build.apply("Mul", tail, _decay(build, build.apply("Mul", x, x), 1.0)))
    series = [term * 2 / math.sqrt(math.pi) for term in (1 / 216, -1 / 42, 1 / 10, -1 / 3, 1)]
    return odd_function(build, x, magnitude, series)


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


@handles("Elu", "Celu", "Selu")
def elu(build: GraphWriter, call: OnnxCall) -> Operand:
    x, op = call.tensor(), call.node.op_type
    alpha = call.attribute("alpha", 1.6732632 if op == "Selu" else 1.0)
    below = build.apply("Mul", build.apply("Sub", _decay(build, x, 1 / alpha if op == "Celu" else 1.0), 1.0), alpha)
    result = build.apply("Where", build.apply("Greater", x, 0.0), x, below)
    return build.apply("Mul", result, call.attribute("gamma", 1.050701)) if op == "Selu" else result


@handles("Softplus")
def softplus(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    return build.apply("Add", build.apply("Max", x, 0.0), build.apply("Log", _plus_one(build, _decay(build, x, 1.0))))


@handles("Mish")
def mish(build: GraphWriter, call: OnnxCall) -> Operand:
    """tanh(log(1 + e)) = n / (n + 2) for n = e (e + 2). With e = exp(x), that is 1 long before x = 20."""
    x = call.tensor()
    growth = build.apply("Exp", build.apply("Min", x, 20.0))
    n = build.apply("Mul", growth, build.apply("Add", growth, 2.0))
    return build.apply("Mul", x, build.apply("Div", n, build.apply("Add", n, 2.0)))


@handles("Softsign")
def softsign(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("Div", call.tensor(), _plus_one(build, build.apply("Abs", call.tensor())))


@handles("ThresholdedRelu")
def thresholded_relu(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    return build.apply("Where", build.apply("Greater", x, call.attribute("alpha", 1.0)), x, 0.0)


@handles("Shrink")
def shrink(build: GraphWriter, call: OnnxCall) -> Operand:
    x, limit, bias = call.tensor(), call.attribute("lambd", 0.5), call.attribute("bias", 0.0)
    above = build.apply("Where", build.apply("Greater", x, limit), build.apply("Sub", x, bias), 0.0)
    return build.apply("Where", build.apply("Greater", -limit, x), build.apply("Add", x, bias), above)
