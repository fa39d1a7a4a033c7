"""Data sets with a file for each cloud."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from poem_models.data.scans import Recorded, Scans
from poem_models.data.source import Source, stated_up
from poem_runtime.clouds import Cloud, read_cloud
from poem_runtime.format.description import Description, Preprocessing

MESH_SUFFIXES = (".off", ".obj", ".stl", ".gltf", ".glb")

# A class or category, and the files of one cloud.
Item = tuple[int, tuple[Path, ...]]
Reader = Callable[[Item], tuple[Cloud, np.ndarray | None]]


def read_plain(item: Item, columns: int | str | None = None) -> tuple[Cloud, None]:
    return read_cloud(item[1][0], columns), None


def from_files(
    root: Path, items: dict[str, list[Item]], description: Description, reader: Reader, settings: tuple = ()
) -> Source:
    """`settings` are whatever else decides what `reader` gives."""
    up = stated_up(description)
    # The benchmarks that state an axis are all CAD models, and so are meshes.
    meshes = all(files[0].suffix.lower() in MESH_SUFFIXES for split in items.values() for _, files in split)
    scanned = up is None and not meshes

    def read(split: str, wanted: Preprocessing) -> Scans:
        state = root.resolve(), settings
        clouds = [Recorded(str(item[1][0]), partial(reader, item), (state, _state(item))) for item in items[split]]
        labels = np.array([label for label, _ in items[split]], np.int64)
        return Scans(clouds, labels, description, up, scanned, raw=True)

    return Source(tuple(split for split in items if items[split]), read)


def _state(item: Item) -> tuple:
    """The change time catches a copy that keeps its source's size and modification time."""
    label, files = item
    states = [(str(file), file.stat()) for file in files]
    return label, [(name, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states]
