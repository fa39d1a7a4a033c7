"""Small expression helpers over TIR scalars and vectors."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tvm import tirx
from tvm.ir import Call

Expr = Any  # a TIR expression, or a Python number where it is known while compiling


def vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def element_of(value: Expr) -> str:
    return dtype_of(value).partition("x")[0]


def lanes_of(value: Expr) -> int:
    return int(dtype_of(value).partition("x")[2] or 1)


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def filled(dtype: str, number: float) -> Expr:
    element, _, lanes = dtype.partition("x")
    return splat(tirx.const(number, element), int(lanes or 1))


def like(value: Expr, number: float) -> Expr:
    return filled(dtype_of(value), number)


def cast(element: str, value: Expr) -> Expr:
    if isinstance(value, int | float):
        return tirx.const(value, element)
    return value if element_of(value) == element else tirx.Cast(vector(element, lanes_of(value)), value)


def reinterpret(dtype: str, value: Expr) -> Expr:
    """The same bits as another type. Unlike `tirx.reinterpret`, this also turns a mask into an integer."""
    return Call("tirx.reinterpret", [value], ret_ty=dtype)


def lane_numbers(first: Expr, lanes: int) -> Expr:
    start = cast("int32", first)
    return start if lanes == 1 else tirx.Ramp(start, tirx.const(1, "int32"), lanes)


def pick(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """The given lanes of the vectors laid end to end."""
    return tirx.Shuffle(list(vectors), [tirx.const(lane, "int32") for lane in lanes])


def join(vectors: Sequence[Expr]) -> Expr:
    return vectors[0] if len(vectors) == 1 else pick(vectors, range(sum(map(lanes_of, vectors))))


def intrinsic(dtype: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", *operands)


def compress(values: Expr, chosen: Expr) -> Expr:
    """The lanes whose bits are set in a word, moved to the front, and then zeros."""
    mask = reinterpret(vector("bool", lanes_of(values)), chosen)
    return intrinsic(dtype_of(values), "experimental.vector.compress", values, mask, like(values, 0))


def multiply_add(a: Expr, b: Expr, addend: Expr) -> Expr:
    """Fused where the machine can."""
    return intrinsic(dtype_of(a), "fmuladd", a, b, addend)


def fence(value: Expr) -> Expr:
    """The same real, but LLVM may not merge the step that made it with the steps that use it."""
    return intrinsic(dtype_of(value), "arithmetic.fence", value)


def rounded_product(a: Expr, b: Expr) -> Expr:
    """A product that is rounded before it is used, as NumPy's and PyTorch's are."""
    return fence(a * b)


def popcount(value: Expr) -> Expr:
    return intrinsic(dtype_of(value), "ctpop", value)


def lowest_set_bit(word: Expr) -> Expr:
    return intrinsic(dtype_of(word), "cttz", word, tirx.const(False, "bool"))


def fold(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    """Combine as a balanced tree, which has the shortest chain of dependent instructions."""
    if len(values) <= 2:
        return reduce(combine, values)
    half = len(values) // 2
    return combine(fold(combine, values[:half]), fold(combine, values[half:]))


def smaller(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)


def ceil_div(count: Expr, size: Expr) -> Expr:
    """For counts that are never negative."""
    if isinstance(count, int) and isinstance(size, int):
        return -(-count // size)
    return tirx.truncdiv(count + size - 1, size)


def round_up(count: Expr, multiple: int) -> Expr:
    return ceil_div(count, multiple) * multiple


def floor_div(count: Expr, size: int) -> Expr:
    """For counts that are never negative."""
    return count // size if isinstance(count, int) else tirx.truncdiv(count, size)
