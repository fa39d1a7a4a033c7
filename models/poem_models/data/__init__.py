"""Data sets: `load` finds the layout at a path and returns one split, resampled and normalised."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from poem_models.data import folders, hdf5, npz, shapenet, sydney
from poem_models.data.shapes import SHAPES
from poem_models.data.source import Source
from poem_models.data.split import Split, held_out
from poem_runtime.errors import PoemError
from poem_runtime.format.description import TASKS, Preprocessing, require_choice

__all__ = ["Split", "load"]

SPLITS = ("train", "val", "trainval", "test")
LAYOUTS = (npz.find, hdf5.find, shapenet.find, sydney.find, folders.find)


def load(
    path: str | os.PathLike[str],
    split: str | None = None,
    points: int = 1024,
    task: str = "classify",
    *,
    channels: Sequence[str] | None = None,
    normalisation: str = "unit-sphere",
    up: str | None = None,
) -> Split:
    """One split of the data set at `path`, or of the generated "shapes".

    Where a data set has no validation split, a fixed tenth of each training class is "val" and the rest is "train";
    "trainval" is both. With no split named, the result is the whole file that `path` names, or else the test split,
    or everything in a data set that is not divided. `up` states the data's upright axis; nothing is turned.
    """
    require_choice("task", task, TASKS)
    wanted = Preprocessing(points, normalisation, channels=tuple(channels or ()))
    try:
        source = _find(path)
        result = _read(source, split, replace(wanted, channels=source.channels) if channels is None else wanted)
    except PoemError as error:
        raise error if str(error).startswith(str(Path(path))) else PoemError(f"{path}: {error}") from None
    except MemoryError as error:
        raise PoemError(f"{path}: there is not enough memory to load it") from error
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise PoemError(f"{path}: cannot read the data set ({' '.join(str(error).split())[:160]})") from error
    if not len(result):
        raise PoemError(f"{path}: the {result.name} split has no clouds")
    description = result.description
    if up is not None:
        description = replace(description, preprocessing=replace(description.preprocessing, up=up))
        result = replace(result, description=description)
    if task == description.task:
        return result
    if not description.categories:
        missing = "label for each point" if task == "segment" else "class for each cloud"
        raise PoemError(f"{path}: the data set has no {missing}, which the task {task!r} needs")
    whole_objects = replace(description, task=task, labels=description.categories, categories=(), part_offsets=())
    return replace(result, parts=None, description=whole_objects)


def _find(path: str | os.PathLike[str]) -> Source:
    if path == "shapes":
        return SHAPES
    if not Path(path).exists():
        raise PoemError("no such file or folder")
    for find in LAYOUTS:
        if source := find(Path(path)):
            return source
    raise PoemError("not a data set; expected an .npz or .h5 file, or a folder of clouds for each class")


def _read(source: Source, split: str | None, wanted: Preprocessing) -> Split:
    def stored(name: str) -> Split:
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
