"""Check an artifact: its self-test, its repeatability on real clouds, and its layers against the source model."""

import argparse
import json
import math
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT")
    parser.add_argument("--against", metavar="MODEL", help="compare layer by layer with the model it was made from")
    parser.add_argument("--data", metavar="PATH", help="a data set or a .npy batch (default: generated shapes)")
    parser.add_argument("--clouds", type=int, default=8, metavar="N", help="how many of them to use (default: 8)")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace) -> int:
    from poem_cli.samples import sample_clouds
    from poem_runtime.artifact import read
    from poem_runtime.devices.runner import load_anywhere

    artifact = read(args.artifact)
    model = load_anywhere(artifact)
    passed, difference, schedule = model.self_test()
    result: dict[str, Any] = {
        "ok": passed,
        "target": artifact.manifest.target,
        "emulated": model.emulated,
        "self_test": {
            "passed": passed,
            "difference": difference if math.isfinite(difference) else None,
            "schedule": schedule,
        },
    }
    where = f"the {schedule} kernels{', emulated by QEMU' * model.emulated}"
    lines = [f"self-test {'passed' if passed else 'FAILED'} on {where}; largest difference {difference:.2g}"]

    if args.data or args.against:
        clouds, categories = sample_clouds(artifact.manifest, args.data, args.clouds)
        backwards = load_anywhere(artifact, threads=3).run(
            clouds[::-1], None if categories is None else categories[::-1]
        )
        repeatable = model.run(clouds, categories).tobytes() == backwards[::-1].tobytes()
        result |= {"ok": passed and repeatable, "clouds": len(clouds), "repeatable": repeatable}
        outcome = "the same bytes" if repeatable else "DIFFERENT bytes"
        lines.append(f"{len(clouds)} clouds gave {outcome} on 1 and 3 threads, in either order")
    if args.against:
        from poem_compile import to_onnx
        from poem_compile.compare import compare

        comparison = compare(model, to_onnx(args.against), clouds, categories)
        result |= {"ok": result["ok"] and not comparison.fault, "comparison": comparison.to_json()}
        lines.append(comparison.summary())
    print(json.dumps(result) if args.json else "\n".join(lines))
    return 0 if result["ok"] else 1
