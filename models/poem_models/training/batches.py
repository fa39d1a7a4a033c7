"""Drawing and augmenting batches. All randomness comes from the generator passed in, so a run can be replayed."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from poem_models.data import Split
from poem_models.networks.base import Network
from poem_models.recipe import Recipe
from poem_runtime.preparation.preprocess import to_frame
from poem_runtime.preparation.rotations import rotate

_PREPARED_AT_ONCE = 32


@dataclass(frozen=True)
class Batch:
    points: Tensor
    features: Tensor | None  # rows of the network's `prepare`, if it has one
    category: Tensor | None
    target: Tensor

    def target_for(self, logits: Tensor) -> Tensor:
        """A thinned segmenter labels the first points only."""
        return self.target if self.target.ndim == 1 else self.target[:, : logits.shape[1]]

    def logits(self, network: Network) -> Tensor:
        if self.features is None:
            return network(self.points, self.category)
        return network.forward_prepared(self.features, self.category)  # type: ignore[operator]


class Batches:
    """A split, ready to be drawn from.

    A network may define any of these:

    - `prepare(points)`, fixed features for each point, with `forward_prepared`. Unless clouds are to be rotated, the
      features are computed once, and take the place of augmentation.
    - `thin(fraction)`, its own way to do less work in training mode. It then always gets whole clouds.
    - `centred`, true if it relies on the origin, so that clouds must not be shifted.
    """

    def __init__(self, split: Split, network: Network, recipe: Recipe, device: torch.device) -> None:
        self.split, self.recipe, self.device = split, recipe, device
        self.preprocessing = split.description.preprocessing
        self.points = split.points
        self.features: Tensor | None = None
        self.thin = getattr(network, "thin", None)
        self.shift = 0 if getattr(network, "centred", False) else recipe.shift
        if recipe.prepare and recipe.rotate == "none" and (prepare := getattr(network, "prepare", None)):
            self.points = self._posed(split.points, np.random.default_rng(recipe.seed))
            for first in range(0, len(split), _PREPARED_AT_ONCE):
                with torch.no_grad():
                    rows = prepare(self._tensor(self.points[first : first + _PREPARED_AT_ONCE]))
                if self.features is None:
                    self.features = torch.empty(len(split), *rows.shape[1:], dtype=torch.float16)
                self.features[first : first + len(rows)] = rows

    def __len__(self) -> int:
        return len(self.split)

    def draw(self, clouds: np.ndarray, points: int, rng: np.random.Generator, *, augment: bool) -> Batch:
        rows = rng.permutation(self.points.shape[1])
        if self.thin:
            self.thin(points / len(rows))
        else:
            rows = rows[:points]
        whole = self.points[clouds]
        if self.features is None:
            whole = self._posed(self._stretched(whole, rng) if augment else whole, rng)
        sample = whole.take(rows, axis=1)
        if augment and self.features is None:
            sample[..., :3] += rng.uniform(-self.shift, self.shift, (len(clouds), 1, 3))
        labels, parts = self.split.labels[clouds], self.split.parts
        return Batch(
            self._tensor(sample),
            None if self.features is None else self.features[clouds][:, rows].to(self.device, torch.float32),
            self._tensor(labels) if self.split.description.categories else None,
            self._tensor(labels if parts is None else parts[clouds[:, None], rows]),
        )

    def _stretched(self, clouds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        factors = ((1 + self.recipe.stretch) ** rng.uniform(-1, 1, (len(clouds), 3, 1))).astype(np.float32)
        if self.preprocessing.normalisation == "unit-sphere":
            squared_radius = (np.square(clouds[..., :3]) @ np.square(factors)).max(1, keepdims=True)
            factors /= np.sqrt(np.maximum(squared_radius, 1e-12))
        clouds[..., :3] = clouds[..., :3] @ (factors * np.eye(3, dtype=np.float32))
        return clouds

    def _posed(self, clouds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return to_frame(rotate(clouds, self.recipe.rotate, rng, self.preprocessing), self.preprocessing)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)
