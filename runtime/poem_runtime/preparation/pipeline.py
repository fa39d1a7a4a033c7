"""What the input pipeline means, in NumPy. An artifact carries it as kernels, which give the same bits.

1. Turn the scan upright, and leave out its missing returns.
2. Order the distinct points by a hash of their numbers, and keep the first `points` of them. So the result does not
   depend on the scan's order, and any leading run of it is a uniform random sample.
3. Leave out the strays, and centre and scale the rest in double precision.
4. Divide the channels by their scales, fill the input by cycling through the points, and turn it to its frame.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from poem_runtime.errors import PoemError
from poem_runtime.format.description import Preprocessing
from poem_runtime.preparation import rules
from poem_runtime.preparation.preprocess import to_frame
from poem_runtime.preparation.rotations import upright_columns

ROWS_AT_ONCE = 1 << 14


class Prepared(NamedTuple):
    inputs: np.ndarray  # float32 (points, width): the distinct points, then their repeats
    rows: np.ndarray  # for each distinct point, its first row in the scan
    usable: np.ndarray  # for each row of the scan, False if it is a missing return


def prepare(
    table: np.ndarray, steps: Preprocessing, up: str | None = None, *, organised: bool = False, raw: bool = False
) -> Prepared:
    """The network's input for a scan of (rows, width) numbers that stands along `up`.

    In an `organised` scan every (0, 0, 0) is a missing return. `raw` says that the channels are in a sensor's units,
    which matters only where `steps` records no scales.
    """
    keys, usable, zeros = np.empty(len(table), np.uint64), np.empty(len(table), bool), np.empty(len(table), bool)
    for first in range(0, len(table), ROWS_AT_ONCE):
        block = slice(first, first + ROWS_AT_ONCE)
        columns = upright_values(table[block], steps, up)
        usable[block] = (abs(columns[:3]) <= rules.LARGEST_VALUE).all(0)
        zeros[block] = (columns[:3] == 0).all(0)
        keys[block] = _keys(columns)
    zero_count = np.count_nonzero(zeros)
    if organised or (zero_count > 1 and rules.ZEROS_ONE_IN * zero_count > np.count_nonzero(usable)):
        usable &= ~zeros
    if not usable.any():
        raise PoemError(f"all {len(table):,} points are missing returns")
    rows = _first_distinct(keys, np.flatnonzero(usable), steps.points)
    sample = upright_values(table[rows], steps, up)
    kept, centre, centred, squared_radius = _without_strays(sample[:3])
    if len(kept) < len(rows):
        rows, sample = rows[kept], sample[:, kept]

    squared_offset = _squared_lengths(centre)
    if zero_count and squared_offset > _squared_gap(len(rows)) * squared_radius > 0:
        usable &= ~zeros
    if steps.normalisation == "unit-sphere":
        sample[:3] = centred * (1 / np.sqrt(squared_radius or 1))
    elif steps.normalisation == "centre" or squared_offset > rules.FAR_RADII**2 * squared_radius > 0:
        sample[:3] = centred
    if steps.scales or raw:
        _scale_channels(sample, steps)
    inputs = np.resize(sample.T.astype(np.float32, order="C"), (steps.points, len(sample)))
    return Prepared(to_frame(inputs, steps), rows, usable)


def upright_values(table: np.ndarray, steps: Preprocessing, up: str | None) -> np.ndarray:
    """Doubles (width, rows), turned to the network's axis, where zero has one sign.

    A channel that is missing is zero. The others are rounded to float32, as readers store them.
    """
    sources, signs = upright_columns(up or steps.scan_up, steps, table.shape[1])
    columns = np.empty(table.shape[::-1])
    with np.errstate(invalid="ignore", over="ignore"):
        for column, source, sign in zip(columns, sources, signs, strict=True):
            np.multiply(table[:, source], sign, out=column, dtype=np.float64, casting="unsafe")
        columns[3:] = columns[3:].astype(np.float32)
        columns += 0.0
    if len(columns) > 3:
        columns[3:][~(abs(columns[3:]) <= rules.LARGEST_VALUE)] = 0
    return columns


def color_unit(colors: np.ndarray, usual: float) -> float:
    """The range that holds the most values. 0 and 1 occur in all of them, so with nothing else the unit is `usual`."""
    fraction, byte, _ = rules.COLOR_UNITS
    ranges = (colors > 0) & (colors < fraction), (colors > fraction) & (colors <= byte), colors > byte
    votes = [np.count_nonzero(inside) for inside in ranges]
    return rules.COLOR_UNITS[votes.index(max(votes))] if any(votes) else usual


def _keys(columns: np.ndarray) -> np.ndarray:
    keys = np.full(columns.shape[1], rules.KEY_START, np.uint64)
    for bits in columns.view(np.uint64):
        keys ^= bits
        keys *= np.uint64(rules.KEY_MIX)
        keys ^= keys >> np.uint64(32)
    return keys * np.uint64(rules.KEY_FINISH)


def _first_distinct(keys: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Of `rows`, the first with each of the `count` lowest keys. Keys are uniform, so few need sorting."""
    share = 2 * (count + 16) / len(rows)
    while True:
        low = rows if share >= 1 else rows[keys[rows] < np.uint64(share * 2**64)]
        order = low[np.argsort(keys[low])]
        ordered = keys[order]
        starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1])[: len(low)])
        if len(starts) >= count or share >= 1:
            return (order if len(starts) == len(low) else np.minimum.reduceat(order, starts))[:count]
        share *= 4


