"""Joining the kernels to the shim: the artifact's image, and the files of `--standalone`."""

import os
from dataclasses import dataclass
from pathlib import Path

from poem_compile.cpu.program import Program
from poem_compile.cpu.targets import Architecture
from poem_compile.link import elf_checks, toolchain
from poem_compile.link.sources import header_name, shim_files
from poem_compile.verify.self_test import Case
from poem_runtime.artifact import Artifact
from poem_runtime.devices.runner import PROGRAM
from poem_runtime.files import replacing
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
        """Write `poem-run`, a shared and a static library, and their header."""
        manifest, stem = self.manifest, f"lib{self.manifest.prefix}"
        executables = {
            PROGRAM: toolchain.link([*self.library, self.memory, self.runner], "-static", "--defsym=_DYNAMIC=_start"),
            f"{stem}.so": toolchain.link([*self.library, self.memory], *toolchain.SHARED, "-soname", f"{stem}.so"),
        }
        for image in executables.values():
            elf_checks.check(image, manifest.architecture)
        files = executables | {f"{stem}.a": toolchain.archive(self.library), header_name(manifest): self.header}
        for name, content in files.items():
            with replacing(Path(folder, name)) as temporary:
                temporary.touch(0o777 if name in executables else 0o666)
                temporary.write_bytes(content)
        return [Path(folder, name) for name in files]


def link(manifest: Manifest, program: Program, case: Case, architecture: Architecture) -> Linked:
    files = shim_files(manifest, program, case)
    model, memory, runner = toolchain.compile_c(files, ("model.c", "memory.c", "runner.c"), architecture)
    library = (model, *(code.object_file for code in program.code))
    # A shared library with an entry point and no dependencies is a program too, so the kernels are stored once.
    image = toolchain.link([*library, memory, runner], *toolchain.SHARED, "--entry", "_start")
    elf_checks.check(image, manifest.architecture)
    return Linked(manifest, image, files[header_name(manifest)], library, memory, runner)
