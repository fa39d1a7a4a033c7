"""Several models or targets side by side."""

from collections.abc import Iterator, Sequence
from typing import Any

from poem_runtime.report import classes, tables
from poem_runtime.report.tables import Report, ReportTable, milliseconds, percent, size, times

Bench = dict[str, Any]


def gather(models: Sequence[Report]) -> Report:
    """One document with `models`, each with a `title` of its own. A lone model's keys stand at the top level too."""
    names = [model.get("source") or model["name"] for model in models]
    for suffixes in ([f" for {model['target']}" for model in models], [f" ({n + 1})" for n in range(len(models))]):
        names = [name + suffix * (names.count(name) > 1) for name, suffix in zip(names, suffixes, strict=True)]
    titled = [model | {"title": name} for model, name in zip(models, names, strict=True)]
    return (titled[0] if len(titled) == 1 else {}) | {"models": titled}


def models_of(report: Report) -> list[Report]:
    """Of what `gather` or `build` gives."""
    return list((report if "models" in report else gather([report]))["models"])


def title(models: Sequence[Report]) -> str:
    return f"Comparison of {len(models)} models"


def runs(models: Sequence[Report]) -> Iterator[tuple[Report, Bench]]:
    return ((model, bench) for model in models for bench in model["measured"])


def scores_at(model: Report, points: int) -> classes.Scores:
    """Empty unless the model was scored at this count, since fewer points are both quicker and less accurate."""
    return model["scores"] if model["scores"] and model["scores"]["points"] == points else {}


def _settings(model: Report) -> list[Bench]:
    """The model's benchmarks, and an untimed one if its scores would otherwise have no row."""
    shown = any(scores_at(model, bench["points"]) or not model["scores"] for bench in model["measured"])
    untimed = {"target": model["target"], "points": (model["scores"] or model)["points"]}
    return [*model["measured"], *[untimed] * (not shown)]


def all_tables(models: Sequence[Report]) -> list[ReportTable]:
    return [accuracy_and_time(models), costs(models), *recall(models)]


def accuracy_and_time(models: Sequence[Report]) -> ReportTable:
    rows = [
        [run["model"], run["target"], run["device"] or "not timed", f"{run['points']:,}", str(run["threads"] or "")]
        + [percent(run[key]) for key in classes.OVERALL]
        + [milliseconds(run[key]) if run[key] else "" for key in ("median_ms", "float_twin_ms", "int8_twin_ms")]
        for run in records(models)
    ]
    header = ["Model", "Target", "Device", "Points", "Threads", *classes.OVERALL.values()]
    header += ["Median time", "Float32 twin", "Int8 twin"]
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    notes = [
        (not any(model["scores"] for model in models), "Add --data for the accuracy."),
        (not any(runs(models)), "Add --time or --bench for the time."),
        (any(bench["emulated"] for _, bench in runs(models)), tables.EMULATED),
        (any(bench["float_twin_ms"] for _, bench in runs(models)), tables.TWINS),
    ]
    return ReportTable(
        "Accuracy and time",
        [header[column] for column in filled],
        [[row[column] for column in filled] for row in rows],
        " ".join(note for holds, note in notes if holds),
        text_columns=3,
    )


def costs(models: Sequence[Report]) -> ReportTable:
    rows = []
    for model in models:
        counted, paper, saving = model["counted"], model["paper_model"], model["speedup"]
        stored = (counted["artifact_bytes"], counted["weight_bytes"], paper["memory_bits"] / 8)
        operations = (counted["flops"], counted["bops"], paper["flops"], paper["bops"])
        sizes = map(size, (*stored, counted["working_memory_bytes"]))
        savings = times(saving["counted"]), times(saving["paper_model"])
        rows.append([model["title"], *sizes, *map(tables.compact, operations), *savings])
    header = ["Model", "Artifact", "Weights", "Paper weights", "Working memory", "FLOPs", "BOPs"]
    header += ["Paper FLOPs", "Paper BOPs", "Saving", "Paper saving"]
    note = (
        "Counted from the compiled graph, beside the paper's analytic model, which takes each parameter for one "
        "operation. The saving is in 64 x FLOPs + BOPs, against the same network with every layer real."
    )
    note += f" {tables.IN_CELLS}" * any(model["counted"]["in_cells"] for model in models)
    return ReportTable("Size, memory and operations", header, rows, note)


def recall(models: Sequence[Report]) -> list[ReportTable]:
    columns = {
        model["title"]: {entry["name"]: entry["recall"] for entry in model["scores"]["classes"] if entry["count"]}
        for model in models
        if model["scores"] and "classes" in model["scores"]
    }
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(percent(column.get(name)) for column in columns.values())] for name in names]
    return [ReportTable("Recall by class", ["Class", *columns], rows)] if rows else []


def records(models: Sequence[Report]) -> list[dict[str, Any]]:
    """A row for each model and benchmark, with plain numbers."""
    counts = ("flops", "bops", "artifact_bytes", "weight_bytes", "working_memory_bytes")
    return [
        {"model": model["title"], "target": bench["target"]}
        | {"device": tables.device_name(bench) if "device" in bench else None, "points": bench["points"]}
        | {key: scores_at(model, bench["points"]).get(key) for key in classes.OVERALL}
        | {"median_ms": bench.get("latency_ms", {}).get("median")}
        | {key: bench.get(key) for key in ("threads", "emulated", "float_twin_ms", "int8_twin_ms")}
        | {key: model["counted"][key] for key in counts}
        | {f"paper_{key}": model["paper_model"][key] for key in ("flops", "bops", "memory_bits")}
        for model in models
        for bench in _settings(model)
    ]
