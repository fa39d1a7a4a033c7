"""Recognise a sign, however it is spelled.

A comparison of `left` with `right` takes one of three levels: where left is below, equal to, or above right. So does
any elementwise mix of constants and comparisons of that same pair, and its levels can be worked out here in float32.
Whenever they come to (-a, zero * a, a), the value is exactly `Sign(left - right; zero) * a`. That one rule covers
`Where(x > 0, 1, -1)`, `2 * (x >= 0) - 1`, `(x > 0) - (x < 0)`, `Sign(Sign(x) + 0.5)` and their like.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from poem_compile.frontend.knowledge import COMPARISONS, DEFINITIONS, tabulated
from poem_compile.ir import graph as rows
from poem_compile.ir.elementwise import Reals

BELOW_AT_ABOVE = np.array([[-1], [0], [1]], np.float32)
ZERO = np.zeros(1, np.float32)
SWEEP = np.outer([-1, 0, 1], np.geomspace(1e-9, 1e6, 211)).astype(np.float32).ravel()


@dataclass(frozen=True)
class Step:
    left: ir.Value
    right: ir.Value | None  # None stands for 0
    levels: Reals  # (3, channels or 1)
    sign: ir.Value | None = None  # a Sign of the same pair that the value was computed from

    @property
    def pair(self) -> tuple[object, ...]:
        threshold = None if self.right is None else rows.constant_of(self.right)
        return self.left, self.right if threshold is None else threshold.tobytes()


class SignRecogniser:
    """Emits elementwise operators through `emit(op, operands, **attributes)`, or a Sign where they amount to one."""

    def __init__(self, emit: Callable[..., ir.Value]) -> None:
        self._emit = emit
        self._steps: dict[ir.Value, Step] = {}

    def elementwise(self, op: str, operands: Sequence[ir.Value]) -> ir.Value:
        if op == "Add" and (sign := self._straight_through(*operands) or self._straight_through(*operands[::-1])):
            return sign
        step = self._continued(op, operands)
        if step is None or (op == "Sign" and _zero_of(step.levels) is None):
            step = _started(op, operands)
        if step is None:
            return self._emit(op, operands)
        if (zero := _zero_of(step.levels)) is None:
            value = self._emit(op, operands)
        else:
            value = self._sign(step, zero)
            step = replace(step, sign=value)
            if (step.levels[2] != 1).any():
                value = self._emit("Mul", [value, rows.constant(step.levels[2])])
        self._steps[value] = step
        return value

    def is_sign(self, value: ir.Value) -> bool:
        """Whether the value is a sign, perhaps times constants."""
        return value in self._steps and _zero_of(self._steps[value].levels) is not None

    def _continued(self, op: str, operands: Sequence[ir.Value]) -> Step | None:
        steps = [self._steps.get(operand) for operand in operands if operand.const_value is None]
        known = [step for step in steps if step is not None]
        if len(known) < len(steps) or len({step.pair for step in known}) != 1:
            return None
        given = [self._steps[value].levels if value in self._steps else rows.constant_of(value) for value in operands]
        with np.errstate(all="ignore"):
            levels = DEFINITIONS[op](*given)
        return replace(known[0], levels=levels)

    def _sign(self, step: Step, zero: int) -> ir.Value:
        if step.sign is not None and (node := step.sign.producer()) and rows.attribute(node, "zero") == zero:
            return step.sign
        # Rounding never changes the sign of a difference, nor makes it 0.
        difference = step.left if step.right is None else self._emit("Sub", [step.left, step.right])
        sign = self._emit("Sign", [difference], zero=zero)
        self._steps[sign] = replace(step, levels=np.array([[-1], [zero], [1]], np.float32), sign=sign)
        return sign

    def _straight_through(self, difference: ir.Value, other: ir.Value) -> ir.Value | None:
        """A step s(x), such as the sign, if `difference + other` is `(c - c) + s` or `(s - c(x)) + c(x)`.

        With c of the same sign as s, `s - c` is exact for 1/2 <= |c| <= 2**24, and otherwise off by at most 2**-25,
        which the addition rounds away. That holds for x clipped, its tanh and Bi-Real's polynomial. A sweep over x
        tells such a c from one that leaves a rounding behind.
        """
        node = difference.producer()
        if node is None or node.op_type != "Sub":
            return None
        first, second = node.inputs
        sign = other if first is second else first
        step = None if sign is None else self._steps.get(sign)
        if step is None or sign is None or second is None or second.shape != sign.shape:
            return None
        if first is second:
            return sign
        if second is not other:
            return None
        s, c = (tabulated(value, step.left, SWEEP) for value in (sign, other))
        return sign if s is not None and c is not None and np.array_equal(s - c + c, s) else None


def _started(op: str, operands: Sequence[ir.Value]) -> Step | None:
    if op == "Sign":
        return Step(operands[0], None, BELOW_AT_ABOVE)
    if op not in COMPARISONS:
        return None
    left, right = operands
    levels = DEFINITIONS[op](BELOW_AT_ABOVE, ZERO)
    if left.const_value is not None:
        left, right, levels = right, left, levels[::-1]
    threshold = rows.constant_of(right)
    return Step(left, None if threshold is not None and not threshold.any() else right, levels)


def _zero_of(levels: Reals) -> int | None:
    """What a Sign must give at 0 for the levels to be a multiple of it."""
    below, at, above = levels
    if not (np.array_equal(below, -above) and above.all() and np.isfinite(above).all()):
        return None
    return next((zero for zero in (-1, 0, 1) if np.array_equal(at, zero * above)), None)
