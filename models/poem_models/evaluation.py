"""Scoring anything that runs a network on a data set. Needs no PyTorch."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from poem_models import data
from poem_models.data.scans import naming
from poem_models.data.surveys import find_survey
from poem_models.scene_evaluation import evaluate_scenes
from poem_runtime import confusion, metrics
from poem_runtime.errors import PoemError
from poem_runtime.execution.answers import NO_LABEL, judge
from poem_runtime.execution.predict import Prediction, Predictor
from poem_runtime.format.description import Description
from poem_runtime.preparation import rotations
from poem_runtime.preparation.pipeline import prepare
from poem_runtime.preparation.preprocess import to_frame
from poem_runtime.preparation.tables import table_of

if TYPE_CHECKING:
    from poem_runtime.execution.model import Model

CLOUDS_AT_ONCE = 8

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Runnable:
    predictor: Predictor
    takes_category: bool
    described: bool = True  # otherwise nothing says how the network's clouds stood

    @property
    def description(self) -> Description:
        return self.predictor.description

    @classmethod
    def of_model(cls, model: "Model") -> "Runnable":
        return cls(model.predictor, model.manifest.takes_category, model.description is not None)

    @classmethod
    def of_module(cls, module: Any) -> "Runnable":
        """A built-in PyTorch network, in the mode that it is in."""
        import torch

        spec = module.spec

        def forward(clouds: np.ndarray, categories: list[int]) -> np.ndarray:
            inputs = [torch.from_numpy(clouds), torch.tensor(categories)]
            with torch.no_grad():
                logits = module(*inputs[: 2 if spec.categories else 1]).numpy()
            return logits.reshape(len(clouds), -1, logits.shape[-1])

        description = module.description or Description(task=spec.task)
        predictor = Predictor(forward, description, spec.channels, spec.task == "segment")
        return cls(predictor, bool(spec.categories), module.description is not None)

    def at(self, points: int | None) -> "Runnable":
        """The same network on another number of points."""
        steps = self.description.preprocessing
        if points is None or points == steps.points:
            return self
        description = replace(self.description, preprocessing=replace(steps, points=points))
        return replace(
            self, predictor=replace(self.predictor, description=description, compiled=None, compiled_scene=None)
        )


def evaluate(
    runnable: Runnable,
    path: PathLike,
    split: str | None = None,
    *,
    rotate: str = "none",
    seed: int = 0,
    points: int | None = None,
    up: str | None = None,
    columns: int | str | None = None,
) -> dict[str, Any]:
    """Score what `predict` answers for each cloud, and in segmentation for every point of it.

    Gives `accuracy`, `count` and the share that is `unknown`, with `class_accuracy` for a classifier, or
    `instance_miou` and `class_miou`, and each class's scores. An unknown cloud is scored by its best label.
    A scene model on labelled scans gives `miou` in place of `class_miou`, and the scores of each of the `scans`.
    """
    runnable = runnable.at(points)
    if runnable.description.scene and Path(path).exists():
        with data.reading(path):
            if survey := find_survey(Path(path), columns):
                if rotate != "none":
                    raise PoemError("scenes are scored as they stand, with no rotation")
                return evaluate_scenes(runnable.predictor, survey, split, up)
    scans = scans_for(runnable, path, split, columns)
    steps = runnable.description.preprocessing
    turns = rotations.random_rotations(len(scans), rotate, np.random.default_rng(abs(seed)), steps.up)
    if runnable.predictor.per_point:
        found = _segment(runnable, scans, path, up, None if rotate == "none" else turns)
        predicted, truth, unknown = zip(*((labels, parts, one.unknown) for one, labels, parts in found), strict=True)
        scores = metrics.score(predicted, scans.labels, truth, scans.description)
        answers, truths = np.concatenate(predicted), np.concatenate(truth)
    else:
        with data.reading(path):
            clouds = scans.prepared(steps, up, runnable.predictor.width)
        if rotate != "none":
            clouds = replace(clouds, points=rotations.turn(clouds.points, turns, steps.channels))
        (answers, unknown), truths = _classify(runnable, clouds), scans.labels
        scores = metrics.score(answers, truths, None, scans.description)
    facts = {"count": len(scans), "split": scans.name, "points": steps.points, "rotate": rotate}
    names = scans.description.labels
    by_class = confusion.by_class(confusion.tally(answers, truths, len(names)), names)
    return {**scores, "unknown": float(np.mean(unknown)), **facts, **by_class}


def scans_for(
    runnable: Runnable, path: PathLike, split: str | None = None, columns: int | str | None = None
) -> data.Scans:
    """A split with the model's channels and its numbering of the labels."""
    model = runnable.description
    task = "segment" if runnable.predictor.per_point else "classify"
    scans = data.open_scans(path, split, task, model.preprocessing, columns)
    found = scans.description
    scans = scans if runnable.described else replace(scans, up=None)
    # A model with no names goes by position, unless the data's names are numbers themselves.
    names = model.labels
    if not _has_names(names):
        if not all(name.isdecimal() and len(name) < 6 for name in found.labels):
            return scans
        names = names or tuple(map(str, range(1 + max(map(int, found.labels)))))
        model = replace(found, labels=names) if not model.labels else model
    if task == "classify":
        return replace(scans, labels=_renumber(scans.labels, found.labels, names, path), description=model)

    def renumbered(recorded: data.scans.Recorded) -> data.scans.Recorded:
        def read() -> tuple[Any, np.ndarray]:
            cloud, parts = recorded.read()
            return cloud, _renumber(np.asarray(parts, np.int64), found.labels, names, path)

        return recorded._replace(read=read, state=None)

    if model.categories:
        scans = replace(scans, labels=_renumber(scans.labels, found.categories, model.categories, path))
    return replace(scans, clouds=[renumbered(recorded) for recorded in scans.clouds], description=model)


