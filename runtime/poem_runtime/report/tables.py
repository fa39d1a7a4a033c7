"""The report as tables of text, which the terminal, Markdown and HTML outputs share."""

from dataclasses import dataclass
from typing import Any

Report = dict[str, Any]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    text_columns: int = 1  # the first columns hold words, and the rest figures


def size(count: float) -> str:
    """Bytes, in decimal units."""
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB" if count >= 1e3 else f"{count:.0f} B"


def milliseconds(value: float) -> str:
    return f"{value:,.1f} ms" if value >= 100 else f"{value:.3f} ms"


def times(ratio: float) -> str:
    return f"{ratio:.1f}x"


def title(report: Report) -> str:
    return f"{report['name']} for {report['target']} ({', '.join(report['schedules'])}), {report['points']:,} points"


def packed_share(report: Report) -> float:
    totals = report["counted"]
    return totals["bops"] / max(totals["bops"] + totals["flops"], 1)


def device_names(report: Report) -> list[str]:
    """A heading for each measurement, numbered where there are several."""
    names = []
    for number, bench in enumerate(report["measured"], 1):
        device = bench["device"]
        name = device["board"] or device["cpu"] or device["architecture"] or "unknown device"
        name = f"{device['architecture']}, emulated" if bench["emulated"] else name
        names.append(f"{number}: {name}" if len(report["measured"]) > 1 else name)
    return names


def all_tables(report: Report) -> list[Table]:
    return [paper(report), counted(report), layers(report), measured(report), *kernels(report), speedups(report)]


def paper(report: Report) -> Table:
    model = report["paper_model"]
    rows: list[list[Any]] = [
        ["FLOPs", model["flops"], model["twin_params"], ""],
        ["BOPs", model["bops"], 0, ""],
        [
            "Computation (64 x FLOPs + BOPs)",
            model["computation"],
            model["twin_computation"],
            model["computation_ratio"],
        ],
        ["Real parameters", model["float_params"], model["twin_params"], ""],
        ["1-bit parameters", model["binary_params"], 0, ""],
        ["Memory in bits (32 x real + 1-bit)", model["memory_bits"], model["twin_memory_bits"], model["memory_ratio"]],
    ]
    return Table(
        "Paper model",
        ["", "This network", "Real-valued twin", "Ratio"],
        [[name, f"{ours:,}", f"{twin:,}", times(ratio) if ratio else ""] for name, ours, twin, ratio in rows],
        "Analytic. Each parameter counts as one operation, as in the POEM paper, however many points use it. "
        "The twin has the same parameters, all real.",
    )


def counted(report: Report) -> Table:
    totals = report["counted"]
    operations = {
        "flops": "Real multiply-adds (FLOPs)",
        "bops": "1-bit multiply-adds (BOPs)",
        "geometry_flops": "Geometry, real",
        "geometry_bops": "Geometry, 1-bit",
        "computation": "Computation (64 x real + 1-bit)",
        "twin_computation": "Computation of the real-valued twin",
    }
    sizes = {
        "weight_bytes": "Weights",
        "threshold_bytes": "Thresholds and other constants",
        "code_bytes": "Kernel code",
        "artifact_bytes": "Artifact file",
        "working_memory_bytes": "Peak working memory, one thread",
    }
    rows = [[name, f"{totals[key]:,}"] for key, name in operations.items() if totals[key] or "geometry" not in key]
    return Table(
        "Counted",
        ["", f"At {report['points']:,} points"],
        rows + [[name, size(totals[key])] for key, name in sizes.items()],
        "From the compiled graph: one operation for each multiply-add as the network defines it, before any "
        "shortcut. Sizes are the artifact's own.",
    )


def layers(report: Report) -> Table:
    rows = [
        [*_layer_cells(layer), size(layer["weight_bytes"]), size(layer["threshold_bytes"])]
        for layer in report["layers"]
    ]
    header = ["Layer", "Runs", "Kernels", "Shape", "Multiply-adds", "Weights", "Thresholds"]
    return Table("Counted, by layer", header, rows, text_columns=3)


