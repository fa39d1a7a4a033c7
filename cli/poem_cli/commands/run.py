"""Classify or segment cloud files, or the frames of a recording, with an artifact."""

import argparse
import sys

from poem_runtime.format.description import UP_AXES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT")
    parser.add_argument(
        "clouds", metavar="CLOUD", nargs="+", help="a cloud or mesh file, a ROS bag or MCAP file, or a folder of them"
    )
    parser.add_argument("--json", action="store_true", help="print a list with one object for each file or frame")
    parser.add_argument(
        "-o",
        "--out",
        metavar="FILE",
        help=".json or .csv; for one cloud, .las, .laz, .ply, .label, .npy or .png; with no suffix, a folder",
    )
    parser.add_argument("--format", metavar="SUFFIX", help="of the files in a folder (default: ply, or a scene's own)")
    parser.add_argument("--objects", action="store_true", help="group a scene's countable points into boxes")
    parser.add_argument("--classifier", metavar="ARTIFACT", help="names each object; implies --objects")
    parser.add_argument("--category", help="the object's category, for part segmentation")
    parser.add_argument(
        "--up",
        choices=UP_AXES,
        help="the scans' upright axis, such as y or --up=-z (default: the format's, or the training data's)",
    )
    parser.add_argument(
        "--columns", metavar="N|NAMES", help="a point's values, where the files do not say: 6, or id,y,x,z"
    )
    parser.add_argument("--topic", metavar="NAME", help="a recording's PointCloud2 topic, if it has several")
    parser.add_argument("--threads", type=int, default=1, metavar="N")
    survey = parser.add_argument_group(
        "a survey", "A scene model's files for a folder are shared among Dask's workers."
    )
    survey.add_argument("--workers", type=int, metavar="N", help="on this machine (default: one for each core)")
    survey.add_argument("--cluster", metavar="ADDRESS", help="a scheduler whose workers see the same folders")


def run(args: argparse.Namespace) -> int:
    from poem_runtime.artifact import read
    from poem_runtime.devices.runner import load_anywhere
    from poem_runtime.labelling import label_files
    from poem_runtime.results import Failure, Note, printable, written_as_json

    model = load_anywhere(read(args.artifact), args.threads)
    objects = load_anywhere(read(args.classifier), args.threads) if args.classifier else args.objects
    names = ("out", "format", "category", "up", "columns", "topic", "workers", "cluster")
    options = {name: getattr(args, name) for name in names}
    results = label_files(model, args.clouds, objects=objects, progress=True, **options)
    if model.emulated:
        print(f"poem: {args.artifact} is for {model.manifest.target}, so it runs under QEMU, slowly", file=sys.stderr)
    failed = False
    for result in written_as_json(results, sys.stdout) if args.json else results:
        failed |= isinstance(result, Failure)
        if isinstance(result, Failure | Note):
            print(f"poem: {printable(result.message)}", file=sys.stderr)
        elif not args.json:
            print(result.to_line(), flush=True)
    return int(failed)
