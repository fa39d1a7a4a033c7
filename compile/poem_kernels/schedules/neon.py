"""NEON, for AArch64 and ARMv7."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from poem_kernels.schedules.base import Schedule, Scope, padded_masks
from poem_kernels.schedules.tiling import BitTile, Tabulation
from poem_kernels.vectors import Expr, dtype_of, element_of, intrinsic, join, lanes_of, like, pick, reinterpret


@dataclass(frozen=True)
class NeonSchedule(Schedule):
    shifts_bytes: bool = True

    def maximum(self, a: Expr, b: Expr) -> Expr:
        return intrinsic(dtype_of(a), "maximum", a, b) if element_of(a) == "float32" else tirx.Max(a, b)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return intrinsic(dtype_of(a), "minimum", a, b) if element_of(a) == "float32" else tirx.Min(a, b)

    def pack(self, code: Scope, masks: Sequence[Expr]) -> Expr:
        """NEON has no mask move: give each lane its bit's value, then add neighbours three times."""
        masks = padded_masks(masks, 16)
        together = 16 // lanes_of(masks[0])
        bit_values = join([tirx.const(1 << lane % 8, "uint8") for lane in range(16)])
        sums = [
            code.let(tirx.Select(join(masks[first : first + together]), bit_values, like(bit_values, 0)))
            for first in range(0, len(masks), together)
        ]
        size = 2 * len(sums)
        for _ in range(3):
            pairs = [sums[first : first + 2] for first in range(0, len(sums), 2)] if len(sums) > 1 else [sums * 2]
            sums = [code.let(pick(pair, range(0, 32, 2)) + pick(pair, range(1, 32, 2))) for pair in pairs]
        return code.let(reinterpret(f"uint{8 * size}", pick(sums, range(size))))


# 32 registers: 16 sums, 4 weight vectors and the broadcast bytes; eor, cnt and add do 128 multiply-adds.
NEON = NeonSchedule(
    vector_bytes=16,
    bit_tile=BitTile("popcount", rows=4, vectors=4),
    real_rows=4,
    real_vectors=4,
    multiplies_by_lane=True,
    tabulation=Tabulation(vectors=8, words=1, least_rows=96),
)

# Where tbl is as quick as cnt (Cortex-A76 and later), 7 instructions do 384 multiply-adds.
NEON_LOOKUP = NeonSchedule(
    vector_bytes=16,
    bit_tile=BitTile("lookup", rows=2, vectors=8, instruction="aarch64.neon.tbl1"),
    tabulation=Tabulation(vectors=8, words=2, least_rows=192),
    real_rows=4,
    real_vectors=4,
    multiplies_by_lane=True,
)

# ARMv7 has 16 registers, which leaves room for 8 sums.
NEON32 = NeonSchedule(vector_bytes=16, bit_tile=BitTile("popcount", rows=4, vectors=2), real_rows=4, real_vectors=2)
