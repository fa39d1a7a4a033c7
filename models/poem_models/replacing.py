"""Swap a network's own sampling and neighbour functions for those of `usual_geometry`."""

import inspect
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from functools import wraps
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from poem_models import usual_geometry as usual
from poem_models.user_code import first_line, innermost_line, is_users

_POINTS, _CENTRES = 40, 9


def _same(found: Any, expected: Any, *arguments: Any) -> bool:
    pairs = zip(*(result if isinstance(result, tuple) else (result,) for result in (found, expected)), strict=True)
    return all(a.shape == b.shape and torch.allclose(a.double(), b.double(), atol=1e-3) for a, b in pairs)


def _same_sets(found: Tensor, expected: Tensor, *arguments: Any) -> bool:
    return _same(found.sort(-1).values, expected.sort(-1).values)


def _samples_farthest(found: Tensor, expected: Tensor, xyz: Tensor, count: int) -> bool:
    """Whether each pick after the first, which may be any point, is the farthest from those before it."""
    if found.shape != expected.shape or found.is_floating_point():
        return False
    gaps = torch.cdist(usual.index_points(xyz, found), xyz).cummin(1).values
    return torch.equal(gaps[:, :-1].argmax(2), found[:, 1:].long())


@dataclass(frozen=True)
class Replacement:
    """`trial` makes arguments from a cloud (batch, points, 3), and `agrees` judges what the user's function gives."""

    function: Callable[..., Any]
    trial: Callable[[Tensor], tuple[Any, ...]]
    agrees: Callable[..., bool] = _same
    needed: bool = False  # the compiler cannot recognise the usual code for this in the exported graph


def _some_index(xyz: Tensor, *shape: int) -> Tensor:
    return torch.randint(_POINTS, (len(xyz), *shape))


_SAMPLE = Replacement(usual.farthest_point_sample, lambda xyz: (xyz, _CENTRES), _samples_farthest, needed=True)
_BALL = Replacement(usual.query_ball_point, lambda xyz: (0.4, 7, xyz, xyz[:, :_CENTRES].contiguous()), needed=True)
REPLACEMENTS = {
    **dict.fromkeys(["farthest_point_sample", "furthest_point_sample", "farthest_point_sampling"], _SAMPLE),
    **dict.fromkeys(["query_ball_point", "ball_query"], _BALL),
    "knn_point": Replacement(usual.knn_point, lambda xyz: (5, xyz, xyz[:, :_CENTRES].contiguous()), _same_sets),
    "knn": Replacement(usual.knn, lambda xyz: (xyz.mT.contiguous(), 5), _same_sets),
    "index_points": Replacement(usual.index_points, lambda xyz: (xyz, _some_index(xyz, _CENTRES, 5))),
    "gather_operation": Replacement(usual.gather_operation, lambda xyz: (xyz.mT, _some_index(xyz, _CENTRES))),
    "grouping_operation": Replacement(usual.grouping_operation, lambda xyz: (xyz.mT, _some_index(xyz, _CENTRES, 5))),
    "three_nn": Replacement(usual.three_nn, lambda xyz: (xyz, xyz[:, :_CENTRES] + 0.1)),
    "three_interpolate": Replacement(usual.three_interpolate, lambda xyz: (xyz.mT, _some_index(xyz, _POINTS, 3), xyz)),
}


@dataclass(frozen=True)
class Use:
    """A name in one of the user's files that the network's code reads, and that has a replacement."""

    namespace: MutableMapping[str, Any]
    name: str

    @property
    def function(self) -> Any:
        return self.namespace[self.name]

    @property
    def is_extension(self) -> bool:
        """Whether it is the `apply` of an autograd function, as the CUDA operators of `pointnet2_ops` are."""
        owner = getattr(self.function, "__self__", None)
        return isinstance(owner, type) and issubclass(owner, torch.autograd.Function)

    @property
    def blocks_compiling(self) -> bool:
        """Whether it is the usual code for a step that the compiler cannot recognise, and so must be swapped."""
        if self.is_extension:
            return True
        replacement = REPLACEMENTS[self.name]
        return replacement.needed and not _calls_ours(self.function) and not _difference(self.function, replacement)

    def __str__(self) -> str:
        written = self.function.__self__.forward if self.is_extension else self.function
        code = getattr(inspect.unwrap(written), "__code__", None)
        line = code and innermost_line([(code.co_filename, code.co_firstlineno)])
        return f"{self.name} ({line})" if line else self.name


