"""The float twin of poemnet-scene in its usual form, with norms folded and ReLU, and what it is given for free.

It gets every index, and also every measured feature, so its time is only that of its layers.
"""

import numpy as np
import torch
from torch import Tensor, nn

from poem_models.networks.scene import SceneNet
from poem_models.voxels import cell_mean, grid_neighbours, voxelise

CHILDREN = 8


def _greatest(x: Tensor, index: Tensor, by_column: bool) -> Tensor:
    """`index` is (neighbours, rows). Which form ONNX Runtime does quicker depends on the sizes."""
    if not by_column:
        return x[index].amax(0)
    most = x[index[0]]
    for column in range(1, len(index)):
        most = torch.maximum(most, x[index[column]])
    return most


class SceneTwin(nn.Module):
    def __init__(self, network: SceneNet, by_column: bool) -> None:
        super().__init__()
        self.by_column, self.depth = by_column, len(network.levels)
        self.layers = nn.ModuleDict(
            (name.removesuffix(".linear").replace(".", "_"), nn.Linear(*reversed(layer.weight.shape)))
            for name, layer in network.named_modules()
            if hasattr(layer, "pool")
        )

    def block(self, name: str, x: Tensor, neighbours: Tensor | None = None) -> Tensor:
        if name not in self.layers:
            return x
        y = self.layers[name](x)
        if neighbours is not None:
            y = _greatest(y, neighbours, self.by_column) - y
        return (x if x.shape[1] == y.shape[1] else x[:, : y.shape[1]]) + y.relu()

    def forward(self, points: Tensor, *given: Tensor) -> Tensor:
        measured, neighbours, parents, children = given[::4], given[1::4], given[2::4], given[3::4]
        passed: list[Tensor] = []
        for level in range(self.depth):
            x = self.layers[f"levels_{level}_stem"](measured[level]).relu()
            if level:
                finer = _greatest(passed[-1], children[level - 1], self.by_column)
                x = x + (finer if finer.shape[1] == x.shape[1] else torch.cat([finer, finer], 1))
            x = self.block(f"levels_{level}_own", x)
            passed.append(self.block(f"levels_{level}_around", x, neighbours[level]))
        x = passed[-1]
        for level in reversed(range(self.depth)):
            if level + 1 < self.depth:
                x = passed[level] + self.block(f"levels_{level}_narrowing", x)[parents[level + 1]]
            x = self.block(f"levels_{level}_last", self.block(f"levels_{level}_around_again", x, neighbours[level]))
        hidden = self.layers["head_point"](points) + self.layers["head_cell"](x)[parents[0]]
        return self.layers["head_logits"](hidden.relu())


def free_inputs(network: SceneNet, sweep: np.ndarray) -> list[np.ndarray]:
    """The sweep, and for each level each cell's finer cells, its features and neighbours, and each finer row's cell."""
    given, places = [sweep], torch.from_numpy(sweep)[None]
    for number, level in enumerate(network.levels):
        cells = voxelise(places, network.cell * 2**number)
        places, parents = cell_mean(places, cells), cells.index[0].long().numpy()
        counts = np.bincount(parents)
        members = np.cumsum(counts) - counts + np.arange(CHILDREN)[:, None] % counts
        features = np.random.default_rng(0).random((cells.count, level.stem.linear.weight.shape[1]), np.float32)
        neighbours = grid_neighbours(cells, network.neighbours)[0].T.contiguous().numpy()
        given += [np.argsort(parents, kind="stable")[members]] if number else []
        given += [features, neighbours, parents]
    return given
