"""The canonical frames of `poem_runtime.frames`, which these kernels match to rounding."""

from collections.abc import Iterable, Iterator
from itertools import product

from tvm import tirx

from poem_kernels.builder import Builder
from poem_kernels.pipeline.arrays import Array, double, magnitude, or_one, root
from poem_kernels.pipeline.call import Call
from poem_kernels.pipeline.normalising import Centred
from poem_kernels.pipeline.slabs import Slabs
from poem_kernels.vectors import Expr, fold
from poem_runtime.frames import SAMPLES

JACOBI_SWEEPS = 12  # each squares the error, so this is twice what doubles need

Matrix = list[list[Expr]]


class Field:
    """The distance to the cloud from each of the frame's places."""

    def __init__(self, call: Call) -> None:
        code = self.code = call.code
        count = code.expression(call.plan.steps.points)
        self.places, self.distances = call.tables["places"], Array.take(code, "float64", SAMPLES)
        xyz, centred = call.take_columns(3), Centred(call)
        for slot in code.range(count):
            for axis in range(3):
                xyz[axis][slot] = call.inputs[slot * call.plan.width + axis]
        centred.measure(xyz, count)
        radius, slabs = code.let(root(or_one(centred.squared_radius.get()))), Slabs(call, centred.xyz, count)
        for number in code.range(SAMPLES):
            _, square = slabs.nearest([self.places[number * 3 + axis] * radius for axis in range(3)])
            self.distances[number] = tirx.Div(root(square), radius)

    def __iter__(self) -> Iterator[tuple[list[Expr], Expr]]:
        for number in self.code.range(SAMPLES):
            yield [self.places[number * 3 + axis] for axis in range(3)], self.distances[number]


def turn_to_frame(call: Call) -> None:
    code, steps = call.code, call.plan.steps
    axes = (_svd_frame if steps.frame == "svd" else _moment_frame)(code, Field(call))
    for slot in code.range(steps.points):
        for first in (0, *steps.columns("normals")[:1]):
            values = call.inputs + (slot * call.plan.width + first)
            before = [double(values[axis]) for axis in range(3)]
            for axis in range(3):
                values[axis] = _dot(before, [row[axis] for row in axes])


def _svd_frame(code: Builder, field: Field) -> Matrix:
    gram = _zeros(code, 16)
    for place, distance in field:
        for cell, (a, b) in enumerate(product([*place, distance], repeat=2)):
            gram[cell] += a * b
    vectors = _eigenvectors(code, gram, 4)
    # The vector that lies most along the distance is dropped. The others go by falling eigenvalue.
    dropped = code.register(3)
    for number in (2, 1, 0):
        with code.when(magnitude(vectors[number * 4 + 3]) > magnitude(vectors[dropped.get() * 4 + 3])):
            dropped.set(number)
    kept = []
    for number in (3, 2, 1):
        vector = vectors + tirx.Select(dropped.get() < number, *map(code.expression, (number, number - 1))) * 4
        kept.append([code.let(vector[row] * _sign(vector[3])) for row in range(4)])
    *spatial, last = zip(*kept, strict=True)
    # With M the first three rows and v the last, M'M = I - vv' and 1 - |v|^2 = c^2, where c is the dropped vector's
    # last entry. So the orthogonal matrix nearest M, M (M'M)^(-1/2), is M + (Mv)v' / (c (1 + c)).
    c = magnitude(vectors[dropped.get() * 4 + 3])
    pulls = [code.let(tirx.Div(_dot(row, last), c * (double(1) + c))) for row in spatial]
    return [[code.let(row[at] + pull * last[at]) for at in range(3)] for row, pull in zip(spatial, pulls, strict=True)]


def _moment_frame(code: Builder, field: Field) -> Matrix:
    total, second, third = code.register(double(0)), _zeros(code, 9), _zeros(code, 3)
    for _, distance in field:
        total.add(distance)
    mean = code.let(tirx.Div(total.get(), double(SAMPLES)))
    for place, distance in field:
        for cell, (a, b) in enumerate(product(place, repeat=2)):
            second[cell] += a * b * (distance - mean)
    vectors = _eigenvectors(code, second, 3)
    for place, distance in field:
        for number in range(3):
            along = code.let(_dot(place, [vectors[number * 3 + row] for row in range(3)]))
            third[number] += (distance - mean) * along * along * along
    return [[code.let(vectors[number * 3 + row] * _sign(third[number])) for number in range(3)] for row in range(3)]


def _eigenvectors(code: Builder, matrix: Array, size: int) -> Array:
    """Of a symmetric matrix, by Jacobi's rotations: one after another, by rising eigenvalue."""
    vectors = _zeros(code, size * size)
    for at in range(size):
        vectors[at * (size + 1)] = 1
    for _ in code.range(JACOBI_SWEEPS):
        for q in code.range(size):
            for p in code.range(q):
                with code.when(magnitude(matrix[p * size + q]) > double(1e-100)):
                    _rotate(code, matrix, vectors, size, p, q)
    ordered = _zeros(code, size * size)
    for number in code.range(size):
        value, rank = matrix[number * (size + 1)], code.register(0)
        for other in code.range(size):
            rival = matrix[other * (size + 1)]
            with code.when(tirx.Or(rival < value, tirx.And(rival <= value, other < number))):
                rank.add(1)
        for row in range(size):
            ordered[rank.get() * size + row] = vectors[number * size + row]
    return ordered


def _rotate(code: Builder, matrix: Array, vectors: Array, size: int, p: Expr, q: Expr) -> None:
    """Turn in the plane of axes p and q, by the angle that clears their shared entry."""
    one = double(1)
    ratio = code.let(tirx.Div(matrix[q * (size + 1)] - matrix[p * (size + 1)], matrix[p * size + q] * double(2)))
    tangent = code.let(tirx.Div(_sign(ratio), magnitude(ratio) + root(ratio * ratio + one)))
    cosine = code.let(tirx.Div(one, root(tangent * tangent + one)))
    for array, between_axes, along_axis in ((matrix, 1, size), (matrix, size, 1), (vectors, size, 1)):
        for at in code.range(size):
            first, second = array + (p * between_axes + at * along_axis), array + (q * between_axes + at * along_axis)
            a, b = first[0], second[0]
            first[0], second[0] = cosine * (a - tangent * b), cosine * (tangent * a + b)


def _zeros(code: Builder, count: int) -> Array:
    array = Array.take(code, "float64", count)
    for at in code.range(count):
        array[at] = 0
    return array


def _dot(a: Iterable[Expr], b: Iterable[Expr]) -> Expr:
    return fold(tirx.Add, [x * y for x, y in zip(a, b, strict=True)])


def _sign(value: Expr) -> Expr:
    return tirx.Select(value < double(0), double(-1), double(1))
