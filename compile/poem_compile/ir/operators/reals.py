"""Arithmetic on reals. Sums are taken in float64 and rounded once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from poem_compile.ir.elementwise import ARITY, ELEMENTWISE, Reals
from poem_compile.ir.operators.base import Array, Operator, aligned
from poem_compile.ir.types import (
    CLOUD,
    COUNTS,
    REAL,
    Type,
    broadcast_channels,
    broadcast_rows,
    require,
    require_elements,
)

Reduction = Literal["max", "min", "sum", "mean"]
REDUCTIONS: dict[str, Callable[..., Any]] = {"max": np.max, "min": np.min, "sum": np.sum, "mean": np.mean}


@dataclass(frozen=True, eq=False)
class Elementwise(Operator):
    """One of the functions in `ELEMENTWISE`, whose name the node takes. Its operands broadcast."""

    function: str = field(repr=False)

    @property
    def name(self) -> str:
        return self.function

    def type_rule(self, *operands: Type) -> Type:
        require(len(operands) == ARITY[self.function], f"it takes {ARITY[self.function]} operands")
        require_elements(operands, REAL)
        return Type(REAL, broadcast_rows(*operands), broadcast_channels(*operands))

    def meaning(self, *operands: Array) -> Array:
        return ELEMENTWISE[self.function](*aligned(operands))


@dataclass(frozen=True, eq=False)
class Sign(Operator):
    """-1 below 0, +1 above, and `zero` at 0."""

    zero: int
    source: str = ""  # the ONNX tensor that it stands for

    def type_rule(self, x: Type) -> Type:
        require(self.zero in (-1, 0, 1), "zero must be -1, 0 or 1")
        require_elements([x], REAL)
        return x

    def meaning(self, x: Array) -> Array:
        return np.where(x == 0, self.zero, np.sign(x))


@dataclass(frozen=True, eq=False)
class Dense(Operator):
    """x @ weights. A bias is an Add."""

    weights: Reals  # (inputs, channels)
    reason: str = ""  # why it runs in float although it looks binary

    layer_kind = "product"

    def type_rule(self, x: Type) -> Type:
        require_elements([x], REAL)
        require(self.weights.ndim == 2 and len(self.weights) == x.channels, "it needs a row of weights for each input")
        return x._replace(channels=self.weights.shape[1])

    def meaning(self, x: Array) -> Array:
        return _product(x, self.weights)

    def rounding(self, operands: Sequence[Array]) -> Array | float:
        return _product_rounding(operands[0], self.weights)


@dataclass(frozen=True, eq=False)
class Transform(Operator):
    """x @ matrix, where the matrix is computed: the cloud's row holds it in row-major order."""

    layer_kind = "transform"

    def type_rule(self, x: Type, matrix: Type) -> Type:
        require_elements([x, matrix], REAL)
        require(matrix.rows == CLOUD and matrix.channels % x.channels == 0, "it needs one matrix, of whole rows")
        return x._replace(channels=matrix.channels // x.channels)

    def meaning(self, x: Array, matrix: Array) -> Array:
        return _product(x, matrix.reshape(x.shape[-1], -1))

    def rounding(self, operands: Sequence[Array]) -> Array | float:
        x, matrix = operands
        return _product_rounding(x, matrix.reshape(x.shape[-1], -1))


@dataclass(frozen=True, eq=False)
class Across(Operator):
    """The maximum or the sum of a row's channels."""

    how: Literal["max", "sum"]

    def type_rule(self, x: Type) -> Type:
        require(self.how in ("max", "sum"), "how must be max or sum")
        require_elements([x], REAL)
        return x._replace(channels=1)

    def meaning(self, x: Array) -> Array:
        return REDUCTIONS[self.how](x.astype(np.float64), axis=-1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Pool(Operator):
    """A reduction over each centre's edges, or over all rows where there are no edges. Counts have extremes too."""

    how: Reduction

    def type_rule(self, x: Type) -> Type:
        require(self.how in REDUCTIONS, f"how must be one of {', '.join(REDUCTIONS)}")
        require_elements([x], REAL, *(COUNTS if self.how in ("max", "min") else ()))
        return x._replace(rows=x.rows[:-1] or CLOUD)

    def meaning(self, x: Array) -> Array:
        return REDUCTIONS[self.how](x.astype(np.float64), axis=-2, keepdims=x.ndim == 2)


def _product(x: Array, matrix: Array) -> Array:
    return (x.reshape(-1, x.shape[-1]).astype(np.float64) @ matrix.astype(np.float64)).reshape(*x.shape[:-1], -1)


def _product_rounding(x: Array, matrix: Array) -> Array | float:
    """Kernels count a 1-bit product exactly. The sign depends on the channel alone, so equal rows stay equal."""
    sizes = np.abs(x)
    if ((sizes == 1) | (sizes == 0)).all() and not np.ptp(np.abs(matrix), axis=0).any():
        return 0
    return _product(sizes, np.abs(matrix)) * np.random.RandomState(0).choice((-1, 1), matrix.shape[1])
