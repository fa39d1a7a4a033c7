"""What every data-set layout provides, and the steps that layouts of equally sized clouds share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from poem_models.data.scans import Recorded, Scans
from poem_runtime.clouds import Cloud
from poem_runtime.errors import PoemError
from poem_runtime.format.description import CHANNEL_WIDTHS, Description, Preprocessing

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
    read: Callable[[str, Preprocessing], Scans]
    named_split: str | None = None  # set when the user's path is one split's file
    channels: tuple[str, ...] = ()  # those used unless others are asked for


def uniform(
    points: np.ndarray,
    labels: np.ndarray,
    parts: np.ndarray | None,
    description: Description,
    sizes: np.ndarray | None = None,
    units: np.ndarray | None = None,
) -> Scans:
    """Clouds in one array. Each may have only its first `sizes` points, and coordinates in multiples of `units`."""
    _check(points, labels, parts, description)

    def read(position: int) -> tuple[Cloud, np.ndarray | None]:
        rows = position, slice(None if sizes is None else int(sizes[position]))
        xyz = points[rows][:, :3] * np.float64(1 if units is None else units[position])
        return Cloud(xyz.astype(np.float64, copy=False), extra=points[rows][:, 3:]), None if parts is None else parts[
            rows
        ]

    clouds = [Recorded(f"cloud {position}", partial(read, position)) for position in range(len(points))]
    return Scans(clouds, labels.astype(np.int64), description, stated_up(description))


def stated_up(description: Description) -> str | None:
    """z is what `describe` gives a layout that says nothing."""
    return None if description.preprocessing.up == "z" else description.preprocessing.up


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
