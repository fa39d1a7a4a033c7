"""PointNet++ (Qi et al., NeurIPS 2017) for classes, parts and scenes, with one or several scales of grouping."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from poem_models.geometry import ball_query, farthest_points, group, interpolate
from poem_models.layers import BinaryLinear, Linear, Units, concatenate
from poem_models.networks.base import Head, Network, Spec
from poem_models.networks.neighbourhoods import (
    Thinning,
    after_first_product,
    first_linear,
    partial_product,
    thinned,
)
from poem_models.networks.options import Scale, require_switches, scaling


class Ball(NamedTuple):
    radius: float
    neighbours: int
    widths: tuple[int, ...]


Level = tuple[int, Sequence[Ball]]  # how many centres, and the balls around each

SINGLE_SCALE: list[Level] = [(512, [Ball(0.2, 32, (64, 64, 128))]), (128, [Ball(0.4, 64, (128, 128, 256))])]
MULTI_SCALE: list[Level] = [
    (512, [Ball(0.1, 16, (32, 32, 64)), Ball(0.2, 32, (64, 64, 128)), Ball(0.4, 128, (64, 96, 128))]),
    (128, [Ball(0.2, 32, (64, 64, 128)), Ball(0.4, 64, (128, 128, 256)), Ball(0.8, 128, (128, 128, 256))]),
]
SCENE: list[Level] = [
    (1024, [Ball(0.1, 32, (32, 32, 64))]),
    (256, [Ball(0.2, 32, (64, 64, 128))]),
    (64, [Ball(0.4, 32, (128, 128, 256))]),
    (16, [Ball(0.8, 32, (256, 256, 512))]),
]
MULTI_SCALE_SCENE: list[Level] = [
    (centres, [Ball(ball.radius / 2, 16, ball.widths), ball]) for centres, (ball,) in SCENE
]


class RealCoordinates(nn.Module):
    """Takes the place of a 1-bit layer on (coordinates, features), and binarizes only the features.

    A sign leaves nothing of a position but its octant. The three real inputs cost little, and teach much faster.
    """

    def __init__(self, features: int, outputs: int, radius: float) -> None:
        super().__init__()
        self.coordinates = Linear(3, outputs)
        self.features = BinaryLinear(features, outputs)
        self.coordinates.weight.data *= 2 / radius  # so that both terms start with a similar spread

    def forward(self, xyz: Tensor, features: Tensor) -> Tensor:
        return self.features(features) + self.coordinates(xyz)


class Plan(NamedTuple):
    levels: Sequence[Level]
    binary: bool
    real_coordinates: bool
    scale: Scale

    def units(self, features: int, widths: Sequence[int], radius: float = 1.0, *, first: bool = False) -> Units:
        """Pooled units on (coordinates within the radius, features). The network's first layer is all real."""
        widths = self.scale(*widths)
        units = Units(3 + features, *widths, binary=self.binary, real_first=first, pool=True)
        if self.binary and self.real_coordinates and not first:
            units[0].linear = RealCoordinates(features, widths[0], radius)
        return units


class SetAbstraction(nn.Module):
    """Picks centres, and pools units of (offset from the centre, features) over each ball around them."""

    def __init__(self, plan: Plan, level: Level, features: int, *, first: bool) -> None:
        super().__init__()
        self.centres, self.balls = level
        self.outputs = sum(plan.scale(*ball.widths)[-1] for ball in self.balls)
        self.scales = nn.ModuleList(plan.units(features, ball.widths, ball.radius, first=first) for ball in self.balls)

    def forward(self, xyz: Tensor, features: Tensor | None, fraction: float) -> tuple[Tensor, Tensor]:
        centres = group(xyz, farthest_points(xyz, thinned(self.centres, fraction)))
        pooled = []
        for ball, units in zip(self.balls, self.scales, strict=True):
            index = ball_query(xyz, centres, ball.radius, thinned(ball.neighbours, fraction))
            offsets = group(xyz, index) - centres[:, :, None]
            if features is None:
                pooled.append(units(offsets))
            elif isinstance(linear := first_linear(units), RealCoordinates):
                products = group(linear.features(features), index) + linear.coordinates(offsets)
                pooled.append(after_first_product(units, products))
            elif self.training:
                by_point = partial_product(linear, features, slice(3, None))
                products = group(by_point, index) + partial_product(linear, offsets, slice(3))
                pooled.append(after_first_product(units, products))
            else:
                pooled.append(units(offsets, group(features, index)))
        return centres, concatenate(pooled)


