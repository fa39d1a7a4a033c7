"""Handlers for operators that take positions as data: gathers, one-hot vectors and scatters."""

from dataclasses import replace

import numpy as np

from poem_compile.frontend.calls import OnnxCall, handles
from poem_compile.frontend.knowledge import tabulated
from poem_compile.frontend.movement import expanded
from poem_compile.frontend.products import contract
from poem_compile.frontend.reductions import position_of_best, reduced
from poem_compile.frontend.rounding import truncated
from poem_compile.frontend.tensors import (
    USE_GEOMETRY,
    Operand,
    Tensor,
    Unsupported,
    along_channels,
    squeezed,
    transposed,
    unsqueezed,
)
from poem_compile.frontend.writer import MOST_CATEGORIES, GraphWriter

SCATTERS = {"add": ("sum", "Add"), "max": ("max", "Max"), "min": ("min", "Min")}


def _one_hot(build: GraphWriter, numbers: Tensor, depth: int, axis: int = -1) -> Tensor:
    """A negative number counts from the end."""
    if build.bounds(numbers.value).low < 0:
        numbers = build.apply("Add", numbers, build.apply("Mul", build.apply("Greater", 0.0, numbers), float(depth)))
    hot = replace(build.apply("Equal", unsqueezed(numbers, [-1]), np.arange(depth)), kind="real")
    order = list(range(numbers.ndim))
    order.insert(axis % hot.ndim, numbers.ndim)
    return transposed(hot, order)


def _limit_categories(build: GraphWriter, numbers: Tensor, depth: int) -> bool:
    """If the positions follow from the category alone, allow only the categories that keep them inside the table."""
    candidates = np.arange(build.categories or MOST_CATEGORIES, dtype=np.float32)
    table = tabulated(numbers.value, build.inputs[1], candidates) if len(build.inputs) > 1 else None
    if table is None:
        return False
    outside, _ = np.nonzero(((table < -depth) | (table >= depth))[:, np.unique(numbers.channels)])
    if 0 in outside:
        raise Unsupported(f"category 0 lies outside its table of {depth} entries; number the categories from 0")
    if outside.size:
        build.categories = int(outside[0])
    return True


def looked_up(build: GraphWriter, table: Tensor, numbers: Tensor, axis: int) -> Tensor:
    """The entries of a table at computed positions, such as a category's: a one-hot vector times the table."""
    if (
        table.shape[axis] == 1
        and not table.outer[axis]
        and numbers.is_constant
        and build.bounds(numbers.value).size == 0
    ):
        # A cloud's one row, handed to each of its points by a batch vector.
        spread = unsqueezed(squeezed(table, [axis]), range(axis, axis + numbers.ndim))
        return expanded(spread, [*table.shape[:axis], *numbers.shape, *table.shape[axis + 1 :]])
    if not table.is_constant or any(table.outer):
        raise Unsupported(f"it gathers at computed indices that come from no neighbour search; {USE_GEOMETRY}")
    depth = table.shape[axis]
    if not build.bounds(numbers.value).within(-depth, depth - 1) and not _limit_categories(build, numbers, depth):
        raise Unsupported(f"its positions may lie outside its table of {depth} entries; clip them first")
    chosen = _one_hot(build, numbers, depth)
    if axis == 0 and np.array_equal(table.constant_values(), np.eye(depth)):
        return chosen
    own, entries = [f"own{place}" for place in range(numbers.ndim)], [f"table{place}" for place in range(table.ndim)]
    labels = [*entries[:axis], *own, *entries[axis + 1 :]]
    return build.bounded(
        contract(build, chosen, [*own, entries[axis]], table, entries, labels), build.bounds(table.value)
    )


@handles("Gather")
def gather(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    axis = call.attribute("axis", 0) % x.ndim
    if isinstance(call.given(1), Tensor) or (
        x.shape[axis] == 1 and not x.outer[axis] and not call.known(1, "indices").any()
    ):
        return looked_up(build, x, call.tensor(1), axis)
    x, indices = along_channels(x, axis, "gathers at indices fixed during export"), call.known(1, "indices")
    outer = (*x.outer[:axis], *[()] * indices.ndim, *x.outer[axis + 1 :])
    return replace(x, outer=outer, channels=np.asarray(x.channels.take(indices, axis)))


@handles("GatherND")
def gather_nd(build: GraphWriter, call: OnnxCall) -> Operand:
    numbers = call.tensor(1)
    if call.attribute("batch_dims", 0) or numbers.shape[-1] != 1:
        raise Unsupported(
            f"it gathers along several axes at indices that come from no neighbour search; {USE_GEOMETRY}"
        )
    return looked_up(build, call.tensor(), squeezed(numbers, [-1]), 0)


@handles("OneHot")
def one_hot(build: GraphWriter, call: OnnxCall) -> Operand:
    numbers, depth = truncated(build, call.tensor()), int(call.known(1, "depth").item())
    if numbers.value in build.inputs[1:]:
        _limit_categories(build, numbers, depth)
    hot = _one_hot(build, numbers, depth, call.attribute("axis", -1))
    off, on = call.known(2, "values")
    return hot if (off, on) == (0, 1) else build.apply("Where", hot, float(on), float(off))


@handles("Hardmax")
def hardmax(build: GraphWriter, call: OnnxCall) -> Operand:
    x = call.tensor()
    axis = call.attribute("axis", -1 if call.opset >= 13 else 1) % x.ndim
    if call.opset < 13 and any(size != 1 for size in x.shape[axis + 1 :]):
        raise Unsupported("it looks for a position along several axes")
    return _one_hot(build, squeezed(position_of_best(build, x, axis, "max"), [axis]), x.shape[axis], axis)


@handles("ScatterElements")
def pool_by_batch_vector(build: GraphWriter, call: OnnxCall) -> Operand:
    """PyTorch Geometric pools by scattering each point's row into its cloud's. For one cloud, that is a global pool."""
    start, places, updates = call.tensors()
    axis, reduction = call.attribute("axis", 0) % start.ndim, call.attribute("reduction", "none")
    one_place = places.is_constant and not places.constant_values().any() and start.shape[axis] == 1
    if not one_place or reduction not in SCATTERS or places.shape != updates.shape:
        raise Unsupported("a scatter must pool all the points of one cloud, by their sum, maximum or minimum")
    how, op = SCATTERS[reduction]
    pooled = reduced(build, updates, [axis], how)
    if pooled.shape != start.shape:
        raise Unsupported(f"it scatters {updates.shape} into part of {start.shape}")
    # The starting value is left out where it cannot matter, so that the pool stays next to its readers.
    bounds, largest = build.bounds(start.value), float(np.finfo(np.float32).max)
    neutral = {"sum": bounds.size == 0, "max": bounds.high <= -largest, "min": bounds.low >= largest}[how]
    return pooled if neutral else build.apply(op, pooled, start)
