"""Turn products of signs into mismatch counts: for n signs and weights of +-s, x . w = s (n - 2 d).

A three-valued sign is the mean of two planes, sign(x) = (bit(x > 0) + bit(x >= 0)) / 2, so it stays packed at twice
the width. The second plane is left out where x comes from a count and none of its values is 0.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.ir.elementwise import Reals
from poem_compile.ir.graph import (
    annotate,
    channels_of,
    constant_of,
    inputs_of,
    rows_of,
)
from poem_compile.ir.operators import (
    BitProduct,
    Bits,
    Dense,
    Origin,
    Pool,
    Real,
    Sign,
    Take,
)
from poem_compile.ir.rewriting import Tape, made_by, rewrite
from poem_compile.ir.types import MOST_COUNT, counts_up_to
from poem_compile.passes.chains import Chain, sole_variable

# Weights that were folded with a scale, or left by an estimator as (s - w) + w, are off by a rounding of the largest w.
MAGNITUDE_TOLERANCE = 4e-6


@dataclass(frozen=True)
class ScaledSigns:
    """A value that equals scale * sign(source)."""

    source: ir.Value
    zero: int
    scale: NDArray[np.float32]
    tensor: str  # the ONNX tensor of these signs, if they have kept its shape


def recognise_bit_products(graph: ir.Graph) -> None:
    rewrite(graph, _pack_product, _search_by_hamming_distance)


def _pack_product(node: ir.Node, tape: Tape) -> ir.Value | None:
    if node.op_type != "Dense":
        return None
    weights = Dense.of(node).weights
    parts = _signs(inputs_of(node)[0], tape)
    if parts is not None:
        weights = weights * np.concatenate([part.scale for part in parts])[:, None]
    scale = np.abs(weights).max(axis=0)
    uniform = bool((np.abs(weights) >= scale * (1 - MAGNITUDE_TOLERANCE)).all())
    if parts is None or not uniform or 2 * len(weights) > MOST_COUNT:
        annotate(node, reason=_reason(parts is not None, uniform, weights))
        return None

    ternary = any(part.zero == 0 and _can_be_zero(part.source) for part in parts)
    planes = (False, True) if ternary else (False,)
    bits = [_bits(tape, part, part.zero > 0 or (part.zero == 0 and plane)) for plane in planes for part in parts]
    positive = np.tile(weights.T > 0, len(planes))
    inputs = positive.shape[1]
    real = tape.add(Real(inputs), tape.add(BitProduct(positive, len(bits), counts_up_to(inputs), len(planes)), *bits))
    product = tape.apply("Add", tape.apply("Mul", real, -2 / len(planes)), len(weights))
    return product if (scale == 1).all() else tape.apply("Mul", product, scale)


def _reason(signs: bool, uniform: bool, weights: Reals) -> str:
    if signs and uniform:
        return f"it has more than {MOST_COUNT // 2} inputs"
    if signs and (weights == 0).any():
        return "its input is signs, but some weights are 0"
    if signs:
        return "its input is signs, but the weights of an output channel differ in size"
    return "its weights are 1-bit, but its input is not signs" if uniform and len(weights) > 1 else ""


def _search_by_hamming_distance(node: ir.Node, tape: Tape) -> ir.Value | None:
    """Between vectors of +-1, the squared distance is 4 times the Hamming distance."""
    if node.op_type != "Nearest":
        return None
    packed = {}
    for value in dict.fromkeys(inputs_of(node)):
        parts = _signs(value, tape)
        if parts is None or len(parts) > 1 or parts[0].zero == 0 or (parts[0].scale != 1).any():
            return None
        packed[value] = _bits(tape, parts[0], parts[0].zero > 0)
    return tape.like(node, [packed[value] for value in inputs_of(node)])


def _bits(tape: Tape, signs: ScaledSigns, zero_is_positive: bool) -> ir.Value:
    origin = Origin(signs.tensor, zero_is_positive) if signs.tensor else None
    return tape.add(Bits(zero_is_positive, origin), signs.source)


def _signs(value: ir.Value, tape: Tape) -> list[ScaledSigns] | None:
    """The value as a concatenation of scaled signs. A sign commutes with moving data and with a maximum."""
    node = value.producer()
    if node is None:
        return None
    inputs = inputs_of(node)
    if node.op_type == "Sign":
        ones = np.ones(channels_of(value), np.float32)
        return [ScaledSigns(inputs[0], Sign.of(node).zero, ones, Sign.of(node).source)]
    if node.op_type == "Concat":
        found = [_signs(part, tape) for part in inputs]
        return None if None in found else [part for parts in found for part in parts or []]
    if node.op_type == "Mul" and (variable := sole_variable(node)) and (parts := _signs(variable, tape)):
        factor = constant_of(inputs[1] if inputs[0] is variable else inputs[0])
        edges = np.cumsum([len(part.scale) for part in parts])
        factors = np.split(np.broadcast_to(np.asarray(factor), edges[-1]), edges[:-1])
        return [replace(part, scale=part.scale * factor) for part, factor in zip(parts, factors, strict=True)]
    if node.op_type not in ("Group", "Take", "Pool") or not (parts := _signs(inputs[0], tape)):
        return None
    if any(rows_of(part.source) != rows_of(inputs[0]) for part in parts):
        return None
    if node.op_type == "Group":
        return [replace(part, source=tape.group(part.source, inputs[1]), tensor="") for part in parts]
    if node.op_type == "Take" and len(parts) == 1:
        scale = parts[0].scale[Take.of(node).channels]
        return [ScaledSigns(tape.like(node, [parts[0].source]), parts[0].zero, scale, "")]
    if node.op_type == "Pool" and Pool.of(node).how == "max" and all((part.scale >= 0).all() for part in parts):
        return [replace(part, source=tape.pool(part.source, "max"), tensor="") for part in parts]
    return None


def _can_be_zero(value: ir.Value) -> bool:
    values = _possible_values(value)
    return values is None or not values.all()


def _possible_values(value: ir.Value) -> Reals | None:
    """A table whose columns hold every value of each channel, where those are few."""
    chain = Chain.ending_at(value)
    if (table := chain.tabulate()) is not None:
        return table
    node = made_by(chain.source, "Pool", "Group", "Concat")
    if node is None or (node.op_type == "Pool" and Pool.of(node).how != "max"):
        return None
    found = [_possible_values(part) for part in inputs_of(node)[: None if node.op_type == "Concat" else 1]]
    tables = [table for table in found if table is not None]
    if len(tables) < len(found):
        return None
    height = max(map(len, tables))
    return chain.evaluate(np.hstack([np.pad(table, ((0, height - len(table)), (0, 0)), "edge") for table in tables]))
