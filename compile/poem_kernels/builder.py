"""Writing TIR functions from Python: Python loops unroll, and loops over a `Builder` stay loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call, PointerType, PrimType

from poem_kernels.schedules import Schedule
from poem_kernels.vectors import Expr, cast, ceil_div, dtype_of, lanes_of, pick, round_up

BYTE_POINTER = PointerType(PrimType("uint8"))
CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address. Adding to it counts bytes."""

    base: Expr
    offset: Expr = 0

    def __add__(self, offset: Expr) -> Pointer:
        return Pointer(self.base, self.offset + offset)


@dataclass(frozen=True)
class Size:
    """A number of bytes: a fixed part, and a part for each point."""

    fixed: int = 0
    per_point: int = 0

    def __add__(self, other: Size) -> Size:
        return Size(self.fixed + other.fixed, self.per_point + other.per_point)

    def __or__(self, other: Size) -> Size:
        """A size that holds either."""
        return Size(max(self.fixed, other.fixed), max(self.per_point, other.per_point))


class Register:
    """A variable that changes. LLVM keeps it in machine registers while there are enough."""

    def __init__(self, code: Builder, initial: Expr) -> None:
        self._code = code
        initial = code.expression(initial)
        self._buffer = tirx.decl_buffer((1,), dtype_of(initial), "register", scope="local", layout=None)
        code.emit(tirx.AllocBuffer(self._buffer))
        self.set(initial)

    def get(self) -> Expr:
        return self._code.let(self.live())

    def live(self) -> Expr:
        """An expression that reads the variable wherever it is evaluated, as a loop's condition must."""
        return tirx.BufferLoad(self._buffer, [0])

    def set(self, value: Expr) -> None:
        self._code.emit(tirx.BufferStore(self._buffer, self._code.expression(value), [0]))

    def update(self, combine: Callable[[Expr, Expr], Expr], value: Expr) -> None:
        self.set(combine(self.live(), value))

    def add(self, value: Expr) -> None:
        self.set(self.live() + value)


