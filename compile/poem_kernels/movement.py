"""Kernels that only move data."""

from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.layouts import Panels, Table
from poem_kernels.vectors import Expr, cast, filled, floor_div, lane_numbers, like, smaller, splat, vector


class EdgeLists(NamedTuple):
    """int32 lists that describe a run of edges."""

    neighbours: Pointer  # the row at each edge's far end
    centres: Pointer  # its centre's row within the tile
    slots: Pointer  # its row in the whole (centres x neighbours) tensor
    starts: Pointer  # each centre's first edge, and then the number of edges


def exact_vectors(code: Builder, count: int) -> Iterator[tuple[Expr, int]]:
    """(start, lanes) of vectors that cover `count` 32-bit entries and no more: a short last one steps back."""
    lanes = min(code.schedule.real_lanes, 1 << (count.bit_length() - 1))
    for start, length in code.chunks(count, lanes):
        yield start + length - lanes, lanes


def concatenate(code: Builder, parts: tuple[Table, ...], output: Table, rows: Expr, padded: bool) -> None:
    """Copy real channels, reading and writing nothing else but the spare lanes of a `padded` output."""
    for row in code.range(rows):
        target = output.row(code, row)
        if padded:
            clear_spare_lanes(code, target, output.channels)
        for part in parts:
            start = part.row(code, row)
            for channel, lanes in exact_vectors(code, part.channels):
                code.store(target + channel * 4, code.load(vector("float32", lanes), start + channel * 4))
            target += part.channels * 4


def take_channels(code: Builder, source: Table, channels: Pointer, output: Table, rows: Expr) -> None:
    for row in code.range(rows):
        start, target = source.row(code, row), output.row(code, row)
        clear_spare_lanes(code, target, output.channels)
        for channel in code.range(output.channels):
            code.store(target + channel * 4, code.load("float32", start + code.load_index(channels, channel) * 4))


def transpose_bytes(code: Builder, source: Table, rows: Expr, target: Panels, lanes: int) -> None:
    """Write rows of bits as at least `lanes` lanes, filled up with the last row."""
    for lane in code.range(lanes, 16):
        for first, length in code.chunks(source.channels // 8, 16):
            square = [code.load("uint8x16", source.row(code, smaller(lane + n, rows - 1)) + first) for n in range(16)]
            for byte, line in enumerate(code.transposed(square)[:length]):
                code.store(target.at(lane) + (first + byte) * target.input_stride, line)


def list_edges(
    code: Builder, index: Table, skip_padding: bool, lists: EdgeLists, first: Expr, centres: Expr, tile_first: Expr
) -> None:
    """List the edges of some centres of a tile. A ball's padding is the run of repeats of its first neighbour."""
    lanes = code.schedule.real_lanes
    integers = vector("int32", lanes)
    edges = code.register(0)
    for centre in code.range(centres):
        start, position = index.row(code, first + centre), edges.get()
        code.store_index(lists.starts, centre, position)
        leader = splat(code.load("int32", start), lanes)
        others = code.register(filled(integers, 0))
        for place, length in code.chunks(index.channels, lanes):
            neighbours, offset = code.load(integers, start + place * 4), (position + place) * 4
            code.store(lists.neighbours + offset, neighbours)
            code.store(lists.centres + offset, splat(cast("int32", first + centre), lanes))
            code.store(
                lists.slots + offset, lane_numbers((tile_first + first + centre) * index.channels + place, lanes)
            )
            counted = tirx.And(tirx.NE(neighbours, leader), lane_numbers(0, lanes) < like(leader, length))
            others.add(cast("int32", counted))
        edges.add(cast(code.index, code.reduce_lanes(tirx.Add, others.get())) + 1 if skip_padding else index.channels)
    code.store_index(lists.starts, centres, edges.get())


def clear_spare_lanes(code: Builder, row: Pointer, channels: int) -> None:
    """No result depends on spare lanes, but old bytes there may read as denormals, which are slow."""
    if channels % code.schedule.real_lanes:
        code.store(
            row + floor_div(channels * 4, code.schedule.vector_bytes) * code.schedule.vector_bytes,
            filled(code.schedule.reals, 0),
        )
