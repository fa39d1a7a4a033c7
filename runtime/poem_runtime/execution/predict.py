"""Labels for a scan of any size, with the preprocessing that the network was trained with."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from poem_runtime.clouds.cloud import Cloud, from_table
from poem_runtime.errors import PoemError
from poem_runtime.execution.answers import NO_LABEL, judge, parts_of
from poem_runtime.execution.nearest import nearest_sample
from poem_runtime.execution.objects import Object, objects_of
from poem_runtime.execution.scenes import Covered, Coverer, most_points
from poem_runtime.format.description import MAX_MODEL_POINTS, Description
from poem_runtime.preparation import scenes
from poem_runtime.preparation.pipeline import prepare, upright_values
from poem_runtime.preparation.rules import POINTS_JUDGED
from poem_runtime.preparation.tables import as_table, cloud_of, records_of, surface_of, table_of

__all__ = ["NO_LABEL", "Prediction", "Predictor"]


@dataclass(eq=False, slots=True)
class Prediction:
    """A classifier gives `label` and `index`; segmentation gives `labels`."""

    logits: np.ndarray  # (classes,), or for segmentation a row for each row of `inputs`
    inputs: np.ndarray  # what the network saw: float32 (points, channels). A scene model keeps neither
    dropped: int  # missing returns: non-finite points, and (0, 0, 0) where it stands for one
    confidence: float  # the label's calibrated probability; for segmentation, the mean over the points seen
    unknown: bool  # the cloud has too few points, or the confidence is too low
    label: str | None = None  # the best class's name, or its number as text if the model has no names
    index: int | None = None
    labels: np.ndarray | None = None  # for each point of the cloud or array; NO_LABEL for a missing return
    objects: list[Object] | None = None
    members: np.ndarray | None = None  # with `objects`: for each point, its object's position among them, or -1


# The logits, the inputs, the label or each row's, the rows dropped, the confidence, and whether it is unknown.
Outcome = tuple[np.ndarray, np.ndarray, Any, int, float, bool]
# Takes a table, a category, the up axis or None, whether the scan is organised, and whether its channels are raw.
Pipeline = Callable[[np.ndarray, int, str | None, bool, bool], Outcome]


@dataclass(frozen=True)
class Predictor:
    """Any network with its preprocessing. `forward` takes (clouds, points, width) and a category for each."""

    forward: Callable[[np.ndarray, list[int]], np.ndarray]
    description: Description
    width: int
    per_point: bool
    answer: str = "scores"
    channels_first: bool = False
    compiled: Pipeline | None = None  # the artifact's own kernels, which stand in for `interpret`
    compiled_scene: Callable[[np.ndarray, str | None, bool], tuple[Any, ...]] | None = None  # and for `_cover`
    max_points: int = MAX_MODEL_POINTS  # that `forward` takes
    arena_bytes: float = 0  # that it may need for each point

    def predict(self, cloud: Any, category: int = 0, up: str | None = None) -> Prediction:
        if self.description.scene:
            return self._scene_prediction(self.coverer.table(*self._scene_table(cloud, up)), cloud)
        if not isinstance(cloud, Cloud):
            table, raw = self._from_array(cloud)
            return self.predict_table(table, category, up, False, raw)
        steps = self.description.preprocessing
        surface = surface_of(cloud, steps.points)
        found = self.predict_table(
            table_of(surface, steps, self.width), category, up or cloud.up, cloud.organised, True
        )
        found.dropped += cloud.left_out
        if found.labels is not None and surface is not cloud:
            found.labels = found.labels[nearest_sample(cloud.points, surface.points)]
        return found

    def predict_blocks(self, blocks: Iterable[Cloud], up: str | None = None, **options: Any) -> Prediction:
        """A scene model's label for each row of a file that comes in blocks. The options are `Coverer.blocks`'s."""
        return self._scene_prediction(self.coverer.blocks(blocks, up, **options))

    def find_objects(self, cloud: Any, up: str | None = None, classifier: Predictor | None = None) -> Prediction:
        """`predict` with `objects`, which a `classifier` names from their points."""
        self.check_objects(classifier)
        table, up = self._scene_table(cloud, up)
        covered = self.coverer.table(table, up, objects=True)
        found = self._scene_prediction(covered, cloud)
        found.objects, found.members = objects_of(np.asarray(covered.boxes), self.description.labels), covered.members
        if classifier is None:
            return found
        steps, members = self.description.preprocessing, np.asarray(covered.members)
        if isinstance(cloud, Cloud):
            cloud = replace(cloud, points=cloud.in_metres)
        else:
            cloud = cloud_of(as_table(table, self.width), steps)
        rows = np.flatnonzero(members >= 0)
        groups = np.split(rows[np.argsort(members[rows])], np.cumsum([one.points for one in found.objects]))
        for number, (one, own) in enumerate(zip(found.objects, groups, strict=False)):
            named = classifier.predict(cloud.select(own), 0, up or steps.scan_up)
            answer: dict[str, Any] = {name: getattr(named, name) for name in ("label", "confidence", "unknown")}
            found.objects[number] = replace(one, scene_label=one.label, **answer)
        return found

    def check_objects(self, classifier: Predictor | None) -> None:
        scene = self.description.scene
        if not (scene and scene.countable):
            raise PoemError("objects need a scene model with countable classes, such as poemnet-driving")
        if not self.compiled_scene:
            raise PoemError("objects are found by the artifact's own kernel, so it must be compiled for this CPU")
        if classifier and classifier.per_point:
            raise PoemError("the model that names the objects must be a classifier")

    @cached_property
    def coverer(self) -> Coverer:
        scene, compiled = self.description.scene, self.compiled_scene
        if scene is None:
            raise PoemError("this is not a scene model")
        at_once = (lambda *arguments: Covered(*compiled(*arguments))) if compiled else self._cover
        most = most_points(scene, self.max_points)
        return Coverer(at_once, self.description.preprocessing, scene, self.width, most, self.arena_bytes)

    def _scene_table(self, cloud: Any, up: str | None) -> tuple[np.ndarray, str | None]:
        if not isinstance(cloud, Cloud):
            return self._from_array(cloud)[0], up
        if not len(cloud):
            raise PoemError("the cloud is empty")
        coverer = self.coverer
        return records_of(replace(cloud, kept=None), coverer.steps, coverer.scene, self.width), up or cloud.up

    def _scene_prediction(self, covered: Covered, cloud: Any = None) -> Prediction:
        logits, inputs = (np.empty((0, width), np.float32) for width in (len(self.description.labels), self.width))
        dropped = covered.dropped + (cloud.left_out if isinstance(cloud, Cloud) else 0)
        unknown = not covered.confidence >= self.description.calibration.least_confidence
        return Prediction(logits, inputs, dropped, covered.confidence, unknown, labels=covered.labels)

    def _cover(self, records: np.ndarray, up: str | None, objects: bool) -> Covered:
        """A scene model's pipeline in NumPy."""
        steps, scene = self.coverer.steps, self.coverer.scene
        values, usable = scenes.usable_values(as_table(records, self.width), steps, scene, up)
        if not (count := values.shape[1]):
            raise scenes.NothingUsable()
        best, confidence = np.empty(count, np.int32), 0.0
        if scene.frame == "blocks":
            for members in scenes.block_members(values[:2], scene.grid):
                *_, best[members], _, sureness, _ = self.interpret(values.T[members], 0, steps.up, False, True)
                confidence += sureness * len(members) / count
        else:
            outputs = self.forward(scenes.network_inputs(values, steps, scene)[None], [0])[0]
            best, confidences = judge(outputs, self.answer, self.description.calibration.temperature, range(0))
            confidence = float(confidences[:: -(-count // POINTS_JUDGED)].mean())
        labels = np.full(len(usable), NO_LABEL, np.int32)
        labels[usable] = best
        return Covered(labels, len(usable) - count, confidence)

    def predict_table(self, table: np.ndarray, category: int, up: str | None, organised: bool, raw: bool) -> Prediction:
        """The arguments are those of `pipeline.prepare`."""
        if self.description.scene:
            return self._scene_prediction(self.coverer.table(table, up))
        pipeline = self.compiled or self.interpret
        logits, inputs, labels, dropped, confidence, unknown = pipeline(table, category, up, organised, raw)
        if self.per_point:
            return Prediction(logits, inputs, dropped, confidence, unknown, labels=labels)
        names = self.description.labels
        name = names[labels] if 0 <= labels < len(names) else str(labels)
        return Prediction(logits, inputs, dropped, confidence, unknown, name, labels)

    def interpret(self, table: np.ndarray, category: int, up: str | None, organised: bool, raw: bool) -> Outcome:
        """The pipeline in NumPy, for a network that does not carry it or runs in another process."""
        description = self.description
        steps, calibration = description.preprocessing, description.calibration
        inputs, rows, usable = prepare(table, steps, up, organised=organised, raw=raw)
        logits = self.forward(inputs[None], [category])[0]
        logits = logits if self.per_point else logits.ravel()
        choices = parts_of(category, description.part_offsets if self.per_point else ())
        judged = logits[: len(rows)] if self.per_point else logits[None]
        best, confidences = judge(judged, self.answer, calibration.temperature, choices)
        confidence = float(confidences.mean())
        unknown = len(rows) < steps.points_needed or not confidence >= calibration.least_confidence
        labels = self._spread(best, table, rows, usable, up) if self.per_point else int(best[0])
        return logits, inputs, labels, len(table) - int(np.count_nonzero(usable)), confidence, unknown

    def _spread(
        self, best: np.ndarray, table: np.ndarray, rows: np.ndarray, usable: np.ndarray, up: str | None
    ) -> np.ndarray:
        """A point that the network saw keeps its own label; any other takes that of the nearest one it saw."""
        labels = np.full(len(table), NO_LABEL, np.int32)
        labels[rows] = best
        others = usable.copy()
        others[rows] = False
        if others.any():
            steps = replace(self.description.preprocessing, channels=(), scales=())
            points, samples = (upright_values(table[chosen, :3], steps, up).T for chosen in (others, rows))
            labels[others] = best[nearest_sample(points, samples)]
        return labels

    def _from_array(self, points: Any) -> tuple[np.ndarray, bool]:
        """The table, and whether its channels went through a reader's rules."""
        try:
            array = np.asarray(points)
        except (TypeError, ValueError) as error:
            raise PoemError(f"the points are not an array of numbers: {error}") from error
        width = self.width
        if array.ndim == 2 and self.channels_first and len(array) == width != array.shape[1]:
            array = array.T
        if array.dtype.kind not in "fiu" or array.ndim != 2 or array.shape[1] < 3:
            raise PoemError(f"expected a cloud or numbers of shape (points, 3), found {array.dtype} {array.shape}")
        if not len(array):
            raise PoemError("the cloud is empty")
        if width in (3, array.shape[1]):
            return array if width == array.shape[1] else array[:, :3], False
        return table_of(from_table(array), self.description.preprocessing, width, self.description.scene), True
