"""Grouping the labelled points of countable classes into objects, each with an upright box.

Points of one label belong together where their squares, seen from above, share a side or a corner. A scanner sees one
or two faces of an object, and the smallest box around an L lies as readily along its diagonal. So a box takes the
heading at which the points are nearest to its sides.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from tvm import tirx

from poem_kernels.builder import Builder
from poem_kernels.pipeline.arrays import Array, double, one_if
from poem_kernels.pipeline.blocks import Blocks
from poem_kernels.pipeline.call import Call
from poem_kernels.pipeline.cells import NEXT_ROW, Numbering, sorted_places, square_key, zeroed
from poem_kernels.pipeline.labels import judge
from poem_kernels.pipeline.reading import blocks
from poem_kernels.pipeline.scenes import labelled_rows
from poem_kernels.vectors import Expr, cast, filled, fold, like, rounded_product, splat
from poem_runtime.execution.objects import BOX
from poem_runtime.preparation import rules

NEXT_LABEL = NEXT_ROW << 20  # moves a label's squares 300 km away from the last label's
LATER_NEIGHBOURS = (1, NEXT_ROW - 1, NEXT_ROW, NEXT_ROW + 1)
FAR = 1e30


def group(call: Call) -> None:
    code = call.code
    by_block = Blocks(call).confidences if call.plan.scene.frame == "blocks" else None
    rows, confidences, count = _countable_rows(call, by_block)
    squares, groups = Numbering(code, count), Array.per_point(code, "int32")
    xyz = [Array.per_point(code, "float64") for _ in range(3)]
    rows[count], item = call.count, code.register(0)
    upcoming = code.register(rows.index(0))
    for first, held, columns in blocks(call, 3):
        with code.repeat_while(upcoming.live() < first + held):
            row = upcoming.get()
            values = [column[row - first] for column in columns]
            for column, value in zip(xyz, values, strict=True):
                column[item.get()] = value
            key = square_key(code, values[0], values[1], rules.OBJECT_CELL)
            groups[item.get()] = squares.number(key + cast("uint64", call.labels[row]) * like(key, NEXT_LABEL))
            item.add(1)
            upcoming.set(rows.index(item.get()))
    call.result["object_count"] = objects = _number_objects(code, squares, groups, count)

    order, starts = Array.per_point(code, "int32"), Array.per_point(code, "int32")
    for item, place in sorted_places(groups, count, starts, objects):
        order[place], call.members[rows[item]] = item, groups[item]
    offsets = [Array.per_point(code, "float32") for _ in range(3)]
    for number in code.range(objects):
        members = order + starts[number]
        size, total = code.let(starts.index(number + 1) - starts.index(number)), code.register(double(0))
        origin = [column[members[0]] for column in xyz]
        for place in code.range(size):
            total.add(double(confidences[members[place]]))
            for offset, column, start in zip(offsets, xyz, origin, strict=True):
                offset[place] = column[members[place]] - start
        found = _box(call, offsets, size, origin)
        found |= {"confidence": [tirx.Div(total.get(), double(cast("int32", size)))]}
        found |= {"label": [call.labels[rows[members[0]]]], "points": [size]}
        for name, values in found.items():
            kind, start = BOX[name], BOX.fields[name][1]  # type: ignore[index]
            for position, value in enumerate(values):
                Array(code, call.objects + (number * BOX.itemsize + start), kind.base.name)[position] = value


def _countable_rows(call: Call, by_block: Array | None) -> tuple[Array, Array, Expr]:
    """The rows, their confidences, and how many there are. No row is a member of an object yet."""
    code = call.code
    rows, confidences, count = Array.per_point(code, "int32"), Array.per_point(code, "float32"), code.register(0)
    for row in code.range(call.count):
        call.members[row] = -1
    labels = len(call.plan.scene.codes)
    for row, outputs in labelled_rows(call):
        with code.when(call.tables["countable"][tirx.min(call.labels[row], labels)] > 0):
            rows[count.get()] = row
            confidences[count.get()] = by_block[row] if by_block else judge(call, outputs)[1]
            count.add(1)
    return rows, confidences, count.get()


def _number_objects(code: Builder, squares: Numbering, groups: Array, count: Expr) -> Expr:
    """Turn each point's square into its object, or into -1 if that has too few points. Returns how many there are."""
    parents, square_count = Array.per_point(code, "int32"), squares.count.get()
    for square in code.range(square_count):
        parents[square] = square

    def root(square: Expr) -> Expr:
        at, above = code.register(square), code.register(parents.index(square))
        with code.repeat_while(tirx.NE(at.live(), above.live())):
            parents[at.get()] = skipped = parents.index(above.get())  # halving the path keeps the trees flat
            at.set(skipped)
            above.set(parents.index(skipped))
        return at.get()

    for square in code.range(square_count):
        key = squares.keys[square]
        for step in LATER_NEIGHBOURS:
            neighbour = squares.find(code.let(key + like(key, step)))
            with code.when(neighbour >= 0):
                roots = root(square), root(neighbour)
                parents[tirx.max(*roots)] = tirx.min(*roots)
    # A parent comes before its children, so one pass in order leads each square straight to its root.
    for square in code.range(square_count):
        parents[square] = parents[parents[square]]
    sizes, objects = zeroed(Array.per_point(code, "int32"), square_count), code.register(0)
    for item in code.range(count):
        sizes[parents[groups[item]]] += 1
    numbers = sizes
    for square in code.range(square_count):
        is_object = code.let(sizes[square] >= rules.LEAST_OBJECT_POINTS)
        numbers[square] = tirx.Select(is_object, objects.get(), code.expression(-1))
        objects.add(one_if(is_object, code.index))
    for item in code.range(count):
        groups[item] = numbers[parents[groups[item]]]
    return objects.get()


