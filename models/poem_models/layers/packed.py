"""Training steps that run on the kernels in `poem_models.eager`, when they are on a CPU and their widths allow.

A norm is fused with its PReLU, or with its sign and 1-bit product. Only its input and the packed signs are kept for the
backward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from poem_models.eager import norms, products, signed_sums, winning_rows
from poem_models.eager.products import WIDTH_GRANULE, Bits
from poem_models.layers import fused

# With fewer rows, calling the kernels costs more than they save.
_LEAST_ROWS = 128


class Norm(NamedTuple):
    """What a batch norm knows of some of its channels."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor
    bias: Tensor
    training: bool
    momentum: float
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.batch_norm(x.reshape(-1, x.shape[-1]), *self).view(x.shape)

    def standardising(self, rows: Tensor) -> norms.Standardising:
        mean, variance = norms.moments(rows) if self.training else (self.running_mean.clone(), self.running_var)
        if self.training:
            # Through .data, as in PyTorch's own batch norm: other views of these buffers may await a backward pass.
            self.running_mean.data.lerp_(mean, self.momentum)
            self.running_var.data.lerp_(variance * (len(rows) / (len(rows) - 1)), self.momentum)
        inverse = (variance + self.eps).rsqrt_()
        return norms.Standardising(mean, inverse, self.weight.detach(), self.bias.detach(), self.training)


def _suits_kernels(x: Tensor, parameter: Tensor, *widths: int) -> bool:
    """Kernels check nothing, so PyTorch gets whatever is wrong. A new tensor shows its default type and device."""
    whole = all(width % WIDTH_GRANULE == 0 for width in widths) and x.shape[-1] == parameter.shape[-1]
    plain = all(map(fused.is_cpu_float, (x, parameter, torch.empty(0))))
    return plain and whole and x.numel() >= _LEAST_ROWS * x.shape[-1]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class _NarrowProduct(torch.autograd.Function):
    """BLAS is several times slower on a few inputs, both forwards and with the gradient as its left operand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, weights)
        return products.product_of_reals(x, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weights = ctx.saved_tensors
        return (weights.T @ gradient.T).T if ctx.needs_input_grad[0] else None, (x.T @ gradient).T


def real_product(x: Tensor, weights: Tensor) -> Tensor:
    """x @ weights.T."""
    if x.shape[-1] > WIDTH_GRANULE or not _suits_kernels(x, weights, len(weights)):
        return F.linear(x, weights)
    return _NarrowProduct.apply(_rows(x), weights).view(*x.shape[:-1], -1)


class _NormPReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _weight: Tensor, _bias: Tensor, slope: Tensor, norm: Norm) -> Tensor:
        ctx.save_for_backward(x, slope)
        ctx.norm = norm.standardising(x)
        return norms.prelu(x, ctx.norm, slope)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, slope = ctx.saved_tensors
        return *norms.prelu_gradients(x, gradient.contiguous(), ctx.norm, slope), None


def norm_prelu(x: Tensor, norm: Norm, slope: Tensor) -> Tensor:
    """prelu(norm(x), slope)."""
    if not _suits_kernels(x, slope, len(slope)):
        return fused.prelu(norm(x), slope)
    return _NormPReLU.apply(_rows(x), norm.weight, norm.bias, slope, norm).view(x.shape)


def _pack_operands(ctx: Any, x: Tensor, norm: Norm, signs: Tensor) -> None:
    ctx.norm = norm.standardising(x)
    ctx.x, ctx.signs = norms.signs(x, ctx.norm), Bits.of(signs)


class _SignProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _weight: Tensor, _bias: Tensor, *others: Any) -> Tensor:
        signs, scale, norm = others
        ctx.save_for_backward(x, signs, scale)
        _pack_operands(ctx, x, norm, signs)
        return products.scaled_product(ctx.x, ctx.signs, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, signs, scale = ctx.saved_tensors
        gradient = gradient.contiguous()
        to_input = norms.sign_gradients(x, signed_sums.times_signs(gradient, scale, ctx.signs), ctx.norm)
        to_scaled = signed_sums.transposed_times_signs(gradient, ctx.x)
        to_scale = torch.linalg.vecdot(to_scaled, signs)
        return *to_input, to_scaled.mul_(scale[:, None]), to_scale, None


def sign_product(x: Tensor, norm: Norm, signs: Tensor, scale: Tensor) -> Tensor:
    """sign(norm(x)) @ signs.T * scale."""
    if not _suits_kernels(x, signs, *signs.shape):
        return F.linear(fused.sign(norm(x)), signs) * scale
    return _SignProduct.apply(_rows(x), norm.weight, norm.bias, signs, scale, norm).view(*x.shape[:-1], -1)


class _PooledSignProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _weight: Tensor, _bias: Tensor, *others: Any) -> tuple[Tensor, Tensor | None]:
        signs, norm, rows, with_means = others
        ctx.save_for_backward(x)
        _pack_operands(ctx, x, norm, signs)
        best, ctx.winners = products.pooled_product(ctx.x, ctx.signs, rows)
        return best, winning_rows.group_means(ctx.x, rows) if with_means else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, of_means: Tensor | None) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        gradient = gradient.contiguous()
        to_signs = torch.empty_like(x).view(len(gradient), -1, x.shape[1])
        to_signs[:] = 0 if of_means is None else of_means[:, None] / to_signs.shape[1]
        winning_rows.add_to_inputs(gradient, ctx.winners, ctx.signs, to_signs)
        to_input = norms.sign_gradients(x, to_signs.view(x.shape), ctx.norm)
        return *to_input, winning_rows.to_weights(gradient, ctx.winners, ctx.x), None, None, None


def pooled_sign_product(x: Tensor, norm: Norm, signs: Tensor, *, with_means: bool = False) -> list[Tensor]:
    """The maximum of sign(norm(x)) @ signs.T over the last axis but one, and then its mean if that is asked for."""
    if not _suits_kernels(x, signs, *signs.shape):
        return fused.pooled_products(fused.sign(norm(x)), signs, with_means=with_means)
    best, means = _PooledSignProduct.apply(_rows(x), norm.weight, norm.bias, signs, norm, x.shape[-2], with_means)
    pooled = [best, F.linear(means, signs)] if with_means else [best]
    return [part.view(*x.shape[:-2], -1) for part in pooled]
