"""Reading point clouds and meshes. Each format's module, and its library, is imported only when it is needed."""

import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import numpy as np

from poem_runtime.clouds.cloud import MAX_POINTS, Cloud, check_some_kept, keep_finite, without_gaps
from poem_runtime.clouds.failures import explained
from poem_runtime.clouds.formats import FORMATS, check_signature, cloud_files, is_recording, unknown_format
from poem_runtime.errors import PoemError

__all__ = ["MAX_POINTS", "Cloud", "cloud_files", "read_blocks", "read_cloud"]

MAX_FILE_BYTES = 32 << 30
READ_IN_BLOCKS = ("las", "ply", "pcd")  # each of these modules has a function NAME_blocks


def read_cloud(path: str | os.PathLike[str], columns: int | str | list[str] | tuple[str, ...] | None = None) -> Cloud:
    """Read a cloud or mesh by its suffix.

    `columns` settles a table, an array or a raw `.bin` file that does not say what its values are: their number for
    each point, their names in order such as "id,y,x,z", or the header's names for x, y and z.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    with explained(path, suffix[1:].upper(), FORMATS[suffix].extra if suffix in FORMATS else "clouds"):
        _check_file(path, suffix)
        known = FORMATS[suffix]
        reader = getattr(import_module(f"{__name__}.{known.module}"), known.function)
        with np.errstate(all="ignore"):
            if not known.takes_columns:
                return keep_finite(reader(path))
            from poem_runtime.clouds.columns import Columns

            return keep_finite(reader(path, Columns.parse(columns)))


def read_blocks(path: str | os.PathLike[str], columns: int | str | None = None) -> Iterator[Cloud]:
    """A file's points in order, in blocks that may be empty. Only LAS, LAZ, PLY and PCD give more than one block."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in FORMATS or (module := FORMATS[suffix].module) not in READ_IN_BLOCKS:
        yield read_cloud(path, columns)
        return
    rows = kept = withheld = 0
    with explained(path, suffix[1:].upper(), FORMATS[suffix].extra):
        _check_file(path, suffix)
        blocks = getattr(import_module(f"{__name__}.{module}"), f"{module}_blocks")(path)
        while True:
            with np.errstate(all="ignore"):
                if (block := next(blocks, None)) is None:
                    break
            block = without_gaps(block)
            rows, kept, withheld = rows + block.rows, kept + len(block), withheld + block.withheld
            yield block
        check_some_kept(rows, kept, withheld)


def _check_file(path: Path, suffix: str) -> None:
    size = path.stat().st_size
    if is_recording(path):
        raise PoemError("this is a recording of many clouds; use read_recording")
    if not path.is_file():
        raise PoemError("not a regular file")
    if suffix not in FORMATS:
        raise unknown_format(suffix)
    if size > MAX_FILE_BYTES:
        raise PoemError(f"{size / 2**30:.1f} GiB is more than the limit of {MAX_FILE_BYTES >> 30} GiB a file")
    check_signature(path)
