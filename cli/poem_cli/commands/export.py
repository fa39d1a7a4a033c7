"""Write a checkpoint or a pretrained model as ONNX, or as a small checkpoint with packed weights."""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or a pretrained name")
    parser.add_argument("-o", "--out", required=True, metavar="FILE.onnx")
    parser.add_argument("--packed", action="store_true", help="write a checkpoint with one bit for each 1-bit weight")


def run(args: argparse.Namespace) -> None:
    from poem_models.saving import export_file

    export_file(args.model, args.out, packed=args.packed)
    # Standard output may be where the model went.
    print(f"wrote {args.out}", file=sys.stderr)
