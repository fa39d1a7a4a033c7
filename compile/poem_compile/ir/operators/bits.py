"""Packed signs, and counts of their mismatches. Passes bring these operators in. A set bit means +1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.ir.elementwise import Reals
from poem_compile.ir.operators.base import Array, Extent, Operator, aligned
from poem_compile.ir.operators.movement import Concat
from poem_compile.ir.types import BITS, COUNTS, REAL, Type, broadcast_rows, require, require_elements


@dataclass(frozen=True)
class Origin:
    """Where some bits stand in the ONNX graph. The fields are those of the artifact's `Tap`."""

    tensor: str
    zero_is_positive: bool
    first_channel: int = 0
    index: str = ""


@dataclass(frozen=True, eq=False)
class Bits(Operator):
    """The sign of x."""

    zero_is_positive: bool
    origin: Origin | None = None

    def type_rule(self, x: Type) -> Type:
        require_elements([x], REAL)
        return x._replace(element=BITS)

    def meaning(self, x: Array) -> Array:
        return x >= 0 if self.zero_is_positive else x > 0


@dataclass(frozen=True, eq=False)
class Threshold(Operator):
    """(x > low) xor (x > high) xor flips, with an entry of each for every channel."""

    low: Reals
    high: Reals
    flips: NDArray[np.bool_]
    origin: Origin | None = None

    def type_rule(self, x: Type) -> Type:
        require_elements([x], REAL)
        _require_one_for_each_channel(x, self.low, self.high, self.flips)
        return x._replace(element=BITS)

    def meaning(self, x: Array) -> Array:
        return (x > self.low) ^ (x > self.high) ^ self.flips


@dataclass(frozen=True, eq=False)
class CountThreshold(Operator):
    """count + offset > limit, where the sum wraps to a signed number of the count's width."""

    offsets: NDArray[np.int64]
    limits: NDArray[np.int64]
    floors: NDArray[np.int64]  # the largest count that gives the same bit as every smaller count
    origin: Origin | None = None

    def type_rule(self, counts: Type) -> Type:
        require_elements([counts], *COUNTS)
        _require_one_for_each_channel(counts, self.offsets, self.limits, self.floors)
        return counts._replace(element=BITS)

    def meaning(self, counts: Array) -> Array:
        return (counts + self.offsets).astype(f"i{counts.itemsize}") > self.limits


@dataclass(frozen=True, eq=False)
class BitProduct(Operator):
    """The mismatches between each channel's weights and the first `parts` operands, side by side.

    Any further operands are counts to add. With a `threshold`, the result is that threshold's bits.
    """

    positive: NDArray[np.bool_]  # (channels, inputs)
    parts: int
    counts: ir.DataType
    planes: int = 1  # the bits that stand for each input of the network's layer
    threshold: CountThreshold | None = None

    layer_kind = "product"

    def type_rule(self, *operands: Type) -> Type:
        parts, addends = operands[: self.parts], operands[self.parts :]
        require_elements(parts, BITS)
        require_elements(addends, self.counts)
        channels, inputs = self.positive.shape
        require(sum(part.channels for part in parts) == inputs, "it needs a weight for each input")
        require(inputs + 1 < 1 << self.counts.bitwidth, "its counts are too narrow")
        require(all(addend.channels == channels for addend in addends), "it needs a count to add for each channel")
        counts = Type(self.counts, broadcast_rows(*operands), channels)
        return self.threshold.type_rule(counts) if self.threshold else counts

    def meaning(self, *operands: Array) -> Array:
        bits = Concat().meaning(*operands[: self.parts])
        # Whole numbers this small are exact in float32.
        flat, weights = bits.reshape(-1, bits.shape[-1]).astype(np.float32), np.where(self.positive, -1, 1)
        own = flat @ weights.T.astype(np.float32) + self.positive.sum(axis=1)
        terms = aligned([own.reshape(*bits.shape[:-1], -1), *operands[self.parts :]])
        counts = sum(terms[1:], terms[0]).astype(self.counts.numpy())
        return self.threshold.meaning(counts) if self.threshold else counts

    def extent(self, result: Type, operands: Sequence[Type]) -> Extent:
        channels, inputs = len(self.positive), self.positive.shape[1] // self.planes
        return Extent(inputs, channels, (*result.rows, inputs, channels))


@dataclass(frozen=True, eq=False)
class Real(Operator):
    """Counts as reals."""

    most: int  # that any of them can be

    def type_rule(self, counts: Type) -> Type:
        require_elements([counts], *COUNTS)
        return counts._replace(element=REAL)

    def meaning(self, counts: Array) -> Array:
        return counts.astype(np.float32)


def _require_one_for_each_channel(x: Type, *rows: Array) -> None:
    require(all(row.shape == (x.channels,) for row in rows), "it needs a threshold for each channel")
