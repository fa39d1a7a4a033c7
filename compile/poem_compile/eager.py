"""The artifact's kernels, compiled for this CPU on first use and run on NumPy arrays. Training uses them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from poem_compile import targets
from poem_compile.kernels import sampling
from poem_compile.kernels.bit_product import bit_product
from poem_compile.kernels.builder import BYTE_POINTER, CACHE_LINE, Builder, Library, Pointer
from poem_compile.kernels.columns import Columns, column_bytes_per_point, write_columns
from poem_compile.kernels.mismatches import lookup_tables
from poem_compile.kernels.nearest import nearest as nearest_kernel
from poem_compile.kernels.tables import (
    BITS,
    ELEMENT_BYTES,
    LANE_GRANULE,
    TILE_ROWS,
    Panels,
    Table,
    count_element,
    into_panels,
    row_bytes,
)
from poem_compile.kernels.vectors import Expr, cast, ceil_div, filled, like, round_up, smaller, splat, vector
from poem_compile.schedules import SCHEDULES
from poem_runtime.errors import PoemError

Reals = NDArray[np.float32]
Indices = NDArray[np.int32]


def sign_product(x: Reals, weights: Reals) -> Reals:
    """sign(x) @ sign(weights).T for x (rows, inputs) and weights (channels, inputs)."""
    channels, inputs = weights.shape
    output = np.empty((len(x), round_up(channels, 16)), np.float32)
    _run(_products, (inputs, channels), [_packed(x), _packed_panels(weights), output, len(x)])
    return output[:, :channels]


def pooled_product(x: Reals, weights: Reals) -> tuple[Reals, Indices]:
    """The largest sign product in each group of x (groups, rows, inputs), and the first row that reaches it."""
    groups, rows, inputs = x.shape
    channels, shift = len(weights), _row_bits(inputs)
    if rows > 1 << shift:
        raise PoemError(f"a pooled layer of {inputs} inputs takes at most {1 << shift} points, not {rows}")
    best = np.full((groups, round_up(channels, 64)), np.iinfo(np.int32).max, np.int32)
    _run(_winners, (inputs, channels), [_packed(x), _packed_panels(weights), best, groups, rows])
    best = best[:, :channels]
    return (inputs - 2 * (best >> shift)).astype(np.float32), best & ((1 << shift) - 1)


def farthest_points(xyz: Reals, count: int) -> Indices:
    return _search(_farthest, xyz, xyz[:, :1], count, np.int32)[:, 0]


def ball_query(xyz: Reals, centres: Reals, radius: float, count: int) -> Indices:
    return _search(_ball, xyz, centres, count, np.int32, sampling.squared_radius(radius))


def nearest(reference: Reals, queries: Reals, count: int, hamming: bool = False) -> Indices:
    return _search(_nearest, reference, queries, count, np.int32, element=BITS if hamming else "float32")


def distance_field(xyz: Reals, offsets: Reals, count: int | None = None) -> Reals:
    """The field around every point of xyz (batch, points, 3), or around the first `count` only."""
    offsets = np.asarray(offsets, np.float32)
    width, reach = round_up(len(offsets), 16), sampling.squared_reach(offsets)
    field = _search(_field, xyz, xyz[:, :count], width, np.float32, reach, constant=into_panels(offsets))
    return field[..., : len(offsets)]


def _search(
    kernel: Callable[..., None],
    cloud: Reals,
    queries: Reals,
    width: int,
    dtype: type,
    setting: float = 0,
    element: str = "float32",
    constant: NDArray | int = 0,
) -> NDArray:
    batch, count, channels = cloud.shape
    if count == 0 or queries.shape[::2] != (batch, channels):
        raise PoemError(f"cannot search clouds of shape {cloud.shape} with queries of shape {queries.shape}")
    tables = [_packed(x) if element == BITS else _with_slack(np.asarray(x, np.float32)) for x in (cloud, queries)]
    output: NDArray = np.empty((batch, queries.shape[1], width), dtype)
    arguments = [*tables, constant, output, batch, count, queries.shape[1]]
    _run(_each_cloud, (kernel, element, channels, width, setting), arguments, count)
    return output


def _each_cloud(code: Builder, kernel: Callable[..., None], element: str, channels: int, *rest: Any) -> None:
    width, setting, clouds, queries, constant, output, batch, count, rows = rest
    stride = ceil_div(channels, 8) if element == BITS else 4 * channels
    size = column_bytes_per_point(element, channels)
    columns = Columns(code.take_scratch(size * LANE_GRANULE, per_point=size), element, channels, count)
    for cloud in code.range(batch):
        source = Table(_pointer(clouds), stride, element, channels).from_row(cloud * count)
        code.call(write_columns, source, columns, 0, count)
        asked = Table(_pointer(queries), stride, element, channels).from_row(cloud * rows)
        found = Table(_pointer(output), 4 * width, "int32", width).from_row(cloud * rows)
        kernel(code, columns, asked, found, rows, setting, _pointer(constant))


def _farthest(code: Builder, cloud: Columns, _queries: Table, output: Table, *_: Any) -> None:
    code.call(sampling.farthest_points, cloud, output.start, output.channels)


def _ball(code: Builder, cloud: Columns, queries: Table, output: Table, rows: Expr, limit: float, _: Pointer) -> None:
    code.call(sampling.ball_query, cloud, queries, limit, output, rows)


def _nearest(code: Builder, cloud: Columns, queries: Table, output: Table, rows: Expr, *_: Any) -> None:
    code.call(nearest_kernel, cloud, queries, output, rows)


def _field(code: Builder, cloud: Columns, points: Table, output: Table, rows: Expr, reach: float, at: Pointer) -> None:
    code.call(sampling.distance_field, cloud, points, Panels.of(at, cloud.channels), reach, output, rows)


def _count_tile(code: Builder, inputs: int, channels: int, bits: Expr, weights: Expr, top: Expr, rows: Expr) -> Table:
    element, length = count_element(inputs), ceil_div(inputs, 8)
    stride = row_bytes(element, channels)
    counts = Table(code.take_scratch(stride * TILE_ROWS), stride, element, channels)
    source = Table(_pointer(bits), length, BITS, inputs).from_row(top)
    code.call(bit_product, (source,), (), Panels.of(_pointer(weights), length), None, counts, rows, TILE_ROWS)
    return counts


def _wide_counts(code: Builder, counts: Table, row: Expr, channel: Expr) -> Expr:
    start = counts.row(code, row) + channel * ELEMENT_BYTES[counts.element]
    return cast("int32", code.load(vector(counts.element, code.schedule.real_lanes), start))


def _products(code: Builder, inputs: int, channels: int, bits: Expr, weights: Expr, output: Expr, rows: Expr) -> None:
    for top in code.range(rows, TILE_ROWS):
        height = code.let(smaller(rows - top, TILE_ROWS))
        counts = _count_tile(code, inputs, channels, bits, weights, top, height)
        for row in code.range(height):
            for channel in code.range(channels, code.schedule.real_lanes):
                count = _wide_counts(code, counts, row, channel)
                target = _pointer(output) + ((top + row) * round_up(channels, 16) + channel) * 4
                code.store(target, cast("float32", like(count, inputs) - count - count))


def _row_bits(inputs: int) -> int:
    return 31 - inputs.bit_length()


def _winners(code: Builder, inputs: int, channels: int, *rest: Expr) -> None:
    """With the count above the row's number in one integer, the minimum holds both the pool and its winner."""
    bits, weights, output, groups, rows = rest
    lanes = code.schedule.real_lanes
    integers = vector("int32", lanes)
    for top in code.range(groups * rows, TILE_ROWS):
        height = code.let(smaller(groups * rows - top, TILE_ROWS))
        counts = _count_tile(code, inputs, channels, bits, weights, top, height)
        done = code.register(0)
        with code.repeat_while(done.live() < height):
            start = done.get()
            group = code.let(tirx.truncdiv(top + start, rows))
            place = code.let(top + start - group * rows)
            length = code.let(smaller(rows - place, height - start))
            for first, vectors in code.chunks(ceil_div(channels, lanes), 8):
                columns = [(first + number) * lanes for number in range(vectors)]
                slots = [_pointer(output) + (group * round_up(channels, 64) + column) * 4 for column in columns]
                least = [code.register(code.load(integers, slot)) for slot in slots]
                for row in code.range(length):
                    number = splat(cast("int32", place + row), lanes)
                    for register, column in zip(least, columns, strict=True):
                        count = _wide_counts(code, counts, start + row, column)
                        register.update(tirx.Min, (count << filled(integers, _row_bits(inputs))) | number)
                for slot, register in zip(slots, least, strict=True):
                    code.store(slot, register.get())
            done.add(length)


