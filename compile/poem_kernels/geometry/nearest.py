"""k nearest neighbours, by coordinates, by real features or by Hamming distance.

Distances become int32 keys of the same order, for a few queries at a time. Selection first bounds the k-th key by the
k-th smallest of some groups' minima, which only a little over k points pass, and then ranks those by counting.
"""

from collections.abc import Callable

from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.geometry.columns import EXACT_DISTANCE_CHANNELS, SCAN_POINTS, Columns, append_true_lanes, load_point
from poem_kernels.geometry.sampling import write_padded
from poem_kernels.geometry.spatial_order import point_scratch
from poem_kernels.layouts import BITS, ELEMENT_BYTES, LANE_GRANULE, ROW_GRANULE, Table, count_element
from poem_kernels.products.bit_product import bit_product
from poem_kernels.products.real_product import real_product
from poem_kernels.vectors import (
    Expr,
    cast,
    filled,
    fold,
    lane_numbers,
    like,
    multiply_add,
    reinterpret,
    round_up,
    smaller,
    splat,
    vector,
)

NO_POINT = 2**31 - 1
QUERIES = 2 * ROW_GRANULE
GROUP_GRANULE = 32

KeyVectors = Callable[[Expr], list[Expr]]  # the keys of GROUP_GRANULE points, from the first one's number


def nearest(code: Builder, cloud: Columns, queries: Table, output: Table, rows: Expr) -> None:
    """Neighbours by distance and then by index. A cloud with too few points is padded with the nearest."""
    schedule = code.schedule
    lanes = schedule.real_lanes
    integers = vector("int32", lanes)
    extras = range(0, GROUP_GRANULE, lanes)
    keys = point_scratch(code)

    def select(row: Expr, key_vectors: KeyVectors) -> None:
        for first in code.range(cloud.count, GROUP_GRANULE):
            for extra, key in zip(extras, key_vectors(first), strict=True):
                code.store(keys + (first + extra) * 4, key)
        code.call(select_smallest, keys, cloud.count, output.row(code, row), output.channels)

    if cloud.element != BITS and cloud.channels <= EXACT_DISTANCE_CHANNELS:
        for row in code.range(rows):
            centre = load_point(code, queries, row)

            def by_coordinates(first: Expr, centre: list[Expr] = centre) -> list[Expr]:
                return [reinterpret(integers, d) for d in cloud.squared_distances(code, first, GROUP_GRANULE, centre)]

            select(row, by_coordinates)
        return

    element = count_element(cloud.channels) if cloud.element == BITS else "float32"
    size = ELEMENT_BYTES[element]
    width = code.let(round_up(cloud.count, LANE_GRANULE))
    memory = code.take_scratch(QUERIES * size * (LANE_GRANULE + 64), per_point=QUERIES * size)
    products = Table(memory, (width + 64) * size, element, width)
    for top in code.range(rows, QUERIES):
        height = code.let(code.expression(smaller(rows - top, QUERIES)))
        if cloud.element == BITS:
            code.call(bit_product, (queries.from_row(top),), (), cloud.panels, None, products, height, QUERIES)
        else:
            code.call(real_product, queries.from_row(top), cloud.panels, products, height)
        for row in code.range(height):

            def by_products(first: Expr, start: Pointer = products.row(code, row)) -> list[Expr]:  # noqa: B008
                loaded = [code.load(vector(element, lanes), start + (first + extra) * size) for extra in extras]
                if cloud.element == BITS:
                    return [cast("int32", count) for count in loaded]
                squares = [cloud.channel(code, first, extra, cloud.channels) for extra in extras]
                distances = [multiply_add(p, like(p, -2), square) for p, square in zip(loaded, squares, strict=True)]
                return [_ordered(code.let(reinterpret(integers, distance))) for distance in distances]

            select(top + row, by_products)


def _ordered(bits: Expr) -> Expr:
    """A float's bits as an integer with the float's order: negative ones run backwards."""
    return bits ^ ((bits >> like(bits, 31)) & like(bits, NO_POINT))


