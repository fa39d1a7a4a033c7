"""Fold the scale, batch norms and activation ahead of a sign into thresholds on the value they start from.

Nothing is solved by algebra, which would round differently. The steps are evaluated in float32, as the network does:
on every possible count, or by bisection over the floats. Zero and negative gains then need no cases of their own.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from poem_compile.ir.elementwise import Reals
from poem_compile.ir.graph import (
    channels_of,
    inputs_of,
    type_of,
)
from poem_compile.ir.operators import (
    Bits,
    CountThreshold,
    Threshold,
)
from poem_compile.ir.rewriting import Tape, rewrite
from poem_compile.passes.chains import Chain, directions

# Bisection stays where no step overflows; a bit keeps its value beyond.
LARGEST = np.float32(2.0**80)
# Some devices read a denormal as 0, which would turn a cut just below 0 into one at 0. So none is ever a cut.
DENORMALS = 2**23 - 1

Ranks = NDArray[np.int64]  # floats, numbered in order
Truths = NDArray[np.bool_]


def fold_thresholds(graph: ir.Graph) -> None:
    rewrite(graph, _fold)


def _fold(node: ir.Node, tape: Tape) -> ir.Value | None:
    if node.op_type != "Bits":
        return None
    (value,), sign = inputs_of(node), Bits.of(node)
    return _threshold_counts(value, sign, tape) or _threshold_reals(value, sign, tape)


def _threshold_counts(value: ir.Value, sign: Bits, tape: Tape) -> ir.Value | None:
    """With at most two changes, the counts that clear a bit are one run on the circle of wrapped integers."""
    chain = Chain.ending_at(value)
    table, real = chain.tabulate(), chain.source.producer()
    if table is None or real is None:
        return None
    bits = sign.meaning(table)
    changes = bits[1:] != bits[:-1]
    if changes.sum(axis=0).max() > 2:
        return None
    (counts,) = inputs_of(real)
    modulus, possible = 1 << type_of(counts).element.bitwidth, len(bits)
    cleared = (~bits).sum(axis=0)
    wraps = ~bits[0] & ~bits[-1] & bits.any(axis=0)
    # A run that wraps starts after the last set bit. A bit that is always set clears one count that cannot occur.
    start = np.where(wraps, possible - bits[::-1].argmax(axis=0), np.where(cleared > 0, bits.argmin(axis=0), possible))
    length = np.where(wraps, cleared + modulus - possible, np.maximum(cleared, 1))
    threshold = CountThreshold(
        offsets=(modulus // 2 - start) % modulus,
        limits=length - 1 - modulus // 2,
        floors=np.where(changes.any(axis=0), changes.argmax(axis=0), possible - 1),
        origin=sign.origin,
    )
    return tape.add(threshold, counts)


def _threshold_reals(value: ir.Value, sign: Bits, tape: Tape) -> ir.Value:
    """The chain is monotone on each side of its one turn, so its sign changes at most twice."""
    chain = Chain.ending_at(value, turns=1)
    lowest, highest = (_rank(np.full(channels_of(value), end)) for end in (-LARGEST, LARGEST))
    ends = [lowest, highest]
    for number, step in enumerate(chain.steps):
        if np.isnan(np.asarray(directions(step))).any():
            turn = np.minimum(_turning_point(Chain(chain.source, chain.steps[:number]), lowest, highest), highest - 1)
            ends = [lowest, turn, turn + 1, highest]

    def bit(x: Reals) -> Truths:
        return sign.meaning(chain.evaluate(x))

    cuts = [np.full(channels_of(value), np.inf, np.float32)]
    for low, high in pairwise(ends):
        last = _last_alike(bit, low, high)
        cuts.append(np.where(last < high, _unrank(last), np.inf))
    low_cut, high_cut = np.sort(cuts, axis=0)[:2]
    return tape.add(Threshold(low_cut, high_cut, bit(_unrank(lowest)), sign.origin), chain.source)


def _turning_point(before: Chain, low: Ranks, high: Ranks) -> Ranks:
    """A step turns where its input, the result of the steps before it, changes sign."""
    return _last_alike(lambda x: before.evaluate(x) > 0, low, high)


def _last_alike(test: Callable[[Reals], Truths], low: Ranks, high: Ranks) -> Ranks:
    """The last float up to `high` on which a monotone test gives what it gives on `low`."""
    first = test(_unrank(low))
    while (low < high).any():
        middle = (low + high + 1) // 2
        alike = test(_unrank(middle)) == first
        low, high = np.where(alike, middle, low), np.where(alike, high, middle - 1)
    return low


def _rank(x: Reals) -> Ranks:
    """For normal floats."""
    return (np.abs(x).view(np.int32).astype(np.int64) - DENORMALS) * np.where(x < 0, -1, 1)


def _unrank(ranks: Ranks) -> Reals:
    size = np.where(ranks == 0, 0, np.abs(ranks) + DENORMALS).astype(np.int32).view(np.float32)
    return np.where(ranks < 0, -size, size)
