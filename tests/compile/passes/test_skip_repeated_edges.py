from functools import partial

import pytest

from poem_compile.cpu.operators import distinct_before, keeper_of
from poem_compile.cpu.passes.fuse_products import fuse_thresholds
from poem_compile.cpu.passes.skip_repeated_edges import skip_repeated_edges
from poem_compile.passes.fold_thresholds import fold_thresholds
from poem_compile.passes.pool_early import pool_early
from poem_compile.passes.recognise_bit_products import recognise_bit_products
from poem_kernels.schedules.tiling import Tiling
from rewrites import Rewrite
from row_graphs import Sketch


def edge_stack(inputs, outputs, least_work=8192):
    net = Sketch()
    offsets = net.apply("Sub", net.group(net.points, net.ball()), net.points)
    output = net.pool(net.binary(net.unit(net.real(offsets, inputs), 64), outputs))
    last = partial(skip_repeated_edges, tiling=Tiling(least_kept_work=least_work))
    return Rewrite(net, output, recognise_bit_products, pool_early, fold_thresholds, fuse_thresholds, last)


def test_a_stack_of_products_runs_on_the_distinct_edges_and_keeps_its_last_counts():
    done = edge_stack(64, 128)
    assert "Pool(BitProduct(BitProduct(Threshold(" in done.before
    assert "Pool(BitProduct(BitProduct(Distinct(Threshold(" in done.after
    distinct, first, last = (node for node in done.graph if node.op_type in ("Distinct", "BitProduct"))
    assert [node for node in done.graph if distinct_before(node) is distinct] == [first, last]
    assert [node for node in done.graph if keeper_of(node.outputs[0])] == [last]


def test_bits_that_do_not_fit_a_word_are_left_alone():
    assert edge_stack(65, 128).changed_nothing


@pytest.mark.parametrize(("least_work", "skipped"), [(64 * 72, True), (64 * 72 + 1, False)])
def test_the_tiling_says_how_much_work_repays_the_looking_up(least_work, skipped):
    assert edge_stack(64, 8, least_work).changed_nothing != skipped
