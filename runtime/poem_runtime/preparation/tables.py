"""A cloud or a mesh as the table of numbers that the pipeline takes: x, y and z, then the model's channels."""

from __future__ import annotations

import numpy as np

from poem_runtime.clouds.cloud import ROWS_IN_CACHE, Cloud
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Preprocessing


def surface_of(cloud: Cloud, count: int) -> Cloud:
    """`count` new points on a mesh's surface. A cloud with no surface stands for itself."""
    surface = None if cloud.faces is None else _sample_surface(cloud, cloud.faces, count)
    return cloud if surface is None else surface


def table_of(cloud: Cloud, steps: Preprocessing, width: int | None = None) -> np.ndarray:
    """(points, width) numbers in the cloud's own units.

    Unnamed columns are taken in the model's order if there are just enough, unless the normals are plainly elsewhere.
    """
    width = width or steps.width
    if width == 3:
        return cloud.points
    extra = cloud.extra
    if extra is not None and 3 + extra.shape[1] == width and not _normals_are_elsewhere(cloud, extra, steps):
        return np.column_stack([cloud.points, extra])
    if missing := [channel for channel in steps.channels if getattr(cloud, channel) is None]:
        raise PoemError(f"the model needs {missing[0]}, which the cloud does not have")
    if steps.width == width:
        return np.column_stack([cloud.points, *(getattr(cloud, channel) for channel in steps.channels)])
    if width == 4 and cloud.intensity is not None:
        return np.column_stack([cloud.points, cloud.intensity])
    raise PoemError(f"the model takes {width} unnamed values a point; give an array or .npy file of that width")


def _normals_are_elsewhere(cloud: Cloud, extra: np.ndarray, steps: Preprocessing) -> bool:
    if cloud.normals is None or not steps.channels:
        return False
    expected = extra[:ROWS_IN_CACHE, [column - 3 for column in steps.columns("normals")]]
    return not np.array_equal(expected.astype(np.float32), cloud.normals[:ROWS_IN_CACHE], equal_nan=True)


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
