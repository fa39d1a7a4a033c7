"""Points in a temporary file: in runs, each sorted by the square that a point lies in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from poem_runtime.clouds.cloud import ROWS_IN_CACHE
from poem_runtime.preparation.rules import FARTHEST_CELL

RUN_POINTS = 1 << 19
FEW_SQUARES = 1 << 16  # NumPy sorts 16-bit keys in linear time
SQUARES = np.dtype([("key", np.int64), ("end", np.int64)])  # a run's squares, and how many points lie up to each's end


def key_of(column: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Keys rise along a row of squares, and then from row to row. There is room for a square beyond the farthest."""
    return (row + FARTHEST_CELL + 1 << 32) + (column + FARTHEST_CELL + 1)


def square_of(key: np.ndarray) -> np.ndarray:
    """(2, keys): the columns and the rows."""
    return np.stack([key & 0xFFFFFFFF, key >> 32]) - (FARTHEST_CELL + 1)


@dataclass(frozen=True)
class _Run:
    start: int  # the bytes before its points, which its squares follow
    points: int
    squares: int


class Spill:
    def __init__(self, file: BinaryIO, record: np.dtype) -> None:
        self._file, self.record = file, record
        self._runs: list[_Run] = []
        self._buffer = np.empty(0, np.uint8)
        room = RUN_POINTS + ROWS_IN_CACHE
        self._waiting, self._places, self._count = np.empty(room, record), np.empty((2, room), np.int32), 0

    def add(self, fields: Mapping[str, np.ndarray], squares: Sequence[np.ndarray]) -> None:
        """At most ROWS_IN_CACHE points, with their columns and rows."""
        places = slice(self._count, self._count + len(squares[0]))
        for name, values in fields.items():
            self._waiting[name][places] = values
        self._places[0, places], self._places[1, places] = squares
        self._count = places.stop
        if self._count >= RUN_POINTS:
            self.end_run()

    def end_run(self) -> None:
        """The points of a square stay in their order."""
        if not self._count:
            return
        records, (columns, rows), self._count = opaque(self._waiting), self._places[:, : self._count], 0
        left, bottom = int(columns.min()), int(rows.min())
        width, height = int(columns.max()) - left + 1, int(rows.max()) - bottom + 1
        if width * height <= FEW_SQUARES:
            local = ((rows - bottom) * width + (columns - left)).astype(np.uint16)
            order, counts = np.argsort(local, kind="stable"), np.bincount(local)
            held = np.flatnonzero(counts)
            keys, ends = key_of(held % width + left, held // width + bottom), np.cumsum(counts[held])
        else:
            every = key_of(columns.astype(np.int64), rows.astype(np.int64))
            order = np.argsort(every, kind="stable")
            ends = np.append(np.flatnonzero(np.diff(every[order])) + 1, len(order))
            keys = every[order[ends - 1]]
        self._runs.append(_Run(self._file.seek(0, 2), len(order), len(keys)))
        for first in range(0, len(order), ROWS_IN_CACHE):
            self.append(records.take(order[first : first + ROWS_IN_CACHE]))
        self.append(np.rec.fromarrays([keys, ends], SQUARES))

    def append(self, array: np.ndarray) -> int:
        """Returns the bytes before it."""
        start = self._file.seek(0, 2)
        self._file.write(array.view(np.uint8).data)
        return start

    def census(self) -> tuple[np.ndarray, np.ndarray]:
        """The key of each square that has points, in order, and how many it has."""
        parts: list[tuple[np.ndarray, np.ndarray]] = []

        def merged() -> tuple[np.ndarray, np.ndarray]:
            keys, positions = np.unique(np.concatenate([keys for keys, _ in parts]), return_inverse=True)
            return keys, np.bincount(positions, np.concatenate([counts for _, counts in parts])).astype(np.int64)

        for _, squares in self._squares():
            parts.append((squares["key"], np.diff(squares["end"], prepend=0)))
            # Merging whenever the newcomers match the rest keeps both the time and the memory in proportion.
            if sum(len(keys) for keys, _ in parts) >= 2 * len(parts[0][0]):
                parts = [merged()]
        return merged()

    def stretches(self, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the squares from the first to before the last key of each row of `bounds` lie in each run.

        Gives the row that each stretch with any points belongs to, and the bytes before each of its bounds.
        """
        owners, offsets = [], []
        for run, squares in self._squares():
            keys = np.ascontiguousarray(squares["key"])
            near = np.flatnonzero((bounds[:, -1] > keys[0]) & (bounds[:, 0] <= keys[-1]))
            before = np.append(0, squares["end"])[np.searchsorted(keys, bounds[near])]
            held = before[:, -1] > before[:, 0]
            owners.append(near[held])
            offsets.append(run.start + before[held] * self.record.itemsize)
        return np.concatenate(owners), np.concatenate(offsets)

    def read(self, starts: np.ndarray, ends: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
        """The records between pairs of offsets, as one array that the next read overwrites."""
        size = int((ends - starts).sum())
        # New memory costs more than the reading does.
        if size > len(self._buffer):
            self._buffer = np.empty(2 * size, np.uint8)
        content = self._buffer[:size]
        view, filled = content.data, 0
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            self._file.seek(start)
            filled += self._file.readinto(view[filled : filled + end - start])  # type: ignore[attr-defined]
        return content.view(dtype or self.record)

    def _squares(self) -> Iterator[tuple[_Run, np.ndarray]]:
        for run in self._runs:
            start = np.array([run.start + run.points * self.record.itemsize])
            yield run, self.read(start, start + run.squares * SQUARES.itemsize, SQUARES).copy()


def opaque(records: np.ndarray) -> np.ndarray:
    """The same records as plain bytes, which NumPy copies many times faster than field by field."""
    return records.view(f"V{records.itemsize}")


def concatenated(blocks: list[np.ndarray]) -> np.ndarray:
    return blocks[0] if len(blocks) == 1 else np.concatenate([opaque(block) for block in blocks]).view(blocks[0].dtype)
