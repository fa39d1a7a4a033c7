"""Loading a shared library from bytes."""

import _ctypes
import ctypes
import itertools
import os

from poem_runtime.errors import PoemError

_loads = itertools.count()


def open_library(image: bytes) -> ctypes.CDLL:
    """Load from memory where Python can, so that a read-only or `noexec` disk is no obstacle."""
    try:
        if not hasattr(os, "memfd_create"):
            return _open_from_disk(image)
        with open(os.memfd_create("poem"), "wb") as file:
            file.write(image)
            file.flush()
            # The loader returns an earlier library if the path is the same, and descriptor numbers are reused.
            # So the path spells out a serial number in binary, with segments that lead nowhere.
            serial = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
            return ctypes.CDLL(f"/proc/self/fd/{serial}{file.fileno()}")
    except OSError as error:
        raise PoemError(f"cannot load the compiled code: {error}") from error


def close_library(library: ctypes.CDLL) -> None:
    _ctypes.dlclose(library._handle)


def _open_from_disk(image: bytes) -> ctypes.CDLL:
    import tempfile

    with tempfile.NamedTemporaryFile(prefix="poem-", suffix=".so") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)
