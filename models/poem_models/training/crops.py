"""Drawing and augmenting crops of labelled scans. All randomness comes from the generator passed in.

The network takes one scan, so a step's crops are made into one: squares of a map lie far apart in a row, and wedges of
several sweeps fill the circle around one sensor.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from poem_models.data.scene_store import SECTORS, SceneStore
from poem_models.networks.base import Network
from poem_models.recipe import Recipe
from poem_models.training.batches import Batch

SQUARE_CELLS = 16  # the side of the store's squares
_CROP_SQUARES = 3
_WINDOW_SQUARES = 6  # the side of a window that is scored
_LEAST_STEPS = 100  # in an epoch, so that a small survey too is trained on for long enough
_SPARSEST = 1 / 6
_SENSOR_TILT, _SENSOR_HEIGHT = 0.01, 0.1  # deviations of the slope under a vehicle, and of its sensor in metres
# A wedge keeps this share of its points, the nearest. The farthest tenth of a sweep has almost half of its cells.
_NEAREST_SHARES = 0.8, 1.06
_ANY_HEADING = 0.25  # the share of the steps whose wedges are turned at random
_HILL_SLOPE = 0.2
_CHANNEL_GAIN = 0.05  # the deviation of its logarithm
_WITHOUT_CHANNEL = 0.06  # the share of the crops that have no intensity, and of those that have no return numbers
IGNORED = -1


@dataclass(frozen=True)
class Targets:
    """A target is a class or, after those, a set of classes between which the labels do not decide."""

    members: np.ndarray  # bool (targets, classes)
    tables: list[np.ndarray]  # for each scan, each code's target or IGNORED. The last entry is IGNORED
    counts: np.ndarray  # (pieces of the store, targets)

    def of(self, scan: int, codes: np.ndarray) -> np.ndarray:
        table = self.tables[scan]
        return table[np.minimum(codes.astype(np.intp), len(table) - 1)]


@dataclass(frozen=True)
class SceneBatch(Batch):
    """The labelled points come first."""

    members: Tensor | None = None

    def target_for(self, logits: Tensor) -> Tensor:
        """Among the classes that a point's label allows, the one that the network prefers."""
        if self.members is None:
            return self.target
        return logits.detach().masked_fill(~self.members[self.target], -math.inf).argmax(2)

    def logits(self, network: Network) -> Tensor:
        network.labelled = self.target.shape[1]
        return network(self.points)


class Placing(NamedTuple):
    """A crop's `middle` goes to its `place`, and it turns about that."""

    middle: np.ndarray
    turn: np.ndarray
    place: np.ndarray


Crop = tuple[int, np.ndarray, Placing]  # with its scan's number, and its rows