def _pointer(address: Expr) -> Pointer:
    return Pointer(tirx.reinterpret(BYTE_POINTER, cast("uint64", address)))


def _with_slack(array: NDArray) -> NDArray:
    """Kernels read whole vectors, so some memory must follow the last row."""
    return np.concatenate([array.reshape(-1), np.zeros(CACHE_LINE, array.dtype)])


def _packed(x: Reals) -> NDArray[np.uint8]:
    return _with_slack(np.packbits(x > 0, axis=-1, bitorder="little"))


def _packed_panels(weights: Reals) -> NDArray[np.uint8]:
    return into_panels(np.packbits(weights > 0, axis=-1, bitorder="little"))


def _run(body: Callable[..., None], settings: tuple, arguments: list[Any], points: int = 0) -> None:
    function, constants, needed = _compiled(body, settings, len(arguments))
    capacity = round_up(points, CACHE_LINE)
    scratch = np.empty(needed.fixed + needed.per_point * capacity + CACHE_LINE, np.uint8)
    numbers = [item.ctypes.data if isinstance(item, np.ndarray) else int(item) for item in arguments]
    function(constants.ctypes.data, round_up(scratch.ctypes.data, CACHE_LINE), capacity, *numbers)


@cache
def _compiled(body: Callable[..., None], settings: tuple, count: int) -> tuple[Any, NDArray[np.uint8], Any]:
    """`body` behind TVM's calling convention: 16 bytes an argument, with an integer's value in the second half."""
    machine = targets.find("host").machines[-1]
    code = Builder(Library(SCHEDULES[machine.schedule], "eager", 64))
    _, packed, _, _ = (
        code.pointer_parameter(),
        code.pointer_parameter(),
        code.parameter("int32"),
        code.pointer_parameter(),
    )
    constants, scratch, code.capacity, *numbers = (code.load("int64", packed + 16 * n + 8) for n in range(count + 3))
    code.constants, code.scratch = _pointer(constants), _pointer(scratch)
    body(code, *settings, *numbers)
    code.finish("__tvm_ffi_run")
    module = code.library.compile(mcpu=machine.cpu, mattr=list(machine.features))
    return module["run"], np.frombuffer(lookup_tables(), np.uint8), code.scratch_needed
