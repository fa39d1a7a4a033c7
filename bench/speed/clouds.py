"""The clouds that everything is timed on. Shortcuts depend on the data, so they are real and varied where possible."""

import os
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from poem_models.data import load
from poem_runtime import read_cloud
from poem_runtime.preparation.preprocess import normalise

COUNT = 64
FOLDER = Path(os.environ["POEM_DATA"]) if os.environ.get("POEM_DATA") else None
SCANS = ("kitti_000008.bin", "lidar_organised.pcd", "milk_color.pcd", "table_scene_organised_nan.pcd", "plane.laz")


def source_of(name: str) -> str:
    """What stands in for a data set: generated shapes, if POEM_DATA does not name the folder of real ones."""
    return name if FOLDER or name == "uniform" else "shapes"


@cache
def clouds(name: str = "modelnet40", points: int = 1024, count: int = COUNT) -> np.ndarray:
    """Up to `count` clouds in the unit ball, from "modelnet40", "shapenetpart", "sydney", "scans" or "uniform"."""
    if name == "uniform":
        return normalise(np.random.default_rng(0).uniform(-1, 1, (count, points, 3)))
    if name == "scans" and FOLDER:
        found = [read_cloud(FOLDER / "clouds" / scan).points[:, :3] for scan in SCANS]
    else:
        found = list(load(FOLDER / "data" / f"{name}_test.npz" if FOLDER else "shapes").points)
    chosen = np.linspace(0, len(found) - 1, min(count, len(found))).astype(int)
    return normalise(np.stack([resized(found[index], points) for index in chosen]))


def resized(cloud: np.ndarray, points: int) -> np.ndarray:
    """A subset, or more points on the same surface. Plain repeats would be free for a max-pool, and so flatter us."""
    if points <= len(cloud):
        return cloud[np.random.default_rng(0).permutation(len(cloud))[:points]]
    random, extra = np.random.default_rng(0), points - len(cloud)
    _, near = cKDTree(cloud).query(cloud, 8)
    corners = near[random.integers(len(cloud), size=(extra, 1)), random.integers(8, size=(extra, 3))]
    return np.concatenate([cloud, np.einsum("pk,pkc->pc", random.dirichlet(np.ones(3), extra), cloud[corners])])
