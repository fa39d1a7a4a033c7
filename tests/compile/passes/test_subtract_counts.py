import pytest

from poem_compile.ir.operators import Elementwise, FarthestPoints, Pool
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from poem_compile.passes.subtract_counts import subtract_counts
from rewrites import Rewrite
from row_graphs import Sketch


@pytest.mark.parametrize("zero", [-1, 0])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_rise_is_a_difference_of_counts_with_one_scale(sampled, zero):
    net = Sketch()
    products = net.binary(net.real(net.points, 20), 9, zero)
    picks = net.add(FarthestPoints(5), net.points) if sampled else None
    near = net.nearest(4, net.points, net.group(net.points, picks) if sampled else None)
    scaled = net.apply("Mul", net.rise(products, near, picks), net.random.normal(size=9))
    done = Rewrite(net, scaled, recognise_bit_products, subtract_counts)
    assert done.before.startswith("Mul(Sub(Pool(Group(Add(Mul(Real(")
    assert done.after.startswith("Mul(Sub(Real(Group(BitProduct(" if sampled else "Mul(Sub(Real(BitProduct(")
    assert done.one(Pool).how == "min"
    assert [Elementwise.of(node).function for node in done.graph if node.op_type in ("Mul", "Add")] == ["Mul"]


@pytest.mark.parametrize("miss", ["scaled first", "negated", "another centre"])
def test_only_whole_falling_products_of_one_layer_are_subtracted(miss):
    net = Sketch()
    features = net.real(net.points, 20)
    products = net.binary(features, 9)
    products = net.apply("Mul", products, {"scaled first": 0.3, "negated": -1}.get(miss, 1))
    own = net.binary(features, 9) if miss == "another centre" else products
    rise = net.apply("Sub", net.pool(net.group(products, net.nearest(4))), own)
    assert Rewrite(net, rise, recognise_bit_products, subtract_counts).changed_nothing
