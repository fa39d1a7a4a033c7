"""What a scanner would make of a cloud, and clouds that are no object at all. Coordinates are (points, 3), z up."""

import numpy as np

# Cells across the cloud in which a nearer point hides a farther one, and the depth that still counts as the front.
_SHADOW_CELLS, _FRONT_DEPTH = 12, 0.25
_MOST_NOISE = 0.02
_MOST_STRAYS = 4


def few_rows(count: int, fewest: int, rng: np.random.Generator) -> int:
    """A point count from `fewest` to `count`, with every doubling as likely as the next."""
    return count if count <= fewest else round(fewest * (count / fewest) ** rng.random())


def scanned(xyz: np.ndarray, fewest: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a shuffled, centred cloud that a scanner sees from one side, and where it measures them."""
    radius = np.sqrt((np.square(xyz) @ np.ones(3, np.float32)).max()) or 1
    across, upwards, depth = (_view(rng) / radius).astype(np.float32) @ xyz.T
    if rng.random() < 0.5:
        seen = depth <= np.sort(depth[:64])[int(min(len(depth), 64) * rng.uniform(0.45, 1))]
    else:
        column, line = (((axis + 1) * (0.499 * _SHADOW_CELLS)).astype(np.intp) for axis in (across, upwards))
        cells, front = column * _SHADOW_CELLS + line, np.full(_SHADOW_CELLS**2, np.inf, np.float32)
        np.minimum.at(front, cells, depth)
        seen = depth < front[cells] + _FRONT_DEPTH * rng.uniform(0.5, 2)
    # The density falls with the range, and a spinning sensor leaves gaps between its lines.
    seen &= rng.random(len(xyz), np.float32) < 1 - rng.uniform(0, 0.4) * (depth + 1)
    if rng.random() < 0.25:
        seen &= (upwards * rng.uniform(3, 12) + rng.random()) % 1 < 0.5
    rows = np.flatnonzero(seen) if np.count_nonzero(seen) >= fewest else np.arange(len(xyz))
    rows = rows[: few_rows(len(xyz), fewest, rng)]
    measured = xyz[rows] + rng.standard_normal((len(rows), 3), np.float32) * np.float32(
        radius * rng.uniform(0, _MOST_NOISE)
    )
    if rng.random() < 0.25 and len(rows) > 8 * _MOST_STRAYS:
        strays = rng.integers(len(rows), size=rng.integers(1, _MOST_STRAYS + 1))
        measured[strays] = radius * rng.uniform(-0.7, 0.7, (len(strays), 3))
    return rows, measured


def outlier(count: int, rng: np.random.Generator) -> np.ndarray:
    """Noise that fills a volume, a few such blobs, or a whole sweep: rings on the ground, with walls and clutter."""
    kind = rng.integers(5)
    if kind < 2:
        volume = rng.standard_normal((count, 3)) if kind else rng.uniform(-1, 1, (count, 3))
        return volume * 2 ** rng.uniform(-1, 1, 3) ** 3
    if kind == 2:
        directions = rng.standard_normal((count, 3))
        ball = directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.random((count, 1)) ** (1 / 3)
        blobs = rng.choice([1, 1, 4, 12])
        return ball + 3 * rng.standard_normal((blobs, 3))[rng.integers(blobs, size=count)]
    sectors = rng.integers(8, 64)
    heading, slope = rng.random(count), np.tan(rng.uniform(-rng.uniform(0.2, 0.5), rng.uniform(0.02, 0.3), count))
    # Each sector's beams end on the ground or on a wall, whichever is nearer. In a street the walls run along it.
    walls = (rng.uniform(4, 15) * 2 ** rng.uniform(0, 3, sectors))[(heading * sectors).astype(np.intp)]
    across, along = np.cos(2 * np.pi * heading), np.sin(2 * np.pi * heading)
    if kind == 3:
        walls = np.minimum(3 * walls, rng.uniform(4, 15) / np.maximum(abs(across), 0.05))
    reach = np.minimum(walls * rng.uniform(0.9, 1.1, count), rng.uniform(1, 2.5) / np.maximum(-slope, 1e-3))
    return np.stack([across * reach, along * reach, slope * reach], 1)


def _view(rng: np.random.Generator) -> np.ndarray:
    """Rows across, up and along a line of sight that is about level, or looks down a little."""
    heading, dip = rng.uniform(0, 2 * np.pi), rng.normal(0.15, 0.3)
    level = np.array([np.cos(heading), np.sin(heading), 0])
    up = np.array([0.0, 0, 1])
    return np.stack(
        [[-level[1], level[0], 0], level * np.sin(dip) + up * np.cos(dip), level * np.cos(dip) - up * np.sin(dip)]
    )
