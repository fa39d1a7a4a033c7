"""The efficiency report. `build` gives plain data, and every output is drawn from that. No artifact code is run."""

import json
import os
from pathlib import Path
from typing import Any

from poem_runtime.errors import PoemError
from poem_runtime.files import write_atomically
from poem_runtime.format.manifest import Manifest
from poem_runtime.report import tables, text
from poem_runtime.report.benches import read_bench
from poem_runtime.report.counts import build, count

__all__ = ["build", "check_suffix", "read_bench", "render", "summary", "write"]

SUFFIXES = (".html", ".md", ".json", ".csv", ".txt")


def summary(manifest: Manifest) -> str:
    """The short form: how each layer runs, and the totals."""
    return text.to_terminal([tables.short_form(count(manifest, manifest.usual_points))])


def check_suffix(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise PoemError(f"cannot write {path}: a report's name ends in {', '.join(SUFFIXES)}")
    return suffix


def render(report: dict[str, Any], suffix: str = ".txt") -> str:
    if suffix == ".json":
        return json.dumps(report, indent=1) + "\n"
    if suffix == ".html":
        from poem_runtime.report.page import to_html

        return to_html(report)
    if suffix == ".csv":
        return text.to_csv(report["layers"], report["measured"])
    writer = text.to_markdown if suffix == ".md" else text.to_terminal
    return writer(tables.all_tables(report), tables.title(report))


def write(report: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Save in the format that the suffix names."""
    write_atomically(path, render(report, check_suffix(path)).encode(errors="backslashreplace"))
