"""Joining the kernels to the shim: the artifact's image, and the files of `--standalone`."""

import os
from dataclasses import dataclass
from pathlib import Path

from poem_compile.cpu.program import Program
from poem_compile.cpu.targets import Architecture
from poem_compile.link import elf_checks, packages, toolchain
from poem_compile.link.sources import header_name, shim_files
from poem_compile.verify.self_test import Case
from poem_runtime import kinds
from poem_runtime.artifact import Artifact
from poem_runtime.devices.runner import PROGRAM
from poem_runtime.files import check_outputs, write_atomically
from poem_runtime.format.manifest import Manifest


@dataclass(frozen=True)
class Linked(Artifact):
    """An artifact fresh from the compiler, which still has the objects to link the standalone files from."""

    header: bytes
    library: tuple[bytes, ...]  # the C API and the kernels
    memory: bytes  # memcpy and its kin, for files that have no C library
    runner: bytes

    def __repr__(self) -> str:
        return f"<Artifact {self.manifest.id} for {self.manifest.target}>"

    def save_standalone(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write `poem-run`, a shared and a static library, their header, and the files by which builds find them."""
        outputs = standalone_outputs(folder, self.manifest.prefix)
        check_outputs(outputs)
        program = toolchain.link([*self.library, self.memory, self.runner], "-static", "--defsym=_DYNAMIC=_start")
        shared = toolchain.link([*self.library, self.memory], *toolchain.SHARED, "-soname", outputs[1][0].name)
        for image in (program, shared):
            elf_checks.check(image, self.manifest.architecture)
        static = toolchain.archive(self.library, elf_checks.OPTIONAL_SYMBOLS)
        texts = (write(self.manifest).encode() for write in (packages.cmake_package, packages.pkg_config))
        for (path, kind), content in zip(outputs, (program, shared, static, self.header, *texts), strict=True):
            write_atomically(path, content, kind, executable=kind is kinds.PROGRAM)
        return [path for path, _ in outputs]


def standalone_outputs(folder: str | os.PathLike[str], prefix: str) -> list[tuple[Path, kinds.Kind]]:
    return [
        (Path(folder, PROGRAM), kinds.PROGRAM),
        (Path(folder, f"lib{prefix}.so"), kinds.PROGRAM),
        (Path(folder, f"lib{prefix}.a"), kinds.STATIC_LIBRARY),
        (Path(folder, f"{prefix}.h"), kinds.C_HEADER),
        (Path(folder, f"{prefix}-config.cmake"), packages.BUILD_FILE),
        (Path(folder, f"{prefix}.pc"), packages.BUILD_FILE),
    ]


def link(manifest: Manifest, program: Program, case: Case, architecture: Architecture) -> Linked:
    files = shim_files(manifest, program, case)
    model, memory, runner = toolchain.compile_c(files, ("model.c", "memory.c", "runner.c"), architecture)
    library = (model, *(code.object_file for code in program.code))
    # A shared library with an entry point and no dependencies is a program too, so the kernels are stored once.
    image = toolchain.link([*library, memory, runner], *toolchain.SHARED, "--entry", "_start")
    elf_checks.check(image, manifest.architecture)
    return Linked(manifest, image, files[header_name(manifest)], library, memory, runner)
