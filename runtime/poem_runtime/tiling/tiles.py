"""From blocks of points in any order to tiles, each with every point within reach of its core."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from math import ceil
from typing import BinaryIO, NamedTuple

import numpy as np

from poem_runtime.clouds.cloud import ROWS_IN_CACHE
from poem_runtime.errors import PoemError
from poem_runtime.preparation import rules
from poem_runtime.tiling.grid import CELLS_A_SAMPLE, Grid
from poem_runtime.tiling.planning import Rectangle, rectangles
from poem_runtime.tiling.spill import Spill, key_of, opaque, square_of


class Tile(NamedTuple):
    records: np.ndarray  # a map's are moved by a multiple of the grid. The next tile overwrites them
    core: np.ndarray  # a mask of the records whose labels count. Each point is in the core of just one tile


def tiles_of(blocks: Iterable[np.ndarray], grid: Grid, folder: str | os.PathLike[str] | None = None) -> Iterator[Tile]:
    """Blocks are records of one type. Missing returns are in no tile. The temporary file is in `folder`."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            spill, samples = _filled(file, blocks, grid)
            if spill:
                yield from _tiles(spill, samples, grid)
    except OSError as error:
        where = folder or tempfile.gettempdir()
        raise PoemError(f"cannot keep the tiles in {where}: {error.strerror or error}") from error


def _filled(file: BinaryIO, blocks: Iterable[np.ndarray], grid: Grid) -> tuple[Spill | None, np.ndarray]:
    """Also gives the key of each sampled voxel's square."""
    spill, samples = None, [np.empty((2, 0), np.int64)]
    for block in filter(len, blocks):
        for first in range(0, len(block), ROWS_IN_CACHE):
            fields, squares = grid.fields(block[first : first + ROWS_IN_CACHE])
            if len(squares[0]):
                spill = spill or Spill(file, grid.stored_type(block.dtype))
                spill.add(fields, squares)
                if grid.cell_weight:
                    chosen, hashes = grid.sampled_cells(fields)
                    keys = key_of(*(places[chosen].astype(np.int64) for places in squares))
                    samples.append(np.stack([keys, hashes]))
    if spill:
        spill.end_run()
    keys, hashes = np.concatenate(samples, axis=1)
    order = np.lexsort((hashes, keys))
    keys, hashes = keys[order], hashes[order]
    return spill, keys[(np.diff(keys, prepend=-1) != 0) | (np.diff(hashes, prepend=-1) != 0)]


def _tiles(spill: Spill, samples: np.ndarray, grid: Grid) -> Iterator[Tile]:
    keys, counts = spill.census()
    cells = CELLS_A_SAMPLE * np.bincount(np.searchsorted(keys, samples), minlength=len(keys))
    costs = counts + grid.cell_weight * cells
    widest = int(2 * rules.SCENE_RADIUS / grid.side)
    planned = list(rectangles(square_of(keys), costs, grid.ring, grid.most_points, widest))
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
                yield Tile(grid.restored(spill.read(stretches[:, 0], stretches[:, -1]), rectangle.low), core)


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
