"""Split a product into the shares of a neighbour, of a centre and of the cloud, and compute each at its own rows.

A product is linear, so (x[index]) W = (x W)[index], and a sum or a concatenation of inputs gives a sum of products.
That is exact for counts, and changes only the rounding for reals.
"""

from functools import reduce

import numpy as np
import onnx_ir as ir

from poem_compile.ir.graph import (
    channels_of,
    inputs_of,
    rows_of,
)
from poem_compile.ir.operators import (
    BitProduct,
    Dense,
)
from poem_compile.ir.rewriting import Tape, edge_group, made_by, rewrite, used_once
from poem_compile.ir.types import CLOUD, Rows
from poem_compile.passes.pool_early import is_real_max_pool


def split_products(graph: ir.Graph) -> None:
    rewrite(graph, _split_bit_product, _split_real_product, _collect_terms, _pool_before_adding)


def _input_ranges(parts: list[ir.Value]) -> list[np.ndarray]:
    ends = np.cumsum([channels_of(part) for part in parts])
    return np.split(np.arange(ends[-1]), ends[:-1])


def _ungrouped(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """The rows that a value on edges was grouped from and the index that chose them, or the value and None."""
    group = edge_group(value)
    return (inputs_of(group)[0], inputs_of(group)[1]) if group else (value, None)


def _split_bit_product(node: ir.Node, tape: Tape) -> ir.Value | None:
    if node.op_type != "BitProduct" or BitProduct.of(node).parts < len(node.inputs):
        return None
    rows, positive = rows_of(node.outputs[0]), BitProduct.of(node).positive
    shares: dict[tuple[Rows, ir.Value | None], list[tuple[ir.Value, np.ndarray]]] = {}
    for part, inputs in zip(inputs_of(node), _input_ranges(inputs_of(node)), strict=True):
        source, index = _ungrouped(part)
        shares.setdefault((rows_of(source), index), []).append((source, inputs))

    def product(share: list[tuple[ir.Value, np.ndarray]], addends: list[ir.Value]) -> ir.Value:
        weights = positive[:, np.concatenate([inputs for _, inputs in share])]
        return tape.like(node, [*(part for part, _ in share), *addends], positive=weights, parts=len(share))

    own = shares.pop((rows, None), None)
    if own is None:
        # Some share must be counted on the edges, to have something to add the others to: take the narrowest.
        gathered = [key for key in shares if key[1] is not None]
        key = min(gathered, key=lambda key: sum(len(inputs) for _, inputs in shares[key]))
        assert key[1] is not None
        if len(shares) == 1:
            return tape.group(product(shares[key], []), key[1])
        own = [(tape.group(source, key[1]), inputs) for source, inputs in shares.pop(key)]
    if not shares:
        return None
    addends = []
    for (_, index), share in shares.items():
        counts = product(share, [])
        addends.append(counts if index is None else tape.group(counts, index))
    return product(own, addends)


def _separable(value: ir.Value, rows: Rows) -> bool:
    """Whether a product of the value needs no product at `rows`."""
    if rows_of(value) != rows or edge_group(value):
        return True
    node = made_by(value, "Add", "Sub")
    return node is not None and all(
        term.const_value is None and channels_of(term) == channels_of(value) and _separable(term, rows)
        for term in inputs_of(node)
    )


def _split_real_product(node: ir.Node, tape: Tape) -> ir.Value | None:
    if node.op_type != "Dense":
        return None
    (source,), weights = inputs_of(node), Dense.of(node).weights
    rows = rows_of(source)

    def product(value: ir.Value, share: np.ndarray = weights) -> ir.Value:
        return tape.like(node, [value], weights=share)

    if group := edge_group(source):
        return tape.group(product(inputs_of(group)[0]), inputs_of(group)[1])
    if (terms := made_by(source, "Add", "Sub")) and _separable(source, rows):
        return tape.apply(terms.op_type, *map(product, inputs_of(terms)))
    concat = made_by(source, "Concat")
    if concat is None or not any(_separable(part, rows) for part in inputs_of(concat)):
        return None
    parts = list(zip(inputs_of(concat), _input_ranges(inputs_of(concat)), strict=True))
    shares = [product(part, weights[inputs]) for part, inputs in parts if _separable(part, rows)]
    if own := [(part, inputs) for part, inputs in parts if not _separable(part, rows)]:
        shares.append(product(tape.concat([part for part, _ in own]), weights[np.concatenate([i for _, i in own])]))
    shares.sort(key=lambda share: (len(rows_of(share)), rows_of(share) != CLOUD))
    return reduce(lambda a, b: tape.apply("Add", a, b), shares)


def _signed_terms(value: ir.Value, positive: bool = True) -> list[tuple[ir.Value, bool]]:
    """The terms of a sum, through every partial sum on the same rows that nothing else reads."""
    node = value.producer()
    assert node is not None
    terms = []
    for term, sign in zip(inputs_of(node), (positive, positive == (node.op_type == "Add")), strict=True):
        inner = made_by(term, "Add", "Sub") and used_once(term) and term.shape == value.shape
        terms += _signed_terms(term, sign) if inner else [(term, sign)]
    return terms


def _collect_terms(node: ir.Node, tape: Tape) -> ir.Value | None:
    """In a sum on edges, add the neighbour's terms before grouping them, and the centre's before broadcasting them."""
    total = node.outputs[0]
    if node.op_type not in ("Add", "Sub") or len(rows_of(total)) < 2:
        return None
    terms = _signed_terms(total)
    shares: dict[tuple[Rows, ir.Value | None], list[tuple[ir.Value, bool]]] = {}
    for term, positive in terms:
        source, index = _ungrouped(term)
        shares.setdefault((rows_of(source), index), []).append((source, positive))
    # Constants stay where they are, since thresholds are folded from them step by step.
    constant = any(term.const_value is not None for term, _ in terms)
    if constant or all(len(share) == 1 or len(at) == 2 for (at, _), share in shares.items()):
        return None

    def add(a: tuple[ir.Value, bool], b: tuple[ir.Value, bool]) -> tuple[ir.Value, bool]:
        return tape.apply("Add" if a[1] == b[1] else "Sub", a[0], b[0]), a[1]

    sums = []
    for (_, index), share in shares.items():
        value, positive = reduce(add, share)
        sums.append((value if index is None else tape.group(value, index), positive))
    return reduce(add, sums)[0]  # the first term of a sum is always added


def _pool_before_adding(node: ir.Node, tape: Tape) -> ir.Value | None:
    """max(x + c) = max(x) + c for a c that the pooled rows share. Rounding keeps order, so this is exact."""
    if not is_real_max_pool(node):
        return None
    (source,) = inputs_of(node)
    terms = made_by(source, "Add", "Sub")
    if terms is None or not used_once(source):
        return None
    varies = [rows_of(term) == rows_of(source) for term in inputs_of(terms)]
    if all(varies) or (terms.op_type == "Sub" and varies[1]):
        return None
    pooled = [tape.pool(term, "max") if moves else term for term, moves in zip(inputs_of(terms), varies, strict=True)]
    return tape.apply(terms.op_type, *pooled)
