"""Forward products: of reals, of signs, and of signs with a max-pool."""

from typing import NamedTuple

import torch
from torch import Tensor
from tvm import tirx

from poem_kernels.builder import CACHE_LINE, Builder
from poem_kernels.calling import pointer, run
from poem_kernels.layouts import (
    BITS,
    ELEMENT_BYTES,
    ROW_GRANULE,
    TILE_ROWS,
    Panels,
    Table,
    count_element,
    into_panels,
    row_bytes,
)
from poem_kernels.movement import transpose_bytes
from poem_kernels.products.bit_product import bit_product
from poem_kernels.products.real_product import real_product
from poem_kernels.vectors import Expr, cast, ceil_div, filled, like, round_up, smaller, splat, vector
from poem_models.eager.calling import spread
from poem_models.eager.support import WIDTH_GRANULE
from poem_models.eager.sweeps import sweep
from poem_runtime.errors import PoemError


class Bits(NamedTuple):
    """A matrix of signs, packed along its rows."""

    packed: Tensor
    rows: int
    channels: int

    @staticmethod
    def empty(rows: int, channels: int) -> "Bits":
        # Kernels read whole vectors, so some memory must follow the last row.
        return Bits(torch.empty(rows * channels // 8 + CACHE_LINE, dtype=torch.uint8), rows, channels)

    @staticmethod
    def of(x: Tensor) -> "Bits":
        bits = Bits.empty(*x.shape)
        sweep(_positive, [x.contiguous()], [], bits.packed)
        return bits

    def panels(self) -> Tensor:
        length = self.channels // 8
        panels = torch.empty(round_up(self.rows, CACHE_LINE) * length, dtype=torch.uint8)
        run(_into_panels, (length,), [self.packed, panels, self.rows])
        return panels


def product_of_reals(x: Tensor, weights: Tensor) -> Tensor:
    """x @ weights.T."""
    output = torch.empty(round_up(len(x), ROW_GRANULE), len(weights))
    # As with bits, the last row's vectors may reach past its end.
    padded = torch.cat([x.flatten(), x.new_zeros(CACHE_LINE)])
    arguments = [padded, into_panels(weights.detach().numpy()), output, len(x)]
    spread(_real_products, (x.shape[1], len(weights)), arguments, ceil_div(len(x), TILE_ROWS))
    return output.resize_(len(x), len(weights))  # autograd would forbid changing a slice in place


def sign_product(x: Bits, weights: Bits, scale: Tensor | None = None) -> Tensor:
    """x @ weights.T * scale or, without a scale, x @ weights.T in int16."""
    output = torch.empty(x.rows, weights.rows, dtype=torch.int16 if scale is None else torch.float32)
    arguments = [x.packed, weights.panels(), 0 if scale is None else scale.contiguous(), output, x.rows]
    spread(_products, (x.channels, weights.rows, scale is not None), arguments, ceil_div(x.rows, TILE_ROWS))
    return output


def pooled_product(x: Bits, weights: Bits, rows: int) -> tuple[Tensor, Tensor]:
    """The maximum of x @ weights.T over each group of `rows` rows, and the group's first row that reaches it."""
    if rows > (most := 1 << _row_bits(x.channels)):
        raise PoemError(f"a pooled layer of {x.channels} inputs takes at most {most} points, not {rows}")
    best = torch.empty(x.rows // rows, weights.rows)
    winners = torch.empty_like(best, dtype=torch.int32)
    spread(_winners, (x.channels, weights.rows), [x.packed, weights.panels(), best, winners, rows], len(best))
    return best, winners


def _positive(x: Expr) -> tuple[Expr, list[Expr]]:
    return x > like(x, 0), []


def _into_panels(code: Builder, length: int, bits: Expr, panels: Expr, rows: Expr) -> None:
    source = Table(pointer(bits), length, BITS, 8 * length)
    transpose_bytes(code, source, rows, Panels.of(pointer(panels), length), round_up(rows, CACHE_LINE))


def _real_products(code: Builder, inputs: int, channels: int, *rest: Expr) -> None:
    x, weights, output, rows, first_tile, tiles = rest
    for tile in code.range(tiles):
        top = code.let((first_tile + tile) * TILE_ROWS)
        source = Table(pointer(x), 4 * inputs, "float32", inputs).from_row(top)
        target = Table(pointer(output), 4 * channels, "float32", channels).from_row(top)
        code.call(real_product, source, Panels.of(pointer(weights), inputs), target, smaller(rows - top, TILE_ROWS))


def _count_tile(code: Builder, inputs: int, channels: int, bits: Expr, weights: Expr, top: Expr, rows: Expr) -> Table:
    element, length = count_element(inputs), inputs // 8
    stride = row_bytes(element, channels)
    counts = Table(code.take_scratch(stride * TILE_ROWS), stride, element, channels)
    source = Table(pointer(bits), length, BITS, inputs).from_row(top)
    code.call(bit_product, (source,), (), Panels.of(pointer(weights), length), None, counts, rows, TILE_ROWS)
    return counts


def _counts(code: Builder, counts: Table, row: Expr, channel: Expr, lanes: int) -> Expr:
    return code.load(vector(counts.element, lanes), counts.row(code, row) + channel * ELEMENT_BYTES[counts.element])


def _as_product(count: Expr, inputs: int) -> Expr:
    return like(count, inputs) - count - count


def _products(code: Builder, inputs: int, channels: int, scaled: bool, *rest: Expr) -> None:
    bits, weights, scale, output, rows, first_tile, tiles = rest
    for tile in code.range(tiles):
        top = code.let((first_tile + tile) * TILE_ROWS)
        height = code.let(smaller(rows - top, TILE_ROWS))
        counts = _count_tile(code, inputs, channels, bits, weights, top, height)
        for row in code.range(height):
            for channel in code.range(channels, WIDTH_GRANULE):
                count = _counts(code, counts, row, channel, WIDTH_GRANULE)
                product = _as_product(code.let(cast("int32" if scaled else "int16", count)), inputs)
                if scaled:
                    factors = code.load(vector("float32", WIDTH_GRANULE), pointer(scale) + channel * 4)
                    product = cast("float32", product) * factors
                code.store(pointer(output) + ((top + row) * channels + channel) * (4 if scaled else 2), product)


def _row_bits(inputs: int) -> int:
    return 31 - inputs.bit_length()


def _winners(code: Builder, inputs: int, channels: int, *rest: Expr) -> None:
    """A tile may hold several groups, or part of one. `winners` carries a group's ranks from tile to tile."""
    bits, weights, best, winners, rows, first_group, groups = rest
    for offset in code.range(groups * rows, TILE_ROWS):
        top = code.let(first_group * rows + offset)
        height = code.let(smaller(groups * rows - offset, TILE_ROWS))
        counts = _count_tile(code, inputs, channels, bits, weights, top, height)
        done = code.register(0)
        with code.repeat_while(done.live() < height):
            start = done.get()
            group = code.let(tirx.truncdiv(top + start, rows))
            place = code.let(top + start - group * rows)
            length = code.let(smaller(rows - place, height - start))
            for channel in code.range(channels, WIDTH_GRANULE):
                position = (group * channels + channel) * 4
                ranks = code.register(_least_ranks(code, counts.from_row(start), channel, length, place, inputs))
                with code.when(place > 0):
                    ranks.update(tirx.Min, code.load(vector("int32", WIDTH_GRANULE), pointer(winners) + position))
                with code.when(place + length == rows):
                    rank = ranks.get()
                    product = _as_product(rank >> like(rank, _row_bits(inputs)), inputs)
                    code.store(pointer(best) + position, cast("float32", product))
                    ranks.set(rank & like(rank, (1 << _row_bits(inputs)) - 1))
                code.store(pointer(winners) + position, ranks.get())
            done.add(length)


def _least_ranks(code: Builder, counts: Table, channel: Expr, rows: Expr, place: Expr, inputs: int) -> Expr:
    """A rank is a count above its row's number, so the least holds both the pool and its first winner.

    Within a tile, the narrowest lanes that hold a rank will do.
    """
    tile_bits = TILE_ROWS.bit_length()
    element = "uint16" if inputs < 1 << (16 - tile_bits) else "int32"
    least = code.register(filled(vector(element, WIDTH_GRANULE), (inputs + 1 << tile_bits) - 1))
    for row in code.range(rows):
        count = cast(element, _counts(code, counts, row, channel, WIDTH_GRANULE))
        least.update(tirx.Min, count << like(count, tile_bits) | splat(cast(element, row), WIDTH_GRANULE))
    rank = code.let(cast("int32", least.get()))
    number = (rank & like(rank, (1 << tile_bits) - 1)) + splat(cast("int32", place), WIDTH_GRANULE)
    return rank >> like(rank, tile_bits) << like(rank, _row_bits(inputs)) | number
