"""`poem verify` as a function."""

import math
from typing import Any, NamedTuple

from poem_cli.samples import sample_clouds
from poem_runtime.artifact import Artifact
from poem_runtime.devices.runner import load_anywhere


class Verdict(NamedTuple):
    document: dict[str, Any]  # what `--json` prints; "ok" sums it up
    text: str


def verify(artifact: Artifact, against: Any = None, data: str | None = None, clouds: int = 8) -> Verdict:
    """Run the self-test. With `data` or a model to check `against`, also run that many `clouds` and compare."""
    model = load_anywhere(artifact)
    passed, difference, schedule = model.self_test()
    finite = difference if math.isfinite(difference) else None
    result: dict[str, Any] = {
        "ok": passed,
        "target": artifact.manifest.target,
        "emulated": model.emulated,
        "self_test": {"passed": passed, "difference": finite, "schedule": schedule},
    }
    where = f"the {schedule} kernels{', emulated by QEMU' * model.emulated}"
    lines = [f"self-test {'passed' if passed else 'FAILED'} on {where}; largest difference {difference:.2g}"]

    if data or against is not None:
        points, categories = sample_clouds(artifact.manifest, data, clouds)
        threaded = load_anywhere(artifact, threads=3)
        backwards = threaded.run(points[::-1], None if categories is None else categories[::-1])
        repeatable = model.run(points, categories).tobytes() == backwards[::-1].tobytes()
        result |= {"ok": passed and repeatable, "clouds": len(points), "repeatable": repeatable}
        outcome = "the same bytes" if repeatable else "DIFFERENT bytes"
        lines.append(f"{len(points)} clouds gave {outcome} on 1 and 3 threads, in either order")
    if against is not None:
        from poem_compile import to_onnx
        from poem_compile.compare import compare

        comparison = compare(model, to_onnx(against), points, categories)
        result |= {"ok": result["ok"] and not comparison.fault, "comparison": comparison.to_json()}
        lines.append(comparison.summary())
    return Verdict(result, "\n".join(lines))
