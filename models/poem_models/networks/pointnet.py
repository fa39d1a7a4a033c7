"""PointNet (Qi et al., CVPR 2017) for classes, parts and scenes, with or without its T-Nets."""

from typing import Any

import torch
from torch import Tensor, nn

from poem_models.layers import BinaryLinear, Linear, Unit, Units
from poem_models.networks.base import Alignment, Head, Network, Spec
from poem_models.networks.options import Scale, scaling


class TNet(Alignment):
    """Predicts a (size, size) matrix for each cloud. It starts as the identity."""

    def __init__(self, inputs: int, size: int, scale: Scale, *, binary: bool, real_first: bool) -> None:
        super().__init__()
        self.size = size
        (last,) = scale(256)
        self.points = Units(inputs, *scale(64, 128, 1024), binary=binary, real_first=real_first, pool=True)
        self.cloud = Units(*scale(1024, 512, 256), binary=binary)
        self.entries = (BinaryLinear if binary else Linear)(last, size * size)
        nn.init.zeros_(self.entries.scale if isinstance(self.entries, BinaryLinear) else self.entries.weight)
        # No batch norm follows this long sum. Undamped, one step of Adam would scramble the matrix.
        self.damping = 1 / last if binary else last**-0.5
        self.register_buffer("identity", torch.eye(size).flatten(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Multiply the first `size` channels of x by the matrix."""
        if self.resting:
            return x
        entries = self.entries(self.cloud(self.points(x))) * self.damping + self.identity
        matrix = entries.reshape(-1, self.size, self.size)
        if self.training and self.size > 3:
            self.penalty = 0.001 * torch.linalg.matrix_norm(matrix @ matrix.mT - torch.eye(self.size).to(matrix)).mean()
        if x.shape[-1] == self.size:
            return x @ matrix
        return torch.cat([x[..., : self.size] @ matrix, x[..., self.size :]], -1)


def _alignments(spec: Spec, features: int, transforms: bool, scale: Scale) -> tuple[nn.Module, nn.Module]:
    if not transforms:
        return nn.Identity(), nn.Identity()
    return (
        TNet(spec.channels, 3, scale, binary=spec.binary, real_first=True),
        TNet(features, features, scale, binary=spec.binary, real_first=False),
    )


class PointNet(Network):
    """Classifies a cloud by its global vector, or labels a scene's points by that and their own features."""

    def __init__(self, spec: Spec, transforms: bool, scale: Scale) -> None:
        super().__init__(spec)
        own, cloud = scale(64, 1024)
        self.align_points, self.align_features = _alignments(spec, own, transforms, scale)
        self.embed = Unit(spec.channels, own, binary=False)
        self.encode = Units(*scale(64, 128, 1024), binary=spec.binary, pool=True)
        widths = scale(1024, 512, 256) if spec.task == "classify" else (cloud + own, *scale(512, 256, 128))
        self.head = Head(*widths, classes=spec.classes, binary=spec.binary)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        features = self.align_features(self.embed(self.align_points(points)))
        cloud = self.encode(features)
        return self.head(cloud) if self.spec.task == "classify" else self.head(cloud.unsqueeze(1), features)


class PartPointNet(Network):
    """Labels each point by the global vector, the category and the point's output from all five layers.

    Where only some points are labelled, the global vector still comes from all of them.
    """

    def __init__(self, spec: Spec, transforms: bool, scale: Scale) -> None:
        super().__init__(spec)
        widths = scale(64, 128, 128, 512, 2048)
        self.align_points, self.align_features = _alignments(spec, widths[2], transforms, scale)
        self.early = Units(spec.channels, *widths[:3], binary=spec.binary, real_first=True)
        self.late = Units(*widths[2:], binary=spec.binary)
        joined = widths[-1] + spec.categories + sum(widths)
        self.head = Head(joined, *scale(256, 256, 128), classes=spec.classes, binary=spec.binary)

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        x, outputs = self.align_points(points), []
        for unit in self.early:
            outputs.append(x := unit(x))
        x = self.align_features(x)
        outputs.append(x := self.late[0](x))
        if self.training and self.labelled and self.labelled < x.shape[1]:
            outputs = [output[:, : self.labelled] for output in outputs]
            outputs.append(self.late[1](outputs[-1]))
            cloud = _greatest_outputs(self.late[1], x)[:, None]
        else:
            outputs.append(x := self.late[1](x))
            cloud = x.amax(1, keepdim=True)
        return self.head(cloud, self.one_hot(category), *outputs)


def _greatest_outputs(unit: Any, x: Tensor) -> Tensor:
    """unit(x).amax(1) under its norm's running statistics, without a product for each point.

    A norm and a PReLU make a function that is monotonic or V-shaped, so it peaks at the greatest or least product.
    """
    factors = unit.linear.factors()
    (pooled,) = unit.linear.pooled_products(x, torch.cat([factors, -factors]))
    greatest, negated_least = unit.linear.scaled(pooled.unflatten(1, (2, -1))).unbind(1)
    extremes = torch.stack([greatest, -negated_least], 1)
    constants = unit.norm.constants()
    return unit.activation(extremes * constants["gain"] + constants["shift"]).amax(1)


def pointnet(spec: Spec, width: int = 64) -> Network:
    return (PartPointNet if spec.categories else PointNet)(spec, True, scaling(width))


def pointnet_lite(spec: Spec, width: int = 64) -> Network:
    return (PartPointNet if spec.categories else PointNet)(spec, False, scaling(width))
