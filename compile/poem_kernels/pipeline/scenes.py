"""A network that sees a whole scan at once. `poem_runtime.preparation.scenes` says what the steps mean."""

from collections.abc import Iterator

from tvm import tirx

from poem_kernels.builder import Register
from poem_kernels.pipeline.arrays import Array, double, one_if
from poem_kernels.pipeline.call import Call
from poem_kernels.pipeline.cells import cell_of, snapped
from poem_kernels.pipeline.labels import judge
from poem_kernels.pipeline.reading import blocks, extent, is_within
from poem_kernels.vectors import Expr, cast, ceil_div, fold, lane_numbers, rounded_product, splat
from poem_runtime.execution.answers import NO_LABEL
from poem_runtime.preparation import rules
from poem_runtime.preparation.scenes import channel_factors, farthest


def usable_rows(call: Call, width: int) -> Iterator[tuple[Expr, list[Expr]]]:
    """A loop over all but the missing returns: each one's row and first `width` numbers. The others get NO_LABEL."""
    code = call.code
    for first, rows, columns in blocks(call, width):
        for row in code.range(rows):
            size = code.let(extent([column.viewed_as("int64")[row] for column in columns[:3]]))
            usable = code.let(is_within(size, farthest(call.plan.scene)))
            call.labels[first + row] = one_if(usable, "int32") + NO_LABEL
            with code.when(usable):
                yield first + row, [column[row] for column in columns]


class Bounds:
    """Of the points that have been added, seen from above."""

    def __init__(self, call: Call) -> None:
        self.lows, self.highs = ([call.code.register(double(start)) for _ in "xy"] for start in (1e300, -1e300))

    def add(self, x: Expr, y: Expr) -> None:
        for low, high, value in zip(self.lows, self.highs, (x, y), strict=True):
            low.update(tirx.Min, value)
            high.update(tirx.Max, value)

    def corners(self) -> list[tuple[Expr, Expr]]:
        return [(snapped(low.get()), snapped(high.get())) for low, high in zip(self.lows, self.highs, strict=True)]

    def span(self) -> Expr:
        return tirx.Max(*(high - low for low, high in self.corners()))


def prepare(call: Call) -> None:
    code, plan = call.code, call.plan
    origin, is_too_wide = _origin(call) if plan.scene.frame == "map" else ([], None)
    count = code.register(0)
    for _, values in usable_rows(call, plan.width):
        if origin:
            values[:3] = [snapped(value) - start for value, start in zip(values, origin, strict=False)]
            values[2] = tirx.Min(tirx.Max(values[2], double(-rules.SCENE_RADIUS)), double(rules.SCENE_RADIUS))
        point = call.inputs + count.get() * plan.width
        for column, factor in enumerate([1, 1, 1, *channel_factors(plan.steps, plan.width)]):
            point[column] = values[column] if factor == 1 else values[column] * double(factor)
        count.add(1)
    call.result["points"], call.result["dropped"] = count.get(), call.count - count.get()
    if is_too_wide is not None:
        with code.when(is_too_wide):
            call.result["points"] = 0


def _origin(call: Call) -> tuple[list[Expr], Expr]:
    code, grid = call.code, call.plan.scene.grid
    bounds, heights, count = Bounds(call), code.register(double(0)), code.register(0)
    for _, (x, y, z) in usable_rows(call, 3):
        bounds.add(x, y)
        heights.add(snapped(z))
        count.add(1)
    middle = [(low + high) * double(0.5) for low, high in bounds.corners()]
    middle.append(tirx.Div(heights.get(), double(tirx.max(count.get(), 1))))
    origin = [code.let(rounded_product(double(cell_of(code, value, grid)), double(grid))) for value in middle]
    return origin, code.let(bounds.span() > double(2 * rules.SCENE_RADIUS))


def conclude(call: Call) -> None:
    code = call.code
    for row, outputs in labelled_rows(call):
        call.labels[row] = _best(call, outputs)
    count = code.let(cast(code.index, call.result["points"]))
    step, total = code.let(ceil_div(count, rules.POINTS_JUDGED)), code.register(double(0))
    judged = code.let(ceil_div(count, step))
    for number in code.range(judged):
        total.add(double(judge(call, call.logits + number * step * call.plan.outputs)[1]))
    set_confidence(call, tirx.Div(total.get(), double(judged)))


def labelled_rows(call: Call) -> Iterator[tuple[Expr, Array]]:
    """A loop over the rows that the network saw, with its outputs for each."""
    slot: Register = call.code.register(0)
    for row in call.code.range(call.count):
        with call.code.when(call.labels[row] >= 0):
            yield row, call.logits + slot.get() * call.plan.outputs
            slot.add(1)


def set_confidence(call: Call, confidence: Expr) -> None:
    call.result["confidence"] = confidence
    least = double(call.plan.description.calibration.least_confidence)
    call.result["unknown"] = one_if(double(call.result["confidence"]) < least, "int32")


def _best(call: Call, outputs: Array) -> Expr:
    """`judge`'s label alone. The last vector overlaps the one before it, so nothing beyond the row is read."""
    code, classes = call.code, call.plan.outputs
    if call.plan.answer != "scores" or classes == 1:
        return tirx.max(judge(call, outputs)[0], 0)
    lanes = min(code.schedule.real_lanes, 1 << classes.bit_length() - 1)
    scores = {first: outputs.vector(first, lanes) for first in (*range(0, classes - lanes, lanes), classes - lanes)}
    highest = splat(code.reduce_lanes(tirx.Max, fold(tirx.Max, list(scores.values()))), lanes)
    last = splat(cast("int32", classes - 1), lanes)
    winners = [tirx.Select(score < highest, last, lane_numbers(first, lanes)) for first, score in scores.items()]
    return code.reduce_lanes(tirx.Min, fold(tirx.Min, winners))
