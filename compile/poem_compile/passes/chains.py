"""Chains of elementwise steps with constant operands: each channel is a function of one number."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.ir.elementwise import ELEMENTWISE, Reals
from poem_compile.ir.graph import (
    channels_of,
    constant_of,
    inputs_of,
)
from poem_compile.ir.operators import (
    Real,
)
from poem_compile.ir.rewriting import Tape, made_by, used_once


def sole_variable(node: ir.Node) -> ir.Value | None:
    """The one input of an elementwise node that is not constant, if the output has its shape."""
    variables = [value for value in inputs_of(node) if value.const_value is None]
    if node.op_type not in ELEMENTWISE or len(variables) != 1:
        return None
    return variables[0] if variables[0].shape == node.outputs[0].shape else None


def directions(node: ir.Node) -> NDArray[np.float32] | None:
    """For each channel of a step: 1 if it never falls, -1 if it never rises, NaN if it turns at 0. None if unknown."""
    first, *rest = (constant_of(value) for value in inputs_of(node))
    ones = np.ones(channels_of(node.outputs[0]), np.float32)
    other = first if first is not None else rest[0] if rest else None
    if node.op_type in ("Add", "Max", "Min"):
        return ones
    if node.op_type == "Sub":
        return ones if first is None else -ones
    if other is None:
        return ones * np.nan if node.op_type == "Abs" else None
    if node.op_type == "Mul" or (node.op_type == "Div" and first is None and other.all()):
        return np.where(other < 0, -ones, ones)
    if node.op_type == "PRelu" and first is None:
        return np.where(other < 0, np.nan, ones)
    return None


@dataclass(frozen=True)
class Chain:
    source: ir.Value
    steps: tuple[ir.Node, ...]

    @staticmethod
    def ending_at(value: ir.Value, turns: int | None = None) -> "Chain":
        """The longest chain; with `turns`, the longest that is monotone but for so many steps."""
        steps: list[ir.Node] = []
        # Kernels only approximate Exp and Log, so a table of NumPy's values would not be exact.
        while (node := value.producer()) and node.op_type not in ("Exp", "Log") and (below := sole_variable(node)):
            if turns is not None:
                slopes = directions(node)
                if slopes is None or (turns := turns - bool(np.isnan(slopes).any())) < 0:
                    break
            steps.insert(0, node)
            value = below
        return Chain(value, tuple(steps))

    @property
    def is_private(self) -> bool:
        """Whether nothing but the chain's end is used elsewhere."""
        return used_once(self.source) and all(used_once(step.outputs[0]) for step in self.steps)

    def evaluate(self, x: Reals) -> Reals:
        with np.errstate(all="ignore"):
            for step in self.steps:
                x = ELEMENTWISE[step.op_type](*(x if c is None else c for c in map(constant_of, inputs_of(step))))
        return x

    def tabulate(self) -> Reals | None:
        """If the source is a count, the chain's (count, channel) table of every value it can take."""
        real = made_by(self.source, "Real")
        if real is None:
            return None
        counts = np.arange(Real.of(real).most + 1, dtype=np.float32)
        return self.evaluate(counts[:, None].repeat(channels_of(self.source), axis=1))

    def replay(self, tape: Tape, source: ir.Value) -> ir.Value:
        for step in self.steps:
            inputs = [source if value.const_value is None else value for value in inputs_of(step)]
            source = tape.like(step, inputs)
        return source
