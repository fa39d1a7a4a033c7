"""Time an artifact here, under QEMU, or on a board over ssh."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT")
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="threads within one cloud (default: 1)")
    parser.add_argument("--points", type=int, metavar="N", help="points in a cloud (default: the training count)")
    parser.add_argument("--data", metavar="PATH", help="time on a data set or a .npy batch, not on generated clouds")
    parser.add_argument("--runs", type=int, metavar="N", help="timed calls (default: as many as fit in a second)")
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    parser.add_argument("--ssh", metavar="HOST", help="run on this board: [user@]name, an alias, or ssh://name:port")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON document, which `poem report --bench` reads"
    )


def run(args: argparse.Namespace) -> None:
    from poem_cli.samples import sample_clouds
    from poem_runtime.artifact import read
    from poem_runtime.devices.bench import benchmark_text

    artifact = read(args.artifact)
    clouds = sample_clouds(artifact.manifest, args.data, 32, args.points)[0] if args.data else None
    options = {"runs": args.runs, "profile": args.profile, "ssh": args.ssh, "as_json": args.json}
    print(benchmark_text(artifact, args.points, args.threads, clouds=clouds, **options), end="")
