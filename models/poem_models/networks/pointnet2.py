"""PointNet++ (Qi et al., NeurIPS 2017) for classes, parts and scenes, with one or several scales of grouping."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from poem_models.geometry import ball_query, farthest_points, group, interpolate
from poem_models.layers import Units, concatenate
from poem_models.networks.base import Head, Network, Spec
from poem_models.networks.neighbourhoods import Thinning, after_first_product, partial_product, thinned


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


class SetAbstraction(nn.Module):
    """Picks centres, and pools units of (offset from the centre, features) over each ball around them."""

    def __init__(self, level: Level, features: int, *, binary: bool, real_first: bool) -> None:
        super().__init__()
        self.centres, self.balls = level
        self.outputs = sum(ball.widths[-1] for ball in self.balls)
        self.scales = nn.ModuleList(
            Units(3 + features, *ball.widths, binary=binary, real_first=real_first, pool=True) for ball in self.balls
        )

    def forward(self, xyz: Tensor, features: Tensor | None, fraction: float) -> tuple[Tensor, Tensor]:
        centres = group(xyz, farthest_points(xyz, thinned(self.centres, fraction)))
        pooled = []
        for ball, units in zip(self.balls, self.scales, strict=True):
            index = ball_query(xyz, centres, ball.radius, thinned(ball.neighbours, fraction))
            offsets = group(xyz, index) - centres[:, :, None]
            if features is None:
                pooled.append(units(offsets))
            elif self.training:
                linear = units[0].linear
                by_point = partial_product(linear, features, slice(3, None))
                products = group(by_point, index) + partial_product(linear, offsets, slice(3))
                pooled.append(after_first_product(units, products))
            else:
                pooled.append(units(offsets, group(features, index)))
        return centres, concatenate(pooled)


class Encoder(nn.Module):
    """Set abstractions one after another. Gives the centres and their features at every level."""

    def __init__(self, spec: Spec, levels: Sequence[Level]) -> None:
        super().__init__()
        self.levels, self.widths = nn.ModuleList(), list[int]()
        for level in levels:
            features = self.widths[-1] if self.widths else spec.channels - 3
            self.levels.append(layer := SetAbstraction(level, features, binary=spec.binary, real_first=not self.widths))
            self.widths.append(layer.outputs)

    def forward(self, points: Tensor, fraction: float) -> list[tuple[Tensor, Tensor]]:
        below = (points, None) if points.shape[2] == 3 else (points[..., :3], points[..., 3:])
        found = []
        for level in self.levels:
            found.append(below := level(*below, fraction))
        return found


class Classifier(Thinning):
    def __init__(self, spec: Spec, levels: Sequence[Level]) -> None:
        super().__init__(spec)
        self.encoder = Encoder(spec, levels)
        self.cloud = Units(3 + self.encoder.widths[-1], 256, 512, 1024, binary=spec.binary, pool=True)
        self.head = Head(1024, 512, 256, classes=spec.classes, binary=spec.binary)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        return self.head(self.cloud(*self.encoder(points, self.fraction)[-1]))


class PartSegmenter(Thinning):
    """Carries the global vector back down through the levels, and adds the category at the points."""

    def __init__(self, spec: Spec, levels: Sequence[Level]) -> None:
        super().__init__(spec)
        self.encoder = Encoder(spec, levels)
        fine, coarse = self.encoder.widths
        self.cloud = Units(3 + coarse, 256, 512, 1024, binary=spec.binary, pool=True)
        self.to_coarse = Units(1024 + coarse, 256, 256, binary=spec.binary)
        self.to_fine = Units(256 + fine, 256, 128, binary=spec.binary)
        joined = 128 + spec.categories + spec.channels
        self.head = Head(joined, 128, 128, 128, 128, classes=spec.classes, binary=spec.binary)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        (fine_xyz, fine), (coarse_xyz, coarse) = self.encoder(points, self.fraction)
        coarse = self.to_coarse(self.cloud(coarse_xyz, coarse)[:, None], coarse)
        fine = self.to_fine(interpolate(fine_xyz, coarse_xyz, coarse), fine)
        points = self.first_rows(points)
        return self.head(interpolate(points[..., :3], fine_xyz, fine), self.one_hot(category), points)


class SceneSegmenter(Thinning):
    """Four levels up and four back down, with no global vector."""

    def __init__(self, spec: Spec, levels: Sequence[Level]) -> None:
        super().__init__(spec)
        self.encoder = Encoder(spec, levels)
        first, second, third, fourth = self.encoder.widths
        self.down = nn.ModuleList(
            Units(*widths, binary=spec.binary)
            for widths in [(fourth + third, 256, 256), (256 + second, 256, 256), (256 + first, 256, 128)]
        )
        self.head = Head(128, 128, 128, 128, 128, classes=spec.classes, binary=spec.binary)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        *lower, (xyz, features) = self.encoder(points, self.fraction)
        for units, (finer_xyz, skipped) in zip(self.down, reversed(lower), strict=True):
            xyz, features = finer_xyz, units(interpolate(finer_xyz, xyz, features), skipped)
        return self.head(interpolate(self.first_rows(points)[..., :3], xyz, features))


def _build(spec: Spec, object_levels: Sequence[Level], scene_levels: Sequence[Level]) -> Network:
    if spec.task == "classify":
        return Classifier(spec, object_levels)
    return PartSegmenter(spec, object_levels) if spec.categories else SceneSegmenter(spec, scene_levels)


def pointnet2(spec: Spec) -> Network:
    return _build(spec, SINGLE_SCALE, SCENE)


def pointnet2_msg(spec: Spec) -> Network:
    return _build(spec, MULTI_SCALE, MULTI_SCALE_SCENE)
