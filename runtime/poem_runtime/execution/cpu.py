"""Whether this process can run an artifact's code. Decided from the manifest alone, before any code is loaded."""

import ctypes
import os
import sys
from collections.abc import Sequence
from functools import cache

from poem_runtime.format.manifest import Manifest, Variant

AT_HWCAP = 16
HWCAP_BITS = {"aarch64": {"asimd": 1}, "armv7": {"neon": 12, "vfpv4": 16, "idiva": 17}}
# For each architecture, the target that runs on all of its supported CPUs.
GENERAL_TARGETS = {"x86_64": "x86-64", "aarch64": "aarch64", "armv7": "armv7"}


def architecture_of(machine: str, is_64_bit: bool) -> str:
    """A process's architecture. `machine` is the kernel's, which says "aarch64" under 32-bit Pi OS too."""
    if machine in ("aarch64", "arm64", "armv8l", "armv7l"):
        return "aarch64" if is_64_bit else "armv7"
    return "i686" if machine == "x86_64" and not is_64_bit else machine


def architecture() -> str:
    return architecture_of(os.uname().machine, sys.maxsize > 2**32) if sys.platform == "linux" else sys.platform


@cache
def features() -> frozenset[str]:
    if architecture() in HWCAP_BITS:
        # /proc/cpuinfo would list the 64-bit kernel's features to a 32-bit process.
        present = ctypes.CDLL(None).getauxval(AT_HWCAP)
        return frozenset(name for name, bit in HWCAP_BITS[architecture()].items() if present >> bit & 1)
    with open("/proc/cpuinfo", "rb") as cpuinfo:
        return frozenset(next((line.decode().split() for line in cpuinfo if line.startswith(b"flags")), ()))


def best_variant(compiled_for: str, variants: Sequence[Variant]) -> Variant | None:
    if compiled_for != architecture():
        return None
    return next((variant for variant in variants if features().issuperset(variant.features)), None)


def runs_here(manifest: Manifest) -> bool:
    return best_variant(manifest.architecture, manifest.variants) is not None


def mismatch(manifest: Manifest, found: str, where: str) -> str:
    """Why an artifact does not suit the architecture `found`, and what to compile instead."""
    advice = f"compile with --target {GENERAL_TARGETS[found]}" if found in GENERAL_TARGETS else "no target supports it"
    return f"the artifact is for {manifest.target} ({manifest.architecture}) but {where} is {found}; {advice}"


def problem(manifest: Manifest) -> str | None:
    """Why the artifact cannot be loaded here, or None if it can."""
    if manifest.architecture != architecture():
        return mismatch(manifest, architecture(), "this process")
    if runs_here(manifest):
        return None
    missing = ", ".join(name for name in manifest.variants[-1].features if name not in features())
    general = GENERAL_TARGETS[manifest.architecture]
    advice = "" if manifest.target == general else f"; compile with --target {general}"
    return f"the artifact is for {manifest.target} but this CPU lacks {missing}{advice}"
