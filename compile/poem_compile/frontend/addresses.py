"""Idioms for reading the neighbours' rows by indexing: `points[clouds, index]`, `gather`, or a flat table with offsets.

A batch's clouds are kept apart either by a vector of their numbers beside the index, or by adding to the index each
cloud's number times its row count. An artifact sees one cloud, so either way the read is one Group.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from poem_compile.frontend.calls import OnnxCall, idiom
from poem_compile.frontend.geometry import searched_rows
from poem_compile.frontend.tensors import (
    BATCH_SIZE,
    Factor,
    Operand,
    Outer,
    Size,
    Tensor,
    lift,
    meaning_of,
    numbered,
    simplified,
    squeezed,
    with_rank,
)
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows


@dataclass(frozen=True)
class Address:
    """The cloud's number times `stride`, plus the index or, with none, the tensor's map of channels."""

    stride: Size
    index: ir.Value | None = None


@dataclass(frozen=True)
class CloudAndRow:
    """The cloud's number and the index, side by side on the last axis."""

    index: Tensor


def _is_index(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.value.dtype == rows.INDEX


def _roles(factors: Outer) -> list[str]:
    return [factor.role for factor in factors]


def _has_batch(x: Tensor) -> bool:
    return any("batch" in _roles(factors) for factors in x.outer)


def _stride_of(offsets: Operand, index: Tensor) -> Size | None:
    """The number that the offsets are the cloud's own number times, where they line up with the index."""
    x = with_rank(lift(offsets), index.ndim)
    if x.ndim > index.ndim or any(size not in (1, whole) for size, whole in zip(x.shape, index.shape, strict=True)):
        return None
    axis = next((axis for axis, factors in enumerate(index.outer) if _roles(factors) == ["batch"]), None)
    if (address := meaning_of(x, Address)) is not None:
        lines_up = (
            address.index is None and not x.channels.any() and axis is not None and _roles(x.outer[axis]) == ["batch"]
        )
        return address.stride if lines_up else None
    if not x.is_constant:
        return None
    values = x.constant_values()
    if not _has_batch(index):
        return None if values.any() else 0
    if axis is None or values.shape[axis] != index.shape[axis]:
        return None
    by_cloud = np.moveaxis(values, axis, -1)
    stride = int(by_cloud.flat[1])
    return stride if (by_cloud == stride * np.arange(values.shape[axis])).all() else None


@idiom("Range")
def cloud_numbers(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    start, end, step = (simplified(call.known(position, "range").item()) for position in range(3))
    if start != 0 or end != BATCH_SIZE * step:
        return None
    return Tensor(build.deferred(Address(step)), ((Factor("batch", BATCH_SIZE),),), numbered([1]), "whole")


@idiom("Cast", "CastLike")
def same_address(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    wide = call.result_type in (ir.DataType.INT32, ir.DataType.INT64)
    address = meaning_of(call.given(0), Address)
    return call.tensor() if wide and address is not None else None


@idiom("Mul")
def strided(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    x, factor = sorted(call.inputs, key=lambda operand: isinstance(operand, np.ndarray))
    address = meaning_of(x, Address)
    if address is None or address.index is not None or not isinstance(factor, np.ndarray) or factor.size != 1:
        return None
    assert isinstance(x, Tensor)
    if x.channels.any():
        return None
    return replace(with_rank(x, factor.ndim), value=build.deferred(Address(address.stride * simplified(factor.item()))))


@idiom("Add")
def offset_index(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    offsets, index = sorted(call.tensors(), key=_is_index)
    if not _is_index(index) or (stride := _stride_of(offsets, index)) is None:
        return None
    return replace(index, value=build.deferred(Address(stride, index.value))) if _has_batch(index) else index


@idiom("Add")
def offset_channels(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    """`as_strided`, which PyTorch's average pools use, is exported as a read of each cloud's own entries."""
    x, offsets = sorted(call.inputs, key=lambda operand: isinstance(operand, np.ndarray))
    address = meaning_of(x, Address)
    if address is None or address.index is not None or not isinstance(offsets, np.ndarray) or offsets.dtype == object:
        return None
    assert isinstance(x, Tensor)
    x = with_rank(x, offsets.ndim)
    channels = x.channels + offsets
    apart = all(size == 1 for factors, size in zip(x.outer, channels.shape, strict=True) if factors)
    return replace(x, channels=channels) if apart else None


@idiom("Concat")
def cloud_and_row(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    *clouds, index = call.tensors()
    if len(clouds) != 1 or not _is_index(index) or call.attribute("axis") % index.ndim != index.ndim - 1:
        return None
    if index.shape[-1] != 1 or _stride_of(clouds[0], index) != int(_has_batch(index)):
        return None
    both = build.deferred(CloudAndRow(squeezed(index, [-1])), movable=False)
    return Tensor(both, index.outer, index.channels.repeat(2, -1), "whole")


def _selectable(features: Tensor, axis: int, index: ir.Value) -> bool:
    """Whether the axis runs along the very rows that the index numbers."""
    along_rows = _roles(features.outer[axis])[-1:] == ["rows"] and features.channels.shape[axis] == 1
    return along_rows and not features.is_deferred and rows.rows_of(features.value) == searched_rows(index)


def _group(build: GraphWriter, features: Tensor, index: ir.Value) -> Tensor:
    """The features' own map of channels, on the selected rows."""
    features = features if features.uses_each_channel_once else build.in_order(features)
    value = build.emit("Group", [features.value, index], rows.rows_of(index), rows.channels_of(features.value))
    return replace(features, value=value)


def _in_place_of(build: GraphWriter, features: Tensor, axis: int, index: Tensor) -> Tensor:
    """The features with the index's axes in place of one."""
    grouped = _group(build, features, index.value)
    outer = (*features.outer[:axis], *index.outer, *features.outer[axis + 1 :])
    return replace(grouped, outer=outer, channels=np.asarray(grouped.channels.take(index.channels, axis)))


@idiom("Gather")
def from_flat_table(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    features = call.tensor()
    return _from_flat_table(build, features, call.attribute("axis", 0) % features.ndim, call.tensor(1))


def _from_flat_table(build: GraphWriter, features: Tensor, axis: int, index: Tensor) -> Tensor | None:
    factors = features.outer[axis]
    address = meaning_of(index, Address)
    if address is not None and address.index is None:
        own = features.ndim == 1 and _roles(factors) == ["batch"] and address.stride == features.channels.size
        if features.is_deferred or not own or index.channels.min() < 0 or index.channels.max() >= address.stride:
            return None
        return replace(features, outer=index.outer, channels=features.channels[index.channels])
    if address is not None and address.index is not None:
        fits, index = (
            _roles(factors) == ["batch", "rows"] and address.stride == factors[1].size,
            replace(index, value=address.index),
        )
    else:
        fits = _is_index(index) and _roles(factors) == ["rows"] and not _has_batch(index)
    return _in_place_of(build, features, axis, index) if fits and _selectable(features, axis, index.value) else None


@idiom("GatherND")
def from_each_cloud(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    features, places = call.tensors()
    batch_dims = call.attribute("batch_dims", 0)
    if (both := meaning_of(places, CloudAndRow)) is not None and not batch_dims:
        index = both.index
    elif places.shape[-1] != 1:
        return None
    elif not batch_dims:
        return _from_flat_table(build, features, 0, squeezed(places, [-1]))
    elif batch_dims == 1 and _is_index(places) and places.outer[0] == features.outer[0]:
        index = squeezed(places, [-1])
    else:
        return None
    one_each = _roles(features.outer[0]) == ["batch"][: _has_batch(index)] and features.channels.shape[0] == 1
    if not one_each or _roles(features.outer[1]) != ["rows"] or not _selectable(features, 1, index.value):
        return None
    return _in_place_of(build, replace(features, outer=features.outer[1:], channels=features.channels[0]), 0, index)


@idiom("GatherElements")
def by_expanded_index(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    """`torch.gather` takes the index repeated for every channel."""
    features, index = call.tensors()
    axis = call.attribute("axis", 0) % features.ndim
    if not _is_index(index) or _roles(features.outer[axis]) != ["rows"] or not _selectable(features, axis, index.value):
        return None
    for other in set(range(features.ndim)) - {axis}:
        own, theirs = (set(_roles(x.outer[other])) - {"repeat"} for x in (features, index))
        if features.shape[other] != index.shape[other] or own - {"batch"} or ("batch" in own) != ("batch" in theirs):
            return None
    grouped = _group(build, features, index.value)
    # An axis that only repeats the features may run along the centres in the index.
    outer = tuple(
        theirs if place == axis or set(_roles(theirs)) - {"repeat"} else own
        for place, (own, theirs) in enumerate(zip(features.outer, index.outer, strict=True))
    )
    channels = grouped.channels.take(np.zeros(index.channels.shape[axis], np.intp), axis)
    result = replace(grouped, outer=outer, channels=channels)
    return result if result.shape == index.shape else None


@idiom("Max")
def broadcast_only(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    """An exporter takes the maximum of the clouds' numbers and the index, only to learn their common shape."""
    *others, index = sorted(call.tensors(), key=_is_index)
    if not others:
        return index
    if not _is_index(index) or any(_stride_of(offsets, index) is None for offsets in others):
        return None
    return replace(index, value=build.deferred(None))