def _box(call: Call, offsets: Sequence[Array], size: Expr, origin: Sequence[Expr]) -> dict[str, list[Expr]]:
    """From the points' offsets. A lane tries each heading."""
    code, lanes = call.code, call.code.schedule.real_lanes
    cosines, sines = call.tables["headings"], call.tables["headings"] + rules.HEADINGS
    scores, *edges = (Array.take(code, "float32", rules.HEADINGS) for _ in range(5))
    for first in code.range(rules.HEADINGS, lanes):
        cosine, sine = cosines.vector(first, lanes), sines.vector(first, lanes)

        def turned(cosine: Expr = cosine, sine: Expr = sine) -> Iterator[list[Expr]]:
            for place in code.range(size):
                x, y = (splat(offset[place], lanes) for offset in offsets[:2])
                along = rounded_product(x, cosine) + rounded_product(y, sine)
                yield [code.let(along), code.let(rounded_product(y, cosine) - rounded_product(x, sine))]

        lows, highs = ([code.register(filled(code.schedule.reals, start)) for _ in "uv"] for start in (FAR, -FAR))
        for values in turned():
            for low, high, value in zip(lows, highs, values, strict=True):
                low.update(tirx.Min, value)
                high.update(tirx.Max, value)
        total = code.register(filled(code.schedule.reals, 0))
        for values in turned():
            sides = zip(lows, highs, values, strict=True)
            total.add(fold(tirx.Min, [tirx.Min(value - low.get(), high.get() - value) for low, high, value in sides]))
        for array, register in zip((scores, *edges), (total, *lows, *highs), strict=True):
            array[first] = register.get()
    choice = code.register(0)
    for heading in code.range(rules.HEADINGS):
        choice.set(tirx.Select(scores[heading] < scores[choice.get()], heading, choice.get()))
    bottom, top = code.register(offsets[2][0]), code.register(offsets[2][0])
    for place in code.range(size):
        bottom.update(tirx.Min, offsets[2][place])
        top.update(tirx.Max, offsets[2][place])

    best = choice.get()
    spans = (edges[0][best], edges[2][best]), (edges[1][best], edges[3][best]), (bottom.get(), top.get())
    u, v, z = (code.let((double(first) + double(last)) * double(0.5)) for first, last in spans)
    along, across, height = (code.let(double(last) - double(first)) for first, last in spans)
    cosine, sine = double(cosines[best]), double(sines[best])
    centre = (
        rounded_product(u, cosine) - rounded_product(v, sine),
        rounded_product(u, sine) + rounded_product(v, cosine),
        z,
    )
    steps = cast("int32", best) - one_if(across > along, "int32") * rules.HEADINGS
    return {
        "centre": [start + value for start, value in zip(origin, centre, strict=True)],
        "size": [tirx.Max(along, across), tirx.Min(along, across), height],
        "heading": [double(steps) * double(np.pi / 2 / rules.HEADINGS)],
    }
