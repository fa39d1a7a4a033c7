"""Labels for a scan of any size, with the preprocessing that the network was trained with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from poem_runtime.clouds.cloud import Cloud, from_table
from poem_runtime.errors import PoemError
from poem_runtime.execution.answers import NO_LABEL, judge, parts_of
from poem_runtime.execution.nearest import nearest_sample
from poem_runtime.format.description import Description
from poem_runtime.preparation.pipeline import prepare, upright_values
from poem_runtime.preparation.tables import surface_of, table_of

__all__ = ["NO_LABEL", "Prediction", "Predictor"]


@dataclass(eq=False, slots=True)
class Prediction:
    """A classifier gives `label` and `index`; segmentation gives `labels`."""

    logits: np.ndarray  # (classes,), or for segmentation a row for each row of `inputs`
    inputs: np.ndarray  # what the network saw: float32 (points, channels)
    dropped: int  # missing returns: non-finite points, and (0, 0, 0) where it stands for one
    confidence: float  # the label's calibrated probability; for segmentation, the mean over the points seen
    unknown: bool  # the cloud has too few points, or the confidence is too low
    label: str | None = None  # the best class's name, or its number as text if the model has no names
    index: int | None = None
    labels: np.ndarray | None = None  # for each point of the cloud or array; NO_LABEL for a missing return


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

    def predict(self, cloud: Any, category: int = 0, up: str | None = None) -> Prediction:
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

    def predict_table(self, table: np.ndarray, category: int, up: str | None, organised: bool, raw: bool) -> Prediction:
        """The arguments are those of `pipeline.prepare`."""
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
        return table_of(from_table(array), self.description.preprocessing, width), True
