import pytest

from poem_compile.ir.operators import Across, PatchProduct
from poem_compile.passes.fuse_patches import fuse_patches
from rewrites import Rewrite
from row_graphs import Sketch


@pytest.mark.parametrize("extra", [0, 12])
def test_a_pooled_product_of_offsets_and_their_lengths_becomes_one_operator(extra):
    net = Sketch()
    done = Rewrite(
        net, net.patches(net.points, net.ball(), 9, net.real(net.points, extra) if extra else None), fuse_patches
    )
    assert done.before.startswith("Pool(Dense(Concat(Sub(Group(")
    assert done.after == f"PatchProduct(x, x, BallQuery(x, x){', Dense(x)' * bool(extra)})"
    assert done.one(PatchProduct).weights.shape == (4 + extra, 9)


@pytest.mark.parametrize("miss", ["mean", "other product", "other index", "largest square", "wide"])
def test_anything_else_is_left(miss):
    net = Sketch()
    index = net.ball()
    offsets = net.apply("Sub", net.group(net.points, index), net.points)
    squares = net.apply("Mul", offsets, net.points if miss == "other product" else offsets)
    extra = net.group(
        net.real(net.points, 13 if miss == "wide" else 2), net.nearest(6) if miss == "other index" else index
    )
    edges = net.concat(offsets, net.add(Across("max" if miss == "largest square" else "sum"), squares), extra)
    assert Rewrite(net, net.pool(net.real(edges, 9), "mean" if miss == "mean" else "max"), fuse_patches).changed_nothing
