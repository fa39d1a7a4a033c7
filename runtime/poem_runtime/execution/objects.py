"""The objects of a sweep. The artifact's own kernel finds them: see `poem_kernels.pipeline.objects`."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

# `poem_model_object`
BOX = np.dtype(
    [
        ("centre", np.float64, 3),
        ("size", np.float64, 3),
        ("heading", np.float64),
        ("confidence", np.float64),
        ("label", np.int32),
        ("points", np.int32),
    ]
)


@dataclass(frozen=True)
class Object:
    label: str
    centre: tuple[float, ...]  # in the scan's frame, turned so that z is up
    size: tuple[float, ...]  # length, width and height; the length is the longer
    heading: float  # of the length, in radians anticlockwise from x: from -pi/2 up to pi/2
    points: int
    confidence: float
    scene_label: str | None = None  # the scene model's label, where a classifier has given `label`
    unknown: bool | None = None  # that classifier's doubt

    def to_record(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def to_row(self) -> dict[str, Any]:
        """For a table: to the millimetre, with a column for each number."""
        box = zip(
            ("x", "y", "z", "length", "width", "height", "heading"),
            (*self.centre, *self.size, self.heading),
            strict=True,
        )
        row = {"label": self.label, **{name: round(value, 3) for name, value in box}, "points": self.points}
        named = {"scene_label": self.scene_label, "unknown": json.dumps(self.unknown)} if self.scene_label else {}
        return row | {"confidence": round(self.confidence, 4)} | named


def objects_of(boxes: np.ndarray, names: tuple[str, ...]) -> list[Object]:
    return [
        Object(names[label], tuple(centre.tolist()), tuple(size.tolist()), heading, points, confidence)
        for centre, size, heading, confidence, label, points in boxes.tolist()
    ]
