"""Small row graphs, written by hand for the tests of passes and kernels."""

import numpy as np
import onnx_ir as ir

from poem_compile.frontend import Imported
from poem_compile.ir import graph as rows
from poem_runtime.format.layout import PER_CLOUD, PER_POINT


class Sketch:
    """Weights and coordinates are small multiples of 1/8, so real products are exact in any order of summation."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.points = rows.table("points", (rows.POINTS,), 3)
        self.nodes = []

    def add(self, op, inputs, shape, width, dtype=rows.REAL, **given):
        self.nodes.append(rows.make(op, inputs, shape, width, f"{op}{len(self.nodes)}", dtype, **given))
        return self.nodes[-1].outputs[0]

    def apply(self, op, *operands, **given):
        inputs = [item if isinstance(item, ir.Value) else rows.constant(item) for item in operands]
        return self.add(op, inputs, rows.widest_rows(inputs), max(map(rows.channels_of, inputs)), **given)

    def dense(self, x, weights):
        return self.add("Dense", [x], rows.rows_of(x), weights.shape[1], weights=weights.astype(np.float32))

    def real(self, x, width):
        return self.dense(x, self.random.integers(-8, 9, (rows.channels_of(x), width)) / 8)

    def sign(self, x, zero=-1):
        return self.apply("Sign", x, zero=zero)

    def binary(self, x, width, zero=-1):
        return self.dense(self.sign(x, zero), self.random.choice([-1, 1], (rows.channels_of(x), width)))

    def norm(self, x, spread=1.0, centre=0):
        """A gain and a shift, with negative and zero gains, and shifts that put a value exactly on 0."""
        width = rows.channels_of(x)
        gain = self.random.choice([-1.3, -0.5, 0, 0.25, 0.7, 1, 1.9], width).astype(np.float32)
        crossing = np.round(self.random.normal(centre, spread, width)).astype(np.float32)
        return self.apply("Add", self.apply("Mul", x, gain), -crossing * gain)

    def activation(self, x, slopes=(-0.75, 0, 0.25, 1.5)):
        return self.apply("PRelu", x, self.random.choice(slopes, rows.channels_of(x)))

    def unit(self, x, width, zero=-1, slopes=(-0.75, 0, 0.25, 1.5)):
        product = self.binary(self.norm(x), width, zero)
        return self.activation(self.norm(product, np.sqrt(rows.channels_of(x))), slopes)

    def concat(self, *parts):
        return self.add("Concat", parts, rows.widest_rows(parts), sum(map(rows.channels_of, parts)))

    def take(self, x, channels):
        return self.add("Take", [x], rows.rows_of(x), len(channels), channels=np.array(channels))

    def pool(self, x, how="max"):
        return self.add("Pool", [x], rows.rows_of(x)[:-1] or rows.CLOUD, rows.channels_of(x), how=how)

    def group(self, x, index):
        return self.add("Group", [x, index], rows.rows_of(index), rows.channels_of(x))

    def search(self, op, inputs, shape, **given):
        return self.add(op, inputs, shape, 1, rows.INDEX, **given)

    def graph(self, output):
        return ir.Graph([self.points], [output], nodes=self.nodes, opset_imports={rows.DOMAIN: 1})

    def imported(self, output):
        layout = PER_CLOUD if rows.rows_of(output) == rows.CLOUD else PER_POINT
        return Imported(self.graph(output), PER_POINT, layout, None, None, None, {})


def grid_cloud(points, seed=0):
    return np.random.default_rng(seed).integers(-8, 9, (points, 3)).astype(np.float32) / 8
