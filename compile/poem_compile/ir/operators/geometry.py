"""Sampling and neighbour searches. A tie goes to the lowest index."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from poem_compile.ir.elementwise import Reals
from poem_compile.ir.operators.base import Array, Extent, Operator
from poem_compile.ir.operators.reals import Dense
from poem_compile.ir.types import BITS, CLOUD, INDEX, REAL, Rows, Type, require, require_elements


class Search(Operator):
    """An operator that is defined by the distance from each of its rows to every point of its first operand."""

    layer_kind = "geometry"
    reads_whole: ClassVar[tuple[int, ...]] = (0,)

    def searched(self, rows: int | str) -> int | str:
        """How many of the cloud's rows it looks at."""
        return rows

    def extent(self, result: Type, operands: Sequence[Type]) -> Extent:
        cloud = operands[0]
        work = (result.rows[0], self.searched(cloud.rows[0]), cloud.channels, result.channels)
        return Extent(cloud.channels, int(result.rows[1]) if result.is_edges else result.channels, work)


@dataclass(frozen=True, eq=False)
class FarthestPoints(Search):
    """An index that starts at the point farthest from the origin, and goes on to the farthest from all those taken."""

    count: int
    among: int = 0  # unless 0, only so many of the first rows can be taken
    in_order: bool = (
        False  # the points are such a sample already, so the answer is the first of them unless they repeat
    )
    source: str = ""  # the ONNX tensor that it stands for

    def type_rule(self, xyz: Type) -> Type:
        _require_points([xyz], REAL)
        require(self.count > 0 and self.among >= 0, "count must be positive, and among not negative")
        return Type(INDEX, (self.count,), 1)

    def meaning(self, xyz: Array) -> Array:
        xyz = xyz[: self.among or None]
        chosen = [_squared_distances(np.zeros_like(xyz[:1]), xyz).argmax()]
        nearest = np.full(len(xyz), np.inf, np.float32)
        while len(chosen) < self.count:
            nearest = np.minimum(nearest, _squared_distances(xyz[chosen[-1]][None], xyz)[0])
            chosen.append(nearest.argmax())
        return np.array(chosen)[:, None]

    def domain(self, result: Type, operands: Sequence[Type]) -> Rows:
        return CLOUD  # each choice depends on all those before

    def searched(self, rows: int | str) -> int | str:
        return rows if not self.among else min(rows, self.among) if isinstance(rows, int) else self.among


@dataclass(frozen=True, eq=False)
class BallQuery(Search):
    """An index of the first points in each centre's ball, padded with the first. An empty ball has the nearest."""

    count: int
    radius: float
    source: str = ""

    def type_rule(self, xyz: Type, centres: Type) -> Type:
        _require_points([xyz, centres], REAL)
        return Type(INDEX, (*centres.rows, self.count), 1)

    def meaning(self, xyz: Array, centres: Array) -> Array:
        distances = _squared_distances(centres, xyz)
        inside = distances <= np.float32(self.radius) * np.float32(self.radius)
        empty = ~inside.any(axis=1)
        inside[empty, distances[empty].argmin(axis=1)] = True
        return _padded(np.argsort(~inside, axis=1, kind="stable"), inside.sum(axis=1, keepdims=True), self.count)


@dataclass(frozen=True, eq=False)
class Nearest(Search):
    """An index of each query's nearest rows, in order, padded with the first. Bits have the Hamming distance."""

    count: int
    source: str = ""

    def type_rule(self, reference: Type, queries: Type) -> Type:
        _require_points([reference, queries], BITS if reference.element == BITS else REAL)
        return Type(INDEX, (*queries.rows, self.count), 1)

    def meaning(self, reference: Array, queries: Array) -> Array:
        distances = _squared_distances(queries.astype(np.float32), reference.astype(np.float32))
        return _padded(np.argsort(distances, axis=1, kind="stable"), len(reference), self.count)


@dataclass(frozen=True, eq=False)
class DistanceField(Search):
    """The distance to the cloud from each of its points plus each offset. A second operand is the points again."""

    offsets: Reals  # (channels of the result, channels of a point)

    def type_rule(self, xyz: Type, again: Type | None = None) -> Type:
        _require_points([xyz], REAL)
        require(again in (None, xyz), "its second operand must be the same points")
        require(self.offsets.shape[1:] == (xyz.channels,), "an offset must be as wide as a point")
        return xyz._replace(channels=len(self.offsets))

    def meaning(self, xyz: Array, again: Array | None = None) -> Array:
        return np.sqrt(np.stack([_squared_distances(xyz + offset, xyz).min(axis=1) for offset in self.offsets], axis=1))

    def extent(self, result: Type, operands: Sequence[Type]) -> Extent:
        return super().extent(result, operands)._replace(parameters=self.offsets.size)


@dataclass(frozen=True, eq=False)
class PatchProduct(Search):
    """For each centre, the maximum over its neighbours of (offset, |offset|^2, the neighbour's extra) @ weights."""

    weights: Reals  # (inputs, channels)
    padded: bool = False  # the index repeats its first entry only to fill up a short list

    MOST_INPUTS: ClassVar[int] = 16
    reads_whole = (0, 3)

    def type_rule(self, xyz: Type, centres: Type, index: Type, extra: Type | None = None) -> Type:
        _require_points([xyz, centres], REAL)
        require_elements([index], INDEX)
        require(index.rows[:-1] == centres.rows, "it needs a list of neighbours for each centre")
        require(extra is None or (extra.element, extra.rows) == (REAL, xyz.rows), "it needs reals for each point")
        inputs = xyz.channels + 1 + (extra.channels if extra else 0)
        require(len(self.weights) == inputs <= self.MOST_INPUTS, "it needs a row of weights for each of a few inputs")
        return centres._replace(channels=self.weights.shape[1])

    def meaning(self, *operands: Array) -> Array:
        return Dense(self.weights).meaning(self._edges(*operands)).max(axis=1)

    def rounding(self, operands: Sequence[Array]) -> Array | float:
        return Dense(self.weights).rounding([np.abs(self._edges(*operands)).max(axis=1)])

    @staticmethod
    def _edges(xyz: Array, centres: Array, index: Array, *extra: Array) -> Array:
        offsets = xyz[index[..., 0]] - centres[:, None]
        lengths = np.square(offsets).sum(axis=2, keepdims=True)
        return np.concatenate([offsets, lengths, *(table[index[..., 0]] for table in extra)], axis=2)


def _require_points(operands: Sequence[Type], element: ir.DataType) -> None:
    require_elements(operands, element)
    require(not any(operand.is_edges for operand in operands), "edges cannot be searched")
    require(len({operand.channels for operand in operands}) == 1, "its operands differ in width")


def _squared_distances(queries: Reals, reference: Reals) -> Reals:
    total = np.zeros((len(queries), len(reference)), np.float32)
    for channel in range(queries.shape[1]):
        total += np.square(queries[:, channel, None] - reference[:, channel])
    return total


def _padded(order: Array, found: int | Array, count: int) -> Array:
    """An index of the first `count` entries of each row, with the first in place of those past `found`."""
    places = np.arange(count)[None]
    return np.take_along_axis(order, np.where(places < found, places, 0), axis=1)[..., None]
