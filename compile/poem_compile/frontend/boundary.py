"""The graph's inputs and output: which axes hold the batch, the points and the channels."""

import math
from dataclasses import replace
from itertools import permutations
from typing import Literal

import numpy as np
import onnx_ir as ir

from poem_compile.frontend.tensors import (
    BATCH_SIZE,
    POINT_COUNT,
    Factor,
    Outer,
    Size,
    Tensor,
    Unsupported,
    numbered,
    reshaped,
    settled,
    unsqueezed,
)
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows
from poem_runtime.format.layout import CHANNELS, POINTS, Layout


def fixed_sizes(value: ir.Value) -> list[int | None]:
    if value.shape is None:
        raise Unsupported(f"input {value.name!r} has no declared shape")
    return [size if isinstance(size, int) and size > 0 else None for size in value.shape]


def possible_layouts(points: ir.Value) -> list[tuple[Layout, int]]:
    """Each reading of the points' declared shape, with its channel count, from the fewest channels up."""
    if points.dtype != ir.DataType.FLOAT:
        raise Unsupported(f"input {points.name!r} is {points.dtype}, and the points must be float32")
    sizes = fixed_sizes(points)
    batched = len(sizes) > 2
    sizes = sizes[batched:]
    readings = []
    for row_axis, channel_axis in permutations(range(len(sizes)), 2):
        count, channels = sizes[row_axis], sizes[channel_axis]
        shape = tuple({row_axis: POINTS, channel_axis: CHANNELS}.get(axis, 1) for axis in range(len(sizes)))
        if channels and count != 1 and all(size == 1 for size, axis in zip(sizes, shape, strict=True) if axis == 1):
            readings.append((Layout(shape, channel_axis < row_axis, "axis" if batched else "none", count), channels))
    if not readings:
        raise Unsupported(
            f"input {points.name!r} has shape {points.shape}; "
            "expected (batch, points, channels) or (batch, channels, points), with a fixed number of channels"
        )
    return sorted(readings, key=lambda reading: reading[1])


def batch_factors(points: ir.Value, layout: Layout) -> Outer:
    """A batch fixed at one cloud is no factor, since reshapes add and drop axes of length 1 freely."""
    size: Size = fixed_sizes(points)[0] or BATCH_SIZE
    return () if layout.batch == "none" or size == 1 else (Factor("batch", size),)


def points_tensor(value: ir.Value, layout: Layout, batch: Outer) -> Tensor:
    each_point = (Factor("rows", layout.points or POINT_COUNT, per_point=True),)
    outer = tuple(each_point if axis == POINTS else () for axis in layout.shape)
    tensor = Tensor(value, outer, numbered([rows.channels_of(value) if a == CHANNELS else 1 for a in layout.shape]))
    return tensor if layout.batch == "none" else replace(unsqueezed(tensor, [0]), outer=(batch, *outer))


def one_hot_depth(category: ir.Value) -> int:
    """The length of the second input's vector, which is 1 where it is the category's number."""
    sizes = fixed_sizes(category)[1:]
    if None in sizes or sum(size != 1 for size in sizes) > 1:
        raise Unsupported(
            f"input {category.name!r} has shape {category.shape}; "
            "a second input must be each cloud's category, as a number or as a one-hot vector"
        )
    return math.prod(size or 1 for size in sizes)


def category_tensor(build: GraphWriter, declared: ir.Value, batch: Outer) -> Tensor:
    whole = declared.dtype is not None and declared.dtype.is_integer()
    tensor = Tensor(build.inputs[1], (batch, ()), numbered((1, 1)))
    if (depth := one_hot_depth(declared)) > 1:
        tensor, build.categories = build.apply("Equal", tensor, np.arange(depth)), depth
    sizes = fixed_sizes(declared)
    return reshaped(replace(tensor, kind="whole" if whole else "real"), [tensor.shape[0], *sizes[1:]][: len(sizes)])


def output_of(build: GraphWriter, tensor: Tensor, given: Layout) -> tuple[ir.Value, Layout]:
    """The value that the kernels write, and how the caller gets it back in the graph's own shape."""
    if any([factor.role for factor in factors] == ["slides"] for factors in tensor.outer):
        raise build.sliding()
    if 0 in tensor.shape:
        raise Unsupported(f"the output is empty, with shape {tensor.shape}")
    tensor = build.in_order(settled(tensor, range(tensor.ndim)))
    if tensor.value.producer() is None:
        raise Unsupported("the output is a constant or the input itself, so there is nothing to compile")
    if tensor.value.dtype == rows.INDEX:
        raise Unsupported("the output is an index; apply Group to it")
    if isinstance(kind := rows.rows_of(tensor.value)[0], str) and kind != rows.POINTS:
        raise Unsupported("the output has a row for each cell; spread it back to the points, or pool it")
    roles = [[factor.role for factor in factors] for factors in tensor.outer]
    axes = list(zip(roles, tensor.channels.shape, strict=True))
    batch: Literal["axis", "merged", "none"] = "none"
    if axes and given.batch == "axis" and axes[0] in ((["batch"], 1), ([], 1)):
        batch, axes = "axis", axes[1:]
    elif axes and roles[0][:1] == ["batch"]:
        batch, axes[0] = "merged", (roles[0][1:], axes[0][1])
    wide = [axis for axis, (_, extent) in enumerate(axes) if extent > 1]
    tall = [axis for axis, (factors, _) in enumerate(axes) if factors]
    if any(axes[axis] != (["rows"], 1) or (wide and wide[0] < axis < wide[-1]) for axis in tall):
        raise Unsupported(f"the output has shape {tensor.shape}; it must hold channels for each cloud or each point")
    shape: list[int | str] = [POINTS if factors else extent for factors, extent in axes]
    if len(wide) == 1:
        shape[wide[0]] = CHANNELS
    return tensor.value, Layout(tuple(shape), bool(wide and tall and wide[0] < tall[0]), batch)
