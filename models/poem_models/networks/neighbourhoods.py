"""What the networks that look at neighbours share: thinner training steps, and products taken once for each point."""

from typing import Any

from torch import Tensor, nn

from poem_models.layers import BatchNorm, BinaryLinear, Linear, PReLU, concatenate
from poem_models.networks.base import Network


class Thinning(Network):
    """A network that can train on part of a cloud while its neighbourhoods keep the whole cloud's scale.

    Cutting the input instead would stretch every neighbourhood. Eval mode always runs in full.
    """

    thins = True
    _fraction = 1.0

    def thin(self, fraction: float) -> None:
        self._fraction = fraction

    @property
    def fraction(self) -> float:
        return self._fraction if self.training else 1.0

    def first_rows(self, points: Tensor) -> Tensor:
        return points if self.fraction == 1 else points[:, : thinned(points.shape[1], self.fraction)]


def thinned(count: int, fraction: float, least: int = 4) -> int:
    return min(count, max(least, round(count * fraction)))


def partial_product(linear: Linear, x: Tensor, channels: slice) -> Tensor:
    """In training, what these input channels add to the layer's output."""
    return linear.product(x, linear.factors()[:, channels], channels)


def first_linear(units: nn.Module) -> Any:
    return units.get_submodule("0.linear")


def after_first_product(units: Any, products: Tensor) -> Tensor:
    """The units' output, given the output of their first linear layer."""
    first, *others = units.children()
    x = first.after_product(products)
    for unit in others:
        x = unit(x)
    return x


class MaxAndMean(nn.Module):
    """A unit that pools its products over the points in both ways: (batch, points, inputs) to (batch, 2 * outputs).

    As in every pooled unit, the batch norm and PReLU follow the pool. The mean of the products is then the product of
    the mean, so training never holds a product for each point.
    """

    def __init__(self, inputs: int, outputs: int, *, binary: bool) -> None:
        super().__init__()
        self.linear = (BinaryLinear if binary else Linear)(inputs, outputs)
        self.norm = BatchNorm(2 * outputs)
        self.activation = PReLU(2 * outputs)

    def forward(self, *parts: Tensor) -> Tensor:
        x, linear = concatenate(parts), self.linear
        if self.training:
            pooled = linear.pooled_products(x, linear.factors(), with_means=True)
        else:
            products = linear.unscaled(x)
            pooled = [products.amax(1), products.mean(1)]
        return self.activation.after(self.norm, concatenate([linear.scaled(part) for part in pooled]))
