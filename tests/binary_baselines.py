"""The standard 1-bit layers as papers' code writes them, each with its own estimator, and a PointNet made of any."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def through(value, estimate):
    """The value going forward, and the estimate's gradient going back."""
    return value.detach() - estimate.detach() + estimate


class XnorLinear(nn.Linear):
    """Rastegari et al. (2016): the signs of each row and of each channel's weights, times their mean sizes."""

    def forward(self, x):
        weights = self.weight - self.weight.mean(-1).view(-1, 1)
        scales = x.abs().mean(-1).view(-1, 1), weights.abs().mean(-1).view(-1, 1)
        return F.linear(torch.sign(x) * scales[0], torch.sign(weights) * scales[1], self.bias)


class BiRealLinear(nn.Linear):
    """Liu et al. (2018): the sign's gradient is that of a piecewise polynomial."""

    def forward(self, x):
        below, negative, inside = ((x < edge).float() for edge in (-1, 0, 1))
        curve = -below + (x * x + 2 * x) * (1 - below)
        curve = curve * negative + (2 * x - x * x) * (1 - negative)
        curve = curve * inside + (1 - inside)
        weights = through(self.weight.abs().mean(1, keepdim=True) * self.weight.sign(), self.weight.clamp(-1, 1))
        return F.linear(through(torch.sign(x), curve), weights)


class IrNetLinear(nn.Linear):
    """Qin et al. (2020): standardised weights, a power of two for a scale, and the gradient of a tanh."""

    def forward(self, x):
        weights = (self.weight - self.weight.mean(1, keepdim=True)) / self.weight.std(1, keepdim=True)
        scale = 2 ** (weights.abs().mean(1, keepdim=True).log() / 0.6931471805599453).round()
        return F.linear(through(x.sign(), torch.tanh(3 * x)), weights.sign() * scale, self.bias)


class DoReFaLinear(nn.Linear):
    """Zhou et al. (2016): a sign by rounding."""

    def forward(self, x):
        share = ((x + 1) / 2).clamp(0, 1)
        return F.linear(2 * through(share.round(), share) - 1, self.weight.sign() * self.weight.abs().mean())


BASELINES = {"xnor-net": XnorLinear, "bi-real": BiRealLinear, "ir-net": IrNetLinear, "dorefa": DoReFaLinear}


class BaselinePointNet(nn.Module):
    """Channels last, with the points of all clouds in one table. The first and last layers are real."""

    def __init__(self, layer, points=(20, 33, 70), cloud=(24,), classes=7):
        super().__init__()

        def units(widths):
            products = ((nn.Linear if a == 3 else layer)(a, b) for a, b in pairwise(widths))
            return nn.Sequential(*(nn.Sequential(p, nn.BatchNorm1d(p.out_features), nn.Hardtanh()) for p in products))

        self.points, self.cloud = units((3, *points)), units((points[-1], *cloud))
        del self.points[-1][2]
        self.score = nn.Linear(cloud[-1], classes)

    def forward(self, x):
        features = self.points(x.reshape(-1, 3)).view(x.size(0), x.size(1), -1)
        return self.score(self.cloud(features.max(1)[0] - 2.0))