class Encoder(nn.Module):
    """Set abstractions one after another. Gives the centres and their features at every level."""

    def __init__(self, spec: Spec, plan: Plan) -> None:
        super().__init__()
        self.levels, self.widths = nn.ModuleList(), list[int]()
        for level in plan.levels:
            features = self.widths[-1] if self.widths else spec.channels - 3
            self.levels.append(layer := SetAbstraction(plan, level, features, first=not self.widths))
            self.widths.append(layer.outputs)

    def forward(self, points: Tensor, fraction: float) -> list[tuple[Tensor, Tensor]]:
        below = (points, None) if points.shape[2] == 3 else (points[..., :3], points[..., 3:])
        found = []
        for level in self.levels:
            found.append(below := level(*below, fraction))
        return found


class Classifier(Thinning):
    def __init__(self, spec: Spec, plan: Plan) -> None:
        super().__init__(spec)
        self.encoder = Encoder(spec, plan)
        self.cloud = plan.units(self.encoder.widths[-1], (256, 512, 1024))
        self.head = Head(*plan.scale(1024, 512, 256), classes=spec.classes, binary=spec.binary)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        return self.head(self.cloud(*self.encoder(points, self.fraction)[-1]))


class PartSegmenter(Thinning):
    """Carries the global vector back down through the levels, and adds the category at the points."""

    def __init__(self, spec: Spec, plan: Plan) -> None:
        super().__init__(spec)
        self.encoder = Encoder(spec, plan)
        fine, coarse = self.encoder.widths
        self.cloud = plan.units(coarse, (256, 512, 1024))
        cloud, wide, narrow = plan.scale(1024, 256, 128)
        self.to_coarse = Units(cloud + coarse, wide, wide, binary=spec.binary)
        self.to_fine = Units(wide + fine, wide, narrow, binary=spec.binary)
        joined = narrow + spec.categories + spec.channels
        self.head = Head(joined, *[narrow] * 4, classes=spec.classes, binary=spec.binary)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        (fine_xyz, fine), (coarse_xyz, coarse) = self.encoder(points, self.fraction)
        coarse = self.to_coarse(self.cloud(coarse_xyz, coarse)[:, None], coarse)
        fine = self.to_fine(interpolate(fine_xyz, coarse_xyz, coarse), fine)
        points = self.first_rows(points)
        return self.head(interpolate(points[..., :3], fine_xyz, fine), self.one_hot(category), points)


class SceneSegmenter(Thinning):
    """Four levels up and four back down, with no global vector."""

    def __init__(self, spec: Spec, plan: Plan) -> None:
        super().__init__(spec)
        self.encoder = Encoder(spec, plan)
        first, second, third, fourth = self.encoder.widths
        wide, narrow = plan.scale(256, 128)
        self.down = nn.ModuleList(
            Units(*widths, binary=spec.binary)
            for widths in [(fourth + third, wide, wide), (wide + second, wide, wide), (wide + first, wide, narrow)]
        )
        self.head = Head(*[narrow] * 5, classes=spec.classes, binary=spec.binary)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        *lower, (xyz, features) = self.encoder(points, self.fraction)
        for units, (finer_xyz, skipped) in zip(self.down, reversed(lower), strict=True):
            xyz, features = finer_xyz, units(interpolate(finer_xyz, xyz, features), skipped)
        return self.head(interpolate(self.first_rows(points)[..., :3], xyz, features))


def _build(
    spec: Spec, for_objects: Sequence[Level], for_scenes: Sequence[Level], real_coordinates: bool, width: int
) -> Network:
    require_switches(real_coordinates=real_coordinates)
    plan = Plan(for_objects, spec.binary, real_coordinates, scaling(width))
    if spec.task == "segment" and not spec.categories:
        return SceneSegmenter(spec, plan._replace(levels=for_scenes))
    return (PartSegmenter if spec.categories else Classifier)(spec, plan)


def pointnet2(spec: Spec, real_coordinates: bool = True, width: int = 64) -> Network:
    return _build(spec, SINGLE_SCALE, SCENE, real_coordinates, width)


def pointnet2_msg(spec: Spec, real_coordinates: bool = True, width: int = 64) -> Network:
    return _build(spec, MULTI_SCALE, MULTI_SCALE_SCENE, real_coordinates, width)