def _without_strays(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The points that stay, their mean, their offsets from it, and the largest offset's square.

    A far stray pulls the mean, and so hides nearer ones. The search is repeated until it finds none.
    """
    count = xyz.shape[1]
    allowed = min(max(count // rules.STRAYS_ONE_IN, rules.STRAYS_ALLOWED), count // rules.STRAYS_NEVER_ONE_IN)
    kept = np.arange(count)
    while True:
        # Taking one point away first keeps the detail of map coordinates.
        shifted = xyz - xyz[:, :1]
        mean = _sums(shifted) / len(kept)
        centred = shifted - mean[:, None]
        squares = _squared_lengths(centred)
        outermost = np.sort(squares)[::-1][: allowed + 1]
        gaps = np.flatnonzero(outermost[:-1] > _squared_gap(len(kept)) * outermost[1:])
        if not len(gaps):
            return kept, xyz[:, 0] + mean, centred, float(outermost[0])
        inside = squares < outermost[gaps[-1]]
        kept, xyz, allowed = kept[inside], xyz[:, inside], allowed - gaps[-1] - 1


def _squared_gap(count: int) -> float:
    gap = rules.STRAY_GAP + rules.STRAY_GAP_IF_FEW / count
    return gap * gap


def _squared_lengths(xyz: np.ndarray) -> np.ndarray:
    return xyz[0] * xyz[0] + xyz[1] * xyz[1] + xyz[2] * xyz[2]


def _sums(values: np.ndarray) -> np.ndarray:
    padded = np.zeros((len(values), -(-values.shape[1] // rules.SUM_LANES) * rules.SUM_LANES))
    padded[:, : values.shape[1]] = values
    lanes = padded.reshape(len(values), -1, rules.SUM_LANES).sum(1)
    while half := lanes.shape[1] // 2:
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes[:, 0]


def _scale_channels(sample: np.ndarray, steps: Preprocessing) -> None:
    for channel in steps.channels:
        columns, scale = steps.columns(channel), steps.scale(channel)
        values = sample[columns.start : columns.stop]
        if channel == "colors":
            scale = color_unit(values, scale or rules.COLOR_UNITS[1])
        elif channel == "intensity" and not scale:
            scale = abs(values).max()
        values /= scale or 1
