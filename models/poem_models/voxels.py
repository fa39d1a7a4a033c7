"""Voxel sampling, neighbours on the grid, pooling to a cell and spreading back, for use in any network.

Tensors are (1, rows, channels): scans differ in their number of cells, so each comes alone. Only occupied cells exist.
They are numbered by x, then y, then z, so nothing depends on the order of the points. Each function exports as one ONNX
node and compiles to a kernel that takes time in proportion to its rows. Float32 tensors on a CPU run through those
kernels where TVM is installed; all else uses plain PyTorch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from poem_models.eager import support
from poem_models.geometry import check_index, group, onnx_node
from poem_models.geometry_onnx import DOMAIN, VERSION
from poem_runtime.errors import PoemError
from poem_runtime.preparation.voxels import (
    FARTHEST_CELL,
    KEY_STRIDES,
    SHAPE_FEATURES,
    STENCIL,
    cells_per_unit,
    shape_features,
)

__all__ = [
    "SHAPE_FEATURES",
    "Cells",
    "cell_max",
    "cell_mean",
    "cell_min",
    "grid_neighbours",
    "local_shape",
    "spread",
    "voxelise",
]


class OneScanAtATime(PoemError):
    """The voxel operators were given a batch. An exporter tries again with one scan."""


@dataclass(frozen=True)
class Cells:
    """The occupied cells of a grid."""

    index: Tensor  # (1, rows): each row's cell
    count: int
    keys: Any  # how the other operators find a cell: a tensor (1, count), or the kernels' own record


@torch.no_grad()
def voxelise(xyz: Tensor, size: float | Sequence[float]) -> Cells:
    """Sort rows into cubes of side `size`, or into boxes of three sizes. The first three channels are the place.

    One corner lies at the origin. An infinite size leaves its axis uncut: (1, 1, inf) gives upright columns.
    """
    _check("voxelise", xyz)
    sizes = tuple(size) if isinstance(size, Sequence) else (size,) * 3
    if len(sizes) != 3 or xyz.shape[2] < 3 or not all(side > 1e-30 for side in sizes):
        raise PoemError(f"voxelise needs x, y and z, and one size above 0 or three; found {xyz.shape[2]} and {size}")
    scales = cells_per_unit(sizes)
    if torch.onnx.is_in_onnx_export():
        return _exported_cells(xyz, scales)
    if support.takes(xyz):
        from poem_models.eager import cells

        found = cells.sort(xyz[0].contiguous(), scales)
        return Cells(found.index[None], found.cell_count, found)
    scaled = xyz[..., :3].float() * xyz.new_tensor(scales, dtype=torch.float32)
    places = scaled.nan_to_num(-FARTHEST_CELL).clamp(-FARTHEST_CELL, FARTHEST_CELL).floor().long()
    keys, index = (places * places.new_tensor(KEY_STRIDES)).sum(2).unique(return_inverse=True)
    return Cells(index, len(keys), keys[None])


@torch.no_grad()
def grid_neighbours(cells: Cells, count: int = len(STENCIL)) -> Tensor:
    """Indices (1, cells, count) of the occupied cells among the 3 x 3 x 3 around each, padded with the cell itself.

    The cell comes first, then its own column, the four columns beside it and the four diagonal ones, each from below.
    A surface occupies about ten, so a `count` of 12 saves time and loses little. Columns have at most nine.
    """
    if not 1 <= count <= len(STENCIL):
        raise PoemError(f"grid_neighbours needs a count from 1 to {len(STENCIL)}, found {count}")
    if torch.onnx.is_in_onnx_export():
        return onnx_node("GridNeighbours", [cells.index, cells.keys], (1, cells.count, count), torch.int64, count=count)
    if not isinstance(cells.keys, Tensor):
        from poem_models.eager.cells import neighbours

        return neighbours(cells.keys, count).long()[None]
    keys = cells.keys[0]
    wanted = keys[:, None] + (keys.new_tensor(STENCIL) * keys.new_tensor(KEY_STRIDES)).sum(1)
    found = torch.searchsorted(keys, wanted).clamp(max=cells.count - 1)
    missing = keys[found] != wanted
    order = missing.byte().argsort(dim=1, stable=True)[:, :count]
    return torch.where(missing, found[:, :1], found).gather(1, order)[None]


def cell_max(x: Tensor, cells: Cells) -> Tensor:
    """(1, cells, channels): each channel's greatest value among a cell's rows."""
    return _pool("max", x, cells)


def cell_min(x: Tensor, cells: Cells) -> Tensor:
    return _pool("min", x, cells)


def cell_mean(x: Tensor, cells: Cells, step: float = 0) -> Tensor:
    """The mean of each cell's rows. Of the points themselves, that is the voxel sample, which a coarser grid can take.

    With a `step`, a power of two, the mean is rounded down to a multiple of it. Moving the points by such a multiple
    then moves the mean by exactly that, where float32 would round it differently in each place.
    """
    if step and math.frexp(step)[0] != 0.5:
        raise PoemError(f"cell_mean needs a step that is a power of two, found {step}")
    return _pool("mean", x, cells, float(step))


def spread(x: Tensor, cells: Cells) -> Tensor:
    """(1, rows, channels): for each row, its cell's row of x."""
    _check("spread", x, cells.count)
    if isinstance(cells.keys, Tensor) or not support.takes(x):
        return group(x, cells.index)
    from poem_models.eager.cells import Spread

    return Spread.apply(x[0], cells.keys)[None]


