"""Write a checkpoint or a pretrained model as ONNX, or as a small checkpoint with packed weights."""

import argparse
from pathlib import Path

from poem_runtime.errors import PoemError
from poem_runtime.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or a pretrained name")
    parser.add_argument("-o", "--out", required=True, type=Path, metavar="FILE.onnx")
    parser.add_argument("--packed", action="store_true", help="write a checkpoint with one bit for each 1-bit weight")


def run(args: argparse.Namespace) -> None:
    from poem_models import checkpoint, pretrained

    source = pretrained.locate(args.model)
    if args.out.exists() and args.out.samefile(source):
        raise PoemError(f"{args.out} is the model itself; choose another file to write")
    if source.suffix.lower() == ".onnx":
        raise PoemError(f"{source} is ONNX already; export takes a checkpoint or a pretrained name")
    stored = checkpoint.read(source)
    if args.packed:
        checkpoint.save(stored.network, args.out, packed=True, training=None if stored.optimizer else stored.training)
    else:
        from poem_models.export import to_onnx

        write_atomically(args.out, to_onnx(stored.network).SerializeToString())
    print(args.out)
