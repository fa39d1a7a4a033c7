"""x86-64. A mask becomes bits in one instruction, so the base class's packing serves."""

from poem_compile.kernels.mismatches import LookupCounter, PopcountCounter
from poem_compile.schedules.base import Schedule

# 32 registers: 16 sums, 4 weight vectors and a broadcast byte, counted with vpopcntb.
AVX512 = Schedule(vector_bytes=64, counter=PopcountCounter(rows=4, vectors=4), real_rows=6, real_vectors=4)

# 16 registers and no vector popcount: 8 sums and 3 tables, with the weights read by vpshufb straight from L1.
AVX2 = Schedule(
    vector_bytes=32,
    counter=LookupCounter(rows=2, vectors=4, instruction="x86.avx2.pshuf.b", shifts_bytes=False),
    real_rows=6,
    real_vectors=2,
)

# Without a fused multiply-add, the real product needs spare registers for the products.
SSE42 = Schedule(
    vector_bytes=16,
    counter=LookupCounter(rows=2, vectors=4, instruction="x86.ssse3.pshuf.b.128", shifts_bytes=False),
    real_rows=2,
    real_vectors=4,
)
