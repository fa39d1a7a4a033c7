"""A scan from above: each pixel has the colour of its highest point's label, shaded by the relief."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from poem_runtime import kinds
from poem_runtime.errors import PoemError
from poem_runtime.execution.answers import label_totals
from poem_runtime.execution.objects import Object
from poem_runtime.preparation.rotations import upright
from poem_runtime.writing.scan import LabelledScan

MOST_PIXELS, FEWEST_PIXELS = 2000, 900  # along the longer side
POINTS_A_PIXEL = 2
POINTS_SAMPLED = 200_000
LEFT_OUT = 0.005  # of the points at each end of an axis, where a few strays would shrink everything else
LABEL_BITS = 20
EMPTY = np.iinfo(np.int64).min
PAPER, INK = (255, 255, 255), (24, 24, 24)
MARGIN, LINE, LEGEND_WIDTH = 16, 24, 260


@dataclass(frozen=True)
class _View:
    low: np.ndarray  # x, y and z at the lower left corner
    pixel: float  # metres
    columns: int
    rows: int


def write_png(file: BinaryIO, scan: LabelledScan) -> None:
    view = _view(scan)
    zoom = -(-FEWEST_PIXELS // max(view.columns, view.rows))
    picture = Image.fromarray(_colors(_highest(scan, view), scan, view.pixel)[::-1].repeat(zoom, 0).repeat(zoom, 1))
    draw = ImageDraw.Draw(picture)
    for one in scan.objects:
        corners = (_corners(one) - view.low[:2]) * (zoom / view.pixel)
        draw.polygon([(x, picture.height - y) for x, y in corners.tolist()], outline=INK)
    # First among the chunks, where the kind of file is looked for.
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", kinds.MARK)
    _with_legend(picture, scan, view.pixel / zoom).save(file, "PNG", pnginfo=notes)


def _upright_blocks(scan: LabelledScan) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for block, rows in scan.blocks():
        yield (block.in_metres if scan.codes else block.points) @ upright(scan.up, "z"), scan.labels[rows]


def _view(scan: LabelledScan) -> _View:
    step = scan.points // POINTS_SAMPLED + 1
    parts = [points[::step][labels[::step] >= 0] for points, labels in _upright_blocks(scan)]
    sample = np.concatenate(parts)
    if not len(sample):
        raise PoemError("there are no labelled points to draw")
    low, high = np.quantile(sample, [LEFT_OUT, 1 - LEFT_OUT], axis=0)
    spare = 4 * LEFT_OUT * (high - low)
    low, high = np.maximum(low - spare, sample.min(0)), np.minimum(high + spare, sample.max(0))
    width, height = (high - low)[:2].tolist()
    # Most of a sweep's rectangle is empty, so the density is that of the ground that has points.
    coarse = max(width, height) / 64 or 1
    covered = len(np.unique((sample[:, :2] - low[:2]) // coarse @ [1, 1 << 20])) * coarse**2
    pixel = max(np.sqrt(POINTS_A_PIXEL * covered / scan.points), max(width, height) / MOST_PIXELS)
    return _View(low, float(pixel), int(width / pixel) + 1, int(height / pixel) + 1)


def _highest(scan: LabelledScan, view: _View) -> np.ndarray:
    """For each pixel, the highest point's height in millimetres with its label in the low bits, or EMPTY."""
    highest = np.full(view.rows * view.columns, EMPTY)
    for points, labels in _upright_blocks(scan):
        x, y, z = (points - view.low).T
        column, row = np.floor(x / view.pixel), np.floor(y / view.pixel)
        shown = (labels >= 0) & (column >= 0) & (column < view.columns) & (row >= 0) & (row < view.rows)
        heights = (z[shown].clip(-1e9, 1e9) * 1000).astype(np.int64)
        pixels = (row[shown] * view.columns + column[shown]).astype(np.intp)
        np.maximum.at(highest, pixels, (heights << LABEL_BITS) + labels[shown])
    return highest.reshape(view.rows, view.columns)


def _colors(highest: np.ndarray, scan: LabelledScan, pixel: float) -> np.ndarray:
    # A gap between two points takes the lower of them.
    framed = np.pad(highest, 1, constant_values=EMPTY)
    pairs = (framed[1:-1, :-2], framed[1:-1, 2:]), (framed[:-2, 1:-1], framed[2:, 1:-1])
    highest = np.where(highest == EMPTY, np.maximum(*(np.minimum(*pair) for pair in pairs)), highest)
    held = highest != EMPTY
    heights = np.pad(np.where(held, (highest >> LABEL_BITS) / 1000, np.nan), 1, mode="edge")
    # Light comes from the north-west.
    slope = np.nan_to_num(heights[1:-1, 1:-1] - heights[2:, :-2]) / pixel
    colors = scan.color_table[highest & (1 << LABEL_BITS) - 1] * (1 + 0.22 * np.tanh(slope / 2))[..., None]
    return np.where(held[..., None], colors.clip(0, 255), PAPER).astype(np.uint8)


def _corners(one: Object) -> np.ndarray:
    cosine, sine = np.cos(one.heading), np.sin(one.heading)
    unturned = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) * one.size[:2] / 2
    return unturned @ [[cosine, sine], [-sine, cosine]] + one.centre[:2]


def _with_legend(picture: Image.Image, scan: LabelledScan, pixel: float) -> Image.Image:
    totals = label_totals(scan.labels)
    shown = np.flatnonzero(totals).tolist()[: MOST_PIXELS // LINE]
    height = max(picture.height, (len(shown) + 3) * LINE)
    page = Image.new("RGB", (picture.width + LEGEND_WIDTH + 2 * MARGIN, height + 2 * MARGIN), PAPER)
    page.paste(picture, (MARGIN, MARGIN))
    draw, font, left = ImageDraw.Draw(page), ImageFont.load_default(15), picture.width + 2 * MARGIN
    for line, label in enumerate(shown):
        top, name = MARGIN + line * LINE, scan.names[label] if label < len(scan.names) else str(label)
        draw.rectangle((left, top, left + 16, top + 16), tuple(scan.color_table[label].tolist()))
        draw.text((left + LINE, top), f"{' '.join(name.split())[:22]}  {totals[label] / totals.sum():.1%}", INK, font)
    room = (LEGEND_WIDTH - 2 * MARGIN) * pixel
    decade = 10 ** np.floor(np.log10(room))
    length = max(factor * decade for factor in (1, 2, 5) if factor * decade <= room * 1.001)
    top = MARGIN + (len(shown) + 1) * LINE
    draw.rectangle((left, top, left + length / pixel, top + 3), INK)
    draw.text((left, top + 8), f"{length:,.10g}{' m' if scan.codes else ''}", INK, font)
    return page
