"""Compile a model to an artifact, for this machine or a board."""

import argparse
import os
from pathlib import Path

from poem_runtime.errors import PoemError
from poem_runtime.format.description import CHANNEL_WIDTHS, NORMALISATIONS, UP_AXES

_PREPROCESSING = ("points", "normalisation", "up", "scan_up", "channels", "scales", "least_points")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint, an .onnx file or a pretrained name")
    parser.add_argument("-o", "--out", required=True, type=Path, metavar="FILE.poem")
    parser.add_argument("--target", default="host", metavar="NAME", help="see `poem targets` (default: host)")
    parser.add_argument("--standalone", metavar="DIR", help="also write poem-run, two libraries and a C header there")
    parser.add_argument("--name", help="C names begin with poem_NAME (default: the output file's name)")
    parser.add_argument("--strict", action="store_true", help="fail if a layer that looks binary would run in float")
    parser.add_argument("--output-name", metavar="NAME", help="the graph's output to compile, where it has several")
    parser.add_argument("--dump", metavar="DIR", help="write the graph there after each pass, for debugging")

    group = parser.add_argument_group("for a model that does not describe itself, or to override it")
    group.add_argument("--labels", metavar="A,B,...|FILE", help="the class names, or a file with one on each line")
    group.add_argument("--points", type=int, metavar="N", help="the count that it was trained at (default: 1024)")
    group.add_argument("--normalisation", choices=NORMALISATIONS, help="of its training clouds (default: unit-sphere)")
    group.add_argument("--up", choices=UP_AXES, help="the upright axis of its training clouds (default: z)")
    group.add_argument("--scan-up", choices=UP_AXES, help="that of the scans it will be given (default: z)")
    group.add_argument("--channels", nargs="+", choices=CHANNEL_WIDTHS, help="its inputs after x, y and z")
    group.add_argument("--scales", nargs="+", type=float, metavar="N", help="divides each channel (default: 1)")
    group.add_argument("--least-points", type=int, metavar="N", help="fewer give `unknown` (default: points / 8)")


def run(args: argparse.Namespace) -> None:
    import poem_compile
    from poem_compile.link.linking import standalone_outputs
    from poem_compile.link.sources import symbol_prefix
    from poem_runtime import kinds
    from poem_runtime.files import check_outputs
    from poem_runtime.report import summary

    name = args.name or args.out.stem
    standalone = standalone_outputs(args.standalone, symbol_prefix(name)) if args.standalone else []
    check_outputs([(args.out, kinds.ARTIFACT), *standalone], [args.model, args.labels])
    artifact = poem_compile.compile(
        args.model,
        args.target,
        name=name,
        strict=args.strict,
        output=args.output_name,
        dump=args.dump,
        labels=None if args.labels is None else _labels(args.labels),
        **{setting: getattr(args, setting) for setting in _PREPROCESSING},
    )
    artifact.save(args.out)
    written = artifact.save_standalone(args.standalone) if args.standalone else []
    print(summary(artifact.manifest))
    for path, size in [(args.out, len(artifact.to_bytes())), *((path, path.stat().st_size) for path in written)]:
        print(f"wrote {path} ({size / 1000:,.0f} kB)")


def _labels(given: str) -> list[str]:
    if "," in given and not os.path.isfile(given):
        return [name.strip() for name in given.split(",")]
    try:
        return [name for line in Path(given).read_text("utf-8-sig").splitlines() if (name := line.strip())]
    except (OSError, UnicodeDecodeError) as error:
        raise PoemError(f"--labels takes names parted by commas, or a UTF-8 text file: {error}") from error
