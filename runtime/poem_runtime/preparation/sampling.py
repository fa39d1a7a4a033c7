"""Choosing the points of a scan or mesh that a network will see."""

from __future__ import annotations

import numpy as np

from poem_runtime.clouds.cloud import ROWS_IN_CACHE, Cloud
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Preprocessing
from poem_runtime.preparation.preprocess import resample_indices


def real_returns(cloud: Cloud) -> np.ndarray | None:
    """A mask without the points at (0, 0, 0) that stand for missing returns, or None if there are none.

    An object can have a true point at the origin. Zeros are taken as missing when the file is a sensor's grid, when
    there are several and they make up over 1% of the cloud, or when they lie farther from the box around the other
    points than its longest side.
    """
    x, y, z = cloud.points.T
    real = x != 0
    if cloud.faces is not None or real.all():
        return None
    real |= (y != 0) | (z != 0)
    zeros = len(real) - np.count_nonzero(real)
    if zeros == len(real) and cloud.organised:
        raise PoemError(f"all {zeros:,} points are missing returns")
    if zeros in (0, len(real)):
        return None
    if cloud.organised or (zeros > 1 and 100 * zeros > len(real)):
        return real
    low = np.array([axis.min(where=real, initial=np.inf) for axis in (x, y, z)])
    high = np.array([axis.max(where=real, initial=-np.inf) for axis in (x, y, z)])
    return real if max(low.max(), -high.min()) > (high - low).max() > 0 else None


def draw(cloud: Cloud, count: int, real: np.ndarray | None) -> tuple[Cloud, np.ndarray | None]:
    """`count` points and their rows in the cloud. A mesh's points are new ones on its surface, and have no rows."""
    if cloud.faces is not None and (surface := _sample_surface(cloud, cloud.faces, count)) is not None:
        return surface, None
    if real is None:
        rows = resample_indices(len(cloud), count)
    else:
        rows = np.flatnonzero(real)[resample_indices(int(np.count_nonzero(real)), count)]
    return cloud.select(rows), rows


def features(sample: Cloud, preprocessing: Preprocessing, width: int | None = None) -> np.ndarray:
    """Coordinates and the model's channels side by side, in float64.

    Colours run from 0 to 1. Sensors share no scale for intensity, so it is divided by its largest magnitude.
    """
    extra = sample.extra
    width = width or preprocessing.width
    columns = [sample.points]
    for channel in preprocessing.channels:
        values = getattr(sample, channel)
        if values is None:
            break
        values = np.nan_to_num(values.astype(np.float64).reshape(len(sample), -1), posinf=0, neginf=0)
        scale = {"normals": 1, "colors": 255, "intensity": abs(values).max() or 1}[channel]
        columns.append(values / scale)
    if sum(column.shape[1] for column in columns) == width:
        return np.hstack(columns) if len(columns) > 1 else sample.points
    is_unnamed = sample.normals is None and sample.colors is None
    if extra is not None and 3 + extra.shape[1] == width and (is_unnamed or not preprocessing.channels):
        return np.hstack([sample.points, np.nan_to_num(extra, posinf=0, neginf=0)])
    if preprocessing.channels:
        raise PoemError(f"the model needs {preprocessing.channels[len(columns) - 1]}, which the cloud does not have")
    if width == 4 and sample.intensity is not None:
        return np.column_stack([sample.points, sample.intensity])
    raise PoemError(f"the model takes {width} unnamed values a point; give an array or .npy file of that width")


def _sample_surface(mesh: Cloud, faces: np.ndarray, count: int) -> Cloud | None:
    """Points uniform by area, the same on every run. None for a mesh with no area."""
    areas = np.empty(len(faces))
    for first in range(0, len(faces), ROWS_IN_CACHE):
        block = slice(first, first + ROWS_IN_CACHE)
        areas[block] = np.linalg.norm(_face_vectors(mesh.points[faces[block]]), axis=1)
    running = np.cumsum(areas)
    if not len(faces) or not 0 < running[-1] < np.inf:
        return None
    # The legacy generator's stream is frozen, so a mesh gets the same label in every NumPy release.
    pick, along, across = np.random.RandomState(0).random_sample((3, count))
    corners = faces[np.searchsorted(running, pick * running[-1], side="right")]
    reach = np.sqrt(along)
    weights = np.stack([1 - reach, reach * (1 - across), reach * across], 1)

    def blend(values: np.ndarray) -> np.ndarray:
        return np.einsum("pc,pc...->p...", weights, values[corners])

    normals = _face_vectors(mesh.points[corners])
    return Cloud(
        blend(mesh.points),
        (normals / np.linalg.norm(normals, axis=1, keepdims=True)).astype(np.float32),
        None if mesh.colors is None else blend(mesh.colors).round().astype(np.uint8),
        None if mesh.intensity is None else blend(mesh.intensity),
        up=mesh.up,
    )


def _face_vectors(triangles: np.ndarray) -> np.ndarray:
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