def _classify(runnable: Runnable, clouds: data.Split) -> tuple[np.ndarray, Any]:
    """Each cloud's class, and whether it is unknown. Batches of prepared clouds are quicker than `predict`."""
    predictor, description = runnable.predictor, runnable.description
    outputs = []
    for first in range(0, len(clouds), CLOUDS_AT_ONCE):
        batch = to_frame(clouds.points[first : first + CLOUDS_AT_ONCE], description.preprocessing)
        outputs.append(predictor.forward(batch, [0] * len(batch)).reshape(len(batch), -1))
        _check_outputs(predictor, outputs[-1], clouds.description)
    classes, confidences = judge(
        np.concatenate(outputs), predictor.answer, description.calibration.temperature, range(0)
    )
    too_few = np.asarray(clouds.counts) < description.preprocessing.points_needed
    return classes, too_few | ~(confidences >= description.calibration.least_confidence)


def _segment(
    runnable: Runnable, scans: data.Scans, path: PathLike, up: str | None = None, turns: np.ndarray | None = None
) -> Iterator[tuple[Prediction, np.ndarray, np.ndarray]]:
    """For each cloud, its prediction, and the predicted and true labels of all but its missing returns."""
    predictor, steps = runnable.predictor, runnable.description.preprocessing
    # Parts are chosen within the data's categories where the model does not know its own.
    if scans.description.part_offsets != runnable.description.part_offsets:
        predictor = replace(predictor, description=replace(scans.description, preprocessing=steps), compiled=None)
    for position, recorded in enumerate(scans):
        with data.reading(path):
            cloud, parts = recorded.read()
            with naming(recorded):
                table, axis = table_of(cloud, steps, predictor.width), up or cloud.up or scans.up or steps.scan_up
                if turns is not None:
                    turn = rotations.upright(axis, steps.up) @ turns[position]
                    table, axis = rotations.turn(table, turn, steps.channels), steps.up
                category = int(scans.labels[position])
                prediction = predictor.predict_table(table, category, axis, cloud.organised, scans.raw)
        _check_outputs(predictor, prediction.logits, scans.description)
        labels = np.asarray(prediction.labels)
        yield prediction, labels[labels != NO_LABEL], np.asarray(parts, np.int64)[labels != NO_LABEL]


def _check_outputs(predictor: Predictor, outputs: np.ndarray, description: Description) -> None:
    if predictor.answer != "class" and max(outputs.shape[-1], 2) < len(description.labels):
        raise PoemError(f"the model has {outputs.shape[-1]} outputs, and the data {len(description.labels)} labels")


def _has_names(labels: Sequence[str]) -> bool:
    return list(labels) != [str(number) for number in range(len(labels))]


def _renumber(labels: np.ndarray, names: Sequence[str], known: Sequence[str], path: object) -> np.ndarray:
    """Labels are matched by name, so a data set may hold some of the model's classes, in any order.

    A number that is no class's name is a position, unless the model's own names are numbers.
    """

    def plain(name: str) -> str:
        return name.lstrip("0") if name.isdecimal() else name.casefold().replace(" ", "_")

    numbers = () if all(name.isdecimal() for name in known) else map(str, range(len(known)))
    positions = {plain(name): position for listed in (numbers, known) for position, name in enumerate(listed)}
    table = np.array([known.index(name) if name in known else positions.get(plain(name), -1) for name in names])
    if unknown := [names[label] for label in np.unique(labels) if table[label] < 0]:
        raise PoemError(f"{path}: the model was not trained on {', '.join(unknown[:5])}; see poem train --from")
    return table[labels]


def side_by_side(models: Sequence[tuple[str, Runnable]], path: PathLike, count: int) -> dict[str, Any]:
    """The true labels of a few clouds and each titled model's, as the report's `segmentation` entry."""
    first = models[0][1].description
    for title, runnable in models:
        other = runnable.description
        if other.task != "segment":
            raise PoemError(f"{title} is not a segmentation model")
        if (other.labels, other.preprocessing.normalisation) != (first.labels, first.preprocessing.normalisation):
            raise PoemError(f"{title} and {models[0][0]} differ in their labels or normalisation")
    splits = [scans_for(runnable, path) for _, runnable in models]
    description, steps = splits[0].description, replace(first.preprocessing, up="z")
    candidates = np.unique(splits[0].labels, return_index=True)[1] if first.categories else np.arange(len(splits[0]))
    chosen = candidates[np.unique(np.linspace(0, len(candidates), count, endpoint=False).astype(int))]
    clouds = []
    for position in chosen:
        one = np.array([position])
        cloud, parts = splits[0].clouds[position].read()
        shown, rows, _ = prepare(cloud.points, replace(steps, channels=(), scales=(), frame="none"), splits[0].up)
        views = [{"title": "Ground truth", "miou": None, "labels": np.asarray(parts, int)[rows].tolist()}]
        for (title, runnable), scans in zip(models, splits, strict=True):
            prediction, predicted, truth = next(_segment(runnable, scans.select(one), path))
            miou = metrics.score([predicted], scans.labels[one], [truth], description)["instance_miou"]
            views.append({"title": title, "miou": miou, "labels": np.asarray(prediction.labels)[rows].tolist()})
        clouds.append({"points": shown[: len(rows)].astype(float).round(4).tolist(), "views": views})
    return {"labels": list(description.labels), "up": steps.up, "clouds": clouds}