class Crops:
    """The `usable` pieces of a store, ready to be drawn from. It stands in for `Batches`."""

    def __init__(
        self, store: SceneStore, targets: Targets, usable: np.ndarray, recipe: Recipe, device: torch.device
    ) -> None:
        self.store, self.targets, self.usable, self.recipe, self.device = store, targets, usable, recipe, device
        totals = targets.counts[usable].sum(0)
        # A class with only a handful of points would otherwise take up much of every step.
        self.weights = (totals / totals.sum() + 1e-3) ** -float(recipe.balance)
        piece_weights = targets.counts @ self.weights * usable
        self.marks, self.sector_weights = np.cumsum(piece_weights), np.zeros((len(store.scans), SECTORS))
        if store.side is None:
            np.add.at(self.sector_weights, (store.pieces["scan"], store.pieces["x"]), piece_weights)

    def __len__(self) -> int:
        points = int(self.store.pieces["points"][self.usable].sum())
        return max(math.ceil(points / self.recipe.points), _LEAST_STEPS * self.recipe.batch)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """For each crop, a number from 0 to 1 that says where it is taken."""
        return rng.random(len(self))

    def draw(self, clouds: np.ndarray, points: int, rng: np.random.Generator, *, augment: bool, views: bool) -> Batch:
        crops, targets = [], []
        for scan, rows, placing in (self._wedges if self.store.side is None else self._squares)(clouds, rng):
            kept = min(1, points / len(rows)) * (_SPARSEST ** rng.random() if rng.random() < self.recipe.sparse else 1)
            if kept < 1:
                rows = rows.take(np.flatnonzero(rng.random(len(rows), np.float32) < kept), axis=0)
            targets.append(self.targets.of(scan, rows[:, -1]))
            crops.append(self._moved(rows, placing, rng, augment))
        target = np.concatenate([np.empty(0, np.int16), *targets])
        chances = np.append(self.weights, 0).astype(np.float32)[target]
        wanted = self.recipe.labelled_points * len(clouds)
        labelled = rng.random(len(target), np.float32) * (chances.sum() / wanted if wanted else 0) < chances
        if not labelled.any():  # the crops came out where the labels are ignored
            return self.draw(rng.random(len(clouds)), points, rng, augment=augment, views=views)
        return self._batch(np.concatenate(crops), target, labelled)

    def windows(self, most: int) -> Iterator[SceneBatch]:
        """Whole sweeps, or windows of a map, as they are: evenly spread, and each with all its labels."""
        pieces = self.store.pieces[self.usable]
        size = SECTORS if self.store.side is None else _WINDOW_SQUARES
        places = np.column_stack([pieces["scan"], pieces["x"] // size, pieces["y"] // size])
        numbers = np.unique(places, axis=0, return_inverse=True)[1].ravel()
        scored = np.unique(numbers[self.targets.counts[self.usable].any(1)])
        for number in scored[np.unique(np.linspace(0, len(scored) - 1, most).astype(int))]:
            chosen = pieces[numbers == number]
            rows = self.store.read(chosen)
            target = self.targets.of(chosen["scan"][0], rows[:, -1])
            yield self._batch(rows[:, :-1], target, target != IGNORED)

    def _batch(self, scan: np.ndarray, target: np.ndarray, labelled: np.ndarray) -> SceneBatch:
        first, members = np.flatnonzero(labelled), self.targets.members
        scan = scan.take(np.concatenate([first, np.flatnonzero(~labelled)]), axis=0)
        points, classes, sets = (torch.from_numpy(x).to(self.device) for x in (scan, target[first], members))
        undecided = len(members) > members.shape[1]
        return SceneBatch(points[None], None, None, classes[None].long(), members=sets if undecided else None)

    def _squares(self, draws: np.ndarray, rng: np.random.Generator) -> Iterator[Crop]:
        side = self.store.side
        assert side is not None
        for slot, piece in enumerate(self.store.pieces[_drawn(self.marks, draws)]):
            own = self.store.pieces_of(piece["scan"])
            pieces = self.store.pieces[own][self.usable[own]]
            x, y = (piece[axis] - rng.integers(_CROP_SQUARES) for axis in "xy")
            inside = (pieces["x"] >= x) & (pieces["x"] < x + _CROP_SQUARES)
            rows = self.store.read(pieces[inside & (pieces["y"] >= y) & (pieces["y"] < y + _CROP_SQUARES)])
            middle = np.array([(x + _CROP_SQUARES / 2) * side, (y + _CROP_SQUARES / 2) * side, rows[0, 2]])
            turn = self._mirror(rng) @ _turn(rng.uniform(0, 2 * np.pi) if self.recipe.rotate != "none" else 0)
            place = rng.uniform(0, side, 3) + np.array([slot * 4 * _CROP_SQUARES * side, 0, 0])
            yield piece["scan"], rows, Placing(middle, turn, place)

    def _wedges(self, draws: np.ndarray, rng: np.random.Generator) -> Iterator[Crop]:
        """Most steps keep the sensor's x axis along the vehicle, since where the road lies is worth knowing."""
        count, phase = max(1, SECTORS // len(draws)), rng.integers(SECTORS)
        turned = self.recipe.rotate != "none" and rng.random() < _ANY_HEADING
        for slot, draw in enumerate(draws):
            mirror = self._mirror(rng)
            steps = rng.integers(SECTORS) if turned else rng.integers(2) * SECTORS // 2 * self.recipe.mirror
            # The sectors that the mirror and the turn take to this slot's.
            sectors = phase + slot * count + np.arange(count) - steps
            sectors = (sectors if mirror[1, 1] > 0 else -1 - sectors) % SECTORS
            if (marks := np.cumsum(self.sector_weights[:, sectors].sum(1)))[-1] > 0:
                own = self.store.pieces_of(scan := int(_drawn(marks, draw)))
                pieces = self.store.pieces[own]
                rows = self.store.read(pieces[self.usable[own] & np.isin(pieces["x"], sectors)])
                if (share := rng.uniform(*_NEAREST_SHARES)) < 1:
                    squares = rows[:, 0] ** 2 + rows[:, 1] ** 2
                    rows = rows.take(np.flatnonzero(squares <= np.quantile(squares[::8], share)), axis=0)
                turn = mirror @ _turn((steps + rng.uniform(-1, 1)) * 2 * np.pi / SECTORS)
                yield scan, rows, Placing(np.zeros(3), turn, np.zeros(3))

    def _mirror(self, rng: np.random.Generator) -> np.ndarray:
        return np.diag([1, -1 if self.recipe.mirror and rng.random() < 0.5 else 1, 1])

    def _moved(self, rows: np.ndarray, placing: Placing, rng: np.random.Generator, augment: bool) -> np.ndarray:
        """A crop's points in their place, without their codes. One matrix moves all of a row."""
        steps, side = self.store.steps, self.store.side
        matrix = np.eye(steps.width + 1, steps.width)
        level, height = (1 + self.recipe.stretch * augment) ** rng.uniform(-1, 1, 2)
        matrix[:3, :3] = placing.turn * [level, level, math.sqrt(level * height)]
        shift = placing.place - placing.middle @ matrix[:3, :3]
        if normals := steps.columns("normals"):
            matrix[normals.start : normals.stop, normals.start : normals.stop] = placing.turn
        for channel in ("intensity", "colors") if augment else ():
            matrix[:, steps.columns(channel)] *= math.exp(rng.normal(0, _CHANNEL_GAIN))
        for channel in ("intensity", "returns"):
            matrix[:, steps.columns(channel)] *= rng.random() >= _WITHOUT_CHANNEL
        if side is None and augment:
            matrix[:2, 2], shift[2] = rng.normal(0, _SENSOR_TILT, 2), rng.normal(0, _SENSOR_HEIGHT)
        moved = rows @ matrix.astype(np.float32)
        for axis in np.flatnonzero(shift):
            moved[:, axis] += shift[axis]
        if side is not None and augment and rng.random() < 0.5:
            moved[:, 2] += _hills(moved[:, :2] - placing.place[:2].astype(np.float32), side * _CROP_SQUARES, rng)
        return moved


def _drawn(marks: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Where numbers from 0 to 1 fall among the running sums of some weights."""
    return np.searchsorted(marks, draws * marks[-1], side="right")


def _turn(angle: float | np.ndarray) -> np.ndarray:
    cosine, sine = np.cos(angle), np.sin(angle)
    return np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])


def _hills(xy: np.ndarray, length: float, rng: np.random.Generator) -> np.ndarray:
    """A slope and a wave to add to the heights, so that a flat country teaches a hilly one too. Walls stay upright."""
    slope, wave = rng.normal(0, _HILL_SLOPE, 2), rng.normal(0, 2 * np.pi / length, 2)
    along, phase = (xy @ np.column_stack([slope, wave]).astype(np.float32)).T
    return along + np.sin(phase) * np.float32(rng.normal(0, _HILL_SLOPE) / max(np.hypot(*wave), 1 / length))
