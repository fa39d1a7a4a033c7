"""Report on a network, or compare several: accuracy, measured time, real counts and the paper's model."""

import argparse
import json
import sys

from poem_runtime.errors import PoemError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="ARTIFACT|MODEL", help="a model is compiled first")
    parser.add_argument("--data", metavar="PATH", help="score on this data set, and time on its clouds")
    parser.add_argument("--time", action="store_true", help="time here, beside float32 and int8 in ONNX Runtime")
    parser.add_argument("--bench", action="append", default=[], metavar="FILE.json", help="from `poem bench --json`")
    parser.add_argument("--target", action="append", metavar="NAME", help="to compile models for; may be repeated")
    parser.add_argument("--points", type=int, metavar="N", help="default: each model's training count")
    parser.add_argument(
        "-o", "--out", action="append", default=[], metavar="FILE", help=".html, .md, .tex, .svg, .json or .csv"
    )
    parser.add_argument("--figures", metavar="DIR", help="write every chart there as SVG")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--compare", metavar="MODEL", help="draw this float model's segmentation beside the artifact's")
    parser.add_argument("--clouds", type=int, default=4, choices=range(1, 17), metavar="N", help="how many to draw")
    parser.add_argument("--paper-table", action="store_true", help="work out the POEM paper's Table 1 again")


def run(args: argparse.Namespace) -> None:
    from poem_cli.reporting import make_report
    from poem_runtime import report

    if bool(args.models) == args.paper_table:
        raise PoemError("give either the artifacts or models to report on, or --paper-table")
    if args.compare and not (args.out or args.json):
        raise PoemError("--compare needs -o FILE.html for the figure")
    report.check_names(args.out, [*args.models, *args.bench, args.data, args.compare])
    if args.figures:
        report.check_names([f"{args.figures}/memory.svg"])
    if args.paper_table:
        return _paper_table(args)
    options = {name: getattr(args, name) for name in ("data", "time", "points", "compare", "clouds")}
    figures = make_report(args.models, targets=args.target or ["host"], benches=args.bench, **options)
    for out in args.out:
        report.write(figures, out)
    for path in [*args.out, *(report.write_figures(figures, args.figures) if args.figures else ())]:
        print(f"wrote {path}", file=sys.stderr)
    if args.json or not (args.out or args.figures):
        print(report.render(figures, ".json" if args.json else ".txt"), end="")
    return None


def _paper_table(args: argparse.Namespace) -> None:
    from poem_models.paper_table import paper_rows, paper_table
    from poem_runtime.report import text, write_tables

    rows = paper_rows()
    for out in args.out:
        write_tables([paper_table(rows)], rows, out)
    if args.json or not args.out:
        print(json.dumps(rows) if args.json else text.to_terminal([paper_table(rows)]).rstrip())
