"""Reading point clouds and meshes. Each format's module, and its library, is imported only when it is needed."""

import os
import struct
from importlib import import_module
from pathlib import Path

import numpy as np

from poem_runtime.clouds.cloud import MAX_POINTS, Cloud, keep_finite
from poem_runtime.errors import PoemError, install_advice

__all__ = ["MAX_POINTS", "Cloud", "cloud_files", "read_cloud"]

MAX_FILE_BYTES = 32 << 30

READERS = {
    ".ply": ("ply", "read_ply"),
    ".pcd": ("pcd", "read_pcd"),
    ".las": ("las", "read_las"),
    ".laz": ("las", "read_las"),
    ".off": ("meshes", "read_off"),
    ".obj": ("meshes", "read_obj"),
    ".stl": ("meshes", "read_stl"),
    ".xyz": ("text", "read_text"),
    ".pts": ("text", "read_text"),
    ".csv": ("text", "read_text"),
    ".tsv": ("text", "read_text"),
    ".txt": ("text", "read_text"),
    ".npy": ("arrays", "read_npy"),
    ".bin": ("arrays", "read_bin"),
}

# How files begin, what they then are, and the suffixes that they may have.
SIGNATURES = (
    ((b"ply\n", b"ply\r"), "a PLY file", (".ply",)),
    ((b"# .PCD",), "a PCD file", (".pcd",)),
    ((b"LASF",), "a LAS or LAZ file", (".las", ".laz")),
    ((b"\x93NUMPY",), "an NPY file", (".npy",)),
    ((b"OFF\n", b"OFF\r", b"COFF\n", b"COFF\r"), "an OFF file", (".off",)),
    ((b"PK\x03\x04",), "a zip archive", ()),
    ((b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08"), "a gzip archive", ()),
    ((b"\x89HDF",), "an HDF5 file", ()),
    ((b"version https://git-lfs",), "a Git LFS pointer", ()),
)


def read_cloud(path: str | os.PathLike[str], columns: int | None = None) -> Cloud:
    """Read a cloud or mesh by its suffix. `columns` is the number of floats for each point of a raw `.bin` file."""
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        _check_file(path, suffix)
        module, function = READERS[suffix]
        reader = getattr(import_module(f"{__name__}.{module}"), function)
        with np.errstate(all="ignore"):
            return keep_finite(reader(path, columns) if suffix == ".bin" else reader(path))
    except PoemError as error:
        raise PoemError(f"{path}: {error}") from error
    except ModuleNotFoundError as error:
        raise PoemError(f"{path}: {suffix} files need {error.name}; {install_advice('clouds')}") from error
    except MemoryError as error:
        raise PoemError(f"{path}: there is not enough memory to read it") from error
    except OSError as error:
        raise PoemError(f"{path}: {error.strerror or error}") from error
    except (ValueError, LookupError, TypeError, ArithmeticError, EOFError, RuntimeError, struct.error) as error:
        cause = " ".join(str(error).split()).partition("; use `usecols`")[0][:160]
        raise PoemError(f"{path}: not a valid {suffix[1:].upper()} file ({cause})") from error


def cloud_files(folder: Path) -> list[Path]:
    """The clouds in a folder and below it, in order, without hidden files and the notes that come with data."""
    found = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [n for n in folders if n[0] != "." and os.path.realpath(Path(parent, n)) not in seen]
        notes = (".", "readme", "license", "licence")
        found += [Path(parent, name) for name in names if not name.lower().startswith(notes)]
    return sorted(path for path in found if path.suffix.lower() in READERS)


def _check_file(path: Path, suffix: str) -> None:
    size = path.stat().st_size
    if not path.is_file():
        raise PoemError("not a regular file")
    if suffix not in READERS:
        raise PoemError(f"unknown kind of cloud file; the known suffixes are {' '.join(READERS)}")
    if size == 0:
        raise PoemError("the file is empty")
    if size > MAX_FILE_BYTES:
        raise PoemError(f"{size / 2**30:.1f} GiB is more than the limit of {MAX_FILE_BYTES >> 30} GiB a file")
    with path.open("rb") as file:
        start = file.read(32)
    for signatures, kind, suffixes in SIGNATURES:
        if start.startswith(signatures) and suffix not in suffixes:
            raise PoemError(f"this is {kind}, though its name ends in {suffix}")
