"""What poemnet-scene measures at each of its finest cells. Nothing here is learned.

Channels are picked and summed by small constant matrices, each of which compiles to a few instructions a row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from poem_models.voxels import (
    SHAPE_FEATURES,
    Cells,
    cell_mean,
    cell_min,
    grid_neighbours,
    local_shape,
    spread,
    voxelise,
)

_STEPS_IN_A_CELL = 1024
# A cell's place. With -z among them, one minimum gives a column both its floor and its top.
_PLACE = ("x", "y", "z", "-z")
_TILT = ("x", "y")
# On a slope, the ground in the middle of a column lies about this many sides, times the slope, above its lowest point.
_LIFT = 0.5
_GAUGED_CONTRAST = 4.0  # road, pavement and grass differ in intensity by only a tenth each


def squashed(x: Tensor, knee: float | Tensor) -> Tensor:
    """Between -1 and 1, and half way there at the knee."""
    return x / (x.abs() + knee)


class Sums(nn.Module):
    """An output channel for each dictionary, which has the factors of some named input channels."""

    matrix: Tensor

    def __init__(self, names: Sequence[str], *sums: dict[str, float]) -> None:
        super().__init__()
        matrix = torch.tensor([[float(terms.get(name, 0)) for terms in sums] for name in names])
        self.register_buffer("matrix", matrix, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.matrix


class Ground(nn.Module):
    """What the lowest points in upright columns of one size say of the ground under each cell."""

    FEATURES = (
        "above the ground in its column",
        "above the plane through the nine columns around it",
        "above their lowest point",
        "below its column's top",
        "that plane's roughness",
        "its steepness",
    )

    def __init__(self, size: float, step: float) -> None:
        super().__init__()
        self.size, self.step = size, step
        lift = {"steepness": -_LIFT * size}
        others = ({name: size} for name in ("roughness", "steepness"))
        self.of_column = Sums(SHAPE_FEATURES, lift, lift | {"residual": size}, {"below": size}, {}, *others)
        self.of_offset = Sums(_PLACE, {"z": 1}, {"z": 1}, {"z": 1}, {"-z": 1}, {}, {})
        self.of_tilt = Sums(_PLACE, *[dict.fromkeys(_TILT, -1.0)] * 2, *[{}] * 4)
        self.slope = Sums(SHAPE_FEATURES, {"slope_x": 1}, {"slope_y": 1}, {}, {})

    def forward(self, places: Tensor, feet: Tensor, is_level: Tensor) -> tuple[Tensor, Tensor]:
        """FEATURES and the ground's slope. `feet` are the `places` with the z of each cell's lowest point."""
        columns = voxelise(feet, (self.size, self.size, math.inf))
        floor = torch.where(is_level, cell_mean(feet, columns, self.step), cell_min(feet, columns))
        shape = local_shape(floor[..., :3], grid_neighbours(columns, 9), self.size)
        offset, slope = places - spread(floor, columns), spread(self.slope(shape), columns)
        return self.of_offset(offset) + self.of_tilt(offset * slope) + spread(self.of_column(shape), columns), slope


class Measured(NamedTuple):
    """Each has a row for each cell."""

    means: Tensor  # of the points' channels
    carried: Tensor  # what every level reads
    within: Tensor  # what only the finest reads: how far the points spread
    # With these, (point - means) * gains + shifts has three terms that sum to the point's height above the ground, and
    # then its other channels.
    gains: Tensor
    shifts: Tensor


class Measurements(nn.Module):
    """`SceneNet` describes the arguments."""

    is_level: Tensor
    contrasts: Tensor
    is_gauged: Tensor
    knees: Tensor
    scales: Tensor

    def __init__(self, channels: int, cell: float, columns: Sequence[int], sensor: bool, gauged: int) -> None:
        super().__init__()
        self.cell, self.sensor, self.gauged = cell, sensor, gauged
        # Means are rounded so that a tile of a map gives the same bits wherever its origin is.
        self.step = 0.0 if sensor else 2.0 ** math.floor(math.log2(cell / _STEPS_IN_A_CELL))
        self.sizes = [cell * side for side in columns]
        self.grounds = nn.ModuleList(Ground(size, self.step) for size in self.sizes)
        self.carried_width = len(Ground.FEATURES) * len(columns) + channels - 3 + 3 * sensor

        names, others, scale = ["x", "y", "z", *[""] * (channels - 3)], [dict[str, float]()] * (channels - 3), 2 / cell
        self.place = Sums(names, {"x": 1}, {"y": 1}, {"z": 1}, {"z": -1})
        self.foot = Sums(names, {}, {}, {"z": 1}, {})
        self.top = Sums(names, {"x": 1}, {"y": 1}, {}, {"z": -1})
        self.gain = Sums(_PLACE, {"x": -scale}, {"y": -scale}, {}, *others)
        self.shift = Sums(Ground.FEATURES, {}, {}, {Ground.FEATURES[0]: scale}, *others)
        numbers = torch.arange(channels)
        rows = {
            "is_level": torch.arange(len(_PLACE)) < 2,
            "contrasts": (numbers >= 3) * torch.where(numbers == gauged, _GAUGED_CONTRAST, 2.0),
            "is_gauged": ((numbers == gauged) & (numbers >= 3)).float(),
            "knees": torch.tensor([cell / 2, cell / 2, cell / 8, *[0.3] * (channels - 3)]),
            "scales": (numbers == 2) * scale,
        }
        for name, row in rows.items():
            self.register_buffer(name, row, persistent=False)

    @torch.no_grad()
    def forward(self, points: Tensor, cells: Cells) -> Measured:
        means, least = cell_mean(points, cells, self.step), cell_min(points, cells)
        places, feet = self.place(means), self.top(means) + self.foot(least)
        grounds = [ground(places, feet, self.is_level) for ground in self.grounds]
        carried = [squashed(found, size / 2) for (found, _), size in zip(grounds, self.sizes, strict=True)]
        units = 1 - self.is_gauged
        if self.gauged:
            # Far and dark cells read 0, and their share differs from sweep to sweep.
            sizes, shares = (x.mean(1, keepdim=True) + 1e-20 for x in (means.abs(), (means.abs() > 0).float()))
            units = torch.where(self.is_gauged > 0, shares / sizes, units)
        channels = (means * units - 1) * self.contrasts
        if points.shape[2] > 3:
            carried.append(squashed(channels[..., 3:], 1))
        if self.sensor:
            level = means[..., :2]
            distance = (level * level).sum(2, keepdim=True).sqrt()
            carried.append(squashed(means[..., 2:3], 6 * self.cell) * 2)
            carried += [
                squashed(x, knee * self.cell) * 2 - 1 for x, knee in ((distance, 50), (means[..., 1:2].abs(), 12))
            ]
        within = squashed((means - least) * units, self.knees)
        heights, slope = grounds[0]
        gains = self.gain(slope) + (units * self.contrasts + self.scales)
        return Measured(means, torch.cat(carried, 2), within, gains, self.shift(heights) + channels)
