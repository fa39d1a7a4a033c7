"""A schedule for each instruction set."""

from poem_kernels.schedules import neon, x86
from poem_kernels.schedules.base import Schedule

SCHEDULES: dict[str, Schedule] = {
    "avx512": x86.AVX512,
    "avx2": x86.AVX2,
    "sse42": x86.SSE42,
    "neon": neon.NEON,
    "neon-lookup": neon.NEON_LOOKUP,
    "neon32": neon.NEON32,
}
