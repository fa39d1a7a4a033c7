"""NumPy's .npy and .npz: tables, records, and the grids of depth cameras."""

import zipfile
import zlib
from dataclasses import replace
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from poem_runtime.clouds.cloud import (
    FIELD_NAMES,
    Cloud,
    check_count,
    check_held,
    from_fields,
    map_records,
    named_fields,
    side_by_side,
)
from poem_runtime.clouds.columns import MAX_COLUMNS, Columns, from_unnamed
from poem_runtime.clouds.headers import plain_name
from poem_runtime.errors import PoemError

POINT_KEYS = ("points", "xyz", "pos", "positions", "coord", "coords", "vertices", "pointcloud", "point_cloud", "pc")
CHANNEL_KEYS = {
    "normals": ("normals", "normal"),
    "colors": ("colors", "colours", "color", "colour", "rgb"),
    "intensity": ("intensity", "intensities", "reflectance"),
}
Shape = tuple[int, ...]


def read_npy(path: Path, given: Columns) -> Cloud:
    with path.open("rb") as file:
        shape, fortran_order, dtype = _read_header(file)
        offset = file.tell()
    _check_array(shape, dtype)
    values = map_records(path, dtype, prod(shape), offset, "points" if dtype.names else "values")
    return _from_array(values.reshape(shape, order="F" if fortran_order else "C"), given)


def read_npz(path: Path, given: Columns) -> Cloud:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive, given)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise PoemError(f"not an NPZ file, or a damaged one ({error})") from error


def _read_archive(archive: zipfile.ZipFile, given: Columns) -> Cloud:
    members = {plain_name(name[:-4]): name for name in archive.namelist() if name.endswith(".npy")}
    headers = {}
    for key, name in members.items():
        with archive.open(name) as file:
            headers[key] = _read_header(file)

    def load(key: str) -> np.ndarray:
        shape, _, dtype = headers[key]
        _check_array(shape, dtype)
        check_held(prod(shape), archive.getinfo(members[key]).file_size // dtype.itemsize, "values")
        with archive.open(members[key]) as file:
            return np.lib.format.read_array(file)

    if len(given.names) == 1 and given.names[0] in members:
        cloud = _from_array(load(given.names[0]), Columns())
    elif set("xyz") <= set(members):
        axes = np.stack([load(axis) for axis in "xyz"], -1)
        cloud = _from_array(axes, Columns(3))
    else:
        key = _choose_array({key: shape for key, (shape, _, dtype) in headers.items() if dtype.names or shape[1:]})
        shape = headers[key][0]
        if len(shape) == 3 and shape[0] > 1 and {"labels", "parts", "class_names"} & set(members):
            raise PoemError(f"this is a data set of {shape[0]:,} clouds, not one cloud; give it to --data")
        cloud = _from_array(load(key), given)
    fields = dict(zip("xyz", cloud.points.T, strict=True))
    for channel, keys in CHANNEL_KEYS.items():
        names = FIELD_NAMES[channel][0]
        for key in (key for key in keys if key in members):
            shape = headers[key][0]
            if prod(shape) == len(cloud) * len(names) and len(names) in (1, shape[-1]):
                fields.update(zip(names, load(key).reshape(len(cloud), -1).T, strict=True))
    if len(fields) == 3:
        return cloud
    beside = from_fields(fields)
    return replace(cloud, **{name: found for name in CHANNEL_KEYS if (found := getattr(beside, name)) is not None})


def _choose_array(shapes: dict[str, Shape]) -> str:
    others = {"faces", "triangles", *(key for keys in CHANNEL_KEYS.values() for key in keys)}
    candidates = [key for key in shapes if key in POINT_KEYS] or [key for key in shapes if key not in others]
    if not candidates:
        raise PoemError("none of the arrays has the shape (points, 3); save the cloud as `points`")
    if len(candidates) > 1:
        raise PoemError(f"any of {', '.join(candidates)[:120]} may be the points; choose one with --columns NAME")
    return candidates[0]


def _read_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    first_version = np.lib.format.read_magic(file) == (1, 0)
    try:
        return (np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0)(file)
    except (SyntaxError, TokenError) as error:
        raise PoemError("the NPY header is damaged") from error


def _check_array(shape: Shape, dtype: np.dtype) -> None:
    if dtype.hasobject or not (dtype.kind in "fiu" or dtype.names):
        raise PoemError(f"the array holds {dtype.name} values, not real numbers")
    values_a_point = 1 if dtype.names else min([size for size in shape if size > 1] if shape[1:] else [], default=1)
    check_count(prod(shape) // min(values_a_point, MAX_COLUMNS))


def _from_array(array: np.ndarray, given: Columns) -> Cloud:
    if array.dtype.names:
        fields = named_fields(array.reshape(-1))
        # NumPy numbers the fields that were given no names, as librealsense's vertices are.
        if given.names or list(fields) == [f"f{number}" for number in range(len(fields))]:
            columns = [column for column in fields.values() if column.ndim == 1]
            cloud = from_unnamed(side_by_side(columns, np.float64), given)
        else:
            cloud = from_fields(fields)
        return replace(cloud, organised=array.squeeze().ndim == 2)
    while array.ndim > 2 and 1 in array.shape[:-1]:
        array = array.squeeze(array.shape.index(1))
    if array.ndim == 2:
        return from_unnamed(array, given)
    if array.ndim != 3 or array.shape[2] not in (3, 4, given.count) or not array.size:
        raise PoemError(f"expected one cloud of shape (points, 3) or (height, width, 3 or 4), found {array.shape}")
    return _from_grid(array, given)


def _from_grid(grid: np.ndarray, given: Columns) -> Cloud:
    height, width, values = grid.shape
    if given.count is None and (grid.dtype == np.uint8 or _is_batch(grid)):
        kind = "a colour image" if grid.dtype == np.uint8 else f"a batch of {height:,} clouds"
        raise PoemError(
            f"the array {grid.shape} looks like {kind}; if it is one sensor's grid, give --columns {values}"
        )
    table = grid.reshape(height * width, values)
    # Some cameras pack a colour into the bits of the fourth float, in an order that the array does not state.
    if values == 4 and not given.names and np.fmax.reduce(abs(table[:, 3])) > 1e30:
        table = table[:, :3]
    return replace(given.cloud(table), organised=True)


def _is_batch(grid: np.ndarray) -> bool:
    """A sensor's neighbouring pixels lie close together. Failing that, a batch shows in its shape or its radii of 1."""
    rows = grid[:: max(1, len(grid) // 16), :4096, :3].astype(np.float64)
    rows[~rows.any(2)] = np.nan
    steps, leaps = (np.linalg.norm(rows - np.roll(rows, by, 1), axis=2) for by in (1, rows.shape[1] // 2))
    steps, leaps = steps[np.isfinite(steps)], leaps[np.isfinite(leaps)]
    if not (len(steps) and len(leaps)) or np.median(steps) <= np.median(leaps) / 4:
        return False
    radii = np.fmax.reduce(np.linalg.norm(rows, axis=2), axis=1)
    return bool(max(grid.shape[:2]) > 4 * min(grid.shape[:2]) or np.allclose(radii, 1, atol=1e-3))
