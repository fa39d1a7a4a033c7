"""Labelled scans in a temporary file, cut into pieces so that a crop reads only what it needs.

A piece holds the points that one block of a scan has in one square of the map or, in a sensor's frame, in one sector
around the sensor. Only the pieces' places and their counts of each code stay in memory.
"""

import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from poem_models.data.surveys import LabelledScan
from poem_runtime.clouds import Cloud
from poem_runtime.errors import PoemError
from poem_runtime.format.description import LARGEST_CODE, Preprocessing, Scene
from poem_runtime.preparation.pipeline import upright_values
from poem_runtime.preparation.tables import table_of

SECTORS = 120
# Once the file is this large, a scan of one block is read again when it is wanted: a data set of sweeps has thousands.
_COPIED_BYTES = 1 << 30

PIECE = np.dtype([("scan", "i4"), ("x", "i4"), ("y", "i4"), ("points", "i4"), ("first", "i8")])
TALLY = np.dtype([("piece", "i4"), ("code", "i4"), ("points", "i4")])


def values_of(block: Cloud, steps: Preprocessing, name: str, sensor: bool = False) -> np.ndarray:
    """Doubles (width, points) with z up, and the channels in their own units."""
    try:
        return upright_values(
            table_of(block, steps, scene=Scene((0,), grid=1, frame="sensor" if sensor else "map")), steps, block.up
        )
    except PoemError as error:
        raise PoemError(f"{name}: {error}") from None


class SceneStore:
    """`side` is a square's, or None in a sensor's frame. A row of points is x, y, z, the channels and the code."""

    def __init__(self, scans: Sequence[LabelledScan], steps: Preprocessing, side: float | None, progress: bool) -> None:
        self.scans, self.steps, self.side, self.width = scans, steps, side, steps.width + 1
        self.digest = 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._copied: list[int | None] = []  # each scan's first row in the file
        self._rows = 0
        pieces, tallies, count = [], [], 0
        for number, scan in enumerate(tqdm(scans, "reading", unit="scan", leave=False, disable=not progress)):
            for found, tally in self._add(scan):
                found["scan"] = number
                tally["piece"] += count
                count += len(found)
                pieces.append(found)
                tallies.append(tally)
        if not pieces:
            raise PoemError("the scans have no points")
        self.pieces, self.tallies = np.concatenate(pieces), np.concatenate(tallies)
        self._firsts = np.searchsorted(self.pieces["scan"], np.arange(len(scans) + 1))

    def pieces_of(self, scan: int) -> slice:
        return slice(*self._firsts[scan : scan + 2])

    def read(self, pieces: np.ndarray) -> np.ndarray:
        """The rows of some pieces of one scan."""
        scan, firsts, ends = pieces["scan"][0], pieces["first"], pieces["first"] + pieces["points"]
        breaks = np.flatnonzero(firsts[1:] != ends[:-1])
        runs = list(zip(firsts[np.append(0, breaks + 1)].tolist(), ends[np.append(breaks, -1)].tolist(), strict=True))
        if (copied := self._copied[scan]) is None:
            ((rows, _),) = self._sorted_blocks(self.scans[scan])
            return np.concatenate([rows[first:end] for first, end in runs])
        rows, done = np.empty((pieces["points"].sum(), self.width), np.float32), 0
        for first, end in runs:
            os.preadv(self._file.fileno(), [rows[done : done + end - first].data], 4 * self.width * (copied + first))
            done += end - first
        return rows

    def _add(self, scan: LabelledScan) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        start, blocks = self._rows, 0
        self._file.seek(4 * self.width * start)
        for rows, places in self._sorted_blocks(scan):
            firsts = np.flatnonzero(np.append(True, (places[:, 1:] != places[:, :-1]).any(0)))
            pieces = np.zeros(len(firsts), PIECE)
            pieces["x"], pieces["y"] = places[:, firsts]
            pieces["points"], pieces["first"] = np.diff(firsts, append=len(rows)), firsts + (self._rows - start)
            numbers = np.repeat(np.arange(len(pieces)), pieces["points"])
            pairs, counts = np.unique(numbers * (LARGEST_CODE + 2) + rows[:, -1].astype(int) + 1, return_counts=True)
            tally = np.zeros(len(pairs), TALLY)
            tally["piece"], tally["code"] = pairs // (LARGEST_CODE + 2), pairs % (LARGEST_CODE + 2) - 1
            tally["points"] = counts
            try:
                rows.tofile(self._file)
            except OSError as error:
                raise PoemError(f"no room for the scans in {tempfile.gettempdir()}; set TMPDIR ({error})") from error
            self._rows, blocks, self.digest = self._rows + len(rows), blocks + 1, zlib.crc32(rows.data, self.digest)
            yield pieces, tally
        read_again = blocks == 1 and 4 * self.width * start > _COPIED_BYTES
        self._copied.append(None if read_again else start)
        self._rows = start if read_again else self._rows

    def _sorted_blocks(self, scan: LabelledScan) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each block's rows in the order of their pieces, and each row's square or sector."""
        origin = None
        for block in scan.blocks():
            values, codes = values_of(block, self.steps, scan.name, self.side is None), block.classes
            assert codes is not None
            if self.side is None:
                returned = values[:3].any(0)
                values, codes = values[:, returned], codes[returned]
            if not len(codes):
                continue
            for channel in self.steps.channels:
                part = values[self.steps.columns(channel).start : self.steps.columns(channel).stop]
                gauged = self.side is None and channel == "intensity"
                part /= (abs(part).sum() / max(np.count_nonzero(part), 1) if gauged else self.steps.scale(channel)) or 1
            if self.side is None:
                sectors = np.floor(np.arctan2(values[1], values[0]) * (SECTORS / 2 / np.pi)) % SECTORS
                places = np.stack([sectors, 0 * sectors]).astype(np.int32)
            else:
                origin = np.median(values[:3], axis=1, keepdims=True).round() if origin is None else origin
                values[:3] -= origin
                places = np.floor(values[:2] / self.side).clip(-(2**30), 2**30).astype(np.int32)
            order = np.lexsort(places[::-1])
            yield np.vstack([values, codes]).T.astype(np.float32, order="C")[order], places[:, order]
