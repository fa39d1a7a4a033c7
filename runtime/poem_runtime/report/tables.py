"""The report as tables of text, which the terminal, Markdown and HTML outputs share."""

from dataclasses import dataclass
from typing import Any

Report = dict[str, Any]

EMULATED = "Times under emulation say nothing about the real board."
IN_CELLS = "A scene network's counts and working memory are upper bounds: they take each point for a cell of its own."
TWINS = "The twins are the same layers in ONNX Runtime on one thread, with random weights and no neighbour search."


@dataclass(frozen=True)
class ReportTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    text_columns: int = 1  # the first columns hold words, and the rest figures
    dense: bool = False  # many narrow columns


def size(count: float) -> str:
    """Bytes, in decimal units."""
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB" if count >= 1e3 else f"{count:.0f} B"


def milliseconds(value: float) -> str:
    return f"{value:,.1f} ms" if value >= 100 else f"{value:.3f} ms"


def times(ratio: float) -> str:
    return f"{ratio:.1f}x"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def compact(value: float) -> str:
    scale, prefix = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= pair[0]), (1, ""))
    return f"{value / scale:.4g}{prefix}" if value / scale >= 999 else f"{value / scale:.3g}{prefix}"


def title(report: Report) -> str:
    return f"{report['name']} for {report['target']} ({', '.join(report['schedules'])}), {report['points']:,} points"


def packed_share(report: Report) -> float:
    totals = report["counted"]
    return totals["bops"] / max(totals["bops"] + totals["flops"], 1)


def device_name(bench: dict[str, Any]) -> str:
    device = bench["device"]
    if bench["emulated"]:
        return f"{device['architecture']}, emulated"
    return str(device["board"] or device["cpu"] or device["architecture"] or "unknown device")


def device_names(report: Report) -> list[str]:
    """A heading for each measurement, numbered where there are several."""
    names = list(map(device_name, report["measured"]))
    return [f"{number}: {name}" for number, name in enumerate(names, 1)] if len(names) > 1 else names


def all_tables(report: Report) -> list[ReportTable]:
    return [paper(report), counted(report), layers(report), measured(report), *kernels(report), speedups(report)]


def paper(report: Report) -> ReportTable:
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
    return ReportTable(
        "Paper model",
        ["", "This network", "Real-valued twin", "Ratio"],
        [[name, f"{ours:,}", f"{twin:,}", times(ratio) if ratio else ""] for name, ours, twin, ratio in rows],
        "Analytic. Each parameter counts as one operation, as in the POEM paper, however many points use it. "
        "The twin has the same parameters, all real.",
    )


def counted(report: Report) -> ReportTable:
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
    return ReportTable(
        "Counted",
        ["", f"{'At most, for' if totals['in_cells'] else 'At'} {report['points']:,} points"],
        rows + [[name, size(totals[key])] for key, name in sizes.items()],
        "From the compiled graph: one operation for each multiply-add as the network defines it, before any "
        "shortcut. Sizes are the artifact's own." + f" {IN_CELLS}" * totals["in_cells"],
    )


def layers(report: Report) -> ReportTable:
    rows = [
        [*_layer_cells(layer), size(layer["weight_bytes"]), size(layer["threshold_bytes"])]
        for layer in report["layers"]
    ]
    header = ["Layer", "Runs", "Kernels", "Shape", "Multiply-adds", "Weights", "Thresholds"]
    return ReportTable("Counted, by layer", header, rows, text_columns=3)


def short_form(report: Report) -> ReportTable:
    totals = report["counted"]
    packed = sum(layer["packed"] for layer in report["layers"])
    share = packed_share(report)
    note = (
        f"{packed} of {len(report['layers'])} layers and {share:.1%} of the products' multiply-adds are packed. "
        f"Weights {size(totals['weight_bytes'])}, working memory {size(totals['working_memory_bytes'])}."
        + f" {IN_CELLS}"
        * totals["in_cells"]
    )
    header = ["Layer", "Runs", "Kernels", "Shape", "Multiply-adds"]
    return ReportTable(title(report), header, [_layer_cells(layer) for layer in report["layers"]], note, 3)


def measured(report: Report) -> ReportTable:
    benches = report["measured"]
    if not benches:
        return ReportTable(
            "Measured", [], [], "Nothing was timed. Add --time, or --bench with a `poem bench --json` file."
        )

    def row(name: str, values: list[Any], show: Any = str) -> list[str]:
        return [name, *("" if value is None else show(value) for value in values)]

    def column(key: str) -> list[Any]:
        return [bench[key] for bench in benches]

    rows = [
        row("File", column("source")),
        row("Target", column("target")),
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
        row("Float32 twin in ONNX Runtime", column("float_twin_ms"), milliseconds),
        row("Speed-up over float32", column("speedup"), times),
        row("Int8 twin in ONNX Runtime", column("int8_twin_ms"), milliseconds),
        row("Speed-up over int8", column("int8_speedup"), times),
    ]
    note = " ".join(text for text, key in ((EMULATED, "emulated"), (TWINS, "float_twin_ms")) if any(column(key)))
    return ReportTable("Measured", ["", *device_names(report)], [cells for cells in rows if any(cells[1:])], note)


def kernels(report: Report) -> list[ReportTable]:
    """The time of each kernel, from the benchmarks that have a profile. Those with the same kernels share a table."""
    groups: dict[tuple[tuple[str, str], ...], dict[str, list[str]]] = {}
    for name, bench in zip(device_names(report), report["measured"], strict=True):
        if steps := tuple((step["layer"], step["kernel"]) for step in bench["profile"]):
            groups.setdefault(steps, {})[name] = [f"{step['ms']:.4f}" for step in bench["profile"]]
    return [
        ReportTable(
            "Measured, by kernel",
            ["Layer", "Kernel", *columns],
            [[*step, *spent] for step, *spent in zip(steps, *columns.values(), strict=True)],
            "Milliseconds on one thread.",
            text_columns=2,
        )
        for steps, columns in groups.items()
    ]


def speedups(report: Report) -> ReportTable:
    ratios = report["speedup"]
    rows = [
        ["Predicted by the paper model", times(ratios["paper_model"])],
        ["Predicted by the counts", times(ratios["counted"])],
        *(
            [f"Measured against ONNX Runtime {form}", times(ratios[key]) if ratios[key] else "not timed"]
            for key, form in (("measured", "float32"), ("measured_int8", "int8"))
        ),
    ]
    note = (
        "Both predictions take 64 1-bit operations to cost one real one. The counts also weigh each layer by the "
        "points that pass through it. A CPU differs from both: its vector units do many real operations at once, "
        "signs and pooling take time, and exact shortcuts skip part of the counted work."
    )
    if ratios["measured"] and any(layer["kind"] == "geometry" for layer in report["layers"]):
        note += " The twins were timed without sampling or neighbour search, and the artifact with them."
    return ReportTable("Predicted and achieved speed-up", ["", "Over the twin"], rows, note)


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
