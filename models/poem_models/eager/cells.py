"""The voxel kernels on contiguous float32 tables, and the gradients of pooling and spreading."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from tvm import tirx

from poem_kernels.builder import Builder, Pointer
from poem_kernels.calling import pointer, run
from poem_kernels.layouts import Table
from poem_kernels.vectors import Expr, fence, like, round_up, vector
from poem_kernels.voxels import grid as grids
from poem_kernels.voxels.grid import GRID_SIZE, Grid
from poem_kernels.voxels.pooling import members_of, pool_cells, strips
from poem_kernels.voxels.shapes import local_shape
from poem_models.eager.calling import spread
from poem_runtime.preparation.voxels import SHAPE_FEATURES


@dataclass(frozen=True)
class Sorted:
    """A kernel's `Grid`."""

    memory: Tensor
    rows: int

    @property
    def arguments(self) -> list[Any]:
        return [self.memory, round_up(self.rows, 2)]

    @property
    def index(self) -> Tensor:
        return self.memory[: 4 * self.rows].view(torch.int32)

    @property
    def cell_count(self) -> int:
        start = Grid.at(Pointer(None), round_up(self.rows, 2)).header.offset
        return int(self.memory[start : start + 8].view(torch.int64))


def sort(xyz: Tensor, scales: tuple[float, ...]) -> Sorted:
    size = GRID_SIZE.fixed + GRID_SIZE.per_point * round_up(len(xyz), 2)
    cells = Sorted(torch.empty(size, dtype=torch.uint8), len(xyz))
    run(_sort, (xyz.shape[1], scales), [xyz, *cells.arguments, len(xyz)], len(xyz))
    return cells


def neighbours(cells: Sorted, count: int) -> Tensor:
    index = torch.empty(cells.cell_count, count, dtype=torch.int32)
    spread(_neighbours, (count,), [index, *cells.arguments], len(index))
    return index


def shapes(xyz: Tensor, index: Tensor, scale: float) -> Tensor:
    output, padded = torch.empty(len(index), 16), torch.nn.functional.pad(xyz.flatten(), (0, 1))
    spread(_shapes, (index.shape[1], scale), [padded, index, output], len(index))
    return output[:, : len(SHAPE_FEATURES)]


def _pooled(x: Tensor, cells: Sorted, how: str, step: float = 0) -> Tensor:
    output = torch.empty(cells.cell_count, x.shape[1])
    spread(_pool, (x.shape[1], how, step), [x, output, *cells.arguments], len(output))
    return output


class CellPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cells: Sorted, how: str, step: float) -> Tensor:
        pooled = _pooled(x, cells, how, step)
        ctx.save_for_backward(x, pooled)
        ctx.cells, ctx.how = cells, how
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, pooled), cells = ctx.saved_tensors, ctx.cells
        if ctx.how == "mean":
            return (gradient / torch.bincount(cells.index)[:, None]).index_select(0, cells.index), None, None, None
        to_x = torch.empty_like(x)
        spread(_to_winners, (x.shape[1],), [x, pooled, gradient.contiguous(), to_x, *cells.arguments], len(pooled))
        return to_x, None, None, None


class Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cells: Sorted) -> Tensor:
        ctx.cells = cells
        return x.index_select(0, cells.index)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _pooled(gradient.contiguous(), ctx.cells, "sum"), None


def _table(address: Expr, channels: int, element: str = "float32") -> Table:
    return Table(pointer(address), 4 * channels, element, channels)


def _sort(code: Builder, channels: int, scales: tuple[float, ...], *rest: Expr) -> None:
    xyz, memory, capacity, rows = rest
    grids.sort_into_cells(code, _table(xyz, channels), scales, Grid.at(pointer(memory), capacity), rows)


def _neighbours(code: Builder, count: int, *rest: Expr) -> None:
    index, memory, capacity, first, rows = rest
    output = _table(index, count, "int32").from_row(first)
    grids.grid_neighbours(code, Grid.at(pointer(memory), capacity), output, first, rows)


def _shapes(code: Builder, count: int, scale: float, *rest: Expr) -> None:
    xyz, index, output, first, rows = rest
    lists = _table(index, count, "int32").from_row(first)
    local_shape(code, _table(xyz, 3), lists, scale, _table(output, 16).from_row(first), rows)


def _pool(code: Builder, channels: int, how: str, step: float, *rest: Expr) -> None:
    x, output, memory, capacity, first, rows = rest
    target = _table(output, channels).from_row(first)
    pool_cells(code, _table(x, channels), how, step, Grid.at(pointer(memory), capacity), target, first, rows)


def _to_winners(code: Builder, channels: int, *rest: Expr) -> None:
    """Each channel's gradient goes to the first member that holds the cell's extreme."""
    *addresses, memory, capacity, first, rows = rest
    (x, pooled, gradient, to_x), grid = (_table(at, channels) for at in addresses), Grid.at(pointer(memory), capacity)
    for row in code.range(rows):
        start, count = members_of(code, grid, first + row)
        for offsets, lanes in strips(code, channels, 4):
            reals = vector("float32", lanes)
            extremes = [code.load(reals, pooled.row(code, first + row) + offset) for offset in offsets]
            left = [code.register(code.load(reals, gradient.row(code, first + row) + offset)) for offset in offsets]
            for position in code.range(count):
                member = code.load_index(grid.members, start + position)
                for offset, extreme, unspent in zip(offsets, extremes, left, strict=True):
                    won, share = tirx.EQ(code.load(reals, x.row(code, member) + offset), extreme), unspent.get()
                    code.store(to_x.row(code, member) + offset, fence(tirx.Select(won, share, like(share, 0))))
                    unspent.set(tirx.Select(won, like(share, 0), share))
