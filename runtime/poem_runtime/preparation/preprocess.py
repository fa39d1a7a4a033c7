"""Steps on whole clouds that keep every point in its place."""

import numpy as np

from poem_runtime.format.description import Preprocessing
from poem_runtime.preparation.rotations import turn


def normalise(points: np.ndarray) -> np.ndarray:
    """A float32 copy of (..., points, width) in the unit sphere, as the pipeline centres and scales, to rounding."""
    # Coordinates first in memory make every step below a long contiguous loop.
    xyz = np.array(np.swapaxes(points[..., :3], -1, -2), np.result_type(points, np.float32), order="C")
    xyz -= xyz[..., :1].copy()
    xyz -= xyz.mean(-1, keepdims=True)
    radius = np.sqrt(np.einsum("...cp,...cp->...p", xyz, xyz).max(-1))[..., None, None]
    xyz /= np.where(radius > 0, radius, 1)
    result = np.empty(points.shape, np.float32)
    result[..., 3:] = points[..., 3:]
    for axis in range(3):
        result[..., axis] = xyz[..., axis, :]
    return result


def to_frame(points: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Turn one normalised cloud (points, width), or each of a batch, into the model's canonical frame."""
    if preprocessing.frame == "none":
        return points
    if points.ndim == 3:
        return np.stack([to_frame(cloud, preprocessing) for cloud in points])
    from poem_runtime.frames import canonical_axes

    return turn(points, canonical_axes(points[:, :3], preprocessing.frame), preprocessing.channels)
