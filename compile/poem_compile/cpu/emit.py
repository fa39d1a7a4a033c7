"""Writing each stage's function: its loops over slices, tiles and edges, and the kernel calls inside them."""

from collections.abc import Hashable
from dataclasses import replace
from itertools import count

import onnx_ir as ir
from tvm import tirx

from poem_compile.cpu.calls import KERNELS
from poem_compile.cpu.memory import MOST_SLICES, Placement
from poem_compile.cpu.operators import distinct_before
from poem_compile.cpu.plan import Plan
from poem_compile.cpu.site import Call, Site
from poem_compile.cpu.stages import EdgeLoop, Stage, is_edges
from poem_compile.ir.types import CLOUD
from poem_kernels.builder import Builder, Library, Pointer
from poem_kernels.layouts import ROW_GRANULE
from poem_kernels.movement import EdgeLists, list_edges
from poem_kernels.vectors import Expr, cast, ceil_div, filled, round_up, smaller
from poem_kernels.voxels.grid import Grid
from poem_runtime.format.records import Arena


class StageWriter:
    """Writes one stage, with the signature that `poem_compile.cpu.program` describes.

    A thread's memory lies after that of the threads before it, and its size is known only when every schedule's
    kernels have been written. So the stage takes the arena's figures last, through `finish`.
    """

    def __init__(self, plan: Plan, number: int, library: Library, probe_symbol: str) -> None:
        self._plan, self._stage, self._probe_symbol = plan, plan.stages[number], probe_symbol
        self._symbol = f"{library.prefix}_stage_{number}"
        self._kernel_numbers = count(sum(len(stage.nodes) for stage in plan.stages[:number]))
        code = self._code = Builder(library)
        code.constants, points, output, arena, private, self._probe = (code.pointer_parameter() for _ in range(6))
        total, category, self._part, self._parts, room = (cast(code.index, code.parameter("int32")) for _ in range(5))
        self._tiled_points = code.let(round_up(total, plan.tiling.rows))
        code.capacity = self._tiled_points + plan.most_centres
        code.scratch = private + plan.tile_bytes
        grids: dict[str, Grid] = {}
        shared = self._shared(arena, plan.shared, self._tiled_points, code.let(round_up(room, plan.tiling.rows)), grids)
        tiles = _buffers(private, plan.private[number], self._tiled_points)
        self._call = Call(code, plan.constants, points, output, total, category, shared, tiles, self._slices_of, grids)
        self._write_loops()
        code.finish(f"{self._symbol}_body")
        plan.scratch |= code.scratch_needed

    def finish(self, arena: Arena) -> str:
        code = Builder(self._code.library)
        constants, points, output, memory = (code.pointer_parameter() for _ in range(4))
        numbers = [code.parameter("int32") for _ in range(4)]
        probe, room = code.pointer_parameter(), code.parameter("int32")
        tiles, part = ceil_div(cast(code.index, room), arena.tile), cast(code.index, numbers[2])
        private = (
            memory
            + arena.shared
            + tiles * arena.shared_per_tile
            + part * (tiles * arena.private_per_tile + arena.private)
        )
        code.call_symbol(f"{self._symbol}_body", constants, points, output, memory, private, probe, *numbers, room)
        code.finish(self._symbol)
        return self._symbol

    def _shared(
        self, start: Pointer, placement: Placement, rows: Expr, room: Expr, grids: dict[str, Grid]
    ) -> dict[Hashable, Pointer]:
        """The buffers, and the grids among them. Before a region's cells are counted, its addresses are not used."""
        found = _buffers(start, placement, room)
        grids |= {name: Grid.at(found[index], rows) for name, index in self._plan.grids.items() if index in found}
        for name, region in placement.regions.items():
            cells = self._code.let(round_up(grids[name].count(self._code), self._plan.tiling.rows))
            found |= self._shared(found[name], region, cells, cells, grids)
        return found

    def _slicing(self, stage: Stage) -> tuple[Expr, Expr, Expr]:
        """A stage's rows in all, the rows in a slice, and the number of slices.

        A sum depends on where it is cut, so a stage that sums is cut the same way for every thread count.
        """
        code = self._code
        total = code.expression(self._call.row_count(stage.rows[0]))
        if stage.sums:
            size = round_up(ceil_div(total, MOST_SLICES), stage.tile_rows)
        else:
            size = round_up(ceil_div(total, smaller(self._parts, MOST_SLICES)), ROW_GRANULE)
        size = code.let(size)
        return total, size, code.let(ceil_div(total, size))

    def _slices_of(self, partial: ir.Value) -> tuple[Expr, Expr]:
        total, _, slices = self._slicing(
            next(stage for stage in self._plan.stages if partial.producer() in stage.steps)
        )
        return slices, total

    def _write_loops(self) -> None:
        code = self._code
        if self._stage.rows == CLOUD:
            self._write_tile(Site(self._call, 0, 0, 0, 0, 1, 1))
            return
        total, size, slices = self._slicing(self._stage)
        first_slice, end_slice = (code.let(tirx.truncdiv(slices * (self._part + n), self._parts)) for n in range(2))
        tile = self._stage.tile_rows
        for step in code.range(end_slice - first_slice):
            number = code.let(first_slice + step)
            length = code.let(smaller(total - number * size, size))
            for earlier in code.range(length, tile):
                first, rows = code.let(number * size + earlier), code.let(smaller(length - earlier, tile))
                self._write_tile(Site(self._call, number, earlier, length - earlier - rows, first, rows, tile))

    def _write_tile(self, site: Site) -> None:
        for step in self._stage.steps:
            if isinstance(step, EdgeLoop):
                self._write_edge_loop(site, step)
            else:
                self._write_kernel(site, step)

    def _write_edge_loop(self, site: Site, loop: EdgeLoop) -> None:
        code, trip = self._code, loop.centres_per_trip
        lists = {
            index: EdgeLists(*(self._call.private[loop, number] + item * loop.list_bytes for item in range(4)))
            for number, index in enumerate(loop.indices)
        }
        for first in code.range(site.rows, trip):
            centres = code.let(smaller(site.rows - first, trip))
            for index, edges in lists.items():
                code.call(list_edges, site.tile(index), loop.skips_padding, edges, first, centres, site.first)
            rows = code.load_index(lists[loop.indices[0]].starts, centres)
            most = loop.edges_per_trip
            run = replace(site, rows=rows, most_rows=most, loop=loop, lists=lists, first_centre=first, centres=centres)
            for node in loop.nodes:
                distinct = distinct_before(node)
                self._write_kernel(run.among_new_rows(distinct) if distinct else run, node)

    def _write_kernel(self, site: Site, node: ir.Node) -> None:
        code, value = self._code, node.outputs[0]
        output = site.output(value)
        KERNELS[node.op_type].write(site, node, output)
        numbers = [cast("int32", number) for number in (next(self._kernel_numbers), site.first, site.rows)]
        slots = (
            site.edges.slots if is_edges(value) else Pointer(tirx.reinterpret(self._probe.base.ty, filled("uint64", 0)))
        )
        with code.when(tirx.Not(tirx.isnullptr(self._probe.base))):
            code.call_symbol(self._probe_symbol, self._probe, numbers[0], output.start, *numbers[1:], slots)


def _buffers(start: Pointer, placement: Placement, rows: Expr) -> dict[Hashable, Pointer]:
    return {key: start + (rows * at.per_point + at.fixed) for key, at in placement.offsets.items()}