def replace_geometry(module: nn.Module, *, quiet: bool = False) -> nn.Module:
    """Swap the usual sampling, search and grouping functions that the module's code calls for ones that compile.

    A function is known by its name, and swapped only if it gives the same result on a trial cloud; a CUDA extension
    cannot be tried, and goes by its name alone. The names are rebound in the files that use them, so the change holds
    for every network from those files, until Python exits. It prints what it did, and returns the module.
    """
    account = []
    for use in uses_in(module):
        replacement = REPLACEMENTS[use.name]
        if not use.is_extension and (difference := _difference(use.function, replacement)):
            account.append(f"{use} stays: {difference}")
            continue
        start = ", which starts at the point farthest from the origin" if replacement is _SAMPLE else ""
        account.append(f"{use} is now poem_models.usual_geometry.{replacement.function.__name__}{start}")
        use.namespace[use.name] = _with_signature_of(use.function, replacement.function)
    if not quiet:
        print(
            "\n".join(dict.fromkeys(account)) or f"{type(module).__name__} calls none of the usual geometry functions"
        )
    return module


def _difference(function: Callable[..., Any], replacement: Replacement) -> str | None:
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        arguments = replacement.trial(torch.rand(2, _POINTS, 3))
        try:
            agrees = replacement.agrees(function(*arguments), replacement.function(*arguments), *arguments)
        except Exception as error:  # it is the user's code, called in a way that it may not expect
            return f"it does not take the usual arguments ({first_line(error)})"
    return None if agrees else "it gives other results than the usual function of that name"


def _with_signature_of(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Callers may name the arguments as the original does, and rely on its defaults.

    A call that sets an argument beyond the usual ones asks for something else, so the original answers it.
    """
    if not isinstance(original, FunctionType):
        return function
    signature, count = inspect.signature(original), len(inspect.signature(function).parameters)

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        if not bound.arguments.keys() <= set(list(signature.parameters)[:count]):
            return original(*arguments, **keywords)
        bound.apply_defaults()
        return function(*bound.args[:count])

    return call


def uses_in(module: nn.Module) -> list[Use]:
    """Follow the names that the module's methods read, through the functions and files that those lead to."""
    owners = dict.fromkeys(owner for part in module.modules() for owner in type(part).__mro__)
    waiting = [getattr(member, "__func__", member) for owner in owners for member in vars(owner).values()]
    seen: set[FunctionType] = set()
    uses: dict[tuple[int, str], Use] = {}
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen or not is_users(function.__code__.co_filename):
            continue
        seen.add(function)
        names = sorted(set(_names_in(function.__code__)))
        for namespace in _namespaces(function.__globals__, names):
            for name in filter(namespace.__contains__, names):
                found = namespace[name]
                waiting.append(found)
                if name in REPLACEMENTS and callable(found) and not _is_ours(found):
                    uses[id(namespace), name] = Use(namespace, name)
    return sorted(uses.values(), key=str)


def _is_ours(item: object) -> bool:
    """Whether it is one of this package's functions or modules, or the name of one."""
    name = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", item)
    return isinstance(name, str) and name.partition(".")[0] == "poem_models"


def _calls_ours(function: Any) -> bool:
    function = inspect.unwrap(function)
    names = _names_in(function.__code__) if isinstance(function, FunctionType) else ()
    return any(_is_ours(function.__globals__.get(name, name)) for name in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _namespaces(start: dict[str, Any], names: list[str]) -> list[dict[str, Any]]:
    """A function's own file, and those that it reaches by dotted names."""
    found = [start]
    for namespace in found:
        for item in map(namespace.get, names):
            if isinstance(item, ModuleType) and all(vars(item) is not known for known in found):
                found += [vars(item)] if is_users(vars(item).get("__file__") or item.__name__) else []
    return found
