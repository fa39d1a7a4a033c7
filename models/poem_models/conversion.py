"""Turning a float network of the user's own into a POEM network."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from poem_models.dataflow import Flow, follow
from poem_models.layers import BinaryLinear, Linear, concatenate
from poem_models.probing import Example, called_on, copy_of
from poem_runtime.errors import PoemError

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)


class ConvertedLinear(BinaryLinear):
    """A 1-bit layer in place of a `Linear`, or with `axis=1`, of a convolution of kernel 1.

    With `shortcut`, the real input is added to the result, so that the sizes which the signs drop still reach the next
    layer. It is repeated to fill a wider output, and cut into parts that are averaged for a narrower one.
    """

    def __init__(self, inputs: int, outputs: int, *, axis: int, shortcut: bool, pool: bool, bias: bool) -> None:
        super().__init__(inputs, outputs, pool=pool, bias=bias)
        self.axis, self.shortcut = axis, shortcut

    def extra_repr(self) -> str:
        return super().extra_repr() + (", with a shortcut" if self.shortcut else "")

    def forward(self, *parts: Tensor) -> Tensor:
        if self.axis != -1:
            parts = tuple(part.movedim(self.axis, -1) for part in parts)
        y = super().forward(*parts)
        if self.shortcut:
            y = y + _resized(concatenate(parts), y.shape[-1])
        return y if self.axis == -1 else y.movedim(-1, self.axis).contiguous()  # the caller may `view` it


def _resized(x: Tensor, width: int) -> Tensor:
    inputs = x.shape[-1]
    if inputs <= width:
        whole, rest = divmod(width, inputs)
        return concatenate([x] * whole + [x[..., :rest]] * bool(rest))
    # The last part ends with the input, and so overlaps the one before it where the widths do not divide.
    starts = [*range(0, inputs - width, width), inputs - width]
    return reduce(torch.add, (x[..., start : start + width] for start in starts)) * (1 / len(starts))


def binarize(
    module: nn.Module,
    keep: Iterable[str] = (),
    *,
    keep_ends: bool = True,
    shortcuts: bool = False,
    example: Example | None = None,
    quiet: bool = False,
) -> nn.Module:
    """A copy of `module` with a Bi-FC layer for each `Linear`, and each `Conv1d` or `Conv2d` of kernel 1.

    Every layer that reads the coordinates or gives the output stays real, unless `keep_ends` is false. They are found
    by calling the module, on `example` if its input cannot be guessed. The layers that `keep` names stay real too: a
    layer, a module that holds layers, or a pattern such as "*.conv1". With `shortcuts`, each 1-bit layer adds its real
    input to its result. Everything else, batch norms and activations included, is unchanged. The copy starts from the
    float weights and needs training. Unless `quiet`, it prints what became of each layer.
    """
    result = copy_of(module)
    places = [(name, layer) for name, layer in result.named_modules(remove_duplicate=False) if _is_layer(layer)]
    # A layer that is used in two places stays one layer.
    layers = {layer: name for name, layer in reversed(places)}
    kept = _named([keep] if isinstance(keep, str) else keep, places)
    flow = _flow_of(result, example, layers) if keep_ends else None
    reasons = {layer: _why_real(layer, kept, flow) if name else "it is the module itself" for name, layer in places}
    converted = {layer: _converted(layer, shortcuts) for layer, reason in reasons.items() if not reason}
    if not converted:
        raise PoemError(f"{type(module).__name__} has no layer to binarize besides those that stay real")
    for name, layer in places:
        if layer in converted:
            result.set_submodule(name, converted[layer])
    if not quiet:
        print(_account({layers[layer]: (converted.get(layer, layer), reason) for layer, reason in reasons.items()}))
    return result


def _is_from_pyg(kind: type) -> bool:
    return kind.__name__ == "Linear" and kind.__module__.startswith("torch_geometric.")


def _is_layer(layer: nn.Module) -> bool:
    return isinstance(layer, (nn.Linear, *_CONVOLUTIONS, Linear)) or any(map(_is_from_pyg, type(layer).__mro__))


def _named(patterns: Iterable[str], places: list[tuple[str, nn.Module]]) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for pattern in patterns:
        named = {layer for name, layer in places if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not named:
            raise PoemError(f"keep names {pattern!r}, but the layers are {', '.join(name for name, _ in places)}")
        found |= named
    return found


def _flow_of(module: nn.Module, example: Example | None, layers: Collection[nn.Module]) -> Flow:
    """In eval mode, so that batch norms learn nothing from the call, and with the caller's random numbers untouched."""
    modes = {part: part.training for part in module.modules()}
    with torch.random.fork_rng([]):
        flow = follow(*called_on(module.eval(), example), layers)
    for part, training in modes.items():
        part.training = training
    return flow


def _why_real(layer: Any, kept: set[nn.Module], flow: Flow | None) -> str:
    """Empty if the layer is to be converted."""
    owner = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    if isinstance(layer, BinaryLinear):
        return "it was 1-bit already"
    if isinstance(layer, _CONVOLUTIONS):
        padded = not isinstance(layer.padding, str) and any(layer.padding)
        if {*layer.kernel_size, *layer.stride, layer.groups} != {1} or padded:
            return "its window, stride, padding or groups make it no plain product"
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "attention reads its weights directly"
    if not (owner in (nn.Linear, *_CONVOLUTIONS) or _is_from_pyg(owner) or type(layer) is Linear):
        return "it computes its product in its own way"
    if layer in kept:
        return "keep names it"
    if nn.parameter.is_lazy(layer.weight):
        return "its width is not known before its first call"
    if flow is None:
        return ""
    if layer not in flow.reads:
        return "its forward is not called in eval mode"
    if None in flow.reads[layer]:
        return "it reads coordinates"
    if not flow.reads[layer]:
        return "it reads no other layer"
    return "it gives the output" if layer in flow.gives_output else ""


@torch.no_grad()
def _converted(layer: Any, shortcut: bool) -> BinaryLinear:
    weight, pool = layer.weight.flatten(1), getattr(layer, "pool", False)
    axis = 1 if isinstance(layer, _CONVOLUTIONS) else -1
    binary = ConvertedLinear(
        weight.shape[1], len(weight), axis=axis, shortcut=shortcut and not pool, pool=pool, bias=layer.bias is not None
    )
    binary.to(weight).train(layer.training)
    binary.weight.copy_(weight.clamp(-1, 1))
    binary.scale.copy_(weight.abs().mean(1))
    if binary.bias is not None:
        binary.bias.copy_(layer.bias)
    return binary


def _account(layers: dict[str, tuple[Any, str]]) -> str:
    """A line for each layer, with its reason if it was left as it is."""
    width, lines, weights = max(map(len, layers)), [], Counter[bool]()
    for name, (layer, reason) in layers.items():
        binary = isinstance(layer, BinaryLinear)
        outputs, inputs, *window = (0, 0) if nn.parameter.is_lazy(layer.weight) else layer.weight.shape
        weights[binary] += math.prod([outputs, inputs, *window])
        note = reason or ("with a real shortcut" if layer.shortcut else "")
        lines.append(
            f"{name:<{width}}  {inputs:>5} -> {outputs:<5}  {'1-bit' if binary else 'real ':5}  {note}".rstrip()
        )
    return "\n".join([*lines, f"{weights[True]:,} of {weights.total():,} weights are 1-bit"])
