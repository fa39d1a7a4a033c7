"""The report's figures as numbers: bars, scatter plots, matrices, and clouds seen from one side."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from poem_runtime.preparation.rotations import upright
from poem_runtime.report import classes, comparison, tables
from poem_runtime.report.tables import Report, compact
from poem_runtime.results import label_colors

MOST_DOTS = 2048


@dataclass(frozen=True)
class Axis:
    name: str
    ticks: list[float]  # round values that span the data
    show: Callable[[float], str]
    is_logarithmic: bool = False

    @classmethod
    def linear(cls, name: str, low: float, high: float, show: Callable[[float], str]) -> "Axis":
        extent = high - low or 1
        unit = 10.0 ** math.floor(math.log10(extent / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= extent * (1 - 1e-9))
        steps = range(math.floor(low / step + 1e-9), math.ceil((low + extent) / step - 1e-9) + 1)
        return cls(name, [step * count for count in steps], show)

    @classmethod
    def logarithmic(cls, name: str, values: Iterable[float], show: Callable[[float], str]) -> "Axis":
        """Powers of ten, with their doubles and halves where the values span few of them."""
        low, *_, high = sorted([value for value in values if value > 0] * 2 or [1, 1])
        powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
        ticks = [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if high < 30 * low else (1,))]
        first, last = max(tick for tick in ticks if tick < low), min(tick for tick in ticks if tick > high)
        return cls(f"{name}, logarithmic", [tick for tick in ticks if first <= tick <= last], show, True)

    def position(self, value: float) -> float:
        """From 0 to 1 along the axis."""
        first, *_, last = self.ticks
        if self.is_logarithmic:
            return math.log(max(value, first) / first) / math.log(last / first)
        return (value - first) / (last - first)


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    kind: str  # chooses the colour


@dataclass(frozen=True)
class Bars:
    title: str
    axis: Axis
    bars: list[Bar]
    legend: bool = False


@dataclass(frozen=True)
class Dot:
    label: str
    x: float
    y: float
    series: str


@dataclass(frozen=True)
class Scatter:
    title: str
    axis: Axis
    upright: Axis
    dots: list[Dot]

    def front(self, series: str) -> list[Dot]:
        """The dots that no other of the series beats in both cost and score, cheapest first."""
        best: list[Dot] = []
        for dot in sorted((dot for dot in self.dots if dot.series == series), key=lambda dot: (dot.x, -dot.y)):
            best += [dot] if not best or dot.y > best[-1].y else []
        return best


@dataclass(frozen=True)
class Matrix:
    title: str
    names: list[str]
    counts: list[list[int]]


Chart = Bars | Scatter | Matrix


def all_charts(models: Sequence[Report]) -> list[tuple[str, Chart]]:
    """Each with the title of its model, where there are several. The first is the report's main figure."""
    found: list[tuple[str, Chart]] = [("", chart) for chart in accuracy_against_cost(models)]
    for model in models:
        own: list[Chart] = [*confusion(model), operations(model), *time_by_layer(model), memory(model), speedups(model)]
        found += [(model["title"] * (len(models) > 1), chart) for chart in own]
    return found


def accuracy_against_cost(models: Sequence[Report]) -> list[Scatter]:
    """Against time on each real device. Several models of which none was timed are set against their counts."""
    scored = [model for model in models if model["scores"]]
    # By custom, parts are judged shape by shape, and scenes on all their points together.
    score = "class_miou" if any(model["counted"]["in_cells"] for model in scored) else "instance_miou"
    score = score if all(score in model["scores"] for model in scored) else "accuracy"
    dots = [
        Dot(model["title"], bench["latency_ms"]["median"], model["scores"][score], _setting(bench))
        for model, bench in comparison.runs(scored)
        if not bench["emulated"] and comparison.scores_at(model, bench["points"])
    ]
    cost, axis = "time", Axis.logarithmic("median milliseconds a cloud", (dot.x for dot in dots), compact)
    if not dots and len(scored) > 1:
        series = "counted, not timed"
        dots = [Dot(m["title"], max(m["counted"]["computation"], 1), m["scores"][score], series) for m in scored]
        cost, axis = "computation", Axis.logarithmic("64 x FLOPs + BOPs", (dot.x for dot in dots), compact)
    if not dots:
        return []
    low, high = max(min(dot.y for dot in dots) - 0.01, 0), min(max(dot.y for dot in dots) + 0.01, 1)
    upright = Axis.linear(classes.OVERALL[score], low, high, lambda share: f"{100 * share:.3g}%")
    return [Scatter(f"{upright.name} against {cost}", axis, upright, dots)]


