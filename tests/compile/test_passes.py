"""Where each rewrite fires, where it must hold back, and that folded thresholds are exact."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from poem_compile.cpu.memory import Buffer, place
from poem_compile.cpu.passes import cpu_passes
from poem_compile.cpu.plan import Plan
from poem_compile.ir import graph as rows
from poem_compile.ir.operators import Transform
from poem_compile.passes import optimise
from poem_kernels.builder import Size
from poem_kernels.layouts import into_panels, pack_rows
from poem_kernels.schedules.tiling import Tiling
from row_graphs import Sketch

seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)


def optimised(net, output):
    graph = net.graph(output)
    return graph, optimise(graph, cpu_passes(Tiling()))


def nodes(graph, op):
    return [node for node in graph if node.op_type == op]


def float_steps(x, constants):
    gain, shift, slope, second_gain, second_shift = constants
    x = x * gain + shift
    return np.where(x > 0, x, x * slope) * second_gain + second_shift


def with_steps(net, x, spread):
    """The steps of a unit and of the next one's batch norm, with the constants that `float_steps` takes."""
    first = len(net.nodes)
    result = net.norm(net.activation(net.norm(x, spread)), spread / 2)
    return result, [rows.constant_of(node.inputs[1]) for node in net.nodes[first:]]


@seeded
@given(seeds, st.sampled_from([1, 3, 64, 131, 254, 255, 600]), st.sampled_from([-1, 1]))
def test_count_thresholds_give_the_unfolded_bit_for_every_count(seed, inputs, zero):
    net = Sketch(seed)
    steps, constants = with_steps(net, net.binary(net.real(net.points, inputs), 50), inputs / 2)
    graph, _ = optimised(net, net.binary(steps, 1, zero))
    product = nodes(graph, "BitProduct")[0]
    counts, modulus = np.arange(inputs + 1)[:, None], 256 if inputs < 255 else 65536
    wrapped = (counts + rows.attribute(product, "threshold").offsets + modulus // 2) % modulus - modulus // 2
    values = float_steps((inputs - 2 * counts).astype(np.float32), constants)
    np.testing.assert_array_equal(
        wrapped > rows.attribute(product, "threshold").limits, values >= 0 if zero > 0 else values > 0
    )


@seeded
@given(seeds, st.sampled_from([-1, 1]))
def test_real_thresholds_give_the_unfolded_bit_on_both_sides_of_each_cut(seed, zero):
    net = Sketch(seed)
    steps, constants = with_steps(net, net.real(net.points, 50), 3)
    graph, _ = optimised(net, net.binary(steps, 1, zero))
    threshold = nodes(graph, "Formula")[0]
    low, high, flips = (getattr(rows.attribute(threshold, "threshold"), name) for name in ("low", "high", "flips"))
    cuts = np.nan_to_num(np.stack([low, high]), posinf=0)
    anywhere = np.random.default_rng(seed).normal(0, 5, (200, 50)).astype(np.float32)
    x = np.concatenate([cuts, np.nextafter(cuts, np.float32(9e9)), np.nextafter(cuts, np.float32(-9e9)), anywhere])
    x[np.abs(x) < np.finfo(np.float32).tiny] = 0  # as ARMv7 reads denormals
    values = float_steps(x, constants)
    assert rows.attribute(threshold, "steps") == ()
    np.testing.assert_array_equal((x > low) ^ (x > high) ^ flips, values >= 0 if zero > 0 else values > 0)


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


@pytest.mark.parametrize(
    ("signed", "change", "reason"),
    [
        (True, lambda w: w * np.arange(1, 5), ""),
        (True, lambda w: w * np.arange(1, 9)[:, None], "differ in size"),
        (True, lambda w: w * (np.arange(8) > 0)[:, None], "some weights are 0"),
        (False, lambda w: w, "input is not signs"),
    ],
)
def test_a_layer_is_packed_or_says_why_not(signed, change, reason):
    net = Sketch()
    x = net.real(net.points, 8)
    _, layers = optimised(net, net.dense(net.sign(x) if signed else x, change(net.random.choice([-1, 1], (8, 4)))))
    assert layers[1].packed == (reason == "")
    assert reason in layers[1].reason


@pytest.mark.parametrize(("inputs", "planes"), [(7, 1), (8, 2)])
def test_a_three_valued_sign_gets_a_second_plane_only_where_zero_can_occur(inputs, planes):
    net = Sketch()
    graph, layers = optimised(net, net.binary(net.binary(net.real(net.points, inputs), 16), 4, zero=0))
    assert rows.attribute(nodes(graph, "BitProduct")[-1], "positive").shape == (4, 16 * planes)
    assert layers[-1].inputs == 16


def test_a_pointnet_stores_nothing_for_each_point():
    net = Sketch()
    first = net.real(net.points, 64)
    matrix = net.unit(net.pool(net.unit(first, 1024, slopes=[0.25])), 64 * 64)
    turned = net.add(Transform(), first, matrix)
    graph, _ = optimised(net, net.unit(net.pool(net.unit(turned, 1024, slopes=[0.25])), 10))
    assert [rows.attribute(node, "floors").any() for node in nodes(graph, "LeastMismatches")] == [True, True]
    assert Plan(graph, Tiling()).shared.total.per_point == 0


def test_a_pool_that_is_read_as_a_real_has_no_floors():
    net = Sketch()
    pooled = net.pool(net.binary(net.real(net.points, 64), 32))
    graph, _ = optimised(net, net.concat(net.unit(pooled, 5), pooled))
    assert not rows.attribute(*nodes(graph, "LeastMismatches"), "floors").any()


def test_a_product_with_a_second_use_keeps_its_weights():
    net = Sketch()
    product = net.binary(net.real(net.points, 16), 8)
    weights = rows.attribute(product.producer(), "weights")
    graph, _ = optimised(net, net.concat(net.pool(net.apply("Mul", product, -1)), product))
    np.testing.assert_array_equal(rows.attribute(*nodes(graph, "BitProduct"), "positive"), weights.T > 0)


def test_each_share_of_an_edge_product_is_counted_at_its_own_rows():
    net = Sketch()
    xyz, features = net.points, net.real(net.points, 32)
    centres = net.sample(xyz, 10)
    ball = net.ball(6, 0.5, centres)
    edges = net.concat(net.apply("Sub", net.group(xyz, ball), centres), net.group(features, ball), net.pool(features))
    graph, layers = optimised(net, net.pool(net.unit(edges, 20, slopes=[0.25])))
    shares = {rows.rows_of(n.outputs[0]): rows.attribute(n, "positive").shape[1] for n in nodes(graph, "BitProduct")}
    assert shares == {(10, 6): 3, (rows.POINTS,): 32, rows.CLOUD: 32}
    assert layers[-1].multiply_adds.at(1000) == 10 * 6 * 67 * 20
    loops = [step for stage in Plan(graph, Tiling()).stages for step in stage.steps if hasattr(step, "skips_padding")]
    assert [loop.skips_padding for loop in loops] == [True]


def test_a_mean_over_a_ball_keeps_its_padding():
    net = Sketch()
    ball = net.ball(6, 0.5)
    graph, _ = optimised(net, net.pool(net.group(net.points, ball), "mean"))
    assert not Plan(graph, Tiling()).stages[-1].steps[-2].skips_padding


@pytest.mark.parametrize(("inputs", "skipped"), [(64, 1), (65, 0)])
def test_repeated_edges_are_skipped_only_where_their_bits_fit_a_word(inputs, skipped):
    net = Sketch()
    ball = net.ball(6, 0.5)
    offsets = net.apply("Sub", net.group(net.points, ball), net.points)
    graph, _ = optimised(net, net.pool(net.unit(net.unit(net.real(offsets, inputs), 64), 128)))
    assert len(nodes(graph, "Distinct")) == skipped