@torch.no_grad()
def local_shape(xyz: Tensor, index: Tensor, unit: float = 1) -> Tensor:
    """(1, centres, 15): the SHAPE_FEATURES of the points that each list of the index names, with lengths in `unit`s.

    A list's first point is its centre, and repeats of that are padding. No gradient passes.
    """
    _check("local_shape", xyz)
    check_index("local_shape", xyz, index, (3,))
    if xyz.shape[2] != 3 or not 1e-30 < unit < 1e30:
        raise PoemError(f"local_shape needs 3 channels and a unit above 0, found {xyz.shape[2]} and {unit}")
    (scale,) = cells_per_unit([unit])
    if torch.onnx.is_in_onnx_export():
        return onnx_node("LocalShape", [xyz, index], (*index.shape[:2], len(SHAPE_FEATURES)), xyz.dtype, scale=scale)
    if index.is_cpu and support.takes(xyz):
        from poem_models.eager.cells import shapes

        return shapes(xyz[0], index[0].int().contiguous(), scale)[None]
    points = group(xyz.double(), index)
    x, y, z = ((points - points[:, :, :1]) * scale).unbind(3)
    count = 1 + (index != index[..., :1]).sum(2).double()
    sums = [values.sum(2) for values in (x, y, z, x * x, y * y, z * z, x * y, x * z, y * z)]
    return torch.stack(shape_features(count, sums[:3], sums[3:], z.amin(2), z.amax(2)), 2).to(xyz.dtype)


def _pool(how: str, x: Tensor, cells: Cells, step: float = 0) -> Tensor:
    _check(f"cell_{how}", x, cells.index.shape[1])
    shape = (1, cells.count, x.shape[2])
    if torch.onnx.is_in_onnx_export():
        given = {"step": step} if how == "mean" else {}
        return onnx_node(f"Cell{how.title()}", [x, cells.index, cells.keys], shape, x.dtype, **given)
    if not isinstance(cells.keys, Tensor) and support.takes(x):
        from poem_models.eager.cells import CellPool

        return CellPool.apply(x[0].contiguous(), cells.keys, how, step)[None]
    values = x.double() if how == "mean" else x
    places, reduction = cells.index.long()[..., None].expand_as(x), how if how == "mean" else f"a{how}"
    pooled = values.new_zeros(shape).scatter_reduce(1, places, values, reduction, include_self=False)
    if step:
        pooled = (pooled.detach() / step).floor() * step + (pooled - pooled.detach())
    return pooled.to(x.dtype)


def _exported_cells(xyz: Tensor, scales: tuple[float, ...]) -> Cells:
    # The count is known only at run time. The exporter makes a symbol for a number that is read from a tensor.
    count: Any = onnx_node("CellCount", [xyz], (), torch.int64, scales=list(scales)).item()
    torch._check(count >= 2)
    index, keys = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::Cells",
        [xyz],
        {"scales": list(scales)},
        dtypes=[torch.int64, torch.int64],
        shapes=[xyz.shape[:2], (1, count)],
        version=VERSION,
    )
    return Cells(index, count, keys)


def _check(name: str, x: Tensor, rows: int | None = None) -> None:
    if x.dim() != 3 or 0 in x.shape:
        raise PoemError(f"{name} needs a tensor of shape (1, rows, channels), found {tuple(x.shape)}")
    if x.shape[0] != 1:
        raise OneScanAtATime(f"{name} takes one scan at a time, since each has its own cells, not {x.shape[0]}")
    if rows is not None and x.shape[1] != rows:
        raise PoemError(f"{name} needs {rows} rows for these cells, found {x.shape[1]}")
