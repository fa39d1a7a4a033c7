"""Maxima over a few neighbours, of gathered rows or of a narrow real product, and their gradients.

No value is stored for each edge. The forward pass keeps each channel's winning neighbour in a byte, the first among
equals, and the backward pass goes through the neighbours again with a mask.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.calling import pointer
from poem_kernels.geometry.columns import sum_of_squares
from poem_kernels.vectors import (
    Expr,
    cast,
    ceil_div,
    fence,
    filled,
    lanes_of,
    like,
    multiply_add,
    smaller,
    splat,
    vector,
)
from poem_models.eager.calling import spread
from poem_models.eager.sweeps import ELEMENTS

# Each block of centres has its own sum for the weights' gradient, so that it is the same for any number of threads.
_BLOCK_CENTRES = 256


def of_rows(table: Tensor, index: Tensor, own: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The maxima and winners among the rows of a table that an index (clouds, centres, neighbours) lists.

    The table is (clouds * rows, channels), in float32 or int16. Each centre's `own` row, if given, is taken away.
    """
    clouds, centres, neighbours = index.shape
    best, winners = _outputs(table.dtype, clouds * centres, table.shape[1])
    arguments = [table, index, 0 if own is None else own, best, winners, len(table) // clouds, centres]
    spread(_gather, (*ELEMENTS[table.dtype], table.shape[1], neighbours, own is not None), arguments, clouds)
    return best, winners


def to_rows(gradient: Tensor, winners: Tensor, index: Tensor, own: Tensor | None, rows: int) -> Tensor:
    clouds, centres, neighbours = index.shape
    result = torch.empty(rows, gradient.shape[1])
    arguments = [result, index, 0 if own is None else own, gradient, winners, rows // clouds, centres]
    spread(_scatter, (gradient.shape[1], neighbours, own is not None), arguments, clouds)
    return result


def offsets(xyz: Tensor, centres: Tensor, index: Tensor) -> Tensor:
    """For each edge, its neighbour's offset from its centre and that offset's squared length."""
    result = torch.empty(*index.shape, 4)
    spread(_offsets, (index.shape[2],), [xyz, centres, index, result, xyz.shape[1], index.shape[1]], len(index))
    return result


def of_products(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The maxima and winners (centres, channels) of x @ weights.T, for x of shape (centres, neighbours, inputs)."""
    best, winners = _outputs(x.dtype, len(x), len(weights))
    spread(_multiply, (len(weights), *x.shape[1:]), [x, weights.T.contiguous(), best, winners], len(x))
    return best, winners


def to_weights(gradient: Tensor, winners: Tensor, x: Tensor) -> Tensor:
    sums = torch.empty(ceil_div(len(x), _BLOCK_CENTRES), x.shape[2], gradient.shape[1])
    spread(_correlate, (gradient.shape[1], *x.shape[1:]), [x, sums, gradient, winners, len(x)], len(sums))
    return sums.sum(0).T


def _outputs(dtype: torch.dtype, rows: int, channels: int) -> tuple[Tensor, Tensor]:
    return torch.empty(rows, channels, dtype=dtype), torch.empty(rows, channels, dtype=torch.uint8)


def _strips(code: Builder, channels: int, inputs: int = 1, size: int = 4) -> Iterator[list[Expr]]:
    """A loop over groups of vectors, each by its first channel, such that a register for each input still fits."""
    lanes = code.schedule.vector_bytes // size
    for first, vectors in code.chunks(channels // lanes, max(1, min(4, code.schedule.real_lanes // inputs))):
        yield [(first + number) * lanes for number in range(vectors)]


def _contest(
    code: Builder, neighbours: int, values: Callable[[Expr], list[Expr]], winners: Expr, places: list[Expr]
) -> list[Expr]:
    """The greatest of each neighbour's values. The winners are stored."""
    first = values(0)
    lanes = lanes_of(first[0])
    counting = f"int{8 * code.schedule.vector_bytes // lanes}"
    most = [code.register(value) for value in first]
    leaders = [code.register(filled(vector(counting, lanes), 0)) for _ in first]
    for earlier in code.range(neighbours - 1):
        number = splat(cast(counting, earlier + 1), lanes)
        for value, greatest, leader in zip(values(earlier + 1), most, leaders, strict=True):
            leader.set(tirx.Select(value > greatest.get(), number, leader.get()))
            greatest.update(code.schedule.maximum, value)
    for place, leader in zip(places, leaders, strict=True):
        code.store(pointer(winners) + place, cast("uint8", leader.get()))
    return [greatest.get() for greatest in most]


def _shares(
    code: Builder, neighbours: int, places: list[Expr], gradient: Expr, winners: Expr
) -> Iterator[tuple[Expr, list[Expr]]]:
    """A loop over the neighbours, each with the gradient where it won and 0 elsewhere."""
    lanes = code.schedule.real_lanes
    whole = [code.load(code.schedule.reals, pointer(gradient) + place * 4) for place in places]
    leaders = [code.let(cast("int32", code.load(vector("uint8", lanes), pointer(winners) + at))) for at in places]
    for neighbour in code.range(neighbours):
        won = [tirx.EQ(leader, splat(cast("int32", neighbour), lanes)) for leader in leaders]
        yield neighbour, [code.let(fence(tirx.Select(w, g, like(g, 0)))) for w, g in zip(won, whole, strict=True)]


def _chosen_row(code: Builder, table: Pointer, row_bytes: int, index: Expr, position: Expr) -> Pointer:
    return table + code.load("int64", pointer(index) + position * 8) * row_bytes


def _centres(code: Builder, rows: Expr, centres: Expr, first_cloud: Expr, clouds: Expr) -> Iterator[tuple[Expr, Expr]]:
    """A loop over the centres of some clouds, each with the first row of its cloud."""
    for cloud in code.range(clouds):
        for number in code.range(centres):
            yield code.let((first_cloud + cloud) * centres + number), code.let((first_cloud + cloud) * rows)


def _gather(code: Builder, element: str, size: int, channels: int, neighbours: int, relative: bool, *rest: Any) -> None:
    table, index, own, best, winners, *extent = rest
    dtype, stride = vector(element, code.schedule.vector_bytes // size), size * channels

    def listed(entries: Expr, first: Expr, top: Expr, strip: list[Expr], entry: Expr) -> list[Expr]:
        row = _chosen_row(code, pointer(table) + top * stride, stride, entries, first + entry)
        return [code.load(dtype, row + channel * size) for channel in strip]

    for centre, top in _centres(code, *extent):
        for strip in _strips(code, channels, size=size):
            places = [centre * channels + channel for channel in strip]
            most = _contest(code, neighbours, partial(listed, index, centre * neighbours, top, strip), winners, places)
            if relative:
                most = list(map(operator.sub, most, listed(own, centre, top, strip, 0)))
            for place, value in zip(places, most, strict=True):
                code.store(pointer(best) + place * size, value)


def _scatter(code: Builder, channels: int, neighbours: int, relative: bool, *rest: Expr) -> None:
    table, index, own, gradient, winners, rows, centres, first_cloud, clouds = rest
    reals, stride = code.schedule.reals, 4 * channels
    for cloud in code.range(clouds):
        start = pointer(table) + (first_cloud + cloud) * rows * stride
        for place in code.range(rows * stride, code.schedule.vector_bytes):
            code.store(start + place, filled(reals, 0))
        for centre, _ in _centres(code, rows, centres, first_cloud + cloud, 1):
            for strip in _strips(code, channels):
                places = [centre * channels + channel for channel in strip]
                for edge, shares in _shares(code, neighbours, places, gradient, winners):
                    row = _chosen_row(code, start, stride, index, centre * neighbours + edge)
                    for channel, share in zip(strip, shares, strict=True):
                        code.store(row + channel * 4, code.load(reals, row + channel * 4) + share)
                for channel, place in zip(strip, places, strict=True) if relative else ():
                    slot = _chosen_row(code, start, stride, own, centre) + channel * 4
                    code.store(slot, code.load(reals, slot) - code.load(reals, pointer(gradient) + place * 4))


def _offsets(code: Builder, neighbours: int, xyz: Expr, centres: Expr, index: Expr, output: Expr, *rest: Expr) -> None:
    for centre, top in _centres(code, *rest):
        origin = [code.load("float32", pointer(centres) + (3 * centre + axis) * 4) for axis in range(3)]
        for number in code.range(neighbours):
            edge = centre * neighbours + number
            row = _chosen_row(code, pointer(xyz) + top * 12, 12, index, edge)
            steps = [code.let(code.load("float32", row + 4 * axis) - origin[axis]) for axis in range(3)]
            for column, value in enumerate([*steps, sum_of_squares(code, steps)]):
                code.store(pointer(output) + (4 * edge + column) * 4, value)


def _edge_inputs(code: Builder, x: Expr, edge: Expr, inputs: int) -> list[Expr]:
    numbers = (code.load("float32", pointer(x) + (edge * inputs + number) * 4) for number in range(inputs))
    return [splat(number, code.schedule.real_lanes) for number in numbers]


def _multiply(code: Builder, channels: int, neighbours: int, inputs: int, *rest: Expr) -> None:
    x, weights, best, winners, first_centre, centres = rest
    for strip in _strips(code, channels, inputs):
        columns = [
            [code.load(code.schedule.reals, pointer(weights) + (row * channels + at) * 4) for row in range(inputs)]
            for at in strip
        ]
        for number in code.range(centres):
            centre = code.let(first_centre + number)

            def values(edge: Expr, centre: Expr = centre, columns: list = columns) -> list[Expr]:
                factors = _edge_inputs(code, x, centre * neighbours + edge, inputs)
                totals = [factors[0] * column[0] for column in columns]
                for row, factor in enumerate(factors[1:], 1):
                    totals = [multiply_add(factor, c[row], total) for c, total in zip(columns, totals, strict=True)]
                return list(map(code.let, totals))

            places = [centre * channels + at for at in strip]
            for place, value in zip(places, _contest(code, neighbours, values, winners, places), strict=True):
                code.store(pointer(best) + place * 4, value)


def _correlate(code: Builder, channels: int, neighbours: int, inputs: int, *rest: Expr) -> None:
    x, sums, gradient, winners, centres, first_block, blocks = rest
    for job in code.range(blocks):
        block = code.let(first_block + job)
        for strip in _strips(code, channels, inputs):
            totals = [[code.register(filled(code.schedule.reals, 0)) for _ in range(inputs)] for _ in strip]
            for number in code.range(smaller(centres - block * _BLOCK_CENTRES, _BLOCK_CENTRES)):
                centre = code.let(block * _BLOCK_CENTRES + number)
                places = [centre * channels + at for at in strip]
                for edge, shares in _shares(code, neighbours, places, gradient, winners):
                    factors = _edge_inputs(code, x, centre * neighbours + edge, inputs)
                    for share, column in zip(shares, totals, strict=True):
                        for factor, total in zip(factors, column, strict=True):
                            total.set(multiply_add(share, factor, total.get()))
            for channel, column in zip(strip, totals, strict=True):
                for row, total in enumerate(column):
                    code.store(pointer(sums) + ((block * inputs + row) * channels + channel) * 4, total.get())
