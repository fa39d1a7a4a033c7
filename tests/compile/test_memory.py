"""Where buffers lie, and that kernels stay inside them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plans import GuardedProgram, dry_run, plan_of
from poem_compile.cpu import backend
from poem_compile.cpu.memory import Buffer, place
from poem_compile.cpu.stages import EdgeLoop
from poem_compile.ir.operators import Across, CellPool, Cells, DistanceField, GridNeighbours, LocalShape, Transform
from poem_compile.ir.reference import evaluate
from poem_kernels.builder import Size
from poem_kernels.instruction_sets import INSTRUCTION_SETS, this_machine
from poem_kernels.layouts import into_panels, pack_rows
from poem_kernels.schedules import SCHEDULES
from poem_kernels.schedules.tiling import Tabulation, Tiling
from row_graphs import Sketch, grid_cloud

seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)


@seeded
@given(seeds, st.lists(st.sampled_from([1, 3, 8, 63, 64, 65]), min_size=1, max_size=3), st.sampled_from([1, 64, 65]))
def test_packing_puts_each_sign_at_its_documented_bit(seed, widths, channels):
    positive = np.random.default_rng(seed).random((channels, sum(widths))) < 0.5
    panels = into_panels(pack_rows(positive, widths))
    starts = np.cumsum([0, *(-(-width // 8) * 8 for width in widths)])
    bits = np.concatenate([start + np.arange(width) for start, width in zip(starts, widths, strict=False)])
    channel = np.arange(channels)[:, None]
    np.testing.assert_array_equal(panels[channel // 64, bits // 8, channel % 64] >> bits % 8 & 1, positive)
    assert np.unpackbits(panels).sum() == positive.sum()


@seeded
@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(0, 40), st.integers(0, 5), st.integers(0, 3)), max_size=12))
def test_buffers_that_are_alive_together_never_overlap(wanted):
    buffers = {n: Buffer(Size(fixed, each), first, first + life) for n, (fixed, each, first, life) in enumerate(wanted)}
    placement = place(buffers, 192)
    for points in (192, 192_000):

        def at(size, points=points):
            return size.fixed + size.per_point * points

        for time in range(9):
            alive = [n for n, buffer in buffers.items() if buffer.first <= time <= buffer.last and at(buffer.size)]
            spans = sorted((at(placement.offsets[n]), at(placement.offsets[n] + buffers[n].size)) for n in alive)
            edges = [edge for span in spans for edge in span] + [at(placement.total)]
            assert edges == sorted(edges)


def test_a_pointnet_stores_nothing_for_each_point():
    net = Sketch()
    first = net.real(net.points, 64)
    matrix = net.unit(net.pool(net.unit(first, 1024, slopes=[0.25])), 64 * 64)
    turned = net.add(Transform(), first, matrix)
    plan = plan_of(net.graph(net.unit(net.pool(net.unit(turned, 1024, slopes=[0.25])), 10)))
    assert plan.shared.total.per_point == 0
    assert dry_run(plan, 1000)


@pytest.mark.parametrize(("how", "skips_padding"), [("max", True), ("mean", False)])
def test_a_balls_padding_is_skipped_under_a_maximum_only(how, skips_padding):
    net = Sketch()
    plan = plan_of(net.graph(net.pool(net.group(net.points, net.ball()), how)))
    (loop,) = (step for stage in plan.stages for step in stage.steps if isinstance(step, EdgeLoop))
    assert loop.skips_padding == skips_padding


def every_kernel():
    """No width is a whole number of vectors, and no real sum rounds."""
    net = Sketch(1)
    features = net.real(net.points, 21)
    centres = net.sample(net.sample(net.points, 31, among=150), 13)
    offsets = net.apply("Sub", net.group(net.points, net.ball(11, centres=centres)), centres)
    local = net.pool(net.binary(net.unit(net.real(offsets, 61), 67), 99))
    parts = [net.pool(net.group(local, net.nearest(3, centres, net.points)))]
    for searched in (features, net.sign(features)):
        parts.append(net.pool(net.binary(net.group(features, net.nearest(5, searched)), 9), "sum"))
    cloud = net.unit(net.pool(net.unit(net.unit(features, 259), 35, slopes=[0.25])), 7)
    turned = net.add(Transform(), net.points, net.pool(net.real(net.points, 15)))
    field = net.add(DistanceField(np.zeros((3, 3), np.float32)), net.points)
    parts += [cloud, turned, field, net.add(Across("max"), features), net.take(features, [5, 1, 20])]
    patches = net.patches(centres, net.ball(11, centres=centres), 37, features)
    parts.append(net.pool(net.rise(net.binary(patches, 19), net.nearest(5, centres))))
    return net.graph(net.concat(*parts, cell_features(net, features)))


def cell_features(net, features):
    """On the larger clouds, the fine grid has nearly a cell for each point."""
    fine = net.add(grid := Cells((8, 8, 8), "fine"), net.points)
    near, places = (
        net.add(GridNeighbours(grid, 11), net.points, fine),
        net.add(CellPool("mean", "fine"), net.points, fine),
    )
    columns = net.add(Cells((2, 2, 0), "columns"), places)
    lowest = net.add(CellPool("min", "columns"), net.add(CellPool("max", "fine"), features, fine), columns)
    count = net.take(net.add(LocalShape(8), places, near), [0])
    return net.group(net.concat(net.pool(net.group(net.group(lowest, columns), near)), count), fine)


@pytest.mark.parametrize("points", [1, 192, 5000])
def test_no_buffer_of_a_plan_is_overwritten_while_it_is_needed(points):
    assert dry_run(plan_of(every_kernel()), points) > 100


@pytest.mark.parametrize("part", ["shared", "private"])
def test_the_dry_run_finds_an_overlap(part):
    plan = plan_of(every_kernel())
    for placement in [plan.shared] if part == "shared" else plan.private:
        placement.offsets.update(dict.fromkeys(placement.offsets, Size()))
    with pytest.raises(AssertionError, match="overwritten"):
        dry_run(plan, 200)


def runnable(schedule):
    """LLVM lowers another machine's schedule for this one, with the same loads and stores, unless it names an
    instruction that is not here."""
    machine, here = INSTRUCTION_SETS[schedule], this_machine()
    if machine.architecture == here.architecture and set(machine.needs) <= set(here.needs):
        return machine
    if instruction := SCHEDULES[schedule].bit_tile.instruction:
        pytest.skip(f"this machine has no {instruction}")
    return replace(here, schedule=schedule)


@pytest.mark.parametrize("schedule", INSTRUCTION_SETS)
def test_kernels_stay_between_guard_pages(schedule):
    program = GuardedProgram(backend.build(every_kernel(), [runnable(schedule)], "poem_test"))
    for points, parts in ((1, 1), (13, 3), (191, 1), (192, 2), (193, 16), (385, 3)):
        cloud = grid_cloud(points, points)
        np.testing.assert_array_equal(program(cloud, parts=parts), evaluate(every_kernel(), cloud))


@pytest.mark.parametrize(("tile_rows", "key_bits"), [(96, 4), (384, 6)])
def test_other_tile_sizes_give_the_same_answers(tile_rows, key_bits):
    machine = runnable("neon")
    tiling = Tiling(rows=tile_rows, edges=256, block_points=64)
    schedule = replace(SCHEDULES["neon"], tiling=tiling, tabulation=Tabulation(4, 1, 96, key_bits))
    program = backend.build(every_kernel(), [machine], "poem_test", schedules={"neon": schedule})
    assert program.arena.tile == tile_rows
    for cloud in (grid_cloud(97), grid_cloud(400)):
        np.testing.assert_array_equal(GuardedProgram(program)(cloud, parts=2), evaluate(every_kernel(), cloud))


def test_the_guard_pages_catch_an_arena_that_is_too_small():
    net = Sketch()
    program = backend.build(net.graph(net.real(net.points, 16)), [this_machine()], "poem_test")
    assert GuardedProgram(program)(grid_cloud(192)) is not None
    assert GuardedProgram(program, arena_shortfall=128)(grid_cloud(192)) is None
