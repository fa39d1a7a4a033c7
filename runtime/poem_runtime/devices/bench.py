"""Timing an artifact. `poem-run` takes the measurements, so they are the same here, under QEMU and on a board."""

import json
from typing import Any

from numpy.typing import NDArray

from poem_runtime.artifact import Artifact
from poem_runtime.devices import runner
from poem_runtime.errors import PoemError


def benchmark(artifact: Artifact, points: int | None = None, threads: int = 1, **options: Any) -> dict[str, Any]:
    """The document that `poem bench --json` prints. `options` are those of `benchmark_text`."""
    return json.loads(benchmark_text(artifact, points, threads, as_json=True, **options))


def benchmark_text(
    artifact: Artifact,
    points: int | None = None,
    threads: int = 1,
    *,
    clouds: NDArray[Any] | None = None,
    runs: int | None = None,
    profile: bool = False,
    ssh: str | None = None,
    as_json: bool = False,
) -> str:
    """Time the network on `clouds` (batch, points, channels), or on generated clouds of `points` points."""
    if clouds is not None and points not in (None, clouds.shape[1]):
        raise PoemError(f"the clouds have {clouds.shape[1]} points, not {points}")
    points, fixed = points if clouds is None else clouds.shape[1], artifact.manifest.input_layout.points
    if fixed and points not in (None, fixed):
        raise PoemError(f"this network's graph takes exactly {fixed} points, not {points}")
    arguments = ["bench", *[runner.CLOUDS] * (clouds is not None), *["--profile"] * profile, *["--json"] * as_json]
    for option, value in (("--points", points if clouds is None else None), ("--threads", threads), ("--runs", runs)):
        arguments += [] if value is None else [option, str(value)]
    if ssh is None:
        printed = runner.execute(artifact, arguments, clouds, runner.emulator(artifact.manifest))
    else:
        from poem_runtime.devices.ssh import execute_on

        printed = execute_on(ssh, artifact.manifest, runner.files_for(artifact, clouds), arguments)
    return printed.decode(errors="replace")
