"""What each name given to `--target` means."""

from dataclasses import dataclass

from poem_kernels.instruction_sets import INSTRUCTION_SETS, TRIPLES, Machine, this_machine
from poem_runtime.errors import PoemError
from poem_runtime.format.manifest import Variant


@dataclass(frozen=True)
class Architecture:
    name: str
    baseline: tuple[str, ...]  # the shim runs before any CPU check, so it is built for the oldest CPU

    @property
    def triple(self) -> str:
        return TRIPLES[self.name]

    @property
    def c_flags(self) -> tuple[str, ...]:
        return ("-target", self.triple, *self.baseline)


X86_64 = Architecture("x86_64", ("-march=x86-64",))
AARCH64 = Architecture("aarch64", ("-march=armv8-a", "-mno-outline-atomics"))
ARMV7 = Architecture("armv7", ("-mcpu=cortex-a7", "-mfpu=neon-vfpv4"))

AVX512, AVX2, SSE42, NEON32 = (INSTRUCTION_SETS[name] for name in ("avx512", "avx2", "sse42", "neon32"))


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Architecture
    machines: tuple[Machine, ...]  # best first
    runs_on: str

    @property
    def variants(self) -> tuple[Variant, ...]:
        return tuple(Variant(machine.schedule, machine.needs) for machine in self.machines)


def _aarch64(name: str, tuned_for: str, runs_on: str, schedule: str = "neon") -> Target:
    return Target(name, AARCH64, (INSTRUCTION_SETS[schedule].tuned_for(tuned_for),), runs_on)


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


def host() -> Target | None:
    """The target with the fewest sets of kernels that has this machine's."""
    suitable = [target for target in TARGETS.values() if this_machine() in target.machines]
    return min(suitable, key=lambda target: len(target.machines), default=None)


def find(name: str) -> Target:
    target = host() if name.lower() == "host" else TARGETS.get(name.lower())
    if target is None:
        problem = "no target runs on this machine" if name.lower() == "host" else f"unknown target {name!r}"
        raise PoemError(f"{problem}; choose from {', '.join(TARGETS)}")
    return target
