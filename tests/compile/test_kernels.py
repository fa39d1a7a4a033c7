"""Every kernel under every schedule, against the NumPy interpreter of the graph before any pass."""

import os
import platform
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import poem_compile
from poem_compile.cpu import backend, targets
from poem_compile.ir.operators import (
    Across,
    CellPool,
    Cells,
    DistanceField,
    FarthestPoints,
    GridNeighbours,
    LocalShape,
    Transform,
)
from poem_compile.ir.reference import evaluate
from poem_kernels.schedules import SCHEDULES
from poem_kernels.schedules.tiling import Tiling
from poem_runtime.devices import runner
from poem_runtime.devices.runner import load_anywhere
from row_graphs import Sketch, grid_cloud

# No emulator runs AVX-512. LLVM splits that schedule's vectors for AVX2, which tests all but its instruction selection.
WIDE_SCHEDULE_ON_AVX2 = replace(targets.AVX2, schedule="avx512")
MACHINES = {
    "avx2": ("x86-64-avx2", targets.AVX2),
    "avx512": ("x86-64-avx2", WIDE_SCHEDULE_ON_AVX2),
    "sse42": ("x86-64-avx2", targets.SSE42),
    **{
        targets.find(name).machines[0].schedule: (name, *targets.find(name).machines)
        for name in ("pi4", "pi5", "armv7")
    },
}
if platform.machine() == "x86_64" and targets.find("host").name == "x86-64-avx512":
    MACHINES["avx512-native"] = ("x86-64-avx512", targets.AVX512)


def products():
    """Products around the sizes of a byte, a word and a byte lane's range, with every kind of pool after them."""
    net = Sketch(1)
    first = net.activation(net.real(net.points, 65))
    narrow = net.unit(net.unit(first, 63), 7, zero=0)
    wide = net.unit(net.unit(first, 259, zero=1), 131)
    two_sided = net.pool(net.unit(first, 33))
    pooled_first = net.activation(net.norm(net.pool(net.binary(net.norm(net.concat(wide, narrow)), 201)), 9, 25))
    flipped = net.pool(net.unit(net.concat(wide, wide), 200, slopes=[0.25]))
    cloud = net.unit(net.concat(two_sided, pooled_first, flipped), 100)
    return net.imported(net.concat(net.binary(net.norm(net.concat(narrow, cloud, net.points)), 19), flipped, narrow))


def geometry():
    net = Sketch(2)
    xyz = net.points
    features = net.real(xyz, 21)
    centres = net.sample(xyz, 29)
    ball = net.ball(11, 0.5, centres)
    offsets = net.apply("Sub", net.group(xyz, ball), centres)
    local = net.pool(net.unit(net.unit(net.concat(offsets, net.group(features, ball)), 40), 70))
    closest = net.nearest(3, centres, xyz)
    results = [net.pool(net.group(local, closest))]
    wide_ball = net.ball(21, 0.7)
    steps = net.real(net.apply("Sub", net.group(features, wide_ball), features), 50)
    results.append(net.pool(net.unit(net.unit(steps, 64), 99)))
    for searched in (features, net.sign(features)):
        near = net.nearest(8, searched, searched)
        edges = net.concat(net.apply("Sub", net.group(features, near), features), features)
        results += [net.pool(net.binary(net.norm(edges), 9), "mean"), net.pool(net.norm(net.real(edges, 5)))]
    return net.imported(net.concat(*results))


def residual():
    """Patches with and without other channels, small samples and searches, and rises of byte and 16-bit counts."""
    net = Sketch(8)
    centres = net.sample(net.points, 45, among=150)
    x = net.patches(centres, net.ball(13, 0.5, centres), 70)
    wide = net.patches(centres, net.nearest(4, net.points, centres), 260, net.real(net.points, 5))
    near = net.nearest(5, centres)
    x = net.apply("Add", x, net.activation(net.norm(net.rise(net.binary(net.norm(x), 70), near))))
    picks = net.add(FarthestPoints(13), centres)
    below = net.nearest(12, centres, net.group(centres, picks))
    scaled = net.apply("Mul", net.rise(net.binary(net.norm(wide), 33), below, picks), net.random.random(33))
    return net.imported(net.concat(scaled, net.group(x, picks), net.pool(x), net.group(wide, picks)))


def voxels():
    """Two levels and a grid of columns. The last grid's keys need more than 32 bits."""
    net = Sketch(9)

    def grid(xyz, name, count, *scales):
        index = net.add(cells := Cells(scales, name), xyz)
        return index, net.add(GridNeighbours(cells, count), xyz, index)

    fine, near = grid(net.points, "fine", 27, 4, 4, 4)
    places = net.add(CellPool("mean", "fine", 1 / 8), net.points, fine)
    x = net.add(CellPool("max", "fine"), net.real(net.points, 70), fine)
    x = net.apply("Add", x, net.activation(net.norm(net.rise(net.binary(net.norm(x), 70), near))))
    columns, beside = grid(places, "columns", 9, 2, 4, 0)
    lowest = net.add(CellPool("min", "columns"), x, columns)
    coarse = net.concat(net.pool(net.group(lowest, beside)), net.add(CellPool("mean", "columns"), places, columns))
    # The closed forms round differently with fused multiply-adds, but only in double precision.
    shapes = net.apply("Sub", net.apply("Add", net.add(LocalShape(4), places, near), 64.3), 64.3)
    wide, few = grid(net.points, "wide", 5, 3e5, 3e5, 8)
    highest = net.pool(net.group(net.add(CellPool("max", "wide"), net.points, wide), few))
    each_cell = net.concat(x, net.group(coarse, columns), shapes)
    return net.imported(net.concat(net.group(each_cell, fine), net.group(highest, wide), net.pool(coarse)))


