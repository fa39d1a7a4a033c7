"""Which layers read the coordinates, and which give the output, found by following one call's data."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

Source = nn.Module | None  # a layer, or None for the points
Sources = frozenset[Source]


@dataclass(frozen=True)
class Flow:
    reads: dict[nn.Module, Sources]  # for each layer that was called, what reaches it through no other layer
    gives_output: set[nn.Module]


class _Tracer(TorchDispatchMode):
    """Marks each real tensor's memory with its sources. Indices and masks only choose among values, so carry none."""

    def __init__(self) -> None:
        super().__init__()
        self.marks = WeakIdKeyDictionary()

    def sources(self, tensors: Any) -> Sources:
        return frozenset().union(*(self.marks.get(x.untyped_storage(), ()) for x in _reals(tensors)))

    def mark(self, tensors: Any, sources: Sources) -> None:
        for x in _reals(tensors):
            self.marks[x.untyped_storage()] = sources

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not (name.startswith("new_") or name.endswith("_like")):  # those take only a shape or a type
            self.mark(result, self.sources(self._weighted(args, result) if name == "mul" else (args, kwargs)))
        return result

    def _weighted(self, operands: Sequence[Any], result: Tensor) -> Sequence[Any]:
        """Features times a weight for each row, as in interpolation, are features, whatever the weights come from."""
        for features, weights in (operands, operands[::-1]):
            sizes = [x.numel() if isinstance(x, Tensor) else 1 for x in (features, weights)]
            if sizes[0] == result.numel() > sizes[1] and self.sources(features) and self.sources(weights) == {None}:
                return [features]
        return operands


def _reals(tensors: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(tensors)
    return [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided]


@torch.no_grad()
def follow(call: Callable[..., Any], inputs: Sequence[Tensor], layers: Collection[nn.Module]) -> Flow:
    tracer, reads = _Tracer(), dict[nn.Module, Sources]()

    def after(layer: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        reads[layer] = reads.get(layer, frozenset()) | tracer.sources((args, kwargs))
        tracer.mark(result, frozenset([layer]))

    hooks = [layer.register_forward_hook(after, with_kwargs=True) for layer in layers]
    try:
        tracer.mark(inputs[0], frozenset([None]))
        with tracer:
            result = call(*inputs)
    finally:
        for hook in hooks:
            hook.remove()
    outputs = [tracer.sources(x) for x in _reals(result)]
    # An output that is a step on the way to another, such as a T-Net's matrix, is not the answer.
    answers = [given for given in outputs if not any(given <= _upstream(other, reads) - other for other in outputs)]
    # An output of class numbers carries no marks, but then its layer is one that no other reads.
    unread = reads.keys() - frozenset().union(*reads.values())
    return Flow(reads, {layer for given in (*answers, unread) for layer in given if layer is not None})


def _upstream(sources: Sources, reads: dict[nn.Module, Sources]) -> set[Source]:
    found, waiting = set(sources), list(sources)
    while waiting:
        if (layer := waiting.pop()) is not None:
            waiting += reads[layer] - found
            found |= reads[layer]
    return found
