"""Train a small network on generated shapes, then compile, verify, time and report it. Nothing is downloaded."""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path

from poem_runtime.errors import PoemError, install_advice

NETWORK = "pointnet-lite"
EPOCHS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="for the results (default: demo)")


def run(args: argparse.Namespace) -> int:
    # A missing extra should show before the training, not after it.
    for module in ("torch", "onnxruntime", "jinja2"):
        if find_spec(module) is None:
            raise PoemError(f"the demo needs {module}; {install_advice('all')}")

    import poem_compile
    import poem_models
    from poem_cli.main import main
    from poem_cli.samples import sample_clouds
    from poem_compile.verify.twin import time_float_twin
    from poem_models.evaluation import Runnable, evaluate
    from poem_runtime import load, report
    from poem_runtime.devices.bench import benchmark
    from poem_runtime.files import write_atomically

    folder = args.out.absolute()
    checkpoint, graph, compiled = (folder / f"shapes.{suffix}" for suffix in ("safetensors", "onnx", "poem"))
    folder.mkdir(parents=True, exist_ok=True)

    _step(1, f"training a 1-bit {NETWORK} on generated shapes")
    net = poem_models.train(NETWORK, "shapes", checkpoint, epochs=EPOCHS, batch=32, first_points=128)

    _step(2, "exporting to ONNX and compiling for this machine")
    write_atomically(graph, poem_models.to_onnx(net).SerializeToString())
    artifact = poem_compile.compile(graph, name=compiled.stem)
    artifact.save(compiled)
    manifest = artifact.manifest
    print(report.summary(manifest))

    _step(3, "verifying the artifact against the exported graph")
    if status := main(["verify", str(compiled), "--against", str(graph)]):
        return status
    score = evaluate(Runnable.of_model(load(artifact)), "shapes")
    print(f"accuracy {score['accuracy']:.1%} on {score['count']} test shapes")

    _step(4, "timing it beside ONNX Runtime")
    timing = benchmark(artifact, clouds=sample_clouds(manifest, "shapes", 32)[0], profile=True)
    ours, theirs = timing["latency_ms"]["median"], time_float_twin(manifest.layers, manifest.usual_points)
    print(f"{ours:.3f} ms for {manifest.usual_points} points on one thread")
    print(f"{theirs:.3f} ms for the same layers in float32 on ONNX Runtime: {theirs / ours:.1f} times as long")

    _step(5, "writing the report")
    write_atomically(folder / "bench.json", json.dumps(timing).encode())
    report.write(report.build(artifact, benches=[timing], float_twin_ms=theirs), folder / "report.html")
    print(f"artifact: {args.out / compiled.name}\nreport:   {args.out / 'report.html'}")
    return 0


def _step(number: int, doing: str) -> None:
    sys.stdout.flush()
    print(f"\n[{number}/5] {doing}", file=sys.stderr)
