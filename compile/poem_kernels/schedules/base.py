"""What a schedule decides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tvm import tirx

from poem_kernels.schedules.tiling import BitTile, Tabulation, Tiling
from poem_kernels.vectors import Expr, element_of, fence, filled, join, lanes_of, reinterpret, vector


class Scope(Protocol):
    """What a schedule needs of the function that is being written."""

    def let(self, value: Expr) -> Expr: ...


@dataclass(frozen=True)
class Schedule:
    """The register tiles and instructions with which one instruction set runs every kernel."""

    vector_bytes: int
    bit_tile: BitTile
    real_rows: int  # the real product's register tile
    real_vectors: int
    multiplies_by_lane: bool = False  # a multiply-add can take one lane of a register as its operand
    shifts_bytes: bool = False  # vectors can be shifted in 8-bit lanes
    compresses_bytes: bool = False  # one instruction moves the chosen bytes of a vector to its front
    tabulation: Tabulation | None = None  # takes over from `bit_tile` where it suits
    tiling: Tiling = field(default_factory=Tiling)

    @property
    def real_lanes(self) -> int:
        return self.vector_bytes // 4

    @property
    def reals(self) -> str:
        return vector("float32", self.real_lanes)

    @property
    def bytes(self) -> str:
        return vector("uint8", self.vector_bytes)

    def maximum(self, a: Expr, b: Expr) -> Expr:
        return _fenced(tirx.Max(a, b))

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return _fenced(tirx.Min(a, b))

    def pack(self, code: Scope, masks: Sequence[Expr]) -> Expr:
        """An unsigned integer with a bit for each of up to 64 lanes, the first lane lowest."""
        mask = join(padded_masks(masks, 8))
        return code.let(reinterpret(f"uint{lanes_of(mask)}", mask))


def _fenced(extreme: Expr) -> Expr:
    """LLVM would turn a running minimum in memory into a masked store, which takes dozens of cycles on AMD."""
    return fence(extreme) if element_of(extreme) == "float32" else extreme


def padded_masks(masks: Sequence[Expr], at_least: int) -> list[Expr]:
    """The masks, followed by false ones up to a power of two of lanes."""
    lanes = lanes_of(masks[0])
    total = max(at_least, 1 << (lanes * len(masks) - 1).bit_length())
    return [*masks, *[filled(vector("bool", lanes), False)] * (total // lanes - len(masks))]
