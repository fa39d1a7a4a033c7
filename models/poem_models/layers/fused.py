"""Autograd functions for training, which on a CPU is bound by memory traffic more than by arithmetic.

Each equals a line of plain PyTorch, given in its docstring. Other devices and precisions run that line.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from poem_models.eager.support import exporting, is_cpu_float

# hardtanh_backward has an open window. The next float32 above 1 closes it, so weights clipped to 1 still learn.
_WINDOW = 1 + 2**-23
_CHUNK_VALUES = 2**18  # a product this size is pooled while it is still in the cache


def _signs(x: Tensor) -> Tensor:
    """Comparing straight into floats is vectorised; going through booleans is not."""
    bits = torch.gt(x, 0, out=torch.empty_like(x))
    return torch.add(x.new_full((), -1), bits, alpha=2, out=bits)


class _Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _signs(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        if x.dtype != torch.float32:
            return gradient * (x.abs() <= 1)
        return torch.ops.aten.hardtanh_backward(gradient, x, -_WINDOW, _WINDOW)


def sign(x: Tensor) -> Tensor:
    """+1 where x > 0, otherwise -1. The gradient passes straight through where |x| <= 1."""
    if exporting():
        return torch.where(x > 0, 1.0, -1.0)
    return _Sign.apply(x)


class _PReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return F.prelu(x, slope)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, slope = ctx.saved_tensors
        scratch = x.clamp(max=0).mul_(gradient)
        to_slope = scratch.sum(0)
        torch.ops.aten.threshold_backward.grad_input(gradient, x, 0, grad_input=scratch)
        return scratch.lerp_(gradient, slope), to_slope


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """where(x > 0, x, x * slope), with a slope for each channel of the last axis."""
    if is_cpu_float(x):
        return _PReLU.apply(x.reshape(-1, x.shape[-1]), slope).view(x.shape)
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        # F.prelu wants the channels on axis 1, whereas the ONNX operator broadcasts.
        return torch.onnx.ops.symbolic("PRelu", (x, slope), dtype=x.dtype, shape=x.shape)
    return torch.where(x > 0, x, x * slope.to(x.dtype))


def _winners(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    _, rows, _ = x.shape
    found = [
        # Pooling a channels-last image is PyTorch's one vectorised argmax.
        F.max_pool2d((chunk @ weights.T)[:, :, None].permute(0, 3, 1, 2), (rows, 1), return_indices=True)
        for chunk in x.split(max(1, _CHUNK_VALUES // (rows * len(weights))))
    ]
    best, winners = (torch.cat(column).flatten(1) for column in zip(*found, strict=True))
    return best, winners.int()


class _PooledProduct(torch.autograd.Function):
    """Only each channel's winning row has a gradient, so both backward products are weighted sums of a few rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        best, winners = _winners(x, weights)
        ctx.save_for_backward(x, weights, winners)
        return best

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weights, winners = ctx.saved_tensors
        groups, rows, inputs = x.shape
        table = x.view(-1, inputs)
        winning_rows = winners + torch.arange(0, len(table), rows)[:, None]

        to_weights = torch.zeros_like(weights)
        step = max(1, _CHUNK_VALUES // (rows * inputs))
        for first in range(0, groups, step):
            chunk = table[first * rows : (first + step) * rows]
            to_weights += F.embedding_bag(
                (winning_rows[first : first + step] - first * rows).T.contiguous(),
                chunk.detach(),
                per_sample_weights=gradient[first : first + step].T.contiguous(),
                mode="sum",
            )

        # NumPy sorts one- and two-byte keys by radix.
        keys = winners.numpy().astype(np.min_scalar_type(rows - 1))
        channels = torch.from_numpy(keys.argsort(axis=1, kind="stable"))
        wins = torch.bincount(winning_rows.flatten(), minlength=len(table))
        to_x = F.embedding_bag(
            channels.flatten(),
            weights.detach(),
            wins.cumsum(0) - wins,
            per_sample_weights=gradient.gather(1, channels).flatten(),
            mode="sum",
        )
        return to_x.view(x.shape), to_weights


def pooled_products(x: Tensor, weights: Tensor, *, with_means: bool = False) -> list[Tensor]:
    """The maximum of x @ weights.T over the last axis but one, and then its mean if that is asked for."""
    if is_cpu_float(x):
        groups = x.reshape(-1, *x.shape[-2:]).contiguous()
        best = _PooledProduct.apply(groups, weights.contiguous()).view(*x.shape[:-2], -1)
    else:
        best = F.linear(x, weights).max(-2).values
    return [best, F.linear(x.mean(-2), weights)] if with_means else [best]
