"""Compiling a kernel for this CPU, and calling it. Arrays reach a kernel as their addresses."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tvm import tirx

from poem_compile import targets
from poem_compile.kernels.builder import BYTE_POINTER, CACHE_LINE, Builder, Library, Pointer
from poem_compile.kernels.mismatches import lookup_tables
from poem_compile.kernels.vectors import Expr, cast, round_up
from poem_compile.schedules import SCHEDULES


def pointer(address: Expr) -> Pointer:
    return Pointer(tirx.reinterpret(BYTE_POINTER, cast("uint64", address)))


def run(body: Callable[..., None], settings: tuple, arguments: list[Any], points: int = 0) -> None:
    """Run `body(code, *settings, *arguments)`. The settings are compiled in."""
    function, constants, needed = _compiled(body, settings, len(arguments))
    capacity = round_up(points, CACHE_LINE)
    scratch = np.empty(needed.fixed + needed.per_point * capacity + CACHE_LINE, np.uint8)
    function(_number(constants), round_up(_number(scratch), CACHE_LINE), capacity, *map(_number, arguments))


def spread(body: Callable[..., None], settings: tuple, arguments: list[Any], jobs: int) -> None:
    """Share independent jobs among as many threads as PyTorch has. `body` also gets its first job and its count."""
    threads = max(1, min(torch.get_num_threads(), jobs))
    edges = [jobs * thread // threads for thread in range(threads + 1)]
    own, *others = ([*arguments, first, last - first] for first, last in pairwise(edges))
    _compiled(body, settings, len(own))  # once, and not in each thread
    started = [_helpers(torch.get_num_threads() - 1).submit(run, body, settings, share) for share in others]
    run(body, settings, own)
    for share in started:
        share.result()


@cache
def _helpers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count)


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
