"""Handlers for pooling and reductions."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np

from poem_compile.frontend.arithmetic import negated
from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.rounding import whole_quotient
from poem_compile.frontend.tensors import (
    USE_GEOMETRY,
    Operand,
    Size,
    Tensor,
    Unsupported,
    along_channels,
    numbered,
    size_of,
    squeezed,
)
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows


def reduced(build: GraphWriter, x: Tensor, axes: Iterable[int], how: str) -> Tensor:
    """The "max", "min", "sum" or "mean" over some axes, which stay with length 1."""
    axes = sorted(axis % x.ndim for axis in axes)
    if how == "min":
        return negated(build, reduced(build, negated(build, x), axes, "max"))
    factors = [factor for axis in axes for factor in x.outer[axis]]
    roles = {factor.role for factor in factors}
    if "batch" in roles:
        raise Unsupported("it reduces over the batch, so a cloud's answer would depend on the other clouds")
    if "slides" in roles:
        raise build.sliding()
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
    if count == 0:
        raise Unsupported("it reduces an empty axis")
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


def norm(build: GraphWriter, x: Tensor, axes: list[int], op: str) -> Tensor:
    total = reduced(build, build.apply("Abs", x) if op == "L1" else build.apply("Mul", x, x), axes, "sum")
    return build.apply("Sqrt", total) if op == "L2" else total


def reduced_axes(call: OnnxCall) -> list[int]:
    every = [] if call.attribute("noop_with_empty_axes", 0) else list(range(call.tensor().ndim))
    return call.sizes(1, "axes") or every


@handles(
    *(f"Reduce{op}" for op in ("Max", "Min", "Sum", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp", "Prod"))
)
def reduction(build: GraphWriter, call: OnnxCall) -> Operand:
    x, op, axes = call.tensor(), call.node.op_type.removeprefix("Reduce"), reduced_axes(call)
    if op in ("L1", "L2", "SumSquare"):
        result = norm(build, x, axes, op)
    elif op == "LogSum":
        result = build.apply("Log", reduced(build, x, axes, "sum"))
    elif op == "LogSumExp":
        most = reduced(build, x, axes, "max")
        total = reduced(build, build.apply("Exp", build.apply("Sub", x, most)), axes, "sum")
        result = build.apply("Add", build.apply("Log", total), most)
    elif op == "Prod":
        result = reduce(lambda part, axis: _product_along(build, part, axis), axes, x)
    elif op == "Mean" and x.kind != "real":
        count = build.count(math.prod(x.shape[axis] for axis in axes))
        result = whole_quotient(build, reduced(build, x, axes, "sum"), count)
    else:
        result = reduced(build, x, axes, op.lower())
    return result if call.attribute("keepdims", 1) else squeezed(result, axes)


def _product_along(build: GraphWriter, x: Tensor, axis: int) -> Tensor:
    x = along_channels(x, axis, "multiplies")
    factors = [replace(x, channels=x.channels.take([place], axis)) for place in range(x.shape[axis])]
    return reduce(lambda left, right: build.apply("Mul", left, right), factors)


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
        if width == x.shape[axis] and (dilation == 1 or width == 1) and not padded:
            spanned.append(axis)
        elif width != 1 or stride != 1 or padded:
            raise Unsupported(
                f"its window {tuple(window)} slides over shape {x.shape}; "
                "it must be 1 wide or span a whole axis, or be one of a chain of pools that covers every point"
            )
    return spanned


@handles("MaxPool", "AveragePool")
def pool(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    axes = spanned_axes(call, x, list(call.attribute("kernel_shape")))
    return reduced(build, x, axes, "max" if call.node.op_type == "MaxPool" else "mean")


def position_of_best(build: GraphWriter, x: Tensor, axis: int, how: str, last: bool = False) -> Tensor:
    """The first or last position of the "max" or "min" along an axis of channels, which stays with length 1."""
    if x.outer[axis] and x.outer[axis][-1].role == "rows":
        raise Unsupported(f"it looks for a position along the points, as a sampling loop does; {USE_GEOMETRY}")
    x = along_channels(x, axis, "looks for a position")
    positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    is_best = build.apply("Equal", x, reduced(build, x, [axis], how))
    candidates = build.apply("Where", is_best, positions, np.array(0 if last else x.shape[axis] - 1))
    return reduced(build, candidates, [axis], "max" if last else "min")


@handles("ArgMax", "ArgMin")
def arg_max(build: GraphWriter, call: OnnxCall) -> Operand:
    axis, how = call.attribute("axis", 0), call.node.op_type.removeprefix("Arg").lower()
    result = position_of_best(build, call.tensor(), axis, how, call.attribute("select_last_index", 0))
    return result if call.attribute("keepdims", 1) else squeezed(result, [axis])


def top_count(call: OnnxCall) -> Size:
    return call.attribute("k") if call.opset < 10 else call.sizes(1, "k")[0]


@handles("TopK")
def top_one(build: GraphWriter, call: OnnxCall) -> list[Tensor]:
    x, axis, how = call.tensor(), call.attribute("axis", -1), "max" if call.attribute("largest", 1) else "min"
    if top_count(call) != 1:
        raise Unsupported(f"it sorts values that are not the distances between two sets of points; {USE_GEOMETRY}")
    return [reduced(build, x, [axis], how), position_of_best(build, x, axis, how)]
