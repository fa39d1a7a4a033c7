"""What every data-set layout provides, and the step that makes its clouds uniform."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from poem_models.data.split import Split
from poem_runtime.errors import PoemError
from poem_runtime.format.description import CHANNEL_WIDTHS, Description, Preprocessing
from poem_runtime.preparation.preprocess import normalise, resample_indices

CLOUDS_AT_ONCE = 256
MAX_SPLIT_POINTS = 1_000_000_000
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Source:
    """A data set as found on disk. `read` takes one of `splits` and the point count and channels that are wanted."""

    splits: tuple[str, ...]
    read: Callable[[str, Preprocessing], Split]
    named_split: str | None = None  # set when the user's path is one split's file
    channels: tuple[str, ...] = ()  # those used unless others are asked for


def uniform(
    points: np.ndarray, labels: np.ndarray, parts: np.ndarray | None, description: Description, wanted: Preprocessing
) -> Split:
    """Resample and normalise equally sized clouds just as `predict` does."""
    _check(points, labels, parts, description)
    chosen = resample_indices(points.shape[1], wanted.points)
    check_size(len(points), wanted.points)
    result = np.empty((len(points), wanted.points, points.shape[2]), np.float32)
    for first in range(0, len(points), CLOUDS_AT_ONCE):
        batch = slice(first, first + CLOUDS_AT_ONCE)
        result[batch] = normalise(points[batch][:, chosen], wanted.normalisation)
    return assemble(result, labels, None if parts is None else parts[:, chosen], description, wanted)


def assemble(
    points: np.ndarray, labels: np.ndarray, parts: np.ndarray | None, description: Description, wanted: Preprocessing
) -> Split:
    steps = replace(wanted, up=description.preprocessing.up)
    parts = None if parts is None else parts.astype(np.int64)
    return Split(points, labels.astype(np.int64), parts, replace(description, preprocessing=steps))


def check_size(clouds: int, points: int) -> None:
    if clouds * points > MAX_SPLIT_POINTS:
        raise PoemError(f"{clouds:,} clouds of {points:,} points pass the limit of {MAX_SPLIT_POINTS:,} points a split")


def pick_channels(points: np.ndarray, stored: tuple[str, ...], wanted: tuple[str, ...]) -> np.ndarray:
    """Coordinates and the `wanted` channels of clouds that hold the `stored` ones."""
    widths = [CHANNEL_WIDTHS[channel] for channel in stored]
    if points.ndim != 3 or points.shape[2] < 3 + sum(widths):
        raise PoemError(f"expected points of shape (clouds, points, {3 + sum(widths)}), found {points.shape}")
    columns = [0, 1, 2]
    for channel in wanted:
        if channel not in stored:
            raise PoemError(f"the data set has no {channel}")
        first = 3 + sum(widths[: stored.index(channel)])
        columns += range(first, first + CHANNEL_WIDTHS[channel])
    return points if columns == list(range(points.shape[2])) else points[..., columns]


def _check(points: np.ndarray, labels: np.ndarray, parts: np.ndarray | None, description: Description) -> None:
    if points.dtype.kind not in "fiu" or not points.size:
        raise PoemError(f"expected clouds of real numbers, found {points.dtype} {points.shape}")
    if not (finite := np.isfinite(points).all((1, 2))).all():
        raise PoemError(f"cloud {finite.argmin()} has a value that is not finite")
    classes = len(description.labels) if parts is None else max(1, len(description.categories))
    expected = [
        ("labels", labels, points.shape[:1], classes),
        ("parts", parts, points.shape[:2], len(description.labels)),
    ]
    for name, values, shape, count in expected:
        if values is not None and values.shape != shape:
            raise PoemError(f"expected {name} of shape {shape}, found {values.shape}")
        if values is not None and not ((values >= 0) & (values < count) & (values % 1 == 0)).all():
            raise PoemError(f"{name} must be whole numbers from 0 to {count - 1}")
    if parts is not None and description.part_offsets:
        offsets, categories = np.array(description.part_offsets), labels.astype(np.int64)
        if (stray := (parts.min(1) < offsets[categories]) | (parts.max(1) >= offsets[categories + 1])).any():
            raise PoemError(f"cloud {stray.argmax()} has a part that is not its category's")


def describe(name: str, classes: list[str], up: str = "z", part_offsets: list[int] | None = None) -> Description:
    steps = Preprocessing(up=up)
    if part_offsets is None:
        return Description(name, "classify", tuple(classes), preprocessing=steps)
    counts = np.diff(part_offsets)
    parts = [f"{category}_{part}" for category, count in zip(classes, counts, strict=True) for part in range(count)]
    return Description(name, "segment", tuple(parts), tuple(classes), tuple(part_offsets), steps)


def numbered(labels: np.ndarray) -> list[str]:
    """Names for labels that have none."""
    if labels.max(initial=0) > 100_000:
        raise PoemError(f"label {labels.max()} is too large to be the number of a class")
    return [str(number) for number in range(int(labels.max(initial=0)) + 1)]
