"""The neural implicit embedding (Fujiwara and Hashimoto, CVPR 2020): a local distance field as a few weights.

The distance to the cloud is sampled at fixed offsets X around a point, and fitted by an extreme learning machine: one
fixed random layer W, and output weights found by ridge regression. Those weights describe the point.

    H = relu([X, s] W)        s is the standard deviation of X's entries, and acts as the bias
    weights = (H'H + s^2 I)^-1 H' distances

The bias and the ridge term both scale with X, so scaling the cloud and the radius together changes nothing.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from poem_models.geometry import distance_field, full_precision
from poem_runtime.errors import PoemError
from poem_runtime.frames import ball_samples


class ImplicitEmbedding(nn.Module):
    """Maps coordinates (batch, points, 3) to (batch, points, outputs). Its constants are saved with the model.

    The weights are highly redundant. With `components`, only their coordinates along that many leading right singular
    vectors of H are returned; those carry the most of the fitted field.
    """

    offsets: Tensor  # (samples, 3)
    hidden_layer: Tensor  # (4, hidden)
    solver: Tensor  # (samples, outputs)
    directions: Tensor | None  # (components, hidden)

    def __init__(
        self, radius: float = 0.3, samples: int = 512, hidden: int = 256, components: int | None = None
    ) -> None:
        super().__init__()
        if not 0 < radius < math.inf or samples < 1 or hidden < 4:
            raise PoemError(
                f"an embedding needs a positive radius, 1 or more samples and 4 or more hidden units, "
                f"found {radius}, {samples} and {hidden}"
            )
        if components is not None and not 1 <= components <= min(samples, hidden):
            raise PoemError(f"this embedding has 1 to {min(samples, hidden)} components, not {components}")
        self.outputs = components or hidden
        random_layer = np.random.RandomState(1).uniform(-1, 1, (hidden, 4))
        self.register_buffer("offsets", torch.from_numpy(radius * ball_samples(samples)).float())
        self.register_buffer("hidden_layer", torch.from_numpy(np.linalg.qr(random_layer)[0].T.copy()).float())

        # With H = U S V', the ridge solution is V S / (S^2 + s^2) U'.
        left, singular, right = torch.linalg.svd(self.activations(self.offsets.double()), full_matrices=False)
        solver = left * (singular / (singular.square() + self.spread**2))
        solver = solver @ right if components is None else solver[:, :components]
        self.register_buffer("solver", solver.float().contiguous())
        self.register_buffer("directions", None if components is None else right[:components].float().contiguous())

    @property
    def spread(self) -> float:
        return self.offsets.double().std(correction=0).item()

    def activations(self, offsets: Tensor) -> Tensor:
        """The hidden layer's output (m, hidden) at offsets (m, 3) from a point."""
        layer = self.hidden_layer.to(offsets.dtype)
        return (offsets @ layer[:3] + self.spread * layer[3]).relu()

    def forward(self, xyz: Tensor, count: int | None = None) -> Tensor:
        """With `count`, only that many of the first points are embedded."""
        # The solver's large entries of both signs nearly cancel, which half precision cannot follow.
        with full_precision(xyz):
            return distance_field(xyz, self.offsets, count) @ self.solver

    def reconstruct(self, embedded: Tensor, offsets: Tensor) -> Tensor:
        """The distances (..., m) that embeddings (..., outputs) stand for, at any offsets (m, 3) in the ball."""
        weights = embedded if self.directions is None else embedded @ self.directions
        return weights @ self.activations(offsets).T


def implicit_embedding(xyz: Tensor, radius: float = 0.3, samples: int = 512, hidden: int = 256) -> Tensor:
    """The embedding (batch, points, hidden) of coordinates (batch, points, 3), with the same constants every time.

    This solves for the constants on each call. Inside a network, use `ImplicitEmbedding`.
    """
    return ImplicitEmbedding(radius, samples, hidden).to(xyz)(xyz)
