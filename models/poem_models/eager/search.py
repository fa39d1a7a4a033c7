"""Sampling and neighbour searches, on NumPy arrays (batch, points, channels)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poem_kernels.builder import CACHE_LINE, Builder, Pointer
from poem_kernels.calling import pointer, run
from poem_kernels.geometry import few_nearest, sampling
from poem_kernels.geometry.columns import Columns, column_bytes_per_point, write_columns
from poem_kernels.geometry.nearest import nearest as nearest_kernel
from poem_kernels.layouts import BITS, LANE_GRANULE, Panels, Table, into_panels
from poem_kernels.vectors import Expr, ceil_div, round_up
from poem_runtime.errors import PoemError

Reals = NDArray[np.float32]
Indices = NDArray[np.int32]


def farthest_points(xyz: Reals, count: int) -> Indices:
    return _search(_farthest, xyz, xyz[:, :1], count, np.int32, sampling.sampler_for(xyz.shape[1]))[:, 0]


def ball_query(xyz: Reals, centres: Reals, radius: float, count: int) -> Indices:
    return _search(_ball, xyz, centres, count, np.int32, sampling.squared_radius(radius))


def nearest(reference: Reals, queries: Reals, count: int, hamming: bool = False) -> Indices:
    element = BITS if hamming else "float32"
    few = few_nearest.suits(element, reference.shape[2], reference.shape[1], count)
    return _search(
        _nearest, reference, queries, count, np.int32, few_nearest.few_nearest if few else nearest_kernel, element
    )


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
    setting: Any = 0,
    element: str = "float32",
    constant: NDArray | int = 0,
) -> NDArray:
    batch, count, channels = cloud.shape
    if count == 0 or queries.shape[::2] != (batch, channels):
        raise PoemError(f"cannot search clouds of shape {cloud.shape} with queries of shape {queries.shape}")
    tables = [_packed(x) if element == BITS else _with_slack(np.asarray(x, np.float32)) for x in (cloud, queries)]
    output: NDArray = np.empty((batch, queries.shape[1], width), dtype)
    arguments = [*tables, constant, output, batch, count, queries.shape[1]]
    run(_each_cloud, (kernel, element, channels, width, setting), arguments, count)
    return output


def _each_cloud(code: Builder, kernel: Callable[..., None], element: str, channels: int, *rest: Any) -> None:
    width, setting, clouds, queries, constant, output, batch, count, rows = rest
    stride = ceil_div(channels, 8) if element == BITS else 4 * channels
    size = column_bytes_per_point(element, channels)
    columns = Columns(code.take_scratch(size * LANE_GRANULE, per_point=size), element, channels, count)
    for cloud in code.range(batch):
        source = Table(pointer(clouds), stride, element, channels).from_row(cloud * count)
        code.call(write_columns, source, columns, 0, count)
        asked = Table(pointer(queries), stride, element, channels).from_row(cloud * rows)
        found = Table(pointer(output), 4 * width, "int32", width).from_row(cloud * rows)
        kernel(code, columns, asked, found, rows, setting, pointer(constant))


def _farthest(code: Builder, cloud: Columns, _queries: Table, output: Table, _rows: Expr, kernel: Any, *_: Any) -> None:
    code.call(kernel, cloud, output.start, output.channels)


def _ball(code: Builder, cloud: Columns, queries: Table, output: Table, rows: Expr, limit: float, _: Pointer) -> None:
    code.call(sampling.ball_query, cloud, queries, limit, output, rows)


def _nearest(code: Builder, cloud: Columns, queries: Table, output: Table, rows: Expr, kernel: Any, *_: Any) -> None:
    code.call(kernel, cloud, queries, output, rows)


def _field(code: Builder, cloud: Columns, points: Table, output: Table, rows: Expr, reach: float, at: Pointer) -> None:
    code.call(sampling.distance_field, cloud, points, Panels.of(at, cloud.channels), reach, output, rows)


def _with_slack(array: NDArray) -> NDArray:
    """Kernels read whole vectors, so some memory must follow the last row."""
    return np.concatenate([array.reshape(-1), np.zeros(CACHE_LINE, array.dtype)])


def _packed(x: Reals) -> NDArray[np.uint8]:
    return _with_slack(np.packbits(x > 0, axis=-1, bitorder="little"))
