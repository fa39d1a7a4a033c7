"""Cutting a scan of any size and any point order into overlapping tiles, through a temporary file."""

from poem_runtime.tiling.grid import Grid
from poem_runtime.tiling.tiles import Tile, tiles_of

__all__ = ["Grid", "Tile", "tiles_of"]
