"""Cells of a grid. Their rows go by a name, since their number is known only at run time. The points' bounds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from poem_compile.ir.operators.base import Array, Extent, Operator
from poem_compile.ir.types import CLOUD, INDEX, REAL, Rows, Type, require, require_elements
from poem_runtime.preparation.voxels import FARTHEST_CELL, KEY_STRIDES, SHAPE_FEATURES, STENCIL, shape_features


@dataclass(frozen=True, eq=False)
class Cells(Operator):
    """An index of each row's cell, by its first three channels. The cells are numbered by x, then y, then z."""

    scales: tuple[float, ...]  # cells to a unit along each axis
    cells: str  # the name of their rows

    layer_kind = "geometry"
    reads_whole = (0,)

    def type_rule(self, xyz: Type) -> Type:
        require_elements([xyz], REAL)
        require(xyz.channels >= 3 == len(self.scales), "it needs x, y and z, and a scale for each")
        require(len(xyz.rows) == 1 and isinstance(xyz.rows[0], str), "it takes points or cells")
        return Type(INDEX, xyz.rows, 1)

    def keys(self, xyz: Array) -> Array:
        scaled = xyz[:, :3] * np.array(self.scales, np.float32)
        places = np.floor(np.fmin(np.fmax(scaled, -FARTHEST_CELL), FARTHEST_CELL)) * (np.array(self.scales) != 0)
        return places.astype(np.int64) @ KEY_STRIDES

    def meaning(self, xyz: Array) -> Array:
        return np.unique(self.keys(xyz), return_inverse=True)[1][:, None]

    def domain(self, result: Type, operands: Sequence[Type]) -> Rows:
        return CLOUD  # one thread sorts them all

    def extent(self, result: Type, operands: Sequence[Type]) -> Extent:
        return Extent(3, 1, (*result.rows, 3))


@dataclass(frozen=True, eq=False)
class GridNeighbours(Operator):
    """An index of the occupied cells of STENCIL around each cell, padded with the cell itself."""

    grid: Cells  # which made the index from xyz
    count: int
    source: str = ""  # the ONNX tensor that it stands for

    reads_whole = (0, 1)

    def type_rule(self, xyz: Type, index: Type) -> Type:
        require(index == self.grid.type_rule(xyz), "it needs each row's cell")
        require(1 <= self.count <= len(STENCIL), f"count must be from 1 to {len(STENCIL)}")
        return Type(INDEX, (self.grid.cells, self.count), 1)

    def meaning(self, xyz: Array, index: Array) -> Array:
        keys = np.unique(self.grid.keys(xyz))
        wanted = keys[:, None] + np.array(STENCIL) @ KEY_STRIDES
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        missing = keys[found] != wanted
        order = np.argsort(missing, axis=1, kind="stable")[:, : self.count]
        return np.take_along_axis(np.where(missing, found[:, :1], found), order, axis=1)[..., None]


@dataclass(frozen=True, eq=False)
class CellPool(Operator):
    """A reduction over the rows of each cell. Unless `step` is 0, a mean is rounded down to a multiple of it."""

    how: Literal["max", "min", "mean"]
    cells: str
    step: float = 0

    reads_whole = (0, 1)

    def type_rule(self, x: Type, index: Type) -> Type:
        require_elements([x], REAL)
        require(index == Type(INDEX, x.rows, 1) and not x.is_edges, "it needs each row's cell")
        require(self.how == "mean" or (self.how in ("max", "min") and not self.step), "only a mean has a step")
        return x._replace(rows=(self.cells,))

    def meaning(self, x: Array, index: Array) -> Array:
        counts = np.bincount(index[:, 0])
        combine = {"max": np.maximum, "min": np.minimum, "mean": np.add}[self.how]
        ordered = x[np.argsort(index[:, 0], kind="stable")].astype(np.float64)
        pooled = combine.reduceat(ordered, np.cumsum(counts) - counts) / (counts[:, None] if self.how == "mean" else 1)
        return np.floor(pooled / self.step) * self.step if self.step else pooled


@dataclass(frozen=True, eq=False)
class LocalShape(Operator):
    """The SHAPE_FEATURES of each list's offsets from its first point, times `scale`. Repeats of that are padding."""

    scale: float

    reads_whole = (0,)

    def type_rule(self, xyz: Type, index: Type) -> Type:
        require_elements([xyz], REAL)
        require_elements([index], INDEX)
        require(xyz.channels >= 3 and not xyz.is_edges and index.is_edges, "it needs points, and lists of them")
        return Type(REAL, index.rows[:1], len(SHAPE_FEATURES))

    def meaning(self, xyz: Array, index: Array) -> Array:
        points = xyz[index[..., 0], :3].astype(np.float64)
        x, y, z = np.moveaxis((points - points[:, :1]) * self.scale, 2, 0)
        sums = [values.sum(1) for values in (x, y, z, x * x, y * y, z * z, x * y, x * z, y * z)]
        count = 1.0 + (index != index[:, :1]).sum((1, 2))
        return np.stack(shape_features(count, sums[:3], sums[3:], z.min(1), z.max(1)), axis=1)
