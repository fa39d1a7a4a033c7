"""Compiling a kernel for this CPU, and calling it from Python. Arrays reach a kernel as their addresses.

A kernel's `body(code, *settings, *arguments)` is compiled once for each value of its settings. Its arguments are
64-bit integers, which `pointer` turns back into addresses.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from poem_kernels.builder import BYTE_POINTER, CACHE_LINE, Builder, Library, Pointer
from poem_kernels.instruction_sets import this_machine
from poem_kernels.llvm import loaded_function
from poem_kernels.products.mismatches import lookup_tables
from poem_kernels.schedules import SCHEDULES
from poem_kernels.vectors import Expr, cast
from poem_runtime.errors import PoemError

Body = Callable[..., None]

# Allocating scratch would cost more than many kernels do, so calls pass it on, up to this size.
_KEPT_SCRATCH_BYTES = 1 << 22


class _Memory:
    """Bytes that start on a cache line."""

    def __init__(self, size: int) -> None:
        self.size, self._array = size, np.empty(size + CACHE_LINE, np.uint8)
        skipped = -self._array.ctypes.data % CACHE_LINE
        self.address: int = self._array.ctypes.data + skipped
        self.bytes: NDArray[np.uint8] = self._array[skipped : skipped + size]


_idle_scratch: list[_Memory] = []  # one for each thread that has been in a kernel at the same time


class Routine:
    """A compiled body. Any number of threads may call it at once, and it runs without the interpreter's lock."""

    def __init__(self, body: Body, settings: tuple, argument_count: int) -> None:
        machine = this_machine()
        if machine is None:
            raise PoemError("there are no kernels for this machine")
        # TVM's calling convention: 16 bytes an argument, with an integer's value in the second half.
        code = Builder(Library(SCHEDULES[machine.schedule], "eager", 64))
        code.pointer_parameter()
        packed = code.pointer_parameter()
        code.parameter("int32")
        code.pointer_parameter()
        scratch, code.capacity, *numbers = (code.load("int64", packed + 16 * n + 8) for n in range(argument_count + 2))
        code.constants, code.scratch = pointer(_constants().address), pointer(scratch)
        body(code, *settings, *numbers)
        code.finish("__tvm_ffi_run")
        self._function = loaded_function(code.library, machine, "run")
        self._fixed, self._per_point = code.scratch_needed.fixed, code.scratch_needed.per_point

    def __call__(self, numbers: Sequence[int], points: int = 0) -> None:
        """`points` sizes the scratch that the body takes for each point."""
        capacity = points + -points % CACHE_LINE
        size = self._fixed + self._per_point * capacity
        if not size:
            self._function(0, capacity, *numbers)
            return
        size += CACHE_LINE  # kernels may read a vector past the end of a buffer
        try:
            scratch = _idle_scratch.pop()
        except IndexError:
            scratch = _Memory(size)
        if scratch.size < size:
            scratch = _Memory(size)
        self._function(scratch.address, capacity, *numbers)
        if scratch.size <= _KEPT_SCRATCH_BYTES:
            _idle_scratch.append(scratch)


routine = cache(Routine)


def run(body: Body, settings: tuple, arguments: Sequence[Any], points: int = 0) -> None:
    """Run `body(code, *settings, *arguments)` on contiguous arrays and integers."""
    routine(body, settings, len(arguments))(numbers_of(arguments), points)


def numbers_of(arguments: Iterable[Any]) -> list[int]:
    """Integers as they are, and the addresses of NumPy arrays and of tensors that have a `data_ptr` method."""
    return [
        item if type(item) is int else item.data_ptr() if hasattr(item, "data_ptr") else _number(item)
        for item in arguments
    ]


def _number(item: Any) -> int:
    return int(item.ctypes.data if isinstance(item, np.ndarray) else item)


def pointer(address: Expr) -> Pointer:
    return Pointer(tirx.reinterpret(BYTE_POINTER, cast("uint64", address)))


@cache
def _constants() -> _Memory:
    tables = lookup_tables()
    memory = _Memory(len(tables))
    memory.bytes[:] = np.frombuffer(tables, np.uint8)
    return memory
