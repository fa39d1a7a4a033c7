"""What the importer can tell about a row-graph value without running the network."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from poem_compile.ir import graph as rows
from poem_compile.ir.elementwise import ELEMENTWISE, Reals
from poem_runtime.format.description import MAX_MODEL_POINTS

DEFINITIONS: dict[str, Callable[..., Reals]] = {**ELEMENTWISE, "Sign": np.sign}
COMPARISONS = ("Greater", "GreaterOrEqual", "Equal")
EXACT_WHOLE = 2**24  # float32 holds every whole number up to this


class Bounds(NamedTuple):
    """Limits on all of a value's entries, and whether they are whole numbers."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


def bounds_of_constant(values: Reals) -> Bounds:
    if not values.size or np.isnan(values).any():
        return Bounds()
    return Bounds(float(values.min()), float(values.max()), bool((np.floor(values) == values).all()))


def bounds_of_node(node: ir.Node, operands: Sequence[Bounds]) -> Bounds:
    """Interval arithmetic, for the operators that whole numbers go through."""
    first, last = operands[0], operands[-1]
    whole = all(operand.whole for operand in operands)
    match node.op_type:
        case "Greater" | "GreaterOrEqual" | "Equal":
            return Bounds(0, 1, True)
        case "Sign":
            return Bounds(-1, 1, True)
        case "Take" | "Group":
            return first
        case "Where" | "Concat":
            lows, highs, wholes = zip(*operands[node.op_type == "Where" :], strict=True)
            return Bounds(min(lows), max(highs), all(wholes))
        case "Max" | "Min":
            pick = max if node.op_type == "Max" else min
            return Bounds(pick(first.low, last.low), pick(first.high, last.high), whole)
        case "Abs":
            return Bounds(max(0, first.low, -first.high), first.size, whole)
        case "Add":
            return Bounds(first.low + last.low, first.high + last.high, whole)
        case "Sub":
            return Bounds(first.low - last.high, first.high - last.low, whole)
        case "Mul":
            return _times(first, last)
        case "Div" if last.low > 0 or last.high < 0:
            return _times(first, Bounds(1 / last.high, 1 / last.low))
        case "Dense":
            return _times(_times(first, bounds_of_constant(rows.attribute(node, "weights"))), _terms_of(node))
        case "Transform":
            return _times(_times(first, last), _terms_of(node))
        case "Pool" | "Across":
            how = rows.attribute(node, "how")
            return _times(first, _terms_of(node)) if how == "sum" else first._replace(whole=whole and how == "max")
    return Bounds()


def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x, y in product(a[:2], b[:2])]
    return Bounds(min(corners), max(corners), a.whole and b.whole)


def _terms_of(node: ir.Node) -> Bounds:
    """How many terms the node adds up."""
    source = node.inputs[0]
    assert source is not None
    count = rows.rows_of(source)[-1] if node.op_type == "Pool" else rows.channels_of(source)
    return Bounds(count, count, True) if isinstance(count, int) else Bounds(1, MAX_MODEL_POINTS, True)


def tabulated(value: ir.Value, source: ir.Value, samples: Reals) -> Reals | None:
    """A row of the value for each of the samples, if it is an elementwise function of `source` alone.

    All of the source's channels take the sample.
    """
    tables: dict[ir.Value, Reals] = {source: np.repeat(samples[:, None], rows.channels_of(source), axis=1)}
    waiting = [value]
    while waiting:
        wanted = waiting.pop()
        if wanted in tables:
            continue
        if (known := rows.constant_of(wanted)) is not None:
            tables[wanted] = known[None]
            continue
        node = wanted.producer()
        if node is None or node.op_type not in DEFINITIONS:
            return None
        operands = [operand for operand in node.inputs if operand is not None]
        if missing := [operand for operand in operands if operand not in tables]:
            waiting += [wanted, *missing]
            continue
        given = [tables[operand] for operand in operands]
        with np.errstate(all="ignore"):
            result = DEFINITIONS[node.op_type](*given)
        tables[wanted] = (
            np.where(given[0] == 0, np.float32(rows.attribute(node, "zero")), result)
            if node.op_type == "Sign"
            else result
        )
    return tables[value]
