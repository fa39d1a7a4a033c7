"""An ONNX tensor as a row-graph value plus a map of its axes, so that moving data about emits nothing.

Each axis is a row-major product of *outer* factors (the batch, rows, neighbours, or a repetition) and, last, some of
the channels. `Tensor.channels` has one dimension for each axis and holds the value's channel at each position.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray

from poem_compile.ir import graph as rows

Size = Any  # an int, or a SymPy expression in the two symbols below
BATCH_SIZE = sympy.Symbol("batch", integer=True, positive=True)
POINT_COUNT = sympy.Symbol("points", integer=True, positive=True)

Kind = Literal["real", "whole", "truth"]
LARGEST_CONSTANT = 1 << 27


USE_GEOMETRY = "for sampling and neighbours, call poem_models.replace_geometry(net) or use poem_models.geometry"
Meaning = TypeVar("Meaning")


class Unsupported(Exception):
    """What a node does that the row graph cannot express. The importer adds the node's name."""

    def __init__(self, cause: str, placed: bool = False) -> None:
        super().__init__(cause)
        self.placed = placed

    def at(self, node: str) -> "Unsupported":
        return self if self.placed else Unsupported(f"{node} is not supported: {self}", placed=True)


class Deferred(ir.Value):
    """Stands for what no table holds, such as all distances between points, until an idiom makes a table of it.

    Any other use raises `refusal`. If it is `movable`, its tensor's axes say what they hold, and may be rearranged.
    """

    def __init__(self, meaning: object, refusal: Unsupported, movable: bool) -> None:
        super().__init__(shape=ir.Shape([*rows.CLOUD, 1]), type=ir.TensorType(rows.REAL))
        self.meaning, self.refusal, self.movable = meaning, refusal, movable
        self.readers: tuple[str, ...] = ()  # the operators whose handlers know what it is


@dataclass(frozen=True)
class Factor:
    """Part of an axis. A "repeat" is a broadcast, and only its later use shows whether it is over rows or channels.

    "others" are the second set of rows in a table of pairs (`neighbours`). "windows" and "slides" are the steps of a
    pool over a fixed and over any number of points (`windows`).
    """

    role: Literal["batch", "rows", "neighbours", "repeat", "others", "windows", "slides"]
    size: Size
    per_point: bool = False


