"""A cloud or a mesh as the table of numbers that the pipeline takes: x, y and z, then the model's channels."""

from __future__ import annotations

from typing import Any

import numpy as np

from poem_runtime.clouds.cloud import ROWS_IN_CACHE, Cloud
from poem_runtime.errors import PoemError
from poem_runtime.format.description import CHANNEL_WIDTHS, Preprocessing, Scene
from poem_runtime.preparation.rules import FIELD_TYPES

AXES = ("x", "y", "z")
MAX_ROWS = 2**32 - 1


def surface_of(cloud: Cloud, count: int) -> Cloud:
    """`count` new points on a mesh's surface. A cloud with no surface stands for itself."""
    surface = None if cloud.faces is None else _sample_surface(cloud, cloud.faces, count)
    return cloud if surface is None else surface


def table_of(cloud: Cloud, steps: Preprocessing, width: int | None = None, scene: Scene | None = None) -> np.ndarray:
    """(points, width) numbers in the cloud's own units, but in metres for a scene."""
    channels, points = (
        _channels_of(cloud, steps, width or steps.width, scene),
        cloud.in_metres if scene else cloud.points,
    )
    return np.column_stack([points, *channels]) if channels else points


def records_of(cloud: Cloud, steps: Preprocessing, scene: Scene, width: int, first_row: int | None = 0) -> np.ndarray:
    """The same numbers in their own types, which is smaller, and then each point's `row` in the file.

    The row is MAX_ROWS for a cloud that has no `first_row`.
    """
    columns = [column for part in _channels_of(cloud, steps, width, scene) for column in np.atleast_2d(part.T)]
    kinds = [c.dtype if c.dtype.name in FIELD_TYPES and c.dtype.isnative else np.dtype(np.float32) for c in columns]
    channels = [(f"channel{at}", kind) for at, kind in enumerate(kinds)]
    records = np.empty(len(cloud), [*((axis, np.float64) for axis in AXES), *channels, ("row", np.uint32)])
    for name, column in zip(records.dtype.names or (), [*cloud.in_metres.T, *columns], strict=False):
        records[name] = column
    if first_row is None:
        records["row"] = MAX_ROWS
    elif cloud.kept is None:
        records["row"] = np.arange(first_row, first_row + len(cloud), dtype=np.uint32)
    else:
        records["row"] = first_row + np.flatnonzero(cloud.kept)
    return records


def as_table(records: np.ndarray, width: int) -> np.ndarray:
    """A table stays as it is."""
    names = records.dtype.names
    return np.column_stack([records[name] for name in names[:width]]) if names else records


def cloud_of(table: np.ndarray, steps: Preprocessing) -> Cloud:
    """The reverse of `table_of`."""
    channels: dict[str, Any] = {channel: table[:, steps.columns(channel)] for channel in steps.channels}
    if "intensity" in channels:
        channels["intensity"] = channels["intensity"][:, 0]
    return Cloud(table[:, :3].astype(np.float64), **channels)


def _channels_of(cloud: Cloud, steps: Preprocessing, width: int, scene: Scene | None) -> list[np.ndarray]:
    """Unnamed columns are taken in the model's order if there are just enough, unless the normals are elsewhere."""
    if width == 3:
        return []
    extra = cloud.extra
    if extra is not None and 3 + extra.shape[1] == width and not _normals_are_elsewhere(cloud, extra, steps):
        return [extra]
    found = {channel: getattr(cloud, channel) for channel in steps.channels}
    for channel in (channel for channel in steps.channels if found[channel] is None):
        if not may_be_absent(channel, scene):
            raise PoemError(f"the model needs {channel}, which the cloud does not have")
        found[channel] = np.zeros((len(cloud), CHANNEL_WIDTHS[channel]), np.uint8)
    if steps.width == width:
        return list(found.values())
    if width == 4 and cloud.intensity is not None:
        return [cloud.intensity]
    raise PoemError(f"the model takes {width} unnamed values a point; give an array or .npy file of that width")


def may_be_absent(channel: str, scene: Scene | None) -> bool:
    """Networks that see a whole scan are trained to do with zeros for what many scanners and formats lack."""
    frame = scene.frame if scene else "blocks"
    return frame != "blocks" and (channel == "returns" or (channel == "intensity" and frame == "sensor"))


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
