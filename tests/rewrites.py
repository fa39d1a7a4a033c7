"""Running one pass on a small graph, and seeing what it did."""

import numpy as np

from poem_compile.ir.checker import check
from poem_compile.ir.graph import inputs_of
from poem_compile.ir.reference import evaluate
from row_graphs import grid_cloud

CLOUDS = [grid_cloud(points, points) for points in (1, 9, 60)]


def spelled(value):
    """A value as nested operators on the points, `x`. Constants are left out."""
    node = value.producer()
    if node is None:
        return "x"
    return f"{node.op_type}({', '.join(spelled(item) for item in inputs_of(node) if item.const_value is None)})"


class Rewrite:
    """The last of the passes, run after the others. Each must leave a graph that checks and gives the same values."""

    def __init__(self, net, output, *passes):
        self.graph = net.graph(output)
        expected = [evaluate(self.graph, cloud) for cloud in CLOUDS]
        assert np.ptp(np.concatenate(expected, axis=None)) > 0
        for step in passes:
            self.before = spelled(self.graph.outputs[0])
            step(self.graph)
            check(self.graph)
            for cloud, values in zip(CLOUDS, expected, strict=True):
                np.testing.assert_array_equal(evaluate(self.graph, cloud), values, strict=True)
        self.after = spelled(self.graph.outputs[0])

    @property
    def changed_nothing(self):
        return self.before == self.after

    def all(self, operator):
        return [operator.of(node) for node in self.graph if node.op_type == operator.__name__]

    def one(self, operator):
        (found,) = self.all(operator)
        return found
