"""The real-valued networks as they are usually written: channels first, with Conv, batch norm and ReLU."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from foreign_networks import RecoveredScaleLinear
from poem_models.geometry import ball_query, farthest_points, group
from poem_models.networks.pointnet2 import Level

Stack = Callable[..., nn.Sequential]


def stack(*widths: int, axes: int, slope: float = 0.0) -> nn.Sequential:
    """Layers shared over `axes` axes: 0 for a cloud, 1 for points, 2 for edges."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [
            (nn.Conv1d, nn.Conv2d)[axes - 1](inputs, outputs, 1) if axes else nn.Linear(inputs, outputs),
            (nn.BatchNorm2d if axes == 2 else nn.BatchNorm1d)(outputs),
            nn.LeakyReLU(slope) if slope else nn.ReLU(),
        ]
    return nn.Sequential(*layers)


class _PointwiseRecoveredScale(RecoveredScaleLinear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, -1)).transpose(1, -1)


def binary_stack(*widths: int, axes: int) -> nn.Sequential:
    """BiPointNet's layers. One that reads coordinates stays real."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        product = nn.Conv1d(3, outputs, 1) if inputs == 3 else _PointwiseRecoveredScale(inputs, outputs)
        layers += [product, nn.BatchNorm1d(outputs), nn.Hardtanh()]
    return nn.Sequential(*layers)


class Encoder(nn.Module):
    """Layers on each point and a max-pool. BiPointNet pools the batch norm's output, and shifts it."""

    def __init__(self, layers: Stack, *widths: int) -> None:
        super().__init__()
        self.shifted = layers is binary_stack
        self.layers = layers(*widths, axes=1)[: -1 if self.shifted else None]

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.layers(x).max(2)[0]
        return pooled - 3.2041 if self.shifted else pooled


class TNet(nn.Module):
    def __init__(self, layers: Stack, size: int) -> None:
        super().__init__()
        entries = (RecoveredScaleLinear if layers is binary_stack else nn.Linear)(256, size * size)
        self.matrix = nn.Sequential(Encoder(layers, size, 64, 128, 1024), layers(1024, 512, 256, axes=0), entries)
        self.register_buffer("identity", torch.eye(size))

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(self.matrix(x).view(-1, *self.identity.shape) + self.identity, x)


def pointnet(layers: Stack = stack) -> nn.Module:
    features = [TNet(layers, 3), layers(3, 64, axes=1), TNet(layers, 64), Encoder(layers, 64, 128, 1024)]
    return nn.Sequential(*features, layers(1024, 512, 256, axes=0), nn.Linear(256, 40))


def pointnet_lite() -> nn.Module:
    return nn.Sequential(Encoder(stack, 3, 64, 128, 1024), stack(1024, 512, 256, axes=0), nn.Linear(256, 40))


class PointNetParts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.align_points, self.align_features = TNet(stack, 3), TNet(stack, 128)
        self.early = nn.ModuleList(stack(*widths, axes=1) for widths in pairwise((3, 64, 128, 128)))
        self.late = nn.ModuleList(stack(*widths, axes=1) for widths in pairwise((128, 512, 2048)))
        self.head = nn.Sequential(stack(4944, 256, 256, 128, axes=1), nn.Conv1d(128, 50, 1))

    def forward(self, points: Tensor, category: Tensor) -> Tensor:
        x = self.align_points(points)
        outputs = [x := layer(x) for layer in self.early]
        x = self.align_features(x)
        outputs += [x := layer(x) for layer in self.late]
        cloud = torch.cat([x.max(2)[0], category], 1)[..., None].expand(-1, -1, points.shape[2])
        return self.head(torch.cat([cloud, *outputs], 1))


def _gathered(features: Tensor, index: Tensor) -> Tensor:
    """(1, channels, points) at an index of any shape. The peers are timed on one cloud at a time."""
    return features[0].T[index].permute(index.ndim, *range(index.ndim))[None]


class PointNet2(nn.Module):
    """PointNet++, given its indices: for each level the centres, and then each ball's members."""

    def __init__(self, levels: Sequence[Level]) -> None:
        super().__init__()
        self.levels, features = nn.ModuleList(), 0
        for _, balls in levels:
            self.levels.append(nn.ModuleList(stack(3 + features, *ball.widths, axes=2) for ball in balls))
            features = sum(ball.widths[-1] for ball in balls)
        self.cloud = Encoder(stack, 3 + features, 256, 512, 1024)
        self.head = nn.Sequential(stack(1024, 512, 256, axes=0), nn.Linear(256, 40))

    def forward(self, xyz: Tensor, *indices: Tensor) -> Tensor:
        remaining, features = iter(indices), []
        for scales in self.levels:
            centres, pooled = _gathered(xyz, next(remaining)), []
            for layers, members in zip(scales, remaining, strict=False):
                edges = [_gathered(xyz, members) - centres[..., None], *(_gathered(x, members) for x in features)]
                pooled.append(layers(torch.cat(edges, 1)).max(3)[0])
            xyz, features = centres, [torch.cat(pooled, 1)]
        return self.head(self.cloud(torch.cat([xyz, *features], 1)))


def pointnet2_indices(levels: Sequence[Level], xyz: Tensor) -> list[Tensor]:
    indices = []
    for count, balls in levels:
        chosen = farthest_points(xyz, count)
        centres = group(xyz, chosen)
        indices += [chosen[0], *(ball_query(xyz, centres, ball.radius, ball.neighbours)[0] for ball in balls)]
        xyz = centres
    return indices


class DGCNN(nn.Module):
    def __init__(self, neighbours: int = 20) -> None:
        super().__init__()
        self.neighbours = neighbours
        widths = pairwise((3, 64, 64, 128, 256))
        self.edges = nn.ModuleList(stack(2 * inputs, outputs, axes=2, slope=0.2) for inputs, outputs in widths)
        self.fuse = stack(512, 1024, axes=1, slope=0.2)
        self.head = nn.Sequential(stack(2048, 512, 256, axes=0, slope=0.2), nn.Linear(256, 40))

    def forward(self, x: Tensor) -> Tensor:
        outputs = []
        for layers in self.edges:
            closeness = 2 * x[0].T @ x[0] - x.square().sum(1)
            centres = x[..., None].expand(-1, -1, -1, self.neighbours)
            others = _gathered(x, closeness.topk(self.neighbours)[1])
            outputs.append(x := layers(torch.cat([others - centres, centres], 1)).max(3)[0])
        x = self.fuse(torch.cat(outputs, 1))
        return self.head(torch.cat([x.max(2)[0], x.mean(2)], 1))


class GivenField(nn.Module):
    """The float implicit network, given its distance field."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, points: Tensor, field: Tensor) -> Tensor:
        return self.network.forward_prepared(torch.cat([field @ self.network.embedding.solver, points], 2))
