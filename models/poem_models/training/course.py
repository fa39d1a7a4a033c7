"""What a run takes from its data. `SceneCourse` does the same for whole scans."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch

from poem_models import data as data_sets
from poem_models.data import Split
from poem_models.networks.base import Network
from poem_models.recipe import FOR_SCANS, Recipe
from poem_models.registry import Entry
from poem_models.training.batches import Batches
from poem_models.training.run import Run
from poem_runtime.format.description import Description
from poem_runtime.preparation.rotations import turn, upright


class CloudCourse:
    """A data set of clouds: the recipe and the network's options that suit it, and its splits."""

    run = Run

    def __init__(
        self,
        data: str | PathLike[str],
        task: str,
        entry: Entry,
        recipe_with: Callable[[dict[str, Any]], Recipe],
        inherited: dict[str, Any],
        source: Network | None,
        reading: dict[str, Any],
    ) -> None:
        """`recipe_with` takes the settings that suit the data. `inherited` are the options of the starting weights."""
        recipe = recipe_with({})
        names = ("train", "val") if recipe.validation else ("trainval",)
        training, *others = (data_sets.load(data, name, recipe.points, task, **reading) for name in names)
        recipe = self.recipe = recipe_with(FOR_SCANS if training.scanned else {})
        if others and 0 < recipe.held_out < len(others[0]):
            order = np.random.default_rng(0).permutation(len(others[0]))
            training = _joined(training, others[0].select(order[recipe.held_out :]))
            others = [others[0].select(order[: recipe.held_out])]

        steps = replace(training.description.preprocessing, frame=recipe.frame)
        if recipe.scans or recipe.sparse:
            steps = replace(steps, least_points=recipe.fewest_points)
        if source and source.description:  # its weights know the axis that they were trained with
            steps = replace(steps, up=source.description.preprocessing.up)

        def with_steps(split: Split) -> Split:
            up, points = split.description.preprocessing.up, split.points
            points = points if up == steps.up else turn(points, upright(up, steps.up), steps.channels)
            return replace(split, points=points, description=replace(split.description, preprocessing=steps))

        self.training, self.validation = with_steps(training), with_steps(others[0]) if others else None
        self.description = self.training.description
        self.options = {key: value for key, value in inherited.items() if key not in entry.for_real_sizes}
        if steps.normalisation != "unit-sphere":
            self.options |= entry.for_real_sizes
        targets = training.labels if training.parts is None else training.parts
        self.evidence = {"data": [training.labels, self.training.points], "targets": [targets]}

    def describe(self, network: Network) -> Description:
        return self.description

    def batches(self, network: Network, device: torch.device, *, held_out: bool) -> Any:
        split = self.validation if held_out else self.training
        return Batches(split, network, self.recipe, device) if split else None


def _joined(first: Split, second: Split) -> Split:
    arrays = (name for name, value in vars(first).items() if isinstance(value, np.ndarray))
    joined: dict[str, Any] = {name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in arrays}
    return replace(first, **joined)
