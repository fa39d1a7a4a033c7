"""From a scan's points to a network's input. Data sets and `predict` share these steps; `poem-run` mirrors them."""

from functools import lru_cache
from math import gcd

import numpy as np

from poem_runtime.errors import PoemError
from poem_runtime.format.description import Preprocessing
from poem_runtime.preparation.rotations import turn, upright


@lru_cache(maxsize=8)
def resample_indices(available: int, wanted: int) -> np.ndarray:
    """Which of `available` points become the network's `wanted` points. Every product fits in 64 unsigned bits.

    Equal counts keep their order. A larger cloud is cut into `wanted` runs, and each gives one point at a hashed
    offset, since a fixed stride would pick the same beam or column of an organised scan every time. A smaller cloud
    is repeated. Both are visited by a golden-ratio stride: a ball query takes the first points by index, and in
    scan order those would all lie on one side of the ball.
    """
    steps = np.arange(wanted, dtype=np.int64)
    if available == wanted:
        indices = steps
    elif available < wanted:
        indices = steps * _golden_stride(available) % available
    else:
        run = steps * _golden_stride(wanted) % wanted
        first, end = run * available // wanted, (run + 1) * available // wanted
        indices = first + _hash(run) % (end - first)
    indices.flags.writeable = False
    return indices


def normalise(points: np.ndarray, normalisation: str = "unit-sphere") -> np.ndarray:
    """(..., points, width) as float32. Centring comes first and in float64, so map coordinates keep their detail."""
    result = points.astype(np.float64)
    if normalisation == "unit-sphere":
        xyz = result[..., :3]
        # Taking one point away first makes a cloud of identical points exactly zero, where its mean may be rounded.
        xyz -= xyz[..., :1, :].copy()
        xyz -= xyz.mean(-2, keepdims=True)
        radius = np.sqrt((xyz * xyz).sum(-1, keepdims=True).max(-2, keepdims=True))
        if not np.isfinite(radius).all():
            raise PoemError("the coordinates are too large to normalise")
        xyz /= np.where(radius > 0, radius, 1)
    return result.astype(np.float32)


def to_frame(points: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Turn one normalised cloud (points, width), or each of a batch, into the model's canonical frame."""
    if preprocessing.frame == "none":
        return points
    if points.ndim == 3:
        return np.stack([to_frame(cloud, preprocessing) for cloud in points])
    from poem_runtime.frames import canonical_axes

    return turn(points, canonical_axes(points[:, :3], preprocessing.frame), preprocessing.channels)


def prepare(sample: np.ndarray, preprocessing: Preprocessing, up: str | None = None) -> np.ndarray:
    """Resampled points (points, width) in the scan's own coordinates to the network's float32 input."""
    points = normalise(sample, preprocessing.normalisation)
    if up is not None and up != preprocessing.up:
        points = turn(points, upright(up, preprocessing.up), preprocessing.channels)
    return to_frame(points, preprocessing)


def _golden_stride(count: int) -> int:
    stride = count * 618 // 1000
    while gcd(stride, count) != 1:
        stride += 1
    return stride


def _hash(values: np.ndarray) -> np.ndarray:
    """Two rounds of multiply and fold, modulo 2**32."""
    mixed = (values + 1).astype(np.uint32)
    for _ in range(2):
        mixed *= np.uint32(0x9E3779B1)
        mixed ^= mixed >> np.uint32(15)
    return mixed.astype(np.int64)
