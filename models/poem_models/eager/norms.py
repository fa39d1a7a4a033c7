"""Batch norm fused with the PReLU or the sign that follows it, forwards and backwards.

With c = x - mean, the norm gives z = c * gain + bias, where gain = weight * inverse and inverse = 1 / deviation.
If d is the gradient of z, that of x is gain * (d - mean(d) - c * mean(d c) * inverse^2). Neither z nor d is stored.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from tvm import tirx

from poem_kernels.vectors import Expr, dtype_of, intrinsic, like
from poem_models.eager.products import Bits
from poem_models.eager.sweeps import Formula, sweep

# From z, the activation's gradient and its slope if any: d, and what sums to the slope's gradient.
_Derivative = Callable[..., tuple[Expr, ...]]


class Standardising(NamedTuple):
    mean: Tensor
    inverse: Tensor
    weight: Tensor
    bias: Tensor
    of_batch: bool  # the statistics are those of x itself, so gradients flow through them

    @property
    def terms(self) -> list[Tensor]:
        return [self.mean, self.weight * self.inverse, self.bias]


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance. Measuring from a rough mean spares the variance a cancellation."""
    origin = x[:: max(1, len(x) // 16)].mean(0)
    first, second = sweep(_powers, [x], [origin], sums=2) / len(x)
    return origin + first, (second - first.square()).clamp_(min=0)


def prelu(x: Tensor, norm: Standardising, slope: Tensor) -> Tensor:
    sweep(_prelu, [x], [*norm.terms, slope], output := torch.empty_like(x))
    return output


def signs(x: Tensor, norm: Standardising) -> Bits:
    bits = Bits.empty(*x.shape)
    sweep(_normed_positive, [x], norm.terms, bits.packed)
    return bits


def prelu_gradients(x: Tensor, gradient: Tensor, norm: Standardising, slope: Tensor) -> tuple[Tensor, ...]:
    """The gradients of x, the weight, the bias and the slope."""
    return _gradients(_through_prelu, x, gradient, norm, [slope], torch.empty_like(x))


def sign_gradients(x: Tensor, gradient: Tensor, norm: Standardising) -> tuple[Tensor, ...]:
    """The straight-through gradients of x, the weight and the bias. The first replaces `gradient`."""
    return _gradients(_through_sign, x, gradient, norm, [], gradient)


def _gradients(
    derivative: _Derivative, x: Tensor, gradient: Tensor, norm: Standardising, slope: list[Tensor], to_x: Tensor
) -> tuple[Tensor, ...]:
    summing, finishing = _backward_formulas(derivative)
    terms = [*norm.terms, *slope]
    to_bias, correlation, *to_slope = sweep(summing, [x, gradient], terms, sums=2 + len(slope))
    to_weight = correlation * norm.inverse
    share = terms[1] * (-1 / len(x) if norm.of_batch else 0)
    sweep(finishing, [x, gradient], [share * to_bias, share * to_weight * norm.inverse, *terms], to_x)
    return to_x, to_weight, to_bias, *to_slope


@cache
def _backward_formulas(derivative: _Derivative) -> tuple[Formula, Formula]:
    def summing(x: Expr, gradient: Expr, mean: Expr, gain: Expr, bias: Expr, *slope: Expr) -> tuple[None, list[Expr]]:
        d, *to_slope = derivative(_normed(x, mean, gain, bias), gradient, *slope)
        return None, [d, d * (x - mean), *to_slope]

    def finishing(x: Expr, gradient: Expr, offset: Expr, tilt: Expr, *terms: Expr) -> tuple[Expr, list[Expr]]:
        mean, gain, bias, *slope = terms
        d, *_ = derivative(_normed(x, mean, gain, bias), gradient, *slope)
        return d * gain + ((x - mean) * tilt + offset), []

    return summing, finishing


def _normed(x: Expr, mean: Expr, gain: Expr, bias: Expr) -> Expr:
    return (x - mean) * gain + bias


def _powers(x: Expr, origin: Expr) -> tuple[None, list[Expr]]:
    return None, [x - origin, (x - origin) * (x - origin)]


def _prelu(x: Expr, mean: Expr, gain: Expr, bias: Expr, slope: Expr) -> tuple[Expr, list[Expr]]:
    z = _normed(x, mean, gain, bias)
    return tirx.Select(z > like(z, 0), z, z * slope), []


def _normed_positive(x: Expr, *terms: Expr) -> tuple[Expr, list[Expr]]:
    return _normed(x, *terms) > like(x, 0), []


def _through_prelu(z: Expr, gradient: Expr, slope: Expr) -> tuple[Expr, ...]:
    return tirx.Select(z > like(z, 0), gradient, gradient * slope), gradient * tirx.Min(z, like(z, 0))


def _through_sign(z: Expr, gradient: Expr) -> tuple[Expr, ...]:
    return (tirx.Select(intrinsic(dtype_of(z), "fabs", z) <= like(z, 1), gradient, like(z, 0)),)
