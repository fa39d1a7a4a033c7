"""The layers of POEM (Xu et al., BMVC 2021). Channels come last, after any number of leading axes.

    real unit:    product -> [max] -> batch norm -> PReLU
    1-bit unit:   batch norm -> sign -> +-1 product -> [max] -> scale -> batch norm -> PReLU

In eval mode every step is a separate float32 operation on precomputed constants. The exported graph has the same
steps, so the compiler can fold them into integer thresholds that give exactly the same bits.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor, nn

from poem_models.eager.statistics import Norm
from poem_models.layers import fused, packed
from poem_models.layers.fused import sign


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Join along the channels. The parts have equally many axes, and leading axes of size 1 broadcast."""
    if len(parts) == 1:
        return parts[0]
    rows = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*rows, -1) for part in parts], -1)


def _with_channels(parts: Sequence[Tensor]) -> Iterator[tuple[Tensor, slice]]:
    first = 0
    for part in parts:
        yield part, slice(first, first + part.shape[-1])
        first += part.shape[-1]


def _columns(values: Tensor, channels: slice) -> Tensor:
    """values[..., channels], without the copy that a slice's gradient costs when it is the whole."""
    return values if channels in (slice(None), slice(0, values.shape[-1])) else values[..., channels]


class Folding(nn.Module):
    """A layer whose eval-mode constants derive from its parameters."""

    frozen = False

    def derive(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def constants(self) -> dict[str, Tensor]:
        return dict(self.named_buffers(recurse=False)) if self.frozen else self.derive()

    @torch.no_grad()
    def freeze(self) -> None:
        """Store the constants, so that an exporter records them and not their derivation."""
        for name, value in self.derive().items():
            self.register_buffer(name, value.clone(memory_format=torch.contiguous_format))
        self.frozen = True


class BatchNorm(Folding):
    """Batch normalisation of the last axis. In eval mode it is x * gain + shift, rounded after each step."""

    running_mean: Tensor
    running_var: Tensor
    eps = 1e-5

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.momentum = 0.1
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def derive(self) -> dict[str, Tensor]:
        # PyTorch's float32 square root is not correctly rounded, so its last bit could differ between machines.
        gain = self.weight / (self.running_var + self.eps).double().sqrt().to(self.weight.dtype)
        return {"gain": gain, "shift": self.bias - self.running_mean * gain}

    def terms(self, channels: slice = slice(None)) -> Norm:
        mean, variance, weight, bias = (
            _columns(term, channels) for term in (self.running_mean, self.running_var, self.weight, self.bias)
        )
        return Norm(mean, variance, weight, bias, self.training, self.momentum, self.eps)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.terms()(x)
        constants = self.constants()
        return x * constants["gain"] + constants["shift"]


class PReLU(nn.Module):
    """x where it is positive, otherwise x times a learned slope for each channel of the last axis."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.full((channels,), 0.25))

    def forward(self, x: Tensor) -> Tensor:
        return fused.prelu(x, self.slope)

    def after(self, norm: BatchNorm, x: Tensor) -> Tensor:
        """self(norm(x)), which training does in one step."""
        return packed.norm_prelu(x, norm.terms(), self.slope) if self.training else self(norm(x))


class Linear(Folding):
    """x @ weight.T, then the maximum over the last axis but one if `pool`, then the bias.

    Given several parts, the layer acts on `concatenate(parts)`. Training never builds that tensor: a part with fewer
    rows, such as a cloud's global vector or an edge's centre, is multiplied once.
    """

    bits = 32

    def __init__(self, inputs: int, outputs: int, *, pool: bool = False, bias: bool = False) -> None:
        super().__init__()
        self.pool = pool
        self.weight = nn.Parameter(torch.empty(outputs, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.weight.shape[0]}{', pooled' if self.pool else ''}"

    def derive(self) -> dict[str, Tensor]:
        return {"matrix": self.factors().T}

    def forward(self, *parts: Tensor) -> Tensor:
        y = self._fused(parts) if self.training else self._plain(concatenate(parts))
        return y if self.bias is None else y + self.bias

    def _plain(self, x: Tensor) -> Tensor:
        y = self.inputs(x) @ self.constants()["matrix"]
        return self.scaled(y.amax(-2) if self.pool else y)

    def _fused(self, parts: Sequence[Tensor]) -> Tensor:
        if self.pool and sum(x.shape[-2] != 1 for x in parts) > 1:
            parts = [concatenate(parts)]
        # Unlike a slice for each part, a split has one gradient of the weights' size.
        weights = self.factors().split([x.shape[-1] for x in parts], 1) if len(parts) > 1 else [self.factors()]
        products: list[Tensor] = []
        for (x, channels), own in zip(_with_channels(parts), weights, strict=True):
            if self.pool and x.shape[-2] != 1:
                products += map(self.scaled, self.pooled_products(x, own, channels))
            else:
                # A term that is the same for every pooled row moves outside the maximum.
                products.append(self.product(x[..., 0, :] if self.pool else x, own, channels))
        return reduce(torch.add, sorted(products, key=Tensor.numel))

    def unscaled(self, x: Tensor) -> Tensor:
        """Each row's product, before any pool, scale or bias."""
        return self.product(x, self.factors()) if self.training else x @ self.constants()["matrix"]

    def factors(self) -> Tensor:
        """The weights as the product sees them."""
        return self.weight

    def product(self, x: Tensor, factors: Tensor, channels: slice = slice(None)) -> Tensor:
        """In training, what x adds to the output. It holds these input channels, and `factors` are theirs."""
        return packed.real_product(x, factors)

    def pooled_products(
        self, x: Tensor, factors: Tensor, channels: slice = slice(None), *, with_means: bool = False
    ) -> list[Tensor]:
        """Before `scaled`, the maximum of `product` over the last axis but one, and then its mean if asked for."""
        return packed.pooled_real_product(x, factors, with_means=with_means)

    def inputs(self, x: Tensor) -> Tensor:
        """x as the product sees it."""
        return x

    def scaled(self, products: Tensor) -> Tensor:
        return products


class BinaryLinear(Linear):
    """POEM's Bi-FC layer: scale * (sign(norm(x)) @ sign(weight).T). A pool takes the maximum of the integers."""

    bits = 1

    def __init__(self, inputs: int, outputs: int, *, pool: bool = False, bias: bool = False) -> None:
        super().__init__(inputs, outputs, pool=pool, bias=bias)
        self.norm = BatchNorm(inputs)
        self.scale = nn.Parameter(self.weight.detach().abs().mean(1))

    def unscaled(self, x: Tensor) -> Tensor:
        if self.training:
            return packed.sign_product(x, self.norm.terms(), self.factors(), torch.ones_like(self.scale))
        return super().unscaled(self.inputs(x))

    def factors(self) -> Tensor:
        return sign(self.weight)

    def product(self, x: Tensor, factors: Tensor, channels: slice = slice(None)) -> Tensor:
        return packed.sign_product(x, self.norm.terms(channels), factors, self.scale)

    def pooled_products(
        self, x: Tensor, factors: Tensor, channels: slice = slice(None), *, with_means: bool = False
    ) -> list[Tensor]:
        return packed.pooled_sign_product(x, self.norm.terms(channels), factors, with_means=with_means)

    def inputs(self, x: Tensor) -> Tensor:
        return sign(self.norm(x))

    def scaled(self, products: Tensor) -> Tensor:
        return products * self.scale


class Unit(nn.Module):
    """A real or 1-bit product, batch norm and PReLU. With `pool`, (..., rows, inputs) becomes (..., outputs)."""

    def __init__(self, inputs: int, outputs: int, *, binary: bool, pool: bool = False) -> None:
        super().__init__()
        self.linear = (BinaryLinear if binary else Linear)(inputs, outputs, pool=pool)
        self.norm = BatchNorm(outputs)
        self.activation = PReLU(outputs)

    def forward(self, *parts: Tensor) -> Tensor:
        return self.after_product(self.linear(*parts))

    def after_product(self, products: Tensor) -> Tensor:
        return self.activation.after(self.norm, products)


class Units(nn.Sequential):
    """Units from widths[0] to widths[-1]. The first takes the parts, and may be kept real; the last may pool."""

    def __init__(self, *widths: int, binary: bool, real_first: bool = False, pool: bool = False) -> None:
        super().__init__()
        for place, (inputs, outputs) in enumerate(pairwise(widths)):
            real = real_first and place == 0
            self.append(Unit(inputs, outputs, binary=binary and not real, pool=pool and place == len(widths) - 2))

    def forward(self, *parts: Tensor) -> Tensor:
        for unit in self:
            parts = (unit(*parts),)
        return parts[0]
