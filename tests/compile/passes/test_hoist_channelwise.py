import numpy as np
import pytest

from poem_compile.ir.operators import Bits, Nearest, Origin, Sign
from poem_compile.passes.hoist_channelwise import hoist_channelwise
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from rewrites import Rewrite
from row_graphs import Sketch


def test_a_step_moves_onto_the_parts_of_a_concatenation():
    net = Sketch()
    done = Rewrite(net, net.apply("Mul", net.concat(net.points, net.pool(net.points)), range(6)), hoist_channelwise)
    assert done.before == "Mul(Concat(x, Pool(x)))"
    assert done.after == "Concat(Mul(x), Mul(Pool(x)))"


def test_a_step_moves_ahead_of_a_grouping():
    net = Sketch()
    done = Rewrite(
        net, net.pool(net.take(net.activation(net.group(net.points, net.ball())), [2, 0])), hoist_channelwise
    )
    assert done.before == "Pool(Take(PRelu(Group(x, BallQuery(x, x)))))"
    assert done.after == "Pool(Group(Take(PRelu(x)), BallQuery(x, x)))"


def test_a_step_that_reads_the_centre_too_stays_on_the_edges():
    net = Sketch()
    offsets = net.apply("Sub", net.group(net.points, net.ball()), net.points)
    assert Rewrite(net, net.pool(offsets), hoist_channelwise).changed_nothing


def test_a_step_stays_on_a_sample_which_has_fewer_rows():
    net = Sketch()
    assert Rewrite(net, net.activation(net.sample(net.points, 4)), hoist_channelwise).changed_nothing


@pytest.mark.parametrize(("how", "after"), [("max", "Concat(Pool(x), Pool(x))"), ("sum", "Pool(Concat(x, Pool(x)))")])
def test_a_part_that_only_broadcasts_is_its_own_maximum_but_not_its_own_sum(how, after):
    net = Sketch()
    assert Rewrite(net, net.pool(net.concat(net.points, net.pool(net.points)), how), hoist_channelwise).after == after


def test_moved_bits_still_know_their_place_in_the_model():
    net = Sketch()
    near = net.add(Nearest(3, source="near"), net.points, net.points)
    signs = net.add(Sign(-1, source="signs"), net.concat(net.points, net.group(net.real(net.points, 5), near)))
    done = Rewrite(net, net.pool(net.dense(signs, np.ones((8, 2)))), recognise_bit_products, hoist_channelwise)
    assert {bits.origin for bits in done.all(Bits)} == {Origin("signs", False), Origin("signs", False, 3, "near")}
