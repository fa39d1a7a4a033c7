import numpy as np
import pytest

from poem_compile.ir.operators import BitProduct, Dense, Pool
from poem_compile.passes.pool_early import pool_early
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from rewrites import Rewrite
from row_graphs import Sketch


def test_a_maximum_moves_ahead_of_rising_steps():
    net = Sketch()
    done = Rewrite(net, net.pool(net.activation(net.apply("Add", net.points, 0.25), [0, 0.5])), pool_early)
    assert done.before == "Pool(PRelu(Add(x)))"
    assert done.after == "PRelu(Add(Pool(x)))"


def test_a_falling_channel_has_its_real_weights_negated():
    net = Sketch()
    done = Rewrite(net, net.pool(net.apply("Mul", net.real(net.points, 3), [2, -3, 0])), pool_early)
    assert done.after == "Mul(Mul(Pool(Dense(x))))"


@pytest.mark.parametrize(("step", "how"), [("Abs", "max"), ("Exp", "max"), ("Add", "sum")])
def test_a_step_that_turns_or_is_approximate_and_a_sum_are_left_alone(step, how):
    net = Sketch()
    operands = [net.points, 1] if step == "Add" else [net.points]
    assert Rewrite(net, net.pool(net.apply(step, *operands), how), pool_early).changed_nothing


def test_a_maximum_of_a_1_bit_layer_becomes_a_least_count():
    net = Sketch()
    pooled = net.pool(net.apply("Mul", net.binary(net.real(net.points, 16), 3), [1.5, -2, 0]))
    done = Rewrite(net, pooled, recognise_bit_products, pool_early)
    assert done.before == "Pool(Mul(Add(Mul(Real(BitProduct(Bits(Dense(x))))))))"
    assert done.after == "Mul(Add(Mul(Add(Mul(Real(Pool(BitProduct(Bits(Dense(x))))))))))"
    assert done.one(Pool).how == "min"


def test_a_negative_slope_needs_both_extremes():
    net = Sketch()
    pooled = net.pool(net.activation(net.binary(net.real(net.points, 16), 8), [-0.5]))
    done = Rewrite(net, pooled, recognise_bit_products, pool_early)
    assert sorted(pool.how for pool in done.all(Pool)) == ["max", "min"]


def test_a_product_with_a_second_use_keeps_its_weights():
    net = Sketch()
    product = net.binary(net.real(net.points, 16), 8)
    weights = Dense.of(product.producer()).weights
    done = Rewrite(
        net, net.concat(net.pool(net.apply("Mul", product, -1)), product), recognise_bit_products, pool_early
    )
    np.testing.assert_array_equal(done.one(BitProduct).positive, weights.T > 0)
