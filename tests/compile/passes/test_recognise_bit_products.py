import numpy as np
import pytest

from poem_compile.ir.operators import BitProduct, Dense
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from rewrites import Rewrite
from row_graphs import Sketch


@pytest.mark.parametrize("zero", [-1, 1])
def test_a_product_of_signs_counts_mismatches(zero):
    net = Sketch()
    done = Rewrite(net, net.binary(net.points, 5, zero), recognise_bit_products)
    assert done.before == "Dense(Sign(x))"
    assert done.after == "Add(Mul(Real(BitProduct(Bits(x)))))"


@pytest.mark.parametrize(
    ("signed", "change", "reason"),
    [
        (True, lambda w: w * np.arange(-1, 3), ""),
        (True, lambda w: w * np.arange(1, 9)[:, None], "differ in size"),
        (True, lambda w: w * (np.arange(8) > 0)[:, None], "some weights are 0"),
        (False, lambda w: w, "input is not signs"),
    ],
)
def test_a_layer_is_packed_or_says_why_not(signed, change, reason):
    net = Sketch()
    x = net.real(net.points, 8)
    output = net.dense(net.sign(x) if signed else x, change(net.random.choice([-1, 1], (8, 4))))
    done = Rewrite(net, output, recognise_bit_products)
    assert done.changed_nothing == (reason != "")
    assert reason in done.all(Dense)[-1].reason


@pytest.mark.parametrize(("inputs", "planes"), [(7, 1), (8, 2)])
def test_a_three_valued_sign_gets_a_second_plane_only_where_zero_can_occur(inputs, planes):
    net = Sketch()
    done = Rewrite(net, net.binary(net.binary(net.real(net.points, inputs), 16), 4, zero=0), recognise_bit_products)
    last = done.all(BitProduct)[-1]
    assert (last.positive.shape, last.planes) == ((4, 16 * planes), planes)


@pytest.mark.parametrize(("scale", "how", "packed"), [(0.5, "max", True), (-0.5, "max", False), (0.5, "sum", False)])
def test_a_sign_moves_past_a_maximum_only(scale, how, packed):
    net = Sketch()
    pooled = net.pool(net.apply("Mul", net.sign(net.points), scale), how)
    done = Rewrite(net, net.dense(pooled, [[1, -1], [1, 1], [-1, 1]]), recognise_bit_products)
    assert done.after == ("Mul(Add(Mul(Real(BitProduct(Bits(Pool(x)))))))" if packed else "Dense(Pool(Mul(Sign(x))))")


@pytest.mark.parametrize(("zero", "searched"), [(-1, "Bits(x)"), (0, "Sign(x)")])
def test_neighbours_among_two_valued_signs_are_found_by_hamming_distance(zero, searched):
    net = Sketch()
    done = Rewrite(
        net, net.pool(net.group(net.points, net.nearest(3, net.sign(net.points, zero)))), recognise_bit_products
    )
    assert done.after == f"Pool(Group(x, Nearest({searched}, {searched})))"


@pytest.mark.parametrize(("inputs", "bits"), [(254, 8), (255, 16)])
def test_counts_leave_a_value_free(inputs, bits):
    net = Sketch()
    done = Rewrite(net, net.binary(net.real(net.points, inputs), 3), recognise_bit_products)
    assert done.one(BitProduct).counts.bitwidth == bits
