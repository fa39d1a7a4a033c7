"""One split's clouds as they were recorded, and the step that prepares them all for a network."""

import contextlib
import hashlib
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from poem_models.data.split import Split
from poem_runtime.clouds import Cloud
from poem_runtime.errors import PoemError
from poem_runtime.files import cache_folder, replacing
from poem_runtime.format.description import Description, Preprocessing
from poem_runtime.preparation.pipeline import prepare
from poem_runtime.preparation.tables import surface_of, table_of

CACHE_VERSION = 2  # raise this when the readers or the pipeline give other numbers
MAX_SPLIT_POINTS = 1_000_000_000


class Recorded(NamedTuple):
    """One cloud, not yet read."""

    name: str  # for messages
    read: Callable[[], tuple[Cloud, np.ndarray | None]]  # the cloud, and for segmentation each point's label
    state: object = None  # changes whenever the cloud's files do; None if reading is too quick to cache


@dataclass(frozen=True)
class Scans:
    clouds: Sequence[Recorded]
    labels: np.ndarray  # as in `Split`
    description: Description
    up: str | None  # the upright axis, where the data set's layout states one
    scanned: bool = False
    raw: bool = False  # from files, whose channels are in a sensor's units
    name: str = ""

    def __len__(self) -> int:
        return len(self.clouds)

    def __iter__(self) -> Iterator[Recorded]:
        """With a progress bar, if that takes long."""
        try:
            from tqdm import tqdm
        except ModuleNotFoundError:
            return iter(self.clouds)
        return iter(tqdm(self.clouds, desc="reading clouds", delay=2, leave=False, disable=None))

    def select(self, chosen: np.ndarray) -> "Scans":
        clouds = [self.clouds[position] for position in np.arange(len(self))[chosen]]
        return replace(self, clouds=clouds, labels=self.labels[chosen])

    def joined(self, other: "Scans") -> "Scans":
        return replace(self, clouds=[*self.clouds, *other.clouds], labels=np.concatenate([self.labels, other.labels]))

    def prepared(self, steps: Preprocessing, up: str | None = None, width: int | None = None) -> Split:
        """Every cloud as `predict(cloud, up=up)` gives it to the network, short of the canonical frame."""
        check_size(len(self), steps.points)
        settings = replace(steps, frame="none"), up, width or steps.width
        if any(cloud.state is None for cloud in self.clouds):
            arrays = self._prepare(*settings)
        else:
            key = self.clouds[0].name, self.name, self.description.name, self.description.task, settings
            stamp = CACHE_VERSION, self.up, [cloud.state for cloud in self.clouds]
            arrays = _cached(key, stamp, lambda: self._prepare(*settings))
        parts = arrays["parts"].astype(np.int64) if "parts" in arrays else None
        description = replace(self.description, preprocessing=steps)
        return Split(arrays["points"], self.labels, parts, description, self.name, arrays["counts"], self.scanned)

    def _prepare(self, steps: Preprocessing, up: str | None, width: int) -> dict[str, np.ndarray]:
        arrays = {"points": np.empty((len(self), steps.points, width), np.float32), "counts": np.empty(len(self), int)}
        if self.description.task == "segment":
            arrays["parts"] = np.empty((len(self), steps.points), np.int32)
        for position, recorded in enumerate(self):
            cloud, parts = recorded.read()
            with naming(recorded):
                table = table_of(surface_of(cloud, steps.points), steps, width)
                found = prepare(table, steps, up or cloud.up or self.up, organised=cloud.organised, raw=self.raw)
            arrays["points"][position], arrays["counts"][position] = found.inputs, len(found.rows)
            if parts is not None and "parts" in arrays:
                arrays["parts"][position] = np.resize(parts[found.rows], steps.points)
        return arrays


@contextlib.contextmanager
def naming(recorded: Recorded) -> Iterator[None]:
    try:
        yield
    except PoemError as error:
        raise PoemError(f"{recorded.name}: {error}") from error


def check_size(clouds: int, points: int) -> None:
    if clouds * points > MAX_SPLIT_POINTS:
        raise PoemError(f"{clouds:,} clouds of {points:,} points pass the limit of {MAX_SPLIT_POINTS:,} points a split")


def _cached(key: object, state: object, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    cache, stamp = cache_folder("data") / f"{_digest(key)}.npz", _digest(state)
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cache) as stored:
        if stored["stamp"] == stamp:
            return {name: stored[name] for name in stored if name != "stamp"}
    arrays = compute()
    # A cache that cannot be written only costs time.
    with contextlib.suppress(PoemError, OSError), replacing(cache) as temporary:
        np.savez(temporary, stamp=stamp, **arrays)  # type: ignore[arg-type]
    return arrays


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
