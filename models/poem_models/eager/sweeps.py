"""A formula applied to float32 tables in one pass over memory, with sums over the rows for each channel.

A formula takes a vector from each table, then one from each list of per-channel terms. It returns the vector to write,
or a mask to pack, or None; and the vectors to sum.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from poem_kernels.builder import Builder
from poem_kernels.vectors import Expr, ceil_div, dtype_of, floor_div, reinterpret, smaller, vector
from poem_models.eager.calling import pointer, spread

Formula = Callable[..., tuple[Expr | None, Sequence[Expr]]]

# Each block has sums of its own, which keeps them accurate and the same for any number of threads.
_BLOCK_ROWS = 256


def sweep(
    formula: Formula, tables: Sequence[Tensor], terms: Sequence[Tensor], output: Tensor | None = None, sums: int = 0
) -> Tensor:
    """The tables are contiguous (rows, channels), with 32 dividing the channels. `output` may be one of them."""
    rows, channels = tables[0].shape
    blocks = ceil_div(rows, _BLOCK_ROWS)
    totals = torch.zeros(blocks, sums, channels)
    arguments = [*tables, torch.stack(list(terms)), totals if output is None else output, totals, rows]
    spread(_sweep, (formula, channels, len(terms), sums), arguments, blocks)
    return totals.sum(0)


def _sweep(code: Builder, formula: Formula, channels: int, term_count: int, *rest: Expr) -> None:
    sum_count, *addresses, rows, first_block, blocks = rest
    *tables, terms, output, totals = map(pointer, addresses)
    lanes = max(8, code.schedule.real_lanes)  # a mask fills whole bytes
    reals = vector("float32", lanes)
    for job in code.range(blocks):
        block = code.let(first_block + job)
        # Strictly in memory order. Rows taken together would share the terms' loads, but defeat the prefetcher.
        for row in code.range(smaller(rows - block * _BLOCK_ROWS, _BLOCK_ROWS)):
            for start in code.range(channels, 2 * lanes):
                for channel in (start, start + lanes):
                    place = (block * _BLOCK_ROWS + row) * channels + channel
                    result, summed = formula(
                        *(code.load(reals, table + place * 4) for table in tables),
                        *(code.load(reals, terms + (number * channels + channel) * 4) for number in range(term_count)),
                    )
                    if result is not None and dtype_of(result) == reals:
                        code.store(output + place * 4, result)
                    elif result is not None:
                        code.store(output + floor_div(place, 8), reinterpret(f"uint{lanes}", result))
                    for number, value in enumerate(summed):
                        slot = totals + ((block * sum_count + number) * channels + channel) * 4
                        code.store(slot, code.load(reals, slot) + value)
