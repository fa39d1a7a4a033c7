"""Handlers for operators that move data without changing it."""

import math
from dataclasses import replace

import numpy as np

from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.folding import clamped, keeps_all, sizes_array, slices
from poem_compile.frontend.tensors import (
    Operand,
    Size,
    Tensor,
    Unsupported,
    along_channels,
    lift,
    quotient,
    repeated,
    reshaped,
    squeezed,
    transposed,
    unsqueezed,
    with_rank,
)
from poem_compile.frontend.writer import GraphWriter


@handles("Identity")
def identity(build: GraphWriter, call: OnnxCall) -> Operand:
    return call.tensor()


@handles("Dropout")
def dropout(build: GraphWriter, call: OnnxCall) -> Operand:
    if call.given(2) is not None and call.known(2, "training mode").any():
        raise Unsupported("it is in training mode; export the network in eval mode")
    return call.tensor()


@handles("Shape")
def shape(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.given(0)
    assert x is not None
    return sizes_array(x.shape[call.attribute("start", 0) : call.attribute("end", x.ndim)])


@handles("Size")
def size(build: GraphWriter, call: OnnxCall) -> Operand:
    return sizes_array(math.prod(call.tensor().shape))


@handles("Transpose")
def transpose(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    return transposed(x, call.attribute("perm", range(x.ndim)[::-1]))


def target_shape(call: OnnxCall) -> list[Size]:
    x, sizes = call.tensor(), call.sizes(1, "shape")
    if not call.attribute("allowzero", 0):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        rest = quotient(math.prod(x.shape), -math.prod(sizes))
        sizes[sizes.index(-1)] = rest
    if None in sizes or math.prod(sizes) != math.prod(x.shape):
        raise Unsupported(f"shape {x.shape} does not divide into {tuple(call.sizes(1, 'shape'))}")
    return sizes


@handles("Reshape")
def reshape(build: GraphWriter, call: OnnxCall) -> Operand:
    return reshaped(call.tensor(), target_shape(call))


@handles("Flatten")
def flatten(build: GraphWriter, call: OnnxCall) -> Operand:
    x, axis = call.tensor(), call.attribute("axis", 1)
    return reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@handles("Squeeze")
def squeeze(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    return squeezed(x, call.sizes(1, "axes") or [axis for axis, size in enumerate(x.shape) if size == 1])


@handles("Unsqueeze")
def unsqueeze(build: GraphWriter, call: OnnxCall) -> Operand:
    return unsqueezed(call.tensor(), call.sizes(1, "axes"))


def expanded(x: Tensor, sizes: list[Size]) -> Tensor:
    x = with_rank(x, len(sizes))
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        if x.shape[axis] == 1 and not x.outer[axis]:
            x = repeated(x, axis, size)
        elif size not in (1, x.shape[axis]):
            raise Unsupported(f"shape {x.shape} does not expand to {tuple(sizes)}")
    return x


@handles("Expand")
def expand(build: GraphWriter, call: OnnxCall) -> Operand:
    return expanded(call.tensor(), call.sizes(1, "shape"))


@handles("ConstantOfShape")
def constant_of_shape(build: GraphWriter, call: OnnxCall) -> Operand:
    filling, sizes = call.attribute("value", np.zeros(1, np.float32)).reshape(()), call.sizes(0, "shape")
    if all(isinstance(size, int) for size in sizes):
        return np.broadcast_to(filling, sizes)
    return expanded(lift(filling), sizes)


@handles("Tile")
def tile(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    for axis, times in enumerate(call.sizes(1, "repeats")):
        x = repeated(x, axis, times)
    return x


@handles("Concat")
def concat(build: GraphWriter, call: OnnxCall) -> Operand:
    return build.concatenate(call.tensors(), call.attribute("axis"))


@handles("Pad")
def pad(build: GraphWriter, call: OnnxCall) -> Operand:
    x, pads = call.tensor(), call.sizes(1, "pads")
    if any(pads) and (call.attribute("mode", "constant") != "constant" or min(pads) < 0):
        raise Unsupported("only padding with a constant is supported")
    filling = lift(call.attribute("value", 0.0)) if call.given(2) is None else reshaped(call.tensor(2), [])
    axes = call.sizes(3, "axes") or range(x.ndim)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        sides = [expanded(filling, [*x.shape[:axis], count, *x.shape[axis:][1:]]) for count in (before, after)]
        x = build.concatenate([sides[0], x, sides[1]], axis) if before or after else x
    return x


def sliced(x: Tensor, axis: int, start: Size, end: Size, step: int = 1) -> Tensor:
    x = along_channels(x, axis, "slices")
    return replace(x, channels=x.channels.take(clamped(x.shape[axis], start, end, step), axis))


@handles("Slice")
def slice_(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    for axis, start, end, step in slices(call):
        if not keeps_all(x.shape[axis], start, end, step):
            x = sliced(x, axis, start, end, step)
    return x


@handles("Split")
def split(build: GraphWriter, call: OnnxCall) -> list[Tensor]:
    axis, parts = call.attribute("axis", 0), len(call.node.outputs)
    x = along_channels(call.tensor(), axis, "splits")
    sizes = call.sizes(1, "split") or [-(-x.shape[axis] // parts)] * parts
    return [sliced(x, axis, end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
