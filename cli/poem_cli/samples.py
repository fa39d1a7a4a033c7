"""Clouds for `verify` and `bench`, ready for the network."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from poem_runtime.errors import PoemError
from poem_runtime.format.manifest import Manifest
from poem_runtime.preparation.preprocess import to_frame


def sample_clouds(
    manifest: Manifest, data: str | None, count: int, points: int | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Up to `count` clouds (clouds, points, channels) from across a data set, and their categories if needed.

    A `.npy` file is taken as the network's input as it stands. With no data, generated shapes are used.
    """
    if count < 1:
        raise PoemError(f"--clouds must be at least 1, not {count}")
    points = points or manifest.usual_points
    if data is not None and Path(data).suffix.lower() == ".npy":
        clouds = _read_array(data)
        labels = np.zeros(len(clouds), np.int64)
        chosen = _spread(len(clouds), count)
        clouds = clouds[chosen]
    elif (crops := _scene_crops(manifest, data, count, points)) is not None:
        return crops, None
    else:
        from poem_models import data as data_sets

        description = manifest.effective_description
        steps = replace(description.preprocessing, points=points)
        if data is None:
            split = data_sets.load("shapes", points=points)
            labels, chosen = split.labels, _spread(len(split), count)
            clouds = _widened(split.points[chosen], manifest)
        else:
            scans = data_sets.open_scans(data, None, description.task, steps)
            labels, chosen = scans.labels, _spread(len(scans), count)
            with data_sets.reading(data):
                clouds = to_frame(scans.select(chosen).prepared(steps, None, manifest.input_channels).points, steps)
    if clouds.shape[2] != manifest.input_channels:
        raise PoemError(f"{data}: the network takes {manifest.input_channels} numbers a point, not {clouds.shape[2]}")
    return clouds, labels[chosen] % (manifest.categories or 1) if manifest.takes_category else None


def _scene_crops(manifest: Manifest, data: str | None, count: int, points: int) -> np.ndarray | None:
    """For a scene model and labelled scans: the points around a place in each, as `predict` would give them."""
    description = manifest.effective_description
    if not (scene := description.scene) or data is None or not Path(data).exists():
        return None
    from poem_models.data import reading
    from poem_models.data.surveys import find_survey
    from poem_runtime.preparation import pipeline, scenes, tables

    steps, crops = replace(description.preprocessing, points=points), []
    with reading(data):
        if not (survey := find_survey(Path(data))):
            return None
        scans = survey.chosen(None)[1]
        for scan in (scans[at] for at in _spread(len(scans), count)):
            block = next(filter(len, scan.blocks()))
            table = tables.table_of(block, steps, manifest.input_channels, scene)
            values = scenes.usable_values(table, steps, scene, block.up)[0]
            if not values.size:
                raise scenes.nothing_usable(len(table), scene)
            for middle in values[:2, _spread(values.shape[1], -(-count // len(scans)) + 2)[1:-1]].T:
                distances = abs(values[:2].T - middle).max(1)
                if scene.frame == "blocks":
                    crops.append(pipeline.prepare(values.T[distances <= scene.grid / 2], steps, "z").inputs)
                else:
                    nearest = np.resize(np.sort(np.argsort(distances)[:points]), points)
                    crops.append(scenes.network_inputs(values[:, nearest], steps, scene))
    return np.array(crops[:count]) if crops else None


def _spread(available: int, count: int) -> np.ndarray:
    """Data sets are often sorted by class, so the first few clouds would all be alike."""
    return np.linspace(0, available - 1, min(count, available)).astype(np.intp)


def _widened(xyz: np.ndarray, manifest: Manifest) -> np.ndarray:
    """Generated shapes have only coordinates. Any further channels are random."""
    extra = np.random.RandomState(0).uniform(-1, 1, (*xyz.shape[:2], manifest.input_channels)).astype(np.float32)
    return np.concatenate([xyz, extra], axis=2)[..., : manifest.input_channels]


def _read_array(path: str) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise PoemError(f"{path}: not a valid .npy file ({error})") from error
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "fiu":
        raise PoemError(f"{path}: expected numbers of shape (clouds, points, channels), found {array.shape}")
    return array.reshape(-1, *array.shape[-2:])
