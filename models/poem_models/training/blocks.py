"""Labelled scans for a network that takes one cloud, such as PointNet: it learns from square columns of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from poem_models.data import Split, hdf5, npz, reading
from poem_models.data.scene_store import values_of
from poem_models.data.source import SPLIT_WORDS
from poem_models.data.surveys import LabelledScan, Survey, find_survey
from poem_models.networks.base import Network
from poem_models.recipe import Recipe
from poem_models.registry import Entry
from poem_models.training.batches import Batches
from poem_models.training.run import Run
from poem_models.training.scenes import SceneCourse, frame_and_channels, sampled_blocks, scale_of
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Description, Preprocessing, Scene
from poem_runtime.preparation.pipeline import prepare
from poem_runtime.preparation.scenes import block_members

_RECIPE = {"rotate": "z"}
_S3DIS_SIDE = 1.0  # as in PointNet's paper
_SIDES = [2.0**power for power in range(-2, 8)]
_POINTS_FOR_EACH_SEEN = 2  # in a typical point's block. Those not seen take the label of the nearest that was
_FEWEST_POINTS = 16  # in a block that is trained on
_MOST_POINTS = 40_000_000  # in the blocks that are held in memory
_HELD_OUT_BLOCKS = 500


def holds_scenes(path: str | PathLike[str], task: str | None) -> bool:
    """Files in folders are a data set of classes unless the task is to segment."""
    if task == "classify" or not Path(path).exists():
        return False
    try:
        with reading(path):
            survey = None if any(find(Path(path)) for find in (npz.find, hdf5.find)) else find_survey(Path(path))
    except PoemError:
        if task == "segment":
            raise
        return False
    if survey is None:
        return False
    folders = {scan.files[0].parent for scan in survey.scans} - {Path(path), Path(path).parent}
    return (
        task == "segment" or survey.layout != "files" or all(folder.name.lower() in SPLIT_WORDS for folder in folders)
    )


class BlockCourse(SceneCourse):
    run = Run  # type: ignore[assignment]

    def __init__(self, entry: Entry, *arguments: Any, block: float | None = None, **options: Any) -> None:
        """`block` is the blocks' side. The rest is as for `SceneCourse`, but the network's options are inherited."""
        self._entry, self._side = entry, block
        super().__init__(*arguments, **{"normalisation": "unit-sphere", **options})

    def settle(
        self,
        surveys: Sequence[Survey],
        scans: Sequence[LabelledScan],
        recipe_with: Callable[[dict[str, Any]], Recipe],
        options: dict[str, Any],
        source: Network | None,
        channels: Sequence[str] | None,
        up: str | None,
        normalisation: str,
    ) -> tuple[Preprocessing, float | None, bool]:
        if normalisation == "none":
            raise PoemError("a block may lie anywhere, so its normalisation is unit-sphere or centre")
        known = source.description if source else None
        if known and channels is None:
            channels = known.preprocessing.channels
        steps, found = frame_and_channels(scans, {}, channels, up, None)
        recipe = self.recipe = recipe_with(_RECIPE)
        blocks = sampled_blocks(scans)
        scales = [
            (known and known.preprocessing.scale(name)) or scale_of(name, blocks, False) for name in steps.channels
        ]
        self._are_cut = all(survey.layout == "s3dis-blocks" for survey in surveys)
        if self._side is None and known and known.scene:
            self._side = known.scene.grid or None
        if self._side is None and surveys[0].layout.startswith("s3dis"):
            self._side = _S3DIS_SIDE
        if self._side is None:
            sides = sorted(_side_for(values_of(block, steps, "")[:2], recipe.points) for block in blocks)
            self._side = sides[len(sides) // 2]
        self._scene = Scene((0,), frame="blocks", grid=self._side)
        self.options = {key: value for key, value in options.items() if key not in self._entry.for_real_sizes}
        if normalisation != "unit-sphere":
            self.options |= self._entry.for_real_sizes
        self.view = f"blocks of {self._side:g} m"
        changes: dict[str, Any] = {"points": recipe.points, "normalisation": normalisation, "frame": recipe.frame}
        return replace(steps, scales=tuple(scales), **changes), self._side, found["sensor"]

    def describe(self, network: Network) -> Description:
        return self.covering("blocks", self._scene.grid, 0.0)

    def batches(self, network: Network, device: torch.device, *, held_out: bool) -> Any:
        """A fixed random choice of the blocks, each prepared as `predict` prepares it, but for its ignored points."""
        steps, labels = replace(self.store.steps, scales=(), frame="none"), len(self.classes.labels)
        most = (self.recipe.held_out or _HELD_OUT_BLOCKS) if held_out else _MOST_POINTS // steps.points
        if not (blocks := self._blocks(self.held_out == held_out, most)):
            if held_out:
                return None
            raise PoemError(
                f"no block of {self._scene.grid:g} m has {_FEWEST_POINTS} labelled points; give a larger --block"
            )
        points = np.empty((len(blocks), steps.points, steps.width), np.float32)
        parts, counts = np.empty(points.shape[:2], np.int64), np.empty(len(blocks), np.int64)
        for at, pieces in enumerate(blocks):
            rows = self.store.read(pieces)
            targets = self.targets.of(pieces["scan"][0], rows[:, -1])
            certain = (targets >= 0) & (targets < labels)
            found = prepare(rows[certain, :-1], steps, "z")  # the store has scaled the channels
            points[at], counts[at] = found.inputs, len(found.rows)
            parts[at] = np.resize(targets[certain][found.rows], steps.points)
        split = Split(points, np.zeros(len(blocks), np.int64), parts, self.description, counts=counts, scanned=True)
        return Batches(split, network, self.recipe, device)

    def _blocks(self, usable: np.ndarray, most: int) -> list[np.ndarray]:
        """The pieces of each block."""
        pieces = self.store.pieces[usable]
        if not len(pieces):
            return []
        places = np.column_stack([pieces[name] for name in (("scan",) if self._are_cut else ("scan", "x", "y"))])
        numbers = np.unique(places, axis=0, return_inverse=True)[1].ravel()
        labelled = np.bincount(numbers, self.targets.counts[usable, : len(self.classes.labels)].sum(1))
        # The legacy generator's stream is frozen, so the choice stays the same in every NumPy release.
        chosen = np.sort(np.random.RandomState(0).permutation(np.flatnonzero(labelled >= _FEWEST_POINTS))[:most])
        order = np.argsort(numbers, kind="stable")
        starts = np.searchsorted(numbers[order], np.arange(len(labelled) + 1))
        return [pieces[order[starts[number] : starts[number + 1]]] for number in chosen]


def _side_for(xy: np.ndarray, points: int) -> float:
    for side in _SIDES:
        sizes = np.array([len(members) for members in block_members(xy, side)])
        if len(sizes) == 1 or np.median(sizes.repeat(sizes)) >= _POINTS_FOR_EACH_SEEN * points:
            break
    return side
