"""What the writers take."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from poem_runtime.clouds.cloud import Cloud
from poem_runtime.errors import PoemError
from poem_runtime.execution.answers import NO_LABEL
from poem_runtime.execution.objects import Object
from poem_runtime.progress import shown
from poem_runtime.results import label_colors

Block = TypeVar("Block")

# The colours that maps give these classes.
USUAL_COLORS = {
    "ground": (196, 170, 128),
    "terrain": (178, 196, 122),
    "low vegetation": (160, 208, 112),
    "medium vegetation": (100, 176, 84),
    "high vegetation": (48, 132, 68),
    "vegetation": (58, 144, 72),
    "trunk": (118, 80, 44),
    "fence": (240, 140, 50),
    "building": (208, 78, 62),
    "water": (72, 140, 216),
    "road": (150, 150, 162),
    "sidewalk": (200, 184, 212),
    "car": (40, 104, 224),
    "person": (240, 48, 168),
    "unclassified": (236, 200, 64),
    "other": (236, 200, 64),
}


@dataclass(frozen=True, eq=False)
class LabelledScan:
    read: Callable[[], Iterable[Cloud]]  # the blocks, anew at each call
    points: int  # in all of them
    labels: np.ndarray  # for each row of the file; NO_LABEL for those that have none
    names: Sequence[str]
    codes: Sequence[int] | None = None  # each label's class code, for a scene model. Otherwise it is the label
    file: Path | None = None
    up: str = "z"
    members: np.ndarray | None = None  # for each row, its position among `objects`, or -1
    objects: Sequence[Object] = ()
    title: str | None = None  # of a progress bar

    def blocks(self) -> Iterator[tuple[Cloud, np.ndarray | slice]]:
        """Each block, and the rows of its points."""
        first = 0
        for block in self.watched(self.read(), lambda block: block.rows):
            rows = slice(first, first + block.rows)
            if rows.stop > len(self.labels):
                break
            yield block, rows if block.kept is None else first + np.flatnonzero(block.kept)
            first = rows.stop
        self.check_rows(first)

    def watched(self, blocks: Iterable[Block], size: Callable[[Block], int]) -> Iterator[Block]:
        return shown(blocks, self.title and f"writing {self.title}", len(self.labels), "points", size)

    def check_rows(self, rows: int) -> None:
        if rows != len(self.labels):
            raise PoemError(f"{self.file} changed while it was being labelled")

    @cached_property
    def code_table(self) -> np.ndarray:
        """Indexed by a label, or by NO_LABEL."""
        count = max(len(self.names), int(self.labels.max()) + 1)
        return np.array([*(self.codes or range(count)), NO_LABEL], np.int32)

    @cached_property
    def color_table(self) -> np.ndarray:
        """Bytes of red, green and blue, indexed likewise."""
        colors = label_colors(np.append(np.arange(len(self.code_table) - 1), NO_LABEL))
        for label, name in enumerate(self.names if self.codes else ()):
            colors[label] = USUAL_COLORS.get(name.lower().replace("_", " "), colors[label])
        return colors
