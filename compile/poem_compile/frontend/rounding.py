"""Handlers for operators that round: to whole numbers, to remainders and to the levels of a quantiser."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from poem_compile.frontend.arithmetic import QONNX, clipped, with_sign_of
from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.knowledge import EXACT_WHOLE, Bounds
from poem_compile.frontend.tensors import Operand, Tensor, Unsupported, lift, reshaped, with_rank
from poem_compile.frontend.writer import GraphWriter

ALL_WHOLE = 2.0**23  # from here up, every float32 is a whole number


def _noted(build: GraphWriter, result: Tensor, x: Tensor, rounding: Callable[[float], Any]) -> Tensor:
    """Interval arithmetic cannot see that the steps round, but rounding keeps order, so the bounds follow from x's."""
    low, high, _ = build.bounds(x.value)
    return build.bounded(result, Bounds(float(rounding(low)), float(rounding(high)), True))


def rounded_small(build: GraphWriter, x: Tensor) -> Tensor:
    """Round halves to even, for |x| <= 2**22, by a visit to where every float32 is whole."""
    return _noted(build, build.apply("Sub", build.apply("Add", x, 1.5 * ALL_WHOLE), 1.5 * ALL_WHOLE), x, np.rint)


def rounded(build: GraphWriter, x: Tensor) -> Tensor:
    bounds = build.bounds(x.value)
    if bounds.whole:
        return x
    if bounds.within(-0.5, 1.25):  # a comparison, so that DoReFa's 2 * round(x) - 1 is seen to be a sign
        return build.apply("Greater", x, 0.5)
    if bounds.size <= ALL_WHOLE / 2:
        return rounded_small(build, x)
    size = build.apply("Abs", x)
    nearest = with_sign_of(build, x, build.apply("Sub", build.apply("Add", size, ALL_WHOLE), ALL_WHOLE))
    return _noted(build, build.apply("Where", build.apply("Greater", size, ALL_WHOLE), x, nearest), x, np.rint)


def floored(build: GraphWriter, x: Tensor) -> Tensor:
    nearest = rounded(build, x)
    return _noted(build, build.apply("Sub", nearest, build.apply("Greater", nearest, x)), x, np.floor)


def truncated(build: GraphWriter, x: Tensor) -> Tensor:
    if build.bounds(x.value).whole:
        return x
    return _noted(build, with_sign_of(build, x, floored(build, build.apply("Abs", x))), x, np.trunc)


@handles("Round", "Floor", "Ceil")
def to_whole(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    if call.node.op_type != "Ceil":
        return (rounded if call.node.op_type == "Round" else floored)(build, x)
    nearest = rounded(build, x)
    return _noted(build, build.apply("Add", nearest, build.apply("Greater", x, nearest)), x, np.ceil)


@handles("Cast", "CastLike")
def cast(build: GraphWriter, call: OnnxCall) -> Operand:
    dtype = call.result_type
    if isinstance(known := call.given(0), np.ndarray):
        if known.dtype != object:
            return known.astype(dtype.numpy())
        if dtype.is_integer():
            return known
        x = with_rank(lift(build.count(known.item())), known.ndim)
    else:
        x = call.tensor()
    if dtype == ir.DataType.BOOL:
        return x if x.kind == "truth" else build.apply("Greater", build.apply("Abs", x), 0.0)
    if dtype.is_integer():
        return truncated(build, x) if x.kind == "real" else x
    if dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        raise Unsupported(f"it rounds values to {dtype.name.lower()}; kernels compute in float32")
    return x


def whole_quotient(build: GraphWriter, x: Tensor, divisor: Operand) -> Tensor:
    """Rounded towards 0. While x is exact in float32, a quotient never rounds up to the next whole number."""
    size = build.bounds(x.value).size
    if size > EXACT_WHOLE:
        raise Unsupported(f"it divides whole numbers that may be above {EXACT_WHOLE:,}; clip them first")
    quotient = build.apply("Div", x, divisor)
    if build.bounds(quotient.value).size > size:
        quotient = build.bounded(quotient, Bounds(-size, size))
    return truncated(build, quotient)


@handles("Div")
def divide(build: GraphWriter, call: OnnxCall) -> Operand:
    x, divisor = call.tensors()
    return build.apply("Div", x, divisor) if x.kind == "real" else whole_quotient(build, x, divisor)


@handles("Mod")
def remainder(build: GraphWriter, call: OnnxCall) -> Operand:
    x, divisor = call.tensors()
    size, step = build.apply("Abs", x), build.apply("Abs", divisor)
    times = floored(build, build.apply("Div", size, step)) if x.kind == "real" else whole_quotient(build, size, step)
    rest = build.apply("Sub", size, build.apply("Mul", times, step))
    # A real quotient may have been rounded up to a whole number.
    rest = with_sign_of(
        build, x, build.apply("Where", build.apply("Greater", 0.0, rest), build.apply("Add", rest, step), rest)
    )
    signs = build.bounds(x.value)
    if not call.attribute("fmod", 0):  # the remainder takes the divisor's sign
        opposed = build.apply("Greater", 0.0, build.apply("Mul", rest, divisor))
        rest, signs = (
            build.apply("Where", opposed, build.apply("Add", rest, divisor), rest),
            build.bounds(divisor.value),
        )
    whole = x.kind != "real"
    most = build.bounds(divisor.value).size - whole
    return build.bounded(rest, Bounds(-most if signs.low < 0 else 0, most if signs.high > 0 else 0, whole))


def _along_axis(call: OnnxCall, position: int) -> Tensor:
    """A quantiser's scale or zero point, shaped to broadcast against its input."""
    if call.attribute("block_size", 0):
        raise Unsupported("it quantises in blocks; use one scale for the tensor or for each channel")
    parameter = lift(0.0) if call.given(position) is None else call.tensor(position)
    count, rank = math.prod(parameter.shape), call.tensor().ndim
    return reshaped(parameter, [] if count == 1 else [count, *[1] * (rank - 1 - call.attribute("axis", 1) % rank)])


@handles("QuantizeLinear")
def quantize_linear(build: GraphWriter, call: OnnxCall) -> Operand:
    if not call.result_type.is_integer() or call.result_type.bitwidth not in (8, 16):
        raise Unsupported(f"it rounds values to {call.result_type.name.lower()}; use whole numbers of 8 or 16 bits")
    limits = np.iinfo(call.result_type.numpy())
    steps = clipped(build, build.apply("Div", call.tensor(), _along_axis(call, 1)), -(2.0**20), 2.0**20)
    shifted = build.apply("Add", rounded_small(build, steps), _along_axis(call, 2))
    return clipped(build, shifted, float(limits.min), float(limits.max))


@handles("DequantizeLinear")
def dequantize_linear(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("Mul", build.apply("Sub", call.tensor(), _along_axis(call, 2)), _along_axis(call, 1))


def _bipolar(build: GraphWriter, x: Tensor) -> Tensor:
    return build.apply("Where", build.apply("GreaterOrEqual", x, 0.0), 1.0, -1.0)


@handles("BipolarQuant", domains=QONNX)
def bipolar_quant(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.apply("Mul", _bipolar(build, call.tensor(0)), call.tensor(1))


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
        levels = rounded_small(build, clipped(build, shifted, float(low), float(high)))
    return build.apply("Mul", build.apply("Sub", levels, zero_point), scale)
