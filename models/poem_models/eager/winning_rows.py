"""The gradients of a pooled 1-bit product. Only a channel's winning row has any, so each is a few rows of signs."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from poem_kernels.builder import Builder, Pointer
from poem_kernels.calling import pointer
from poem_kernels.vectors import Expr, cast, filled, multiply_add, smaller, splat
from poem_models.eager.calling import spread
from poem_models.eager.products import Bits

_EIGHT_REALS = "float32x8"
_LINE_CHANNELS = 16  # a cache line of gradients, which two threads should not share
_GROUPS_TOGETHER = 32  # their gradients and winners stay in the cache while every channel reads them

_Loop = Callable[[], Iterator[tuple[Pointer, Expr]]]


def add_to_inputs(gradient: Tensor, winners: Tensor, weights: Bits, to_x: Tensor) -> None:
    """to_x[group, winner] += gradient[group, channel] * weights[channel], for each group and channel."""
    heads = torch.full(to_x.shape[:2], -1, dtype=torch.int32)
    arguments = [gradient, winners, weights.packed, _signs_of_bytes(), to_x, heads, to_x.shape[1]]
    spread(_to_inputs, (weights.channels, weights.rows), arguments, len(gradient))


def to_weights(gradient: Tensor, winners: Tensor, x: Bits) -> Tensor:
    """For each channel, the sum over the groups of gradient[group, channel] * x[group, winner]."""
    groups, channels = gradient.shape
    output = torch.zeros(channels, x.channels)
    arguments = [gradient, winners, x.packed, _signs_of_bytes(), output, x.rows // groups, groups]
    spread(_to_weights, (x.channels, channels), arguments, channels // _LINE_CHANNELS)
    return output


def group_means(x: Bits, rows: int) -> Tensor:
    output = torch.zeros(x.rows // rows, x.channels)
    spread(_group_sums, (x.channels,), [x.packed, _signs_of_bytes(), output, rows], len(output))
    return output.div_(rows)


@cache
def _signs_of_bytes() -> Tensor:
    return (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2.0 - 1


def _add_rows(code: Builder, target: Pointer, inputs: int, signs: Pointer, loop: _Loop) -> None:
    """target += factor * the signs of a packed row, for each trip of the loop. The sums stay in registers."""
    for first, length in code.chunks(inputs // 8, 8):
        slots = [target + (first + byte) * 32 for byte in range(length)]
        sums = [code.register(code.load(_EIGHT_REALS, slot)) for slot in slots]
        for row, factor in loop():
            factors = code.let(splat(factor, 8))
            for byte, total in enumerate(sums):
                eight = code.load(_EIGHT_REALS, signs + cast(code.index, code.load("uint8", row + (first + byte))) * 32)
                total.set(multiply_add(eight, factors, total.live()))
        for slot, total in zip(slots, sums, strict=True):
            code.store(slot, total.get())


def _to_inputs(code: Builder, inputs: int, channels: int, *rest: Expr) -> None:
    """The channels that a row won are chained in a list: `heads` has its first, and `links` each one's next."""
    *addresses, rows, first_group, groups = rest
    gradient, winners, weights, signs, output, heads = map(pointer, addresses)
    links = code.take_scratch(4 * channels)

    def won(group: Expr, row: Expr) -> Iterator[tuple[Pointer, Expr]]:
        following = code.register(code.load_index(heads, row))
        with code.repeat_while(following.live() >= 0):
            channel = following.get()
            following.set(code.load_index(links, channel))
            yield weights + channel * (inputs // 8), code.load("float32", gradient + (group * channels + channel) * 4)

    for job in code.range(groups):
        group = code.let(first_group + job)
        for channel in code.range(channels):
            row = code.let(group * rows + code.load_index(winners, group * channels + channel))
            code.store_index(links, channel, code.load_index(heads, row))
            code.store_index(heads, row, channel)
        for place in code.range(rows):
            row = code.let(group * rows + place)
            with code.when(code.load_index(heads, row) >= 0):
                _add_rows(code, output + row * inputs * 4, inputs, signs, partial(won, group, row))


def _to_weights(code: Builder, inputs: int, channels: int, *rest: Expr) -> None:
    *addresses, rows, groups, first_line, lines = rest
    gradient, winners, x, signs, output = map(pointer, addresses)

    def winning(first: Expr, channel: Expr) -> Iterator[tuple[Pointer, Expr]]:
        for number in code.range(smaller(groups - first, _GROUPS_TOGETHER)):
            place = (first + number) * channels + channel
            row = (first + number) * rows + code.load_index(winners, place)
            yield x + code.let(row * (inputs // 8)), code.load("float32", gradient + place * 4)

    for first in code.range(groups, _GROUPS_TOGETHER):
        for number in code.range(lines * _LINE_CHANNELS):
            channel = code.let(first_line * _LINE_CHANNELS + number)
            _add_rows(code, output + channel * inputs * 4, inputs, signs, partial(winning, first, channel))


def _group_sums(code: Builder, inputs: int, *rest: Expr) -> None:
    *addresses, rows, first_group, groups = rest
    x, signs, output = map(pointer, addresses)

    def members(group: Expr) -> Iterator[tuple[Pointer, Expr]]:
        for row in code.range(rows):
            yield x + (group * rows + row) * (inputs // 8), filled("float32", 1)

    for job in code.range(groups):
        _add_rows(code, output + (first_group + job) * inputs * 4, inputs, signs, partial(members, first_group + job))
