"""Drawing and augmenting batches. All randomness comes from the generator passed in, so a run can be replayed."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from poem_models.data import Split
from poem_models.networks.base import Network
from poem_models.recipe import Recipe
from poem_models.training import scanning
from poem_runtime.preparation.preprocess import to_frame
from poem_runtime.preparation.rotations import random_rotations, upright

_PREPARED_AT_ONCE = 32


@dataclass(frozen=True)
class Batch:
    points: Tensor
    features: Tensor | None  # rows of the network's `prepare`, if it has one
    category: Tensor | None
    target: Tensor
    shares: Tensor | None = None  # of each class in a cloud, where some are mixtures or outliers

    def target_for(self, logits: Tensor) -> Tensor:
        """A thinned segmenter labels the first points only."""
        return self.target if self.target.ndim == 1 else self.target[:, : logits.shape[1]]

    def logits(self, network: Network) -> Tensor:
        if self.features is None:
            return network(self.points, self.category)
        return network.forward_prepared(self.features, self.category)


class Batches:
    """A split, ready to be drawn from. A network's prepared features take the place of augmentation."""

    def __init__(self, split: Split, network: Network, recipe: Recipe, device: torch.device) -> None:
        self.split, self.network, self.recipe, self.device = split, network, recipe, device
        self.preprocessing = split.description.preprocessing
        self.points = split.points
        self.counts = np.full(len(split), split.points.shape[1]) if split.counts is None else split.counts
        self.to_z_up = upright(self.preprocessing.up, "z").astype(np.float32)
        self.features: Tensor | None = None
        varies = recipe.rotate != "none" or recipe.scans or recipe.sparse or recipe.outliers or recipe.mix
        if recipe.prepare and network.prepares and not varies:
            self.points = to_frame(split.points, self.preprocessing)
            for first in range(0, len(split), _PREPARED_AT_ONCE):
                with torch.no_grad():
                    rows = network.prepare(self._tensor(self.points[first : first + _PREPARED_AT_ONCE]))
                if self.features is None:
                    self.features = torch.empty(len(split), *rows.shape[1:], dtype=torch.float16)
                self.features[first : first + len(rows)] = rows

    def __len__(self) -> int:
        return len(self.split)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """As many clouds as there are. Each comes as often as its share asks, rounded up or down."""
        labels = self.split.labels
        if self.split.parts is not None or not self.recipe.balance:
            return rng.permutation(len(labels))
        shuffled = rng.permutation(len(labels))
        shares = np.cumsum(np.bincount(labels)[labels[shuffled]] ** -float(self.recipe.balance))
        marks = (np.arange(len(labels)) + rng.random()) * (shares[-1] / len(labels))
        return rng.permutation(shuffled[np.searchsorted(shares[:-1], marks)])

    def draw(self, clouds: np.ndarray, points: int, rng: np.random.Generator, *, augment: bool, views: bool) -> Batch:
        """`views` makes some clouds sparse or scanned. `augment` distorts all, and makes outliers and mixtures."""
        total, fixed = self.points.shape[1], self.features is not None
        if self.network.thins:
            self.network.thin(points / total)
        length = total if self.network.thins else min(points, total)
        labels, parts, shuffle = self.split.labels[clouds], self.split.parts, rng.permutation(total)
        rows, sample = np.tile(shuffle, (len(clouds), 1)), self.points[clouds].take(shuffle, axis=1)
        shares = None
        if augment and parts is None and (self.recipe.outliers or self.recipe.mix):
            shares = (labels[:, None] == np.arange(self.network.spec.classes)).astype(np.float32)
        for place, (count, chance) in enumerate(zip(self.counts[clouds], rng.random(len(clouds)), strict=True)):
            if shares is not None and chance > 1 - self.recipe.outliers:
                shares[place] = 1 / shares.shape[1]  # it should look as much like one class as like any other
                self._make_outlier(sample[place], rng)
            elif count < total or (views and chance < self.recipe.scans + self.recipe.sparse):
                self._view(sample[place], rows[place], count, chance if views else 1, rng)
        if not fixed:
            sample = to_frame(self._moved(sample, rng, augment), self.preprocessing)
        if shares is not None:
            _mix(sample, shares, int(self.recipe.mix * len(clouds)), rng)
        if augment and not fixed and not self.network.centred:
            shifts = np.zeros((len(clouds), sample.shape[2]), np.float32)
            shifts[:, :3] = rng.uniform(-self.recipe.shift, self.recipe.shift, (len(clouds), 3))
            sample += np.tile(shifts, total).reshape(sample.shape)  # NumPy broadcasts slowly along a short axis
        chosen = clouds[:, None], rows[:, :length]
        return Batch(
            self._tensor(sample[:, :length]),
            None if self.features is None else self.features[chosen].to(self.device, torch.float32),
            self._tensor(labels) if self.split.description.categories else None,
            self._tensor(labels if parts is None else parts[chosen]),
            None if shares is None else self._tensor(shares),
        )

    def _view(self, cloud: np.ndarray, rows: np.ndarray, count: int, chance: float, rng: np.random.Generator) -> None:
        """Keep some of a shuffled cloud's distinct points, and fill it up again as the input pipeline does."""
        recipe, kept = self.recipe, np.flatnonzero(rows < count)
        seen = cloud.take(kept, axis=0)
        if chance < recipe.scans:
            middle = seen[:, :3].mean(0) if self.preprocessing.normalisation == "none" else 0
            visible, measured = scanning.scanned((seen[:, :3] - middle) @ self.to_z_up, recipe.fewest_points, rng)
            kept, seen = kept[visible], seen.take(visible, axis=0)
            seen[:, :3] = measured @ self.to_z_up.T + middle
        elif chance < recipe.scans + recipe.sparse:
            kept = kept[: scanning.few_rows(count, recipe.fewest_points, rng)]
            seen = seen[: len(kept)]
        if len(kept) < count or chance < recipe.scans:
            self._centre(seen)
        cycle = np.arange(len(cloud)) % len(kept)
        cloud[:], rows[:] = seen.take(cycle, axis=0), rows[kept[cycle]]

    def _make_outlier(self, cloud: np.ndarray, rng: np.random.Generator) -> None:
        """It takes the size and the channels of the cloud that it replaces."""
        count = len(cloud) if rng.random() < 0.75 else scanning.few_rows(len(cloud), self.recipe.fewest_points, rng)
        xyz = scanning.outlier(count, rng) @ self.to_z_up.T
        xyz -= xyz.mean(0)
        xyz *= cloud[:, :3].std() / (xyz.std() or 1)
        cloud[:, :3] = xyz.take(np.arange(len(cloud)) % count, axis=0)

    def _centre(self, cloud: np.ndarray) -> None:
        if self.preprocessing.normalisation != "none":
            cloud[:, :3] -= np.full(len(cloud), 1 / len(cloud), np.float32) @ cloud[:, :3]

    def _moved(self, clouds: np.ndarray, rng: np.random.Generator, augment: bool) -> np.ndarray:
        """Stretched, mirrored, scaled back to radius 1 and turned, all by one matrix for each cloud."""
        recipe, steps = self.recipe, self.preprocessing
        factors = np.ones((len(clouds), 3, 1), np.float32)
        if augment:
            factors *= (1 + recipe.stretch) ** rng.uniform(-1, 1, factors.shape)
        if augment and recipe.mirror:
            factors[:, int(steps.up.endswith("x"))] *= rng.choice((-1, 1), (len(clouds), 1))
        turns = random_rotations(len(clouds), recipe.rotate, rng, steps.up).astype(np.float32)
        if normals := steps.columns("normals"):
            columns = clouds[..., normals.start : normals.stop]
            columns[:] = columns @ (np.sign(factors) * turns)
        if steps.normalisation == "unit-sphere":
            squared_radius = (np.square(clouds[..., :3]) @ np.square(factors)).max(1, keepdims=True)
            factors /= np.sqrt(np.maximum(squared_radius, 1e-12))
            if augment and not self.network.centred:  # one point decides the radius, so that is unsure too
                factors *= (1 + recipe.shift) ** rng.uniform(-1, 1, (len(clouds), 1, 1))
        clouds[..., :3] = clouds[..., :3] @ (factors * turns)
        return clouds

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)


def _mix(clouds: np.ndarray, shares: np.ndarray, count: int, rng: np.random.Generator) -> None:
    """In the first `count` clouds, what lies beyond a plane gives way to another cloud's points there.

    The plane cuts off up to half, and the classes are mixed as the points are. No one part can then decide a class.
    """
    for place in range(count):
        pair = clouds[[place, -1 - place]]
        depths = pair[..., :3] @ rng.standard_normal(3, np.float32)
        beyond = depths < np.sort(depths[0, :128])[int(min(128, depths.shape[1]) * rng.uniform(0, 0.5))]
        beyond[0] = ~beyond[0]
        rows, sources = np.divmod(np.flatnonzero(beyond.T), 2)  # in turn, so that the result is still shuffled
        chosen = (sources * depths.shape[1] + rows)[np.arange(depths.shape[1]) % len(rows)]
        clouds[place] = pair.reshape(-1, pair.shape[2]).take(chosen, axis=0)
        shares[place] += (shares[-1 - place] - shares[place]) * sources.mean()
