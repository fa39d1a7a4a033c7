"""Small real-valued networks as one would deploy them: one cloud, norms folded away, and every index given."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import fpsample
import numpy as np
import torch
from pykdtree.kdtree import KDTree
from torch import Tensor, nn

from poem_models.geometry import ball_query, farthest_points, group, nearest
from poem_models.networks.poemnet import CANDIDATES, Shape

CLASSES = 40


def layers(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))


class NarrowPointNet(nn.Module):
    """No T-Nets, on the first 256 points. Channels come first, since a pool over them is quicker so."""

    def __init__(self, body: Sequence[int], head: Sequence[int]) -> None:
        super().__init__()
        self.body = nn.Sequential(*(part for pair in pairwise((3, *body)) for part in (nn.Conv1d(*pair, 1), nn.ReLU())))
        self.head = nn.Sequential(layers(body[-1], *head), nn.Linear(head[-1], CLASSES))

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.body(points).amax(2))


def indices(xyz: Tensor, centres: Sequence[int], radius: float, patch: int, neighbours: int) -> list[Tensor]:
    """For each level of one cloud: its centres among the level below, and their neighbours below and beside."""
    found = []
    for count in centres:
        picks = farthest_points(xyz, count)
        here = group(xyz, picks)
        below = nearest(xyz, here, neighbours) if found else ball_query(xyz, here, radius, patch)
        found += [picks[0], below[0], nearest(here, here, min(neighbours, count // 2))[0]]
        xyz = here
    return found


def _rise(h: Tensor, index: Tensor, own: Tensor | None = None) -> Tensor:
    return (h[index].amax(1) - (h if own is None else h[own])).relu()


class Residual(nn.Module):
    """Three levels of shortcuts and maxima over neighbours, where one product reads both features and position."""

    CENTRES, BLOCKS, RADIUS, PATCH, NEIGHBOURS = (256, 64, 16), (1, 2, 1), 0.2, 16, 12

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.stem, self.place = nn.Sequential(layers(3, width // 2), nn.Linear(width // 2, width)), layers(3, width)
        self.down = nn.ModuleList(nn.Linear(size + 3, 2 * size) for size in widths[:-1])
        self.mixes, self.units = nn.ModuleList(), nn.ModuleList()
        for size, blocks in zip(widths, self.BLOCKS, strict=True):
            self.mixes.append(nn.ModuleList(nn.Linear(size + 3, size) for _ in range(blocks)))
            self.units.append(nn.ModuleList(layers(size, size) for _ in range(blocks + 1)))
        self.cloud, self.logits = layers(8 * width, 8 * width), nn.Linear(8 * width, CLASSES)

    def given(self, cloud: Tensor) -> list[Tensor]:
        return [cloud[0], *indices(cloud, self.CENTRES, self.RADIUS, self.PATCH, self.NEIGHBOURS)]

    def forward(self, xyz: Tensor, *found: Tensor) -> Tensor:
        for level, (mixes, units) in enumerate(zip(self.mixes, self.units, strict=True)):
            picks, below, beside = found[3 * level : 3 * level + 3]
            centres = xyz[picks]
            if level == 0:
                edges = self.stem((xyz[below] - centres[:, None]).flatten(0, 1))
                x = edges.unflatten(0, below.shape).amax(1).relu() + self.place(centres)
            else:
                rise = _rise(self.down[level - 1](torch.cat([x, xyz], 1)), below, picks)
                x = torch.cat([x[below].amax(1), x[picks]], 1) + rise
            xyz, x = centres, x + units[0](x)
            for mix, unit in zip(mixes, units[1:], strict=True):
                x = x + _rise(mix(torch.cat([x, xyz], 1)), beside)
                x = x + unit(x)
        x = torch.cat([x.amax(0, keepdim=True), x.mean(0, keepdim=True)], 1)
        return self.logits(x + self.cloud(x))


class Twin(nn.Module):
    """poemnet with real layers. A ReLU stands in for its PReLU, which can only make it quicker."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, widths = shape, [shape.width << level for level in range(len(shape.centres))]
        self.stem, self.place = nn.Linear(4, shape.width), layers(3, shape.width)
        self.down = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.levels = nn.ModuleList(nn.ModuleList(nn.Linear(w, w) for _ in range(shape.depth)) for w in widths)
        self.cloud, self.logits = layers(2 * widths[-1], 2 * widths[-1]), nn.Linear(2 * widths[-1], CLASSES)

    def given(self, cloud: Tensor) -> list[Tensor]:
        shape = self.shape
        found = indices(cloud, shape.centres, shape.radius, shape.patch, shape.neighbours)
        return [cloud[0], *(index for number, index in enumerate(found) if number % 3 < 2 or shape.depth > 1)]

    def forward(self, xyz: Tensor, *found: Tensor) -> Tensor:
        given = iter(found)
        for level, blocks in enumerate(self.levels):
            picks, below = next(given), next(given)
            if level == 0:
                centres = xyz[picks]
                steps = (xyz[below] - centres[:, None]).flatten(0, 1)
                edges = self.stem(torch.cat([steps, (steps * steps).sum(1, keepdim=True)], 1))
                x = edges.unflatten(0, below.shape).amax(1).relu() + self.place(centres)
            else:
                x = torch.cat([x[below].amax(1), x[picks]], 1) + _rise(self.down[level - 1](x), below, picks)
            beside = next(given) if len(blocks) > 1 else None
            for number, block in enumerate(blocks):
                x = x + (_rise(block(x), beside) if number % 2 else block(x).relu())
        x = torch.cat([x.amax(0, keepdim=True), x.mean(0, keepdim=True)], 1)
        return self.logits(x + self.cloud(x))


def _by_tree(xyz: np.ndarray, centres: np.ndarray, count: int, radius: float | None = None) -> np.ndarray:
    return KDTree(xyz).query(centres, count, distance_upper_bound=radius, sqr_dists=True)[1]


def _by_product(xyz: np.ndarray, centres: np.ndarray, count: int, radius: float | None = None) -> np.ndarray:
    squares = np.einsum("pc,pc->p", xyz, xyz) - 2 * centres @ xyz.T
    return np.argpartition(squares, count - 1, axis=1)[:, :count]


def library_searches(shape: Shape) -> list[Callable[[np.ndarray], object]]:
    """Ways to do a twin's sampling and searches with libraries. They spare it the padding of a short list."""

    def searching(patches: Callable, neighbours: Callable) -> Callable[[np.ndarray], object]:
        def search(xyz: np.ndarray) -> object:
            first = shape.centres[0]
            centres = xyz[fpsample.fps_sampling(xyz[: CANDIDATES * first], first, 0)]
            found = [patches(xyz, centres, shape.patch, shape.radius)]
            # A later level's centres are the first of these, so its neighbours below are known already.
            for count in shape.centres if shape.depth > 1 else shape.centres[:-1]:
                found.append(neighbours(centres[:count], centres[:count], min(shape.neighbours, count // 2)))
            return found

        return search

    return [searching(a, b) for a in (_by_tree, _by_product) for b in (_by_tree, _by_product)]
