"""Find out how a module of the user's own takes its points, by calling it."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from poem_models.networks.base import Network
from poem_models.user_code import first_line
from poem_models.voxels import OneScanAtATime
from poem_runtime.errors import PoemError

Example = Tensor | Sequence[Tensor]
EXAMPLE_POINTS = 1031  # a prime, so that no layer's width can be mistaken for it
USUAL_POINTS = 1024
# What a module raises on an input that does not fit it.
CALL_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError, AttributeError)


class _LargestIsZero(TorchFunctionMode):
    """Answers `int(batch.max())`, by which pools count the clouds. An exporter cannot turn data into a size."""

    def __init__(self, batch: Tensor | None) -> None:
        super().__init__()
        self.zeros = [batch]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        of_zeros = len(args) == 1 and not kwargs and any(args[0] is zeros for zeros in self.zeros)
        if of_zeros and func in (Tensor.__int__, Tensor.item):
            return 0
        result = func(*args, **(kwargs or {}))
        if of_zeros and func in (Tensor.max, torch.max):
            self.zeros.append(result)
        return result


class OneCloud(nn.Module):
    """A network in PyTorch Geometric's style, which takes a batch vector or a `Data`, called on one cloud's table.

    Its pools take None for the vector of a single cloud, and are then plain reductions, which export best. So None is
    given wherever that leaves the result on `points` as it is.
    """

    def __init__(self, network: nn.Module, points: Tensor) -> None:
        super().__init__()
        self.network, self.needs_vector = network, True
        with torch.no_grad():
            expected = self(points)
            self.needs_vector = False
            try:
                torch.testing.assert_close(self(points), expected, rtol=1e-3, atol=1e-4)
            except CALL_ERRORS:
                self.needs_vector = True

    def forward(self, points: Tensor) -> Any:
        names = _parameter_names(self.network)
        batch = points.new_zeros(points.shape[0], dtype=torch.int64) if self.needs_vector else None
        pos, x = (points[:, :3], points[:, 3:]) if points.shape[1] > 3 else (points, None)
        with _LargestIsZero(batch):
            if "batch" not in names:
                return self.network(SimpleNamespace(x=x, pos=pos, batch=batch))
            if "pos" in names and "x" in names:
                return self.network(x=x, pos=pos, batch=batch)
            return self.network(points, batch=batch)


def _parameter_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def copy_of(module: nn.Module) -> nn.Module:
    # Tensors left over from a training step, such as a T-Net's penalty, cannot be copied with their history.
    leftovers = [value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    return copy.deepcopy(module, {id(tensor): tensor.detach() for tensor in leftovers})


def called_on(module: nn.Module, example: Example | None, count: int | None = None) -> tuple[nn.Module, list[Tensor]]:
    """The module, or a wrapper that takes plain tensors, and inputs for that: the points, and perhaps the category.

    Without an example the layout and the channels are guessed, on `count` points if that is given. The module is called
    to see that they fit, so it should be in eval mode.
    """
    like, name = next(module.parameters(), torch.empty(0)), type(module).__name__
    if example is None and isinstance(module, Network):
        points = _cloud(count or EXAMPLE_POINTS, module.spec.channels).to(like)
        return module, _with_category(module, [points[:1] if module.takes_scans else points])
    counts = [count] if count else [EXAMPLE_POINTS, USUAL_POINTS]
    failures = []
    for points, *category in _guesses(module, counts) if example is None else [_given(module, example)]:
        inputs = [points.to(like.device, like.dtype), *(x.to(like.device) for x in category)]
        try:
            if points.ndim == 2 and _takes_graphs(module):
                return OneCloud(module, inputs[0]), inputs[:1]
            return module, _accepted(module, inputs)
        except CALL_ERRORS as error:
            failures.append(error)
    if example is not None:
        raise PoemError(f"{name} does not take the example: {first_line(failures[0])}") from failures[0]
    raise PoemError(
        f"{name} takes neither (batch, points, channels) nor (batch, channels, points) "
        f"({first_line(failures[0])}); give an input as example="
    ) from failures[0]


@torch.no_grad()
def _accepted(module: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    """The inputs once the module has taken them, or only their first cloud if it uses the voxel operators."""
    if not (isinstance(module, Network) and module.takes_scans):
        with suppress(OneScanAtATime):
            module(*inputs)
            return inputs
    module(*(inputs := [x[:1] for x in inputs]))
    return inputs


def _given(module: nn.Module, example: Example) -> list[Tensor]:
    inputs = [example] if isinstance(example, Tensor) else list(example)
    if len(inputs) not in (1, 2) or not all(isinstance(x, Tensor) for x in inputs):
        raise PoemError("the example must be a tensor of points, or the pair of that and the category")
    if inputs[0].ndim == 2 and _takes_graphs(module):
        return inputs
    if inputs[0].ndim != 3:
        raise PoemError(f"the example must have 3 axes (batch, points, channels), not shape {tuple(inputs[0].shape)}")
    return _with_category(module, [torch.cat([x[:1]] * 2) for x in inputs])  # an exporter treats a size of 1 as fixed


def _with_category(module: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    missing = len(inputs) == 1 and isinstance(module, Network) and module.spec.categories
    return [*inputs, inputs[0].new_zeros(2, dtype=torch.int64)] if missing else inputs


def _cloud(count: int, channels: int) -> Tensor:
    return torch.rand(2, count, channels, generator=torch.Generator().manual_seed(0))


def _takes_graphs(module: nn.Module) -> bool:
    return not {"batch", "data"}.isdisjoint(_parameter_names(module))


def _guesses(module: nn.Module, counts: list[int]) -> Iterator[list[Tensor]]:
    weights = (weight for weight in module.parameters() if not nn.parameter.is_lazy(weight) and weight.ndim > 1)
    widths = [weight.shape[1] for weight in itertools.islice(weights, 1)]
    for count, channels in itertools.product(counts, dict.fromkeys([3, *widths, 6, 9])):
        points = _cloud(count, channels)
        if "batch" not in _parameter_names(module)[1:]:
            yield [points]
            yield [points.mT.contiguous()]
        if _takes_graphs(module):
            yield [points[0]]