class Builder:
    """The body of one function.

    `constants` points at the program's constants. `scratch` points at memory that belongs to the thread for the
    length of the call, and `capacity` is the number of points that its per-point parts are sized for.
    """

    constants: Pointer
    scratch: Pointer
    capacity: Expr

    def __init__(self, library: Library) -> None:
        self.library = library
        self.schedule = library.schedule
        self.index = library.index
        self.scratch_taken = Size()
        self.scratch_needed = Size()
        self._parameters: list[Expr] = []
        self._blocks: list[list[Any]] = [[]]

    def parameter(self, dtype: str) -> Expr:
        self._parameters.append(tirx.Var("argument", dtype))
        return self._parameters[-1]

    def pointer_parameter(self) -> Pointer:
        self._parameters.append(tirx.Var("pointer", BYTE_POINTER))
        return Pointer(self._parameters[-1])

    def expression(self, value: Expr) -> Expr:
        return cast(self.index, value) if isinstance(value, int) else value

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Expr) -> Expr:
        """Evaluate here and once."""
        # TVM's range analysis fails on a variable that holds a mask; LLVM merges the repeats instead.
        if isinstance(value, int) or dtype_of(value).startswith("boolx"):
            return value
        variable = tirx.Var("value", value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def register(self, initial: Expr) -> Register:
        return Register(self, initial)

    def address(self, pointer: Pointer, target: PointerType = BYTE_POINTER) -> Expr:
        return Call("tirx.handle_add_byte_offset", [pointer.base, self.expression(pointer.offset)], ret_ty=target)

    def _view(self, dtype: str, pointer: Pointer) -> Any:
        alignment = 4 if dtype.startswith(("float32", "int32")) else 1
        view = tirx.decl_buffer((1,), dtype, "view", data_alignment=alignment, layout=None)
        self.emit(tirx.DeclBuffer(view, data=self.address(pointer, PointerType(PrimType(dtype)))))
        return view

    def load(self, dtype: str, pointer: Pointer) -> Expr:
        return self.let(tirx.BufferLoad(self._view(dtype, pointer), [0]))

    def store(self, pointer: Pointer, value: Expr) -> None:
        self.emit(tirx.BufferStore(self._view(dtype_of(value), pointer), value, [0]))

    def load_index(self, indices: Pointer, position: Expr = 0) -> Expr:
        return cast(self.index, self.load("int32", indices + position * 4))

    def store_index(self, indices: Pointer, position: Expr, value: Expr) -> None:
        self.store(indices + position * 4, cast("int32", value))

    def reduce_lanes(self, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
        while (half := lanes_of(value) // 2) > 0:
            value = self.let(value)
            value = combine(pick([value], range(half)), pick([value], range(half, 2 * half)))
        return self.let(value)

    def transposed(self, square: Sequence[Expr]) -> list[Expr]:
        """Interleaving the two halves rotates the bits of (row, lane) by one, so a few rounds swap the two."""
        rows, lanes = list(square), len(square)
        half = lanes // 2
        order = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self.let(pick(pair, [lane + at for lane in order])) for pair in pairs for at in (0, half)]
        return rows

    def take_scratch(self, fixed: int = 0, per_point: int = 0) -> Pointer:
        start = self._free_scratch()
        self.scratch_taken += Size(round_up(fixed, CACHE_LINE), per_point)
        self.scratch_needed |= self.scratch_taken
        return start

    def _free_scratch(self) -> Pointer:
        return self.scratch + (self.scratch_taken.fixed + self.scratch_taken.per_point * self.capacity)

    @contextmanager
    def _block(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = _sequence(self._blocks.pop())
        self.emit(wrap(body))

    def range(self, count: Expr, step: int = 1) -> Iterator[Expr]:
        """A loop over 0, step, 2 * step, ... below `count`."""
        trips = ceil_div(count, step) if step > 1 else count
        if isinstance(trips, int) and trips <= 1:
            yield from range(trips)
            return
        trip = tirx.Var("trip", self.index)
        extent = self.expression(trips)
        with self._block(lambda body: tirx.For(trip, self.expression(0), extent, tirx.ForKind.SERIAL, body)):
            yield trip * step

    def chunks(self, count: Expr, size: int, unrolled: bool = False) -> Iterator[tuple[Expr, int]]:
        """(start, length) of a loop over whole chunks, then of what is left. A run-time count is rounded up."""
        rest = count % size if isinstance(count, int) else 0
        for start in range(0, count - rest, size) if unrolled else self.range(count - rest, size):
            yield start, size
        if rest:
            yield count - rest, rest

    def when(self, condition: Expr) -> Any:
        return self._block(lambda body: tirx.IfThenElse(condition, body, None))

    def repeat_while(self, condition: Expr) -> Any:
        return self._block(lambda body: tirx.While(condition, body))

    def call_symbol(self, symbol: str, *arguments: Expr) -> None:
        values = [self.address(item) if isinstance(item, Pointer) else item for item in arguments]
        self.emit(tirx.Evaluate(tirx.call_extern("int32", symbol, *values)))

    def call(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Call `kernel(code, *arguments)` as a function of its own.

        Pointers and expressions among the arguments, inside tuples too, become its parameters. All else is compiled
        in, so layers of one shape share their code.
        """
        passed: list[Any] = []

        def note(value: Any) -> str:
            passed.append(value)
            return "pointer" if isinstance(value, Pointer) else dtype_of(value)

        key = (kernel, _replace_dynamic(arguments, note))
        if key not in self.library.kernels:
            callee = Builder(self.library)
            callee.constants, callee.scratch = callee.pointer_parameter(), callee.pointer_parameter()
            callee.capacity = callee.parameter(self.index)
            kernel(callee, *_replace_dynamic(arguments, callee._parameter_like))
            symbol = f"{self.library.prefix}_{kernel.__name__}_{len(self.library.kernels)}"
            callee.finish(symbol)
            self.library.kernels[key] = symbol, callee.scratch_needed
        symbol, needed = self.library.kernels[key]
        self.scratch_needed |= self.scratch_taken + needed
        self.call_symbol(symbol, self.constants, self._free_scratch(), self.expression(self.capacity), *passed)

    def _parameter_like(self, value: Any) -> Any:
        return self.pointer_parameter() if isinstance(value, Pointer) else self.parameter(dtype_of(value))

    def finish(self, symbol: str) -> None:
        function = tirx.PrimFunc(self._parameters, _sequence(self._blocks.pop()), ret_type=PrimType("int32"))
        self.library.functions[symbol] = function.with_attr("global_symbol", symbol)


class Library:
    """The functions of one object file."""

    def __init__(self, schedule: Schedule, prefix: str, word_bits: int) -> None:
        self.schedule = schedule
        self.prefix = prefix
        self.index = f"int{word_bits}"
        self.functions: dict[str, Any] = {}
        self.kernels: dict[Any, tuple[str, Size]] = {}


def _sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(tirx.const(0, "int32"))


def _replace_dynamic(tree: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(tree, Pointer | tvm.ir.Expr):
        return replace(tree)
    if isinstance(tree, tuple):
        items = [_replace_dynamic(item, replace) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return tree
