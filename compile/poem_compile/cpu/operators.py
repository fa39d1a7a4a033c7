"""The operators that the CPU's passes bring in. `poem_compile.ir.operators.base` says what a record holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.ir.graph import inputs_of
from poem_compile.ir.operators import BitProduct, Elementwise, Operator, Pool, Real, Threshold
from poem_compile.ir.operators.base import Array
from poem_compile.ir.rewriting import made_by
from poem_compile.ir.types import BITS, REAL, Rows, Type, require, require_elements

SLICES: Rows = ("slices",)  # a row for each slice of a pool that threads share; NumPy takes one slice


class Partial(Pool):
    """A pool over each slice of the rows. A Merge finishes it."""

    def type_rule(self, x: Type) -> Type:
        require(not x.is_edges, "edges are pooled whole")
        return super().type_rule(x)._replace(rows=SLICES)

    def domain(self, result: Type, operands: Sequence[Type]) -> Rows:
        return operands[0].rows


class Merge(Pool):
    """A pool over the slices."""

    reads_whole = (0,)

    def type_rule(self, x: Type) -> Type:
        require(x.rows == SLICES, "it takes a row for each slice")
        return super().type_rule(x)


@dataclass(frozen=True, eq=False)
class LeastMismatches(Operator):
    """The least of a BitProduct's counts over each slice of the rows, or the channel's floor if that is larger."""

    positive: NDArray[np.bool_]
    floors: NDArray[np.int64]
    counts: ir.DataType

    def type_rule(self, *parts: Type) -> Type:
        require(len({part.rows for part in parts}) == 1, "its parts must have the same rows")
        require(self.floors.shape == self.positive.shape[:1], "it needs a floor for each channel")
        return Partial("min").type_rule(BitProduct(self.positive, len(parts), self.counts).type_rule(*parts))

    def meaning(self, *parts: Array) -> Array:
        counts = BitProduct(self.positive, len(parts), self.counts).meaning(*parts)
        return np.maximum(counts.min(axis=0, keepdims=True), self.floors)

    def domain(self, result: Type, operands: Sequence[Type]) -> Rows:
        return operands[0].rows


@dataclass(frozen=True, eq=False)
class Distinct(Operator):
    """The same bits. The products that follow run only on edges with new bits, and the last keeps its counts."""

    def type_rule(self, bits: Type) -> Type:
        require_elements([bits], BITS)
        require(bits.is_edges, "it takes edges")
        return bits

    def meaning(self, bits: Array) -> Array:
        return bits


def distinct_before(node: ir.Node | None) -> ir.Node | None:
    """The Distinct that chooses the rows on which a product runs, if there is one."""
    while node is not None and node.op_type == "BitProduct":
        bits = inputs_of(node)[0]
        if distinct := made_by(bits, "Distinct"):
            return distinct
        node = bits.producer()
    return None


def keeper_of(value: ir.Value) -> ir.Node | None:
    """The Distinct for which these counts are kept from one run of edges to the next, if there is one."""
    return None if value.dtype == BITS else distinct_before(value.producer())


@dataclass(frozen=True, eq=False)
class Columns(Operator):
    """x with a point in each lane, which is how searches read it."""

    among: int = 0  # unless 0, only so many of the first rows are written, and the search must want no others

    def type_rule(self, x: Type) -> Type:
        require_elements([x], REAL, BITS)
        require(not x.is_edges, "edges cannot be searched")
        return x

    def meaning(self, x: Array) -> Array:
        return x[: self.among or None]


class Step(NamedTuple):
    function: str  # an elementwise one, or "Real"
    arguments: tuple[int, ...]  # by number: first come the formula's operands, then each step's result

    def __str__(self) -> str:
        return f"{self.function}({', '.join(f'${number}' for number in self.arguments)})"

    @property
    def operator(self) -> Operator:
        return Real(most=0) if self.function == "Real" else Elementwise(self.function)


@dataclass(frozen=True, eq=False)
class Formula(Operator):
    """Steps whose results stay in registers. The last one's is the result, or goes through the threshold."""

    steps: tuple[Step, ...] = ()
    threshold: Threshold | None = None

    def type_rule(self, *operands: Type) -> Type:
        types = list(operands)
        for step in self.steps:
            require(max(step.arguments) < len(types), "a step comes before its arguments")
            types.append(step.operator.type_rule(*(types[number] for number in step.arguments)))
        return self.threshold.type_rule(types[-1]) if self.threshold else types[-1]

    def meaning(self, *operands: Array) -> Array:
        values = list(operands)
        for step in self.steps:
            values.append(step.operator.meaning(*(values[number] for number in step.arguments)))
        return self.threshold.meaning(values[-1]) if self.threshold else values[-1]
