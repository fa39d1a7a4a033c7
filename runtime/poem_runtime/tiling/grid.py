"""The squares that tiles are made of, and the form in which their points wait on disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, log2

import numpy as np

from poem_runtime.clouds.cloud import ROWS_IN_CACHE
from poem_runtime.format.description import Scene
from poem_runtime.preparation.rules import FARTHEST_PLACE, STEPS_A_METRE
from poem_runtime.preparation.scenes import cell_of
from poem_runtime.preparation.tables import AXES

CELLS_A_SAMPLE = 64
# 2**32 over the first three powers of the root of x**4 = x + 1, which spread a lattice's points most evenly.
MIXES = (0xD1B54A33, 0xABC98389, 0x8CB92BA7)


@dataclass(frozen=True)
class Grid:
    """A ring of one square around a tile covers the network's reach.

    In the map frame the pipeline rounds coordinates to steps, and is free to move them. So they are kept as the low 32
    bits of those steps, which nearly halves the temporary file, and a tile gets them back measured from its corner.
    """

    scene: Scene
    axes: tuple[tuple[str, float], ...]  # for x and y, a record's field and its sign
    most_points: int  # in a tile, with its ring
    cell_weight: float = 0.0  # a voxel takes the memory of so many points, and counts as that many

    @property
    def ring(self) -> int:
        return int(self.scene.reach > 0)

    @property
    def side(self) -> float:
        return self.scene.grid * max(ceil(self.scene.reach / self.scene.grid), 1)

    def stored_type(self, record: np.dtype) -> np.dtype:
        return _with_axes(record, np.int32) if self.scene.frame == "map" else record

    def fields(self, records: np.ndarray) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        """Of all but the missing returns: what is stored in each field, and the column and the row of their squares."""
        fields = {name: records[name] for name in records.dtype.names or ()}
        with np.errstate(over="ignore"):
            steps = {axis: np.rint(fields[axis] * STEPS_A_METRE) for axis in AXES}
        ends = np.array([(values.min(), values.max()) for values in steps.values()])
        if not (abs(ends) < FARTHEST_PLACE * STEPS_A_METRE).all() or (ends.prod(1) <= 0).all():
            size = np.maximum.reduce([abs(fields[axis]) for axis in AXES])
            usable = (size > 0) & (size <= FARTHEST_PLACE)
            fields, steps = ({name: values[usable] for name, values in part.items()} for part in (fields, steps))
        squares = [cell_of(steps[name], sign * self.side * STEPS_A_METRE).astype(np.int32) for name, sign in self.axes]
        if self.scene.frame == "map":
            fields |= {axis: values.astype(np.int64).astype(np.int32) for axis, values in steps.items()}
        return fields, squares

    def sampled_cells(self, fields: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The points that lie in one voxel of every CELLS_A_SAMPLE, and those voxels' hashes."""
        shift = max(round(log2((self.scene.cell or self.scene.grid / 16) * STEPS_A_METRE)), 0)
        x, y, z = (
            (fields[axis] >> shift).view(np.uint32) * np.uint32(mix) for axis, mix in zip(AXES, MIXES, strict=True)
        )
        hashes = x + y + z
        chosen = np.flatnonzero(hashes < 2**32 // CELLS_A_SAMPLE)
        return chosen, hashes[chosen]

    def restored(self, stored: np.ndarray, corner: np.ndarray) -> np.ndarray:
        """Records again, in the same memory. `corner` is the tile's first column and row."""
        if self.scene.frame != "map":
            return stored
        records = stored.view(_with_axes(stored.dtype, np.float32))
        # From a square before the ring, so that no point lands on (0, 0, 0).
        starts = np.rint((corner - self.ring - 1) * (self.side * STEPS_A_METRE))
        origin = {
            name: np.int64(sign * start).astype(np.int32) for (name, sign), start in zip(self.axes, starts, strict=True)
        }
        for first in range(0, len(stored), ROWS_IN_CACHE):
            rows = slice(first, first + ROWS_IN_CACHE)
            for axis in AXES:
                steps = stored[axis][rows] - origin.get(axis, np.int32(0))
                records[axis][rows] = steps.astype(np.float32) * np.float32(1 / STEPS_A_METRE)
        return records


def _with_axes(record: np.dtype, kind: type) -> np.dtype:
    return np.dtype([(name, kind if name in AXES else record[name]) for name in record.names or ()])