def confusion(report: Report) -> list[Matrix]:
    scores = report["scores"] or {}
    shown = classes.occurring(scores)
    if not 0 < len(shown) <= classes.MOST_IN_MATRIX:
        return []
    counts = [[scores["confusion"][row][column] for column in shown] for row in shown]
    return [Matrix("Confusion matrix", [scores["classes"][row]["name"] for row in shown], counts)]


def operations(report: Report) -> Bars:
    bars = [Bar(layer["name"], layer["flops"] + layer["bops"], _kind(layer)) for layer in report["layers"]]
    axis = Axis.logarithmic("multiply-adds", (bar.value for bar in bars), compact)
    return Bars("Operations by layer", axis, bars, legend=True)


def time_by_layer(report: Report) -> list[Bars]:
    kinds = {layer["name"]: _kind(layer) for layer in report["layers"]}
    charts = []
    for device, bench in zip(tables.device_names(report), report["measured"], strict=True):
        if spent := bench["layer_ms"]:
            bars = [Bar(name, 1e3 * spent.get(name, 0), kinds.get(name, "other")) for name in kinds | spent]
            charts.append(Bars(f"Time by layer ({device})", _from_zero("microseconds", bars), bars, legend=True))
    return charts


def memory(report: Report) -> Bars:
    totals, layers = report["counted"], report["layers"]
    packed = sum(layer["weight_bytes"] for layer in layers if layer["packed"])
    bars = [
        Bar("Packed weights", packed, "packed"),
        Bar("Real weights", totals["weight_bytes"] - packed, "float"),
        Bar("Thresholds, constants", totals["threshold_bytes"], "other"),
        Bar("Kernel code", totals["code_bytes"], "other"),
        Bar("Working memory", totals["working_memory_bytes"], "other"),
    ]
    return Bars("Memory", _from_zero("bytes", bars), bars)


def speedups(report: Report) -> Bars:
    names = {"paper_model": "Paper model (predicted)", "counted": "Counts (predicted)"}
    names |= {"measured": "Measured, over float32", "measured_int8": "Measured, over int8"}
    ratios = report["speedup"]
    bars = [Bar(names[key], ratios[key], "packed" if "measured" in key else "other") for key in names if ratios[key]]
    return Bars("Promised against measured", _from_zero("speed-up over the twin", bars, "{:.3g}x".format), bars)


def _from_zero(name: str, bars: Sequence[Bar], show: Callable[[float], str] = compact) -> Axis:
    return Axis.linear(name, 0, max(bar.value for bar in bars), show)


def _setting(bench: comparison.Bench) -> str:
    return f"{tables.device_name(bench)}, {bench['threads']} thread{'s' * (bench['threads'] > 1)}"


def colour(label: int) -> str:
    return "#" + label_colors(np.array([label]))[0].tobytes().hex()


def view_of(points: list[list[float]], labels: list[int], up: str) -> list[tuple[int, int, int]]:
    """x and y from 0 to 1000, and a label, for a three-quarter view from above. The farthest points come first."""
    step = -(-len(points) // MOST_DOTS)
    xyz = np.array(points)[::step] @ upright(up, "z")
    heading, tilt = math.radians(35), math.radians(25)
    right = np.array([math.cos(heading), math.sin(heading), 0])
    toward = np.array([right[1] * math.cos(tilt), -right[0] * math.cos(tilt), math.sin(tilt)])
    flat = xyz @ np.stack([right, -np.cross(toward, right)], 1)
    flat -= (flat.min(0) + flat.max(0)) / 2
    placed = (500 + 470 * flat / (abs(flat).max() or 1)).astype(int).tolist()
    return [(placed[at][0], placed[at][1], labels[at * step]) for at in np.argsort(xyz @ toward).tolist()]


def _kind(layer: dict[str, Any]) -> str:
    return "geometry" if layer["kind"] == "geometry" else "packed" if layer["packed"] else "float"
