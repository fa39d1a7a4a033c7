"""NumPy's .npy, and the raw .bin scans of KITTI, nuScenes and Sydney Urban Objects."""

from dataclasses import replace
from math import prod
from pathlib import Path
from tokenize import TokenError

import numpy as np

from poem_runtime.clouds.cloud import Cloud, check_count, check_held, from_fields, from_table, named_fields
from poem_runtime.errors import PoemError

MAX_COLUMNS = 64
SYDNEY_FIELDS = ("t", "intensity", "id", "x", "y", "z", "azimuth", "range", "pid")
SYDNEY_RECORD = np.dtype({"names": SYDNEY_FIELDS, "formats": ["<i8", "u1", "u1", *["<f4"] * 5, "<i4"]})
SYDNEY_UP = "-z"


def map_records(path: Path, dtype: np.dtype, count: int, offset: int = 0, what: str = "points") -> np.ndarray:
    """A view of `count` records in a file, once it is certain that the file holds them."""
    check_held(count, (path.stat().st_size - offset) // max(dtype.itemsize, 1), what)
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,))) if count else np.empty(0, dtype)


def read_npy(path: Path) -> Cloud:
    with path.open("rb") as file:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        try:
            shape, fortran_order, dtype = read_header(file)
        except (SyntaxError, TokenError) as error:
            raise PoemError("the NPY header is damaged") from error
        offset = file.tell()
    if dtype.hasobject or dtype.kind not in "fiuV":
        raise PoemError(f"the array holds {dtype.name} values, not real numbers")
    if dtype.names:
        check_count(prod(shape))
        return from_fields(named_fields(map_records(path, dtype, prod(shape), offset)))
    rows, width = shape[-2:] if len(shape) >= 2 and prod(shape[:-2]) == 1 else (0, 0)
    channels_first = width > MAX_COLUMNS and 3 <= rows <= MAX_COLUMNS
    if not channels_first and not 3 <= width <= MAX_COLUMNS:
        raise PoemError(f"expected one cloud of shape (points, 3) or with more columns, found {shape}")
    check_count(width if channels_first else rows)
    values = map_records(path, dtype, rows * width, offset, "values")
    table = values.reshape((rows, width), order="F" if fortran_order else "C")
    return from_table(table.T if channels_first else table)


def read_bin(path: Path, columns: int | None) -> Cloud:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(80_000)
    if columns is None and _is_sydney(start, size):
        check_count(size // SYDNEY_RECORD.itemsize)
        records = map_records(path, SYDNEY_RECORD, -(-size // SYDNEY_RECORD.itemsize))
        return replace(from_fields(named_fields(records)), up=SYDNEY_UP)
    if columns is not None and not 3 <= columns <= MAX_COLUMNS:
        raise PoemError(f"a point has 3 to {MAX_COLUMNS} columns, not {columns}")
    values = np.frombuffer(start, "<f4", len(start) // 4)
    if columns is None and (abs(values[np.isfinite(values)]).max(initial=0) > 1e12 or _is_text(start)):
        raise PoemError("the contents are not float32 coordinates")
    width = columns or _usual_width(path, values, size)
    check_count(size // (4 * width))
    if size % (4 * width):
        raise PoemError(f"{size:,} bytes are not whole points of {width} floats; {_fitting_widths(size)}")
    table = map_records(path, np.dtype("<f4"), size // 4).reshape(-1, width)
    if width in (4, 5):
        return from_fields(dict(zip(("x", "y", "z", "intensity"), table.T, strict=False)))
    return from_table(table)


def _is_sydney(start: bytes, size: int) -> bool:
    """Each record opens with the time in microseconds, and an object is scanned within seconds."""
    times = np.frombuffer(start, SYDNEY_RECORD, len(start) // SYDNEY_RECORD.itemsize)["t"]
    return size >= 2 * SYDNEY_RECORD.itemsize and 1e15 < times.min() <= times.max() < min(2e15, times.min() + 1e8)


def _is_text(start: bytes) -> bool:
    return start.isascii() and b"\0" not in start


def _usual_width(path: Path, values: np.ndarray, size: int) -> int:
    """KITTI's 4 floats end in a reflectance, and nuScenes' 5 in a beam's number. Nothing else is guessed."""
    beams = values[4::5]
    if path.name.lower().endswith(".pcd.bin") or (
        size % 20 == 0 and (beams == beams.round().clip(0, 255)).all() and (values != values.round()).any()
    ):
        return 5
    if size % 16 == 0 and (values[3::4] < 0).any():
        raise PoemError(f"not KITTI's x, y, z and reflectance, as the fourth is negative; {_fitting_widths(size)}")
    return 4


def _fitting_widths(size: int) -> str:
    widths = [str(width) for width in range(3, 10) if size % (4 * width) == 0]
    return f"--columns {' or '.join(widths)} would fit" if widths else "the file may be truncated"
