"""What the code of all of a program's schedules has in common."""

import onnx_ir as ir

from poem_compile.cpu.calls import KERNELS
from poem_compile.cpu.constants import Constants
from poem_compile.cpu.memory import place_private, place_shared
from poem_compile.cpu.stages import EdgeLoop, cut_into_stages
from poem_compile.ir.operators import Cells
from poem_kernels.builder import CACHE_LINE, Size
from poem_kernels.schedules.tiling import Tiling
from poem_kernels.vectors import round_up
from poem_runtime.format.records import Arena


class Plan:
    """The arena holds the shared buffers, and then for each thread its tiles followed by its kernels' scratch."""

    def __init__(self, graph: ir.Graph, tiling: Tiling) -> None:
        self.tiling = tiling
        self.stages, stored = cut_into_stages(graph, tiling, lambda node: KERNELS[node.op_type].is_cheap(node))
        self.grids = {Cells.of(node).cells: node.outputs[0] for node in graph if node.op_type == "Cells"}
        self.shared = place_shared(self.stages, stored, tiling)
        self.private = [place_private(stage, stored, _state_sizes) for stage in self.stages]
        self.tile_bytes = max(placement.total.fixed for placement in self.private)
        # A search may run over centres, and they can outnumber the points, so its scratch has room for both.
        centres = [stage.rows[0] for stage in self.stages if isinstance(stage.rows[0], int)]
        self.most_centres = round_up(max(centres, default=0), tiling.rows)
        self.constants = Constants()
        self.scratch = Size()  # the most that any kernel written so far needs

    @property
    def arena(self) -> Arena:
        shared, per_point = self.shared.total, round_up(self.scratch.per_point, 2)
        # Kernels may read a vector past the end of a buffer.
        private = self.tile_bytes + self.scratch.fixed + per_point * self.most_centres + CACHE_LINE
        tile = self.tiling.rows
        return Arena(tile, shared.fixed, shared.per_point * tile, private, per_point * tile)


def _state_sizes(node: ir.Node, loop: EdgeLoop | None, tiling: Tiling) -> list[int]:
    return KERNELS[node.op_type].state_sizes(node, loop, tiling)
