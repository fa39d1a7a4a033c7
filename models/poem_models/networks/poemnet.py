"""poemnet, a network shaped for 1-bit kernels: products once for each centre, maxima over neighbours, real shortcuts.

One pooled real layer reads the patch around each centre. Every later level keeps fewer centres and doubles the width.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from poem_models.geometry import ball_query, farthest_points, group, interpolate, nearest, neighbour_max, patch_offsets
from poem_models.layers import BatchNorm, Block, Linear, Unit, concatenate
from poem_models.networks.base import Network, Spec
from poem_models.networks.options import require_counts, require_positive, require_switches, require_width
from poem_runtime.errors import PoemError

# The first centres are picked from this many points for each, which keeps sampling a small share of the time.
CANDIDATES = 4
_DROPOUT = 0.2
_POINT_WIDTH = 64


class Shape(NamedTuple):
    """Each field is an option of the network."""

    width: int  # of the first level
    centres: Sequence[int]  # of each level
    depth: int  # the blocks of a level, which work on a centre itself and on its neighbours in turn
    radius: float  # of a patch, in a cloud of radius 1
    patch: int  # the most points that a patch takes
    neighbours: int
    sized: bool = False  # clouds come in their real size, which the network measures and then divides out


class PatchLinear(Linear):
    """A pooled layer on `patch_offsets` and other channels. Its weights are in units of the patch's radius."""

    units: Tensor

    def __init__(self, extra: int, outputs: int, radius: float) -> None:
        super().__init__(4 + extra, outputs, pool=True)
        self.register_buffer("units", torch.tensor([1 / radius] * 3 + [radius**-2] + [1.0] * extra), persistent=False)
        # Each channel starts by asking how near the patch comes to one place in or around it.
        self.weight.data[:, :3] = F.normalize(torch.randn(outputs, 3), dim=1) * torch.rand(outputs, 1).sqrt()
        self.weight.data[:, 3] = -0.6 * torch.rand(outputs).sqrt()

    def factors(self) -> Tensor:
        return self.weight * self.units


class Patches(nn.Module):
    """A centre's first features, from its place and from the points around it."""

    def __init__(self, channels: int, width: int, radius: float, count: int) -> None:
        super().__init__()
        self.radius, self.count = radius, count
        self.shape = Unit(channels + 1, width, binary=False)
        self.shape.linear = PatchLinear(channels - 3, width, radius)
        self.place = Unit(3, width, binary=False)

    def forward(self, xyz: Tensor, extra: Tensor | None, centres: Tensor) -> Tensor:
        index = ball_query(xyz, centres, self.radius, self.count)
        parts = [patch_offsets(xyz, centres, index), *([] if extra is None else [group(extra, index)])]
        return self.shape(concatenate(parts)) + self.place(centres)


class Level(nn.ModuleList):
    def __init__(self, width: int, depth: int, binary: bool) -> None:
        super().__init__(Block(width, width, binary=binary) for _ in range(depth))

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        for number, block in enumerate(self):
            x = block(x, neighbours if number % 2 else None)
        return x


class Centres(NamedTuple):
    xyz: Tensor
    features: Tensor
    neighbours: Tensor


