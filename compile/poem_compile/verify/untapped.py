"""Signs that no kernel reports, because they are pooled before they are packed, or are used as reals.

ONNX Runtime cannot be given the artifact's values for them. But it rounds a sum of scaled weights at every term, where
a kernel counts exactly, so a count that lies on its threshold may get the other sign in every cloud. NumPy rounds such
a sum once, as the kernels do, and so stands in for the artifact wherever a value is within rounding of 0.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from poem_compile.ir.elementwise import Reals
from poem_compile.ir.graph import inputs_of
from poem_compile.ir.operators.base import Array
from poem_compile.ir.reference import evaluate
from poem_compile.verify.findings import LIKELY_ROUNDING, ROUNDING, Finding
from poem_compile.verify.steered import SteeredModel, Values
from poem_compile.verify.taps import Tapped, channel_scales


class UntappedSigns:
    def __init__(self, tensor: ir.Value, node: ir.Node, finding: Finding, factor: Reals) -> None:
        self.tensor, self.value, self.finding, self._factor = tensor, node.outputs[0], finding, factor
        (self._margin,) = inputs_of(node)
        self.watched = [self._margin, self.value]

    def start(self, shape: tuple[int, int, int]) -> None:
        self._close_signs = np.full(shape, np.nan, np.float32)

    def given(self) -> Values:
        return self._close_signs * self._factor

    def adopt(self, margins: Array, signs: Array) -> None:
        margins, signs = (array.reshape(self._close_signs.shape) for array in (margins, signs))
        self._close_signs = np.where(np.abs(margins) <= ROUNDING * channel_scales(margins), signs, np.float32("nan"))

    def judge(self, steered: SteeredModel) -> Finding:
        """Where ONNX Runtime would have decided otherwise."""
        margins = np.broadcast_to(steered.table(self._margin), self._close_signs.shape)
        adopted = ~np.isnan(self._close_signs)
        flipped = adopted & (self._close_signs != steered.table(self.value))
        scales = channel_scales(margins)[np.nonzero(flipped)[2]]
        return self.finding.measured(margins.size * bool(adopted.any()), np.abs(margins[flipped]), scales)

    def nearly_flips(self, steered: SteeredModel) -> bool:
        """Exact zeros do not count: they come from counts or from a ReLU, and NumPy finds them too."""
        margins = steered.table(self._margin)
        return bool(((margins != 0) & (np.abs(margins) <= LIKELY_ROUNDING * channel_scales(margins))).any())


def decide_close_signs(
    graph: ir.Graph, cloud: Reals, category: int, tapped: Sequence[Tapped], untapped: Sequence[UntappedSigns]
) -> None:
    """Evaluate the graph in NumPy, steered by what the artifact reported, and let the untapped signs adopt its."""
    reported, waiting = {tap.value: tap for tap in tapped}, {signs.value: signs for signs in untapped}

    def steer(value: ir.Value, operands: Sequence[Array], result: Array) -> Array:
        if value in waiting:
            waiting[value].adopt(operands[0], result)
        if value not in reported:
            return result
        given = reported[value].reported().reshape(result.shape)
        return np.where(np.isnan(given), result, given)

    evaluate(graph, cloud, category, steer=steer)
