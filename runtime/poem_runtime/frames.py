"""Canonical frames: axes read from a cloud's distance field, to be applied before a network that is not invariant.

Both frames sample the distance to the cloud at fixed places in the ball around it. The samples are part of a trained
model's preprocessing, so they must never change.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from poem_runtime.errors import PoemError

Doubles = NDArray[np.float64]

SAMPLES = 5000
# Points and samples are compared this many pairs at a time, which keeps the table of distances in the cache.
_PAIRS_AT_ONCE = 1 << 16


def ball_samples(count: int, seed: int = 0) -> Doubles:
    """Random places, uniform in the solid unit ball. `RandomState` is the generator whose stream NumPy has frozen."""
    return _cube_to_ball(np.random.RandomState(seed).random_sample((count, 3)))


def samples_for(frame: str) -> Doubles:
    """The places (SAMPLES, 3) at which the named frame reads the field."""
    if frame == "svd":
        return ball_samples(SAMPLES)
    # Evenly spread samples in opposite pairs have almost no moments of their own to mistake for the shape's.
    half = _cube_to_ball(_even_cube(SAMPLES // 2))
    return np.concatenate([half, -half])


def field_basis(xyz: Doubles, samples: Doubles) -> Doubles:
    """The 4 x 4 basis of Fujiwara and Hashimoto (CVPR 2020), for a cloud and samples in the unit ball.

    Its columns are the right singular vectors of [samples, distances], largest singular value first, each turned to
    correlate positively with the distance. That is the same as making the last row positive.
    """
    field = np.column_stack([samples, _distances(xyz, samples)])
    basis = np.linalg.eigh(field.T @ field)[1][:, ::-1]
    return basis * np.where(basis[3] < 0, -1.0, 1.0)


def svd_frame(xyz: Doubles) -> Doubles:
    """The three axes of `field_basis` that lie most nearly in space, made orthonormal there.

    The frame is steady when a surface is sampled again in the same pose. It does not follow a rotated cloud.
    """
    basis = field_basis(xyz, samples_for("svd"))
    left, _, right = np.linalg.svd(np.delete(basis[:3], np.argmax(basis[3]), axis=1))
    return left @ right


def moment_frame(xyz: Doubles) -> Doubles:
    """The eigenvectors of the field's second moments, each turned so that its third moment is positive.

    The frame follows rotations and reflections of an asymmetric shape, to within the sampling error.
    """
    samples = samples_for("moment")
    excess = _distances(xyz, samples)
    excess -= excess.mean()
    axes = np.linalg.eigh((samples.T * excess) @ samples)[1]
    return axes * np.where(excess @ (samples @ axes) ** 3 < 0, -1.0, 1.0)


FRAMES: dict[str, Callable[[Doubles], Doubles]] = {"svd": svd_frame, "moment": moment_frame}


def canonical_axes(xyz: ArrayLike, frame: str) -> Doubles:
    """An orthogonal 3 x 3 matrix such that `xyz @ axes` (and `normals @ axes`) is in the named frame.

    The cloud's position and size do not matter. Time grows with the number of points, so resample a scan first.
    """
    if frame not in FRAMES:
        raise PoemError(f"unknown canonical frame {frame!r}; choose from {', '.join(FRAMES)}")
    points = np.asarray(xyz, np.float64)
    if points.ndim != 2 or points.shape[1] != 3 or not len(points) or not np.isfinite(points).all():
        raise PoemError(f"a canonical frame needs finite coordinates of shape (points, 3), found {points.shape}")
    points = points - points.mean(axis=0)
    return FRAMES[frame](points / (np.linalg.norm(points, axis=1).max() or 1.0))


def _distances(xyz: Doubles, samples: Doubles) -> Doubles:
    """The distance from each sample to the cloud, from |x - p|^2 = |x|^2 + (x, 1) . (-2p, |p|^2)."""
    lifted_points = np.column_stack([-2 * xyz, (xyz**2).sum(axis=1)]).T.copy()
    lifted_samples = np.column_stack([samples, np.ones(len(samples))])
    step = max(1, _PAIRS_AT_ONCE // len(xyz))
    least = [(lifted_samples[at : at + step] @ lifted_points).min(axis=1) for at in range(0, len(samples), step)]
    return np.sqrt(np.maximum(np.concatenate(least) + (samples**2).sum(axis=1), 0))


def _even_cube(count: int) -> Doubles:
    """A low-discrepancy sequence in the unit cube. Its steps are powers of the real root of x^4 = x + 1."""
    steps = 1.2207440846057595 ** -np.arange(1.0, 4.0)
    return np.asarray((0.5 + np.outer(np.arange(count), steps)) % 1, np.float64)


def _cube_to_ball(cube: Doubles) -> Doubles:
    """A map from the unit cube onto the unit ball that keeps a uniform density uniform."""
    height, angle = 2 * cube[:, 0] - 1, 2 * np.pi * cube[:, 1]
    ring = np.sqrt(1 - height**2)
    return np.column_stack([ring * np.cos(angle), ring * np.sin(angle), height]) * np.cbrt(cube[:, 2:])
