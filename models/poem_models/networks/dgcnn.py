"""DGCNN (Wang et al., ACM TOG 2019) for classes, parts and scenes, with a float or a Hamming neighbour search."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from poem_models.geometry import group, nearest
from poem_models.layers import BinaryLinear, Unit, Units
from poem_models.networks.base import Head, Network, Spec
from poem_models.networks.neighbourhoods import (
    MaxAndMean,
    Thinning,
    after_first_product,
    first_linear,
    thinned,
)
from poem_models.networks.options import Scale, require_counts, require_switches, scaling
from poem_models.networks.pointnet import TNet
from poem_runtime.errors import PoemError


class EdgeStage(nn.Module):
    """The maximum, over each point's nearest neighbours j, of units of (x_j - x_i, x_i). A point is its own neighbour.

    The search is by "coordinates" (the first three channels of raw points), by "features" or by "hamming" distance.
    """

    def __init__(self, inputs: int, widths: Sequence[int], neighbours: int, search: str, *, binary: bool) -> None:
        super().__init__()
        self.inputs, self.neighbours, self.search = inputs, neighbours, search
        self.units = Units(2 * inputs, *widths, binary=binary, real_first=search == "coordinates", pool=True)

    def forward(self, x: Tensor, fraction: float = 1.0) -> Tensor:
        index = self._search(x, fraction)
        centres = x if fraction == 1 else x[:, : index.shape[1]]
        linear = first_linear(self.units)
        if not self.training or isinstance(linear, BinaryLinear):
            centres = centres[:, :, None]
            return self.units(group(x, index) - centres, centres)
        # A (x_j - x_i) + B x_i = A x_j + (B - A) x_i, so a real product is needed only once for each point.
        for_neighbour, for_centre = linear.weight.chunk(2, dim=1)
        products, own = group(F.linear(x, for_neighbour), index), F.linear(centres, for_centre - for_neighbour)
        return after_first_product(self.units, products.amax(2) + own if linear.pool else products + own[:, :, None])

    @torch.no_grad()
    def _search(self, x: Tensor, fraction: float) -> Tensor:
        count = thinned(self.neighbours, fraction ** (2 / 3))
        if self.search == "coordinates":
            xyz = x if self.inputs == 3 else x[..., :3]
            if fraction == 1:
                return nearest(xyz, xyz, count)
            # This is where the rows are thinned. Each keeps an even spread of its true neighbours.
            spread = torch.linspace(0, self.neighbours - 1, count, device=x.device).round().long()
            return nearest(xyz, xyz[:, : thinned(x.shape[1], fraction)], self.neighbours)[..., spread]
        if self.search == "hamming":
            # The bits that the first unit makes of x_i anyway.
            norm = first_linear(self.units).norm.constants()
            x = x * norm["gain"][self.inputs :] + norm["shift"][self.inputs :]
        return nearest(x, x, count, hamming=self.search == "hamming")


class EdgeStages(nn.Module):
    """Edge stages one after another, the first on raw points. Gives every stage's output."""

    def __init__(self, spec: Spec, widths: Sequence[Sequence[int]], neighbours: int, hamming: bool) -> None:
        super().__init__()
        inputs = [spec.channels, *(stage[-1] for stage in widths[:-1])]
        searches = ["coordinates", *["hamming" if hamming else "features"] * (len(widths) - 1)]
        self.stages = nn.ModuleList(
            EdgeStage(size, stage, neighbours, search, binary=spec.binary)
            for size, stage, search in zip(inputs, widths, searches, strict=True)
        )

    def forward(self, x: Tensor, fraction: float) -> list[Tensor]:
        return [x := stage(x, fraction) for stage in self.stages]


class Classifier(Thinning):
    def __init__(self, spec: Spec, neighbours: int, hamming: bool, scale: Scale) -> None:
        super().__init__(spec)
        *widths, cloud = scale(64, 64, 128, 256, 1024)
        self.edges = EdgeStages(spec, [[width] for width in widths], neighbours, hamming)
        self.cloud = MaxAndMean(sum(widths), cloud, binary=spec.binary)
        self.head = Head(2 * cloud, *scale(512, 256), classes=spec.classes, binary=spec.binary)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        return self.head(self.cloud(*self.edges(points, self.fraction)))


class Segmenter(Thinning):
    """Labels each point by the global vector and its three edge stages; parts add a T-Net and the category."""

    def __init__(self, spec: Spec, neighbours: int, hamming: bool, scale: Scale) -> None:
        super().__init__(spec)
        width, cloud = scale(64, 1024)
        self.edges = EdgeStages(spec, [[width, width], [width, width], [width]], neighbours, hamming)
        self.cloud = Unit(3 * width, cloud, binary=spec.binary, pool=True)
        if spec.categories:
            self.align = TNet(spec.channels, 3, scale, binary=spec.binary, real_first=True)
            self.align.points = _AlignmentEdges(spec, neighbours, scale)  # type: ignore[assignment]
            self.category = Unit(spec.categories, width, binary=False)
        widths = (
            (cloud + 4 * width, *scale(256, 256, 128)) if spec.categories else (cloud + 3 * width, *scale(512, 256))
        )
        self.head = Head(*widths, classes=spec.classes, binary=spec.binary)

    def thin(self, fraction: float) -> None:
        super().thin(fraction)
        if self.spec.categories:
            self.align.points.fraction = fraction  # type: ignore[assignment]

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        if not self.spec.categories:
            stages = self.edges(points, self.fraction)
            return self.head(self.cloud(*stages)[:, None], *stages)
        stages = self.edges(self.align(points), self.fraction)
        given = self.category(self.one_hot(category).to(points.dtype))
        return self.head(self.cloud(*stages)[:, None], given, *stages)


class _AlignmentEdges(nn.Module):
    """The encoder of DGCNN's T-Net, which reads edges where PointNet's reads points."""

    def __init__(self, spec: Spec, neighbours: int, scale: Scale) -> None:
        super().__init__()
        self.fraction = 1.0
        self.edges = EdgeStage(spec.channels, scale(64, 128), neighbours, "coordinates", binary=spec.binary)
        self.cloud = Unit(*scale(128, 1024), binary=spec.binary, pool=True)

    def forward(self, points: Tensor) -> Tensor:
        return self.cloud(self.edges(points, self.fraction if self.training else 1.0))


def dgcnn(spec: Spec, neighbours: int | None = None, hamming: bool = False, width: int = 64) -> Network:
    if neighbours is None:
        neighbours = 40 if spec.categories else 20
    require_counts(neighbours=neighbours)
    require_switches(hamming=hamming)
    if hamming and not spec.binary:
        raise PoemError("Hamming search compares packed features, which only the 1-bit dgcnn has")
    return (Classifier if spec.task == "classify" else Segmenter)(spec, neighbours, hamming, scaling(width))
