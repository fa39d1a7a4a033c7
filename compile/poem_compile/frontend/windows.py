"""Idioms for a pool over all points that is written in several steps: chained windows, or a reshape and two reductions.

Windows that between them cover every point leave the maximum as it is, and equal windows that tile the points leave
the mean. So the first step is deferred, and the last emits one Pool.
"""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir
import sympy

from poem_compile.frontend.calls import OnnxCall, idiom
from poem_compile.frontend.reductions import reduced, reduced_axes
from poem_compile.frontend.tensors import (
    POINT_COUNT,
    Factor,
    Size,
    Tensor,
    meaning_of,
    squeezed,
    unsqueezed,
    with_outer,
)
from poem_compile.frontend.writer import GraphWriter

HOWS = {"Max": "max", "Average": "mean", "Mean": "mean", "Sum": "sum", "Min": "min"}


@dataclass(frozen=True)
class Windows:
    """The rows of `source`, along factors of the role "windows", of which some may already be pooled by `how`."""

    source: ir.Value
    how: str | None


def _roles(x: Tensor, axis: int) -> set[str]:
    """Empty unless the axis is all outer factors."""
    return {factor.role for factor in x.outer[axis]} if x.channels.shape[axis] == 1 else set()


def _pooling(build: GraphWriter, x: Tensor, how: str | None, left: dict[int, int]) -> Tensor | None:
    """The tensor pooled down to so many windows on each of these axes, which all run along the points."""
    windows = meaning_of(x, Windows) or Windows(x.value, None)
    if windows.how not in (None, how) or any(_roles(x, axis) not in ({"rows"}, {"windows"}) for axis in left):
        return None
    for axis, count in left.items():
        x = with_outer(x, axis, (Factor("windows", count),) if count != 1 else ())
    if how is None or any(factor.role == "windows" for factors in x.outer for factor in factors):
        return replace(x, value=build.deferred(Windows(windows.source, how)))
    axis = next(iter(left))
    return reduced(
        build, replace(with_outer(x, axis, (Factor("rows", POINT_COUNT),)), value=windows.source), [axis], how
    )


@idiom("MaxPool", "AveragePool")
def partial_pool(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    x, window, how = call.tensor(), call.attribute("kernel_shape"), HOWS[call.node.op_type.removesuffix("Pool")]
    if x.is_deferred and not meaning_of(x, Windows):
        return None
    if call.attribute("auto_pad", "VALID")[:4] == "SAME" or set(call.attribute("dilations", [1])) != {1}:
        return None
    pads, left = call.attribute("pads", [0, 0] * len(window)), {}
    steps = zip(window, call.attribute("strides", [1] * len(window)), pads, pads[len(window) :], strict=False)
    for axis, (width, stride, before, after) in enumerate(steps, 2):
        size = x.shape[axis]
        if (width, stride, before, after) == (1, 1, 0, 0):
            continue
        if not isinstance(size, int):
            alone = math.prod(window) == width == stride and not any(pads)
            return _over_any_count(build, x, axis, width, how) if alone else None
        count = (math.ceil if call.attribute("ceil_mode", 0) else math.floor)(
            (size + before + after - width) / stride
        ) + 1
        first_of_last = (count - 1) * stride - before
        covers = (stride <= width or count == 1) and count > 0 and first_of_last < size <= first_of_last + width
        tiles = count * width == size and not (before or after) and (stride == width or count == 1)
        if not (covers and before < width if how == "max" else tiles):
            return None
        left[axis] = count
    return _pooling(build, x, how, left) if left else x


def _over_any_count(build: GraphWriter, x: Tensor, axis: int, width: int, how: str) -> Tensor | None:
    """Such a window drops the points past its last step, so no kernel computes it.

    Yet a graph that goes on as if there were one window only works for that many points. To find out, the walk goes on
    with a stand-in. If that fails, the importer starts again with the count fixed, unless the windows were pooled.
    """
    roles = _roles(x, axis)
    if roles == {"rows"}:
        x, build.implied_points = reduced(build, x, [axis], how), width
    elif roles == {"slides"} and build.implied_points:
        build.implied_points *= width
    else:
        return None
    return with_outer(x, axis, (Factor("slides", sympy.floor(POINT_COUNT / build.implied_points)),))


@idiom("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean", "GlobalMaxPool", "GlobalAveragePool")
def pool_of_windows(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    x, op = call.tensor(), call.node.op_type
    if not meaning_of(x, Windows):
        return None
    axes = list(range(2, x.ndim)) if op.startswith("Global") else reduced_axes(call)
    how = next(how for word, how in HOWS.items() if word in op)
    left = {axis % x.ndim: 1 for axis in axes if x.shape[axis] != 1}
    result = _pooling(build, x, how, left) if left else x
    return result if result is None or call.attribute("keepdims", 1) else squeezed(result, axes)


def split_points(build: GraphWriter, x: Tensor, shape: tuple[Size, ...]) -> Tensor | None:
    """The tensor in that shape, if it only splits the axis of points into several."""
    if x.is_deferred and not meaning_of(x, Windows):
        return None
    for axis in range(x.ndim):
        end = axis + 1 + len(shape) - x.ndim
        sizes = shape[axis:end]
        if (shape[:axis], shape[end:]) != (x.shape[:axis], x.shape[axis + 1 :]) or len(sizes) < 2:
            continue
        if math.prod(sizes) == x.shape[axis] and _roles(x, axis) in ({"rows"}, {"windows"}):
            windows = meaning_of(x, Windows) or Windows(x.value, None)
            x = unsqueezed(x, range(axis + 1, end))
            for place, size in enumerate(sizes, axis):
                x = with_outer(x, place, (Factor("windows", size),) if size != 1 else ())
            return replace(x, value=build.deferred(windows))
    return None
