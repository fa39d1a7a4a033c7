"""The HTML page's plots as numbers: bars along an axis, and clouds seen from one side. The template draws them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from poem_runtime.preparation.rotations import upright
from poem_runtime.report import tables
from poem_runtime.results import label_colors

MOST_DOTS = 2048


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    kind: str  # chooses the colour


@dataclass(frozen=True)
class Chart:
    title: str
    axis: str
    bars: list[Bar]
    show: Callable[[float], str]
    logarithmic: bool = False

    @property
    def ticks(self) -> list[float]:
        """Round values that span the bars."""
        values = [bar.value for bar in self.bars if bar.value > 0] or [1]
        if self.logarithmic:
            powers = range(math.ceil(math.log10(min(values))) - 1, math.ceil(math.log10(max(values))) + 1)
            return [10.0**power for power in powers]
        unit = 10.0 ** math.floor(math.log10(max(values) / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= max(values) * (1 - 1e-9))
        return [step * count for count in range(math.ceil(max(values) / step) + 1)]

    def position(self, value: float) -> float:
        """From 0 to 1 along the axis."""
        first, *_, last = self.ticks
        if self.logarithmic:
            return math.log(max(value, first) / first) / math.log(last / first)
        return value / last


def compact(value: float) -> str:
    scale, prefix = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= pair[0]), (1, ""))
    return f"{value / scale:.4g}{prefix}" if value / scale >= 999 else f"{value / scale:.3g}{prefix}"


def operations(report: tables.Report) -> Chart:
    bars = [Bar(layer["name"], layer["flops"] + layer["bops"], _kind(layer)) for layer in report["layers"]]
    return Chart("Operations by layer", "multiply-adds, logarithmic", bars, compact, logarithmic=True)


def time_by_layer(report: tables.Report) -> list[Chart]:
    kinds = {layer["name"]: _kind(layer) for layer in report["layers"]}
    charts = []
    for device, bench in zip(tables.device_names(report), report["measured"], strict=True):
        if spent := bench["layer_ms"]:
            bars = [Bar(name, 1e3 * spent.get(name, 0), kinds.get(name, "other")) for name in kinds | spent]
            charts.append(Chart(f"Time by layer ({device})", "microseconds", bars, compact))
    return charts


def memory(report: tables.Report) -> Chart:
    totals, layers = report["counted"], report["layers"]
    packed = sum(layer["weight_bytes"] for layer in layers if layer["packed"])
    bars = [
        Bar("Packed weights", packed, "packed"),
        Bar("Real weights", totals["weight_bytes"] - packed, "float"),
        Bar("Thresholds, constants", totals["threshold_bytes"], "other"),
        Bar("Kernel code", totals["code_bytes"], "other"),
        Bar("Working memory", totals["working_memory_bytes"], "other"),
    ]
    return Chart("Memory", "bytes", bars, compact)


def speedups(report: tables.Report) -> Chart:
    names = {"paper_model": "Paper model (predicted)", "counted": "Counts (predicted)", "measured": "Measured"}
    ratios = report["speedup"]
    bars = [
        Bar(name, ratios[key], "packed" if key == "measured" else "other") for key, name in names.items() if ratios[key]
    ]
    return Chart("Promised against measured", "speed-up over the real-valued twin", bars, "{:.3g}x".format)


def colour(label: int) -> str:
    return "#" + label_colors(np.array([label]))[0].tobytes().hex()


def dots(points: list[list[float]], labels: list[int], up: str) -> list[tuple[int, int, int]]:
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
