from poem_compile.cpu.operators import LeastMismatches
from poem_compile.cpu.passes.fuse_products import fuse_pools, fuse_thresholds
from poem_compile.passes.fold_thresholds import fold_thresholds
from poem_compile.passes.pool_early import pool_early
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from rewrites import Rewrite
from row_graphs import Sketch

EARLIER = (recognise_bit_products, pool_early, fold_thresholds)


def test_a_product_takes_in_its_threshold():
    net = Sketch()
    done = Rewrite(net, net.unit(net.unit(net.points, 20), 5), *EARLIER, fuse_thresholds)
    assert "(BitProduct(CountThreshold(BitProduct(Threshold(x)))))" in done.before
    assert "(BitProduct(BitProduct(Threshold(x))))" in done.after


def test_counts_with_a_second_use_stay_apart_from_their_threshold():
    net = Sketch()
    first = net.binary(net.points, 20)
    assert Rewrite(net, net.concat(net.unit(first, 5), first), *EARLIER, fuse_thresholds).changed_nothing


def test_a_product_takes_in_its_pool_and_stops_at_the_threshold():
    net = Sketch()
    done = Rewrite(net, net.unit(net.pool(net.binary(net.real(net.points, 64), 32)), 5), *EARLIER, fuse_pools)
    assert "CountThreshold(Pool(BitProduct(Threshold(Dense(x)))))" in done.before
    assert "CountThreshold(Merge(LeastMismatches(Threshold(Dense(x)))))" in done.after
    assert done.one(LeastMismatches).floors.any()


def test_a_pool_that_is_read_as_a_real_has_no_floors():
    net = Sketch()
    pooled = net.pool(net.binary(net.real(net.points, 64), 32))
    done = Rewrite(net, net.concat(net.unit(pooled, 5), pooled), *EARLIER, fuse_pools)
    assert not done.one(LeastMismatches).floors.any()


def test_a_pool_over_edges_or_of_very_wide_rows_stays_apart():
    net = Sketch()
    offsets = net.apply("Sub", net.group(net.points, net.ball()), net.points)
    assert Rewrite(net, net.pool(net.binary(offsets, 8)), *EARLIER, fuse_pools).changed_nothing
    net = Sketch()
    assert Rewrite(net, net.pool(net.binary(net.real(net.points, 1025), 8)), *EARLIER, fuse_pools).changed_nothing
