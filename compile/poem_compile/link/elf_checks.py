"""Checks on a linked file for the faults that would otherwise show only on a board."""

import io
from typing import Any

import numpy as np
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from poem_runtime.errors import PoemError

MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64", "armv7": "EM_ARM"}
PAGE_BYTES = 16384  # the Pi 5's
ARM_HARD_FLOAT = 0x400
# Weak references, so the file loads without them. All are older than any glibc in use.
OPTIONAL_SYMBOLS = {"pthread_create", "pthread_join", "sigfillset"}

# Encodings, as (mask, value), of the extensions that a supported board has and a Pi 3 or Pi 4 lacks.
BEYOND_ARMV8_0 = {
    "LSE atomic or RCpc load": ((0x3F200C00, 0x38200000), (0x3FA07C00, 0x08A07C00), (0xBFA07C00, 0x08207C00)),
    "crypto": ((0xFFFE0C00, 0x4E280800), (0xFFE08C00, 0x5E000000), (0xFFFE0C00, 0x5E280800), (0xBFE0FC00, 0x0EE0E000)),
    "SHA-3 or SHA-512": ((0xFF000000, 0xCE000000),),
    "dot product or RDM": ((0x9F208400, 0x0E008400), (0x9FC0F400, 0x0F80E000), (0xAF00D400, 0x2F00D000)),
    "half-precision arithmetic": ((0x9F60C400, 0x0E400400), (0xFFE00C00, 0x1EE00800), (0xFFC00000, 0x1FC00000)),
    "SVE": ((0x1E000000, 0x04000000),),
}


def check(image: bytes, architecture: str) -> None:
    if faults := faults_of(image, architecture):
        raise PoemError(f"the linked code would not run on every {architecture} board: {'; '.join(faults)}")


def faults_of(image: bytes, architecture: str) -> list[str]:
    elf = ELFFile(io.BytesIO(image))
    if elf["e_machine"] != MACHINES[architecture]:
        return [f"it is built for {elf['e_machine']}"]
    faults = [f"it needs {name}" for name in _dependencies(elf)]
    if any(
        segment["p_align"] % PAGE_BYTES or (segment["p_vaddr"] - segment["p_offset"]) % PAGE_BYTES
        for segment in elf.iter_segments("PT_LOAD")
    ):
        faults.append("its segments are not aligned to 16 KB pages")
    if architecture == "armv7" and not elf["e_flags"] & ARM_HARD_FLOAT:
        faults.append("it does not use the hard-float ABI")
    if architecture == "aarch64":
        words = np.frombuffer(machine_code(image), "<u4")
        for extension, encodings in BEYOND_ARMV8_0.items():
            if any((words & mask == value).any() for mask, value in encodings):
                faults.append(f"it has {extension} instructions, which ARMv8.0 lacks")
    return faults


def machine_code(image: bytes) -> bytes:
    sections = ELFFile(io.BytesIO(image)).iter_sections()
    return b"".join(section.data() for section in sections if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR)


def _dependencies(elf: Any) -> list[str]:
    """Every library and symbol that the file cannot load without. With none, no glibc is too old."""
    needed = [segment.get_interp_name() for segment in elf.iter_segments("PT_INTERP")]
    for section in elf.iter_sections("SHT_DYNAMIC"):
        needed += [tag.needed for tag in section.iter_tags("DT_NEEDED")]
    for section in elf.iter_sections("SHT_DYNSYM"):
        undefined = {symbol.name for symbol in section.iter_symbols() if symbol["st_shndx"] == "SHN_UNDEF"}
        needed += sorted(undefined - OPTIONAL_SYMBOLS - {""})
    return needed
