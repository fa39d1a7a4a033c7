"""Operators that only move data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from poem_compile.ir.operators.base import Array, Operator, aligned
from poem_compile.ir.types import BITS, COUNTS, INDEX, REAL, Type, broadcast_rows, require, require_elements


@dataclass(frozen=True, eq=False)
class Concat(Operator):
    """Along the channels. The parts' rows broadcast."""

    def type_rule(self, first: Type, *others: Type) -> Type:
        require_elements([first], REAL, BITS)
        require_elements(others, first.element)
        return Type(first.element, broadcast_rows(first, *others), sum(part.channels for part in (first, *others)))

    def meaning(self, *parts: Array) -> Array:
        shaped = aligned(parts)
        rows = np.broadcast_shapes(*(part.shape[:-1] for part in shaped))
        return np.concatenate([np.broadcast_to(part, (*rows, part.shape[-1])) for part in shaped], axis=-1)


@dataclass(frozen=True, eq=False)
class Take(Operator):
    """The listed channels, in any order and with repeats."""

    channels: NDArray[np.int64]

    def type_rule(self, x: Type) -> Type:
        require_elements([x], REAL)
        require(((self.channels >= 0) & (self.channels < x.channels)).all(), "it takes a channel that is not there")
        return x._replace(channels=len(self.channels))

    def meaning(self, x: Array) -> Array:
        return x[..., self.channels]


@dataclass(frozen=True, eq=False)
class Group(Operator):
    """The rows of x that an index selects. The cloud's row stands for any."""

    reads_whole = (0,)

    def type_rule(self, x: Type, index: Type) -> Type:
        require_elements([x], REAL, BITS, *COUNTS)
        require_elements([index], INDEX)
        require(not x.is_edges, "edges cannot be grouped again")
        return x._replace(rows=index.rows)

    def meaning(self, x: Array, index: Array) -> Array:
        return x[index[..., 0] * (len(x) > 1)]


@dataclass(frozen=True, eq=False)
class Copy(Operator):
    """The same reals, in memory of their own."""

    def type_rule(self, x: Type) -> Type:
        require_elements([x], REAL)
        return x

    def meaning(self, x: Array) -> Array:
        return x


class Load(Copy):
    """The caller's points."""


class LoadCategory(Copy):
    """The caller's category."""


class Store(Copy):
    """The caller's output."""
