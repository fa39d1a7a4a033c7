"""Data sets with a file for each cloud: reading them, and caching the result until a file changes."""

import contextlib
import hashlib
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from poem_models.data.source import Source, assemble, check_size
from poem_models.data.split import Split
from poem_runtime.clouds import Cloud, read_cloud
from poem_runtime.errors import PoemError
from poem_runtime.files import cache_folder, replacing
from poem_runtime.format.description import Description, Preprocessing
from poem_runtime.preparation.preprocess import prepare
from poem_runtime.preparation.sampling import draw, features, real_returns

CACHE_VERSION = 1  # raise this when the readers or the preprocessing give other numbers

# A class or category, and the files of one cloud.
Item = tuple[int, tuple[Path, ...]]
Reader = Callable[[Item], tuple[Cloud, np.ndarray | None]]


def read_plain(item: Item) -> tuple[Cloud, None]:
    return read_cloud(item[1][0]), None


def from_files(root: Path, items: dict[str, list[Item]], description: Description, reader: Reader) -> Source:
    def read(split: str, wanted: Preprocessing) -> Split:
        check_size(len(items[split]), wanted.points)
        cache = cache_folder("data") / f"{_digest((root.resolve(), split, wanted))}.npz"
        stamp = _digest((CACHE_VERSION, description, [_state(item, root) for item in items[split]]))
        arrays = _recall(cache, stamp)
        if arrays is None:
            arrays = _preprocess(items[split], reader, description, wanted)
            # A cache that cannot be written only costs time.
            with contextlib.suppress(PoemError, OSError), replacing(cache) as temporary:
                np.savez(temporary, stamp=stamp, **arrays)  # type: ignore[arg-type]
        labels = np.array([label for label, _ in items[split]])
        return assemble(arrays["points"], labels, arrays.get("parts"), description, wanted)

    return Source(tuple(split for split in items if items[split]), read)


def _preprocess(
    items: Sequence[Item], reader: Reader, description: Description, wanted: Preprocessing
) -> dict[str, np.ndarray]:
    arrays = {"points": np.empty((len(items), wanted.points, wanted.width), np.float32)}
    if description.task == "segment":
        arrays["parts"] = np.empty((len(items), wanted.points), np.int16)
    for position, item in enumerate(_with_progress(items)):
        cloud, parts = reader(item)
        try:
            sample, rows = draw(cloud, wanted.points, real_returns(cloud))
            arrays["points"][position] = prepare(features(sample, wanted), wanted, cloud.up)
        except PoemError as error:
            raise PoemError(f"{item[1][0]}: {error}") from error
        if parts is not None:
            arrays["parts"][position] = parts[rows]
    return arrays


def _with_progress(items: Sequence[Item]) -> Sequence[Item]:
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        return items
    return tqdm(items, desc="reading clouds", delay=2, leave=False, disable=None)


def _state(item: Item, root: Path) -> tuple:
    """The change time catches a copy that keeps its source's size and modification time."""
    label, files = item
    states = [(os.path.relpath(file, root), file.stat()) for file in files]
    return label, [(name, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states]


def _recall(cache: Path, stamp: str) -> dict[str, np.ndarray] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cache) as arrays:
        if arrays["stamp"] == stamp:
            return {name: arrays[name] for name in arrays if name != "stamp"}
    return None


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
