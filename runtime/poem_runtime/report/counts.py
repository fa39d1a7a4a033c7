"""The report's figures: the paper's model, the counts from the compiled graph, and the measurements."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from poem_runtime.artifact import Artifact
from poem_runtime.errors import PoemError
from poem_runtime.format.manifest import Manifest
from poem_runtime.format.records import Kernel, Layer
from poem_runtime.report.benches import check_bench

BOPS_PER_FLOP = 64
REAL_BITS = 32


def build(
    artifact: Artifact,
    benches: Sequence[dict[str, Any]] = (),
    float_twin_ms: float | None = None,
    points: int | None = None,
    *,
    int8_twin_ms: float | None = None,
    scores: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """One artifact's report. `scores` are what `evaluate` gives.

    The twins' times are ONNX Runtime's on the machine, point count and single thread of the last benchmark.
    """
    manifest = artifact.manifest
    points = manifest.usual_points if points is None else points
    if not 1 <= points <= manifest.max_points or manifest.input_layout.points not in (None, points):
        allowed = manifest.input_layout.points or f"1 to {manifest.max_points:,}"
        raise PoemError(f"this network takes {allowed} points, not {points:,}")
    report = count(manifest, points)
    report["counted"]["artifact_bytes"] = len(artifact.to_bytes())
    report["measured"] = [_measurement(check_bench(bench, manifest)) for bench in benches]
    if report["measured"] and not (last := report["measured"][-1])["emulated"]:
        over_float, over_int8 = (ms and ms / last["latency_ms"]["median"] for ms in (float_twin_ms, int8_twin_ms))
        last |= {"float_twin_ms": float_twin_ms, "speedup": over_float}
        last |= {"int8_twin_ms": int8_twin_ms, "int8_speedup": over_int8}
        report["speedup"] |= {"measured": over_float, "measured_int8": over_int8}
    return report | {"accuracy": scores and scores["accuracy"], "scores": scores}


def works_in_cells(manifest: Manifest) -> bool:
    """Whether layers run once for each occupied cell, so that their work depends on the scan."""
    return any(kernel.name == "sort_into_cells" for kernel in manifest.kernels)


def paper_model(float_params: int, binary_params: int) -> dict[str, Any]:
    """The rule behind the paper's Table 1, in which each parameter is one operation however many points use it."""
    twin = float_params + binary_params
    computation, memory = BOPS_PER_FLOP * float_params + binary_params, REAL_BITS * float_params + binary_params
    return {
        "flops": float_params,
        "bops": binary_params,
        "computation": computation,
        "float_params": float_params,
        "binary_params": binary_params,
        "memory_bits": memory,
        "twin_params": twin,
        "twin_computation": BOPS_PER_FLOP * twin,
        "twin_memory_bits": REAL_BITS * twin,
        "computation_ratio": _ratio(BOPS_PER_FLOP * twin, computation),
        "memory_ratio": _ratio(REAL_BITS * twin, memory),
    }


def count(manifest: Manifest, points: int) -> dict[str, Any]:
    """Everything that follows from the manifest alone."""
    layers = [_layer(layer, manifest.kernels, points) for layer in manifest.layers]
    products = [layer for layer in layers if layer["kind"] != "geometry"]
    geometry = [layer for layer in layers if layer["kind"] == "geometry"]
    flops, bops = _total(layers, "flops"), _total(layers, "bops")
    paper = paper_model(_total(layers, "float_params"), _total(layers, "binary_params"))
    counted = {
        "flops": _total(products, "flops"),
        "bops": _total(products, "bops"),
        "geometry_flops": _total(geometry, "flops"),
        "geometry_bops": _total(geometry, "bops"),
        "computation": BOPS_PER_FLOP * flops + bops,
        "twin_computation": BOPS_PER_FLOP * (flops + bops),
        "weight_bytes": sum(kernel.weight_bytes for kernel in manifest.kernels),
        "threshold_bytes": sum(kernel.threshold_bytes for kernel in manifest.kernels),
        "in_cells": works_in_cells(manifest),
        "code_bytes": manifest.code_bytes,
        "working_memory_bytes": manifest.arena.size(points, 1),
    }
    description = manifest.description
    return {
        "name": (description.name if description else "") or "network",
        "artifact": manifest.id,
        "target": manifest.target,
        "schedules": [variant.schedule for variant in manifest.variants],
        "labels": list(description.labels) if description else [],
        "points": points,
        "paper_model": paper,
        "counted": counted,
        "layers": layers,
        "measured": [],
        "speedup": {
            "paper_model": paper["computation_ratio"],
            "counted": _ratio(counted["twin_computation"], counted["computation"]),
            "measured": None,
            "measured_int8": None,
        },
    }


def _layer(layer: Layer, kernels: Sequence[Kernel], points: int) -> dict[str, Any]:
    own = [kernel for kernel in kernels if kernel.layer == layer.name]
    operations = layer.multiply_adds.at(points)
    return {
        "name": layer.name,
        "kind": layer.kind,
        "inputs": layer.inputs,
        "outputs": layer.outputs,
        "packed": layer.packed,
        "reason": layer.reason,
        "kernels": list(dict.fromkeys(kernel.name for kernel in own)),
        "flops": 0 if layer.packed else operations,
        "bops": operations if layer.packed else 0,
        "float_params": layer.other_parameters + (0 if layer.packed else layer.weights),
        "binary_params": layer.weights if layer.packed else 0,
        "weight_bytes": sum(kernel.weight_bytes for kernel in own),
        "threshold_bytes": sum(kernel.threshold_bytes for kernel in own),
    }


def _measurement(bench: dict[str, Any]) -> dict[str, Any]:
    by_layer: Counter[str] = Counter()
    for step in bench["profile"]:
        by_layer[step["layer"]] += step["ms"]
    untimed = dict.fromkeys(("float_twin_ms", "speedup", "int8_twin_ms", "int8_speedup"))
    return bench | {"layer_ms": dict(by_layer)} | untimed


def _total(layers: Iterable[dict[str, Any]], key: str) -> int:
    return sum(layer[key] for layer in layers)


def _ratio(twin: int, ours: int) -> float:
    return twin / ours if ours else 1.0
