"""Placing every buffer in the arena ahead of time. Buffers that are never alive together share memory."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from poem_compile.cpu.operators import SLICES, Columns, keeper_of
from poem_compile.cpu.stages import EdgeLoop, Stage, is_edges, reads
from poem_compile.ir.graph import (
    channels_of,
    rows_of,
)
from poem_compile.ir.operators import Cells
from poem_compile.ir.rewriting import made_by
from poem_compile.ir.types import CLOUD, INDEX
from poem_kernels.builder import CACHE_LINE, Size
from poem_kernels.geometry.columns import column_bytes_per_point
from poem_kernels.layouts import BITS, LANE_GRANULE, row_bytes
from poem_kernels.schedules.tiling import ROW_GRANULE, Tiling
from poem_kernels.vectors import round_up
from poem_kernels.voxels.grid import GRID_SIZE

# Rows are cut into at most this many slices, which is also the most threads that one cloud can use.
MOST_SLICES = 16

# The sizes of the arrays that a node's kernel carries from tile to tile, given the edge loop that it is in, if any.
StateSizes = Callable[[ir.Node, EdgeLoop | None, Tiling], list[int]]

ELEMENTS = {
    ir.DataType.FLOAT: "float32",
    ir.DataType.INT32: "int32",
    ir.DataType.UINT8: "uint8",
    ir.DataType.UINT16: "uint16",
    ir.DataType.BOOL: BITS,
}


@dataclass(frozen=True)
class Buffer:
    size: Size
    first: int  # the first and last step, or stage, during which it is alive
    last: int


@dataclass(frozen=True)
class Placement:
    offsets: dict[Hashable, Size]
    total: Size
    # By the name of a grid over the points: the tables of its cells and of coarser ones, sized by its count of cells.
    # They lie together in the buffer of that name, so that they fill and share caches as if that count were known.
    regions: dict[str, "Placement"] = field(default_factory=dict)


def element_of(value: ir.Value) -> str:
    assert value.dtype is not None
    return ELEMENTS[value.dtype]


def width_of(value: ir.Value) -> int:
    """Entries in a row of memory. An index holds all of a centre's neighbours in one."""
    return int(rows_of(value)[1]) if value.dtype == INDEX and len(rows_of(value)) == 2 else channels_of(value)


def stride_of(value: ir.Value) -> int:
    return 4 * width_of(value) if value.dtype == INDEX else row_bytes(element_of(value), channels_of(value))


def place_shared(stages: list[Stage], stored: set[ir.Value], tiling: Tiling) -> Placement:
    """The values that pass from stage to stage."""
    uses: dict[ir.Value, list[int]] = {}
    for number, stage in enumerate(stages):
        for value in (value for node in stage.nodes for value in _touched(node) if value in stored):
            uses.setdefault(value, []).append(number)
    for value in (value for value in uses if made_by(value, "Cells")):
        uses[value].append(len(stages))  # it holds the number of its cells
    finest: dict[int | str, str] = {}
    for node in (node for stage in stages for node in stage.nodes if node.op_type == "Cells"):
        finest[Cells.of(node).cells] = finest.get(rows_of(node.outputs[0])[0], Cells.of(node).cells)
    buffers: dict[str | None, dict[Hashable, Buffer]] = {}
    for value, at in uses.items():
        buffers.setdefault(finest.get(rows_of(value)[0]), {})[value] = Buffer(_whole_size(value), min(at), max(at))
    regions = {name: place(inside, tiling.rows) for name, inside in buffers.items() if name}
    whole = {name: Buffer(region.total, 0, len(stages)) for name, region in regions.items()}
    return replace(place(buffers.get(None, {}) | whole, tiling.rows), regions=regions)


def place_private(stage: Stage, stored: set[ir.Value], state_sizes: StateSizes) -> Placement:
    """One thread's tiles in a stage. Keys are values, (loop, value) for edges, and (loop or node, number) for lists."""
    buffers: dict[Hashable, Buffer] = {}

    def use(key: Hashable, size: int, first: int, last: int) -> None:
        buffers[key] = Buffer(Size(size), buffers[key].first if key in buffers else first, last)

    tile = 1 if stage.rows == CLOUD else stage.tiling.rows
    time = 0
    for step in stage.steps:
        nodes = step.nodes if isinstance(step, EdgeLoop) else [step]
        # An edge loop runs many times for a tile, so what it shares with the tile lives as long as it does.
        span = time, time + len(nodes) - 1
        if isinstance(step, EdgeLoop):
            for number in range(len(step.indices)):
                use((step, number), 4 * step.list_bytes, *span)
        for node in nodes:
            for value in _touched(node):
                if made_by(value, "Store") or keeper_of(value):
                    continue
                if isinstance(step, EdgeLoop) and is_edges(value):
                    use((step, value), stride_of(value) * step.edges_per_trip, time, time)
                elif value not in stored:
                    use(value, stride_of(value) * tile, *span)
            for number, size in enumerate(
                state_sizes(node, step if isinstance(step, EdgeLoop) else None, stage.tiling)
            ):
                use((node, number), size, 0, len(stage.nodes))
            time += 1
    return place(buffers, stage.tiling.rows)


def place(buffers: dict[Hashable, Buffer], tile_rows: int) -> Placement:
    """Largest first, each at the lowest offset that is free for its lifetime at every point count."""

    def below(a: Size, b: Size) -> bool:
        """Whether a <= b for one tile of points and for every larger cloud."""
        return a.per_point <= b.per_point and a.fixed + a.per_point * tile_rows <= b.fixed + b.per_point * tile_rows

    spans: dict[Hashable, tuple[Size, Size]] = {}
    total = Size()
    for key, buffer in sorted(buffers.items(), key=lambda item: (-item[1].size.per_point, -item[1].size.fixed)):
        # An even number of bytes for each point makes whole cache lines for each tile.
        size = Size(round_up(buffer.size.fixed, CACHE_LINE), round_up(buffer.size.per_point, 2))
        alive = [
            at
            for other, at in spans.items()
            if buffers[other].first <= buffer.last and buffer.first <= buffers[other].last
        ]
        above_all = Size()
        for _, end in alive:
            above_all |= end
        choices = sorted({Size(), above_all, *(end for _, end in alive)}, key=lambda at: (at.per_point, at.fixed))
        start = next(at for at in choices if all(below(at + size, low) or below(high, at) for low, high in alive))
        spans[key] = start, start + size
        total |= start + size
    return Placement({key: start for key, (start, _) in spans.items()}, total)


def _touched(node: ir.Node) -> list[ir.Value]:
    return [*(value for value, _ in reads(node)), node.outputs[0]]


def _whole_size(value: ir.Value) -> Size:
    rows, spare, stride = rows_of(value)[0], 0, stride_of(value)
    if columns := made_by(value, "Columns"):
        rows = Columns.of(columns).among or rows
        spare, stride = LANE_GRANULE, column_bytes_per_point(element_of(value), channels_of(value))
    if made_by(value, "Cells"):
        return GRID_SIZE
    if isinstance(rows, str) and (rows,) != SLICES:  # there may be a cell for each point
        return Size(spare * stride, stride)
    count = MOST_SLICES if (rows,) == SLICES else 1 if (rows,) == CLOUD else round_up(int(rows), ROW_GRANULE)
    return Size((count + spare) * stride)
