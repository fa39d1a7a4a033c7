"""What every data-set layout provides, and the step that makes its clouds uniform."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from poem_models.data.split import Split
from poem_runtime.description import Description, Preprocessing
from poem_runtime.preprocess import normalise, resample_indices

CLOUDS_AT_ONCE = 256


@dataclass(frozen=True)
class Source:
    """A data set as found on disk. `read` takes one of `splits` and the point count and channels that are wanted."""

    splits: tuple[str, ...]
    read: Callable[[str, Preprocessing], Split]
    named_split: str | None = None  # set when the user's path is one split's file


def uniform(
    points: np.ndarray, labels: np.ndarray, parts: np.ndarray | None, description: Description, wanted: Preprocessing
) -> Split:
    """Resample and normalise equally sized clouds just as `predict` does."""
    chosen = resample_indices(points.shape[1], wanted.points)
    result = np.empty((len(points), wanted.points, points.shape[2]), np.float32)
    for first in range(0, len(points), CLOUDS_AT_ONCE):
        batch = slice(first, first + CLOUDS_AT_ONCE)
        result[batch] = normalise(points[batch][:, chosen], wanted.normalisation)
    return Split(
        result,
        labels.astype(np.int64),
        None if parts is None else parts[:, chosen].astype(np.int64),
        replace(description, preprocessing=replace(wanted, up=description.preprocessing.up, frame="none")),
    )


def describe(name: str, classes: list[str], up: str = "z", part_offsets: list[int] | None = None) -> Description:
    steps = Preprocessing(up=up)
    if part_offsets is None:
        return Description(name, "classify", tuple(classes), preprocessing=steps)
    counts = np.diff(part_offsets)
    parts = [f"{category}_{part}" for category, count in zip(classes, counts, strict=True) for part in range(count)]
    return Description(name, "segment", tuple(parts), tuple(classes), tuple(part_offsets), steps)
