"""x86-64."""

from collections.abc import Sequence

from tvm import tirx

from poem_kernels.schedules.base import Schedule, Scope, padded_masks
from poem_kernels.schedules.tiling import BitTile, Tabulation
from poem_kernels.vectors import Expr, cast, filled, fold, intrinsic, lanes_of, pick, reinterpret


class Avx2Schedule(Schedule):
    def pack(self, code: Scope, masks: Sequence[Expr]) -> Expr:
        """Narrowing works within 128-bit halves. LLVM restores the order after every step, where once is enough."""
        if lanes_of(masks[0]) != 8 or len(masks) < 3:
            return super().pack(code, masks)
        wide = [tirx.Select(mask, filled("int32x8", -1), filled("int32x8", 0)) for mask in padded_masks(masks, 32)]
        word = f"uint{8 * len(wide)}"
        halves = []
        for first in range(0, len(wide), 4):
            pairs = [intrinsic("int16x16", "x86.avx2.packssdw", *wide[at : at + 2]) for at in (first, first + 2)]
            quads = reinterpret("int32x8", intrinsic("int8x32", "x86.avx2.packsswb", *pairs))
            ordered = reinterpret("int8x32", pick([code.let(quads)], [0, 4, 1, 5, 2, 6, 3, 7]))
            bits = reinterpret("uint32", intrinsic("int32", "x86.avx2.pmovmskb", ordered))
            halves.append(cast(word, bits) << filled(word, 8 * first))
        return code.let(fold(tirx.BitwiseOr, halves))


# 32 registers: with more than 8 sums LLVM spills the pair counter's loop.
AVX512 = Schedule(
    vector_bytes=64, bit_tile=BitTile("pairs", rows=4, vectors=2), real_rows=6, real_vectors=4, compresses_bytes=True
)

# 16 registers and no vector popcount: 8 sums and 3 tables, with the weights read by vpshufb straight from L1.
AVX2 = Avx2Schedule(
    vector_bytes=32,
    bit_tile=BitTile("lookup", rows=2, vectors=4, instruction="x86.avx2.pshuf.b"),
    tabulation=Tabulation(vectors=4, words=2, least_rows=192),
    real_rows=6,
    real_vectors=2,
)

# Without a fused multiply-add, the real product needs spare registers for the products.
SSE42 = Schedule(
    vector_bytes=16,
    bit_tile=BitTile("lookup", rows=2, vectors=4, instruction="x86.ssse3.pshuf.b.128"),
    tabulation=Tabulation(vectors=8, words=2, least_rows=192),
    real_rows=2,
    real_vectors=4,
)
