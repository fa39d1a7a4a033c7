"""From the network's output to labels and a confidence."""

from tvm import tirx

from poem_kernels.formulas import OPERATORS
from poem_kernels.pipeline.arrays import Array, double, magnitude, one_if
from poem_kernels.pipeline.call import Call
from poem_kernels.pipeline.reading import blocks, extent, is_finite
from poem_kernels.pipeline.slabs import Slabs
from poem_kernels.vectors import Expr, cast, filled, like, splat
from poem_runtime.execution.answers import NO_LABEL

LEAST_EXPONENT = -80.0  # its power is still a normal float, which no CPU is slow to add


def conclude(call: Call) -> None:
    code, plan = call.code, call.plan
    count = code.let(cast(code.index, call.result["points"]))
    if plan.per_point:
        best, total = Array.take(code, "int32", plan.steps.points), code.register(double(0))
        for slot in code.range(count):
            best[slot], confidence = judge(call, call.logits + slot * plan.outputs)
            total.add(double(confidence))
        call.result["confidence"] = tirx.Div(total.get(), double(count))
        _spread(call, best, count)
    else:
        call.labels[0], call.result["confidence"] = judge(call, call.logits)
    is_unsure = double(call.result["confidence"]) < double(plan.description.calibration.least_confidence)
    call.result["unknown"] = one_if(tirx.Or(count < plan.steps.points_needed, is_unsure), "int32")


def judge(call: Call, outputs: Array) -> tuple[Expr, Expr]:
    """One row's label and its probability."""
    code, plan = call.code, call.plan
    one = cast("float32", 1)

    def power(deficit: Expr) -> Expr:
        exponent = deficit * like(deficit, 1 / plan.description.calibration.temperature)
        return code.let(OPERATORS["Exp"](code, code.let(tirx.Max(exponent, like(deficit, LEAST_EXPONENT)))))

    if plan.answer == "class":
        return cast("int32", outputs[0]), one
    if plan.answer == "probability":
        return one_if(outputs[0] > like(one, 0.5), "int32"), tirx.Max(outputs[0], one - outputs[0])
    if plan.outputs == 1:
        return one_if(outputs[0] > like(one, 0), "int32"), tirx.Div(one, one + power(-magnitude(outputs[0])))

    first, count = code.expression(0), code.expression(plan.outputs)
    if plan.per_point and plan.description.part_offsets:
        first = call.tables["part_offsets"].index(call.category)
        count = code.let(call.tables["part_offsets"].index(call.category + 1) - first)
    # The copy can be padded to whole vectors, as the caller's array cannot.
    scores, lanes = Array.take(code, "float32", plan.outputs), code.schedule.real_lanes
    best, highest = code.register(0), code.register(outputs[first])
    for choice in code.range(count):
        scores[choice] = score = outputs[first + choice]
        best.set(tirx.Select(score > highest.get(), code.expression(choice), best.get()))
        highest.update(tirx.Max, score)
    scores[count] = filled(code.schedule.reals, float("-inf"))
    total = code.register(filled(code.schedule.reals, 0))
    for choice in code.range(count, lanes):
        total.add(power(scores.vector(choice, lanes) - splat(highest.get(), lanes)))
    return first + best.get(), tirx.Div(one, code.reduce_lanes(tirx.Add, total.get()))


def _spread(call: Call, best: Array, count: Expr) -> None:
    """A point that the network saw keeps its own label; any other takes that of the nearest one it saw."""
    code = call.code
    for row in code.range(call.count):
        call.labels[row] = NO_LABEL
    for slot in code.range(count):
        call.labels[call.rows[slot]] = best[slot]
    with code.when(count + cast(code.index, call.result["dropped"]) < call.count):
        slabs, least_size = Slabs(call, call.xyz, count), cast("int64", call.zeros_are_missing[0])
        for first, rows, columns in blocks(call, 3):
            for row in code.range(rows):
                size = code.let(extent([column.viewed_as("int64")[row] for column in columns]))
                with code.when(tirx.all(is_finite(size), size >= least_size, call.labels[first + row] < 0)):
                    call.labels[first + row] = best[slabs.nearest([column[row] for column in columns])[0]]
