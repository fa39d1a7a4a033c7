"""Small row graphs, written by hand for the tests of passes and kernels."""

import numpy as np
import onnx_ir as ir

from poem_compile.frontend import Imported
from poem_compile.ir import graph as rows
from poem_compile.ir.operators import (
    Across,
    BallQuery,
    Concat,
    Dense,
    Elementwise,
    FarthestPoints,
    Group,
    Nearest,
    Pool,
    Sign,
    Take,
)
from poem_runtime.format.layout import PER_CLOUD, PER_POINT


class Sketch:
    """Weights and coordinates are small multiples of 1/8, so real products are exact in any order of summation."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.points = rows.table("points", (rows.POINTS,), 3)
        self.nodes = []

    def add(self, operator, *inputs):
        self.nodes.append(rows.node_of(operator, inputs, f"{operator.name}{len(self.nodes)}"))
        return self.nodes[-1].outputs[0]

    def apply(self, function, *operands):
        inputs = [item if isinstance(item, ir.Value) else rows.constant(item) for item in operands]
        return self.add(Elementwise(function), *inputs)

    def dense(self, x, weights):
        return self.add(Dense(np.asarray(weights, np.float32)), x)

    def real(self, x, width):
        return self.dense(x, self.random.integers(-8, 9, (rows.channels_of(x), width)) / 8)

    def sign(self, x, zero=-1):
        return self.add(Sign(zero), x)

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
        return self.add(Concat(), *parts)

    def take(self, x, channels):
        return self.add(Take(np.array(channels)), x)

    def pool(self, x, how="max"):
        return self.add(Pool(how), x)

    def group(self, x, index):
        return self.add(Group(), x, index)

    def sample(self, xyz, count, among=0):
        return self.group(xyz, self.add(FarthestPoints(count, among), xyz))

    def ball(self, count=6, radius=0.5, centres=None):
        return self.add(BallQuery(count, radius), self.points, centres or self.points)

    def nearest(self, count, reference=None, queries=None):
        reference = reference or self.points
        return self.add(Nearest(count), reference, queries or reference)

    def patches(self, centres, index, width, extra=None):
        offsets = self.apply("Sub", self.group(self.points, index), centres)
        parts = [offsets, self.add(Across("sum"), self.apply("Mul", offsets, offsets))]
        return self.pool(self.real(self.concat(*parts, *([self.group(extra, index)] if extra else [])), width))

    def rise(self, products, index, picks=None):
        return self.apply(
            "Sub", self.pool(self.group(products, index)), self.group(products, picks) if picks else products
        )

    def graph(self, output):
        return ir.Graph([self.points], [output], nodes=self.nodes, opset_imports={rows.DOMAIN: 1})

    def imported(self, output):
        layout = PER_CLOUD if rows.rows_of(output) == rows.CLOUD else PER_POINT
        return Imported(self.graph(output), PER_POINT, layout, None, None, None, {})


def grid_cloud(points, seed=0):
    return np.random.default_rng(seed).integers(-8, 9, (points, 3)).astype(np.float32) / 8
