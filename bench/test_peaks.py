"""Each hot kernel on its own, as a share of what this core can do with the instructions of its inner loop.

The peaks are measured in the same turns as the kernels, by loops of independent instructions on data in L1.
"""

import numpy as np
import torch

from poem_compile.cpu import targets
from poem_kernels.calling import pointer, run
from poem_kernels.layouts import BITS, Panels, Table, count_element, row_bytes
from poem_kernels.products.bit_product import bit_product
from poem_kernels.products.counters import counter_for
from poem_kernels.products.least_mismatches import State, least_mismatches, state_sizes
from poem_kernels.products.mismatches import LookupCounter, PopcountCounter
from poem_kernels.products.pairs import PairCounter
from poem_kernels.products.real_product import real_product
from poem_kernels.products.repeats import Cache
from poem_kernels.schedules import SCHEDULES
from poem_kernels.vectors import multiply_add, smaller
from poem_models.eager import search
from speed.clouds import clouds
from speed.timing import Contender

SCHEDULE = SCHEDULES[targets.find("host").machines[-1].schedule]
TILE_ROWS = SCHEDULE.tiling.rows
CHAINS = 12  # enough to cover any latency, and few enough for 16 registers
SWEEPS, TRIPS = 4000, 16
WORK = 10**9  # 1-bit multiply-adds in a timed call, so that Python's share is negligible
FMA, ALU, LOAD = "peak: fused multiply-adds", "peak: vector operations", "peak: vector loads"


def peak_loop(code, kind, memory):
    dtype, size, start = SCHEDULE.reals if kind == FMA else SCHEDULE.bytes, SCHEDULE.vector_bytes, pointer(memory)
    a, b, *initial = (code.load(dtype, start + number * size) for number in range(CHAINS + 2))
    chains = [code.register(value) for value in initial]
    for _ in code.range(SWEEPS):
        for trip in code.range(TRIPS):
            for number, chain in enumerate(chains):
                x = chain.get()
                if kind == LOAD:
                    chain.set((x + code.load(dtype, start + (trip * CHAINS + number) * size)) ^ a)
                else:
                    chain.set(multiply_add(x, a, b) if kind == FMA else (x + a) ^ b)
        code.store(start, chains[0].get())  # or the loads could be made once
    for number, chain in enumerate(chains):
        code.store(start + number * size, chain.get())


def bit_loop(code, inputs, channels, rows, repeats, memory):
    element = count_element(inputs)
    stride = row_bytes(element, channels)
    source, weights = Table(pointer(memory), inputs // 8, BITS, inputs), Panels.of(pointer(memory), inputs // 8)
    counts = Table(code.take_scratch(stride * (rows + TILE_ROWS)), stride, element, channels)
    for _ in code.range(repeats):
        code.call(bit_product, (source,), (), weights, None, counts, code.expression(rows), rows)


def pooled_loop(code, inputs, channels, rows, repeats, memory, floors):
    """Random rows never repeat, and floors of 0 are never reached, so no work is skipped."""
    counts, unfinished, waiting, *cache = map(code.take_scratch, state_sizes([inputs], channels, SCHEDULE.tiling))
    state, table = State(counts, unfinished, waiting, Cache(*cache)), Table(pointer(memory), inputs // 8, BITS, inputs)
    output = Table(code.take_scratch(channels), channels, "uint8", channels)
    for _ in code.range(repeats):
        for first in code.range(rows, TILE_ROWS):
            tile = code.let(smaller(rows - first, TILE_ROWS))
            operands = (table.from_row(first),), table.from_row(rows), pointer(floors), state, output
            code.call(least_mismatches, *operands, tile, first, rows - first - tile)


def real_loop(code, width, repeats, memory):
    source = Table(pointer(memory), 4 * width, "float32", width)
    output = source._replace(start=code.take_scratch(4 * width * TILE_ROWS))
    for _ in code.range(repeats):
        code.call(real_product, source, Panels.of(pointer(memory), width), output, code.expression(TILE_ROWS))


def bound_of(inputs, rows):
    """The peak that limits a 1-bit product's inner loop, and the multiply-adds for each of those instructions."""
    counter, size = counter_for(SCHEDULE, [Table(None, 0, BITS, inputs)], rows), SCHEDULE.vector_bytes
    if isinstance(counter, PairCounter):
        return ALU, 16 * size / 4
    if isinstance(counter, PopcountCounter):
        return ALU, 8 * size / 3
    if isinstance(counter, LookupCounter):
        return ALU, 3 * 4 * 2 * size / (7 if SCHEDULE.shifts_bytes else 8)
    return LOAD, counter.key_bits * 2 * size


def test_shares_of_peak(timed):
    bits, zeros = torch.randint(256, (1 << 20,), dtype=torch.uint8), torch.zeros(1 << 14)
    contenders, needs = {}, {}

    def add(name, peak, instructions, function, *arguments):
        contenders[name], needs[name] = Contender(lambda _: function(*arguments), [None]), (peak, instructions)

    for kind, per_step in ((FMA, 1), (ALU, 2), (LOAD, 1)):
        add(kind, kind, SWEEPS * TRIPS * CHAINS * per_step, run, peak_loop, (kind,), [zeros])
    for name, body, inputs, channels, rows, extra in [
        ("pooled 1-bit product", pooled_loop, 128, 1024, 1024, [zeros]),
        ("1-bit product on edges", bit_loop, 128, 256, 1024, []),
        ("1-bit product, narrow", bit_loop, 64, 128, TILE_ROWS, []),
        ("1-bit product, wide", bit_loop, 512, 2048, TILE_ROWS, []),
    ]:
        peak, each = bound_of(inputs, channels if extra else rows)
        repeats = WORK // (work := inputs * channels * rows)
        settings = (inputs, channels, rows, repeats)
        add(f"{name}, {inputs} x {channels}", peak, work * repeats / each, run, body, settings, [bits, *extra])
    lanes = SCHEDULE.real_lanes
    add("real product, 64 x 64", FMA, 100 * TILE_ROWS * 64 * 64 / lanes, run, real_loop, (64, 100), [zeros])

    # A distance takes three differences, three squares and two sums. Uniform points do not fill these balls.
    cloud = clouds("uniform", count=2)
    vectors = len(cloud) * cloud.shape[1] ** 2 / lanes
    add("ball query", ALU, 9 * vectors, search.ball_query, cloud, cloud, 0.2, 32)
    add("20 nearest by coordinates", ALU, 8 * vectors, search.nearest, cloud, cloud, 20)
    offsets = np.random.default_rng(0).uniform(-1, 1, (256, 3)).astype(np.float32)  # every point is within their reach
    few = cloud[:1, :256]
    add("distance field", ALU, 7 * 256**3 / lanes, search.distance_field, few, offsets)

    result = timed(contenders)
    rates = {name: count / result.milliseconds[name] / 1e6 for name, (_, count) in needs.items()}
    result.about["billions a second"] = {name: round(rates[name], 2) for name in (FMA, ALU, LOAD)}
    shares = {name: round(rates[name] / rates[peak], 2) for name, (peak, _) in needs.items() if name != peak}
    result.about["share of peak"] = shares
    assert max(shares.values()) < 1.25, "a peak was measured too low"
