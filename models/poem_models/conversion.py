"""Turning a float network of the user's own into a POEM network."""

import copy
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from poem_models.layers import BinaryLinear, Linear
from poem_runtime.errors import PoemError

_Product = nn.Linear | nn.Conv1d | nn.Conv2d | Linear


class BinaryPointwise(BinaryLinear):
    """A 1-bit convolution of kernel 1: `BinaryLinear` on axis 1."""

    def forward(self, *parts: Tensor) -> Tensor:
        return super().forward(*(part.movedim(1, -1) for part in parts)).movedim(-1, 1)


def binarize(module: nn.Module, keep: Iterable[str] = (), *, keep_ends: bool = True) -> nn.Module:
    """A copy of `module` with a Bi-FC layer for each `Linear`, and each `Conv1d` or `Conv2d` of kernel 1.

    The first and last such layers, in the order they were defined, stay real unless `keep_ends` is false. So do those
    that `keep` names: a layer, a module that holds layers, or a pattern such as "*.conv1". Everything else, batch
    norms and activations included, is unchanged. The copy starts from the float weights and needs training.
    """
    result = copy.deepcopy(module)
    places = [(name, layer) for name, layer in result.named_modules(remove_duplicate=False) if _is_product(layer)]
    real = {places[0][1], places[-1][1]} if places and keep_ends else set()
    for pattern in [keep] if isinstance(keep, str) else keep:
        named = {layer for name, layer in places if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not named:
            raise PoemError(f"keep names {pattern!r}, but the layers are {', '.join(name for name, _ in places)}")
        real |= named
    # A layer that is used in two places stays one layer.
    converted = {layer: _converted(layer) for name, layer in places if name and layer not in real and _is_real(layer)}
    if not converted:
        raise PoemError(f"{type(module).__name__} has no layer to binarize besides those that stay real")
    for name, layer in places:
        if layer in converted:
            result.set_submodule(name, converted[layer])
    return result


def _is_product(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        unpadded = isinstance(layer.padding, str) or not any(layer.padding)
        return set(layer.kernel_size) == set(layer.stride) == {1} and layer.groups == 1 and unpadded
    # Attention reads the weights of its projection directly, so a replacement would never be called.
    return isinstance(layer, _Product) and not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)


def _is_real(layer: nn.Module) -> bool:
    return not isinstance(layer, BinaryLinear)


@torch.no_grad()
def _converted(layer: _Product) -> BinaryLinear:
    weight = layer.weight.flatten(1)
    kind = BinaryPointwise if isinstance(layer, nn.Conv1d | nn.Conv2d) else BinaryLinear
    binary = kind(weight.shape[1], len(weight), pool=getattr(layer, "pool", False), bias=layer.bias is not None)
    binary.to(weight).train(layer.training)
    binary.weight.copy_(weight.clamp(-1, 1))
    binary.scale.copy_(weight.abs().mean(1))
    if binary.bias is not None and layer.bias is not None:
        binary.bias.copy_(layer.bias)
    return binary
