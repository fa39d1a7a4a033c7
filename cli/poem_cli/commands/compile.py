"""Compile a model to an artifact, for this machine or a board."""

import argparse
from pathlib import Path

from poem_runtime.errors import PoemError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint, an .onnx file or a pretrained name")
    parser.add_argument("-o", "--out", required=True, type=Path, metavar="FILE.poem")
    parser.add_argument("--target", default="host", metavar="NAME", help="see `poem targets` (default: host)")
    parser.add_argument("--standalone", metavar="DIR", help="also write poem-run, two libraries and a C header there")
    parser.add_argument("--name", help="C names begin with poem_NAME (default: the output file's name)")
    parser.add_argument("--strict", action="store_true", help="fail if a layer that looks binary would run in float")
    parser.add_argument("--output", metavar="NAME", help="the graph's output to compile, where it has several")
    parser.add_argument("--dump", metavar="DIR", help="write the graph there after each pass, for debugging")


def run(args: argparse.Namespace) -> None:
    import poem_compile
    from poem_runtime.report import summary

    if args.out.resolve() == Path(args.model).resolve():
        raise PoemError(f"{args.out} is the model itself; give -o another name")
    artifact = poem_compile.compile(
        args.model, args.target, name=args.name or args.out.stem, strict=args.strict, output=args.output, dump=args.dump
    )
    artifact.save(args.out)
    written = [args.out, *(artifact.save_standalone(args.standalone) if args.standalone else ())]
    print(summary(artifact.manifest))
    for path in written:
        print(f"wrote {path} ({path.stat().st_size / 1000:,.0f} kB)")