Outer = tuple[Factor, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    value: ir.Value
    outer: tuple[Outer, ...]
    channels: NDArray[np.intp]
    kind: Kind = "real"

    @property
    def ndim(self) -> int:
        return len(self.outer)

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(size_of(outer) * extent for outer, extent in zip(self.outer, self.channels.shape, strict=True))

    @property
    def is_constant(self) -> bool:
        return self.value.const_value is not None

    @property
    def is_deferred(self) -> bool:
        return isinstance(self.value, Deferred)

    @property
    def uses_each_channel_once(self) -> bool:
        return np.array_equal(np.sort(self.channels, axis=None), np.arange(rows.channels_of(self.value)))

    def constant_values(self) -> NDArray[np.float32]:
        values = rows.constant_of(self.value)
        assert values is not None
        return np.asarray(values[self.channels])


Operand = Tensor | NDArray[Any] | float


def meaning_of(operand: object, kind: type[Meaning]) -> Meaning | None:
    """What the operand stands for, if it is a deferred tensor of that kind."""
    value = operand.value if isinstance(operand, Tensor) else None
    return value.meaning if isinstance(value, Deferred) and isinstance(value.meaning, kind) else None


def simplified(size: Size) -> Size:
    return int(size) if isinstance(size, np.integer | sympy.Integer) else size


def size_of(factors: Iterable[Factor]) -> Size:
    return simplified(math.prod(factor.size for factor in factors))


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is a whole number for every batch and point count."""
    ratio = sympy.sympify(size) / divisor
    return simplified(ratio) if ratio.is_integer else None


def numbered(shape: Sequence[int]) -> NDArray[np.intp]:
    return np.arange(math.prod(shape)).reshape(shape)


def lift(operand: Operand) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    array = np.asarray(operand)
    if array.dtype == object:
        raise Unsupported("it uses the batch size or the point count as data")
    if array.size > LARGEST_CONSTANT:
        raise Unsupported(f"it has a constant of {array.size:,} numbers, and the limit is {LARGEST_CONSTANT:,}")
    kind: Kind = "truth" if array.dtype == bool else "whole" if array.dtype.kind in "iu" else "real"
    return Tensor(rows.constant(array), ((),) * array.ndim, numbered(array.shape), kind)


def transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    channels = tensor.channels.transpose(order)
    return replace(tensor, outer=tuple(tensor.outer[axis] for axis in order), channels=channels)


def unsqueezed(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    channels = np.expand_dims(tensor.channels, tuple(axes))
    new = {axis % channels.ndim for axis in axes}
    old = iter(tensor.outer)
    outer = tuple(() if axis in new else next(old) for axis in range(channels.ndim))
    return replace(tensor, outer=outer, channels=channels)


def squeezed(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    gone = {axis % tensor.ndim for axis in axes}
    if any(tensor.outer[axis] for axis in gone):
        raise Unsupported("it drops an axis of clouds, points or neighbours")
    outer = tuple(factors for axis, factors in enumerate(tensor.outer) if axis not in gone)
    return replace(tensor, outer=outer, channels=tensor.channels.squeeze(tuple(gone)))


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return unsqueezed(tensor, range(rank - tensor.ndim))


def with_outer(tensor: Tensor, axis: int, factors: Outer) -> Tensor:
    return replace(tensor, outer=(*tensor.outer[:axis], factors, *tensor.outer[axis:][1:]))


def repeated(tensor: Tensor, axis: int, times: Size) -> Tensor:
    return tensor if times == 1 else with_outer(tensor, axis, (Factor("repeat", times), *tensor.outer[axis]))


def settled(tensor: Tensor, axes: Iterable[int]) -> Tensor:
    """The tensor with the fixed repetitions on these axes spelled out as channels."""
    for axis in axes:
        while (outer := tensor.outer[axis]) and outer[-1].role == "repeat" and isinstance(outer[-1].size, int):
            if tensor.channels.size * outer[-1].size > LARGEST_CONSTANT:
                raise Unsupported(f"it makes more than {LARGEST_CONSTANT:,} channels")
            times = np.ones(tensor.ndim, int)
            times[axis] = outer[-1].size
            tensor = replace(with_outer(tensor, axis, outer[:-1]), channels=np.tile(tensor.channels, times))
    return tensor


def along_channels(tensor: Tensor, axis: int, action: str) -> Tensor:
    """The tensor, once it is known that this axis holds channels alone."""
    tensor = settled(tensor, [axis])
    if tensor.outer[axis]:
        across = {"batch": "clouds", "neighbours": "neighbours"}.get(tensor.outer[axis][-1].role, "points")
        raise Unsupported(f"it {action} along the {across}, which is supported only along the channels")
    return tensor


def regrouped(tensor: Tensor, shape: Sequence[Size]) -> Tensor | None:
    return _dealt(tensor, shape) or _dealt(settled(tensor, range(tensor.ndim)), shape)


def reshaped(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    result = regrouped(tensor, shape)
    if result is None:
        raise Unsupported(f"reshaping {tensor.shape} to {tuple(shape)} would mix or split clouds, points and channels")
    return result


def _dealt(tensor: Tensor, shape: Sequence[Size]) -> Tensor | None:
    """Deal the tensor's factors and runs of channels out to new axes, in row-major order."""
    queue: list[Factor | int] = []
    for factors, extent in zip(tensor.outer, tensor.channels.shape, strict=True):
        queue += factors
        if queue and isinstance(queue[-1], int):
            queue[-1] *= extent
        elif extent != 1:
            queue.append(extent)
    outer, extents = [], []
    for wanted in shape:
        taken: list[Factor] = []
        while queue and isinstance(head := queue[0], Factor):
            if (rest := quotient(wanted, head.size)) is not None:
                taken.append(head)
                del queue[0]
            elif head.role == "repeat" and wanted != 1 and (left := quotient(head.size, wanted)) is not None:
                taken.append(Factor("repeat", wanted))
                queue[0], rest = Factor("repeat", left), 1
            else:
                break
            wanted = rest
            if wanted == 1:
                break
        if wanted != 1:
            run = queue.pop(0) if queue else None
            if not (isinstance(run, int) and isinstance(wanted, int) and wanted and run % wanted == 0):
                return None
            if run != wanted:
                queue.insert(0, run // wanted)
        outer.append(tuple(taken))
        extents.append(wanted)
    return None if queue else replace(tensor, outer=tuple(outer), channels=tensor.channels.reshape(extents))


def aligned(operands: Sequence[Operand], apart: int | None = None) -> tuple[tuple[Outer, ...], list[Tensor]]:
    """The outer factors that the operands broadcast to, and the operands with channel maps that broadcast together.

    Axis `apart`, if given, is left as it is.
    """
    lifted = [lift(operand) for operand in operands]
    rank = max(tensor.ndim for tensor in lifted)
    tensors = [with_rank(tensor, rank) for tensor in lifted]
    outer: list[Outer] = []
    for axis in range(rank):
        if axis == apart or not any(tensor.outer[axis] for tensor in tensors):
            outer.append(())
            continue
        tensors = [_as_repeat_if_uniform(tensor, axis) for tensor in tensors]
        if (factors := _common_factors(tensors, axis)) is None:
            tensors = [settled(tensor, [axis]) for tensor in tensors]
            factors = _common_factors(tensors, axis)
        if factors is None:
            if any(tensor.is_constant and tensor.channels.shape[axis] > 1 for tensor in tensors):
                raise Unsupported("it has a constant that differs from point to point or from cloud to cloud")
            shapes = " and ".join(str(tensor.shape) for tensor in tensors)
            raise Unsupported(f"axis {axis} means different things in its operands of shapes {shapes}")
        outer.append(factors)
    roles = [factor.role for factors in outer for factor in factors if factor.role != "repeat"]
    if len(set(roles)) < len(roles):
        raise Unsupported(
            f"it pairs every point or cloud with every other, and not only to find the nearest; {USE_GEOMETRY}"
        )
    return tuple(outer), tensors


def _as_repeat_if_uniform(tensor: Tensor, axis: int) -> Tensor:
    """Exporters fold the Expand of a constant when sizes are fixed. This takes that back."""
    if not tensor.is_constant or tensor.channels.shape[axis] == 1:
        return tensor
    values = tensor.constant_values()
    if not (values == values.take([0], axis)).all():
        return tensor
    return repeated(replace(tensor, channels=tensor.channels.take([0], axis)), axis, values.shape[axis])


def _common_factors(tensors: Sequence[Tensor], axis: int) -> Outer | None:
    """The factors of an axis, where a repetition stands in for anything of its size. None if they conflict."""
    spanning = [tensor for tensor in tensors if tensor.outer[axis] or tensor.channels.shape[axis] != 1]
    if len({(size_of(tensor.outer[axis]), tensor.channels.shape[axis]) for tensor in spanning}) > 1:
        return None
    common = spanning[0].outer[axis]
    for factors in (tensor.outer[axis] for tensor in spanning[1:]):
        if all(factor.role == "repeat" for factor in common):
            common = factors
        elif any(factor.role != "repeat" for factor in factors):
            if [factor.size for factor in common] != [factor.size for factor in factors]:
                return None
            pairs = list(zip(common, factors, strict=True))
            if any(one != other and "repeat" not in (one.role, other.role) for one, other in pairs):
                return None
            common = tuple(other if one.role == "repeat" else one for one, other in pairs)
    return common
