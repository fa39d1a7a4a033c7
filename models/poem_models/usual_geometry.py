"""`poem_models.geometry` under the names and signatures that point networks usually copy from each other.

The first group follows the common PyTorch PointNet++ and DGCNN. The second follows `pointnet2_ops.pointnet2_utils`,
and runs on any device. Indices are int64 throughout. Sampling starts at the point farthest from the origin.
"""

import torch
from torch import Tensor, nn

from poem_models import geometry
from poem_runtime.errors import PoemError


def _fixed(count: int | torch.SymInt) -> int:
    """An exporter would freeze a share of the points at the example's. On this error `to_onnx` fixes their number."""
    if isinstance(count, torch.SymInt) and not count.node.expr.is_number:
        raise PoemError("a count that depends on the number of points can only be exported with that number fixed")
    return int(count)


def farthest_point_sample(xyz: Tensor, npoint: int) -> Tensor:
    """(batch, points, 3) -> (batch, npoint)."""
    return geometry.farthest_points(xyz, _fixed(npoint))


def query_ball_point(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """(batch, points, 3) and (batch, centres, 3) -> (batch, centres, nsample)."""
    return geometry.ball_query(xyz, new_xyz, radius, _fixed(nsample))


def knn_point(nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """(batch, points, channels) and (batch, centres, channels) -> (batch, centres, nsample)."""
    return geometry.nearest(xyz, new_xyz, _fixed(nsample))


def knn(x: Tensor, k: int) -> Tensor:
    """(batch, channels, points) -> (batch, points, k)."""
    points = x.mT
    return geometry.nearest(points, points, _fixed(k))


def index_points(points: Tensor, idx: Tensor) -> Tensor:
    """(batch, points, channels) and (batch, ...) -> (batch, ..., channels)."""
    if idx.dim() in (2, 3):
        return geometry.group(points, idx.long())
    return geometry.group(points, idx.long().reshape(len(idx), -1)).reshape(*idx.shape, -1)


furthest_point_sample = farthest_point_sample
ball_query = query_ball_point


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """(batch, channels, points) and (batch, ...) -> (batch, channels, ...)."""
    return index_points(features.mT, idx).movedim(-1, 1).contiguous()


gather_operation = grouping_operation


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """For each unknown point, the distances to the three nearest known ones and their indices: (batch, points, 3)."""
    index = geometry.nearest(known, unknown, 3)
    offsets = geometry.group(known.detach(), index) - unknown.detach()[:, :, None]
    return (offsets * offsets).sum(3).sqrt(), index


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """(batch, channels, known) and two of (batch, points, 3) -> (batch, channels, points)."""
    return (index_points(features.mT, idx) * weight[..., None]).sum(2).mT.contiguous()


class QueryAndGroup(nn.Module):
    """Each ball's offsets from its centre and its features: (batch, 3 + channels, centres, nsample)."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        index = ball_query(self.radius, self.nsample, xyz, new_xyz)
        offsets = grouping_operation(xyz.mT, index) - new_xyz.mT[..., None]
        return _joined(offsets, None if features is None else grouping_operation(features, index), self.use_xyz)


class GroupAll(nn.Module):
    """The whole cloud as one group: (batch, 3 + channels, 1, points)."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Tensor:
        return _joined(xyz.mT, features, self.use_xyz)[:, :, None]


def _joined(xyz: Tensor, features: Tensor | None, use_xyz: bool) -> Tensor:
    return xyz if features is None else torch.cat([xyz, features], 1) if use_xyz else features
