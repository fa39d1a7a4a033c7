"""What a run on labelled scans takes from them: the frame, the cell, the channels, the classes and the places."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from poem_models.data import class_rules, reading, scene_classes
from poem_models.data.class_rules import Classes, Rule
from poem_models.data.scales import BRIGHT_QUANTILE
from poem_models.data.scene_store import SceneStore, values_of
from poem_models.data.surveys import LabelledScan, Survey, find_survey
from poem_models.networks.base import Network
from poem_models.networks.options import require_positive, require_switches
from poem_models.networks.scene import SceneNet
from poem_models.recipe import Recipe
from poem_models.training.crops import IGNORED, SQUARE_CELLS, Crops, Targets
from poem_models.training.run import Run, use_training_kernels
from poem_runtime.clouds import Cloud
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Description, Preprocessing, Scene

FOR_SWEEPS = {"cell": 0.4, "widths": [64, 64, 128, 128]}
FOR_MAPS = {"widths": [64, 64, 128]}
_RECIPES = {True: {"batch": 6, "sparse": 0.1}, False: {"batch": 4, "sparse": 0.6, "points": 1 << 17}}
_FOR_OBJECTS = ("frame", "scans", "outliers", "mix")  # settings that mean nothing for a scene

_SAMPLED_SCANS = 5
_POINTS_IN_A_CELL = 5
_CELLS = [2.0**power for power in range(-4, 5)]
_HELD_OUT_SHARE = 0.15
_SCORED_WINDOWS = 12
_MOST_CLASSES = 255
_COUNTABLE = ("car", "truck", "vehicle", "bus", "bicycl", "motorcycl", "person", "pedestrian", "cyclist")


class SceneRun(Run):
    def finish(self, held_out: Any) -> None:
        super().finish(None)

    @torch.no_grad()
    def validate(self, batches: Any, points: int) -> dict[str, float]:
        """Over the points of the held-out windows whose class is certain."""
        use_training_kernels(self.network, fixed_statistics=True)
        assert self.network.description is not None
        labels = self.network.description.labels
        table, loss = torch.zeros(len(labels) ** 2), 0.0
        for batch in batches.windows(self.recipe.held_out or _SCORED_WINDOWS):
            certain = batch.target < len(labels)
            logits, target = batch.logits(self.network)[certain].cpu(), batch.target[certain].cpu()
            table += torch.bincount(target * len(labels) + logits.argmax(1), minlength=len(table))
            loss += F.cross_entropy(logits, target, reduction="sum").item()
        table = table.view(len(labels), -1)
        present, total = table.sum(1) > 0, max(table.sum().item(), 1)
        iou = table.diagonal() / (table.sum(0) + table.sum(1) - table.diagonal()).clamp(min=1)
        each = {f"iou_{name}": value.item() for name, value, there in zip(labels, iou, present, strict=True) if there}
        mean = sum(each.values()) / max(len(each), 1)
        return {"accuracy": table.trace().item() / total, "miou": mean, "loss": loss / total, **each}


class SceneCourse:
    """The labelled scans under some paths, as the trainer needs them."""

    run = SceneRun

    def __init__(
        self,
        paths: Sequence[str | PathLike[str]],
        recipe_with: Callable[[dict[str, Any]], Recipe],
        options: dict[str, Any],
        source: Network | None,
        progress: bool,
        *,
        classes: Sequence[str] = (),
        ignore: Sequence[str | int] = (),
        validate: Sequence[str] = (),
        channels: Sequence[str] | None = None,
        up: str | None = None,
        columns: int | str | None = None,
        normalisation: str = "none",
    ) -> None:
        """`recipe_with` takes the settings that suit the data. The keywords are `poem train`'s options."""
        named = [class_rules.parse(text, naming=True) for text in _listed(classes)]
        ignored = [class_rules.parse(text, naming=False) for text in _listed(ignore)]
        surveys = [_survey(Path(path), columns) for path in paths]
        scans = [scan for survey in surveys for scan in survey.scans if scan.split != "test"]
        if not scans:
            raise PoemError(f"{paths[0]} has only test scans, and training never reads those")
        for rule in (*named, *ignored):
            if not any(rule.covers(_path_of(scan)) for scan in scans):
                raise PoemError(f"a rule for classes names {rule.folder!r}, but no training scan lies there")
        steps, side, sensor = self.settle(surveys, scans, recipe_with, options, source, channels, up, normalisation)
        self.store = SceneStore(scans, steps, side, progress)
        self.classes = Classes(named, ignored) if named else _classes_found(self.store, surveys[0], ignored, sensor)
        self.targets = _targets(self.store, self.classes)
        self.held_out = np.zeros(len(self.store.pieces), bool)
        if self.recipe.validation:
            self.held_out = _held_out(self.store, self.targets, _listed(validate))
        totals = self.targets.counts[~self.held_out].sum(0)
        if absent := [label for label, total in zip(self.classes.labels, totals, strict=False) if not total]:
            raise PoemError(f"the class {absent[0]!r} has no point to train on")
        name = next(part for part in reversed(Path(paths[0]).absolute().with_suffix("").parts) if part != "train")
        self.description = Description(name, "segment", self.classes.labels, preprocessing=steps)
        targets = [self.targets.counts, np.array(self.classes.codes)]
        self.evidence = {"data": [np.array(self.store.digest)], "targets": targets, "places": [self.held_out]}
        if progress:
            print(self._summary(totals), file=sys.stderr)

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
        """Set the recipe and the network's options. Gives the steps, the store's side, and whether scans are sweeps."""
        if normalisation != "none":
            raise PoemError("a scene keeps its real size, so it takes no normalisation")
        if source is not None and not (isinstance(source, SceneNet) and source.description):
            raise PoemError(f"poemnet-scene can start only from a trained poemnet-scene, not a {source.spec.network}")
        steps, self.options = frame_and_channels(scans, options, channels, up, source)
        sensor = self.options["sensor"]
        self.recipe = recipe_with(_RECIPES[sensor])
        if unused := [name for name in _FOR_OBJECTS if getattr(self.recipe, name) != getattr(Recipe, name)]:
            raise PoemError(f"the setting {unused[0]} is for objects, and poemnet-scene cannot use it")
        if self.recipe.rotate == "so3":
            raise PoemError("a scene stays upright, so rotate can be none or z")
        self.view = f"{_frame_name(sensor)}; cells of {self.options['cell']:g}"
        return steps, None if sensor else SQUARE_CELLS * self.options["cell"], sensor

    def describe(self, network: Network) -> Description:
        assert isinstance(network, SceneNet)
        return (
            self.covering("sensor", 0.0, 0.0) if network.sensor else self.covering("map", network.grid, network.reach)
        )

    def covering(self, frame: str, grid: float, reach: float) -> Description:
        labels = self.classes.labels
        countable = tuple(n for n, name in enumerate(labels) if any(w.startswith(_COUNTABLE) for w in name.split()))
        scene = Scene(
            self.classes.codes, self.classes.aliases, grid, reach, frame, countable, self.options.get("cell", 0.0)
        )
        return replace(self.description, scene=scene)

    def batches(self, network: Network, device: torch.device, *, held_out: bool) -> Any:
        usable = self.held_out == held_out
        return Crops(self.store, self.targets, usable, self.recipe, device) if usable.any() else None

    def _summary(self, totals: np.ndarray) -> str:
        scans = np.unique(self.store.pieces["scan"][self.held_out])
        places = sorted({Path(self.store.scans[scan].place).name for scan in scans})
        held_out = self.store.pieces["points"][self.held_out].sum()
        shares = (
            f"{label} ({code}) {total / totals.sum():.1%}"
            for label, code, total in zip(self.classes.labels, self.classes.codes, totals, strict=False)
        )
        return (
            f"{totals.sum():,} labelled points in {self.view}; "
            f"channels: {', '.join(self.store.steps.channels) or 'none'}\n"
            f"classes: {', '.join(shares)}\n"
            f"held out: {held_out:,} points of {', '.join(places[:8]) or 'no place'}"
        )


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | int) else list(items)


