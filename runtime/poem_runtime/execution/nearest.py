"""Each scan point's nearest sample, on NumPy alone, so that a board needs no SciPy to label a whole scan."""

import numpy as np

POINTS_AT_ONCE = 1 << 21
PAIRS_AT_ONCE = 1 << 16
MAX_CELLS_A_SIDE = 40  # its cube fits 16 bits, which NumPy sorts in linear time


def nearest_sample(points: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """For each row of `points`, the nearest row of `samples`; ties go to the lowest.

    Points are grouped in a grid's cells. If a cell's points lie within r of its centre, and the sample nearest that
    centre is d away, each point has a sample within d + r. No sample beyond d + 2r from the centre can beat it.
    """
    result = np.empty(len(points), np.int32)
    origin = samples[0]
    sample_axes = np.ascontiguousarray((samples - origin).T)
    for first in range(0, len(points), POINTS_AT_ONCE):
        block = slice(first, first + POINTS_AT_ONCE)
        axes = np.stack([column - start for column, start in zip(points[block].T, origin, strict=True)])
        for members in _cells(axes, sample_axes):
            result[first + members] = _search_cell(axes.take(members, 1), sample_axes)
    return result


def _cells(axes: np.ndarray, samples: np.ndarray) -> list[np.ndarray]:
    """The grid spans the samples. Stray points beyond it join the outermost cells."""
    side = int(np.clip(np.sqrt(axes.shape[1] / 300), 1, MAX_CELLS_A_SIDE))
    low, extent = samples.min(1), np.ptp(samples, axis=1).max() or 1
    keys = np.zeros(axes.shape[1], np.uint16)
    for values, start in zip(axes, low, strict=True):
        keys = keys * np.uint16(side) + np.clip((values - start) / extent * side, 0, side - 1).astype(np.uint16)
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _search_cell(axes: np.ndarray, samples: np.ndarray) -> np.ndarray:
    low, high = axes.min(1), axes.max(1)
    distances = np.sqrt(_squared_distances((low + high)[:, None] / 2, samples)[0])
    candidates = np.flatnonzero(~(distances > (distances.min() + np.linalg.norm(high - low)) * (1 + 1e-9)))
    near = samples[:, candidates]
    step = max(1, PAIRS_AT_ONCE // len(candidates))
    winners = [_squared_distances(axes[:, at : at + step], near).argmin(1) for at in range(0, axes.shape[1], step)]
    return candidates[np.concatenate(winners)]


def _squared_distances(axes: np.ndarray, samples: np.ndarray) -> np.ndarray:
    total = np.square(axes[0, :, None] - samples[0])
    for axis in (1, 2):
        difference = axes[axis, :, None] - samples[axis]
        total += np.square(difference, out=difference)
    return total
