"""Raw .bin scans. They have no header, so a layout is accepted only if the values bear it out."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from poem_runtime.clouds.cloud import Cloud, check_count, from_fields, is_whole, map_records, named_fields
from poem_runtime.clouds.columns import Columns
from poem_runtime.errors import PoemError

SYDNEY_FIELDS = ("t", "intensity", "id", "x", "y", "z", "azimuth", "range", "pid")
SYDNEY_RECORD = np.dtype({"names": SYDNEY_FIELDS, "formats": ["<i8", "u1", "u1", *["<f4"] * 5, "<i4"]})
SYDNEY_UP = "-z"
FLOAT = np.dtype("<f4")
VALUES_JUDGED = 1 << 20
KITTI = Columns.parse("x,y,z,intensity")
NUSCENES = Columns.parse("x,y,z,intensity,beam")
WAYMO = Columns.parse("x,y,z,intensity,elongation,time")
SCAN_OBJECT = Columns.parse("x,y,z,nx,ny,nz,r,g,b,instance,label")


def read_bin(path: Path, given: Columns) -> Cloud:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(4 * VALUES_JUDGED if given.count is None else 0)
    values = np.frombuffer(start, FLOAT, len(start) // 4)
    if given.count is not None:
        return _read_floats(path, given if given.names else {4: KITTI, 5: NUSCENES}.get(given.count, given))
    if _is_sydney(start, size):
        check_count(size // SYDNEY_RECORD.itemsize)
        records = map_records(path, SYDNEY_RECORD, -(-size // SYDNEY_RECORD.itemsize))
        return replace(from_fields(named_fields(records)), up=SYDNEY_UP)
    # ScanObjectNN opens with the number of points.
    if len(values) > 1 and 44 * float(values[0]) == size - 4 and is_whole(values[:1]):
        return replace(_read_floats(path, SCAN_OBJECT, offset=4), up="y")
    if _is_waymo(values, size):
        return _read_floats(path, WAYMO)
    if not _are_coordinates(values) or (start.isascii() and b"\0" not in start):
        raise PoemError("the contents are not float32 coordinates")
    if path.name.lower().endswith(".pcd.bin") or _is_nuscenes(values, size):
        return _read_floats(path, NUSCENES)
    if size % 16 == 0 and (doubt := _doubt_about_kitti(values.reshape(-1, 4), size)):
        raise PoemError(f"{doubt}; {_fitting_widths(size)}")
    return _read_floats(path, KITTI)


def _read_floats(path: Path, columns: Columns, offset: int = 0) -> Cloud:
    size, width = path.stat().st_size - offset, columns.count or 1
    check_count(size // (4 * width))
    if size % (4 * width):
        raise PoemError(f"{size:,} bytes are not whole points of {width} floats; {_fitting_widths(size)}")
    return columns.cloud(map_records(path, FLOAT, size // 4, offset).reshape(-1, width))


def _are_coordinates(values: np.ndarray) -> bool:
    return bool(abs(values[np.isfinite(values)]).max(initial=0) <= 1e12)


def _is_sydney(start: bytes, size: int) -> bool:
    """Each record opens with the time in microseconds, and an object is scanned within seconds."""
    times = np.frombuffer(start, SYDNEY_RECORD, len(start) // SYDNEY_RECORD.itemsize)["t"]
    return size >= 2 * SYDNEY_RECORD.itemsize and 1e15 < times.min() <= times.max() < min(2e15, times.min() + 1e8)


def _is_waymo(values: np.ndarray, size: int) -> bool:
    """The sixth value is the sweep's time in microseconds, or a flag of -1 or 1 for places that have no labels."""
    if size % 24:
        return False
    table = values[: len(values) // 6 * 6].reshape(-1, 6)
    last = table[:, 5]
    is_flag = (abs(last) == 1).all() and (last == -1).any() and table[:, 3:5].any()
    return bool((is_flag or ((last > 1e15) & (last < 2e15)).all()) and (table[:, 3:5] >= 0).all())


def _is_nuscenes(values: np.ndarray, size: int) -> bool:
    """The fifth value is a beam's number."""
    beams = values[4::5]
    return size % 20 == 0 and bool((beams == beams.round().clip(0, 255)).all()) and not is_whole(values)


def _doubt_about_kitti(table: np.ndarray, size: int) -> str | None:
    """Read in fours, points of 3, 5, 6 or 7 floats put the same mixture of values in the second and fourth columns.

    So where the size fits those too, many of the second must lie outside the range of the fourth. Points of 8 floats
    make the even rows unlike the odd ones.
    """
    y, fourth = table[:, 1], table[:, 3]
    if (fourth < 0).any():
        return "not KITTI's x, y, z and reflectance, as the fourth is negative"
    fits_others = any(size % (4 * width) == 0 for width in (3, 5, 7))
    if (fits_others and not _lies_apart(y, fourth)) or (size % 32 == 0 and _lies_apart(y[1::2], y[::2])):
        return "the values do not show how many floats a point has"
    return None


def _lies_apart(values: np.ndarray, others: np.ndarray) -> bool:
    """Whether a quarter of the values, and at least 12, are outside the others' range. Zeros are missing returns."""
    outside = (values != 0) & ((values < np.fmin.reduce(others)) | (values > np.fmax.reduce(others)))
    return bool(np.count_nonzero(outside) >= max(12, np.count_nonzero(np.nan_to_num(values)) / 4))


def _fitting_widths(size: int) -> str:
    widths = [str(width) for width in range(3, 10) if size % (4 * width) == 0]
    return f"--columns {' or '.join(widths)} would fit" if widths else "the file may be truncated"
