"""Choosing rectangles of squares that each fit in memory, with the ring of squares around them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Rectangle(NamedTuple):
    low: np.ndarray  # the first column and row
    high: np.ndarray  # the last
    cost: float  # with the ring. Only a single square can be over the budget


def rectangles(squares: np.ndarray, costs: np.ndarray, ring: int, budget: float, widest: int) -> Iterator[Rectangle]:
    """Every one of `squares` (2, count) lies in just one. None is over `widest` squares wide, with its ring."""
    pending = [(squares, costs, squares.min(1), squares.max(1))]
    while pending:
        squares, costs, low, high = pending.pop()
        inside = _within(squares, low, high)
        low, high = squares[:, inside].min(1), squares[:, inside].max(1)
        near = _within(squares, low - ring, high + ring)
        squares, costs, inside = squares[:, near], costs[near], inside[near]
        axis = int((high - low).argmax())
        span, cost = int(high[axis] - low[axis]) + 1, float(costs.sum())
        if span == 1 or (cost <= budget and span + 2 * ring <= widest):
            yield Rectangle(low, high, cost)
            continue
        # Halving would leave tiles anywhere from half full to full, and small tiles are mostly ring.
        side = max(np.sqrt(budget / costs[inside].mean()) - 2 * ring, 1)
        parts = max(int(np.ceil(np.count_nonzero(inside) / side**2)), 2)
        across = max(round(np.sqrt(parts * span / (int((high - low).min()) + 1))), 2)
        cut = _cut(squares[axis, inside], costs[inside], (across // 2) / across)
        first_high, second_low = high.copy(), low.copy()
        first_high[axis], second_low[axis] = cut - 1, cut
        pending += [(squares, costs, second_low, high), (squares, costs, low, first_high)]


def _within(squares: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    columns, rows = squares
    return (columns >= low[0]) & (columns <= high[0]) & (rows >= low[1]) & (rows <= high[1])


def _cut(places: np.ndarray, costs: np.ndarray, share: float) -> int:
    """The place that has nearest to `share` of the cost before it. Neither side is empty."""
    distinct, positions = np.unique(places, return_inverse=True)
    before = np.cumsum(np.bincount(positions, costs))
    return int(distinct[1 + abs(before[:-1] - share * before[-1]).argmin()])
