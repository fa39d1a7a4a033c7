"""The instruction sets that have kernels. Reading this table needs no TVM."""

from dataclasses import dataclass, replace
from functools import cache

from poem_runtime.execution import cpu

TRIPLES = {
    "x86_64": "x86_64-unknown-linux-gnu",
    "aarch64": "aarch64-unknown-linux-gnu",
    "armv7": "armv7-unknown-linux-gnueabihf",
}


@dataclass(frozen=True)
class Machine:
    """An instruction set, with the CPU that its code is tuned for."""

    schedule: str  # a key of `poem_kernels.schedules.SCHEDULES`
    architecture: str
    cpu: str  # as LLVM names it
    features: tuple[str, ...]  # LLVM attributes such as "+avx2" or "-crypto"
    needs: tuple[str, ...]  # the CPU features that the code may use, as Linux names them

    @property
    def triple(self) -> str:
        return TRIPLES[self.architecture]

    @property
    def word_bits(self) -> int:
        return 32 if self.architecture == "armv7" else 64

    def tuned_for(self, cpu: str) -> "Machine":
        return replace(self, cpu=cpu)


_V2 = ("pni", "ssse3", "sse4_1", "sse4_2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm")
_V4 = (*_V3, "avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")
# LLVM's CPU presets turn on extensions that the Pis lack. With these off, the CPU only tunes instruction order.
_ARMV8_0 = (
    *("+neon", "-v8.1a", "-v8.2a", "-crc", "-crypto", "-aes", "-sha2"),
    *("-lse", "-rdm", "-rcpc", "-dotprod", "-fullfp16"),
)

# The first that a CPU can run is the best that its features alone can tell.
INSTRUCTION_SETS = {
    machine.schedule: machine
    for machine in (
        Machine(
            "avx512",
            "x86_64",
            "x86-64-v4",
            ("+avx512vpopcntdq", "+avx512bitalg", "+avx512vbmi2"),
            (*_V4, "avx512_vpopcntdq", "avx512_bitalg", "avx512_vbmi2"),
        ),
        Machine("avx2", "x86_64", "x86-64-v3", (), _V3),
        Machine("sse42", "x86_64", "x86-64-v2", (), _V2),
        Machine("neon", "aarch64", "generic", _ARMV8_0, ("asimd",)),
        Machine("neon-lookup", "aarch64", "cortex-a76", _ARMV8_0, ("asimd",)),
        Machine("neon32", "armv7", "cortex-a7", ("+neon", "+vfp4"), ("neon", "vfpv4", "idiva")),
    )
}


@cache
def this_machine() -> Machine | None:
    """What this process can run. The kernels are for Linux, so elsewhere there is none."""
    candidates = (machine for machine in INSTRUCTION_SETS.values() if machine.architecture == cpu.architecture())
    return next((machine for machine in candidates if cpu.features().issuperset(machine.needs)), None)
