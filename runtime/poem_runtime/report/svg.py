"""Charts as SVG that stands alone: in the page, or as a file for a paper. It has no style sheet, script or font."""

import html
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

from poem_runtime import kinds
from poem_runtime.report.charts import Bars, Chart, Matrix, Scatter
from poem_runtime.report.tables import compact
from poem_runtime.results import printable

INK, FAINT, GRID = "#1c2430", "#566070", "#dfe3e9"
# Okabe and Ito's colours, which stay apart for colour-blind readers. Series also differ in shape, for print in grey.
KIND_COLOURS = {"packed": "#0072b2", "float": "#e69f00", "geometry": "#009e73", "other": "#8c96a5"}
SERIES_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
FONT, LINE = 11, 13
LABEL_WIDTH = 200  # beyond which a name takes another line

Box = tuple[float, float, float, float]  # left, top, right, bottom


def draw(chart: Chart) -> str:
    width, height, parts = (
        _bars(chart) if isinstance(chart, Bars) else _scatter(chart) if isinstance(chart, Scatter) else _matrix(chart)
    )
    frame = {"width": width, "height": height, "viewBox": f"0 0 {width:.1f} {height:.1f}", "role": "img"}
    style = {"font_family": "Helvetica, Arial, sans-serif", "font_size": FONT, "fill": INK}
    identity = {"class": "plot", "data_generator": kinds.MARK, "xmlns": "http://www.w3.org/2000/svg"}
    paper = _tag("rect", width=width, height=height, fill="#fff")
    return _tag("svg", "\n".join([paper, *parts]), **identity, **frame, **style, aria_label=chart.title) + "\n"


def pieces(name: str) -> list[str]:
    """A name cut after its dots, slashes and spaces, which is where a line may break."""
    return re.findall(r"[./ ]*[^./ ]+[./ ]*", name) or [name]


def _bars(chart: Bars) -> tuple[float, float, list[str]]:
    labels = [_wrap(bar.label) for bar in chart.bars]
    left, span = 8 + max((_width(line) for lines in labels for line in lines), default=0), 256
    rows, y = [], 4.0
    for bar, lines in zip(chart.bars, labels, strict=True):
        length, middle = span * chart.axis.position(bar.value), y + LINE * (len(lines) - 1) / 2
        shapes = [
            _tag("title", _escape(f"{bar.label}: {chart.axis.show(bar.value)}")),
            *(_text(left - 6, y + 10 + LINE * number, line, text_anchor="end") for number, line in enumerate(lines)),
            _tag("rect", x=left, y=middle, width=length, height=LINE, fill=KIND_COLOURS[bar.kind]),
            _text(left + length + 4, middle + 10, chart.axis.show(bar.value)),
        ]
        rows.append(_tag("g", "".join(shapes)))
        y += LINE * len(lines) + 5
    parts = [*_bottom_axis(chart, left, span, 0, y), *rows]
    x, y = left, y + 36
    for kind in dict.fromkeys(bar.kind for bar in chart.bars if chart.legend):
        parts += [_tag("rect", x=x, y=y, width=9, height=9, fill=KIND_COLOURS[kind]), _text(x + 13, y + 8, kind)]
        x += 24 + _width(kind)
    return left + span + 50, y + 14 * chart.legend, parts


def _scatter(chart: Scatter) -> tuple[float, float, list[str]]:
    left, top, span, rise = 62, 12, 560, 300
    parts = _bottom_axis(chart, left, span, top, top + rise)
    for tick in chart.upright.ticks:
        y = top + rise * (1 - chart.upright.position(tick))
        parts.append(_tag("line", x1=left, x2=left + span, y1=y, y2=y, stroke=GRID))
        parts.append(_text(left - 6, y + 4, chart.upright.show(tick), text_anchor="end", fill=FAINT))
    turned = _upright(14, top + rise / 2)
    parts.append(_text(0, 0, chart.upright.name, text_anchor="middle", fill=FAINT, transform=turned))

    places = {
        dot: (left + span * chart.axis.position(dot.x), top + rise * (1 - chart.upright.position(dot.y)))
        for dot in chart.dots
    }
    series, y = list(dict.fromkeys(dot.series for dot in chart.dots)), top + rise + 46.0
    for number, name in enumerate(series):
        steps = [places[dot] for dot in chart.front(name)]
        path = "".join(f"H{x:.1f}V{up:.1f}" if at else f"M{x:.1f} {up:.1f}" for at, (x, up) in enumerate(steps))
        parts.append(_tag("path", d=path, fill="none", stroke=_colour(number), stroke_dasharray="3 3", opacity=0.6))
        parts += [_marker(left + 5, y - 4, number), _text(left + 16, y, name)]
        y += LINE + 3
    width = max(left + span + 30, left + 16 + max(map(_width, series)))
    taken: list[Box] = [(x - 6, up - 6, x + 6, up + 6) for x, up in places.values()]
    for dot, (x, up) in places.items():
        box = min(_label_boxes(x, up, _width(dot.label)), key=lambda box: _clashes(box, taken, left, width, top + rise))
        taken.append(box)
        if abs(box[3] - LINE / 2 - up) > 1.5 * LINE:
            parts.append(_tag("line", x1=x, y1=up, x2=min(max(x, box[0]), box[2]), y2=box[1] + 7, stroke=FAINT))
        hint = _tag("title", _escape(f"{dot.label}: {chart.upright.show(dot.y)}, {chart.axis.show(dot.x)}"))
        before = box[2] < x
        label = _text(box[2 if before else 0], box[3] - 3, dot.label, text_anchor="end" if before else "start")
        parts.append(_tag("g", hint + _marker(x, up, series.index(dot.series)) + label))
    return width, y - 8, parts


