"""Batch norm fused with the PReLU or the sign that follows it, forwards and backwards.

With c = x - mean, the norm gives z = c * gain + bias, where gain = weight * inverse and inverse = 1 / deviation.
If d is the gradient of z, that of x is gain * (d - mean(d) - c * mean(d c) * inverse^2). Neither z nor d is stored.

A norm of s * x is one of x with inverse = s * r, where r = 1 / sqrt(s^2 variance + eps). So a 1-bit product's integers
need not be scaled first. Only eps keeps s from cancelling, and its gradient is sum(d c) * weight * eps * r^3.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from tvm import tirx

from poem_kernels.vectors import Expr, dtype_of, intrinsic, like
from poem_models.eager.products import Bits
from poem_models.eager.statistics import Norm
from poem_models.eager.sweeps import Formula, conclude, sweep

# From z, the activation's gradient and its slope if any: d, and what sums to the slope's gradient.
_Derivative = Callable[..., tuple[Expr, ...]]


class Standardising(NamedTuple):
    mean: Tensor
    gain: Tensor
    bias: Tensor
    inverse: Tensor
    leak: Tensor  # the scale's gradient over sum(d c)
    of_batch: bool  # the statistics are those of x itself, so gradients flow through them


class Gradients(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    scale: Tensor
    slope: Tensor | None = None


def standardising(norm: Norm, x: Tensor, scale: Tensor | None = None) -> Standardising:
    """The norm of x or, in training only, of x * scale. Training also moves the norm's running statistics."""
    if not norm.training:
        inverse = (norm.running_var + norm.eps).rsqrt_()
        return Standardising(norm.running_mean.clone(), norm.weight * inverse, norm.bias, inverse, inverse, False)
    rows, channels = x.shape
    # Measuring from one of the rows spares the variance a cancellation.
    origin = x if x.dtype == torch.float32 else x[0].float()
    mean, gain, inverse, leak = (torch.empty(channels) for _ in range(4))
    running = [norm.running_mean, norm.running_var]
    conclude(
        _statistics,
        sweep(_powers, [x], [origin], sums=2),
        [1 / rows, rows / (rows - 1), norm.momentum, norm.eps],
        [origin, norm.weight, *running, *([] if scale is None else [scale])],
        [mean, gain, inverse, leak, *running],
    )
    return Standardising(mean, gain, norm.bias, inverse, leak, True)


def prelu(x: Tensor, norm: Standardising, slope: Tensor, shortcut: Tensor | None = None) -> Tensor:
    output = torch.empty(x.shape)
    if shortcut is None:
        sweep(_prelu, [x], [*norm[:3], slope], output)
    else:
        sweep(_plus(_prelu), [shortcut, x], [*norm[:3], slope], output)
    return output


def signs(x: Tensor, norm: Standardising) -> Bits:
    bits = Bits.empty(*x.shape)
    sweep(_normed_positive, [x], norm[:3], bits.packed)
    return bits


def prelu_gradients(x: Tensor, gradient: Tensor, norm: Standardising, slope: Tensor) -> Gradients:
    return _gradients(_through_prelu, x, gradient, norm, [slope], torch.empty(x.shape), None)


def sign_gradients(x: Tensor, gradient: Tensor, norm: Standardising, shortcut: Tensor | None = None) -> Gradients:
    """The straight-through gradients. That of x, plus what came by a shortcut, replaces `gradient`."""
    return _gradients(_through_sign, x, gradient, norm, [], gradient, shortcut)


def straight_through(x: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of x from that of its sign, which it replaces."""
    sweep(_windowed, [x.contiguous(), gradient], [], gradient)
    return gradient


def _gradients(
    derivative: _Derivative,
    x: Tensor,
    gradient: Tensor,
    norm: Standardising,
    slope: list[Tensor],
    to_x: Tensor,
    shortcut: Tensor | None,
) -> Gradients:
    summing, finishing = _backward_formulas(derivative)
    terms = [*norm[:3], *slope]
    offset, tilt, *to_parameters = outputs = [torch.empty(x.shape[1]) for _ in range(5 + len(slope))]
    sums = sweep(summing, [x, gradient], terms, sums=2 + len(slope))
    conclude(_corrections, sums, [-1 / len(x) * norm.of_batch], [norm.gain, norm.inverse, norm.leak], outputs)
    if shortcut is None:
        sweep(finishing, [x, gradient], [offset, tilt, *terms], to_x)
    else:
        sweep(_plus(finishing), [shortcut, x, gradient], [offset, tilt, *terms], to_x)
    return Gradients(to_x, *to_parameters)


def _statistics(first: Expr, second: Expr, *rest: Expr) -> list[Expr]:
    share, unbiasing, momentum, eps, origin, weight, running_mean, running_variance, *scales = rest
    scale = scales[0] if scales else like(first, 1)
    shift, kept = first * share, like(first, 1) - momentum
    mean, variance = origin + shift, tirx.Max(second * share - shift * shift, like(first, 0)) * scale * scale
    root = tirx.Div(like(first, 1), intrinsic(dtype_of(first), "sqrt", variance + eps))
    return [
        *(mean, weight * scale * root, scale * root, weight * eps * root * root * root),
        running_mean * kept + mean * scale * momentum,
        running_variance * kept + variance * unbiasing * momentum,
    ]


def _corrections(total: Expr, correlation: Expr, *rest: Expr) -> list[Expr]:
    *to_slope, share, gain, inverse, leak = rest
    to_weight = correlation * inverse
    return [gain * share * total, gain * share * to_weight * inverse, to_weight, total, correlation * leak, *to_slope]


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


@cache
def _plus(formula: Formula) -> Formula:
    return lambda shortcut, *rest: (shortcut + formula(*rest)[0], [])


def _normed(x: Expr, mean: Expr, gain: Expr, bias: Expr) -> Expr:
    return (x - mean) * gain + bias


def _powers(x: Expr, origin: Expr) -> tuple[None, list[Expr]]:
    return None, [x - origin, (x - origin) * (x - origin)]


def _prelu(x: Expr, mean: Expr, gain: Expr, bias: Expr, slope: Expr) -> tuple[Expr, list[Expr]]:
    z = _normed(x, mean, gain, bias)
    return tirx.Select(z > like(z, 0), z, z * slope), []


def _normed_positive(x: Expr, *terms: Expr) -> tuple[Expr, list[Expr]]:
    return _normed(x, *terms) > like(x, 0), []


def _windowed(x: Expr, gradient: Expr) -> tuple[Expr, list[Expr]]:
    return _through_sign(x, gradient)[0], []


def _through_prelu(z: Expr, gradient: Expr, slope: Expr) -> tuple[Expr, ...]:
    return tirx.Select(z > like(z, 0), gradient, gradient * slope), gradient * tirx.Min(z, like(z, 0))


def _through_sign(z: Expr, gradient: Expr) -> tuple[Expr, ...]:
    return (tirx.Select(intrinsic(dtype_of(z), "fabs", z) <= like(z, 1), gradient, like(z, 0)),)
