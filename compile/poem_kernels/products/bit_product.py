"""The 1-bit product. It counts mismatches d; the product of the signs is inputs - 2 d."""

from collections.abc import Sequence
from typing import NamedTuple

from poem_kernels.builder import Builder, Pointer
from poem_kernels.layouts import ELEMENT_BYTES, Panels, Table
from poem_kernels.products.counters import counter_for
from poem_kernels.products.mismatches import Product
from poem_kernels.vectors import Expr, ceil_div, floor_div, lanes_of, reinterpret, smaller, vector


class Window(NamedTuple):
    """A threshold on counts: the bit is set where count + offset, wrapped to a signed number, exceeds the limit."""

    offsets: Pointer
    limits: Pointer
    element: str

    def load(self, code: Builder, channel: Expr) -> tuple[Expr, Expr]:
        signed = vector(self.element.removeprefix("u"), code.schedule.vector_bytes)
        position = channel * ELEMENT_BYTES[self.element]
        return code.load(f"u{signed}", self.offsets + position), code.load(signed, self.limits + position)


def bit_product(
    code: Builder,
    parts: tuple[Table, ...],
    addends: tuple[Table, ...],
    weights: Panels,
    window: Window | None,
    output: Table,
    rows: Expr,
    most_rows: int,
) -> None:
    """Count each row's mismatches with each channel, plus the addends. Write the counts, or the window's bits."""
    lanes = code.schedule.vector_bytes
    element = window.element if window else output.element
    product = Product(parts, rows, most_rows, weights, output.channels, element)
    for top, first, tile in counter_for(code.schedule, parts, most_rows).tiles(code, product):
        channels = [first + number * lanes for number in range(len(tile[0]))]
        for addend in addends:
            for row, counts in enumerate(tile):
                # An index holds nothing past the last row.
                start = addend.row(code, code.let(smaller(top + row, rows - 1)))
                for number, channel in enumerate(channels):
                    counts[number] += load_counts(code, start, element, channel)
        bounds = [window.load(code, channel) for channel in channels] if window else None
        for row, counts in enumerate(tile):
            target = output.row(code, top + row)
            if bounds:
                _store_window_bits(code, target, first, counts, bounds)
            else:
                for channel, count in zip(channels, counts, strict=True):
                    code.store(target + channel * ELEMENT_BYTES[element], count)


def count_threshold(code: Builder, counts: Table, window: Window, output: Table, rows: Expr) -> None:
    """The window's bits, for counts that were pooled or have other uses."""
    lanes = code.schedule.vector_bytes
    for first, vectors in code.chunks(ceil_div(output.channels, lanes), 64 // lanes):
        channels = [(first + number) * lanes for number in range(vectors)]
        bounds = [window.load(code, channel) for channel in channels]
        for row in code.range(rows):
            start = counts.row(code, row)
            loaded = [load_counts(code, start, counts.element, channel) for channel in channels]
            _store_window_bits(code, output.row(code, row), channels[0], loaded, bounds)


def load_counts(code: Builder, row: Pointer, element: str, channel: Expr) -> Expr:
    return code.load(vector(element, code.schedule.vector_bytes), row + channel * ELEMENT_BYTES[element])


def _store_window_bits(
    code: Builder, row: Pointer, channel: Expr, counts: Sequence[Expr], bounds: Sequence[tuple[Expr, Expr]]
) -> None:
    masks = [
        reinterpret(str(limit.ty.dtype), count + offset) > limit
        for count, (offset, limit) in zip(counts, bounds, strict=True)
    ]
    together = 64 // lanes_of(masks[0])
    for word, first in enumerate(range(0, len(masks), together)):
        code.store(row + (floor_div(channel, 8) + 8 * word), code.schedule.pack(code, masks[first : first + together]))
