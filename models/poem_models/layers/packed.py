"""Training steps that run on the kernels in `poem_models.eager` where they can, and otherwise in plain PyTorch."""

from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional as F

from poem_models.eager import support
from poem_models.eager.statistics import Norm
from poem_models.layers import fused

# With fewer rows, calling the kernels costs more than they save.
_LEAST_ROWS = 32
_MOST_INPUTS = 1 << 14  # the difference of two products must fit in 16 bits


def _kernels(x: Tensor, parameter: Tensor, *widths: int) -> ModuleType | None:
    whole = all(width % support.WIDTH_GRANULE == 0 for width in widths) and x.shape[-1] == parameter.shape[-1]
    if not (whole and x.numel() >= _LEAST_ROWS * x.shape[-1] and support.takes(x, parameter)):
        return None
    from poem_models.eager import steps

    return steps


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def real_product(x: Tensor, weights: Tensor) -> Tensor:
    """x @ weights.T."""
    if x.shape[-1] <= support.WIDTH_GRANULE and (steps := _kernels(x, weights, len(weights))):
        return steps.NarrowProduct.apply(_rows(x), weights).view(*x.shape[:-1], -1)
    return F.linear(x, weights)


def pooled_real_product(x: Tensor, weights: Tensor, *, with_means: bool = False) -> list[Tensor]:
    """The maximum of x @ weights.T over the last axis but one, and then its mean if that is asked for."""
    small = x.shape[-1] <= support.NARROW_INPUTS and x.shape[-2] <= support.MOST_NEIGHBOURS
    if small and not (x.requires_grad or with_means) and (steps := _kernels(x, weights, len(weights))):
        best = steps.PooledNarrowProduct.apply(x.reshape(-1, *x.shape[-2:]).contiguous(), weights)
        return [best.view(*x.shape[:-2], -1)]
    return fused.pooled_products(x, weights, with_means=with_means)


def norm_prelu(x: Tensor, norm: Norm, slope: Tensor) -> Tensor:
    """prelu(norm(x), slope)."""
    if steps := _kernels(x, slope, len(slope)):
        return steps.NormPReLU.apply(_rows(x), norm.weight, norm.bias, slope, norm).view(x.shape)
    return fused.prelu(norm(x), slope)


def sign_product(x: Tensor, norm: Norm, signs: Tensor, scale: Tensor) -> Tensor:
    """sign(norm(x)) @ signs.T * scale."""
    if steps := _kernels(x, signs, *signs.shape):
        return steps.SignProduct.apply(_rows(x), norm.weight, norm.bias, signs, scale, norm).view(*x.shape[:-1], -1)
    return F.linear(fused.sign(norm(x)), signs) * scale


def pooled_sign_product(x: Tensor, norm: Norm, signs: Tensor, *, with_means: bool = False) -> list[Tensor]:
    """The maximum of sign(norm(x)) @ signs.T over the last axis but one, and then its mean if that is asked for."""
    if not (steps := _kernels(x, signs, *signs.shape)):
        return fused.pooled_products(fused.sign(norm(x)), signs, with_means=with_means)
    best, means = steps.PooledSignProduct.apply(_rows(x), norm.weight, norm.bias, signs, norm, x.shape[-2], with_means)
    pooled = [best, F.linear(means, signs)] if with_means else [best]
    return [part.view(*x.shape[:-2], -1) for part in pooled]


def residual_block(
    x: Tensor,
    shortcut: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor],
    before: Norm,
    after: Norm,
    index: Tensor | None,
    own: Tensor | None,
) -> Tensor | None:
    """`Block.forward` for a 1-bit layer's weight, scale and slope, or None where the kernels cannot train it."""
    weight = parameters[0]
    fits = weight.shape[1] < _MOST_INPUTS and (index is None or index.shape[2] <= support.MOST_NEIGHBOURS)
    if not (fits and before.training and after.training and (steps := _kernels(x, weight, *weight.shape))):
        return None
    rows = x.shape[:-1] if index is None else index.shape[:2]
    if shortcut.shape != (*rows, len(weight)) or rows.numel() < 2 or not support.takes(shortcut):
        return None
    if index is not None:
        own = torch.arange(x.shape[1]).expand(rows) if own is None else own
        index, own = index.long().contiguous(), own.long().contiguous()
    terms = before.weight, before.bias, after.weight, after.bias
    other = None if shortcut is x else _rows(shortcut)
    return steps.ResidualBlock.apply(_rows(x), other, *parameters, *terms, before, after, index, own).view(*rows, -1)
