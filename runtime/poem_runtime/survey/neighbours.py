"""Adjoining LAS files lend each other the points along their edges, so that no seam follows a file's border."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from poem_runtime.clouds import read_blocks
from poem_runtime.clouds.failures import explained
from poem_runtime.errors import PoemError
from poem_runtime.execution.scenes import Coverer
from poem_runtime.files import replacing
from poem_runtime.preparation.tables import records_of
from poem_runtime.tiling.spill import concatenated, opaque

# Files that share more of the smaller one's area are other flights or other dates, or have frames of their own.
MOST_OVERLAP = 0.25

Box = tuple[float, ...]  # the least x and y, then the greatest


@dataclass(frozen=True)
class Rim:
    """The points of a file that its neighbours can reach, kept in `store`."""

    file: str
    store: Path
    wanted: tuple[Box, ...]

    def cut(self, coverer: Coverer) -> None:
        """A file that cannot be read lends nothing. Its own labelling says why."""
        parts = []
        with suppress(PoemError):
            for block in read_blocks(self.file):
                records = records_of(block, coverer.steps, coverer.scene, coverer.width, None)
                near = np.logical_or.reduce([_inside(records, box) for box in self.wanted])
                parts.append(opaque(records)[near].view(records.dtype))
            with replacing(self.store) as temporary:
                np.save(temporary, concatenated(parts))


@dataclass(frozen=True)
class Surroundings:
    """What one file borrows."""

    own: Box = ()
    reached: Box = ()
    rims: tuple[Rim, ...] = ()

    def records(self) -> Iterator[np.ndarray]:
        """Points inside the file's own bounds are left out: where tiles overlap, it has them already."""
        for rim in self.rims:
            if rim.store.exists():
                records = np.load(rim.store)
                yield records[_inside(records, self.reached) & ~_inside(records, self.own)]


def surroundings_of(files: Sequence[str], coverer: Coverer, up: str | None, folder: Path) -> dict[str, Surroundings]:
    """For each file. The rims, once they are cut, lie in `folder`."""
    scene, alone = coverer.scene, dict.fromkeys(files, Surroundings())
    if scene.frame != "map" or not scene.reach or up not in (None, "z") or len(alone) < 2:
        return alone
    boxes = {file: box for file in alone if (box := _bounds(file))}
    names, own = list(boxes), np.array(list(boxes.values())).reshape(-1, 4)
    # The reach counts from the grid's squares. The last term covers the rounding of coordinates.
    reached = (np.floor(own / scene.grid) + [0, 0, 1, 1]) * scene.grid + (scene.reach + 0.01) * np.array([-1, -1, 1, 1])  # noqa: RUF005
    areas = (own[:, 2:] - own[:, :2]).prod(1)
    lenders, borrowers = [], {at: [] for at in range(len(names))}  # type: ignore[var-annotated]
    for at in range(len(names)):
        adjoins = _common(own, own[at]).clip(0).prod(1) < MOST_OVERLAP * np.minimum(areas, areas[at])
        lenders.append(np.flatnonzero(adjoins & (_common(own, reached[at]) >= 0).all(1)).tolist())
        for lender in lenders[-1]:
            borrowers[lender].append(tuple(reached[at].tolist()))
    rims = [
        Rim(name, folder / f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:24]}.npy", tuple(borrowers[at]))
        for at, name in enumerate(names)
    ]
    return alone | {
        name: Surroundings(boxes[name], tuple(reached[at].tolist()), tuple(rims[lender] for lender in lenders[at]))
        for at, name in enumerate(names)
    }


class Rims:
    """Keeps each rim from the first file that borrows it to the last."""

    def __init__(self, surroundings: Iterable[Surroundings]) -> None:
        self._borrowers: dict[Rim, int] = {}
        self._cut: set[Rim] = set()
        for rim in (rim for one in surroundings for rim in one.rims):
            self._borrowers[rim] = self._borrowers.get(rim, 0) + 1

    def to_cut(self, surroundings: Iterable[Surroundings]) -> list[Rim]:
        rims = list(dict.fromkeys(rim for one in surroundings for rim in one.rims if rim not in self._cut))
        self._cut.update(rims)
        return rims

    def release(self, surroundings: Surroundings) -> None:
        for rim in surroundings.rims:
            self._borrowers[rim] -= 1
            if not self._borrowers[rim]:
                rim.store.unlink(missing_ok=True)


def _bounds(file: str) -> Box | None:
    if Path(file).suffix.lower() not in (".las", ".laz"):
        return None
    with suppress(PoemError), explained(file, "LAS", "clouds"):
        from poem_runtime.clouds.las import opened, units

        with opened(Path(file)) as reader:
            corners = np.array([reader.header.mins, reader.header.maxs]) * units(Path(file), reader.header)
        box = tuple(corners[:, :2].ravel().tolist())
        return box if np.isfinite(box).all() else None
    return None


def _common(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The width and height that each of `boxes` shares with `box`, or minus the gap."""
    return np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])


def _inside(records: np.ndarray, box: Box) -> np.ndarray:
    x, y = records["x"], records["y"]
    return (x >= box[0]) & (y >= box[1]) & (x <= box[2]) & (y <= box[3])


def in_turn(
    files: Sequence[str], coverer: Coverer, up: str | None, folder: Path | None = None
) -> Iterator[tuple[str, Surroundings]]:
    """Each file, with its neighbours' rims cut by this process."""
    with TemporaryDirectory(dir=folder) as temporary:
        surroundings = surroundings_of(files, coverer, up, Path(temporary))
        rims = Rims(surroundings[file] for file in files)
        for file in files:
            for rim in rims.to_cut([surroundings[file]]):
                rim.cut(coverer)
            yield file, surroundings[file]
            rims.release(surroundings[file])
