"""Score an artifact or a model on a data set."""

import argparse
import json
import sys

from poem_runtime.format.description import UP_AXES

SCORES = {
    "accuracy": "accuracy",
    "class_accuracy": "mean class accuracy",
    "miou": "mIoU",
    "instance_miou": "instance mIoU",
    "class_miou": "class mIoU",
    "unknown": "unknown",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="ARTIFACT|MODEL", help="a .poem file, checkpoint, .onnx file or model name")
    parser.add_argument("--data", required=True, metavar="PATH", help="a data set's file or folder, or 'shapes'")
    parser.add_argument(
        "--split", choices=("train", "val", "test"), help="default: the file that --data names, or the test split"
    )
    parser.add_argument("--rotate", choices=("none", "z", "so3"), default="none", help="turn each cloud at random")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the rotations")
    parser.add_argument("--points", type=int, metavar="N", help="default: the count that the model was trained at")
    parser.add_argument("--up", choices=UP_AXES, help="the data's upright axis, where its layout does not say")
    parser.add_argument(
        "--columns", metavar="N|NAMES", help="a point's values, where the files do not say: 6, or id,y,x,z"
    )
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="for an artifact")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> None:
    from poem_cli.runnable import open_runnable
    from poem_models.evaluation import evaluate
    from poem_runtime.report import class_tables

    scores = evaluate(
        open_runnable(args.model, args.threads),
        args.data,
        args.split,
        rotate=args.rotate,
        seed=args.seed,
        points=args.points,
        up=args.up,
        columns=args.columns,
    )
    if scores["split"] == "all":
        print(f"{args.data} has no test split, so every cloud is scored, any used in training too", file=sys.stderr)
    if args.json:
        print(json.dumps(scores))
        return
    print(class_tables(scores))
    if "scans" in scores:
        ignored = f", of which {scores['ignored']:,} have none of the model's classes" if scores["ignored"] else ""
        print(f"{scores['count']:,} scans ({scores['split']}) with {scores['scan_points']:,} points{ignored}")
    else:
        print(f"{scores['count']:,} clouds ({scores['split']}) of {scores['points']:,} points, rotation {args.rotate}")
    for key, title in SCORES.items():
        if key in scores:
            print(f"{title:20} {scores[key]:.2%}")
