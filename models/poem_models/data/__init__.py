"""Data sets: `load` finds the layout at a path and returns one split, resampled and normalised."""

import os
from dataclasses import replace
from pathlib import Path

from poem_models.data import npz
from poem_models.data.shapes import SHAPES
from poem_models.data.source import Source
from poem_models.data.split import Split, held_out
from poem_runtime.description import TASKS, Preprocessing, require_choice
from poem_runtime.errors import PoemError

__all__ = ["Split", "load"]

SPLITS = ("train", "val", "trainval", "test")
LAYOUTS = (npz.find,)


def load(
    path: str | os.PathLike[str],
    split: str | None = None,
    points: int = 1024,
    task: str = "classify",
    *,
    channels: tuple[str, ...] = (),
    normalisation: str = "unit-sphere",
) -> Split:
    """One split of the data set at `path`, or of the generated "shapes".

    Where a data set has no validation split, a fixed tenth of each training class is "val" and the rest is "train";
    "trainval" is both. With no split named, the result is the whole file that `path` names, or else the test split.
    """
    require_choice("task", task, TASKS)
    wanted = Preprocessing(points, normalisation, channels=tuple(channels))
    source = _find(path)
    result = _read(source, path, split, wanted)
    if not len(result):
        raise PoemError(f"{path}: the {split or 'test'} split has no clouds")
    description = result.description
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
        raise PoemError(f"{path}: no such file or folder")
    for find in LAYOUTS:
        if source := find(Path(path)):
            return source
    raise PoemError(f"{path}: not a data set; expected an .npz or .h5 file, or a folder of clouds for each class")


def _read(source: Source, path: str | os.PathLike[str], split: str | None, wanted: Preprocessing) -> Split:
    def stored(name: str) -> Split:
        if name not in source.splits:
            raise PoemError(f"{path}: the data set has no {name} split, only {', '.join(source.splits)}")
        return source.read(name, wanted)

    if split is None:
        return stored(source.named_split or "test")
    require_choice("split", split, SPLITS)
    if split == "test":
        return stored("test")
    if "val" in source.splits:
        return stored("train").joined(stored("val")) if split == "trainval" else stored(split)
    training = stored("train")
    if split == "trainval":
        return training
    return training.select(held_out(training.labels) == (split == "val"))
