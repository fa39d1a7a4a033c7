"""The imported row graph evaluated by NumPy alone. It shares nothing with the passes and kernels, so it checks them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.ir.elementwise import ELEMENTWISE, Reals
from poem_compile.ir.graph import attribute

Indices = NDArray[np.intp]
REDUCTIONS: dict[str, Callable[..., Any]] = {"max": np.max, "sum": np.sum, "mean": np.mean}


def evaluate(graph: ir.Graph, points: Reals, category: int = 0, error: float = 0) -> Reals:
    """The (rows, channels) output for one (points, channels) cloud. Sums are taken in float64 and rounded once.

    `error` imitates another order of summation: each real product moves by that share of the sum of its terms' sizes.
    """
    given = (np.asarray(points, np.float32), np.full((1, 1), category, np.float32))
    values: dict[ir.Value | None, Any] = dict(zip(graph.inputs, given, strict=False))
    last_use = {value: node for node in graph for value in node.inputs if value not in graph.outputs}

    def table(value: Any) -> NDArray[Any]:
        return values[value] if value in values else value.const_value.numpy()

    with np.errstate(all="ignore"):
        for node in graph:
            result = _apply(node, [table(value) for value in node.inputs], error)
            values[node.outputs[0]] = result.astype(node.outputs[0].dtype.numpy(), copy=False)  # type: ignore[union-attr]
            for value in node.inputs:
                if last_use.get(value) is node:
                    values.pop(value, None)
    return table(graph.outputs[0])


def _apply(node: ir.Node, inputs: list[NDArray[Any]], error: float) -> NDArray[Any]:
    x = inputs[0]
    match node.op_type:
        case "Sign":
            return np.where(x == 0, attribute(node, "zero"), np.sign(x))
        case "Dense":
            return _product(x, attribute(node, "weights"), error)
        case "Transform":
            return _product(x, inputs[1].reshape(x.shape[-1], -1), error)
        case "Concat":
            parts = _aligned(inputs)
            rows = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
            return np.concatenate([np.broadcast_to(part, (*rows, part.shape[-1])) for part in parts], axis=-1)
        case "Take":
            return x[..., np.asarray(attribute(node, "channels"))]
        case "Across":
            return REDUCTIONS[attribute(node, "how")](x.astype(np.float64), axis=-1, keepdims=True)
        case "Pool":
            return REDUCTIONS[attribute(node, "how")](x.astype(np.float64), axis=-2, keepdims=x.ndim == 2)
        case "Group":
            return x[inputs[1][..., 0]]
        case "FarthestPoints":
            return _farthest_points(x, _count(node))[:, None]
        case "BallQuery":
            return _ball_query(_squared_distances(inputs[1], x), attribute(node, "radius"), _count(node))[..., None]
        case "Nearest":
            order = np.argsort(_squared_distances(inputs[1], x), axis=1, kind="stable")
            return _padded(order, len(x), _count(node))[..., None]
        case "DistanceField":
            offsets = attribute(node, "offsets")
            return np.sqrt(np.stack([_squared_distances(x + offset, x).min(axis=1) for offset in offsets], axis=1))
    return ELEMENTWISE[node.op_type](*_aligned(inputs))


def _aligned(inputs: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """A centre's row broadcasts to its edges."""
    has_edges = any(table.ndim == 3 for table in inputs)
    return [table[:, None] if has_edges and table.ndim == 2 else table for table in inputs]


def _product(x: Reals, matrix: Reals, error: float) -> NDArray[np.float64]:
    flat = x.reshape(-1, x.shape[-1])
    result = flat.astype(np.float64) @ matrix.astype(np.float64)
    sizes = np.abs(flat)
    # Kernels count a 1-bit product exactly. The direction depends on the channel alone, so equal rows stay equal.
    if error and not (((sizes == 1) | (sizes == 0)).all() and not np.ptp(np.abs(matrix), axis=0).any()):
        result += error * (sizes @ np.abs(matrix)) * np.random.RandomState(0).choice((-1, 1), matrix.shape[1])
    return result.reshape(*x.shape[:-1], -1)


def _count(node: ir.Node) -> int:
    return int(node.outputs[0].shape[-2])  # type: ignore[index, arg-type]


def _squared_distances(queries: Reals, reference: Reals) -> Reals:
    total = np.zeros((len(queries), len(reference)), np.float32)
    for channel in range(queries.shape[1]):
        total += np.square(queries[:, channel, None] - reference[:, channel])
    return total


def _farthest_points(xyz: Reals, count: int) -> Indices:
    chosen = [_squared_distances(np.zeros_like(xyz[:1]), xyz).argmax()]
    nearest = np.full(len(xyz), np.inf, np.float32)
    while len(chosen) < count:
        nearest = np.minimum(nearest, _squared_distances(xyz[chosen[-1]][None], xyz)[0])
        chosen.append(nearest.argmax())
    return np.array(chosen)


def _ball_query(distances: Reals, radius: float, count: int) -> Indices:
    inside = distances <= np.float32(radius) * np.float32(radius)
    empty = ~inside.any(axis=1)
    inside[empty, distances[empty].argmin(axis=1)] = True
    return _padded(np.argsort(~inside, axis=1, kind="stable"), inside.sum(axis=1, keepdims=True), count)


def _padded(order: Indices, found: int | Indices, count: int) -> Indices:
    """The first `count` entries of each row, with the first in place of those past `found`."""
    places = np.arange(count)[None]
    return np.take_along_axis(order, np.where(places < found, places, 0), axis=1)
