"""What the voxel operators mean, where PyTorch, ONNX, the row graph and the kernels must agree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# A point farther than this many cells from the origin counts as being that far, so that a cell's key fits 60 bits.
FARTHEST_CELL = 500_000
KEY_STRIDES = (1 << 40, 1 << 20, 1)

# The order in which a cell's neighbours are listed: its own column, the four beside it, and the four diagonal ones.
COLUMNS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (1, 1), (-1, 1), (1, -1))
STENCIL = ((0, 0, 0), *((x, y, z) for x, y in COLUMNS for z in (-1, 0, 1) if x or y or z))

# None but the last two changes when the points turn about the z axis.
SHAPE_FEATURES = (
    "count",  # of the points
    "rise",  # from the centre to their mean
    "offset",  # the level distance from the centre to their mean
    "height",  # their standard deviation along z
    "length",  # and along the level direction in which it is greatest
    "breadth",  # and across that
    "width",  # about their second principal deviation, which a line lacks
    "roughness",  # about the square root of the third, which a plane lacks
    "flatness",  # about the square of the z of that plane's normal
    "residual",  # the centre's height above the fitted plane z = a + slope_x x + slope_y y
    "steepness",  # the length of that slope
    "below",  # how far the lowest point lies below the centre
    "above",
    "slope_x",
    "slope_y",
)
_LEAST_VARIANCE = 1e-4  # added along each axis, so that a line and a lone point have a shape too
_RIDGE = 0.02  # keeps the fitted plane level in a direction in which the points do not spread


def cells_per_unit(sizes: Sequence[float]) -> tuple[float, ...]:
    """A point's cell is floor(coordinate * this), in float32. An infinite size gives 0, and so one cell."""
    return tuple(float(np.float32(1 / size)) if size < math.inf else 0.0 for size in sizes)


def shape_features(count: Any, sums: Sequence[Any], products: Sequence[Any], lowest: Any, highest: Any) -> list[Any]:
    """SHAPE_FEATURES from sums over the offsets d: of dx, dy and dz, and of their products xx, yy, zz, xy, xz and yz.

    The arguments are arrays or `Term`s in double precision, since a thin shape's determinant nearly cancels.
    """
    share = 1 / count
    x, y, z = (total * share for total in sums)
    pairs = (x, x), (y, y), (z, z), (x, y), (x, z), (y, z)
    xx, yy, zz, xy, xz, yz = (total * share - a * b for total, (a, b) in zip(products, pairs, strict=True))
    xx, yy, zz = xx + _LEAST_VARIANCE, yy + _LEAST_VARIANCE, zz + _LEAST_VARIANCE
    level, skew = (xx + yy) * 0.5, (xx - yy) * 0.5
    uneven = (skew * skew + xy * xy) ** 0.5
    # With eigenvalues a >> b >> c, the trace is about a, the sum of the minors ab, and the determinant is abc.
    level_minor = xx * yy - xy * xy
    minors = level_minor + (xx + yy) * zz - xz * xz - yz * yz
    determinant = level_minor * zz - xx * yz * yz - yy * xz * xz + xy * xz * yz * 2
    per_minors, per_fit = 1 / minors, 1 / ((xx + _RIDGE) * (yy + _RIDGE) - xy * xy)
    slope_x, slope_y = ((yy + _RIDGE) * xz - xy * yz) * per_fit, ((xx + _RIDGE) * yz - xy * xz) * per_fit
    return [
        count,
        z,
        (x * x + y * y) ** 0.5,
        abs(zz) ** 0.5,
        abs(level + uneven) ** 0.5,
        abs(level - uneven) ** 0.5,
        abs(minors / (xx + yy + zz)) ** 0.5,
        (abs(determinant * per_minors) ** 0.5) ** 0.5,
        level_minor * per_minors,
        slope_x * x + slope_y * y - z,
        (slope_x * slope_x + slope_y * slope_y) ** 0.5,
        abs(lowest),
        highest,
        slope_x,
        slope_y,
    ]


@dataclass(frozen=True, eq=False)
class Term:
    """A value of a program that is being written. `write(operator, *operands)` adds a step, by its ONNX name."""

    value: Any
    write: Callable[..., Any]

    def _step(self, operator: str, *operands: "Term | float") -> "Term":
        values = (operand.value if isinstance(operand, Term) else float(operand) for operand in operands)
        return Term(self.write(operator, *values), self.write)

    def __add__(self, other: "Term | float") -> "Term":
        return self._step("Add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self._step("Sub", self, other)

    def __mul__(self, other: "Term | float") -> "Term":
        return self._step("Mul", self, other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self._step("Div", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return self._step("Div", other, self)

    def __abs__(self) -> "Term":
        return self._step("Abs", self)

    def __pow__(self, exponent: float) -> "Term":
        return self._step({0.5: "Sqrt"}[exponent], self)
