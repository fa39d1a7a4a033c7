"""How tables lie in memory.

Bits: channel c is bit c % 8 of byte c // 8, a set bit means +1, and the spare bits of the last byte are 0 in both
operands of a product, so they never mismatch.

A product's lane operand (usually its weights) is cut into panels of one cache line of channels: 16 reals or 64 bytes
of bits. A panel holds that line for each input in turn. No layout depends on the instruction set, so an artifact with
several sets of kernels stores its weights once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from poem_kernels.builder import CACHE_LINE, Builder, Pointer
from poem_kernels.schedules.tiling import ROW_GRANULE as ROW_GRANULE
from poem_kernels.schedules.tiling import Tiling
from poem_kernels.vectors import Expr, ceil_div, floor_div, round_up

BITS = "bits"
ELEMENT_BYTES = {"float32": 4, "int32": 4, "uint8": 1, "uint16": 2}

TILE_ROWS = Tiling().rows  # for kernels that are called outside a plan
# Every register tile's width in channels divides this, so a run-time width is padded to a multiple of it.
LANE_GRANULE = 256
# The most mismatches that a byte holds while one value stays free, for a threshold that no count reaches.
BYTE_COUNT_LIMIT = 254


class Table(NamedTuple):
    """Rows of channels. Row r of the table is row `chosen[r]` of the memory, if there is such an int32 list."""

    start: Pointer
    stride: Expr  # 0 repeats one row
    element: str
    channels: Expr
    chosen: Pointer | None = None

    def row(self, code: Builder, row: Expr) -> Pointer:
        return self.start + (row if self.chosen is None else code.load_index(self.chosen, row)) * self.stride

    def from_row(self, row: Expr) -> "Table":
        if self.chosen is None:
            return self._replace(start=self.start + row * self.stride)
        return self._replace(chosen=self.chosen + row * 4)

    @property
    def repeats(self) -> bool:
        return isinstance(self.stride, int) and self.stride == 0


class Panels(NamedTuple):
    """The lane operand of a product."""

    start: Pointer
    input_stride: int
    panel_stride: int

    @staticmethod
    def of(start: Pointer, inputs: int) -> "Panels":
        return Panels(start, CACHE_LINE, CACHE_LINE * inputs)

    def at(self, first: Expr, extra: int = 0) -> Pointer:
        """Input 0 of the lane that is `first + extra` bytes along. `first` starts a tile that holds `extra`."""
        panel = floor_div(first, CACHE_LINE)
        within = first - panel * CACHE_LINE + extra % CACHE_LINE
        return self.start + ((panel + extra // CACHE_LINE) * self.panel_stride + within)


def row_bytes(element: str, channels: int) -> int:
    """The stride of a table: whole vectors for every schedule."""
    if element == BITS:
        return ceil_div(channels, 64) * 8
    size = round_up(channels * ELEMENT_BYTES[element], CACHE_LINE * (2 if element == "uint16" else 1))
    # Rows a multiple of 1 KB apart would compete for a few cache sets.
    return size + CACHE_LINE * (size % 1024 == 0)


def count_element(inputs: int) -> str:
    return "uint8" if inputs <= BYTE_COUNT_LIMIT else "uint16"


def packed_bytes(parts: Sequence[Table]) -> int:
    return sum(ceil_div(part.channels, 8) for part in parts)


def pack_rows(positive: NDArray[np.bool_], widths: Sequence[int]) -> NDArray[np.uint8]:
    """Pack (channels, inputs) signs whose inputs come in parts of the given widths. Each part starts a byte."""
    parts = np.split(positive, np.cumsum(widths)[:-1], axis=1)
    return np.concatenate([np.packbits(part, axis=1, bitorder="little") for part in parts], axis=1)


def into_panels(matrix: NDArray) -> NDArray:
    """Lay out (channels, inputs) reals or packed bytes as panels."""
    width = CACHE_LINE // matrix.itemsize
    padded = np.pad(matrix, ((0, -len(matrix) % width), (0, 0)))
    return np.ascontiguousarray(padded.reshape(-1, width, matrix.shape[1]).transpose(0, 2, 1))
