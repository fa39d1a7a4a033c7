import pytest

from poem_compile.cpu.operators import Columns, Partial
from poem_compile.cpu.passes.prepare_kernels import prepare_kernels
from rewrites import Rewrite
from row_graphs import Sketch


@pytest.mark.parametrize("how", ["max", "sum"])
def test_a_pool_over_the_points_is_cut_into_slices(how):
    net = Sketch()
    done = Rewrite(net, net.pool(net.pool(net.points, how), how), prepare_kernels)
    assert (done.before, done.after) == ("Pool(Pool(x))", "Merge(Partial(x))")
    assert done.one(Partial).how == how


def test_edges_are_pooled_whole_and_read_through_their_index():
    net = Sketch()
    done = Rewrite(net, net.pool(net.group(net.points, net.ball())), prepare_kernels)
    assert done.after == "Pool(Group(x, BallQuery(Columns(x), x)))"


def test_centres_are_copied_once():
    net = Sketch()
    done = Rewrite(net, net.sample(net.points, 4), prepare_kernels, prepare_kernels)
    assert done.before == done.after == "Copy(Group(x, FarthestPoints(Columns(x))))"


@pytest.mark.parametrize(("among", "written"), [(0, [0]), (5, [5, 0])])
def test_searches_of_the_same_rows_share_their_columns(among, written):
    net = Sketch()
    ball = net.ball(centres=net.sample(net.points, 4, among))
    done = Rewrite(net, net.pool(net.group(net.points, ball)), prepare_kernels)
    assert [columns.among for columns in done.all(Columns)] == written


@pytest.mark.parametrize("zero", [-1, 0, 1])
def test_a_sign_that_stays_real_is_two_comparisons(zero):
    net = Sketch()
    assert Rewrite(net, net.sign(net.points, zero), prepare_kernels).after == "Where(Greater(x), Where(Greater(x)))"
