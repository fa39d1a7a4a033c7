"""What a scene model's input pipeline means, in NumPy. An artifact carries it as kernels, which give the same bits.

Nothing here depends on a scan's statistics, so a tile is prepared as it would be within the whole scan.
"""

import numpy as np

from poem_runtime.errors import PoemError
from poem_runtime.format.description import Preprocessing, Scene
from poem_runtime.preparation import rules
from poem_runtime.preparation.pipeline import upright_values


class NothingUsable(PoemError):
    """A tile may hold missing returns alone. Only a whole scan of them is an error."""


class TooWide(PoemError):
    """A scan in map coordinates that only tiles can cover."""


def usable_values(
    table: np.ndarray, steps: Preprocessing, scene: Scene, up: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """The upright doubles (width, points) of all but the missing returns, and a mask of those rows."""
    values = upright_values(table, steps, up)
    size = abs(values[:3]).max(0)
    usable = (size > 0) & (size <= farthest(scene))
    return values if usable.all() else values[:, usable], usable


def farthest(scene: Scene) -> float:
    """A coordinate beyond this marks a missing return."""
    return rules.SCENE_RADIUS if scene.frame == "sensor" else rules.FARTHEST_PLACE


def nothing_usable(count: int, scene: Scene) -> PoemError:
    if scene.frame != "sensor":
        return PoemError(f"all {count:,} points are missing returns")
    return PoemError(
        f"all {count:,} points are missing returns or over {rules.SCENE_RADIUS:,.0f} m from the origin; "
        "this model takes a sweep in its sensor's frame"
    )


def network_inputs(values: np.ndarray, steps: Preprocessing, scene: Scene) -> np.ndarray:
    """float32 (points, width), for a network that sees all the points at once."""
    xyz = values[:3]
    if scene.frame == "map":
        xyz = snapped(xyz)
        low, high = xyz[:2].min(1), xyz[:2].max(1)
        if (high - low).max() > 2 * rules.SCENE_RADIUS:
            raise TooWide(f"the scan is wider than {2 * rules.SCENE_RADIUS:,.0f} m")
        # The mean height is near the ground, wherever the noise is.
        origin = cell_of(np.append((low + high) / 2, xyz[2].mean()), scene.grid) * scene.grid
        xyz = xyz - origin[:, None]
        xyz[2] = xyz[2].clip(-rules.SCENE_RADIUS, rules.SCENE_RADIUS)
    inputs = np.empty(values.shape[::-1], np.float32)
    inputs[:, :3], inputs[:, 3:] = xyz.T, values[3:].T * channel_factors(steps, len(values))
    return inputs


def channel_factors(steps: Preprocessing, width: int) -> list[float]:
    """For each number after x, y and z."""
    factors = [1 / (steps.scale(channel) or 1) for channel in steps.channels for _ in steps.columns(channel)]
    return factors or [1.0] * (width - 3)


def block_members(xy: np.ndarray, side: float) -> list[np.ndarray]:
    """The points of each block, from their coordinates (2, points). A scan the size of a block is not cut."""
    if np.ptp(snapped(xy), axis=1).max() <= rules.UNCUT_BLOCKS * side:
        return [np.arange(xy.shape[1])]
    columns, rows = cell_of(snapped(xy), side).astype(np.int64)
    keys = (rows << 32) + columns
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def snapped(coordinates: np.ndarray) -> np.ndarray:
    return np.rint(coordinates * rules.STEPS_A_METRE) * (1 / rules.STEPS_A_METRE)


def cell_of(coordinates: np.ndarray, side: float) -> np.ndarray:
    """Cells' numbers, as whole doubles."""
    return np.floor(coordinates / side).clip(-rules.FARTHEST_CELL, rules.FARTHEST_CELL)
