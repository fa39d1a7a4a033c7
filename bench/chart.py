"""Draw the README's chart from the speed suite's figures.

python bench/chart.py build/bench.json docs/images/speed.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from poem_models.pretrained import cards

OURS = "poem-edge"
TITLES = {
    "pointnet": "PointNet",
    "pointnet2": "PointNet++",
    "dgcnn": "DGCNN",
    "pointnet-parts": "PointNet, parts",
    "tetrasphere": "TetraSphere",
    "implicit": "Implicit embedding",
}
COLUMNS = 2
OUR_COLOUR, PEER_COLOUR = "#0b6bcb", "#a9b1ba"


def caption(about: dict[str, Any]) -> str:
    card = cards().get(about["weights"])
    quality = f"{card['score']:.1%} {card['metric']}" if card else "untrained" * (about["weights"] == "untrained")
    return ", ".join(filter(None, [f"{about['points']:,} points", quality, f"{about['bytes'] / 1e6:.2f} MB"]))


def peer_times(row: dict[str, Any]) -> dict[str, float]:
    return {name: ms for name, ms in row["milliseconds"].items() if OURS not in name and "alone" not in name}


def draw(document: dict[str, Any]) -> Figure:
    found = {row["about"].get("network"): row for row in document["results"]}
    rows = [found[name] for name in TITLES if name in found]
    lengths = [
        max(len(peer_times(row)) for row in rows[top : top + COLUMNS]) + 1 for top in range(0, len(rows), COLUMNS)
    ]
    figure = Figure(figsize=(10, 0.3 + 0.45 * len(lengths) + 0.24 * sum(lengths)), layout="constrained")
    grid = figure.add_gridspec(len(lengths), COLUMNS, height_ratios=lengths)
    for number, row in enumerate(rows):
        axes, ours = figure.add_subplot(grid[number]), row["milliseconds"][OURS]
        peers = peer_times(row)
        times = {f"{OURS}, 1-bit": ours, **dict(sorted(peers.items(), key=lambda entry: entry[1]))}
        names = [name.replace(" and ", " and\n") for name in times]
        bars = axes.barh(names, list(times.values()), 0.7, color=[OUR_COLOUR] + [PEER_COLOUR] * len(peers))
        labels = [
            f"{ms:,.{(ms < 100) + (ms < 10)}f} ms" + f"  ({ms / ours:.1f}x)" * (ms is not ours) for ms in times.values()
        ]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
        axes.set(xlim=(0, 1.55 * max(times.values())), ylim=(lengths[number // COLUMNS] - 0.4, -0.6), xticks=[])
        axes.set_title(f"{TITLES[row['about']['network']]}\n{caption(row['about'])}", loc="left", fontsize=10)
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Median time for one cloud on one thread of {document['cpu']}. Shorter is better.", fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that `pytest bench` wrote")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        draw(json.loads(args.results.read_text())).savefig(args.chart, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
