"""How our own time changes with the point count, the data and the threads."""

import numpy as np
import pytest

from poem_runtime.artifact import read
from poem_runtime.devices.bench import benchmark as time_in_c
from speed.artifacts import CLASSIFIERS, SUBJECTS, compiled, ours, source, weights_of
from speed.clouds import clouds, source_of

SIZES = (1024, 64, 16_384)
# The other networks search every pair of points or write 50 numbers for each, which is too much for a quick suite.
STREAMING = ("poemnet", "pointnet", "pointnet-lite", "pointnet2", "pointnet2-msg")


@pytest.mark.parametrize("name", SUBJECTS)
def test_sizes_and_threads(name, timed):
    subject, model = SUBJECTS[name], source(name)
    artifact = read(compiled(model))
    contenders = {
        f"{points:,} points": ours(model, subject.clouds(points, count=16 if points <= 1024 else 4))
        for points in SIZES
        if points <= artifact.manifest.max_points
    }
    contenders["1,024 points, two threads"] = two = ours(model, subject.clouds(1024, count=16), threads=2)
    assert two.first_answer().tobytes() == contenders["1,024 points"].first_answer().tobytes()
    older = {}
    if artifact.manifest.target == "x86-64-avx512":
        older["1,024 points, AVX2"] = ours(model, two.inputs, target="x86-64-avx2")
    result = timed(contenders | older, 0.3, weights=weights_of(name), clouds=source_of(subject.data))
    for label, each in contenders.items():
        runs = max(1, min(256, int(200 / result.milliseconds[label])))
        threads = 2 if each is two else 1
        in_c = time_in_c(artifact, threads=threads, clouds=each.inputs, runs=runs)
        result.milliseconds[f"{label}, from C just afterwards"] = in_c["latency_ms"]["median"]
    if name in ("pointnet2", "pointnet2-msg", "dgcnn"):
        result.at_least(1.7, "two threads over one", result.speed_up(["1,024 points"], "1,024 points, two threads"))
    result.conclude()


@pytest.mark.parametrize("name", STREAMING)
def test_a_million_points(name, timed):
    model, sizes = source(name), (100_000, 1_000_000)
    contenders = {f"{points:,} points": ours(model, clouds(points=points, count=1)) for points in sizes}
    arenas = [read(compiled(model)).manifest.arena.size(points, 1) for points in sizes]
    result = timed(contenders, 0.3, weights=weights_of(name), clouds=source_of("modelnet40"), arena_bytes=arenas)
    assert all(np.isfinite(each.first_answer()).all() for each in contenders.values())
    if name == "pointnet":
        result.at_most(12, "time for ten times the points", result.speed_up(["1,000,000 points"], "100,000 points"))
        result.at_most(2, "working memory, MB", arenas[1] / 1e6)
    result.conclude()


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_kinds_of_data(name, timed):
    contenders = {source_of(data): ours(source(name), clouds(data)) for data in ("modelnet40", "sydney", "scans")}
    contenders["uniform"] = ours(source(name), clouds("uniform"))
    answers = [each.first_answer() for each in contenders.values()]
    assert np.isfinite(answers).all() and not np.array_equal(answers[0], answers[-1])
    timed(contenders, 0.3, weights=weights_of(name))


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_worst_case(name, timed):
    """Uniform points and untrained weights leave the shortcuts least to skip."""
    model, inputs = source(name, "untrained"), clouds("uniform")
    contenders = {"with shortcuts": ours(model, inputs), "dense": ours(model, inputs, dense=True)}
    assert len({each.first_answer().tobytes() for each in contenders.values()}) == 1
    result = timed(contenders, 0.3, weights="untrained", clouds="uniform")
    result.at_most(1.15, "time over the dense kernels'", result.speed_up(["with shortcuts"], of="dense"))
    result.conclude()
