"""The float32 product."""

from poem_kernels.builder import Builder
from poem_kernels.layouts import Panels, Table
from poem_kernels.vectors import Expr, ceil_div, filled, multiply_add, pick, smaller, splat

# Inputs for each trip of the inner loop: one NEON register of a row.
DEPTH = 4
# One row has no reuse to arrange, and needs only enough sums to cover the latency of a multiply-add.
SINGLE_ROW_TILE = (1, 8)


def real_product(code: Builder, source: Table, weights: Panels, output: Table, rows: Expr) -> None:
    """output = source @ weights. Each sum runs over the inputs in order, wherever its row falls in a tile."""
    schedule = code.schedule
    lanes, size = schedule.real_lanes, schedule.vector_bytes
    single = isinstance(rows, int) and rows == 1
    height, width = SINGLE_ROW_TILE if single else (schedule.real_rows, schedule.real_vectors)

    for first, vectors in code.chunks(ceil_div(output.channels, lanes), width):
        columns = [weights.at(first * size, number * size) for number in range(vectors)]
        for top in code.range(rows, height):
            starts = [source.row(code, code.let(smaller(top + row, rows - 1))) for row in range(height)]
            sums = [[code.register(filled(schedule.reals, 0)) for _ in columns] for _ in starts]
            for channel, depth in code.chunks(source.channels, DEPTH):
                by_lane = schedule.multiplies_by_lane
                runs = [code.load(schedule.reals, start + channel * 4) for start in starts] if by_lane else []
                for step in range(depth):
                    position = (channel + step) * weights.input_stride
                    factors = [code.load(schedule.reals, column + position) for column in columns]
                    for row, start in enumerate(starts):
                        if by_lane:
                            value = code.let(pick([runs[row]], [step] * lanes))
                        else:
                            value = code.let(splat(code.load("float32", start + (channel + step) * 4), lanes))
                        for total, factor in zip(sums[row], factors, strict=True):
                            total.set(multiply_add(factor, value, total.live()))
            for row, totals in enumerate(sums):
                for number, total in enumerate(totals):
                    code.store(output.row(code, top + row) + (first + number) * size, total.get())
