"""Turning clouds: upright for a model, or at random for the z and SO(3) protocols. Points are row vectors."""

from __future__ import annotations

from functools import cache

import numpy as np

from poem_runtime.format.description import UP_AXES, Preprocessing, require_choice

ROTATIONS = ("none", "z", "so3")


def upright(source: str, target: str) -> np.ndarray:
    """The matrix R, a quarter or half turn, for which `points @ R` has its `source` axis along `target`."""
    start, end = _direction(source), _direction(target)
    if source == target:
        return np.eye(3)
    if start @ end < 0:
        pivot = _direction("y" if source.endswith("x") else "x")
        return 2 * np.outer(pivot, pivot) - np.eye(3)
    pivot = np.cross(start, end)
    return np.outer(pivot, pivot) + np.outer(start, end) - np.outer(end, start)


@cache
def upright_columns(source: str, steps: Preprocessing, width: int) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """`upright` without arithmetic: for each column of the turned points, the column it comes from and its sign."""
    turned = turn(np.arange(1.0, width + 1), upright(source, steps.up), steps.channels).tolist()
    return tuple(round(abs(place)) - 1 for place in turned), tuple(1.0 if place > 0 else -1.0 for place in turned)


def random_rotations(count: int, kind: str, rng: np.random.Generator, up: str = "z") -> np.ndarray:
    """(count, 3, 3) matrices. "z" turns about the upright axis, whichever that is; "so3" is uniform over all poses."""
    require_choice("rotation", kind, ROTATIONS)
    if kind == "none":
        return np.tile(np.eye(3), (count, 1, 1))
    # A Gaussian quaternion is a uniform rotation, and one confined to an axis is a uniform turn about that axis.
    real, imaginary = rng.standard_normal((count, 1, 1)), rng.standard_normal((count, 1, 3))
    if kind == "z":
        imaginary *= _direction(up)
    cross = np.cross(imaginary, np.eye(3))
    norm = real**2 + (imaginary**2).sum(-1, keepdims=True)
    return np.eye(3) + 2 * (real * cross + cross @ cross) / norm


def turn(points: np.ndarray, matrices: np.ndarray, channels: tuple[str, ...] = ()) -> np.ndarray:
    """A copy of (..., points, width) with coordinates and normals multiplied by `matrices`, other channels kept."""
    turned = points.copy()
    turned[..., :3] = points[..., :3] @ matrices
    if "normals" in channels:
        first = Preprocessing(channels=channels).columns("normals").start
        turned[..., first : first + 3] = points[..., first : first + 3] @ matrices
    return turned


def rotate(points: np.ndarray, kind: str, rng: np.random.Generator, preprocessing: Preprocessing) -> np.ndarray:
    """Give each cloud of (clouds, points, width) a random rotation of its own."""
    if kind == "none":
        return points
    return turn(points, random_rotations(len(points), kind, rng, preprocessing.up), preprocessing.channels)


def _direction(axis: str) -> np.ndarray:
    require_choice("up axis", axis, UP_AXES)
    return np.eye(3)["xyz".index(axis[-1])] * (-1 if axis[0] == "-" else 1)
