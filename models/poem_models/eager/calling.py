"""Compiling a kernel for this CPU, and calling it. Arrays reach a kernel as their addresses."""

import ctypes
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tvm import tirx

from poem_compile.cpu import targets
from poem_kernels.builder import BYTE_POINTER, CACHE_LINE, Builder, Library, Pointer
from poem_kernels.products.mismatches import lookup_tables
from poem_kernels.schedules import SCHEDULES
from poem_kernels.vectors import Expr, cast, round_up

# Runs a function on each thread of PyTorch's OpenMP team. A build without it gets one thread.
_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def pointer(address: Expr) -> Pointer:
    return Pointer(tirx.reinterpret(BYTE_POINTER, cast("uint64", address)))


def run(body: Callable[..., None], settings: tuple, arguments: list[Any], points: int = 0) -> None:
    """Run `body(code, *settings, *arguments)`. The settings are compiled in."""
    _bound(body, settings, arguments, points)()


def spread(body: Callable[..., None], settings: tuple, arguments: list[Any], jobs: int) -> None:
    """Share independent jobs among PyTorch's threads. `body` also gets its first job and its count.

    OpenMP's workers spin between PyTorch's operators, so threads of our own would have to fight them for the cores.
    """
    threads = max(1, min(torch.get_num_threads(), jobs)) if _PARALLEL else 1
    edges = [jobs * thread // threads for thread in range(threads + 1)]
    shares = [_bound(body, settings, [*arguments, first, last - first]) for first, last in pairwise(edges)]
    waiting, raised = iter(shares), list[BaseException]()

    def work(_: Any) -> None:
        try:
            for share in waiting:
                share()
        except BaseException as error:  # ctypes would swallow it, and Ctrl-C with it
            raised.append(error)

    if _PARALLEL and threads > 1:
        _PARALLEL(_WORK(work), None, torch.get_num_threads(), 0)
    work(None)
    if raised:
        raise raised[0]


def _bound(body: Callable[..., None], settings: tuple, arguments: list[Any], points: int = 0) -> Callable[[], None]:
    function, constants, needed = _compiled(body, settings, len(arguments))
    capacity = round_up(points, CACHE_LINE)
    scratch = np.empty(needed.fixed + needed.per_point * capacity + CACHE_LINE, np.uint8)
    numbers = list(map(_number, arguments))
    return lambda: function(_number(constants), round_up(_number(scratch), CACHE_LINE), capacity, *numbers)


def _number(item: Any) -> int:
    if isinstance(item, torch.Tensor):
        return item.data_ptr()
    return item.ctypes.data if isinstance(item, np.ndarray) else int(item)


@cache
def _compiled(body: Callable[..., None], settings: tuple, count: int) -> tuple[Any, NDArray[np.uint8], Any]:
    """`body` behind TVM's calling convention: 16 bytes an argument, with an integer's value in the second half."""
    machine = targets.find("host").machines[-1]
    code = Builder(Library(SCHEDULES[machine.schedule], "eager", 64))
    _, packed, _, _ = (
        code.pointer_parameter(),
        code.pointer_parameter(),
        code.parameter("int32"),
        code.pointer_parameter(),
    )
    constants, scratch, code.capacity, *numbers = (code.load("int64", packed + 16 * n + 8) for n in range(count + 3))
    code.constants, code.scratch = pointer(constants), pointer(scratch)
    body(code, *settings, *numbers)
    code.finish("__tvm_ffi_run")
    module = code.library.compile(mcpu=machine.cpu, mattr=list(machine.features))
    return module["run"], np.frombuffer(lookup_tables(), np.uint8), code.scratch_needed
