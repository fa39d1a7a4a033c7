from poem_compile.ir import graph as rows
from poem_compile.ir.operators import BitProduct
from poem_compile.ir.types import CLOUD, POINTS
from poem_compile.passes.hoist_channelwise import hoist_channelwise
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from poem_compile.passes.split_products import split_products
from rewrites import Rewrite
from row_graphs import Sketch


def offsets(net):
    return net.apply("Sub", net.group(net.points, net.ball()), net.points)


def test_a_real_product_of_offsets_is_computed_once_for_each_point():
    net = Sketch()
    done = Rewrite(net, net.pool(net.real(offsets(net), 5)), split_products)
    assert done.before == "Pool(Dense(Sub(Group(x, BallQuery(x, x)), x)))"
    assert done.after == "Sub(Pool(Group(Dense(x), BallQuery(x, x))), Dense(x))"


def test_a_step_that_is_not_linear_keeps_the_product_on_the_edges():
    net = Sketch()
    assert Rewrite(net, net.pool(net.real(net.apply("Abs", offsets(net)), 5)), split_products).changed_nothing


def test_a_maximum_does_not_pass_a_subtracted_neighbour():
    net = Sketch()
    reversed_offsets = net.apply("Sub", net.points, net.group(net.points, net.ball()))
    assert Rewrite(net, net.pool(reversed_offsets), split_products).changed_nothing


def test_the_clouds_share_of_a_real_product_is_computed_once():
    net = Sketch()
    done = Rewrite(net, net.real(net.concat(net.points, net.pool(net.points)), 5), split_products)
    assert done.after == "Add(Dense(Pool(x)), Dense(x))"


def test_each_share_of_a_1_bit_product_is_counted_at_its_own_rows():
    net = Sketch()
    features, centres = net.real(net.points, 32), net.sample(net.points, 10)
    ball = net.ball(centres=centres)
    local = net.apply("Sub", net.group(net.points, ball), centres)
    output = net.pool(net.binary(net.concat(local, net.group(features, ball), net.pool(features)), 20))
    done = Rewrite(net, output, recognise_bit_products, hoist_channelwise, split_products)
    products = [node for node in done.graph if node.op_type == "BitProduct"]
    shares = {rows.rows_of(node.outputs[0]): BitProduct.of(node).positive.shape[1] for node in products}
    assert shares == {(10, 6): 3, (POINTS,): 32, CLOUD: 32}
