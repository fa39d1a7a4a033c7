"""Idioms for a neighbour search that is written as a table of all distances, followed by TopK or by a sort and a slice.

The table is never made. It is followed as a sum of multiples of |a|^2, |b|^2 and a . b, which covers both
`((a - b) ** 2).sum()` and its expansion with a matrix product. Where the smallest or largest entries along one side
are then the nearest points, that is one Nearest. It rounds in its own way, so a near-tie may go to another point.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_ir as ir

from poem_compile.frontend.calls import OnnxCall, idiom
from poem_compile.frontend.folding import keeps_all, slices
from poem_compile.frontend.geometry import searched
from poem_compile.frontend.products import arranged, axis_labels
from poem_compile.frontend.reductions import reduced_axes, top_count
from poem_compile.frontend.tensors import (
    Factor,
    Outer,
    Tensor,
    meaning_of,
    numbered,
    squeezed,
    with_rank,
)
from poem_compile.frontend.writer import GraphWriter
from poem_compile.ir import graph as rows

SIDES = ("rows", "others")  # the roles of the two axes of a table of pairs
NEGLIGIBLE = 1e-20  # of a squared distance: its root is far below the rounding of the expanded form
Weights = tuple[float, float, float]


@dataclass(frozen=True)
class Differences:
    """a - b, or its square, for each row a of the first table and b of the second."""

    tables: tuple[ir.Value, ir.Value]
    squared: bool = False


@dataclass(frozen=True)
class Pairs:
    """weights . (|a|^2, |b|^2, a . b), or with `root`, the square root of that."""

    tables: tuple[ir.Value, ir.Value]
    weights: Weights
    root: bool = False


@dataclass(frozen=True)
class Ranked:
    """One output of a sort of `pairs` along a side, of which a slice will say how many entries are wanted."""

    pairs: Pairs
    side: int
    part: Literal["values", "indices"]
    searches: dict[int, ir.Value] = field(compare=False)  # by their count, shared between the two outputs


def _axis_of(x: Tensor, role: str) -> int | None:
    """The axis that runs along that role and nothing else."""
    axes = (axis for axis, factors in enumerate(x.outer) if [factor.role for factor in factors] == [role])
    return next((axis for axis in axes if x.channels.shape[axis] == 1), None)


def _crossed(first: Tensor, second: Tensor) -> tuple[Outer, ...] | None:
    """The factors of the table of pairs, if the tensors run along their points on different axes."""
    outer: list[Outer] = []
    for one, other in zip(first.outer, second.outer, strict=True):
        one, other = (tuple(factor for factor in factors if factor.role != "repeat") for factors in (one, other))
        if one and other and (one != other or one[0].role != "batch"):
            return None
        outer.append(one or tuple(replace(f, role="others") if f.role == "rows" else f for f in other))
    roles = sorted(factors[0].role if len(factors) == 1 else "several" for factors in outer if factors)
    return tuple(outer) if roles in (["others", "rows"], ["batch", "others", "rows"]) else None


def _operands(call: OnnxCall) -> list[Tensor]:
    tensors = call.tensors()
    return [with_rank(x, max(x.ndim for x in tensors)) for x in tensors]


def _scalar(x: Tensor) -> float | None:
    return float(x.constant_values().item()) if x.is_constant and x.channels.size == 1 else None


def _inputs(value: ir.Value, op: str) -> list[ir.Value]:
    """The inputs of the node that made the value, or none if that is another operator."""
    node = value.producer()
    return [operand for operand in node.inputs if operand is not None] if node and node.op_type == op else []


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """The value as another times a number."""
    if operands := sorted(_inputs(value, "Mul"), key=lambda operand: operand.const_value is not None):
        factor = rows.constant_of(operands[1])
        if factor is not None and factor.size == 1 and factor.item():
            inner, scale = _unscaled(operands[0])
            return inner, scale * factor.item()
    return value, 1.0


def _squared_length(value: ir.Value) -> tuple[ir.Value, float] | None:
    """The table x and the number c, if the value is c |x|^2."""
    value, scale = _unscaled(value)
    node, summed = value.producer(), _inputs(value, "Across")
    if node is None or not summed or rows.attribute(node, "how") != "sum":
        return None
    factors = _inputs(summed[0], "Mul")
    return (factors[0], scale) if factors and factors[0] is factors[1] else None


def _dot_product(first: ir.Value, second: ir.Value) -> Pairs:
    """`torch.cdist` takes its distances as one product, (-2 a, |a|^2, 1) . (b, 1, |b|^2)."""
    left, right = _inputs(first, "Concat"), _inputs(second, "Concat")
    if len(left) == len(right) == 3 and (found := _squared_length(left[1])) and found[1] == 1:
        (own, own_scale), (table, scale) = _unscaled(left[0]), _unscaled(found[0])
        ones = all((known := rows.constant_of(x)) is not None and known.tolist() == [1] for x in (left[2], right[1]))
        if ones and own is table and _squared_length(right[2]) == (right[0], 1):
            return Pairs((found[0], right[0]), (1, 1, own_scale / scale))
    return Pairs((first, second), (0, 0, 1))


@idiom("MatMul", "Einsum")
def dot_products(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    *labels, result = axis_labels(call)
    summed = [label for label in labels[0] if label not in result]
    if len(summed) != 1 or any(x.is_deferred for x in call.tensors()) or {*labels[1]} - {*result} != {*summed}:
        return None
    first, second = (arranged(x, own, [*result, *summed]) for x, own in zip(call.tensors(), labels, strict=True))
    outer, width = _crossed(first, second), first.shape[-1]
    if outer is None or outer[-1] or any({x.channels.size, x.channels.shape[-1]} != {width} for x in (first, second)):
        return None
    pairs = _dot_product(build.in_order(first).value, build.in_order(second).value)
    return Tensor(build.deferred(pairs), outer[:-1], numbered([1] * len(result)))


@idiom("Sub")
def differences(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    first, second = _operands(call)
    if first.is_deferred or second.is_deferred or first.channels.shape != second.channels.shape:
        return None
    if (outer := _crossed(first, second)) is None:
        return None
    tables = build.in_order(first).value, build.in_order(second).value
    return Tensor(build.deferred(Differences(tables)), outer, numbered(first.channels.shape))


@idiom("Pow", "Mul")
def squared_differences(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    x, other = call.tensors()
    found = meaning_of(x, Differences)
    squares = _scalar(other) == 2 if call.node.op_type == "Pow" else call.node.inputs[0] is call.node.inputs[1]
    if found is None or found.squared or not squares:
        return None
    return replace(x, value=build.deferred(replace(found, squared=True)))


@idiom("ReduceSum", "ReduceSumSquare", "ReduceL2")
def summed_differences(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    x, op, axes = call.tensor(), call.node.op_type, reduced_axes(call)
    found = meaning_of(x, Differences)
    if found is None or found.squared != (op == "ReduceSum") or len(axes) != 1 or x.outer[axes[0]]:
        return None
    if x.shape[axes[0]] != rows.channels_of(found.tables[0]):
        return None
    pairs = Pairs(found.tables, (1, 1, -2), root=op == "ReduceL2")
    result = Tensor(build.deferred(pairs), x.outer, numbered([1] * x.ndim))
    return result if call.attribute("keepdims", 1) else squeezed(result, axes)


@idiom("Neg", "Mul", "Div")
def scaled(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    x, *others = _operands(call)
    if call.node.op_type == "Mul" and x.is_constant:
        x, others = others[0], [x]
    pairs, factor = meaning_of(x, Pairs), _scalar(others[0]) if others else -1.0
    if pairs is None or pairs.root or not factor:
        return None
    factor = 1 / factor if call.node.op_type == "Div" else factor
    a, b, c = (factor * weight for weight in pairs.weights)
    return replace(x, value=build.deferred(replace(pairs, weights=(a, b, c))))


@idiom("Sqrt", "Relu", "Clip", "Max")
def distances(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    """A root, or the clamp at 0 that guards one against rounding."""
    x, op = call.tensor(), call.node.op_type
    pairs = meaning_of(x, Pairs)
    if pairs is None or pairs.root or (scale := pairs.weights[0]) <= 0 or pairs.weights != (scale, scale, -2 * scale):
        return None
    if op == "Sqrt":
        return replace(x, value=build.deferred(replace(pairs, root=True)))
    if op == "Relu":
        return x
    floor = None if call.given(1) is None or call.given(2) is not None else _scalar(call.tensor(1))
    return x if floor is not None and floor <= NEGLIGIBLE else None


def _terms(x: Tensor) -> list[tuple[float, dict[int, ir.Value]]] | None:
    """The tensor as a sum: each term's weight, and by axis its one table for a squared length or two for a product."""
    a, b = (_axis_of(x, role) for role in SIDES)
    if (pairs := meaning_of(x, Pairs)) is not None and not pairs.root and a is not None and b is not None:
        first, second = {a: pairs.tables[0]}, {b: pairs.tables[1]}
        return [term for term in zip(pairs.weights, (first, second, first | second), strict=True) if term[0]]
    length = _squared_length(x.value) if a is not None and x.channels.size == 1 else None
    return None if a is None or length is None else [(length[1], {a: length[0]})]


