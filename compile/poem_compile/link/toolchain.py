"""Clang, LLD and ar as the `ziglang` wheel ships them.

They are called directly and link no C library. `zig cc` would first build a libc and a compiler runtime for each new
target, which takes longer than compiling a network.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import poem_runtime
from poem_compile.cpu.targets import Architecture
from poem_runtime.errors import PoemError

SHIM = Path(poem_runtime.__file__).parent / "native"

C_FLAGS = (
    *("-std=gnu23", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-ident"),
    *("-ffreestanding", "-nostdinc", "-fno-stack-protector", "-fno-math-errno", "-ffp-contract=off"),
    *("-fno-unwind-tables", "-fno-asynchronous-unwind-tables"),
)
# Segments aligned to 64 KB load under every Linux page size, the Pi 5's 16 KB included.
LINK_FLAGS = ("-z", "max-page-size=65536", "-z", "noexecstack", "-z", "defs", "--strip-all")
SHARED = ("-shared", "-Bsymbolic")


@contextmanager
def scratch_folder(files: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="poem-") as name:
        for file, content in files.items():
            Path(name, file).write_bytes(content)
        yield Path(name)


def compile_c(files: Mapping[str, bytes], sources: Sequence[str], architecture: Architecture) -> list[bytes]:
    """An object file for each of `sources`, which are among `files` and may include the others."""
    with scratch_folder(files) as folder:
        headers = _zig().parent / "lib" / "include"
        _run(folder, "clang", *architecture.c_flags, *C_FLAGS, "-isystem", str(headers), "-c", *sources)
        return [(folder / source).with_suffix(".o").read_bytes() for source in sources]


def link(objects: Sequence[bytes], *flags: str) -> bytes:
    return _combine(objects, "ld.lld", *LINK_FLAGS, *flags, "-o")


def archive(objects: Sequence[bytes], required: Iterable[str]) -> bytes:
    """A static library whose weak references to `required` are strong, since a static link resolves no weak one."""
    whole = _combine(objects, "ld.lld", "-r", *(f"--undefined={name}" for name in sorted(required)), "-o")
    return _combine([whole], "ar", "rcsD", "--format=gnu")


def _combine(objects: Sequence[bytes], *command: str) -> bytes:
    files = {f"part{number}.o": content for number, content in enumerate(objects)}
    with scratch_folder(files) as folder:
        _run(folder, *command, "result", *files)
        return (folder / "result").read_bytes()


def _zig() -> Path:
    import ziglang

    return Path(ziglang.__file__).parent / ("zig.exe" if os.name == "nt" else "zig")


def _run(folder: Path, tool: str, *arguments: str) -> None:
    done = subprocess.run([_zig(), tool, *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise PoemError(f"{tool} failed: {'; '.join(errors[:4]) or f'exit status {done.returncode}'}")