def _label_boxes(x: float, y: float, width: float) -> Iterator[Box]:
    """Where a dot's label may go, nearest first."""
    for lines in (-0.7, 0.7, 0, -2, 2, -3, 3, -4, 4, -5, 5):
        for start in (x + 8, x - 8 - width):
            yield start, y + LINE * (lines - 0.5), start + width, y + LINE * (lines + 0.5)


def _clashes(box: Box, taken: Sequence[Box], left: float, right: float, bottom: float) -> tuple[bool, int]:
    outside = box[0] < left or box[2] > right or box[1] < 0 or box[3] > bottom
    return outside, sum(
        box[0] < far and near < box[2] and box[1] < low and high < box[3] for near, high, far, low in taken
    )


def _matrix(chart: Matrix) -> tuple[float, float, list[str]]:
    """A cell's shade is its share of the row, with small shares raised so that rare mistakes can be seen."""
    figures = [[compact(count) if count else "" for count in row] for row in chart.counts]
    cell = max(20, 4 + max(_width(figure) for row in figures for figure in row))
    margin, tall = 26 + max(map(_width, chart.names)), 18 if len(chart.names) > 16 else 24
    right, bottom = margin + cell * len(chart.names), margin + tall * len(chart.names)
    parts = [
        _text((margin + right) / 2, 11, "answer", text_anchor="middle", fill=FAINT),
        _text(0, 0, "true class", text_anchor="middle", fill=FAINT, transform=_upright(11, (margin + bottom) / 2)),
    ]
    for number, name in enumerate(chart.names):
        x, y = margin + cell * number, margin + tall * number
        parts.append(
            _tag("path", d=f"M{margin:.1f} {y:.1f}H{right:.1f}M{x:.1f} {margin:.1f}V{bottom:.1f}", stroke=GRID)
        )
        parts.append(_text(margin - 5, y + tall / 2 + 4, name, text_anchor="end"))
        parts.append(_text(0, 0, name, transform=_upright(x + cell / 2 + 4, margin - 5)))
    for number, counts in enumerate(chart.counts):
        for column in (column for column, count in enumerate(counts) if count):
            x, y, shade = margin + cell * column, margin + tall * number, math.sqrt(counts[column] / sum(counts))
            hint = _tag("title", _escape(f"{chart.names[number]} as {chart.names[column]}: {counts[column]:,}"))
            square = _tag("rect", x=x, y=y, width=cell, height=tall, fill=_colour(column != number), opacity=shade)
            ink = "#fff" if shade > 0.7 else INK
            figure = _text(x + cell / 2, y + tall / 2 + 4, figures[number][column], text_anchor="middle", fill=ink)
            parts.append(_tag("g", hint + square + figure))
    parts.append(
        _tag("rect", x=margin, y=margin, width=right - margin, height=bottom - margin, fill="none", stroke=GRID)
    )
    return right + 2, bottom + 2, parts


def _bottom_axis(chart: Bars | Scatter, left: float, span: float, top: float, bottom: float) -> list[str]:
    parts = [_text(left + span / 2, bottom + 29, chart.axis.name, text_anchor="middle", fill=FAINT)]
    for tick in chart.axis.ticks:
        x = left + span * chart.axis.position(tick)
        parts.append(_tag("line", x1=x, x2=x, y1=top, y2=bottom + 3, stroke=GRID))
        parts.append(_text(x, bottom + 14, chart.axis.show(tick), text_anchor="middle", fill=FAINT))
    return parts


def _marker(x: float, y: float, series: int) -> str:
    corners = (16, 4, 3, 5)[series % 4]
    turns = (2 * math.pi * corner / corners for corner in range(corners))
    radius = 4.5 if corners == 16 else 6
    points = " ".join(f"{x + radius * math.sin(turn):.1f},{y - radius * math.cos(turn):.1f}" for turn in turns)
    return _tag("polygon", points=points, fill=_colour(series))


def _colour(series: int) -> str:
    return SERIES_COLOURS[series % len(SERIES_COLOURS)]


def _upright(x: float, y: float) -> str:
    return f"translate({x:.1f} {y:.1f}) rotate(-90)"


def _wrap(name: str) -> list[str]:
    lines = [""]
    for piece in pieces(name):
        if lines[-1] and _width(lines[-1] + piece) > LABEL_WIDTH:
            lines.append("")
        lines[-1] += piece
    return lines


def _width(text: str) -> float:
    """A little more than the text takes in the usual sans-serif fonts, since the reader's own is not known."""

    def ems(letter: str) -> float:
        if letter in "mwMW%@" or unicodedata.east_asian_width(letter) in "WF":
            return 1
        return 0.36 if letter in "ijlft.,:/ ()" else 0.78 if letter.isupper() else 0.62

    return FONT * sum(map(ems, printable(text)))


def _text(x: float, y: float, text: str, **attributes: object) -> str:
    return _tag("text", _escape(text), x=x, y=y, **attributes)


def _tag(name: str, content: str = "", /, **attributes: object) -> str:
    values = {key: str(round(value, 2) if isinstance(value, float) else value) for key, value in attributes.items()}
    listed = "".join(f' {key.replace("_", "-")}="{_escape(value)}"' for key, value in values.items())
    return f"<{name}{listed}>{content}</{name}>"


def _escape(text: str) -> str:
    return html.escape(printable(text))