@idiom("Add", "Sub")
def summed_terms(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    operands = _operands(call)
    left, right = map(_terms, operands)
    if left is None or right is None:
        return None
    terms = left + [(weight if call.node.op_type == "Add" else -weight, sides) for weight, sides in right]
    tables: dict[int, ir.Value] = {}
    weights: dict[frozenset[int], float] = defaultdict(float)
    # The squared lengths say which tables are compared. A product may be of multiples of those, as in (2 a) . b.
    for weight, sides in sorted(terms, key=lambda term: len(term[1])):
        for axis, table in sides.items():
            (own, own_scale), (chosen, scale) = _unscaled(table), _unscaled(tables.setdefault(axis, table))
            if own is not chosen:
                return None
            weight *= (own_scale / scale) ** (2 // len(sides))
        weights[frozenset(sides)] += weight
    outer = [
        max(choices, key=lambda factors: (any(factor.role != "repeat" for factor in factors), len(factors)))
        for choices in zip(*(x.outer for x in operands), strict=True)
    ]
    others = [factor.role for axis, factors in enumerate(outer) if axis not in tables for factor in factors]
    if len(tables) != 2 or others not in ([], ["batch"]):
        return None
    (a, first), (b, second) = tables.items()
    outer[a], outer[b] = (replace(outer[a][0], role="rows"),), (replace(outer[b][0], role="others"),)
    total = Pairs((first, second), (weights[frozenset({a})], weights[frozenset({b})], weights[frozenset({a, b})]))
    return Tensor(build.deferred(total), tuple(outer), numbered([1] * len(outer)))


@idiom("TopK")
def nearest(build: GraphWriter, call: OnnxCall) -> list[Tensor] | None:
    x, count = call.tensor(), top_count(call)
    axis, pairs = call.attribute("axis", -1) % x.ndim, meaning_of(x, Pairs)
    side = next((side for side, role in enumerate(SIDES) if _axis_of(x, role) == axis), None)
    if pairs is None or side is None or rows.channels_of(pairs.tables[0]) != rows.channels_of(pairs.tables[1]):
        return None
    # Along this side the entries must be scale * |a - b|^2, plus what is the same for the whole row.
    scale = pairs.weights[side]
    if pairs.weights[2] != -2 * scale and not pairs.weights[1 - side]:  # the 2 may be inside the product
        queries, factor = _unscaled(pairs.tables[1 - side])
        tables = (pairs.tables[0], queries) if side == 0 else (queries, pairs.tables[1])
        pairs = Pairs(tables, (*pairs.weights[:2], pairs.weights[2] * factor))
    if not scale or pairs.weights[2] != -2 * scale or (scale < 0) != bool(call.attribute("largest", 1)):
        return None
    searches: dict[int, ir.Value] = {}
    parts = [Ranked(pairs, side, part, searches) for part in ("values", "indices")]
    if count == x.shape[axis]:
        return [replace(x, value=build.deferred(part, movable=False)) for part in parts]
    return [_first(build, x, part, count) for part in parts] if isinstance(count, int) and count > 0 else None


@idiom("Slice")
def first_of_sorted(build: GraphWriter, call: OnnxCall) -> Tensor | None:
    x = call.tensor()
    if (ranked := meaning_of(x, Ranked)) is None:
        return None
    cuts = [cut for cut in slices(call) if not keeps_all(x.shape[cut[0]], *cut[1:])]
    if not cuts:
        return x
    (axis, start, count, step), *more = cuts
    if more or axis % x.ndim != _axis_of(x, SIDES[ranked.side]) or (start, step) != (0, 1):
        return None
    return _first(build, x, ranked, count) if isinstance(count, int) and count > 0 else None


def _first(build: GraphWriter, x: Tensor, ranked: Ranked, count: int) -> Tensor:
    """The first entries of each ranked row, as neighbours."""
    pairs, side = ranked.pairs, ranked.side
    reference, queries = pairs.tables[side], pairs.tables[1 - side]
    if count not in ranked.searches:
        source, build.source = build.source, ""
        ranked.searches[count] = searched(build, "Nearest", reference, queries, count)
        build.source = source
    index = ranked.searches[count]
    roles = {SIDES[side]: Factor("neighbours", count)}
    outer = tuple(
        tuple(
            roles.get(factor.role, replace(factor, role="rows") if factor.role in SIDES else factor)
            for factor in factors
        )
        for factors in x.outer
    )
    if ranked.part == "indices":
        build.name_source(index)
        return Tensor(index, outer, x.channels, "whole")
    scale, edges, width = pairs.weights[side], rows.rows_of(index), rows.channels_of(reference)
    if pairs.weights[1 - side] != scale:  # the entries are in order, but are not the distances
        return Tensor(build.deferred(None), outer, x.channels)
    offsets = build.signs.elementwise("Sub", [build.emit("Group", [reference, index], edges, width), queries])
    total = build.emit("Across", [build.signs.elementwise("Mul", [offsets, offsets])], edges, 1, how="sum")
    result = Tensor(total, outer, x.channels)
    result = result if scale == 1 else build.apply("Mul", result, scale)
    return build.apply("Sqrt", result) if pairs.root else result
