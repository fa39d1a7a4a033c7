"""`poem report` as a function: compile what needs it, score it, time it, and gather the figures."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from poem_cli.runnable import names_artifact, open_artifact, open_runnable
from poem_cli.samples import sample_clouds
from poem_runtime import report
from poem_runtime.artifact import Artifact
from poem_runtime.devices.bench import benchmark
from poem_runtime.errors import PoemError
from poem_runtime.execution import cpu
from poem_runtime.report.benches import network_of, owner
from poem_runtime.report.counts import works_in_cells

TIMED_CLOUDS = 32


def make_report(
    models: Sequence[str],
    *,
    targets: Sequence[str] = ("host",),
    benches: Sequence[str] = (),
    data: str | None = None,
    time: bool = False,
    points: int | None = None,
    compare: str | None = None,
    clouds: int = 4,
) -> dict[str, Any]:
    """The document that `poem report --json` prints, for `poem_runtime.report.write`. The options are the command's."""
    sources = [(name, target) for name in models for target in (targets[:1] if names_artifact(name) else targets)]
    if compare and not (data and len(sources) == 1):
        raise PoemError("--compare takes one artifact, and needs --data for the clouds")
    artifacts = [open_artifact(name, target) for name, target in sources]
    counts = [report.build(artifact, points=points)["points"] for artifact in artifacts]
    manifests = [artifact.manifest for artifact in artifacts]
    timings: list[list[dict[str, Any]]] = [[] for _ in artifacts]
    for bench in (report.read_bench(path, *manifests) for path in benches):
        timings[owner(bench["artifact"], manifests)].append(bench)

    # An array has no labels. Nor need other data have the model's, if it is there to time one model on.
    labelled = data is not None and Path(data).suffix.lower() != ".npy"
    scores = _scores(artifacts, data, points, optional=time and len(models) == 1) if data and labelled else {}
    entries = []
    for (name, _), artifact, count, timed in zip(sources, artifacts, counts, timings, strict=True):
        manifest = artifact.manifest
        if time or (scores and len(artifacts) > 1 and not benches and cpu.runs_here(manifest)):
            samples = sample_clouds(manifest, data, TIMED_CLOUDS, count)[0] if data else None
            timed.append(benchmark(artifact, count, clouds=samples, profile=True))
        has_twins = time and not timed[-1]["emulated"] and not works_in_cells(manifest)
        float_ms, int8_ms = _twins(artifact, count) if has_twins else (None, None)
        scored = scores.get(network_of(manifest.id))
        entry = report.build(artifact, timed, float_ms, points, int8_twin_ms=int8_ms, scores=scored)
        entries.append(entry | {"source": _short_name(name, models)})
    if compare and data:
        from poem_models.evaluation import side_by_side

        both = [(Path(compare).name, open_runnable(compare)), (Path(models[0]).name, open_runnable(artifacts[0]))]
        entries[0]["segmentation"] = side_by_side(both, data, clouds)
    return report.gather(entries)


def _scores(artifacts: Sequence[Artifact], data: str, points: int | None, optional: bool) -> dict[str, dict[str, Any]]:
    """Each network is scored once, on a build that needs no emulator if there is one."""
    from poem_models.evaluation import evaluate

    native_last = sorted(artifacts, key=lambda artifact: cpu.runs_here(artifact.manifest))
    scores = {}
    for network, artifact in {network_of(artifact.manifest.id): artifact for artifact in native_last}.items():
        try:
            scores[network] = evaluate(open_runnable(artifact), data, points=points) | {
                "target": artifact.manifest.target
            }
        except PoemError as error:
            if not optional:
                raise
            print(f"not scored: {error}", file=sys.stderr)
    return scores


def _twins(artifact: Artifact, points: int) -> tuple[float | None, float | None]:
    try:
        from poem_compile.verify.twin import time_float_twin, time_int8_twin

        return time_float_twin(artifact.manifest.layers, points), time_int8_twin(artifact.manifest.layers, points)
    except ModuleNotFoundError:
        print("the float32 and int8 twins were not timed; they need the verify extra", file=sys.stderr)
        return None, None


def _short_name(name: str, names: Sequence[str]) -> str:
    """The file's stem, unless another model has the same."""
    stem = Path(name).stem
    return stem if all(other == name or Path(other).stem != stem for other in names) else name
