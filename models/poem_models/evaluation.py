"""Scoring anything that runs a network on a data set. Needs no PyTorch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from poem_models import data
from poem_runtime import metrics
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Description
from poem_runtime.preparation import rotations
from poem_runtime.preparation.preprocess import to_frame

if TYPE_CHECKING:
    from poem_runtime.execution.model import Model

CLOUDS_AT_ONCE = 8


@dataclass(frozen=True)
class Runnable:
    """`forward` takes (clouds, points, channels) and categories or None, and gives (clouds, rows, outputs)."""

    forward: Callable[[np.ndarray, np.ndarray | None], np.ndarray]
    description: Description
    takes_category: bool

    @classmethod
    def of_model(cls, model: "Model") -> "Runnable":
        manifest = model.manifest
        task = "classify" if manifest.output_rows == 1 else "segment"
        description = manifest.description or Description(task=task)
        steps = replace(description.preprocessing, points=manifest.usual_points)
        return cls(model.run, replace(description, preprocessing=steps), manifest.takes_category)


def evaluate(
    runnable: Runnable,
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    rotate: str = "none",
    seed: int = 0,
    points: int | None = None,
    up: str | None = None,
) -> dict[str, Any]:
    """`accuracy` and `count`, with `class_accuracy` for a classifier, or `instance_miou` and `class_miou`."""
    clouds = load_for(runnable, path, split, points, up)
    steps = clouds.description.preprocessing
    turned = rotations.rotate(clouds.points, rotate, np.random.default_rng(abs(seed)), steps)
    predicted = predict_split(runnable, replace(clouds, points=turned))
    scores = metrics.score(predicted, clouds.labels, clouds.parts, clouds.description)
    return {**scores, "count": len(clouds), "split": clouds.name, "points": steps.points, "rotate": rotate}


def load_for(
    runnable: Runnable,
    path: str | os.PathLike[str],
    split: str | None = None,
    points: int | None = None,
    up: str | None = None,
) -> data.Split:
    """A split as the model needs it: with its channels, its upright axis and its numbering of the labels."""
    model = runnable.description
    steps = replace(model.preprocessing, points=model.preprocessing.points if points is None else points)
    clouds = data.load(
        path, split, steps.points, model.task, channels=steps.channels, normalisation=steps.normalisation, up=up
    )
    found = clouds.description
    if not _has_names(model.labels):
        unturned = replace(steps, up=found.preprocessing.up)
        return replace(clouds, description=replace(found, preprocessing=unturned))
    upright = rotations.upright(found.preprocessing.up, steps.up)
    clouds = replace(clouds, points=rotations.turn(clouds.points, upright, steps.channels))
    if clouds.parts is None:
        clouds = replace(clouds, labels=_renumber(clouds.labels, found.labels, model.labels, path))
    else:
        clouds = replace(clouds, parts=_renumber(clouds.parts, found.labels, model.labels, path))
    if model.categories:
        clouds = replace(clouds, labels=_renumber(clouds.labels, found.categories, model.categories, path))
    return replace(clouds, description=replace(model, preprocessing=steps))


def predict_split(runnable: Runnable, clouds: data.Split) -> np.ndarray:
    """A label for each cloud, or for each point."""
    description = clouds.description
    answers = []
    for first in range(0, len(clouds), CLOUDS_AT_ONCE):
        batch = clouds.select(slice(first, first + CLOUDS_AT_ONCE))
        inputs = to_frame(batch.points, description.preprocessing)
        logits = runnable.forward(inputs, batch.labels if runnable.takes_category else None)
        if logits.shape[-1] < len(description.labels):
            raise PoemError(f"the model has {logits.shape[-1]} outputs, and the data {len(description.labels)} labels")
        if batch.parts is None:
            answers.append(logits[:, 0].argmax(-1))
        else:
            answers.append(metrics.choose_parts(logits, batch.labels, description.part_offsets))
    return np.concatenate(answers)


def _has_names(labels: Sequence[str]) -> bool:
    return list(labels) != [str(number) for number in range(len(labels))]


def _renumber(labels: np.ndarray, names: Sequence[str], known: Sequence[str], path: object) -> np.ndarray:
    """Labels are matched by name, so a data set may hold some of the model's classes, in any order."""
    if not _has_names(names) and len(names) <= len(known) and not set(names) <= set(known):
        return labels

    def plain(name: str) -> str:
        return name.casefold().replace(" ", "_")

    positions = {plain(name): position for position, name in enumerate(known)}
    table = np.array([known.index(name) if name in known else positions.get(plain(name), -1) for name in names])
    if unknown := [names[label] for label in np.unique(labels) if table[label] < 0]:
        raise PoemError(f"{path}: the model was not trained on {', '.join(unknown[:5])}; see poem train --from")
    return table[labels]


def side_by_side(models: Sequence[tuple[str, Runnable]], path: str | os.PathLike[str], count: int) -> dict[str, Any]:
    """The true labels of a few clouds and each titled model's, as the report's `segmentation` entry."""
    first = models[0][1].description
    for title, runnable in models:
        other = runnable.description
        if other.task != "segment":
            raise PoemError(f"{title} is not a segmentation model")
        if (other.labels, other.preprocessing.normalisation) != (first.labels, first.preprocessing.normalisation):
            raise PoemError(f"{title} and {models[0][0]} differ in their labels or normalisation")
    splits = [load_for(runnable, path, points=first.preprocessing.points) for _, runnable in models]
    candidates = np.unique(splits[0].labels, return_index=True)[1] if first.categories else np.arange(len(splits[0]))
    chosen = candidates[np.unique(np.linspace(0, len(candidates), count, endpoint=False).astype(int))]
    clouds = []
    for position in chosen:
        shown = splits[0].select(slice(position, position + 1))
        views = [{"title": "Ground truth", "miou": None, "labels": np.ravel(np.asarray(shown.parts)).tolist()}]
        for (title, runnable), split in zip(models, splits, strict=True):
            predicted = predict_split(runnable, split.select(slice(position, position + 1)))
            miou = metrics.score(predicted, shown.labels, shown.parts, shown.description)["instance_miou"]
            views.append({"title": title, "miou": miou, "labels": predicted[0].tolist()})
        clouds.append({"points": shown.points[0, :, :3].astype(float).round(4).tolist(), "views": views})
    description = splits[0].description
    return {"labels": list(description.labels), "up": description.preprocessing.up, "clouds": clouds}
