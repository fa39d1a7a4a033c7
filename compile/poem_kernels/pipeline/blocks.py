"""A network for objects, such as PointNet, on a scene: each block of the scan goes through the pipeline as a cloud."""

from copy import copy

from tvm import tirx

from poem_kernels.pipeline import clouds
from poem_kernels.pipeline.arrays import Array, double
from poem_kernels.pipeline.call import Call, Result
from poem_kernels.pipeline.cells import Numbering, sorted_places, square_key
from poem_kernels.pipeline.scenes import Bounds, set_confidence, usable_rows
from poem_kernels.vectors import Expr, cast, like
from poem_runtime.format.description import UP_AXES
from poem_runtime.preparation import rules

FLOAT64 = rules.FIELD_TYPES.index("float64") + 1


class Blocks:
    """The scan, upright and sorted by block. It lasts from the first block to the last."""

    def __init__(self, call: Call) -> None:
        code, self.call = call.code, call
        self.table = Array.per_point(code, "float64", call.plan.width)
        self.rows, self.starts, self.labels = (Array.per_point(code, "int32") for _ in range(3))
        self.confidences = Array.per_point(code, "float32")  # for each row of the scan, its block's
        self.fields = Array.take(code, code.index, 2 * call.plan.width)
        self.result, self.total = Result(Array.take(code, "int32", 0)), Array.take(code, "float64", 1)

    def sort(self) -> None:
        call, code, width = self.call, self.call.code, self.call.plan.width
        side, bounds, count = call.plan.scene.grid, Bounds(call), code.register(0)
        numbering, groups = Numbering(code, call.count), Array.per_point(code, "int32")
        unsorted, rows = Array.per_point(code, "float64", width), Array.per_point(code, "int32")
        for row, values in usable_rows(call, width):
            bounds.add(*values[:2])
            groups[count.get()], rows[count.get()] = numbering.number(square_key(code, values[0], values[1], side)), row
            for column, value in enumerate(values):
                unsorted[count.get() * width + column] = value
            count.add(1)
        with code.when(tirx.And(count.get() > 0, bounds.span() <= double(rules.UNCUT_BLOCKS * side))):
            numbering.count.set(1)
            for item in code.range(count.get()):
                groups[item] = 0
        for item, place in sorted_places(groups, count.get(), self.starts, numbering.count.get()):
            self.rows[place] = rows[item]
            for column in range(width):
                self.table[place * width + column] = unsorted[item * width + column]
        for column in range(width):
            self.fields[2 * column], self.fields[2 * column + 1] = 8 * column, FLOAT64
        call.result["points"], call.result["dropped"] = count.get(), call.count - count.get()
        call.result["runs"], self.total[0] = numbering.count.get(), 0.0

    def block(self) -> tuple[Expr, Call]:
        """The first place of the block whose turn it is, and a call whose scan is that block."""
        call, code, inner = self.call, self.call.code, copy(self.call)
        first = self.starts.index(call.run)
        inner.points, inner.stride = (self.table + first * call.plan.width).start, code.expression(8 * call.plan.width)
        inner.fields, inner.count = self.fields, code.let(self.starts.index(call.run + 1) - first)
        inner.up, inner.organised = code.expression(UP_AXES.index(call.plan.steps.up)), code.expression(0)
        inner.labels, inner.result = self.labels, self.result
        return first, inner


def prepare(call: Call) -> None:
    blocks = Blocks(call)
    with call.code.when(tirx.EQ(call.run, like(call.run, 0))):
        blocks.sort()
    with call.code.when(call.result["points"] > 0):
        clouds.prepare(blocks.block()[1])


def conclude(call: Call) -> None:
    blocks = Blocks(call)
    first, inner = blocks.block()
    clouds.conclude(inner)
    confidence = blocks.result["confidence"]
    for place in call.code.range(inner.count):
        row = blocks.rows[first + place]
        call.labels[row], blocks.confidences[row] = blocks.labels[place], confidence
    blocks.total[0] += double(confidence) * double(cast("int32", inner.count))
    set_confidence(call, tirx.Div(blocks.total[0], double(call.result["points"])))
