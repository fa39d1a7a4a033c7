"""A small generated data set: six solids of two parts each, with random proportions, heading and noise."""

from collections.abc import Callable

import numpy as np

from poem_models.data.scans import Scans
from poem_models.data.source import Source, describe, uniform
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Preprocessing
from poem_runtime.preparation.rotations import random_rotations

CLOUDS_PER_CLASS = {"train": 96, "val": 16, "test": 32}

# A surface maps two uniform numbers to a distance from the upright axis, a height, and whether this is part 1.
Profile = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def _cone(u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    base = v < 0.3
    return np.sqrt(u), np.where(base, 0, 2 - 2 * np.sqrt(u)), base


def _cylinder(u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    cap = v < 1 / 3
    return np.where(cap, np.sqrt(u), 1), np.where(cap, np.sign(v - 1 / 6), 2 * u - 1), cap


def _sphere(u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return 2 * np.sqrt(u - u * u), 2 * u - 1, u > 0.5


def _table(u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    leg = v < 0.3
    return np.where(leg, 0.15, np.sqrt(u)), np.where(leg, 1.4 * u, 1.4), leg


def _torus(u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    outward = np.cos(2 * np.pi * u)
    return 1 + 0.3 * outward, 0.3 * np.sin(2 * np.pi * u), outward < 0


PROFILES: dict[str, Profile] = {
    "box": _cylinder,
    "cone": _cone,
    "cylinder": _cylinder,
    "sphere": _sphere,
    "table": _table,
    "torus": _torus,
}
SQUARE_SECTIONS = ("box",)


def _generate(split: str, wanted: Preprocessing) -> Scans:
    if wanted.channels:
        raise PoemError(f"the generated shapes have no {wanted.channels[0]}")
    rng = np.random.default_rng(list(CLOUDS_PER_CLASS).index(split))
    names = list(PROFILES)
    labels = np.tile(np.arange(len(names)), CLOUDS_PER_CLASS[split])
    points = np.empty((len(labels), wanted.points, 3), np.float32)
    parts = np.empty((len(labels), wanted.points), np.int64)
    headings = random_rotations(len(labels), "z", rng)
    for cloud, label in enumerate(labels):
        u, v, turns = rng.random((3, wanted.points))
        radius, height, second_part = PROFILES[names[label]](u, v)
        x, y = np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)
        if names[label] in SQUARE_SECTIONS:
            radius = radius / np.maximum(abs(x), abs(y))
        solid = np.stack([radius * x, radius * y, height], -1) * rng.uniform(0.8, 1.2, 3)
        points[cloud] = solid @ headings[cloud] + rng.normal(0, 0.01, solid.shape)
        parts[cloud] = 2 * label + second_part
    description = describe("shapes", names, part_offsets=list(range(0, 2 * len(names) + 1, 2)))
    return uniform(points, labels, parts, description)


SHAPES = Source(tuple(CLOUDS_PER_CLASS), _generate)
