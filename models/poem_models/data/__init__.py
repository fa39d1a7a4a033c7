"""Data sets: `load` finds the layout at a path and returns one split, prepared as `predict` prepares a scan."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from poem_models.data import folders, hdf5, npz, shapenet, sydney
from poem_models.data.scales import channel_scales
from poem_models.data.scans import Scans
from poem_models.data.shapes import SHAPES
from poem_models.data.source import Source
from poem_models.data.split import Split, held_out
from poem_runtime.errors import PoemError
from poem_runtime.format.description import TASKS, Preprocessing, require_choice

__all__ = ["Scans", "Split", "load", "open_scans", "reading"]

SPLITS = ("train", "val", "trainval", "test")
LAYOUTS = (npz.find, hdf5.find, shapenet.find, sydney.find)


def load(
    path: str | os.PathLike[str],
    split: str | None = None,
    points: int = 1024,
    task: str = "classify",
    *,
    channels: Sequence[str] | None = None,
    normalisation: str = "unit-sphere",
    up: str | None = None,
    scales: Sequence[float] | None = None,
    columns: int | str | None = None,
) -> Split:
    """One split of the data set at `path`, or of the generated "shapes", turned so that z is up.

    Where a data set has no validation split, a fixed tenth of each training class is "val" and the rest is "train";
    "trainval" is both. With no split named, the result is the whole file that `path` names, or else the test split,
    or everything in a data set that is not divided. `up` states the data's upright axis, and the model then expects
    its scans to stand so too. The channels' `scales` are by default found from the training clouds.
    """
    steps = Preprocessing(points, normalisation, channels=tuple(channels or ()), scan_up=up or "z")
    with reading(path):
        source = _find(path, columns)
        steps = replace(steps, channels=source.channels) if channels is None else steps
        scans = _for_task(_read(source, split, steps), task)
        if scales is None and steps.channels:
            can_train = "train" in source.splits or "all" in source.splits
            scales = channel_scales(_read(source, "trainval", steps) if can_train else scans, steps)
        return scans.prepared(replace(steps, scales=tuple(scales or ())), up)


def open_scans(
    path: str | os.PathLike[str], split: str | None, task: str, steps: Preprocessing, columns: int | str | None = None
) -> Scans:
    """The split that `load` would choose, with the channels of `steps`, but neither read nor prepared yet."""
    with reading(path):
        return _for_task(_read(_find(path, columns), split, steps), task)


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Whatever goes wrong inside is reported as a fault of the data set."""
    try:
        yield
    except PoemError as error:
        raise error if str(error).startswith(str(Path(path))) else PoemError(f"{path}: {error}") from None
    except MemoryError as error:
        raise PoemError(f"{path}: there is not enough memory to load it") from error
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise PoemError(f"{path}: cannot read the data set ({' '.join(str(error).split())[:160]})") from error


def _for_task(scans: Scans, task: str) -> Scans:
    require_choice("task", task, TASKS)
    description = scans.description
    if not len(scans):
        raise PoemError(f"the {scans.name} split has no clouds")
    if task == description.task:
        return scans
    if not description.categories:
        missing = "label for each point" if task == "segment" else "class for each cloud"
        raise PoemError(f"the data set has no {missing}, which the task {task!r} needs")
    whole_objects = replace(description, task=task, labels=description.categories, categories=(), part_offsets=())
    return replace(scans, description=whole_objects)


def _find(path: str | os.PathLike[str], columns: int | str | None) -> Source:
    if path == "shapes":
        return SHAPES
    if not Path(path).exists():
        raise PoemError("no such file or folder")
    for find in (*LAYOUTS, partial(folders.find, columns=columns)):
        if source := find(Path(path)):
            return source
    raise PoemError("not a data set; expected an .npz or .h5 file, or a folder of clouds for each class")


def _read(source: Source, split: str | None, wanted: Preprocessing) -> Scans:
    def stored(name: str) -> Scans:
        if name not in source.splits:
            raise PoemError(f"the data set has no {name} split, only {', '.join(source.splits)}")
        return source.read(name, wanted)

    if split is None:
        name = source.named_split or (source.splits[0] if source.splits == ("all",) else "test")
        return replace(stored(name), name=name)
    require_choice("split", split, SPLITS)
    if split == "test" or (split != "trainval" and "val" in source.splits):
        return replace(stored(split), name=split)
    training = replace(stored("all" if "all" in source.splits else "train"), name=split)
    if split == "trainval":
        return training.joined(stored("val")) if "val" in source.splits else training
    return training.select(held_out(training.labels) == (split == "val"))