def select_smallest(code: Builder, keys: Pointer, count: Expr, output: Pointer, wanted: int) -> None:
    lanes = code.schedule.real_lanes
    integers = vector("int32", lanes)
    for extra in range(0, SCAN_POINTS, lanes):
        code.store(keys + (count + extra) * 4, filled(integers, NO_POINT))
    bound = code.register(_exclusive_bound(code, keys, count, wanted))

    # Ties can let any number of points pass, so a list that grows long is cut back to the best, which lowers the bound.
    long = 2 * wanted + SCAN_POINTS
    candidates = code.take_scratch((long + 2 * SCAN_POINTS) * 4)
    found = code.register(0)
    for first in code.range(count, SCAN_POINTS):
        limit = splat(bound.get(), lanes)
        passing = [code.load(integers, keys + (first + extra) * 4) < limit for extra in range(0, SCAN_POINTS, lanes)]
        append_true_lanes(code, passing, first, count, candidates, found)
        with code.when(found.get() > long):
            code.call(sort_candidates, keys, candidates, found.get(), long + SCAN_POINTS)
            found.set(wanted)
            bound.set(code.load("int32", keys + code.load_index(candidates, wanted - 1) * 4))
    with code.when(found.get() == 0):  # every distance was NaN
        code.store_index(candidates, 0, 0)
    code.call(sort_candidates, keys, candidates, found.get(), long + SCAN_POINTS)
    write_padded(code, candidates, found.get(), output, wanted)


def _exclusive_bound(code: Builder, keys: Pointer, count: Expr, wanted: int) -> Expr:
    """A key that at least `wanted` points lie below, if the cloud has that many."""
    lanes = code.schedule.real_lanes
    integers = vector("int32", lanes)
    groups = round_up(wanted * 3 // 2, GROUP_GRANULE)
    minima = code.take_scratch(groups * 4)
    for group in code.range(groups, GROUP_GRANULE):
        least = [code.register(filled(integers, NO_POINT)) for _ in range(0, GROUP_GRANULE, lanes)]
        for first in code.range(tirx.max(code.expression(count - group), 0), groups):
            for number, register in enumerate(least):
                register.update(tirx.Min, code.load(integers, keys + (first + group + number * lanes) * 4))
        for number, register in enumerate(least):
            code.store(minima + (group + number * lanes) * 4, register.get())

    bound = code.register(filled(integers, NO_POINT - 1))
    for group in code.range(groups, GROUP_GRANULE):
        values = [code.load(integers, minima + (group + extra) * 4) for extra in range(0, GROUP_GRANULE, lanes)]
        larger = [code.register(filled(integers, 0)) for _ in values]
        for other in code.range(groups):
            key = splat(code.load("int32", minima + other * 4), lanes)
            for register, value in zip(larger, values, strict=True):
                register.add(cast("int32", key > value))
        enough = [
            tirx.Select(register.get() <= like(value, groups - wanted), value, like(value, NO_POINT))
            for register, value in zip(larger, values, strict=True)
        ]
        bound.update(tirx.Min, fold(tirx.Min, enough))
    return code.reduce_lanes(tirx.Min, bound.get()) + 1


def sort_candidates(code: Builder, keys: Pointer, points: Pointer, count: Expr, most: int) -> None:
    """Sort points by their keys, stably: a point's rank is the number of smaller keys, and of equal keys before it."""
    lanes = code.schedule.real_lanes
    integers = vector("int32", lanes)
    span = 2 * lanes
    ranks, own_keys, unsorted = (code.take_scratch((most + span) * 4) for _ in range(3))
    for entry in code.range(count):
        point = code.load_index(points, entry)
        code.store_index(unsorted, entry, point)
        code.store(own_keys + entry * 4, code.load("int32", keys + point * 4))
    for first in code.range(count, span):
        starts = [first, first + lanes]
        values = [code.load(integers, own_keys + start * 4) for start in starts]
        positions = [code.let(lane_numbers(start, lanes)) for start in starts]
        before = [code.register(filled(integers, 0)) for _ in starts]
        for other in code.range(count):
            key = splat(code.load("int32", own_keys + other * 4), lanes)
            place = splat(cast("int32", other), lanes)
            for rank, value, position in zip(before, values, positions, strict=True):
                # Candidates lie below NO_POINT, so adding 1 to turn "less" into "at most" cannot overflow.
                rank.add(cast("int32", key < value + cast("int32", position > place)))
        for start, rank in zip(starts, before, strict=True):
            code.store(ranks + start * 4, rank.get())
    for entry in code.range(count):
        code.store_index(points, code.load_index(ranks, entry), code.load("int32", unsorted + entry * 4))
