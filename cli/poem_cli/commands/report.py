"""Report a network's efficiency: the paper's model, the real counts and the measured time."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from poem_runtime.errors import PoemError

if TYPE_CHECKING:
    from poem_runtime.artifact import Artifact


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("model", nargs="?", metavar="ARTIFACT|MODEL", help="a model is compiled first")
    subject.add_argument("--paper-table", action="store_true", help="work out the POEM paper's Table 1 again")
    parser.add_argument("-o", "--out", action="append", default=[], metavar="FILE", help=".html, .md, .json or .csv")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--points", type=int, metavar="N", help="default: the training count")
    parser.add_argument("--target", default="host", metavar="NAME", help="to compile a model for")
    parser.add_argument("--bench", action="append", default=[], metavar="FILE.json", help="from `poem bench --json`")
    parser.add_argument("--time", action="store_true", help="run the artifact here, and its float twin in ONNX Runtime")
    parser.add_argument("--compare", metavar="MODEL", help="draw this float model's segmentation beside the artifact's")
    parser.add_argument("--data", metavar="PATH", help="the clouds for --compare and --time")
    parser.add_argument("--clouds", type=int, default=4, choices=range(1, 17), metavar="N", help="how many to draw")


def run(args: argparse.Namespace) -> None:
    from poem_cli.runnable import open_artifact
    from poem_runtime import report

    inputs = {Path(name).resolve() for name in args.bench}
    for out in args.out:
        report.check_suffix(out)
        if Path(out).resolve() in inputs:
            raise PoemError(f"{out} is one of the --bench files; give -o another name")
    if args.paper_table:
        return _paper_table(args)
    if args.compare and not (args.data and args.out):
        raise PoemError("--compare needs --data for the clouds, and -o FILE.html for the figure")
    artifact = open_artifact(args.model, args.target)
    benches = [report.read_bench(path, artifact.manifest) for path in args.bench]
    figures = report.build(artifact, benches, points=args.points)
    if args.time:
        bench, twin_ms = _time(artifact, figures["points"], args.data)
        figures = report.build(artifact, [*benches, bench], twin_ms, args.points)
    if args.compare:
        figures["segmentation"] = _compare(artifact, args)
    for out in args.out:
        report.write(figures, out)
        print(f"wrote {out}", file=sys.stderr)
    if args.json or not args.out:
        print(report.render(figures, ".json" if args.json else ".txt"), end="")
    return None


def _time(artifact: Artifact, points: int, data: str | None) -> tuple[dict[str, Any], float | None]:
    from poem_cli.samples import sample_clouds
    from poem_runtime.devices.bench import benchmark

    clouds = sample_clouds(artifact.manifest, data, 32, points)[0] if data else None
    bench = benchmark(artifact, points, clouds=clouds, profile=True)
    if bench["emulated"]:
        return bench, None
    try:
        from poem_compile.verify.twin import time_float_twin
    except ModuleNotFoundError:
        print("the float twin was not timed; it needs the verify extra", file=sys.stderr)
        return bench, None
    return bench, time_float_twin(artifact.manifest.layers, points)


def _compare(artifact: Artifact, args: argparse.Namespace) -> dict[str, Any]:
    from poem_cli.runnable import open_runnable
    from poem_models.evaluation import side_by_side

    models = [
        (Path(args.compare).name, open_runnable(args.compare)),
        (Path(args.model).name, open_runnable(artifact)),
    ]
    return side_by_side(models, args.data, args.clouds)


def _paper_table(args: argparse.Namespace) -> None:
    from poem_models.paper_table import paper_rows, paper_table
    from poem_runtime.files import write_atomically
    from poem_runtime.report import check_suffix, text

    rows = paper_rows()
    tables = [paper_table(rows)]
    forms = {".json": json.dumps(rows) + "\n", ".md": text.to_markdown(tables), ".txt": text.to_terminal(tables)}
    for out in args.out:
        if check_suffix(out) not in forms:
            raise PoemError(f"cannot write {out}: the paper's table comes as {', '.join(forms)}")
        write_atomically(out, forms[check_suffix(out)].encode())
    if args.json or not args.out:
        print(forms[".json" if args.json else ".txt"], end="")
