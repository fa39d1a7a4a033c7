"""Labels for a scan of any size, with the preprocessing that the network was trained with."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from poem_runtime.clouds.cloud import Cloud, finite_rows, from_table
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Description, Preprocessing
from poem_runtime.metrics import choose_parts
from poem_runtime.preparation.preprocess import prepare
from poem_runtime.preparation.sampling import draw, features, real_returns

if TYPE_CHECKING:
    from poem_runtime.execution.model import Model
    from poem_runtime.format.manifest import Manifest

NO_LABEL = -1


@dataclass(frozen=True, eq=False)
class Prediction:
    """A classifier gives `label` and `index`; segmentation gives `labels`."""

    logits: np.ndarray  # (classes,), or for segmentation a row for each row of `inputs`
    inputs: np.ndarray  # what the network saw: float32 (points, channels)
    dropped: int  # missing returns: non-finite points, and (0, 0, 0) where it stands for one
    label: str | None = None  # the class's name, or its number as text if the model has no names
    index: int | None = None
    labels: np.ndarray | None = None  # for each point of the cloud or array; NO_LABEL for a missing return


def predict(model: Model, cloud: Any, category: int | str | None = None, *, up: str | None = None) -> Prediction:
    """Classify or segment a `Cloud` or a (points, channels) array. `up` is the scan's upright axis.

    An array's columns after x, y and z are used as they are if the model takes that many. A model with no
    description has no known preprocessing, so it gets the coordinates unchanged, and all of them if it can.
    """
    manifest = model.manifest
    cloud, finite = (cloud, None) if isinstance(cloud, Cloud) else _from_array(cloud, manifest)
    real = real_returns(cloud)
    usable = len(cloud) if real is None else int(np.count_nonzero(real))
    steps = _preprocessing(manifest, cloud, usable)
    sample, rows = draw(cloud, steps.points, real)
    inputs = prepare(features(sample, steps, manifest.input_channels), steps, up or cloud.up)
    logits = model.run(inputs[None], category)[0]
    dropped = cloud.non_finite + len(cloud) - usable
    description = manifest.description or Description()
    if manifest.output_rows == 1 or manifest.output_rows not in (None, len(inputs)):
        index = int(logits.argmax())
        name = description.labels[index] if index < len(description.labels) else str(index)
        return Prediction(logits.ravel(), inputs, dropped, name, index)
    categories = np.array([description.category_index(category or 0)]) if description.part_offsets else None
    found = choose_parts(logits[None], categories, description.part_offsets)[0].astype(np.int32)
    labels = _spread(found, cloud, sample, rows, usable)
    if real is not None:
        labels[~real] = NO_LABEL
    if finite is not None:
        labels, kept = np.full(len(finite), NO_LABEL, np.int32), labels
        labels[finite] = kept
    return Prediction(logits, inputs, dropped, labels=labels)


def _preprocessing(manifest: Manifest, cloud: Cloud, usable: int) -> Preprocessing:
    if manifest.description:
        return replace(manifest.description.preprocessing, points=manifest.usual_points)
    is_fixed = manifest.input_layout.points or cloud.faces is not None or usable > manifest.max_points
    return Preprocessing(manifest.usual_points if is_fixed else usable, "none")


def _from_array(points: Any, manifest: Manifest) -> tuple[Cloud, np.ndarray | None]:
    try:
        array = np.asarray(points)
    except (TypeError, ValueError) as error:
        raise PoemError(f"the points are not an array of numbers: {error}") from error
    width = manifest.input_channels
    if array.ndim == 2 and manifest.input_layout.channels_first and len(array) == width != array.shape[1]:
        array = array.T
    if array.dtype.kind not in "fiu" or array.ndim != 2 or array.shape[1] < 3:
        raise PoemError(f"expected a cloud or numbers of shape (points, 3), found {array.dtype} {array.shape}")
    if not len(array):
        raise PoemError("the cloud is empty")
    finite = finite_rows(array[:, :3])
    if finite is not None and not finite.any():
        raise PoemError(f"none of the {len(array):,} points is finite")
    kept = array if finite is None else array[finite]
    non_finite = len(array) - len(kept)
    if 3 < width != array.shape[1]:
        return replace(from_table(kept), non_finite=non_finite), finite
    return Cloud(np.asarray(kept[:, :3], np.float64), extra=kept[:, 3:width], non_finite=non_finite), finite


def _spread(found: np.ndarray, cloud: Cloud, sample: Cloud, rows: np.ndarray | None, usable: int) -> np.ndarray:
    """A point that the network saw keeps its own label; any other takes that of the nearest one it saw."""
    if rows is None or usable > len(rows):
        from poem_runtime.execution.nearest import nearest_sample

        labels = found[nearest_sample(cloud.points, sample.points)]
    else:
        labels = np.empty(len(cloud), np.int32)
    if rows is not None:
        labels[rows[:usable]] = found[:usable]
    return labels
