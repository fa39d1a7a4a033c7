"""Handlers for pooling, reductions and the normalisations built on them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np

from poem_compile.frontend.arithmetic import negated, per_channel
from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.tensors import (
    POINT_COUNT,
    Operand,
    Tensor,
    Unsupported,
    along_channels,
    numbered,
    size_of,
    squeezed,
)
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows


class PointCountImplied(Exception):
    """The graph declares any point count, but pools with a window that spans exactly `points`."""

    def __init__(self, points: int) -> None:
        self.points = points


def reduced(build: GraphWriter, x: Tensor, axes: Iterable[int], how: str) -> Tensor:
    """The "max", "min", "sum" or "mean" over some axes, which stay with length 1."""
    axes = sorted(axis % x.ndim for axis in axes)
    if how == "min":
        return negated(build, reduced(build, negated(build, x), axes, "max"))
    factors = [factor for axis in axes for factor in x.outer[axis]]
    roles = {factor.role for factor in factors}
    if "batch" in roles:
        raise Unsupported("it reduces over the batch, so a cloud's answer would depend on the other clouds")
    x = replace(x, outer=tuple(() if axis in axes else outer for axis, outer in enumerate(x.outer)))
    for role in ("neighbours", "rows"):
        if role in roles:
            x = x if x.uses_each_channel_once else build.in_order(x)
            shape = rows.rows_of(x.value)
            if role == "rows" and len(shape) > 1:
                raise Unsupported("it reduces over the centres while keeping their neighbours apart")
            pooled = build.emit("Pool", [x.value], shape[:-1] or rows.CLOUD, x.channels.size, how=how)
            x = replace(x, value=pooled)
    count = math.prod(x.channels.shape[axis] for axis in axes)
    if count > 1:
        x = _across_channels(build, x, axes, "max" if how == "max" else "sum")
        x = build.apply("Div", x, float(count)) if how == "mean" else x
    copies = size_of(factor for factor in factors if factor.role == "repeat")
    return build.apply("Mul", x, build.count(copies)) if how == "sum" and copies != 1 else x


def _across_channels(build: GraphWriter, x: Tensor, axes: list[int], how: str) -> Tensor:
    kept = [1 if axis in axes else extent for axis, extent in enumerate(x.channels.shape)]
    groups = np.moveaxis(x.channels, axes, range(-len(axes), 0)).reshape(math.prod(kept), -1)
    if x.is_constant or (len(groups) > 1 and groups.shape[1] <= max(len(groups), 4)):
        terms = [replace(x, channels=column.reshape(kept)) for column in groups.T]
        return reduce(lambda left, right: build.apply("Max" if how == "max" else "Add", left, right), terms)
    shape = rows.rows_of(x.value)
    totals = [build.emit("Across", [build.take(x.value, group)], shape, 1, how=how) for group in groups]
    return replace(x, value=build.join(totals), channels=numbered(kept))


def _norm(build: GraphWriter, x: Tensor, axes: list[int], op: str) -> Tensor:
    total = reduced(build, build.apply("Abs", x) if op == "L1" else build.apply("Mul", x, x), axes, "sum")
    return build.apply("Sqrt", total) if op == "L2" else total


@handles("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare")
def reduction(build: GraphWriter, call: OnnxCall) -> Operand:
    x, op = call.tensor(), call.node.op_type.removeprefix("Reduce")
    axes = call.sizes(1, "axes") or ([] if call.attribute("noop_with_empty_axes", 0) else list(range(x.ndim)))
    result = _norm(build, x, axes, op) if op in ("L1", "L2", "SumSquare") else reduced(build, x, axes, op.lower())
    return result if call.attribute("keepdims", 1) else squeezed(result, axes)


@handles("GlobalMaxPool", "GlobalAveragePool")
def global_pool(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    return reduced(build, x, range(2, x.ndim), "max" if "Max" in call.node.op_type else "mean")


def spanned_axes(call: OnnxCall, x: Tensor, window: list[int]) -> list[int]:
    """The axes that a pool's or a convolution's window covers whole. It must be 1 wide on the others."""
    ones = [1] * len(window)
    padded = any(call.attribute("pads", [0])) or (call.attribute("auto_pad", "VALID")[:4] == "SAME" and window != ones)
    spanned = []
    steps = zip(window, call.attribute("strides", ones), call.attribute("dilations", ones), strict=True)
    for axis, (width, stride, dilation) in enumerate(steps, 2):
        if x.shape[axis] == POINT_COUNT and width == stride > 1:
            raise PointCountImplied(width)
        if width == x.shape[axis] and (dilation == 1 or width == 1) and not padded:
            spanned.append(axis)
        elif width != 1 or stride != 1 or padded:
            raise Unsupported(
                f"its window {tuple(window)} slides over shape {x.shape}; "
                "it must be 1 wide or span a whole axis, with no stride or padding"
            )
    return spanned


@handles("MaxPool", "AveragePool")
def pool(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    axes = spanned_axes(call, x, list(call.attribute("kernel_shape")))
    return reduced(build, x, axes, "max" if call.node.op_type == "MaxPool" else "mean")


@handles("ArgMax", "ArgMin")
def arg_max(build: GraphWriter, call: OnnxCall) -> Operand:
    axis = call.attribute("axis", 0)
    x = along_channels(call.tensor(), axis, "looks for a position")
    best = reduced(build, x, [axis], "max" if call.node.op_type == "ArgMax" else "min")
    count, last = x.shape[axis], call.attribute("select_last_index", 0)
    positions = np.arange(count).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    candidates = build.apply("Where", build.apply("Equal", x, best), positions, np.array(-1 if last else count))
    result = reduced(build, candidates, [axis], "max" if last else "min")
    return result if call.attribute("keepdims", 1) else squeezed(result, [axis])


@handles("Softmax", "LogSoftmax")
def softmax(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    axes = [call.attribute("axis", -1)] if call.opset >= 13 else range(call.attribute("axis", 1) % x.ndim, x.ndim)
    shifted = build.apply("Sub", x, reduced(build, x, axes, "max"))
    powers = build.apply("Exp", shifted)
    total = reduced(build, powers, axes, "sum")
    if call.node.op_type == "Softmax":
        return build.apply("Div", powers, total)
    return build.apply("Sub", shifted, build.apply("Log", total))


@handles("LayerNormalization", "InstanceNormalization")
def standardise(build: GraphWriter, call: OnnxCall) -> Operand:
    x, parameters = call.tensor(), [call.tensor(position) for position in (1, 2) if call.given(position) is not None]
    if call.node.op_type == "InstanceNormalization":
        axes, parameters = range(2, x.ndim), [per_channel(parameter, x) for parameter in parameters]
    else:
        axes = range(call.attribute("axis", -1) % x.ndim, x.ndim)
    centred = build.apply("Sub", x, reduced(build, x, axes, "mean"))
    variance = reduced(build, build.apply("Mul", centred, centred), axes, "mean")
    deviation = build.apply("Sqrt", build.apply("Add", variance, call.attribute("epsilon", 1e-5)))
    result = build.apply("Div", centred, deviation)
    for op, parameter in zip(("Mul", "Add"), parameters, strict=False):
        result = build.apply(op, result, parameter)
    return result


@handles("LpNormalization")
def lp_normalization(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    length = _norm(build, x, [call.attribute("axis", -1)], f"L{call.attribute('p', 2)}")
    return build.apply("Div", x, build.apply("Where", build.apply("Equal", length, 0.0), 1.0, length))
