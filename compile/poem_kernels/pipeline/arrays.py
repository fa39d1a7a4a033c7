"""Typed arrays over a builder's memory, and arithmetic on doubles that rounds as NumPy's does."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.vectors import Expr, cast, dtype_of, intrinsic, lanes_of, like, rounded_product, vector
from poem_runtime.preparation.rules import SUM_LANES

# Every array in scratch has room for a whole vector after its last element.
PADDING = 16


@dataclass(frozen=True)
class Array:
    code: Builder
    start: Pointer
    element: str

    @classmethod
    def take(cls, code: Builder, element: str, length: int) -> "Array":
        return cls(code, code.take_scratch((length + PADDING) * np.dtype(element).itemsize), element)

    @classmethod
    def per_point(cls, code: Builder, element: str, each: int = 1) -> "Array":
        """`each` elements for every point that the context was opened for."""
        size = np.dtype(element).itemsize
        return cls(code, code.take_scratch(PADDING * size, each * size), element)

    def __add__(self, elements: Expr) -> "Array":
        elements = elements if isinstance(elements, int) else cast(self.code.index, elements)
        return Array(self.code, self.start + elements * np.dtype(self.element).itemsize, self.element)

    def __getitem__(self, position: Expr) -> Expr:
        return self.vector(position, 1)

    def __setitem__(self, position: Expr, value: Expr) -> None:
        """A vector fills the elements from `position` on."""
        self.code.store((self + position).start, cast(self.element, value))

    def vector(self, position: Expr, lanes: int) -> Expr:
        return self.code.load(vector(self.element, lanes), (self + position).start)

    def index(self, position: Expr) -> Expr:
        return cast(self.code.index, self[position])

    def viewed_as(self, element: str) -> "Array":
        return Array(self.code, self.start, element)


def double_lanes(code: Builder) -> int:
    return min(code.schedule.vector_bytes // 8, SUM_LANES)


def double(value: Expr) -> Expr:
    return cast("float64", value)


def root(value: Expr) -> Expr:
    return intrinsic(dtype_of(value), "sqrt", value)


def magnitude(value: Expr) -> Expr:
    return intrinsic(dtype_of(value), "fabs", value)


def squared_length(xyz: Sequence[Expr]) -> Expr:
    x, y, z = (rounded_product(value, value) for value in xyz)
    return x + y + z


def one_if(condition: Expr, element: str) -> Expr:
    return tirx.Cast(vector(element, lanes_of(condition)), condition)


def or_one(value: Expr) -> Expr:
    """A divisor that leaves zeros as they are."""
    return tirx.Select(value > like(value, 0), value, like(value, 1))
