"""The shape of each centre's neighbourhood. Centres lie in the lanes."""

from tvm import tirx

from poem_kernels.builder import Builder
from poem_kernels.layouts import Table
from poem_kernels.vectors import (
    Expr,
    cast,
    dtype_of,
    filled,
    intrinsic,
    join,
    like,
    multiply_add,
    smaller,
    vector,
)
from poem_runtime.preparation.voxels import Term, shape_features

_SQUARE = 4
_PRODUCTS = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))
_STEPS = {
    "Add": tirx.Add,
    "Sub": tirx.Sub,
    "Mul": tirx.Mul,
    "Div": tirx.Div,
    "Abs": lambda x: intrinsic(dtype_of(x), "fabs", x),
    "Sqrt": lambda x: intrinsic(dtype_of(x), "sqrt", x),
}


def local_shape(code: Builder, xyz: Table, index: Table, scale: float, output: Table, rows: Expr) -> None:
    """It reads four numbers of a point, and writes sixteen of a row. A list's padding adds 0 to every sum."""
    lanes = max(_SQUARE, code.schedule.real_lanes // 2)
    doubles = vector("float64", lanes)

    def write(step: str, *operands: Expr) -> Expr:
        return code.let(_STEPS[step](*(filled(doubles, x) if isinstance(x, float) else x for x in operands)))

    for top in code.range(rows, lanes):
        chosen = [code.let(smaller(top + lane, rows - 1)) for lane in range(lanes)]
        lists = [index.row(code, row) for row in chosen]

        def entry(position: Expr, lists: list = lists) -> tuple[Expr, list[Expr]]:
            numbers = [code.load("int32", start + 4 * position) for start in lists]
            points = [code.load("float32x4", xyz.row(code, cast(code.index, number))) for number in numbers]
            squares = [code.transposed(points[at : at + _SQUARE]) for at in range(0, lanes, _SQUARE)]
            axes = [code.let(cast("float64", join([square[axis] for square in squares]))) for axis in range(3)]
            return code.let(join(numbers)), axes

        own, centre = entry(0)
        count = code.register(filled(vector("int32", lanes), 1))
        totals = [code.register(filled(doubles, 0)) for _ in range(3 + len(_PRODUCTS) + 2)]
        sums, products, (lowest, highest) = totals[:3], totals[3:-2], totals[-2:]
        for position in code.range(index.channels - 1):
            other, place = entry(position + 1)
            count.add(cast("int32", tirx.NE(other, own)))
            offsets = [code.let(there - here) for there, here in zip(place, centre, strict=True)]
            for total, offset in zip(sums, offsets, strict=True):
                total.add(offset)
            for total, (a, b) in zip(products, _PRODUCTS, strict=True):
                total.set(multiply_add(offsets[a], offsets[b], total.get()))
            lowest.update(tirx.Min, offsets[2])
            highest.update(tirx.Max, offsets[2])
        firsts = [Term(total.get(), write) * scale for total in (*sums, lowest, highest)]
        seconds = [Term(total.get(), write) * scale**2 for total in products]
        found = shape_features(Term(code.let(cast("float64", count.get())), write), firsts[:3], seconds, *firsts[3:])
        columns = [code.let(cast("float32", feature.value)) for feature in found]
        columns += [like(columns[0], 0)] * (-len(columns) % lanes)
        for channel in range(0, len(columns), lanes):
            for row, line in zip(chosen, code.transposed(columns[channel : channel + lanes]), strict=True):
                code.store(output.row(code, row) + 4 * channel, line)
