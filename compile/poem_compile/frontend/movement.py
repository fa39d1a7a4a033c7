"""Handlers for operators that move data without changing it."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.folding import sizes_array
from poem_compile.frontend.products import contract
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

TO_THE_END = 2**31 - 1  # exporters write an open end of a slice as this or more


@handles("Identity")
def identity(build: GraphWriter, call: OnnxCall) -> Operand:
    return call.tensor()


@handles("Dropout")
def dropout(build: GraphWriter, call: OnnxCall) -> Operand:
    if call.given(2) is not None and call.known(2, "training mode").any():
        raise Unsupported("it is in training mode; export the network in eval mode")
    return call.tensor()


@handles("Cast", "CastLike")
def cast(build: GraphWriter, call: OnnxCall) -> Operand:
    if call.node.op_type == "Cast":
        dtype = ir.DataType(call.attribute("to"))
    else:
        like = call.given(1)
        kind = "whole" if isinstance(like, np.ndarray) and like.dtype == object else call.tensor(1).kind
        dtype = {"real": ir.DataType.FLOAT, "whole": ir.DataType.INT64, "truth": ir.DataType.BOOL}[kind]
    if isinstance(known := call.given(0), np.ndarray):
        if known.dtype != object:
            return known.astype(dtype.numpy())
        return known if dtype.is_integer() else with_rank(lift(build.count(known.item())), known.ndim)
    x = call.tensor()
    if dtype == ir.DataType.BOOL:
        return x if x.kind == "truth" else build.apply("Greater", build.apply("Abs", x), 0.0)
    if dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return replace(x, kind="real")
    fits = x.kind == "truth" or (dtype.is_signed() and (x.kind == "whole" or build.signs.is_whole(x.value)))
    if not (dtype.is_integer() and fits):
        raise Unsupported(f"it rounds values to {dtype.name.lower()}; kernels compute in float32")
    return replace(x, kind="whole")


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


@handles("Reshape")
def reshape(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(call.sizes(1, "shape"))]
    if -1 in sizes:
        rest = quotient(math.prod(x.shape), -math.prod(sizes))
        if rest is None:
            raise Unsupported(f"shape {x.shape} does not divide into {tuple(sizes)}")
        sizes[sizes.index(-1)] = rest
    return reshaped(x, sizes)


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
    filling = lift(0.0) if call.given(2) is None else reshaped(call.tensor(2), [])
    axes = call.sizes(3, "axes") or range(x.ndim)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        sides = [expanded(filling, [*x.shape[:axis], count, *x.shape[axis:][1:]]) for count in (before, after)]
        x = build.concatenate([sides[0], x, sides[1]], axis) if before or after else x
    return x


def sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    x = along_channels(x, axis, "slices")
    return replace(x, channels=x.channels.take(np.arange(x.shape[axis])[part], axis))


@handles("Slice")
def slice_(build: GraphWriter, call: OnnxCall) -> Operand:
    x, starts, ends = call.tensor(), call.sizes(1, "starts"), call.sizes(2, "ends")
    axes, steps = call.sizes(3, "axes") or range(len(starts)), call.sizes(4, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        to_the_end = end == x.shape[axis] or (isinstance(end, int) and end >= TO_THE_END)
        if not (start == 0 and step == 1 and to_the_end):
            x = sliced(x, axis, slice(start, end, step))
    return x


@handles("Split")
def split(build: GraphWriter, call: OnnxCall) -> list[Tensor]:
    axis, parts = call.attribute("axis", 0), len(call.node.outputs)
    x = along_channels(call.tensor(), axis, "splits")
    sizes = call.sizes(1, "split") or [-(-x.shape[axis] // parts)] * parts
    return [sliced(x, axis, slice(end - size, end)) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def one_hot_of(build: GraphWriter, numbers: Tensor, depth: int) -> Tensor:
    return replace(build.apply("Equal", unsqueezed(numbers, [-1]), np.arange(depth)), kind="real")


def looked_up(build: GraphWriter, table: Tensor, numbers: Tensor, axis: int) -> Tensor:
    """The entries of a table at computed positions, such as a category's: a one-hot vector times the table."""
    if not table.is_constant or any(table.outer):
        raise Unsupported("it gathers at computed indices; for neighbours, use the geometry operators of poem_models")
    chosen = one_hot_of(build, numbers, table.shape[axis])
    if axis == 0 and np.array_equal(table.constant_values(), np.eye(table.shape[0])):
        return chosen
    own, entries = [f"own{place}" for place in range(numbers.ndim)], [f"table{place}" for place in range(table.ndim)]
    return contract(build, chosen, [*own, entries[axis]], table, entries, [*entries[:axis], *own, *entries[axis + 1 :]])


@handles("Gather")
def gather(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    axis = call.attribute("axis", 0) % x.ndim
    if isinstance(call.given(1), Tensor):
        return looked_up(build, x, call.tensor(1), axis)
    x, indices = along_channels(x, axis, "gathers at indices fixed during export"), call.known(1, "indices")
    outer = (*x.outer[:axis], *[()] * indices.ndim, *x.outer[axis + 1 :])
    return replace(x, outer=outer, channels=np.asarray(x.channels.take(indices, axis)))


@handles("GatherND")
def gather_nd(build: GraphWriter, call: OnnxCall) -> Operand:
    numbers = call.tensor(1)
    if call.attribute("batch_dims", 0) or numbers.shape[-1] != 1:
        raise Unsupported("it gathers along several axes; for neighbours, use the geometry operators of poem_models")
    return looked_up(build, call.tensor(), squeezed(numbers, [-1]), 0)


@handles("OneHot")
def one_hot(build: GraphWriter, call: OnnxCall) -> Operand:
    hot = one_hot_of(build, call.tensor(), int(call.known(1, "depth").item()))
    off, on = call.known(2, "values")
    if (off, on) != (0, 1):
        hot = build.apply("Where", hot, float(on), float(off))
    order = list(range(hot.ndim - 1))
    order.insert(call.attribute("axis", -1) % hot.ndim, hot.ndim - 1)
    return replace(transposed(hot, order), kind=call.tensor(2).kind)
