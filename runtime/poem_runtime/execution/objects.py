"""The objects of a sweep. The artifact's own kernel finds them: see `poem_kernels.pipeline.objects`."""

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


def objects_of(boxes: np.ndarray, names: tuple[str, ...]) -> list[Object]:
    return [
        Object(names[label], tuple(centre.tolist()), tuple(size.tolist()), heading, points, confidence)
        for centre, size, heading, confidence, label, points in boxes.tolist()
    ]