def _path_of(scan: LabelledScan) -> PurePath:
    return scan.files[0].absolute()


def _survey(path: Path, columns: int | str | None) -> Survey:
    with reading(path):
        if not path.exists():
            raise PoemError("no such file or folder")
        if survey := find_survey(path, columns):
            return survey
        raise PoemError("no labelled scans; expected LAS, LAZ, PLY or PCD files, .bin with .label files, or S3DIS")


def sampled_blocks(scans: Sequence[LabelledScan]) -> list[Cloud]:
    sampled = [scans[number] for number in np.unique(np.linspace(0, len(scans) - 1, _SAMPLED_SCANS).astype(int))]
    blocks = [block for scan in sampled if (block := next(filter(len, scan.blocks()), None)) is not None]
    if not blocks:
        raise PoemError(f"{scans[0].name} has no points")
    return blocks


def frame_and_channels(
    scans: Sequence[LabelledScan],
    options: dict[str, Any],
    channels: Sequence[str] | None,
    up: str | None,
    source: Network | None,
) -> tuple[Preprocessing, dict[str, Any]]:
    """What is not stated follows from the first blocks of a few scans."""
    blocks = sampled_blocks(scans)
    steps = Preprocessing(normalisation="none", scan_up=up or "z", least_points=0)
    samples = [values_of(block, steps, "") for block in blocks]
    sensor = options.get("sensor", all(map(_surrounds_a_sensor, samples)))
    require_switches(sensor=sensor)
    inherited = source.spec.options if source else {}
    if inherited.get("sensor", sensor) != sensor:
        raise PoemError(
            f"these scans are in {_frame_name(sensor)}, and the starting model takes {_frame_name(not sensor)}; "
            f"if they are not, give the option sensor={str(not sensor).lower()}"
        )
    options = {"sensor": sensor, **(FOR_SWEEPS if sensor else FOR_MAPS), **inherited, **options}
    if "cell" not in options:
        options["cell"] = sorted(map(_cell_for, samples))[len(samples) // 2]
    require_positive(cell=options["cell"])

    def has(channel: str) -> bool:
        return any((values := getattr(block, channel)) is not None and np.ptp(values) > 0 for block in blocks)

    known = source.description.preprocessing if source and source.description else None
    if channels is None:
        # Intensity is left out on a map, where every survey has its own scale and tiles rule out the scan's mean.
        usual = ["intensity"] if sensor else ["returns", "colors"]
        channels = known.channels if known else [channel for channel in usual if has(channel)][:1]
    elif lacking := [channel for channel in channels if not has(channel)]:
        raise PoemError(f"{scans[0].name} has no {lacking[0]} that differs from point to point")
    scales = [(known and known.scale(channel)) or scale_of(channel, blocks, sensor) for channel in channels]
    steps = replace(steps, channels=tuple(channels), scales=tuple(scales))
    return steps, options | {"gauged": steps.columns("intensity").start if sensor else 0}


def _frame_name(sensor: bool) -> str:
    return "a sensor's frame" if sensor else "map coordinates"


def _surrounds_a_sensor(xyz: np.ndarray) -> bool:
    """Half a sweep's points lie within a fifth of its range. Evenly spread, they would lie within seven tenths."""
    distances = np.hypot(xyz[0], xyz[1])
    middle, farthest = np.quantile(distances[distances > 0], (0.5, 0.99)) if distances.any() else (0, 0)
    return bool(middle < 0.4 * farthest)


def _cell_for(xyz: np.ndarray) -> float:
    """The smallest power of two whose cells hold several points each."""
    offsets = xyz - xyz.min(1, keepdims=True)
    for cell in _CELLS:
        if offsets.shape[1] >= _POINTS_IN_A_CELL * len(np.unique([2.0**34, 2.0**17, 1] @ np.floor(offsets / cell))):
            break
    return cell


def scale_of(channel: str, blocks: Sequence[Cloud], sensor: bool) -> float:
    if channel == "intensity" and not sensor:
        values = abs(np.concatenate([block.intensity for block in blocks if block.intensity is not None]).astype(float))
        return 2.0 ** math.ceil(math.log2(np.quantile(values[values > 0], BRIGHT_QUANTILE)))
    return 255.0 if channel == "colors" else 1.0


def _classes_found(store: SceneStore, survey: Survey, ignored: list[Rule], sensor: bool) -> Classes:
    is_las = all(scan.files[0].suffix.lower() in (".las", ".laz") for scan in store.scans)
    # In LAS, 0 marks a point that was never classified.
    ignored = [*ignored, Rule("", (*survey.ignored, *[0] * is_las), ())]
    codes: set[int] = set()
    scans = store.pieces["scan"][store.tallies["piece"]]
    for number, code in np.unique(np.column_stack([scans, store.tallies["code"]]), axis=0).tolist():
        path = _path_of(store.scans[number])
        if code >= 0 and not any(code in rule.codes and rule.covers(path) for rule in ignored):
            codes.add(code)
    names = survey.names or (scene_classes.ASPRS_NAMES if is_las and not sensor else {})
    return Classes.as_found(codes, names, survey.merged, ignored)


def _targets(store: SceneStore, classes: Classes) -> Targets:
    if not 2 <= len(classes.labels) <= _MOST_CLASSES:
        raise PoemError(f"training needs 2 to {_MOST_CLASSES} classes, but the scans have {len(classes.labels)}")
    sets: list[tuple[int, ...]] = [(label,) for label in range(len(classes.labels))]
    shared: dict[tuple[bool, ...], np.ndarray] = {}
    tables = []
    for path in map(_path_of, store.scans):
        if (key := tuple(rule.covers(path) for rule in classes.rules)) not in shared:
            meanings = classes.meanings(path)
            sets += sorted(set(meanings.values()) - set(sets))
            shared[key] = np.full(max(meanings, default=0) + 2, IGNORED, np.int16)
            shared[key][list(meanings)] = [sets.index(labels) for labels in meanings.values()]
        tables.append(shared[key])
    members = np.array([[label in labels for label in range(len(classes.labels))] for labels in sets])
    targets = Targets(members, tables, np.zeros((len(store.pieces), len(sets)), np.int32))
    for scan in range(len(store.scans)):
        pieces = store.pieces_of(scan)
        tallies = store.tallies[slice(*np.searchsorted(store.tallies["piece"], [pieces.start, pieces.stop]))]
        found = targets.of(scan, tallies["code"])
        kept = found != IGNORED
        np.add.at(targets.counts, (tallies["piece"][kept], found[kept]), tallies["points"][kept])
    return targets


def _held_out(store: SceneStore, targets: Targets, named: list[str]) -> np.ndarray:
    """The pieces of the named places, or else of a val folder, or else of a few whole places, or else of a strip."""
    scans, counts = store.pieces["scan"], targets.counts

    def is_named(scan: LabelledScan, name: str) -> bool:
        return Path(scan.place).name == name or Rule(name, (), ()).covers(_path_of(scan))

    if strangers := [name for name in named if not any(is_named(scan, name) for scan in store.scans)]:
        raise PoemError(f"there is no place, folder or file {strangers[0]!r} to validate on")
    stated = [any(is_named(scan, name) for name in named) if named else scan.split == "val" for scan in store.scans]
    if any(stated):
        if not counts[np.array(stated)[scans]].any():
            raise PoemError("the scans to validate on have no point of any class")
        return np.array(stated)[scans]
    places = np.unique([scan.place for scan in store.scans], return_inverse=True)[1][scans]
    held_out, totals = np.zeros(len(scans), bool), counts.sum(0)
    # The legacy generator's stream is frozen, so the cut stays the same in every NumPy release.
    for place in np.random.RandomState(0).permutation(places.max() + 1):
        with_place = held_out | (places == place)
        if counts[places == place].any() and (2 * counts[with_place].sum(0) <= totals).all():
            held_out = with_place
        if counts[held_out].sum() >= _HELD_OUT_SHARE * totals.sum():
            break
    if held_out.any():
        return held_out
    eastings = (store.pieces["x"][store.pieces_of(scan)] for scan in np.unique(scans))
    strip = np.concatenate([x >= np.quantile(x, 1 - _HELD_OUT_SHARE, method="higher") for x in eastings])
    keeps_every_class = (counts[~strip].sum(0) > 0)[totals > 0].all()
    return strip if keeps_every_class and counts[strip].any() else held_out
