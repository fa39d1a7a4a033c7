"""The kernels as autograd functions on contiguous tables.

A norm is fused with its PReLU, or with its sign and 1-bit product. Only its input and the packed signs are kept for the
backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from poem_models.eager import maxima, norms, products, signed_sums, winning_rows
from poem_models.eager.products import Bits
from poem_models.eager.statistics import Norm


class NarrowProduct(torch.autograd.Function):
    """BLAS is several times slower on a few inputs, both forwards and with the gradient as its left operand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, weights)
        return products.product_of_reals(x, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weights = ctx.saved_tensors
        return (weights.T @ gradient.T).T if ctx.needs_input_grad[0] else None, (x.T @ gradient).T


class NormPReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _weight: Tensor, _bias: Tensor, slope: Tensor, norm: Norm) -> Tensor:
        ctx.save_for_backward(x, slope)
        ctx.norm = norms.standardising(norm, x)
        return norms.prelu(x, ctx.norm, slope)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, slope = ctx.saved_tensors
        to = norms.prelu_gradients(x, gradient.contiguous(), ctx.norm, slope)
        return to.x, to.weight, to.bias, to.slope, None


def _pack_operands(ctx: Any, x: Tensor, norm: Norm, signs: Tensor) -> None:
    ctx.norm = norms.standardising(norm, x)
    ctx.x, ctx.signs = norms.signs(x, ctx.norm), Bits.of(signs)


class SignProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _weight: Tensor, _bias: Tensor, *others: Any) -> Tensor:
        signs, scale, norm = others
        ctx.save_for_backward(x, signs, scale)
        _pack_operands(ctx, x, norm, signs)
        return products.sign_product(ctx.x, ctx.signs, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, signs, scale = ctx.saved_tensors
        gradient = gradient.contiguous()
        to_input = norms.sign_gradients(x, signed_sums.times_signs(gradient, scale, ctx.signs), ctx.norm)[:3]
        to_scaled = signed_sums.transposed_times_signs(gradient, ctx.x)
        to_scale = torch.linalg.vecdot(to_scaled, signs)
        return *to_input, to_scaled.mul_(scale[:, None]), to_scale, None


class PooledSignProduct(torch.autograd.Function):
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
        to_input = norms.sign_gradients(x, to_signs.view(x.shape), ctx.norm)[:3]
        return *to_input, winning_rows.to_weights(gradient, ctx.winners, ctx.x), None, None, None


class PooledNarrowProduct(torch.autograd.Function):
    """For inputs that need no gradient, as a network's first layer has."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        best, winners = maxima.of_products(x, weights)
        ctx.save_for_backward(x, winners)
        return best

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        x, winners = ctx.saved_tensors
        return None, maxima.to_weights(gradient.contiguous(), winners, x)


class NeighbourMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, index: Tensor) -> Tensor:
        best, winners = maxima.of_rows(features, index)
        ctx.save_for_backward(winners, index)
        ctx.rows = len(features)
        return best

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        winners, index = ctx.saved_tensors
        return maxima.to_rows(gradient.contiguous(), winners, index, None, ctx.rows), None


class ResidualBlock(torch.autograd.Function):
    """shortcut + prelu(norm(scale * y)), where y is a 1-bit product of x, or its rise from a centre to its neighbours.

    y stays in 16-bit integers, and with no `shortcut` given, x is its own.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, scale: Tensor, *others: Any) -> Tensor:
        slope, *_, before, after, ctx.index, ctx.own = others
        ctx.save_for_backward(x, weight, slope)
        ctx.is_own_shortcut = shortcut is None
        _pack_operands(ctx, x, before, weight)
        ctx.y = products.sign_product(ctx.x, ctx.signs)
        if ctx.index is not None:
            ctx.y, ctx.winners = maxima.of_rows(ctx.y, ctx.index, ctx.own)
        ctx.after = norms.standardising(after, ctx.y, scale)
        return norms.prelu(ctx.y, ctx.after, slope, x if shortcut is None else shortcut)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, slope = ctx.saved_tensors
        gradient = gradient.contiguous()
        after = norms.prelu_gradients(ctx.y, gradient, ctx.after, slope)
        to_product = after.x if ctx.index is None else maxima.to_rows(after.x, ctx.winners, ctx.index, ctx.own, len(x))
        to_weight = norms.straight_through(weight, signed_sums.transposed_times_signs(to_product, ctx.x))
        to_signs = signed_sums.times_signs(to_product, None, ctx.signs)
        before = norms.sign_gradients(x, to_signs, ctx.norm, gradient if ctx.is_own_shortcut else None)
        to_shortcut = None if ctx.is_own_shortcut else gradient
        to_norms = before.weight, before.bias, after.weight, after.bias
        return before.x, to_shortcut, to_weight, after.scale, after.slope, *to_norms, *[None] * 4
