"""What each name given to `--target` means."""

from dataclasses import dataclass

from poem_compile.cpu.program import Machine
from poem_runtime.errors import PoemError
from poem_runtime.execution import cpu
from poem_runtime.format.manifest import Variant


@dataclass(frozen=True)
class Architecture:
    name: str
    triple: str
    baseline: tuple[str, ...]  # the shim runs before any CPU check, so it is built for the oldest CPU

    @property
    def c_flags(self) -> tuple[str, ...]:
        return ("-target", self.triple, *self.baseline)


X86_64 = Architecture("x86_64", "x86_64-unknown-linux-gnu", ("-march=x86-64",))
AARCH64 = Architecture("aarch64", "aarch64-unknown-linux-gnu", ("-march=armv8-a", "-mno-outline-atomics"))
ARMV7 = Architecture("armv7", "armv7-unknown-linux-gnueabihf", ("-mcpu=cortex-a7", "-mfpu=neon-vfpv4"))

_V2 = ("pni", "ssse3", "sse4_1", "sse4_2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm")
_V4 = (*_V3, "avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")
# The CPU features that each schedule's code may use, as Linux names them.
REQUIRED_FEATURES = {
    "avx512": (*_V4, "avx512_vpopcntdq", "avx512_bitalg", "avx512_vbmi2"),
    "avx2": _V3,
    "sse42": _V2,
    "neon": ("asimd",),
    "neon-lookup": ("asimd",),
    "neon32": ("neon", "vfpv4", "idiva"),
}

AVX512 = Machine("avx512", X86_64.triple, "x86-64-v4", ("+avx512vpopcntdq", "+avx512bitalg", "+avx512vbmi2"))
AVX2 = Machine("avx2", X86_64.triple, "x86-64-v3")
SSE42 = Machine("sse42", X86_64.triple, "x86-64-v2")
NEON32 = Machine("neon32", ARMV7.triple, "cortex-a7", ("+neon", "+vfp4"))

# LLVM's CPU presets turn on extensions that the Pis lack. With these off, the CPU only tunes instruction order.
_ARMV8_0 = (
    *("+neon", "-v8.1a", "-v8.2a", "-crc", "-crypto", "-aes", "-sha2"),
    *("-lse", "-rdm", "-rcpc", "-dotprod", "-fullfp16"),
)


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Architecture
    machines: tuple[Machine, ...]  # best first
    runs_on: str

    @property
    def variants(self) -> tuple[Variant, ...]:
        return tuple(Variant(machine.schedule, REQUIRED_FEATURES[machine.schedule]) for machine in self.machines)


def _aarch64(name: str, tuned_for: str, runs_on: str, schedule: str = "neon") -> Target:
    return Target(name, AARCH64, (Machine(schedule, AARCH64.triple, tuned_for, _ARMV8_0),), runs_on)


TARGETS = {
    target.name: target
    for target in (
        Target("x86-64", X86_64, (AVX512, AVX2, SSE42), "any x86-64-v2 CPU; picks its kernels at load"),
        Target("x86-64-avx2", X86_64, (AVX2,), "Haswell, Zen and later"),
        Target("x86-64-avx512", X86_64, (AVX512,), "Ice Lake, Zen 4 and later with AVX-512 BITALG"),
        _aarch64("aarch64", "generic", "any 64-bit ARM Linux"),
        Target("armv7", ARMV7, (NEON32,), "32-bit Pi OS on a Pi 2 or later; ARMv7 with NEON and VFPv4"),
        _aarch64("pi-zero2", "cortex-a53", "Raspberry Pi Zero 2 W, 64-bit OS"),
        _aarch64("pi3", "cortex-a53", "Raspberry Pi 3, 64-bit OS"),
        _aarch64("pi4", "cortex-a72", "Raspberry Pi 4, 64-bit OS"),
        _aarch64("pi5", "cortex-a76", "Raspberry Pi 5, 64-bit OS", "neon-lookup"),
        _aarch64("jetson-nano", "cortex-a57", "Jetson Nano"),
        _aarch64("jetson-tx2", "cortex-a57", "Jetson TX2"),
        _aarch64("jetson-xavier", "carmel", "Jetson Xavier NX and AGX Xavier"),
        _aarch64("jetson-orin", "cortex-a78", "Jetson Orin Nano, Orin NX and AGX Orin", "neon-lookup"),
    )
}
# `host` is the first of these that this machine can run.
HOST_CANDIDATES = ("x86-64-avx512", "x86-64-avx2", "x86-64", "aarch64", "armv7")


def host() -> Target | None:
    candidates = (TARGETS[name] for name in HOST_CANDIDATES)
    return next((target for target in candidates if cpu.best_variant(target.architecture.name, target.variants)), None)


def find(name: str) -> Target:
    target = host() if name.lower() == "host" else TARGETS.get(name.lower())
    if target is None:
        problem = "no target runs on this machine" if name.lower() == "host" else f"unknown target {name!r}"
        raise PoemError(f"{problem}; choose from {', '.join(TARGETS)}")
    return target
