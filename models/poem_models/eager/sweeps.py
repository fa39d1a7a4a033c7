"""Formulas applied to whole tables in one pass over memory, and to what that pass summed for each channel.

A step of a small network is mostly such work, and as PyTorch operators their overhead would cost more than they do.
"""

import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from poem_kernels.builder import Builder
from poem_kernels.calling import pointer, run
from poem_kernels.vectors import Expr, cast, ceil_div, dtype_of, filled, floor_div, reinterpret, smaller, splat, vector
from poem_models.eager.calling import spread

# Takes a vector from each table, then one from each list of per-channel terms. Returns the vector to write, or a mask
# to pack, or None; and the vectors to sum.
Formula = Callable[..., tuple[Expr | None, Sequence[Expr]]]

ELEMENTS = {torch.float32: ("float32", 4), torch.int16: ("int16", 2)}

# Each block has sums of its own, which keeps them accurate and the same for any number of threads.
_BLOCK_ROWS = 256


def sweep(
    formula: Formula, tables: Sequence[Tensor], terms: Sequence[Tensor], output: Tensor | None = None, sums: int = 0
) -> Tensor:
    """The tables are contiguous (rows, channels), with 32 dividing the channels. `output` may be one of them.

    Returns the sums (blocks, sums, channels) of each block of rows.
    """
    rows, channels = tables[0].shape
    blocks = ceil_div(rows, _BLOCK_ROWS)
    totals = torch.empty(blocks, sums, channels)
    settings = (formula, channels, tuple(ELEMENTS[table.dtype] for table in tables), sums)
    spread(_sweep, settings, [*tables, *terms, totals if output is None else output, totals, rows], blocks)
    return totals


def conclude(
    formula: Callable[..., Sequence[Expr]],
    totals: Tensor,
    numbers: Sequence[float],
    terms: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    """For each channel, `outputs = formula(*sums, *numbers, *terms)`, where the sums are a sweep's over all blocks."""
    blocks, sums, channels = totals.shape
    bits = struct.unpack(f"{len(numbers)}i", struct.pack(f"{len(numbers)}f", *numbers))
    run(_conclude, (formula, channels, sums, len(numbers), len(terms)), [totals, blocks, *bits, *terms, *outputs])


def _sweep(code: Builder, formula: Formula, channels: int, elements: tuple, sum_count: int, *rest: Expr) -> None:
    *addresses, rows, first_block, blocks = rest
    *inputs, output, totals = map(pointer, addresses)
    tables, terms = inputs[: len(elements)], inputs[len(elements) :]
    lanes = max(8, code.schedule.real_lanes)  # a mask fills whole bytes
    reals = vector("float32", lanes)
    for job in code.range(blocks):
        block = code.let(first_block + job)
        for place in code.range(sum_count * channels, lanes):
            code.store(totals + (block * sum_count * channels + place) * 4, filled(reals, 0))
        # Strictly in memory order. Rows taken together would share the terms' loads, but defeat the prefetcher.
        for row in code.range(smaller(rows - block * _BLOCK_ROWS, _BLOCK_ROWS)):
            for start in code.range(channels, 2 * lanes):
                for channel in (start, start + lanes):
                    place = (block * _BLOCK_ROWS + row) * channels + channel
                    result, summed = formula(
                        *(
                            code.let(cast("float32", code.load(vector(element, lanes), table + place * size)))
                            for table, (element, size) in zip(tables, elements, strict=True)
                        ),
                        *(code.load(reals, term + channel * 4) for term in terms),
                    )
                    if result is not None and dtype_of(result) == reals:
                        code.store(output + place * 4, result)
                    elif result is not None:
                        code.store(output + floor_div(place, 8), reinterpret(f"uint{lanes}", result))
                    for number, value in enumerate(summed):
                        slot = totals + ((block * sum_count + number) * channels + channel) * 4
                        code.store(slot, code.load(reals, slot) + value)


def _conclude(code: Builder, formula: Callable, channels: int, sum_count: int, *rest: Expr) -> None:
    number_count, term_count, totals, blocks, *others = rest
    lanes, reals = code.schedule.real_lanes, code.schedule.reals
    numbers = [splat(code.let(reinterpret("float32", cast("int32", bits))), lanes) for bits in others[:number_count]]
    arrays = list(map(pointer, others[number_count:]))
    for channel in code.range(channels, lanes):
        sums = [code.register(filled(reals, 0)) for _ in range(sum_count)]
        for block in code.range(blocks):
            for number, total in enumerate(sums):
                total.add(code.load(reals, pointer(totals) + ((block * sum_count + number) * channels + channel) * 4))
        terms = [code.load(reals, term + channel * 4) for term in arrays[:term_count]]
        results = formula(*(total.get() for total in sums), *numbers, *terms)
        for output, result in zip(arrays[term_count:], results, strict=True):
            code.store(output + channel * 4, result)
