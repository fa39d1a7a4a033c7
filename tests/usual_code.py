"""Small point networks in the idioms that research code uses, with its plain PyTorch geometry.

`replace_geometry` rebinds names in the file that it finds them in, so tests work on a `fresh_copy` of this one.
"""

import importlib.util
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def fresh_copy():
    spec = importlib.util.spec_from_file_location("usual_code_copy", __file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def square_distance(a, b):
    table = -2 * torch.matmul(a, b.permute(0, 2, 1))
    table += torch.sum(a**2, -1).view(a.shape[0], a.shape[1], 1)
    table += torch.sum(b**2, -1).view(b.shape[0], 1, b.shape[1])
    return table


def index_points(table, index):
    clouds = torch.arange(table.shape[0], dtype=torch.long).view(-1, *[1] * (index.dim() - 1))
    return table[clouds.repeat(1, *index.shape[1:]), index, :]


def farthest_point_sample(cloud, wanted):
    batch, count, _ = cloud.shape
    picks, gaps = torch.zeros(batch, wanted, dtype=torch.long), torch.ones(batch, count) * 1e10
    pick = torch.randint(0, count, (batch,), dtype=torch.long)
    for step in range(wanted):
        picks[:, step] = pick
        squares = torch.sum((cloud - cloud[torch.arange(batch), pick, :].view(batch, 1, 3)) ** 2, -1)
        closer = squares < gaps
        gaps[closer] = squares[closer]
        pick = torch.max(gaps, -1)[1]
    return picks


def query_ball_point(radius, most, cloud, centres):
    batch, count, _ = cloud.shape
    members = torch.arange(count).view(1, 1, count).repeat([batch, centres.shape[1], 1])
    members[square_distance(centres, cloud) > radius**2] = count
    members = members.sort(dim=-1)[0][:, :, :most]
    return torch.where(members == count, members[:, :, :1], members)


def knn_point(k, cloud, centres):
    return torch.topk(square_distance(centres, cloud), k, dim=-1, largest=False, sorted=False)[1]


def knn(x, k):
    products = -2 * torch.matmul(x.transpose(2, 1), x)
    lengths = torch.sum(x**2, dim=1, keepdim=True)
    return (-lengths - products - lengths.transpose(2, 1)).topk(k=k, dim=-1)[1]


def edge_features(x, k):
    batch, channels, count = x.size()
    index = knn(x, k=k) + torch.arange(0, batch).view(-1, 1, 1) * count
    x = x.transpose(2, 1).contiguous()
    others = x.view(batch * count, -1)[index.view(-1), :].view(batch, count, k, channels)
    own = x.view(batch, count, 1, channels).repeat(1, 1, k, 1)
    return torch.cat((others - own, own), dim=3).permute(0, 3, 1, 2).contiguous()


def shared_layers(widths, axes):
    product, norm = {1: (nn.Conv1d, nn.BatchNorm1d), 2: (nn.Conv2d, nn.BatchNorm2d)}[axes]
    return nn.Sequential(*(layer for a, b in pairwise(widths) for layer in (product(a, b, 1), norm(b), nn.ReLU())))


def head(*widths):
    hidden = (layer for a, b in pairwise(widths[:-1]) for layer in (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Dropout(), nn.Linear(*widths[-2:]))


class SetAbstraction(nn.Module):
    """Channels first at both ends. With no centres, the whole cloud is one group."""

    def __init__(self, centres, radius, most, widths):
        super().__init__()
        self.centres, self.radius, self.most, self.mlp = centres, radius, most, shared_layers(widths, 2)

    def forward(self, xyz, features):
        xyz, parts = xyz.permute(0, 2, 1), [] if features is None else [features.permute(0, 2, 1)]
        batch, count, _ = xyz.shape
        if self.centres is None:
            centres, groups = torch.zeros(batch, 1, 3), [part.view(batch, 1, count, -1) for part in (xyz, *parts)]
        else:
            centres = index_points(xyz, farthest_point_sample(xyz, self.centres))
            members = query_ball_point(self.radius, self.most, xyz, centres)
            offsets = index_points(xyz, members) - centres.view(batch, self.centres, 1, 3)
            groups = [offsets, *(index_points(part, members) for part in parts)]
        return centres.permute(0, 2, 1), torch.max(self.mlp(torch.cat(groups, dim=-1).permute(0, 3, 2, 1)), 2)[0]


class FeaturePropagation(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.mlp = shared_layers(widths, 1)

    def forward(self, fine, coarse, skipped, features):
        fine, coarse, features = (x.permute(0, 2, 1) for x in (fine, coarse, features))
        batch, count, _ = fine.shape
        squares, index = square_distance(fine, coarse).sort(dim=-1)
        squares, index = squares[:, :, :3], index[:, :, :3]
        closeness = 1.0 / (squares + 1e-8)
        weights = closeness / torch.sum(closeness, dim=2, keepdim=True)
        spread = torch.sum(index_points(features, index) * weights.view(batch, count, 3, 1), dim=2).permute(0, 2, 1)
        return self.mlp(spread if skipped is None else torch.cat([skipped, spread], dim=1))


class PointNet2(nn.Module):
    def __init__(self, w=8, centres=(24, 8), most=(6, 6), radii=(0.5, 0.9)):
        super().__init__()
        self.sa1 = SetAbstraction(centres[0], radii[0], most[0], [3, w, w, 2 * w])
        self.sa2 = SetAbstraction(centres[1], radii[1], most[1], [2 * w + 3, 2 * w, 2 * w, 4 * w])
        self.sa3 = SetAbstraction(None, None, None, [4 * w + 3, 4 * w, 8 * w, 16 * w])
        self.head = head(16 * w, 8 * w, 4 * w, 5)

    def forward(self, xyz):
        _, cloud = self.sa3(*self.sa2(*self.sa1(xyz, None)))
        return F.log_softmax(self.head(cloud.view(xyz.shape[0], -1)), -1), cloud


class PointNet2Scenes(nn.Module):
    """Nine channels, of which the first three are the coordinates."""

    def __init__(self, w=8, centres=(24, 8), most=(6, 6), radii=(0.5, 0.9)):
        super().__init__()
        self.sa1 = SetAbstraction(centres[0], radii[0], most[0], [9 + 3, w, w, 2 * w])
        self.sa2 = SetAbstraction(centres[1], radii[1], most[1], [2 * w + 3, 2 * w, 4 * w])
        self.fp2, self.fp1 = FeaturePropagation([6 * w, 4 * w]), FeaturePropagation([4 * w, 2 * w, 2 * w])
        self.score = nn.Conv1d(2 * w, 5, 1)

    def forward(self, points):
        xyz0 = points[:, :3, :]
        xyz1, features1 = self.sa1(xyz0, points)
        xyz2, features2 = self.sa2(xyz1, features1)
        features0 = self.fp1(xyz0, xyz1, None, self.fp2(xyz1, xyz2, features1, features2))
        return F.log_softmax(self.score(features0), dim=1).permute(0, 2, 1), features2


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = shared_layers([width] * 3, 1)[:-1]

    def forward(self, x):
        return F.relu(self.layers(x) + x)


class PointMLPStage(nn.Module):
    """Keeps half of the points, and normalises each group by the spread of all of them."""

    def __init__(self, width, k):
        super().__init__()
        self.k, self.gain, self.shift = k, nn.Parameter(torch.ones(1, 1, 1, width)), nn.Parameter(torch.zeros(width))
        self.before, self.after = (
            nn.Sequential(shared_layers([2 * width] * 2, 1), Residual(2 * width)),
            Residual(2 * width),
        )

    def forward(self, xyz, features):
        batch, count, width = features.shape
        picks = farthest_point_sample(xyz.contiguous(), count // 2).long()
        centres, anchors = index_points(xyz, picks), index_points(features, picks).unsqueeze(-2)
        offsets = index_points(features, knn_point(self.k, xyz, centres)) - anchors
        spread = torch.std(offsets.reshape(batch, -1), dim=-1, keepdim=True)[..., None, None]
        groups = torch.cat([self.gain * offsets / (spread + 1e-5) + self.shift, anchors.repeat(1, 1, self.k, 1)], -1)
        groups = self.before(groups.permute(0, 1, 3, 2).reshape(-1, 2 * width, self.k))
        pooled = F.adaptive_max_pool1d(groups, 1).view(batch, count // 2, -1)
        return centres, self.after(pooled.permute(0, 2, 1)).permute(0, 2, 1)


class PointMLP(nn.Module):
    def __init__(self, w=8, stages=2, k=4):
        super().__init__()
        self.embed, self.head = shared_layers([3, w], 1), head(w << stages, 4 * w, 5)
        self.stages = nn.ModuleList(PointMLPStage(w << stage, k) for stage in range(stages))

    def forward(self, x):
        xyz, features = x.permute(0, 2, 1), self.embed(x).permute(0, 2, 1)
        for stage in self.stages:
            xyz, features = stage(xyz, features)
        return self.head(F.adaptive_max_pool1d(features.permute(0, 2, 1), 1).squeeze(dim=-1))


class DGCNN(nn.Module):
    def __init__(self, widths=(8, 16), k=4):
        super().__init__()
        self.k, self.edges = k, nn.ModuleList(shared_layers([2 * a, b], 2) for a, b in pairwise((3, *widths)))
        self.fuse, self.head = shared_layers([sum(widths), 4 * widths[-1]], 1), head(8 * widths[-1], 2 * widths[-1], 5)

    def forward(self, x):
        levels = [x := layers(edge_features(x, self.k)).max(dim=-1, keepdim=False)[0] for layers in self.edges]
        x = self.fuse(torch.cat(levels, dim=1))
        pools = (F.adaptive_max_pool1d(x, 1), F.adaptive_avg_pool1d(x, 1))
        return self.head(torch.cat([pooled.view(x.size(0), -1) for pooled in pools], 1))
