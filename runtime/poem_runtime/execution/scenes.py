"""A label for every point of a scan, from a model that has a `Scene`: at once if that fits, and otherwise in tiles."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np

from poem_runtime.clouds.cloud import POINTS_AT_ONCE, Cloud
from poem_runtime.errors import PoemError
from poem_runtime.execution.answers import NO_LABEL
from poem_runtime.format.description import Preprocessing, Scene
from poem_runtime.preparation.rotations import upright_columns
from poem_runtime.preparation.scenes import NothingUsable, TooWide, nothing_usable
from poem_runtime.preparation.tables import AXES, MAX_ROWS, records_of
from poem_runtime.progress import shown
from poem_runtime.tiling import Grid, Tile, tiles_of
from poem_runtime.tiling.spill import concatenated

Item = TypeVar("Item")
Folder = str | os.PathLike[str] | None

MOST_POINTS = 4_000_000  # of a sweep, or of a tile if its voxels took no memory
# What a point of a tile takes, measured with poemnet-aerial. A voxel takes about this share of the arena's worst case.
POINT_BYTES, TOUCHED_SHARE = 140, 0.75


class Covered(NamedTuple):
    labels: np.ndarray  # for each row; NO_LABEL for a missing return
    dropped: int
    confidence: float
    boxes: np.ndarray | None = None  # records of `objects.BOX`, if they were asked for
    members: np.ndarray | None = None  # for each row, its box or -1


# Takes a table or records, the up axis or None, and whether to find objects.
AtOnce = Callable[[np.ndarray, str | None, bool], Covered]


@dataclass(frozen=True)
class Coverer:
    at_once: AtOnce
    steps: Preprocessing
    scene: Scene
    width: int
    most_points: int  # that `at_once` is given
    arena_bytes: float = 0  # for each point, were each in a voxel of its own

    def table(self, table: np.ndarray, up: str | None, objects: bool = False) -> Covered:
        """From a table of `width` columns, or records."""
        if len(table) <= (self.most_points if objects else self._surely_fitting):
            with suppress(TooWide):
                return self._whole(table, up, objects)
        if objects:
            raise PoemError(f"objects are found in one sweep of at most {self.most_points:,} points, not in tiles")
        found = self._tiled(self._table_blocks(table), up)
        return found._replace(labels=found.labels.astype(np.int32))

    def blocks(
        self,
        blocks: Iterable[Cloud],
        up: str | None,
        *,
        around: Iterable[np.ndarray] = (),
        title: str | None = None,
        folder: Folder = None,
    ) -> Covered:
        """A label for each row of a file, in the smallest type that holds them.

        The records `around` the scan inform its labels, and get none. `title` heads a progress bar.
        """
        rows, remaining = 0, iter(blocks)
        first = [next(remaining)]
        up, blocks = up or first[0].up, chain(_drained(first), remaining)

        def numbered() -> Iterator[np.ndarray]:
            nonlocal rows
            for block in shown(blocks, title and f"reading {title}", None, "points", lambda block: block.rows):
                if rows + block.rows > MAX_ROWS:
                    raise PoemError(f"a scan has at most {MAX_ROWS:,} points")
                yield records_of(block, self.steps, self.scene, self.width, rows)
                rows += block.rows

        found = self._streamed(_alike(chain(numbered(), around)), up, title, folder)
        labels = found.labels
        if len(labels) < rows:
            labels = np.pad(labels, (0, rows - len(labels)), constant_values=NO_LABEL)
        return found._replace(labels=labels, dropped=found.dropped + rows - len(found.labels))

    def grid(self, up: str | None) -> Grid:
        sources, signs = upright_columns(up or self.steps.scan_up, self.steps, self.width)
        axes = tuple((AXES[sources[axis]], signs[axis]) for axis in (0, 1))
        return Grid(self.scene, axes, self.most_points, self._cell_weight)

    @property
    def _cell_weight(self) -> float:
        return TOUCHED_SHARE * self.arena_bytes / POINT_BYTES if self.scene.frame == "map" else 0

    @property
    def _surely_fitting(self) -> int:
        """The points that need no tiles however sparse they are."""
        return int(self.most_points / (1 + self._cell_weight))

    def _whole(self, table: np.ndarray, up: str | None, objects: bool) -> Covered:
        try:
            return self.at_once(table, up, objects)
        except NothingUsable:
            raise nothing_usable(len(table), self.scene) from None

    def _table_blocks(self, table: np.ndarray) -> Iterator[np.ndarray]:
        for first in range(0, len(table), POINTS_AT_ONCE):
            part = table[first : first + POINTS_AT_ONCE]
            if not part.dtype.names:
                part = records_of(Cloud(part[:, :3], extra=part[:, 3:]), self.steps, self.scene, self.width, first)
            yield part

    def _streamed(self, blocks: Iterator[np.ndarray], up: str | None, title: str | None, folder: Folder) -> Covered:
        """A scan that turns out small needs no temporary file."""
        first, count = [], 0
        for block in blocks:
            first.append(block)
            if (count := count + len(block)) > self._surely_fitting:
                break
        else:
            first = [concatenated(first)]
            with suppress(TooWide):
                return self._gathered([Tile(first[0], np.ones(count, bool))], up, _row_count(first[0]), count)
        return self._tiled(chain(_drained(first), blocks), up, title, folder)

    def _tiled(
        self,
        blocks: Iterable[np.ndarray],
        up: str | None,
        title: str | None = None,
        folder: Folder = None,
    ) -> Covered:
        if self.scene.frame == "sensor":
            raise PoemError(f"this model takes one sweep, of at most {self.most_points:,} points")
        rows = points = 0

        def counted() -> Iterator[np.ndarray]:
            nonlocal rows, points
            for block in blocks:
                rows, points = max(rows, _row_count(block)), points + len(block)
                yield block

        tiles = tiles_of(counted(), self.grid(up), folder)
        first = list(islice(tiles, 1))  # by now every block has been read
        every = chain(_drained(first), tiles)
        bar = shown(every, title and f"labelling {title}", points, "points", lambda tile: int(tile.core.sum()))
        return self._gathered(bar, up, rows, points)

    def _gathered(self, tiles: Iterable[Tile], up: str | None, rows: int, points: int) -> Covered:
        # The last place takes the labels of the points that are not the scan's own.
        labels = np.full(rows + 1, NO_LABEL, np.min_scalar_type(-len(self.scene.codes)))
        weights, confidences = [], []
        for records, core in tiles:
            places = np.minimum(records["row"][core], rows)
            if not (own := np.count_nonzero(places < rows)):
                continue
            with suppress(NothingUsable):
                found = self.at_once(records, up, False)
                labels[places] = found.labels[core]
                weights.append(own)
                confidences.append(found.confidence)
        if not weights:
            raise nothing_usable(points, self.scene)
        dropped = sum(np.count_nonzero(part < 0) for part in np.array_split(labels[:rows], rows // POINTS_AT_ONCE + 1))
        return Covered(labels[:rows], int(dropped), float(np.average(confidences, weights=weights)))


def most_points(scene: Scene, network_limit: int) -> int:
    """For one run of the pipeline."""
    if scene.frame == "blocks":
        return MOST_POINTS // 2  # the kernel sorts them in two copies of doubles
    return min(MOST_POINTS, network_limit)


def _drained(items: list[Item]) -> Iterator[Item]:
    """Each leaves the list as it is taken, so that its memory is freed once it has been used."""
    while items:
        yield items.pop(0)


def _row_count(records: np.ndarray) -> int:
    """Up to the last of the scan's own rows, which rise."""
    rows = records["row"]
    if len(rows) and rows[-1] == MAX_ROWS:
        rows = rows[rows < MAX_ROWS]
    return int(rows[-1]) + 1 if len(rows) else 0


def _alike(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """All in the first one's type. Another file may store a channel otherwise."""
    dtype = None
    for block in blocks:
        dtype = dtype or block.dtype
        yield block if block.dtype == dtype else block.astype(dtype)
