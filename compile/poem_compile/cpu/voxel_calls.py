"""The calls of the voxel operators' kernels."""

import onnx_ir as ir

from poem_compile.cpu.site import Site
from poem_compile.ir.graph import inputs_of, rows_of
from poem_compile.ir.operators import CellPool, Cells, GridNeighbours, LocalShape
from poem_kernels.layouts import Table
from poem_kernels.voxels import grid, pooling, shapes


def sort_into_cells(site: Site, node: ir.Node, output: Table) -> None:
    (xyz,), cells = inputs_of(node), Cells.of(node)
    count = site.code.expression(site.call.row_count(rows_of(xyz)[0]))
    site.code.call(grid.sort_into_cells, site.whole(xyz), cells.scales, site.call.grids[cells.cells], count)


def grid_neighbours(site: Site, node: ir.Node, output: Table) -> None:
    cells = site.call.grids[GridNeighbours.of(node).grid.cells]
    site.code.call(grid.grid_neighbours, cells, output, site.first, site.rows)


def pool_cells(site: Site, node: ir.Node, output: Table) -> None:
    source, pool = site.whole(inputs_of(node)[0]), CellPool.of(node)
    cells = site.call.grids[pool.cells]
    site.code.call(pooling.pool_cells, source, pool.how, pool.step, cells, output, site.first, site.rows)


def local_shape(site: Site, node: ir.Node, output: Table) -> None:
    xyz, index = inputs_of(node)
    site.code.call(shapes.local_shape, site.whole(xyz), site.tile(index), LocalShape.of(node).scale, output, site.rows)