def short_form(report: Report) -> Table:
    totals = report["counted"]
    packed = sum(layer["packed"] for layer in report["layers"])
    share = packed_share(report)
    note = (
        f"{packed} of {len(report['layers'])} layers and {share:.1%} of the products' multiply-adds are packed. "
        f"Weights {size(totals['weight_bytes'])}, working memory {size(totals['working_memory_bytes'])}."
    )
    header = ["Layer", "Runs", "Kernels", "Shape", "Multiply-adds"]
    return Table(title(report), header, [_layer_cells(layer) for layer in report["layers"]], note, 3)


def measured(report: Report) -> Table:
    benches = report["measured"]
    if not benches:
        return Table("Measured", [], [], "Nothing was timed. Add --time, or --bench with a `poem bench --json` file.")

    def row(name: str, values: list[Any], show: Any = str) -> list[str]:
        return [name, *("" if value is None else show(value) for value in values)]

    def column(key: str) -> list[Any]:
        return [bench[key] for bench in benches]

    rows = [
        row("File", column("source")),
        row("Kernels", column("schedule")),
        row("Points", column("points"), "{:,}".format),
        row("Clouds", column("clouds")),
        row("Threads", column("threads")),
        *(
            row(f"Latency, {key}", [ms[key] for ms in column("latency_ms")], milliseconds)
            for key in ("min", "median", "p99")
        ),
        row("Resident memory", column("peak_memory_bytes"), size),
        row("Throttled", ["yes" if device["throttled"] else None for device in column("device")]),
        row("Float twin in ONNX Runtime", column("float_twin_ms"), milliseconds),
        row("Speed-up", column("speedup"), times),
    ]
    note = "Times under emulation say nothing about the real board." if any(column("emulated")) else ""
    return Table("Measured", ["", *device_names(report)], [cells for cells in rows if any(cells[1:])], note)


def kernels(report: Report) -> list[Table]:
    """The time of each kernel, if any benchmark has a profile."""
    named = zip(device_names(report), report["measured"], strict=True)
    profiles = {name: bench["profile"] for name, bench in named if bench["profile"]}
    rows = [
        [steps[0]["layer"], steps[0]["kernel"], *(f"{step['ms']:.4f}" for step in steps)]
        for steps in zip(*profiles.values(), strict=True)
    ]
    note = "Milliseconds on one thread. The timer's own cost is included."
    return [Table("Measured, by kernel", ["Layer", "Kernel", *profiles], rows, note, 2)] if rows else []


def speedups(report: Report) -> Table:
    ratios = report["speedup"]
    rows = [
        ["Predicted by the paper model", times(ratios["paper_model"])],
        ["Predicted by the counts", times(ratios["counted"])],
        ["Measured against ONNX Runtime float32", times(ratios["measured"]) if ratios["measured"] else "not timed"],
    ]
    note = (
        "Both predictions take 64 1-bit operations to cost one real one. The counts also weigh each layer by the "
        "points that pass through it. A CPU differs from both: its vector units do many real operations at once, "
        "signs and pooling take time, and exact shortcuts skip part of the counted work."
    )
    if ratios["measured"] and any(layer["kind"] == "geometry" for layer in report["layers"]):
        note += " The twin was timed without sampling or neighbour search, and the artifact with them."
    return Table("Predicted and achieved speed-up", ["", "Over the real-valued twin"], rows, note)


def _layer_cells(layer: dict[str, Any]) -> list[str]:
    runs = "packed" if layer["packed"] else "float"
    runs += " geometry" * (layer["kind"] == "geometry") + (f": {layer['reason']}" if layer["reason"] else "")
    return [
        layer["name"],
        runs,
        ", ".join(layer["kernels"]) or "(merged into another layer)",
        f"{layer['inputs']} x {layer['outputs']}",
        f"{layer['flops'] + layer['bops']:,}",
    ]
