"""`poem demo` as a function."""

import json
import sys
from pathlib import Path

import poem_compile
import poem_models
from poem_cli.reporting import make_report
from poem_cli.verifying import verify
from poem_runtime import kinds, report
from poem_runtime.files import check_outputs, write_atomically

NETWORK = "poemnet"
EPOCHS = 6


def demonstrate(folder: Path) -> bool:
    """Train, compile, verify, time and report a network in `folder`. False if the artifact does not verify."""
    checkpoint, graph, compiled = (folder / f"shapes.{suffix}" for suffix in ("safetensors", "onnx", "poem"))
    timing_file, page = folder / "bench.json", folder / "report.html"
    outputs = [(graph, kinds.ONNX_MODEL), (compiled, kinds.ARTIFACT), (timing_file, kinds.BENCHMARK)]
    check_outputs([(checkpoint, kinds.SAVED_NETWORK), *outputs])

    _step(1, f"training a 1-bit {NETWORK} on generated shapes")
    net = poem_models.train(NETWORK, "shapes", epochs=EPOCHS, batch=32)
    poem_models.save(net, checkpoint)

    _step(2, "exporting to ONNX and compiling for this machine")
    write_atomically(graph, poem_models.to_onnx(net).SerializeToString(), kinds.ONNX_MODEL)
    artifact = poem_compile.compile(graph, name=compiled.stem)
    artifact.save(compiled)
    print(report.summary(artifact.manifest))

    _step(3, "verifying the artifact against the exported graph")
    checked, text = verify(artifact, graph)
    print(text)
    if not checked["ok"]:
        return False

    _step(4, "scoring it, and timing it beside ONNX Runtime")
    document = make_report([str(compiled)], data="shapes", time=True)
    (entry,) = document["models"]
    timing = entry["measured"][-1]
    ours = timing["latency_ms"]["median"]
    print(f"accuracy {entry['accuracy']:.1%} on the test shapes")
    print(f"{ours:.3f} ms for {entry['points']} points on one thread")
    for kind, theirs in (("float32", timing["float_twin_ms"]), ("int8", timing["int8_twin_ms"])):
        print(f"{theirs:.3f} ms for the same layers in {kind} on ONNX Runtime: {theirs / ours:.1f} times as long")

    _step(5, "writing the report")
    write_atomically(timing_file, json.dumps(timing).encode(), kinds.BENCHMARK)
    report.write(document, page)
    print(f"artifact: {compiled}\nreport:   {page}")
    return True


def _step(number: int, doing: str) -> None:
    sys.stdout.flush()
    print(f"\n[{number}/5] {doing}", file=sys.stderr)
