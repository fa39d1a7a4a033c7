"""The report. `build` gives one artifact's as plain data, `gather` joins several, and every output is drawn from that.

No artifact code is run.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from poem_runtime import kinds, results
from poem_runtime.errors import PoemError
from poem_runtime.files import FileName, check_outputs, write_atomically
from poem_runtime.format.manifest import Manifest
from poem_runtime.report import charts, classes, comparison, svg, tables, text
from poem_runtime.report.benches import read_bench
from poem_runtime.report.comparison import gather
from poem_runtime.report.counts import build, count

__all__ = [
    "build",
    "check_names",
    "class_tables",
    "gather",
    "read_bench",
    "render",
    "summary",
    "write",
    "write_figures",
    "write_tables",
]

TABLE_WRITERS = {".md": text.to_markdown, ".tex": text.to_latex, ".txt": text.to_terminal}
SUFFIXES = (".html", ".json", ".csv", ".svg", *TABLE_WRITERS)

_BEGINNINGS = (
    r"\s*<!DOCTYPE html>.{0,1000}: efficiency report</title>",
    r'\{\s*"name": [^\n]*\s*"artifact":|\{\s*"models": \[\s*\{\s*"name": [^\n]*\s*"artifact":|\[\{"network":',
    "name,kind,inputs,outputs,packed,|model,target,device,points,",
    f'<svg class="plot" data-generator="{kinds.MARK}"|% {kinds.MARK}: ',
    r"[^\n]* for \S+ \([^\n]*\), [\d,]+ points\n|#* ?(Comparison of \d+ models|The paper's Table 1)\n",
)
REPORT = kinds.beginning("a report", "|".join(_BEGINNINGS))


def summary(manifest: Manifest) -> str:
    """The short form: how each layer runs, and the totals."""
    return text.to_terminal([tables.short_form(count(manifest, manifest.usual_points))])


def class_tables(scores: classes.Scores) -> str:
    """The scores of each class and the confusion matrix, from what `evaluate` gives."""
    return text.to_terminal(classes.detail(scores))


def check_names(paths: Sequence[FileName], inputs: Sequence[object] = (), suffixes: Sequence[str] = SUFFIXES) -> None:
    """Refuse, before the work, what could not be written after it."""
    for path in paths:
        if Path(path).suffix.lower() not in suffixes:
            raise PoemError(f"cannot write {path}: this report's name ends in {', '.join(suffixes)}")
    check_outputs([(path, REPORT) for path in paths], inputs)


def render(report: tables.Report, suffix: str = ".txt") -> str:
    """As the format that `suffix` names. SVG holds the main figure."""
    if suffix == ".json":
        return json.dumps(report, indent=1) + "\n"
    models = comparison.models_of(report)
    if suffix == ".html":
        from poem_runtime.report.page import to_html

        return to_html(models)
    if suffix == ".svg":
        return svg.draw(charts.all_charts(models)[0][1])
    if len(models) > 1:
        if suffix == ".csv":
            return results.to_csv(comparison.records(models))
        return TABLE_WRITERS[suffix](comparison.all_tables(models), comparison.title(models))
    (model,) = models
    if suffix == ".csv":
        return text.to_csv(model["layers"], model["measured"])
    scored = [classes.overall(model["scores"]), *classes.detail(model["scores"])] if model["scores"] else []
    return TABLE_WRITERS[suffix]([*scored, *tables.all_tables(model)], tables.title(model))


def write(report: tables.Report, path: FileName) -> None:
    """Save in the format that the suffix names."""
    check_names([path])
    _save(path, render(report, Path(path).suffix.lower()))


def write_tables(content: Sequence[tables.ReportTable], data: object, path: FileName) -> None:
    """Save tables in the format that the suffix names or, as JSON, the `data` behind them."""
    check_names([path], suffixes=(".json", *TABLE_WRITERS))
    suffix = Path(path).suffix.lower()
    _save(path, json.dumps(data) + "\n" if suffix == ".json" else TABLE_WRITERS[suffix](content, ""))


def write_figures(report: tables.Report, folder: FileName) -> list[Path]:
    """Save each chart as an SVG file named after its title."""
    drawn: dict[Path, str] = {}
    for owner, chart in charts.all_charts(comparison.models_of(report)):
        name = re.sub(r"\W+", "-", f"{owner[:40]} {chart.title[:40]}".lower()).strip("-")
        path = Path(folder, f"{name}.svg")
        drawn[path.with_stem(f"{name}-{len(drawn)}") if path in drawn else path] = svg.draw(chart)
    check_names(list(drawn))
    for path, content in drawn.items():
        _save(path, content)
    return list(drawn)


def _save(path: FileName, content: str) -> None:
    write_atomically(path, content.encode(errors="backslashreplace"), REPORT)
