"""poemnet-scene, which labels every point of a scan: 1-bit blocks with real shortcuts over a pyramid of voxels.

Lengths are in the scan's own units. Each level's cells are twice the last's. Nothing is learned about a cell before one
real layer reads what is measured there: the shape of its neighbourhood, and its height above the ground. The blocks go
up the pyramid and down again, and a light real head tells apart the points within a cell.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from poem_models.geometry import group
from poem_models.layers import BatchNorm, Block, Linear, PReLU, Unit
from poem_models.networks.base import Network, Spec
from poem_models.networks.measurements import Measured, Measurements
from poem_models.networks.options import require_counts, require_positive, require_switches, require_width
from poem_models.voxels import (
    SHAPE_FEATURES,
    Cells,
    cell_max,
    cell_mean,
    grid_neighbours,
    local_shape,
    spread,
    voxelise,
)
from poem_runtime.errors import PoemError
from poem_runtime.preparation.voxels import STENCIL

_INVARIANTS = SHAPE_FEATURES.index("slope_x")
_HEAD_WIDTH = 16  # one vector; more classes than that get one more for each sixteen
_LARGEST_INPUT = 4.0  # of the head, so that a tall or a bright point does not drown its cell
# What brings each shape feature to about the same spread as the others.
_SHAPE_GAINS = {"count": 0.1, "roughness": 2.0, "residual": 3.0, "rise": 1.5, "below": 0.7, "above": 0.7}


class Level(nn.Module):
    """The layers of one size of cell."""

    def __init__(self, measured: int, width: int, coarser: int | None, finest: bool, binary: bool) -> None:
        super().__init__()
        self.stem = Unit(measured, width, binary=False)
        self.own, self.around, self.last = (Block(width, width, binary=binary) for _ in range(3))
        self.narrowing = Block(coarser, width, binary=binary) if coarser and coarser > width else None
        self.around_again = None if finest else Block(width, width, binary=binary)

    def rising(self, measured: Tensor, finer: Tensor | None, neighbours: Tensor) -> Tensor:
        x = self.stem(measured)
        if finer is not None:
            x = x + (finer if finer.shape[2] == x.shape[2] else torch.cat([finer, finer], 2))
        return self.around(self.own(x), neighbours)

    def narrowed(self, coarser: Tensor) -> Tensor:
        if self.narrowing is None:
            return coarser
        return self.narrowing(coarser, shortcut=coarser[..., : coarser.shape[2] // 2])

    def falling(self, x: Tensor, neighbours: Tensor) -> Tensor:
        return self.last(x if self.around_again is None else self.around_again(x, neighbours))


class PointHead(nn.Module):
    """One hidden layer on a point's height above the ground, its channels, and its cell's features."""

    def __init__(self, width: int, channels: int, classes: int) -> None:
        super().__init__()
        hidden = _HEAD_WIDTH * math.ceil(classes / _HEAD_WIDTH)
        self.cell, self.norm = Linear(width, hidden), BatchNorm(hidden)
        self.point, self.activation = Linear(channels, hidden), PReLU(hidden)
        self.logits = Linear(hidden, classes, bias=True)
        # The first three inputs add up to the height.
        self.point.weight.data[:, :2] = self.point.weight.data[:, 2:3]

    def forward(self, cells: Tensor, index: Tensor, inputs: Tensor) -> Tensor:
        own = self.point(inputs.clamp(-_LARGEST_INPUT, _LARGEST_INPUT))
        return self.logits(self.activation(own + group(self.norm(self.cell(cells)), index)))


class SceneNet(Network):
    """`cell` is the finest cell's side, and `widths` has each level's channels.

    The ground is looked for in upright columns, whose sides `columns` lists in cells. In a `sensor`'s frame the network
    also knows a cell's range, its height and how far it lies to the side. The channel `gauged`, unless 0, is divided by
    its mean over the scan, and so may come in any unit.
    """

    takes_scans = True

    def __init__(
        self,
        spec: Spec,
        cell: float,
        widths: Sequence[int],
        columns: Sequence[int],
        neighbours: int,
        sensor: bool = False,
        gauged: int = 0,
    ) -> None:
        super().__init__(spec)
        _check_options(spec, cell, widths, columns, neighbours, sensor, gauged)
        self.cell, self.columns, self.neighbours, self.sensor = cell, columns, neighbours, sensor
        self.measure = Measurements(spec.channels, cell, columns, sensor, gauged)
        measured = self.measure.carried_width + _INVARIANTS
        self.levels = nn.ModuleList(
            Level(measured + spec.channels * (not level), *pair, not level, spec.binary)
            for level, pair in enumerate(zip(widths, [*widths[1:], None], strict=True))
        )
        self.head = PointHead(widths[0], spec.channels, spec.classes)
        gains = [_SHAPE_GAINS.get(name, 1.0) for name in SHAPE_FEATURES[:_INVARIANTS]]
        self.shape_gains: Tensor
        self.register_buffer("shape_gains", torch.tensor(gains), persistent=False)

    @property
    def grid(self) -> float:
        """Moving a scan by a multiple of this moves no point into another cell."""
        return self.cell * math.lcm(1 << (len(self.levels) - 1), *self.columns)

    @property
    def reach(self) -> float:
        """How far outside a tile whose edges lie on that grid a point can change a label within it."""

        def beside(cells: int, side: int) -> int:
            return (-(-cells // side) + 1) * side

        sides, needed = [1 << level for level in range(len(self.levels))], 0
        for side in sides[1:]:
            needed = beside(needed, side)
        farthest = 0
        for side in reversed(sides):
            needed = beside(needed, side)
            farthest = max(farthest, beside(needed, side))
        farthest = max(farthest, *(beside(needed, side) for side in self.columns))
        return math.ceil(farthest * self.cell / self.grid - 1e-9) * self.grid

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        if points.shape[0] != 1:
            return torch.cat([self(scan) for scan in points.split(1)])
        cells = voxelise(points, self.cell)
        measured = self.measure(points, cells)
        x, index = self._pyramid(cells, measured), cells.index
        if self.training and self.labelled:
            points, index = points[:, : self.labelled], index[:, : self.labelled]
        means, gains, shifts = (group(part, index) for part in (measured.means, measured.gains, measured.shifts))
        return self.head(x, index, (points - means) * gains + shifts)

    def _pyramid(self, cells: Cells, measured: Measured) -> Tensor:
        places, carried, step = measured.means, measured.carried, self.measure.step
        passed, x = [], None
        for number, level in enumerate(self.levels):
            assert isinstance(level, Level)
            size = self.cell * 2**number
            if x is not None:
                cells = voxelise(places, size)
                places, carried, x = cell_mean(places, cells, step), cell_mean(carried, cells), cell_max(x, cells)
            neighbours = grid_neighbours(cells, self.neighbours)
            shape = local_shape(places[..., :3], neighbours, size)[..., :_INVARIANTS] * self.shape_gains
            x = level.rising(torch.cat([carried, shape, *([] if number else [measured.within])], 2), x, neighbours)
            passed.append((level, x, neighbours, cells))
        level, x, neighbours, cells = passed.pop()
        x = level.falling(x, neighbours)
        for level, skipped, neighbours, finer in reversed(passed):
            x, cells = level.falling(skipped + spread(level.narrowed(x), cells), neighbours), finer
        return x


def _check_options(
    spec: Spec, cell: float, widths: Sequence[int], columns: Sequence[int], neighbours: int, sensor: bool, gauged: int
) -> None:
    require_positive(cell=cell)
    require_counts(neighbours=neighbours)
    if neighbours > len(STENCIL):
        raise PoemError(f"the option neighbours can be at most {len(STENCIL)}, not {neighbours}")
    require_switches(sensor=sensor)
    for name, counts in (("widths", widths), ("columns", columns)):
        if not isinstance(counts, list | tuple) or not 1 <= len(counts) <= 8:
            raise PoemError(f"the option {name} must list 1 to 8 whole numbers, as in [64,128], found {counts!r}")
        for count in counts:
            require_counts(**{name: count})
    require_width(max(widths))
    if any(coarser not in (finer, 2 * finer) for finer, coarser in pairwise(widths)):
        raise PoemError(f"each level must be as wide as the one before it or twice as wide, found {list(widths)}")
    if gauged not in (0, *range(3, spec.channels)) or (gauged and not sensor):
        raise PoemError(f"the option gauged must be 0 or, in a sensor's frame, the place of a channel, not {gauged!r}")
    if spec.categories:
        raise PoemError("poemnet-scene labels scenes, and not the parts of objects; use poemnet for those")
