import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from poem_compile.ir import graph as rows
from poem_compile.ir.operators import CountThreshold, Threshold
from poem_compile.passes.fold_thresholds import fold_thresholds
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from rewrites import Rewrite
from row_graphs import Sketch

seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)


def folded(net, x, zero=-1):
    return Rewrite(net, net.binary(x, 5, zero), recognise_bit_products, fold_thresholds)


def test_the_steps_ahead_of_a_sign_become_a_threshold():
    net = Sketch()
    done = folded(net, net.activation(net.norm(net.points)))
    assert "Bits(PRelu(Add(Mul(x))))" in done.before
    assert done.after == "Add(Mul(Real(BitProduct(Threshold(x)))))"


def test_after_a_1_bit_layer_the_threshold_is_on_its_counts():
    net = Sketch()
    done = folded(net, net.norm(net.binary(net.points, 9)))
    assert done.after == "Add(Mul(Real(BitProduct(CountThreshold(BitProduct(Threshold(x)))))))"


def test_an_approximate_step_and_a_second_turn_stay():
    net = Sketch()
    assert "Threshold(Exp(x))" in folded(net, net.apply("Sub", net.apply("Exp", net.points), 1.25)).after
    net = Sketch()
    inner = net.apply("Sub", net.apply("Abs", net.points), 0.5)
    assert "Threshold(Abs(x))" in folded(net, net.apply("Sub", net.apply("Abs", inner), 0.25)).after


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
    threshold = folded(net, steps, zero).one(CountThreshold)
    counts, modulus = np.arange(inputs + 1)[:, None], 256 if inputs < 255 else 65536
    wrapped = (counts + threshold.offsets + modulus // 2) % modulus - modulus // 2
    values = float_steps((inputs - 2 * counts).astype(np.float32), constants)
    np.testing.assert_array_equal(wrapped > threshold.limits, values >= 0 if zero > 0 else values > 0)


@seeded
@given(seeds, st.sampled_from([-1, 1]))
def test_real_thresholds_give_the_unfolded_bit_on_both_sides_of_each_cut(seed, zero):
    net = Sketch(seed)
    steps, constants = with_steps(net, net.real(net.points, 50), 3)
    done = folded(net, steps, zero)
    assert "Threshold(Dense(x))" in done.after
    threshold = done.one(Threshold)
    cuts = np.nan_to_num(np.stack([threshold.low, threshold.high]), posinf=0)
    anywhere = np.random.default_rng(seed).normal(0, 5, (200, 50)).astype(np.float32)
    x = np.concatenate([cuts, np.nextafter(cuts, np.float32(9e9)), np.nextafter(cuts, np.float32(-9e9)), anywhere])
    x[np.abs(x) < np.finfo(np.float32).tiny] = 0  # as ARMv7 reads denormals
    values = float_steps(x, constants)
    found = (x > threshold.low) ^ (x > threshold.high) ^ threshold.flips
    np.testing.assert_array_equal(found, values >= 0 if zero > 0 else values > 0)
