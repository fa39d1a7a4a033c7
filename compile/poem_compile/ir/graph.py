"""The row graph: the form of onnx-ir graph that the importer writes and the passes rewrite.

The graph describes one cloud. Every value is a table with its channels last, in one of three shapes:

    (1, C)        one row for the cloud; constants have this shape too
    (R, C)        a row for each point (R is POINTS) or for each of a fixed number of centres
    (R, k, C)     a row for each of the k neighbours of each of those: an edge

Operands broadcast: a cloud's row to any rows, a centre's row to its edges, and one channel to all channels. Imported
values are float32, with 1 and 0 for true and false. An index is int32, and has the shape of the rows it selects and one
channel. The graph's inputs are the points, and optionally the category's number as a (1, 1) float. It has one output.

The importer writes these operators. `elementwise.ELEMENTWISE` lists the rest of its vocabulary.

    Sign(x; zero)                     -1 below 0, +1 above, and `zero` (-1, 0 or +1) at 0
    Dense(x; weights)                 x @ weights, a constant (K, C) matrix; a bias is an Add
    Transform(x, matrix)              x @ matrix, where `matrix` is a (1, K * C) value in row-major order
    Concat(x...)                      along the channels; the parts' rows broadcast
    Take(x; channels)                 the listed channels, in any order and with repeats
    Across(x; how)                    "max" or "sum" over the channels, giving one channel
    Pool(x; how)                      "max", "sum" or "mean" over the neighbours of (R, k, C), or the rows of (R, C)
    Group(x, index)                   the rows of x that the index selects
    FarthestPoints(xyz)               an index (S, 1)
    BallQuery(xyz, centres; radius)   an index (S, k, 1)
    Nearest(reference, queries)       an index (R, k, 1)
    DistanceField(xyz; offsets)       (R, m): the distance to the cloud from each point plus each of m offsets

A node's name is the layer's name as its author would know it. `value.meta["source"]` on the output of a Sign or of an
index operator names the ONNX tensor it stands for.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

DOMAIN = "poem.rows"
POINTS = "points"

Rows = tuple[int | str, ...]
CLOUD: Rows = (1,)
SLICES: Rows = ("slices",)  # a row for each slice of a pool that threads share

SEARCHES = ("FarthestPoints", "BallQuery", "Nearest", "DistanceField")

REAL = ir.DataType.FLOAT
INDEX = ir.DataType.INT32


def rows_of(value: ir.Value) -> Rows:
    assert value.shape is not None
    return tuple(size if isinstance(size, int) else str(size) for size in value.shape[:-1])


def channels_of(value: ir.Value) -> int:
    assert value.shape is not None
    channels = value.shape[-1]
    assert isinstance(channels, int)
    return channels


def widest_rows(values: Sequence[ir.Value]) -> Rows:
    """The rows that the values broadcast to."""
    return max(map(rows_of, values), key=lambda rows: (len(rows), rows != CLOUD))


def table(name: str | None, rows: Rows, channels: int, dtype: ir.DataType = REAL) -> ir.Value:
    return ir.Value(name=name, shape=ir.Shape([*rows, channels]), type=ir.TensorType(dtype))


def constant(channel_values: ArrayLike) -> ir.Value:
    """A free-standing constant row: one value for all channels, or one for each."""
    row = np.asarray(channel_values, np.float32).reshape(1, -1)
    value = table(None, CLOUD, row.size)
    value.const_value = ir.tensor(row)
    return value


def constant_of(value: ir.Value) -> NDArray[np.float32] | None:
    return None if value.const_value is None else value.const_value.numpy().reshape(-1)


def make(
    op: str, inputs: Sequence[ir.Value], rows: Rows, width: int, name: str, dtype: ir.DataType = REAL, **given: Any
) -> ir.Node:
    """A node with one output, not yet in a graph. NumPy arrays among the attributes become tensors."""
    attributes = ir.convenience.convert_attributes(
        {key: ir.tensor(item) if isinstance(item, np.ndarray) else item for key, item in given.items()}
    )
    return ir.Node(DOMAIN, op, inputs, attributes, outputs=[table(None, rows, width, dtype)], name=name)


def attribute(node: ir.Node, name: str) -> Any:
    found = node.attributes[name]
    return found.as_tensor().numpy() if found.type == ir.AttributeType.TENSOR else found.value
