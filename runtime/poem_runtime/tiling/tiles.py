"""From blocks of points in any order to tiles, each with every point within reach of its core."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from poem_runtime.errors import PoemError
from poem_runtime.format.description import Scene
from poem_runtime.preparation import rules
from poem_runtime.preparation.scenes import cell_of, snapped
from poem_runtime.tiling.planning import Rectangle, rectangles
from poem_runtime.tiling.spill import Spill, concatenated, key_of, opaque, square_of

RUN_POINTS = 1 << 19


@dataclass(frozen=True)
class Grid:
    """The squares that tiles are made of. A ring of one square around a tile covers the network's reach."""

    scene: Scene
    axes: tuple[tuple[str, float], ...]  # for x and y, a record's field and its sign
    most_points: int  # in a tile, with its ring

    @property
    def ring(self) -> int:
        return int(self.scene.reach > 0)

    @property
    def side(self) -> float:
        return self.scene.grid * max(ceil(self.scene.reach / self.scene.grid), 1)

    def squares(self, records: np.ndarray) -> list[np.ndarray]:
        """Each point's column and row."""
        places = (records[name] * np.float64(sign) for name, sign in self.axes)
        return [cell_of(snapped(place), self.side).astype(np.int32) for place in places]


class Tile(NamedTuple):
    records: np.ndarray
    core: np.ndarray  # a mask of the records whose labels count. Each point is in the core of just one tile


def tiles_of(blocks: Iterable[np.ndarray], grid: Grid, folder: str | os.PathLike[str] | None = None) -> Iterator[Tile]:
    """Blocks are records of one type, with finite coordinates. The temporary file, in `folder`, holds them once."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if spill := _filled(file, blocks, grid):
                yield from _tiles(spill, grid)
    except OSError as error:
        where = folder or tempfile.gettempdir()
        raise PoemError(f"cannot keep the tiles in {where}: {error.strerror or error}") from error


def _filled(file: object, blocks: Iterable[np.ndarray], grid: Grid) -> Spill | None:
    spill: Spill | None = None
    waiting: list[list[np.ndarray]] = []

    def write(spill: Spill) -> None:
        records, columns, rows = map(list, zip(*waiting, strict=True))
        waiting.clear()
        spill.add_run(concatenated(records), np.concatenate(columns), np.concatenate(rows))

    for block in filter(len, blocks):
        spill = spill or Spill(file, block.dtype)  # type: ignore[arg-type]
        waiting.append([block, *grid.squares(block)])
        if sum(len(records) for records, *_ in waiting) >= RUN_POINTS:
            write(spill)
    if spill and waiting:
        write(spill)
    return spill


def _tiles(spill: Spill, grid: Grid) -> Iterator[Tile]:
    keys, counts = spill.census()
    widest = int(2 * rules.SCENE_RADIUS / grid.side)
    planned = list(rectangles(square_of(keys), counts, grid.ring, grid.most_points, widest))
    bounds = [_bounds(rectangle, grid.ring) for rectangle in planned]
    rows, offsets = spill.stretches(np.concatenate(bounds))
    owners = np.repeat(np.arange(len(planned)), [len(part) for part in bounds])[rows]
    groups = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
    for rectangle, own in zip(planned, groups, strict=True):
        parts = ceil(rectangle.cost / grid.most_points)
        for stretches in [offsets[own]] if parts == 1 else _thinned(spill, offsets[own], parts, grid.most_points):
            is_core = np.tile([False, True, False], len(stretches))
            core = np.repeat(is_core, np.diff(stretches).ravel() // spill.record.itemsize)
            if core.any():
                yield Tile(spill.read(stretches[:, 0], stretches[:, -1]), core)


def _bounds(rectangle: Rectangle, ring: int) -> np.ndarray:
    """For each row of squares, the keys at which the ring begins, the core begins, the core ends and the ring ends."""
    (left, bottom), (right, top) = rectangle.low, rectangle.high
    rows = np.arange(bottom - ring, top + ring + 1)
    columns = np.tile([left - ring, left, right + 1, right + ring + 1], (len(rows), 1))
    columns[(rows < bottom) | (rows > top), 2] = left
    return key_of(columns, rows[:, None])


def _thinned(spill: Spill, stretches: np.ndarray, parts: int, at_once: int) -> list[np.ndarray]:
    """The stretches of each of several tiles that take a square's points in turn, where it is too dense for one."""
    found: list[list[list[int]]] = [[] for _ in range(parts)]
    size, taken = spill.record.itemsize, 0
    for bounds in stretches.tolist():
        for is_core, start, end in zip((False, True, False), bounds, bounds[1:], strict=False):
            for first in range(start, end, at_once * size):
                records = opaque(spill.read(np.array([first]), np.array([min(first + at_once * size, end)])))
                for part in range(parts):
                    share = records[(part - taken) % parts :: parts].copy()
                    before = spill.append(share)
                    after = before + share.nbytes
                    found[part].append([before, before, after if is_core else before, after])
                taken += len(records)
    return [np.array(part) for part in found]