class Encoder(nn.Module):
    def __init__(self, spec: Spec, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.widths = [shape.width << level for level in range(len(shape.centres))]
        self.patches = Patches(spec.channels, shape.width, shape.radius, shape.patch)
        self.down = nn.ModuleList(Block(*widths, binary=spec.binary) for widths in pairwise(self.widths))
        self.levels = nn.ModuleList(Level(width, shape.depth, spec.binary) for width in self.widths)
        self.cloud = Block(2 * self.widths[-1], 2 * self.widths[-1], binary=spec.binary)

    def forward(self, xyz: Tensor, extra: Tensor | None) -> tuple[list[Centres], Tensor]:
        """Every level, and the cloud's vector."""
        shape, found = self.shape, list[Centres]()
        for count, down, level in zip(shape.centres, [None, *self.down], self.levels, strict=True):
            picks = farthest_points(xyz, count, None if found else CANDIDATES * count)
            centres = group(xyz, picks)
            if down is None:
                x = self.patches(xyz, extra, centres)
            else:
                below = nearest(xyz, centres, shape.neighbours)
                x = down(x, below, picks, concatenate([neighbour_max(x, below), group(x, picks)]))
            beside = nearest(centres, centres, min(shape.neighbours, max(1, count // 2)))
            xyz, x = centres, level(x, beside)
            found.append(Centres(xyz, x, beside))
        return found, self.cloud(concatenate([self._greatest(x), x.mean(1)]))

    def _greatest(self, x: Tensor) -> Tensor:
        if not self.training:
            return x.amax(1)
        return neighbour_max(x, torch.arange(x.shape[1], device=x.device).expand(len(x), 1, -1))[:, 0]


class PoemNet(Network):
    def __init__(self, spec: Spec, shape: Shape) -> None:
        super().__init__(spec)
        self.encoder = Encoder(spec, shape)

    def parts_of(self, points: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The coordinates in a cloud of radius 1, the other channels, and the cloud's real radius and half height."""
        xyz, extra = (points, None) if self.spec.channels == 3 else (points[..., :3], points[..., 3:])
        if not self.encoder.shape.sized:
            return xyz, extra, None
        squares = xyz * xyz
        sizes = (concatenate([squares.sum(2, keepdim=True), squares[..., 2:]]).amax(1) + 1e-12).sqrt()
        return xyz / sizes[:, None, :1], extra, sizes


class Classifier(PoemNet):
    def __init__(self, spec: Spec, shape: Shape) -> None:
        super().__init__(spec, shape)
        width = 2 * self.encoder.widths[-1]
        self.norm, self.dropout = BatchNorm(width), nn.Dropout(_DROPOUT)
        self.logits = Linear(width, spec.classes, bias=True)
        if shape.sized:
            self.size = nn.Sequential(BatchNorm(2), Unit(2, 64, binary=False))
            self.by_size = nn.ModuleDict({"logits": Linear(64, spec.classes)})

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        xyz, extra, sizes = self.parts_of(points)
        logits = self.logits(self.dropout(self.norm(self.encoder(xyz, extra)[1])))
        return logits if sizes is None else logits + self.by_size["logits"](self.size(sizes.log()))


class Segmenter(PoemNet):
    """Carries the cloud's vector and the category back down through the levels, and on to each point."""

    def __init__(self, spec: Spec, shape: Shape) -> None:
        super().__init__(spec, shape)
        widths, binary = self.encoder.widths, spec.binary
        self.categories = nn.ModuleList(Linear(spec.categories, width) for width in widths if spec.categories)
        self.up = nn.ModuleList(Block(2 * width, width, binary=binary) for width in widths)
        self.levels = nn.ModuleList(Level(width, 2, binary) for width in widths)
        self.spread = Unit(widths[0], _POINT_WIDTH, binary=False)
        self.own = Unit(spec.channels, _POINT_WIDTH, binary=False)
        self.points = nn.Sequential(*(Block(_POINT_WIDTH, _POINT_WIDTH, binary=binary) for _ in range(2)))
        self.norm, self.logits = BatchNorm(_POINT_WIDTH), Linear(_POINT_WIDTH, spec.classes, bias=True)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        xyz, extra, _ = self.parts_of(points)
        found, cloud = self.encoder(xyz, extra)
        x, above = cloud[:, None], None
        for number, (centres, skipped, neighbours) in reversed(list(enumerate(found))):
            width = skipped.shape[2]
            x = self.up[number](x, shortcut=(x[..., :width] + x[..., width:]) * 0.5)
            if self.spec.categories:
                x = x + self.categories[number](self.one_hot(category))
            x = self.levels[number](skipped + (x if above is None else interpolate(centres, above, x)), neighbours)
            above = centres
        own = xyz if extra is None else concatenate([xyz, extra])
        if self.training and self.labelled:
            xyz, own = xyz[:, : self.labelled], own[:, : self.labelled]
        x = interpolate(xyz, found[0].xyz, self.spread(x)) + self.own(own)
        return self.logits(self.norm(self.points(x)))


def poemnet(
    spec: Spec,
    width: int,
    centres: Sequence[int],
    depth: int,
    radius: float,
    patch: int,
    neighbours: int,
    sized: bool = False,
) -> Network:
    """The registry holds the options of each size. A checkpoint stores them all, so a size may change."""
    shape = Shape(width, centres, depth, radius, patch, neighbours, sized)
    if not isinstance(shape.centres, list | tuple) or not shape.centres:
        raise PoemError(f"the option centres must list each level's count, as in [64,16], found {shape.centres!r}")
    for count in shape.centres:
        require_counts(centres=count)
    if list(shape.centres) != sorted(shape.centres, reverse=True):
        raise PoemError(f"a level cannot have more centres than the one before it, found {list(shape.centres)}")
    require_width(shape.width)
    require_counts(depth=shape.depth, patch=shape.patch, neighbours=shape.neighbours)
    require_positive(radius=shape.radius)
    require_switches(sized=shape.sized)
    return (Classifier if spec.task == "classify" else Segmenter)(spec, shape)
