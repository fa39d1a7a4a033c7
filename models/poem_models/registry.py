"""The built-in networks by name. Listing them needs no PyTorch."""

import inspect
import pkgutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from poem_runtime.errors import PoemError
from poem_runtime.format.description import MAX_MODEL_POINTS, TASKS

if TYPE_CHECKING:
    from poem_models.networks.base import Network


@dataclass(frozen=True)
class Entry:
    builder: str  # "file:callable" under poem_models.networks, called with a Spec and its options as keywords
    summary: str
    tasks: tuple[str, ...] = TASKS
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # its defaults for each task
    for_real_sizes: dict[str, Any] = field(default_factory=dict)  # its options for clouds that keep their size
    recipe: dict[str, Any] = field(default_factory=dict)  # the training settings that differ from `Recipe`'s
    scenes: bool = False  # it trains on crops of whole scans, and not on a data set of clouds


_POEMNET_RECIPE = {
    "first_points": MAX_MODEL_POINTS,  # its time goes on centres, so fewer points would save little
    "labelled_points": 128,
    "learning_rate": 0.012,
    "weight_decay": 0.1,
    "balance": 0.5,
    "sparse": 0.1,
    "outliers": 0.03,
}
_SCENE_RECIPE = {
    "points": 32768,
    "first_points": MAX_MODEL_POINTS,
    "labelled_points": 2048,
    "learning_rate": 0.012,
    "weight_decay": 0.1,
    "balance": 0.5,
    "rotate": "z",
    "mirror": True,
    "stretch": 0.15,
    "label_smoothing": 0.05,
    "calibration": 240,
}


def _poemnet(summary: str, **sizes: tuple) -> Entry:
    names = ("width", "centres", "depth", "radius", "patch", "neighbours")
    options = {task: dict(zip(names, values, strict=True)) for task, values in sizes.items()}
    return Entry("poemnet:poemnet", summary, options=options, for_real_sizes={"sized": True}, recipe=_POEMNET_RECIPE)


NETWORKS = {
    "poemnet-tiny": _poemnet(
        "poemnet at its quickest", classify=(192, [32], 1, 0.35, 32, 8), segment=(64, [64, 16], 1, 0.3, 24, 8)
    ),
    "poemnet": _poemnet(
        "A residual network shaped for 1-bit kernels",
        classify=(128, [64, 16], 3, 0.3, 40, 8),
        segment=(64, [192, 48, 12], 2, 0.16, 24, 8),
    ),
    "poemnet-large": _poemnet(
        "poemnet at its most accurate",
        classify=(192, [96, 24], 3, 0.28, 48, 8),
        segment=(96, [256, 64, 16], 3, 0.14, 24, 8),
    ),
    "poemnet-scene": Entry(
        "scene:SceneNet",
        "Labels every point of a sweep or a survey, over a pyramid of voxels",
        tasks=("segment",),
        options={"segment": {"cell": 1.0, "widths": [64, 64, 128], "columns": [1, 4, 16], "neighbours": 12}},
        recipe=_SCENE_RECIPE,
        scenes=True,
    ),
    "pointnet": Entry("pointnet:pointnet", "PointNet with both T-Nets"),
    "pointnet-lite": Entry("pointnet:pointnet_lite", "PointNet without T-Nets"),
    "pointnet2": Entry("pointnet2:pointnet2", "PointNet++ with one scale of grouping"),
    "pointnet2-msg": Entry("pointnet2:pointnet2_msg", "PointNet++ with several scales of grouping"),
    "dgcnn": Entry("dgcnn:dgcnn", "DGCNN, with a float or a Hamming neighbour search"),
    "tetrasphere": Entry("tetrasphere:tetrasphere", "TetraSphere, invariant to rotations and reflections"),
    "implicit": Entry("implicit:implicit", "A point-wise network on embedded local distance fields"),
}


def find(network: str, task: str | None) -> Entry:
    if network not in NETWORKS:
        raise PoemError(f"unknown network {network!r}; choose from {', '.join(NETWORKS)}")
    entry = NETWORKS[network]
    if task is not None and task not in entry.tasks:
        raise PoemError(f"{network} has no task {task!r}; choose from {', '.join(entry.tasks)}")
    return entry


def create(
    network: str,
    classes: int = 40,
    task: str | None = None,
    binary: bool = True,
    *,
    channels: int = 3,
    categories: int = 0,
    **options: Any,
) -> "Network":
    """An untrained network. Segmentation is of parts if there are `categories`, otherwise of scenes.

    The task is by default to classify, unless the network only segments.
    """
    from poem_models.networks.base import Spec

    entry = find(network, task)
    task = task or entry.tasks[0]
    if classes < 1 or channels < 3 or categories < 0:
        raise PoemError(f"cannot build {network} with {classes} classes, {channels} channels, {categories} categories")
    if categories and task != "segment":
        raise PoemError("only part segmentation takes categories")
    builder = pkgutil.resolve_name(f"poem_models.networks.{entry.builder}")
    _, *known = inspect.signature(builder).parameters
    if unknown := options.keys() - set(known):
        raise PoemError(f"{network} has no option {min(unknown)!r}; it has {', '.join(known) or 'none'}")
    options = entry.options.get(task, {}) | options
    return builder(Spec(network, classes, task, binary, channels, categories, options), **options)