def reals():
    net = Sketch(3)
    features = net.real(net.points, 37)
    matrix = net.pool(net.real(features, 37 * 5))
    turned = net.add(Transform(), features, matrix)
    grown = net.apply("Exp", net.apply("Mul", features, 20))
    shares = net.apply("Div", grown, net.add(Across("sum"), grown))
    logs = net.apply("Log", net.apply("Add", net.apply("Abs", features), 1e-3))
    chosen = net.apply(
        "Where", net.apply("GreaterOrEqual", features, 0.5), net.apply("Sqrt", grown), net.sign(features, 0)
    )
    offsets = net.random.uniform(-0.2, 0.2, (19, 3)).astype(np.float32)
    field = net.add(DistanceField(offsets), net.points)
    largest = net.add(Across("max"), features)
    mean = net.pool(net.apply("Add", field, 1), "mean")
    parts = [turned, shares, logs, net.take(chosen, [5, 1, 1, 30]), net.take(logs, range(3, 20)), field, largest, mean]
    return net.imported(net.concat(*parts))


@cache
def expected(network, points):
    return evaluate(network().graph, grid_cloud(points, points))


@pytest.mark.parametrize("network", [products, geometry, residual, voxels, reals])
@pytest.mark.parametrize("schedule", MACHINES)
def test_kernels_agree_with_numpy(schedule, network):
    target, machine = MACHINES[schedule]
    if not target.startswith("x86") and not os.environ.get("CI") and not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-user")
    program = backend.build(network().graph, [machine], "poem_test")
    artifact = poem_compile.package(program, network(), target)
    one, three = (load_anywhere(artifact, threads) for threads in (1, 3))
    for points in (1, 97, 191, 193, 700):
        found = one(grid_cloud(points, points))
        if network is reals:
            # Exp and Log are series, and sums run in another order: a few roundings each.
            np.testing.assert_allclose(found, expected(network, points), rtol=2e-6, atol=2e-7)
        else:
            np.testing.assert_array_equal(found, expected(network, points))
    assert three(grid_cloud(points, points)).tobytes() == found.tobytes()


def test_a_full_memo_of_edge_results_starts_afresh():
    net = Sketch(4)
    near = net.nearest(16)
    ends = net.apply("Add", net.group(net.real(net.points, 64), near), net.real(net.points, 64))
    imported = net.imported(net.pool(net.unit(net.unit(ends, 64), 128)))
    small = {name: replace(schedule, tiling=Tiling(kept_results=1124)) for name, schedule in SCHEDULES.items()}
    graph = imported.graph.clone(allow_outer_scope_values=True)
    program = backend.build(graph, targets.find("host").machines, "poem_test", schedules=small)
    model, cloud = load_anywhere(poem_compile.package(program, imported)), grid_cloud(500)
    assert "distinct_rows" in [kernel.name for kernel in model.manifest.kernels]
    np.testing.assert_array_equal(model(cloud), evaluate(imported.graph, cloud))


@pytest.mark.parametrize("zero", [-1, 1])
@pytest.mark.parametrize("op", ["Sub", "Add"])
def test_an_edge_that_cancels_its_centre_has_the_sign_of_zero(op, zero):
    net = Sketch(5)
    features = net.real(net.points, 70)
    near = net.nearest(3)
    edges = net.apply(op, net.group(features, near), features if op == "Sub" else net.apply("Mul", features, -1))
    imported = net.imported(net.pool(net.binary(edges, 40, zero)))
    cloud = grid_cloud(100)
    np.testing.assert_array_equal(load_anywhere(poem_compile.compile(imported))(cloud), evaluate(imported.graph, cloud))


def test_a_crash_under_emulation_fails_the_self_test(monkeypatch):
    monkeypatch.setattr(runner, "emulator", lambda *_: ["sh", "-c", "kill -SEGV $$"])
    net = Sketch(6)
    with pytest.raises(poem_compile.SelfTestError, match="fails its self-test"):
        poem_compile.compile(net.imported(net.pool(net.real(net.points, 4))))


@pytest.mark.parametrize(("second", "moved"), [(70, False), (90, False), (70, True)])
def test_sampling_a_sample_again(second, moved):
    def network():
        net = Sketch(7)
        grouped = net.apply("Mul", net.points, [1, 2, 0]) if moved else net.points
        centres = net.group(grouped, net.add(FarthestPoints(80), net.points))
        return net.imported(net.group(centres, net.add(FarthestPoints(second), centres)))

    model = load_anywhere(poem_compile.compile(network()))
    # Small clouds run out of distinct points, before or after the second sampling's last.
    for cloud in map(grid_cloud, (1, 30, 69, 70, 71, 72, 500)):
        np.testing.assert_array_equal(model(cloud), evaluate(network().graph, cloud))


def test_sampling_among_the_first_points():
    net = Sketch(8)
    samples = [net.sample(net.points, 20, among) for among in (0, 7, 100, 256, 300)]
    again = [net.sample(net.sample(net.points, 50, 100), 20, among) for among in (0, 10, 30)]
    imported = net.imported(net.concat(*samples, *again))
    artifact = poem_compile.compile(imported)
    for threads in (1, 3):
        model = load_anywhere(artifact, threads)
        for cloud in map(grid_cloud, (1, 30, 100, 101, 257, 700)):
            np.testing.assert_array_equal(model(cloud), evaluate(imported.graph, cloud))
    assert [layer.multiply_adds.at(1000) for layer in artifact.manifest.layers[:2]] == [20 * 1000 * 3, 20 * 7 * 3]
