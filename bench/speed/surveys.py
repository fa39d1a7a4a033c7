"""Surveys of any size, made by laying one real tile side by side, and the cloth filter's ground."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np

# Labels a file in a process of its own, whose peak memory is then the job's alone.
_JOB = """
import json, resource, sys, time
import poem_runtime
from poem_runtime.results import Failure
model, start = poem_runtime.load(sys.argv[1]), (time.process_time(), time.perf_counter())
(result,) = poem_runtime.label_files(model, sys.argv[2], out=sys.argv[3])
assert not isinstance(result, Failure), result.message
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps({"cpu": time.process_time() - start[0], "wall": time.perf_counter() - start[1], "bytes": 1024 * peak}))
"""


def mosaic(tile: Path, path: Path, points: int, shuffled: bool = False) -> Path:
    """A square LAS file of about that many points. In a `shuffled` one, any run of points covers the whole square."""
    source = laspy.read(tile)
    records, header = source.points.array, source.header
    steps = [int(np.ptp(records[axis])) + 1 for axis in "XY"]
    copies = max(round(points / len(records)), 1)
    columns, random = int(np.ceil(np.sqrt(copies * steps[1] / steps[0]))), np.random.default_rng(0)
    with laspy.open(path, "w", header=header, do_compress=False) as writer:
        scatter = random.integers(copies, size=len(records)) * shuffled
        for copy in range(copies):
            order = random.permutation(len(records)) if shuffled else np.arange(len(records))
            moved, place = records[order], (copy + scatter[order]) % copies
            moved["X"] += place % columns * steps[0]
            moved["Y"] += place // columns * steps[1]
            writer.write_points(laspy.PackedPointRecord(moved, header.point_format))
    return path


def labelled_alone(artifact: Path, source: Path, target: Path) -> dict[str, float]:
    """The seconds of CPU time and of wall time from the file's first byte to the result's last, and the peak bytes."""
    command = [sys.executable, "-c", _JOB, str(artifact), str(source), str(target)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def cloth_ground(points: np.ndarray) -> np.ndarray:
    """A mask, from the cloth simulation filter with a cloth of 0.5 m and a threshold of 0.2 m."""
    import CSF

    cloth, ground, others = CSF.CSF(), CSF.VecInt(), CSF.VecInt()
    cloth.params.cloth_resolution, cloth.params.class_threshold = 0.5, 0.2
    cloth.setPointCloud(points - points.min(0))
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        cloth.do_filtering(ground, others, False)
    return np.isin(np.arange(len(points)), np.array(ground))
