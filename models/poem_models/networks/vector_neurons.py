"""Vector neurons (Deng et al., ICCV 2021): layers that commute with every rotation and reflection.

A feature is C vectors of D coordinates, held as a list of D tensors (..., C). Every tensor is then an ordinary table
with its channels last, and a layer's weights act on each coordinate alike.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from poem_models.geometry import group, mean_pool, nearest
from poem_models.layers import BatchNorm, Linear, concatenate

Vectors = Sequence[Tensor]

EPSILON = 1e-6
SLOPE = 0.2
# Under the root, this keeps the gradient of a zero vector's length finite. It is far too small to change any other.
_TINY = 1e-30


def dot(first: Vectors, second: Vectors) -> Tensor:
    return reduce(torch.add, (a * b for a, b in zip(first, second, strict=True)))


def join(*features: Vectors) -> Vectors:
    return [concatenate(parts) for parts in zip(*features, strict=True)]


def inner_products(vectors: Vectors, frame: Vectors) -> Tensor:
    """The invariants (..., F * C) between each of a frame's F vectors and each of C others."""
    axes = range(frame[0].shape[-1])
    return concatenate([dot(vectors, [coordinate[..., axis : axis + 1] for coordinate in frame]) for axis in axes])


class VectorUnit(nn.Module):
    """A linear map, batch norm of the vectors' lengths, and a leaky rectifier along learned directions.

    With `shared`, all channels have one direction.
    """

    def __init__(self, inputs: int, outputs: int, *, shared: bool = False) -> None:
        super().__init__()
        self.linear = Linear(inputs, outputs)
        self.directions = Linear(inputs, 1 if shared else outputs)
        self.norm = BatchNorm(outputs)

    def forward(self, vectors: Vectors) -> Vectors:
        return self.activate([self.linear(x) for x in vectors], [self.directions(x) for x in vectors])

    def activate(self, mapped: Vectors, directions: Vectors) -> Vectors:
        lengths = (dot(mapped, mapped) + _TINY).sqrt() + EPSILON
        stretch = self.norm(lengths) / lengths
        mapped = [x * stretch for x in mapped]
        against = (1 - SLOPE) * dot(mapped, directions).clamp(max=0) / (dot(directions, directions) + EPSILON)
        return [x - against * direction for x, direction in zip(mapped, directions, strict=True)]


class VectorEdges(nn.Module):
    """The mean, over each point's nearest neighbours j in feature space, of vector units of (V_j - V_i, V_i)."""

    def __init__(self, inputs: int, outputs: int, *, units: int = 1) -> None:
        super().__init__()
        self.first = VectorUnit(2 * inputs, outputs)
        self.others = nn.Sequential(*(VectorUnit(outputs, outputs) for _ in range(units - 1)))

    def forward(self, vectors: Vectors, neighbours: int) -> Vectors:
        flat = concatenate(vectors)
        index = nearest(flat, flat, neighbours)
        if self.training:
            layers = (self.first.linear, self.first.directions)
            edges = self.first.activate(*([_edge_product(layer, x, index) for x in vectors] for layer in layers))
        else:
            edges = self.first([concatenate([group(x, index) - x[:, :, None], x[:, :, None]]) for x in vectors])
        return [mean_pool(x) for x in self.others(edges)]


def _edge_product(linear: Linear, x: Tensor, index: Tensor) -> Tensor:
    """A (x_j - x_i) + B x_i, from products taken once for each point."""
    for_neighbour, for_centre = linear.weight.chunk(2, dim=1)
    by_point = F.linear(x, for_neighbour)
    return group(by_point, index) + (F.linear(x, for_centre) - by_point)[:, :, None]


class LearnedFrame(nn.Module):
    """Three vectors for each point that turn with the cloud. They are not made orthonormal."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.units = nn.Sequential(VectorUnit(inputs, inputs // 2), VectorUnit(inputs // 2, inputs // 4))
        self.axes = Linear(inputs // 4, 3)

    def forward(self, vectors: Vectors) -> Vectors:
        return [self.axes(x) for x in self.units(vectors)]
