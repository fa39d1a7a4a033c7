"""Check an artifact: its self-test, its repeatability on real clouds, and its layers against the source model."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT")
    parser.add_argument("--against", metavar="MODEL", help="compare layer by layer with the model it was made from")
    parser.add_argument("--data", metavar="PATH", help="a data set or a .npy batch (default: generated shapes)")
    parser.add_argument("--clouds", type=int, default=8, metavar="N", help="how many of them to use (default: 8)")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace) -> int:
    from poem_cli.verifying import verify
    from poem_runtime.artifact import read

    document, text = verify(read(args.artifact), args.against, args.data, args.clouds)
    print(json.dumps(document) if args.json else text)
    return 0 if document["ok"] else 1
